"""Checks and times routes on a slice of a live call."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import timing, torch_private
from ..backends.cudnn import with_own_strides
from ..call import Call
from ..checks import reference
from ..context import Host
from ..device import Device
from ..errors import first_line, is_out_of_memory, must_propagate
from ..execution import strategies
from ..execution.launch import additive
from ..execution.offers import STOCK, Route
from ..masks.layout import Layout
from ..masks.lowering import lower
from . import faults, policy
from .kinds import slowness
from .plan import Choice

NO_MEMORY = "memory ran out while timing"
_MOST_MASK_ELEMENTS = 2**26
_ROUNDS = 5
_SECONDS = 0.2  # for one kind of call; two rounds always run
_CALLS_PER_LENGTH = 500  # about one image's worth: the calls that a prompt's lengths get
_WAVE_ROWS = 256  # the queries that a multiprocessor works on at once, in most kernels: this or a divisor of it
# Until a choice is timed again. A steady load on a GPU does not show in timings, so none is kept for good.
_BUSY_LIFETIME, _LIFETIME = 3600, 30 * 24 * 3600
TOO_BUSY = "the machine was too busy for a clear timing"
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


def _multiprocessors(call: Call) -> int:
    return torch.cuda.get_device_properties(call.q.device).multi_processor_count if call.q.is_cuda else 0


def whole_waves(items: int, heads: Sequence[int], queries: int, tiles: int, multiprocessors: int) -> tuple[int, int]:
    """One of `heads` and up to `queries`, for about `tiles` that leave no multiprocessor idle in the last wave.

    The whole call has so many waves that its last does not matter, but a slice's would decide the timing.
    """
    wanted = max(multiprocessors, tiles)

    def cost(sizes: tuple[int, int]) -> tuple[bool, float, float]:
        used = items * sizes[0] * sizes[1]
        idle = -used % multiprocessors
        return used > 2 * wanted, max(idle / (used + idle), 0.01), max(used / wanted, wanted / used) * sizes[0]

    count, tiles_a_head = min(itertools.product(heads, range(1, max(1, queries // _WAVE_ROWS) + 1)), key=cost)
    return count, min(tiles_a_head * _WAVE_ROWS, queries)


def _in_whole_waves(call: Call, smaller: Call) -> Call:
    """`smaller`, cut from the call again so that it keeps the GPU as full as the call does."""
    multiprocessors, (items, heads, queries, _) = _multiprocessors(call), smaller.q.shape
    if not multiprocessors or smaller.flops == call.flops or call.offsets or call.options.causal:
        return smaller
    has_rows = call.mask is not None and call.mask.shape[2] > 1  # more of them would take memory
    counts = [count for count in range(1, call.q.shape[1] + 1) if call.head_step(count) == count]
    tiles = items * heads * math.ceil(queries / _WAVE_ROWS)
    heads, queries = whole_waves(items, counts, queries if has_rows else call.q.shape[2], tiles, multiprocessors)
    call, stride = call.part(slice(0, items), slice(0, heads)), call.q.shape[2] // queries
    rows = slice(0, queries * stride, stride)
    mask = call.mask[:, :, rows].contiguous() if has_rows and call.mask is not None else call.mask
    return replace(call, q=call.q[:, :, rows], mask=mask)


def _slice(
    call: Call, layout: Layout, device: Device, thickness: int = 1, all_items: bool = False
) -> tuple[Call, Layout]:
    """Some 15 ms of the call: fewer heads first, as that changes least, then fewer items and queries."""
    budget = thickness * 1.5e12 * (1 if device.kind == "cpu" else 3) / slowness(device, call.q.dtype)
    budget /= 3 if call.needs_grad else 1
    whole, (batch, heads) = call, call.q.shape[:2]
    fewest = min(torch.get_num_threads(), 4) if device.kind == "cpu" else 1  # or threads idle on small blocks
    call = call.part(slice(None), slice(0, call.head_step(max(fewest, int(heads * budget / _work(call, layout))))))
    if layout.pattern:  # fewer queries would shrink its blocks
        return call, layout
    items = batch if all_items else max(4, int(batch * budget / _work(call, layout)))
    smaller = call.part(slice(0, items), slice(None))
    mask_excess = 0 if smaller.mask is None else smaller.mask.numel() / _MOST_MASK_ELEMENTS
    factor = min(int(max(_work(smaller, layout) / budget, mask_excess)), call.q.shape[2] // 1024)
    smaller = _in_whole_waves(whole, _fewer_queries(smaller, factor) if factor > 1 else smaller)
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
    def __init__(self, probe: Call, checks: bool) -> None:
        self.probe, self.checks = probe, checks
        self.routes: dict[str, Route | None] = {}
        self.entrants: dict[str, Callable[[], Tensor]] = {}
        self.first: dict[str, float] = {}
        self.best: dict[str, float] = {}
        self.rejected: dict[str, str] = {}
        self.short_of_memory = False
        self.unsteady = False  # some timing was far from its route's best
        self.busy = False  # most were, or other programs had the CPU

    def enter(self, name: str, run: Callable[[], Tensor], route: Route | None) -> None:
        self.routes[name] = route
        try:
            outputs: list[Tensor] = []
            self.first[name] = timing.seconds(lambda: outputs.append(run()), self.probe.q.device)
            fault = _fault(route, self.probe, outputs[0]) if route and self.checks else ""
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
        route = None if is_out_of_memory(error) else self.routes[name]
        return faults.explain(error, route) if route else f"it raised {first_line(error)}"

    def _step(self, name: str) -> None:
        try:
            out = self.entrants[name]()
            if self.probe.needs_grad:
                torch.autograd.grad(out, (self.probe.q, self.probe.k, self.probe.v), out.detach())
        except Exception as error:
            self.rejected[name] = self._excuse(name, error)

    def run(self) -> None:
        start, own_start = time.perf_counter(), time.thread_time()
        works = {name: partial(partial, self._step, name) for name in self.entrants}
        for finished, samples in enumerate(timing.in_turns(works, self.probe.q.device, 2, _ROUNDS, _SECONDS)):
            samples = {name: times for name, times in samples.items() if name not in self.rejected}
            self.best = {name: min(times) for name, times in samples.items()}
            self.unsteady = any(max(times) > 1.25 * min(times) for times in samples.values())
            # The allowance is for Windows, which counts a thread's time in ticks of 16 ms.
            waited = self.probe.q.is_cpu and time.thread_time() - own_start < 0.8 * (time.perf_counter() - start) - 0.02
            self.busy = waited or looks_busy(samples)
            for name in list(works):
                if name in self.rejected or (finished and self.best[name] >= 1.5 * min(self.best.values())):
                    del works[name]
            if finished and len(works) < 2:
                return


def tune(call: Call, layout: Layout, routes: Sequence[Route], host: Host | None, device: Device) -> tuple[Choice, str]:
    """The choice among `routes` and the host's own call, and why it must not be cached, if it must not."""

    def surprising(choice: Choice) -> bool:
        return choice.live < 0.7 and choice.up_to < choice.live

    thickness = 1
    choice, race = _time(call, layout, routes, host, device)
    if surprising(choice):
        # Far less work that takes longer: a thin slice overrates what launches cost, most on a busy machine.
        thickness = 4
        choice, race = _time(call, layout, routes, host, device, thickness)
    if len(race.probe.q) < len(call.q) and not layout.whole and choice.route != STOCK:
        # Items have blocks of their own, and what those cost need not grow in step with their number.
        choice, race = _time(call, layout, routes, host, device, thickness, earlier=race)
    doubts = {
        NO_MEMORY: race.short_of_memory,
        TOO_BUSY: race.unsteady and surprising(choice),
        "attnswitch met a bug of its own": any(why.startswith(faults.OURS) for why in race.rejected.values()),
    }
    return replace(choice, expires=expiry(race.busy)), next((doubt for doubt, holds in doubts.items() if holds), "")


