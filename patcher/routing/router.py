"""The door for hosts, and the hot path: recognise a call, lower its mask, run its fallback chain and count it."""

import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import device as devices
from .. import torch_private
from ..call import Call
from ..checks import guard, reference
from ..context import Context, Host, Run
from ..device import Device
from ..errors import BackendUnavailable, command, is_out_of_memory, must_propagate
from ..execution import strategies
from ..execution.offers import SPARSE, STOCK, Route
from ..execution.pieces import token_major
from ..masks.layout import BIAS, NONE, Layout
from ..masks.lowering import lower
from ..report import Report, Row
from ..settings import Settings
from ..sparse import schedule
from ..verdict import Wording, with_verdict
from . import faults, kinds, plan, policy, switches, tuner
from .mask_reads import MaskReads
from .plan import Plan
from .planner import FallbackChain, Planner, facts_of
from .policy import Candidate
from .shortcuts import Shortcuts
from .tally import Tally

# Wraps each call, to time or capture it: (call, context, a function that runs the call) -> output.
Observer = Callable[[Call, Context, Callable[[], Tensor]], Tensor]

_MOST_SIGNATURES = 1024
_BY_TOKEN = {"efficient": True, "math": False}  # torch's other kernels lay their result out like q
_serials = itertools.count(1)
ROUTERS: "weakref.WeakValueDictionary[str, Router]" = weakref.WeakValueDictionary()  # by token


@dataclass(eq=False)
class _Signature:
    """What is known of the calls of exactly one shape, dtype and set of options."""

    device: Device
    kernel: str | None = None  # torch's, where the caller gets its result as it is, and so may `.view` it
    stock_row: Row | None = None  # set where every such call goes straight to stock
    chains: dict[tuple[str, bool, int], FallbackChain] = field(default_factory=dict)


class _Thread(threading.local):
    run: Run | None = None


class _Fault(Exception):
    """A route's result failed its check."""


def _clear(signatures: dict[Any, _Signature], shortcuts: Shortcuts) -> None:
    """Not a method, which would keep a router and its token alive in a cycle."""
    signatures.clear()
    shortcuts.clear()


def retune() -> int:
    """Forgets every timing, in the cache and in this process, so that each kind of call is timed again.

    Pinned plans stay. Returns how many cached choices were dropped.
    """
    dropped = plan.forget_all()
    for router in list(ROUTERS.values()):
        router._planner.forget()
    return dropped


