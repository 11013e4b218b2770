"""What the GPU path holds and launches, counted on tensors with no data."""

import contextlib
from unittest import mock

import pytest
import torch
from attnswitch.measure.benchmarks import cost
from attnswitch.measure.benchmarks.tracing import fake_rtx_4090, tracing
from attnswitch.patcher import device, settings
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.checks.checker import Checker
from attnswitch.patcher.context import Context, Run
from attnswitch.patcher.execution import slices
from attnswitch.patcher.execution.stock import TORCH, StockRoute
from attnswitch.patcher.masks.layout import NONE
from attnswitch.patcher.routing import tuner
from attnswitch.patcher.routing.router import Router
from attnswitch.patcher.sparse.route import SparseRoute

pytest.importorskip("triton", reason="Triton is not installed")


def call_of(batch, heads, key_heads, queries, keys, size=128, hands_over=False):
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    q, k, v = (torch.empty(batch, *s, size, dtype=torch.bfloat16, device="meta").transpose(1, 2) for s in shapes)
    return Call(q, k, v, None, Options(0.1), may_overwrite_q=hands_over)


def traced(call):
    with fake_rtx_4090():
        router = Router(settings.parse("triton", "sparse"))
        with tracing(last_column=call.q.shape[2] // 4) as trace:
            out = router.attend(call, TORCH, router.context())
    return trace, out, router.report().calls[0]


@pytest.mark.parametrize("hands_over", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 40, 40, 300_000, 300_000),
        (1, 40, 40, 2048, 500_000),
        (1, 24, 24, 500_000, 2048),
        (2, 56, 56, 104_000, 104_000),
        (1, 32, 8, 120_000, 120_000),
        (1, 512, 512, 2048, 2048),
        (1, 32, 32, 32_640, 32_640, 64),
        (1, 2, 2, 2048, 900_000, 64),
    ],
)
def test_the_workspace_stays_within_256_mb(shape, hands_over):
    trace, out, row = traced(call := call_of(*shape, hands_over=hands_over))
    assert row.route == "triton/sparse" and (hands_over or out is not call.q)
    assert trace.peak - (0 if out is call.q else out.nbytes) <= 2**28


def test_with_q_handed_over_a_call_takes_less_than_its_output_would():
    trace, out, _ = traced(call := call_of(1, 56, 56, 104_000, 104_000, hands_over=True))
    assert out is call.q and trace.peak < out.nbytes / 5


@pytest.mark.parametrize("keys,size", [(900_000, 128), (1_100_000, 64)])
def test_a_head_that_could_not_fit_stays_dense_and_says_why(keys, size):
    with fake_rtx_4090():
        router, call = Router(settings.parse("triton", "sparse")), call_of(1, 2, 2, keys, keys, size)
        chain = router._planner.chain(call, NONE, TORCH, router.context(), device.describe(call.q.device), None)
    assert f"{keys:,} tokens" in chain.refused["triton/sparse"] and "sparse" not in chain.candidates[0].route.name


def test_the_race_does_not_multiply_one_heads_launches_by_the_number_of_heads():
    """At 40 microseconds a launch, one head's time is the host's, and a whole call's is the card's."""
    call, card = call_of(1, 56, 56, 104_000, 104_000), cost.CARDS[0]

    def seconds(work, _):
        with tracing(last_column=0) as trace:
            work()
        if any(launch.name == "attend" for launch in trace.launches):
            return cost._seconds(trace.launches, 104_000, card, cost.StepDensity(0.01, 0, 0))
        return sum(4 * 128 * cost._scores(launch, 104_000) for launch in trace.launches) / card.sage

    routes = [SparseRoute(BACKENDS["triton"], None, 0.1), StockRoute(TORCH)]
    with (
        fake_rtx_4090(),
        mock.patch.object(cost, "_HOST_LAUNCH", 40e-6),
        mock.patch.object(tuner.timing, "seconds", seconds),
        mock.patch.object(slices, "unobserved", contextlib.nullcontext),
    ):
        choice, _ = tuner.tune(call, NONE, routes, device.describe(call.q.device), Checker(0.1), Context(Run()))
    assert choice.route == "triton/sparse" and choice.up_to >= 0.48
