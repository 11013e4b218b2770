"""Work and memory grow with the live scores, forward and backward. Bytes are counted, and nothing is timed."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from attnswitch.cli.main import main
from attnswitch.measure.benchmarks import scaling
from attnswitch.measure.benchmarks.workloads import custom, frame_causal
from attnswitch.measure.calls import Measurement
from attnswitch.measure.meters import with_peak_memory
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.execution import strategies
from attnswitch.patcher.execution.strategies import KernelRoute
from attnswitch.patcher.masks.lowering import lower
from exact import tensors
from fakes import keep
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")


class Written(TorchDispatchMode):
    """Counts the bytes of every result that is not a view."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.total += sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def written(route, call, backward=True):
    inputs = [x.requires_grad_(backward) for x in (call.q, call.k, call.v)]
    layout = lower(call)
    with Written() as counter:
        out = strategies.run(route, call, layout)
        if backward:
            torch.autograd.grad(out, inputs, out.detach())
    return counter.total


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("axis", scaling.AXES)
def test_ten_times_the_call_writes_about_ten_times_the_bytes(axis, backward):
    route = KernelRoute(BACKENDS["cpu"], "split")
    small, large = (written(route, scaling.AXES[axis](n).case(axis, CPU).call, backward) for n in (1, 10))
    assert large < (1.5 if axis == "blocks" else 12) * small  # more blocks cut up the same tensors


def padded_queries_and_keys(batch):
    kept = keep(40, *(5 + item * 7 % 31 for item in range(batch)))
    return Call(*tensors(batch, 2, 40, 40, 8), kept & kept.mT, Options(1.0))


def holes(batch):
    kept = torch.rand(batch, 1, 1, 40, generator=torch.Generator().manual_seed(0)) < 0.5
    return Call(*tensors(batch, 2, 40, 40, 8), kept, Options(1.0))


@pytest.mark.parametrize("strategy", ["split", "varlen"])
@pytest.mark.parametrize("make", [padded_queries_and_keys, holes])
def test_dead_rows_and_gathers_are_linear_too(make, strategy):
    backend = replace(BACKENDS["cpu"], varlen=lambda q, k, v, *_: q + k.sum(0) + v.sum(0))  # only sizes matter here
    small, large = (written(KernelRoute(backend, strategy), make(batch)) for batch in (6, 60))
    assert large < 13 * small


def test_taking_a_few_heads_at_a_time_is_linear():
    mask = (torch.arange(40) % 3 > 0).view(1, 1, 1, 40)
    calls = (Call(*tensors(1, heads, 40, 40, 8), mask, Options(1.0)) for heads in (4, 40))
    with mock.patch.object(strategies, "WORKSPACE_BYTES", 1):
        small, large = (written(KernelRoute(BACKENDS["cpu"], "split"), call) for call in calls)
    assert large < 12 * small


def test_blocks_that_share_keys_do_not_all_hold_their_gradients_at_once():
    inputs = [x.requires_grad_() for x in tensors(1, 2, 512, 512, 32)]
    call = Call(*inputs, frame_causal(64)((1, 2, 512, 512, 32), CPU), Options(1.0))
    out = strategies.run(KernelRoute(BACKENDS["cpu"], "split"), call, lower(call))
    _, peak_mb = with_peak_memory(lambda: torch.autograd.grad(out, inputs, out.detach()), CPU)
    assert peak_mb * 2**20 < 12 * inputs[0].nbytes  # all of them would be 65 times


@pytest.mark.parametrize(
    "ours,stock,flagged",
    [
        ((1, 10), (2, 20), False),
        ((1, 30), (9, 900), True),  # faster than the work, though far below stock
        ((1, 5), (2, 2), True),
        ((1, 5), (9, 9), False),
        ((1, 11), (None, None), False),
    ],
)
def test_the_benchmark_flags_growth(ours, stock, flagged):
    small, large, *_ = (case.name for case in scaling.cases(CPU))
    results = [
        Measurement(name, backend, ms=figure, peak_mb=1)
        for backend, figures in (("auto", ours), ("stock", stock))
        for name, figure in zip((small, large), figures, strict=True)
    ]
    found = [(growth.axis, growth.measure, growth.flagged) for growth in scaling.growths(results)]
    assert found == [("batch", "time", flagged), ("batch", "memory", False)]


def test_the_command_compares_both_passes(monkeypatch, capsys):
    monkeypatch.setattr(scaling, "AXES", {"batch": lambda factor: custom((factor, 2, 64, 64, 8), "padding")})
    assert main(["bench", "scaling", "--seconds", "0", "--device", "cpu", "--json"]) == 0
    printed = capsys.readouterr()
    memory = {row["passes"]: row for row in json.loads(printed.out)["growth"] if row["measure"] == "memory"}
    assert list(memory) == ["forward", "backward"]
    assert all(1 < row["ours"] < 11 and not row["flagged"] for row in memory.values())
    assert "ten times the" in printed.err