class Router:
    """Routes the calls of one patch."""

    def __init__(self, settings: Settings, observer: Observer | None = None, owner: str = "patch") -> None:
        self.settings, self.observer = settings, observer
        self.shortcuts = Shortcuts()
        # A compiled graph holds this in place of the router. With the owner and the settings in it, a saved graph
        # cannot bind to an unrelated router in another process. A number could turn symbolic.
        self.token = f"{owner}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:12]}-{next(_serials)}"
        ROUTERS[self.token] = self
        self.compiled = False
        self.locate: Callable[[Context], Context] | None = None  # adds what the host finds out, such as the step
        self._tally = Tally()
        self.sampling, self.stopwatch = self._tally.sampling, self._tally.stopwatch
        self._signatures: dict[tuple[Any, ...], _Signature] = {}
        self._planner = Planner(settings, self._tally, partial(_clear, self._signatures, self.shortcuts))
        self._checked: dict[tuple[str, str], int] = {}  # the largest call on which a route has proved right
        self._thread, self._latest_run = _Thread(), Run()

    def __reduce__(self) -> tuple[Any, ...]:
        return Router, (self.settings,)  # a copied model gets a router and a report of its own

    @property
    def plan(self) -> Plan:
        """The choices that were used."""
        return self._planner.plan

    def report(self, wording: Wording | None = None) -> Report:
        report = self._tally.report()
        report.notes += self._planner.notes(has_run=bool(report.calls))
        return with_verdict(report, self.settings, wording)

    def reset(self) -> None:
        """Starts the report, and what is known of each layer, afresh. Choices stay."""
        self._planner.keep_counts()
        self._tally.reset()
        self._thread, self._latest_run = _Thread(), Run(self._latest_run.step, self._latest_run.steps)

    def start_run(self, steps: int | None = None) -> Run:
        """Begins a generation in this thread. Threads that begin none, such as a model's workers, follow it."""
        run = self._thread.run = self._latest_run = Run(0, steps)
        return run

    def set_step(self, step: int, steps: int | None = None) -> None:
        """Moves this thread's run to a step. An earlier step than the last begins a new run."""
        run = self._thread.run
        if run is None or step < (run.step or 0):
            run = self.start_run()
        run.step, run.steps = step, steps or run.steps

    def context(self, component: str = "", layer: str = "", branch: Hashable = None) -> Context:
        run = self._thread.run or self._latest_run
        return Context(run, component, layer, run.step, run.steps, branch)

    def note(self, text: str, warn: bool = False) -> None:
        """Adds a line to the report, such as why a call was not routed."""
        self.shortcuts.saw(None)
        self._tally.note(text, warn)

    def count_stock(self, call: Call, context: Context, reason: str) -> None:
        """Counts a call that stays with its host, and whose mask must not be read."""
        self.shortcuts.saw(None)
        layout = NONE if call.mask is None else BIAS
        self._tally.row(call, layout, context.component, Candidate(None, reason), {}).count += 1

    def attend(self, call: Call, host: Host, context: Context) -> Tensor:
        """The call's result, by the first route of its fallback chain that works."""
        if self.locate is not None and (self.settings.fast or call.mask is not None):  # nothing else needs the step
            context = self.locate(context)
        if self.observer is None:
            return self._attend(call, host, context)
        self.shortcuts.saw(None)
        return self.observer(call, context, lambda: self._attend(call, host, context))

    def _attend(self, call: Call, host: Host, context: Context) -> Tensor:
        q, k, mask = call.q, call.k, call.mask
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            self.count_stock(call, context, "a CUDA graph is being captured")
            return host.stock(call)
        if torch_private.in_forward_ad():
            self.count_stock(call, context, "only stock has forward-mode derivatives")
            return host.stock(call)
        key = (
            q.shape, k.shape, call.v.shape[3], q.dtype, q.device, q.stride(3), k.stride(3), call.v.stride(3),
            None if mask is None else (mask.shape, mask.dtype, mask.requires_grad),
            call.options, call.offsets is None, call.exact_only, host.name, host.kernel, context.component,
            kinds.is_training(call), torch.are_deterministic_algorithms_enabled(), switches.read(),
        )  # fmt: skip
        signature = self._signatures.get(key) or self._add_signature(key, call, host, context)
        self.shortcuts.saw(signature.stock_row)
        self._tally.start_call(id(signature), call)
        stock_row, reads = signature.stock_row, None
        if stock_row is None and mask is not None and (reads := MaskReads.of(context)):
            stock_row = reads.settled(signature, context.step)
        if stock_row is not None:
            try:
                out = host.stock(call)
                self._tally.count(stock_row)
                return out
            except Exception as error:
                if not (signature.chains and is_out_of_memory(error)):  # else the chain has something smaller
                    raise
        call.math_gradients = call.needs_grad and host.kernel(call) == "math"
        if signature.kernel and call.by_token is None:
            call.by_token = _BY_TOKEN.get(signature.kernel, token_major(q))
        layout = NONE
        if mask is not None or call.offsets is not None:
            layout = self._lower(call, reads.known(context) if reads else None)
        if torch_private.is_any_autocast_enabled() and torch.is_autocast_enabled(kind := q.device.type):
            # Hosts have cast already, and a route's float32 steps must stay so.
            as_called = torch.autocast(kind, torch.get_autocast_dtype(kind))
            host = host._replace(run=as_called(host.run), original=host.original and as_called(host.original))
            with torch.autocast(kind, enabled=False):
                return self._run_chain(signature, call, layout, host, context)
        return self._run_chain(signature, call, layout, host, context)

    def _lower(self, call: Call, known: dict[Any, Any] | None = None) -> Layout:
        """Reading a mask takes memory that stock does not need, and any mask may run as a bias."""
        try:
            with torch_private.unrecorded():
                return lower(call, known)
        except Exception as error:
            if call.mask is None or must_propagate(error) or not is_out_of_memory(error):
                raise
        self._tally.note("Memory ran out while reading a mask, so some calls skipped none of its hidden keys.")
        return BIAS

    def _add_signature(self, key: tuple[Any, ...], call: Call, host: Host, context: Context) -> _Signature:
        if len(self._signatures) >= _MOST_SIGNATURES:
            self._signatures.clear()
        signature = _Signature(devices.describe(call.q.device))
        if 0 in (call.q.numel(), call.k.numel(), call.v.numel()):
            signature.stock_row = self._tally.row(
                call, NONE, context.component, Candidate(None, "the call is empty"), {}
            )
        elif reason := policy.stays_on_stock(self.settings, facts_of(call, host, signature.device)):
            layout = self._lower(call)
            signature.stock_row = self._tally.row(call, layout, context.component, Candidate(None, reason), {})
        elif host.original is None:
            signature.kernel = host.kernel(call)
        self._signatures[key] = signature
        return signature

    def _run_chain(self, signature: _Signature, call: Call, layout: Layout, host: Host, context: Context) -> Tensor:
        shape = kinds.shape_class(layout)
        chain = signature.chains.get(shape)
        if chain is None:
            chain = signature.chains[shape] = self._planner.chain(call, layout, host, signature.device)
        skipped, shortage = "", None  # why an earlier candidate did not serve
        for index, candidate in enumerate(chain.candidates):
            route, measured = candidate.route, None
            if layout.live > candidate.up_to:
                skipped = "too little is hidden to gain"
                continue
            if route and not strategies.launches_kernel(route, call, layout, signature.device):
                skipped = f"{route.family} takes no block of this call"
                continue
            try:
                if route is None:
                    out = host.stock(call)
                elif route.exact:
                    out = self._run_exact(route, call, layout, chain.kind, signature.device)
                elif route.strategy == SPARSE:
                    dense = next(c.route for c in chain.candidates if c.exact) or host.run
                    out, measured = schedule.attend(candidate, call, layout, context, chain.kind, self.settings, dense)
                else:
                    out, measured = guard.run(route, call, layout, context, chain.kind, self.settings)
            except guard.Declined as declined:
                skipped = declined.reason
                self._tally.note(declined.note, warn=True)
                continue
            except Exception as error:
                if is_out_of_memory(error) and not must_propagate(error):
                    # Memory comes and goes, so this is not held against the route. The traceback holds tensors.
                    shortage = shortage or error.with_traceback(None)
                    skipped = f"{route.name if route else STOCK} ran out of memory"
                    continue
                if route is None or must_propagate(error):
                    raise
                reason = str(error) if isinstance(error, _Fault) else faults.explain(error, route)
                self._planner.rule_out(route, chain.kind, reason)
                signature.chains.pop(shape, None)  # another thread may have met the same fault
                break
            if (row := chain.rows.get((index, skipped))) is None:
                shown = candidate._replace(reason=skipped or candidate.reason)
                row = chain.rows[index, skipped] = self._tally.row(
                    call, layout, context.component, shown, chain.refused
                )
            self._tally.count(row)
            row.live = layout.live
            if route is None and index == 0 and call.mask is None and call.offsets is None:
                signature.stock_row = row  # with no mask to read, every such call will go the same way
            elif call.mask is not None and (reads := MaskReads.of(context)):
                stock_won = route is None and all(layout.live > c.up_to for c in chain.candidates[:index])
                reads.record(signature, context.step, row if stock_won else None)
            if measured:
                row.add_measurement(*measured)
            return out
        else:
            raise shortage or BackendUnavailable(
                f"No backend can run this call ({chain.kind}). {chain.reasons()}. Run {command('doctor')}."
            )
        return self._run_chain(signature, call, layout, host, context)

    def _run_exact(self, route: Route, call: Call, layout: Layout, kind: str, device: Device) -> Tensor:
        """Runs a route, and checks each new largest call: some faults show only at full length."""
        size, checked = call.flops, self._checked.get((kind, route.name), 0)
        if size <= checked:
            return strategies.run(route, call, layout)
        needs_trial = not checked and (call.needs_grad or call.options.dropout)
        if needs_trial and (fault := tuner.trial(route, call, layout, device)):
            raise _Fault(fault)
        out = strategies.run(route, call, layout)
        verdict = None if call.options.dropout else reference.judge(call, out)
        if verdict and not verdict.exact:
            raise _Fault(f"it failed its check: {verdict}")
        if verdict is None or verdict.conclusive:
            self._checked[kind, route.name] = size
        return out