def looks_busy(samples: dict[str, list[float]]) -> bool:
    """Whether most timings of some work were far over its best."""
    return any(statistics.median(times) > 1.25 * min(times) for times in samples.values())


def expiry(busy: bool = False) -> int:
    """When a choice that was timed just now is to be timed again."""
    return round(time.time() + (_BUSY_LIFETIME if busy else _LIFETIME))


def _time(
    call: Call, layout: Layout, routes: Sequence[Route], host: Host | None, device: Device,
    thickness: int = 1, earlier: _Race | None = None,
) -> tuple[Choice, _Race]:  # fmt: skip
    """Checks and times the routes on a slice. After an `earlier` race, times its best three on every batch item."""
    with _unobserved():
        probe, probe_layout = _slice(call, layout, device, thickness, all_items=earlier is not None)
        probe = _own_leaves(probe)
        race = _Race(probe, checks=earlier is None)
        if earlier is not None:
            race.rejected, race.short_of_memory = dict(earlier.rejected), earlier.short_of_memory
            routes = sorted((r for r in routes if r.name in earlier.best), key=lambda r: earlier.best[r.name])[:3]
        if host is not None:
            given = probe
            if probe.mask is not None and probe.mask.dtype == torch.bool and probe.q.shape[1] < call.q.shape[1]:
                # Stock converts a bool mask once for all heads; scaled up from a few, that would flatter us.
                given = replace(probe, mask=additive(probe.mask, probe.q.dtype))
            if probe.needs_grad and device.cudnn and device.torch < (2, 14):
                # If stock is cuDNN, the model's own backward pass must not inherit the plan that this one leaves.
                given = replace(given, k=with_own_strides(given.k))
            race.enter(STOCK, partial(host.run, given), None)
        for route in routes:
            race.enter(route.name, partial(strategies.run, route, probe, probe_layout), route)
        race.run()
    scale = _work(call, layout) / _work(probe, probe_layout)
    seconds = {name: best * scale for name, best in race.best.items()}
    lowering = timing.seconds(lambda: lower(call), call.q.device) if call.mask is not None else 0.0
    wait, planning = _wait(call, device), {}
    if host is not None and STOCK in seconds and host.kernel(call) == "cudnn":
        planning[STOCK] = race.first[STOCK] - race.best[STOCK]
    for route in routes:
        if route.name in seconds:
            # Reading the mask makes the host wait, and so does the guard of an approximate route.
            seconds[route.name] += lowering + wait * ((call.mask is not None) + (not route.exact))
            extra = max(0.0, race.first[route.name] - race.best[route.name]) if route.backend.replans else 0.0
            if route.strategy == "dense":  # most models keep these lengths, so it is charged once they do change
                planning[route.name] = extra
            else:  # the blocks' lengths, which change with each prompt
                seconds[route.name] += extra / _CALLS_PER_LENGTH
    choice = policy.decide(routes, seconds, race.rejected, probe_layout, device.kind == "cpu")
    return replace(choice, planning={name: extra for name, extra in planning.items() if extra > 0} or None), race


def _wait(call: Call, device: Device) -> float:
    """How long a GPU is left idle by one wait of the host: a value's way back, and the next launch."""
    if device.kind == "cpu":
        return 0.0
    value = call.q.detach()[0, 0, 0, 0]
    return min(timing.seconds(lambda: value + float(value), call.q.device) for _ in range(3))
