"""The autotuner: checks and times routes, each whole and on a slice of a live call."""

import functools
import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from .. import timing
from ..backends import BACKENDS
from ..backends.cudnn import with_own_strides
from ..call import Call
from ..checks.checker import Checker, Fault, check_slice
from ..context import Context, Run
from ..device import Device
from ..errors import first_line, is_out_of_memory, must_propagate
from ..execution import slices
from ..execution.launch import additive
from ..execution.strategies import WORKSPACE_BYTES
from ..masks.layout import Layout
from ..masks.lowering import lower
from ..plan import Choice
from ..reasons import Reason
from ..route import STOCK, Route, is_sparse
from . import policy

NO_MEMORY = "memory ran out while timing"
_log = logging.getLogger("attnswitch")
_ROUNDS = 5
_SECONDS = 0.2  # for one kind of call; two rounds always run
_CALLS_PER_LENGTH = 500  # about one image's worth: the calls over which cuDNN's planning for a length is spread
# Until a choice is timed again. A steady load on a GPU does not show in timings, so none is kept for good.
_SHORT_LIFETIME, _LIFETIME = 3600, 30 * 24 * 3600


def why_failed(route: Route, error: Exception) -> str:
    """The reason for dropping a route. Raises the error where it is not the route's own."""
    if must_propagate(error) or (route.name == STOCK and not is_out_of_memory(error)):
        raise error
    _log.debug("attnswitch: %s failed", route.name, exc_info=error)
    return error.args[0] if isinstance(error, Fault) else Reason("raised", error=first_line(error))


@dataclass
class _TimedRoute:
    """One route on its slice."""

    route: Route
    probe: Call
    layout: Layout
    scale: float  # from the slice's time to the call's
    context: Context
    density: float = 1.0
    first: float = 0.0  # seconds on the slice, cold
    best: float = 0.0


@dataclass
class _Timing:
    checker: Checker
    trials: dict[str, _TimedRoute] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)
    short_of_memory: bool = False
    unsteady: bool = False  # some timing was far from its route's best
    busy: bool = False  # most were, or other programs had the CPU

    def enter(self, trial: _TimedRoute, check: bool) -> None:
        self.trials[trial.route.name], outputs = trial, []
        try:
            trial.first = timing.seconds(lambda: outputs.append(self._forward(trial)), trial.probe.q.device)
            if check and trial.route.name != STOCK and not is_sparse(trial.route.name):  # those two are judged live
                check_slice(trial.route, trial.probe, outputs[0])
        except Exception as error:
            self._reject(trial, error)

    def _reject(self, trial: _TimedRoute, error: Exception) -> None:
        self.rejected[trial.route.name] = why_failed(trial.route, error)
        self.short_of_memory |= is_out_of_memory(error)
        self.trials.pop(trial.route.name, None)

    def _forward(self, trial: _TimedRoute) -> Tensor:
        out, errors, densities = trial.route(trial.probe, trial.layout, trial.context)
        if errors is None and not trial.route.exact:
            self.checker.measure(trial.probe, out, trial.context)  # every call will pay for it
        trial.density = statistics.fmean(densities or [1.0])
        return out

    def _step(self, trial: _TimedRoute) -> None:
        try:
            out, probe = self._forward(trial), trial.probe
            if probe.needs_grad:
                torch.autograd.grad(out, (probe.q, probe.k, probe.v), out.detach())
        except Exception as error:
            self._reject(trial, error)

    def run(self, device: torch.device) -> None:
        start, own_start = time.perf_counter(), time.thread_time()
        works = {name: partial(partial, self._step, trial) for name, trial in self.trials.items()}
        for finished, samples in enumerate(timing.in_turns(works, device, 2, _ROUNDS, allowed_seconds=_SECONDS)):
            samples = {name: times for name, times in samples.items() if name in self.trials}
            for name, times in samples.items():
                self.trials[name].best = min(times)
            self.unsteady = any(max(times) > 1.25 * min(times) for times in samples.values())
            # The allowance is for Windows, which counts a thread's time in ticks of 16 ms.
            waited = (
                device.type == "cpu" and time.thread_time() - own_start < 0.8 * (time.perf_counter() - start) - 0.02
            )
            self.busy = waited or any(statistics.median(times) > 1.25 * min(times) for times in samples.values())
            seconds = {name: trial.best * trial.scale for name, trial in self.trials.items()}
            for name in list(works):
                if name not in seconds or (finished and seconds[name] >= 1.5 * min(seconds.values())):
                    del works[name]
            if finished and len(works) < 2:
                return


