"""Checks and times routes on a slice of a live call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import timing, torch_private
from ..call import Call
from ..checks import reference
from ..device import Device
from ..errors import first_line, is_out_of_memory, must_propagate
from ..execution import strategies
from ..execution.launch import additive
from ..masks.layout import Layout
from ..masks.lowering import lower
from . import policy
from .kinds import slowness
from .offers import STOCK, Route
from .plan import Choice

_MOST_MASK_ELEMENTS = 2**26
_ROUNDS = 5
_SECONDS = 0.2  # for one kind of call; two rounds always run
_CALLS_PER_LENGTH = 500  # about one image's worth: what a kernel that plans for each length can spread that over
_NONSENSE = 0.25  # an approximate kernel's error above this is a fault; below it, each layer is judged alone


def _work(call: Call, layout: Layout) -> float:
    return call.flops * (layout.live if call.offsets and layout.live else 1)


def _fewer_queries(call: Call, factor: int) -> Call:
    if call.offsets is None and not call.options.causal:
        mask = call.mask
        if mask is not None and mask.shape[2] > 1:
            mask = mask[:, :, ::factor].contiguous()
        return replace(call, q=call.q[:, :, ::factor], mask=mask)
    if call.mask is not None:
        return call
    # The diagonal has to stay where it is, so queries and keys are both cut short.
    share = 1 / factor if call.offsets and len(call.offsets[0]) > factor else factor**-0.5
    queries, keys = (max(1, int(tensor.shape[2] * share)) for tensor in (call.q, call.k))
    offsets = call.offsets and (
        tuple(min(offset, queries) for offset in call.offsets[0]),
        tuple(min(offset, keys) for offset in call.offsets[1]),
    )
    return replace(call, q=call.q[:, :, :queries], k=call.k[:, :, :keys], v=call.v[:, :, :keys], offsets=offsets)


def _slice(call: Call, layout: Layout, device: Device, thickness: int = 1) -> tuple[Call, Layout]:
    """Some 15 ms of the call: fewer heads first, as that changes least, then fewer items and queries."""
    budget = thickness * 1.5e12 * (1 if device.kind == "cpu" else 3) / slowness(device, call.q.dtype)
    budget /= 3 if call.needs_grad else 1
    batch, heads = call.q.shape[:2]
    fewest = min(torch.get_num_threads(), 4) if device.kind == "cpu" else 1  # or threads idle on small blocks
    call = call.part(slice(None), slice(0, call.head_step(max(fewest, int(heads * budget / _work(call, layout))))))
    items = max(4, int(batch * budget / _work(call, layout)))
    smaller = call.part(slice(0, items), slice(None))
    mask_excess = 0 if smaller.mask is None else smaller.mask.numel() / _MOST_MASK_ELEMENTS
    factor = min(int(max(_work(smaller, layout) / budget, mask_excess)), call.q.shape[2] // 1024)
    smaller = _fewer_queries(smaller, factor) if factor > 1 else smaller
    lowered = lower(smaller)
    if (lowered.whole, lowered.form == "bias") == (layout.whole, layout.form == "bias") and lowered.live:
        return smaller, lowered
    return call, layout


def _own_leaves(call: Call) -> Call:
    """Cut off from the caller's graph, and without dropout, which would draw random numbers."""
    training = call.needs_grad
    q, k, v = (tensor.detach().requires_grad_(training) for tensor in (call.q, call.k, call.v))
    mask = call.mask
    if mask is not None:
        mask = mask.detach().requires_grad_(training and mask.requires_grad)
    return replace(call, q=q, k=k, v=v, mask=mask, options=call.options._replace(dropout=0.0))


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Gradient checkpointing counts what a forward pass saves, and must not count a trial's tensors."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor), torch_private.unrecorded():
        yield


def _fault(route: Route, probe: Call, out: Tensor) -> str:
    verdict = reference.judge(probe, out)
    if not (verdict.exact if route.exact else verdict.error <= _NONSENSE):
        return f"it failed its check: {verdict}"
    if probe.needs_grad and not (verdict := reference.judge_gradients(probe, out)).exact:
        return f"its gradients failed their check: {verdict}"
    return ""


