"""A host's own kernel is checked like any other route where it is quantised."""

import pytest
import torch
from attnswitch.patcher import settings
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.context import Baseline
from attnswitch.patcher.execution.stock import run_sdpa
from attnswitch.patcher.routing.router import Router
from core.test_host_waits import waits
from exact import assert_exact, exact, tensors

INPUTS = tensors(1, 2, 64, 64, 8)
CALL = Call(*INPUTS, None, Options(8**-0.5))
HEALTHY = run_sdpa(CALL) * 1.01


def sample(factors, **options):
    """Each step's output, where stock is off by that step's factor."""
    router, outputs = Router(settings.parse(**options)), []
    for step, factor in enumerate(factors):
        router.set_step(step, len(factors))
        host = Baseline(lambda call, factor=factor: run_sdpa(call) * factor, lambda _: None, "sage", exact=False)
        outputs.append(router.attend(CALL, host, router.context("model", "blocks.3")))
    return outputs, router.report()


@pytest.mark.parametrize(
    "options", [{}, {"backend": "stock", "strict": True}, {"precision": "fast"}, {"precision": "sparse"}]
)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_result_that_is_not_finite_is_redone_and_named(options, fault):
    (before, redone, after), report = sample([1.01, fault, 1.01], **options)
    assert torch.equal(before, HEALTHY)
    assert_exact(redone, exact(*INPUTS))
    assert torch.equal(after, HEALTHY) == ("precision" not in options)
    assert report.notes == [
        "stock gave NaN or infinity for finite input at step 2 in blocks.3. That call was redone exactly."
    ]
    assert report.calls[1].route == "cpu/dense"


@pytest.mark.parametrize("options", [{"precision": "fast"}, {"precision": "sparse", "fast_steps": (5, None)}])
def test_it_is_held_to_the_budget_in_every_step(options):
    (healthy, drifted), report = sample([1.01, 1.12], **options)
    assert torch.equal(healthy, HEALTHY) and report.calls[0].error == pytest.approx(0.01, rel=0.01)
    assert_exact(drifted, exact(*INPUTS))


def test_only_a_named_layer_leaves_a_healthy_one():
    assert_exact(sample([1.01], exact_layers="blocks.3")[0][0], exact(*INPUTS))
    assert torch.equal(sample([1.01], exact_layers="blocks.30")[0][0], HEALTHY)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_the_check_waits_once_a_call(precision):
    with waits() as seen:
        sample([1.01] * 3, precision=precision)
    assert len(seen) == 3