def tune(
    call: Call, layout: Layout, routes: Sequence[Route], device: Device, checker: Checker, context: Context
) -> tuple[Choice, str | None]:
    """The choice among the routes, of which stock may be one, and why it must not be cached, if it must not."""
    sparse = any(is_sparse(route.name) for route in routes)

    def surprising(choice: Choice) -> bool:
        return choice.live < 0.7 and choice.up_to < choice.live

    timed = partial(_time, call, layout, routes, device, checker, context)
    choice, result = timed()
    if not sparse and (all_queries := surprising(choice)):
        # Far less work that takes longer: with fewer queries, each block still pays for its launch and its keys.
        choice, result = timed(all_queries)
    few_items = any(len(trial.probe.q) < len(call.q) for trial in result.trials.values())
    if not sparse and few_items and not layout.whole and choice.route != STOCK:
        # Items have blocks of their own, and what those cost need not grow in step with their number.
        choice, result = timed(all_queries, earlier=result)
    # A loss that is cached by mistake would cost later runs their gain too.
    doubtful_loss = result.busy and not is_sparse(choice.route) if sparse else result.unsteady and surprising(choice)
    doubt = (
        NO_MEMORY
        if result.short_of_memory
        else "the machine was too busy for a clear timing"
        if doubtful_loss
        else None
    )
    lifetime = _SHORT_LIFETIME if result.busy or result.rejected else _LIFETIME
    return replace(choice, expires=round(time.time() + lifetime)), doubt


def _time(
    call: Call,
    layout: Layout,
    routes: Sequence[Route],
    device: Device,
    checker: Checker,
    context: Context,
    all_queries: bool = False,
    earlier: _Timing | None = None,
) -> tuple[Choice, _Timing]:
    """After an `earlier` timing, times stock and its best three routes on every batch item."""
    result = _Timing(checker)
    if earlier is not None:
        result.rejected, result.short_of_memory = dict(earlier.rejected), earlier.short_of_memory
        routes = [t.route for t in sorted(earlier.trials.values(), key=lambda t: (t.route.name != STOCK, t.best))[:4]]
    with slices.unobserved():
        cut = functools.cache(partial(slices.cut, call, layout, device, all_items=earlier is not None))
        for route in routes:
            # Sparse attention's cost does not shrink in step with the queries, nor its launches with the heads.
            sparse_heads = 1 if call.q.is_cpu else WORKSPACE_BYTES // call.q[:, 0].nbytes
            probe, lowered = cut(True, heads=sparse_heads) if is_sparse(route.name) else cut(all_queries)
            scale = slices.work(call, layout) / slices.work(probe, lowered)
            probe = _for_stock(probe, call, device) if route.name == STOCK and route.exact else probe
            result.enter(
                _TimedRoute(
                    route, probe, lowered, scale, context=context._replace(run=Run(), tuning=True, early=False)
                ),
                not earlier,
            )
        result.run(call.q.device)
    lowering = timing.seconds(lambda: lower(call), call.q.device) if call.mask is not None else 0.0
    seconds = {}
    for name, trial in result.trials.items():
        backend = BACKENDS.get(name.partition("/")[0])
        planning = max(0.0, trial.first - trial.best) / _CALLS_PER_LENGTH if backend and backend.replans else 0.0
        seconds[name] = trial.best * trial.scale + planning + (lowering if name != STOCK else 0.0)
    if any(is_sparse(route.name) for route in routes):
        densities = {name: trial.density for name, trial in result.trials.items() if is_sparse(name)}
        dense_route = next(route.name for route in routes if not is_sparse(route.name))
        return policy.decide_sparse(dense_route, seconds, densities, result.rejected), result
    return policy.decide(routes, seconds, result.rejected, lowered, on_cpu=device.kind == "cpu"), result


def _for_stock(probe: Call, call: Call, device: Device) -> Call:
    if probe.mask is not None and probe.mask.dtype == torch.bool and probe.q.shape[1] < call.q.shape[1]:
        # Stock converts a bool mask once for all heads; scaled up from a few, that would flatter us.
        probe = replace(probe, mask=additive(probe.mask, probe.q.dtype))
    if probe.needs_grad and device.cudnn and device.torch < (2, 14):
        # If stock is cuDNN, the model's own backward pass must not inherit the plan that this one leaves.
        probe = replace(probe, k=with_own_strides(probe.k))
    return probe