def trial(route: Route, call: Call, layout: Layout, device: Device) -> str:
    """What is wrong with the route on a slice of the call, gradients included; empty if nothing is."""
    with _unobserved():
        probe, layout = _slice(call, layout, device)
        probe = _own_leaves(probe)
        return _fault(route, probe, strategies.run(route, probe, layout))


class _Race:
    def __init__(self, probe: Call) -> None:
        self.probe = probe
        self.entrants: dict[str, Callable[[], Tensor]] = {}
        self.first: dict[str, float] = {}
        self.best: dict[str, float] = {}
        self.rejected: dict[str, str] = {}
        self.short_of_memory = False
        self.unsteady = False

    def enter(self, name: str, run: Callable[[], Tensor], route: Route | None) -> None:
        try:
            outputs: list[Tensor] = []
            self.first[name] = timing.seconds(lambda: outputs.append(run()), self.probe.q.device)
            fault = _fault(route, self.probe, outputs[0]) if route else ""
        except Exception as error:
            fault = self._excuse(name, error)
        if fault:
            self.rejected[name] = fault
        else:
            self.entrants[name] = run

    def _excuse(self, name: str, error: Exception) -> str:
        if must_propagate(error) or (name == STOCK and not is_out_of_memory(error)):
            raise error
        self.short_of_memory |= is_out_of_memory(error)
        return f"it raised {first_line(error)}"

    def _step(self, name: str) -> None:
        try:
            out = self.entrants[name]()
            if self.probe.needs_grad:
                torch.autograd.grad(out, (self.probe.q, self.probe.k, self.probe.v), out.detach())
        except Exception as error:
            self.rejected[name] = self._excuse(name, error)

    def run(self) -> None:
        works = {name: partial(partial, self._step, name) for name in self.entrants}
        for finished, samples in enumerate(timing.in_turns(works, self.probe.q.device, 2, _ROUNDS, _SECONDS)):
            samples = {name: times for name, times in samples.items() if name not in self.rejected}
            self.best = {name: min(times) for name, times in samples.items()}
            self.unsteady = any(max(times) > 1.25 * min(times) for times in samples.values())
            for name in list(works):
                if name in self.rejected or (finished and self.best[name] >= 1.5 * min(self.best.values())):
                    del works[name]
            if finished and len(works) < 2:
                return


def tune(
    call: Call,
    layout: Layout,
    routes: Sequence[Route],
    stock: Callable[[Call], Tensor] | None,
    device: Device,
) -> tuple[Choice, bool]:
    """The choice among `routes` and `stock`, and whether it is fit to keep beyond this process."""

    def surprising(choice: Choice) -> bool:
        return choice.live < 0.7 and choice.up_to < choice.live

    choice, race = _time(call, layout, routes, stock, device, 1)
    if surprising(choice):
        # Far less work that takes longer: a thin slice overrates what launches cost, most on a busy machine.
        choice, race = _time(call, layout, routes, stock, device, 4)
    return choice, not (race.short_of_memory or (race.unsteady and surprising(choice)))


def _time(
    call: Call,
    layout: Layout,
    routes: Sequence[Route],
    stock: Callable[[Call], Tensor] | None,
    device: Device,
    thickness: int,
) -> tuple[Choice, _Race]:
    with _unobserved():
        probe, probe_layout = _slice(call, layout, device, thickness)
        probe = _own_leaves(probe)
        race = _Race(probe)
        if stock is not None:
            given = probe
            if probe.mask is not None and probe.mask.dtype == torch.bool and probe.q.shape[1] < call.q.shape[1]:
                # Stock converts a bool mask once for all heads; scaled up from a few, that would flatter us.
                given = replace(probe, mask=additive(probe.mask, probe.q.dtype))
            race.enter(STOCK, lambda: stock(given), None)
        for route in routes:
            race.enter(route.name, partial(strategies.run, route, probe, probe_layout), route)
        race.run()
    scale = _work(call, layout) / _work(probe, probe_layout)
    lowering = timing.seconds(lambda: lower(call), call.q.device) if call.mask is not None else 0.0
    seconds = {name: best * scale + (name != STOCK) * lowering for name, best in race.best.items()}
    for route in routes:
        if route.backend.replans and route.name in seconds:
            seconds[route.name] += max(0.0, race.first[route.name] - race.best[route.name]) / _CALLS_PER_LENGTH
    return policy.decide(routes, seconds, race.rejected, probe_layout, device.kind == "cpu"), race
