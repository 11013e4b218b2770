"""The door for hosts, and the hot path: recognise a call, lower its mask, run its fallback chain and count it."""

import hashlib
import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import device as devices
from .. import plan, torch_private
from ..call import Call
from ..checks.checker import Checker
from ..context import Baseline, Context, Run
from ..device import Device
from ..errors import is_out_of_memory, must_propagate
from ..execution import call_keys
from ..execution.available_routes import has_long_block
from ..execution.indexing import token_major
from ..masks.layout import BIAS, NONE, Layout
from ..masks.lowering import forget_masks, lower
from ..plan import Plan
from ..reasons import PYTHON, Reason, Wording
from ..report import Report
from ..route import SPARSE
from ..settings import Settings
from ..timing import Interval
from ..verdict import with_verdict
from . import policy, schedule, switches
from .baseline_cache import BaselineCache
from .counts import Counts, RowLabel
from .fallback import Attempt, Served
from .planner import FallbackChain, Planner, facts_of
from .policy import Candidate
from .steps import Steps

T = TypeVar("T")
# Wraps each call, to time or capture it: (call, context, a function that runs the call) -> output.
Observer = Callable[[Call, Context, Callable[[], Tensor]], Tensor]

_MOST_SIGNATURES = 1024
_BY_TOKEN = {"efficient": True, "math": False}  # torch's other kernels lay their result out like q
_NO_LONG_BLOCK = Reason("no_long_block")
_serials = itertools.count(1)
ROUTERS: "weakref.WeakValueDictionary[str, Router]" = weakref.WeakValueDictionary()  # by token


@dataclass(eq=False)
class _Signature:
    """What is known of the calls of exactly one shape, dtype and set of options."""

    device: Device
    kernel: str | None = None  # torch's, where the caller gets its result as it is, and so may `.view` it
    chains: dict[tuple[Any, ...], FallbackChain] = field(default_factory=dict)


def retune() -> int:
    """Forgets every timing, in the cache and in this process, so that each kind of call is timed again.

    Pinned plans stay. Returns how many cached choices were dropped.
    """
    dropped = plan.forget_all()
    for router in list(ROUTERS.values()):
        router._planner.forget()
        router._forget_signatures()
    return dropped


class Router:
    """Routes the calls of one patch."""

    def __init__(self, settings: Settings, observer: Observer | None = None, owner: str = "patch") -> None:
        self.settings, self.observer = settings, observer
        # A compiled graph holds this in place of the router. With the owner and the settings in it, a saved graph
        # cannot bind to an unrelated router in another process. A number could turn symbolic.
        self.token = f"{owner}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:12]}-{next(_serials)}"
        ROUTERS[self.token] = self
        self.compiled = False
        self.steps, self._counts, self._baseline_cache = Steps(), Counts(), BaselineCache()
        self.set_step, self.note, self.sampling = self.steps.set, self._counts.note, self._counts.sampling
        weakref.finalize(self, forget_masks)
        self._checker = Checker(settings.error_budget if settings.fast else None)
        self._planner = Planner(settings, self._counts, self._checker)
        self._signatures: dict[tuple[Any, ...], _Signature] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Router, (self.settings,)  # a copied model gets a router and a report of its own

    @property
    def plan(self) -> Plan:
        """The choices that were used, and the others of a pinned plan, so that saving it again loses none."""
        used, pinned = self._planner.plan, self.settings.plan
        return used if pinned is None else used.merged(pinned)

    def report(self, wording: Wording = PYTHON) -> Report:
        report = self._counts.report()
        report.notes += self._planner.notes(has_run=bool(report.calls))
        return with_verdict(report, self.settings, wording)

    def reset(self) -> None:
        """Starts the report, and what is known of each layer, afresh. Choices stay."""
        self._counts.reset()
        self.steps.run.forget()

    def start_run(self, steps: int | None = None) -> Run:
        return self.steps.start(0, steps)

    def context(self, component: str = "", layer: str = "", branch: Hashable = None, **more: Any) -> Context:
        run = self.steps.run
        return Context(run, component, layer, run.step, steps=run.steps, branch=branch, **more)

    def count_stock(self, call: Call, context: Context, reason: str) -> None:
        """Counts a call that stays with its host, and whose mask must not be read."""
        self._counts.count(self._stock_label(call, NONE if call.mask is None else BIAS, context, reason), context)

    def remember_calls(self, key: Hashable, signatures: list[Any]) -> None:
        """Notes the calls to which a host's arguments led. `key` describes those, and must always lead to the same."""
        self._baseline_cache.remember_calls((key, switches.read()), signatures)

    def run_unrouted(self, key: Hashable, context: Context, stock: Callable[[], T]) -> T | None:
        """Runs the host's own function and counts its calls, or returns None if they have to be routed."""
        labels = None if self.observer else self._baseline_cache.labels_of((key, switches.read()))
        if labels is None or any(map(self._counts.needs_timing, labels)):
            return None
        context = self._with_step(context)
        try:
            out = stock()
        except Exception as error:
            if is_out_of_memory(error):  # the router has smaller routes to fall back on
                return None
            raise
        for label in labels:
            self._counts.count(label, context)
        return out

    def attend(self, call: Call, baseline: Baseline, context: Context) -> Tensor:
        """The call's result, by the first route of its fallback chain that works."""
        q, k, mask = call.q, call.k, call.mask
        if (capturing := q.is_cuda and torch.cuda.is_current_stream_capturing()) or torch_private.in_forward_ad():
            self.count_stock(call, context, Reason("cuda_graph" if capturing else "forward_ad"))
            return baseline.stock(call)
        key = (
            q.shape,
            k.shape,
            call.v.shape[3],
            q.dtype,
            q.device,
            q.stride(3),
            k.stride(3),
            call.v.stride(3),
            None if mask is None else (mask.shape, mask.dtype, mask.requires_grad),
            call.options,
            call.offsets is None,
            call.exact_only,
            baseline.name,
            baseline.kernel,
            baseline.exact,
            context.component,
            call_keys.is_training(call),
            torch.are_deterministic_algorithms_enabled(),
            switches.read(),
        )
        signature = self._signatures.get(key) or self._add_signature(key, call, baseline, context)
        if context.signatures is not None:
            context.signatures.append(signature)
        context = self._with_step(context, call)
        if self.observer is None:
            return self._attend(signature, call, baseline, context)
        return self.observer(call, context, lambda: self._attend(signature, call, baseline, context))

    def guard(self, call: Call, out: Tensor, context: Context, why: Reason, is_plain: bool = True) -> bool:
        """Checks and counts a result that the host had to compute itself. False if the host has to redo it exactly.

        Unless it `is_plain` attention of `call`, its error cannot be measured, and it only has to lie in v's range.
        """
        context = self._with_step(context, call)
        fault = self._checker.fault_in(call, out, context, is_plain)
        self.note(fault, warn=True)
        self.count_stock(call, context, why)
        return not fault

    def _with_step(self, context: Context, call: Call | None = None) -> Context:
        """No exact result may depend on the step, so neither exact precision nor training looks for it."""
        if not self.settings.fast:
            return context
        if call is not None and call_keys.is_training(call):
            return context._replace(run=Run(), step=None, steps=None)
        return self.steps.with_step(context)

    def _attend(self, signature: _Signature, call: Call, baseline: Baseline, context: Context) -> Tensor:
        device = call.q.device
        timing = Interval(device) if device.type in ("cpu", "cuda") else None  # no other clock is read without a wait
        if label := self._baseline_cache.recall(signature):
            try:
                out = baseline.stock(call)
                self._counts.count(label, context, timing)
                return out
            except Exception as error:
                if not (signature.chains and is_out_of_memory(error)):  # else the chain has something smaller
                    raise
        call.math_gradients = call.needs_grad and baseline.kernel(call) == "math"
        if signature.kernel and call.by_token is None:
            call.by_token = _BY_TOKEN.get(signature.kernel, token_major(call.q))
        layout = NONE if call.mask is None and call.offsets is None else self._lower(call)
        if torch_private.is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
            # Hosts have cast already, and a route's float32 steps must stay so.
            as_called = torch.autocast(device.type, torch.get_autocast_dtype(device.type))
            baseline = baseline._replace(
                run=as_called(baseline.run), original=baseline.original and as_called(baseline.original)
            )
            with torch.autocast(device.type, enabled=False):
                return self._route(signature, call, layout, baseline, context=context, timing=timing)
        return self._route(signature, call, layout, baseline, context=context, timing=timing)

    def _route(
        self,
        signature: _Signature,
        call: Call,
        layout: Layout,
        baseline: Baseline,
        context: Context,
        timing: Interval | None,
    ) -> Tensor:
        settings, why_dense = self.settings, None
        if settings.sparse:
            why_dense = schedule.why_dense(settings, context) or (None if has_long_block(layout) else _NO_LONG_BLOCK)
            exact_tokens = schedule.dense_tokens(settings, context, call.k.shape[2])
            context = context._replace(exact_tokens=exact_tokens, early=schedule.is_early(context))
        key = call_keys.shape_class(layout), why_dense
        while True:
            if (chain := signature.chains.get(key)) is None:
                chain = self._planner.chain(
                    call, layout, baseline, context, device=signature.device, why_dense=why_dense
                )
                signature.chains[key], timing = chain, timing and Interval(call.q.device)  # tuning is counted apart
            why_exact = schedule.why_exact(settings, context)
            attempt = Attempt(chain, signature.device, self._checker, self._counts, why_exact=why_exact)
            served = attempt.serve(call, layout, baseline, context)
            for route, reason in attempt.failed:
                self._planner.rule_out(route, chain.call_key, reason)
                signature.chains.clear()
            if served is not None:
                break
        # In another step or layer, a call that is held back from sparse attention would go another way.
        held_back = why_dense if why_dense and chain.refused.get(SPARSE) is why_dense else ""
        label = self._label(chain, served, held_back, call, layout=layout, context=context)
        self._counts.count(
            label, context, timing, layout.live, error=served.result.error, density=served.result.density
        )
        is_unmasked = call.mask is None and call.offsets is None
        if (
            is_unmasked
            and served.position == 0
            and chain.candidates[0].route is None
            and baseline.exact
            and not held_back
        ):
            self._baseline_cache.keep(signature, label)
        return served.result.out

    def _label(
        self, chain: FallbackChain, served: Served, held_back: str, call: Call, layout: Layout, context: Context
    ) -> RowLabel:
        key = served.position, served.skipped
        if (label := chain.labels.get(key)) is None:
            candidate = chain.candidates[served.position]
            shown = candidate._replace(reason=served.skipped or held_back or candidate.reason)
            label = chain.labels[key] = self._counts.label(
                call, layout, context.component, shown, refused=chain.refused
            )
        return label

    def _stock_label(self, call: Call, layout: Layout, context: Context, reason: str) -> RowLabel:
        return self._counts.label(call, layout, context.component, Candidate(None, reason), refused={})

    def _lower(self, call: Call) -> Layout:
        """Reading a mask takes memory that stock does not need, and any mask may run as a bias."""
        try:
            with torch_private.unrecorded():
                return lower(call)
        except Exception as error:
            if call.mask is None or must_propagate(error) or not is_out_of_memory(error):
                raise
        self.note("Memory ran out while reading a mask, so some calls skipped none of its hidden keys.")
        return BIAS

    def _add_signature(self, key: tuple[Any, ...], call: Call, baseline: Baseline, context: Context) -> _Signature:
        if len(self._signatures) >= _MOST_SIGNATURES:
            self._forget_signatures()
        signature = _Signature(devices.describe(call.q.device))
        if 0 in (call.q.numel(), call.k.numel(), call.v.numel()):
            self._baseline_cache.keep(signature, self._stock_label(call, NONE, context, Reason("empty")))
        elif baseline.exact and (
            reason := policy.stays_on_stock(self.settings, facts_of(call, baseline, signature.device))
        ):
            self._baseline_cache.keep(signature, self._stock_label(call, self._lower(call), context, reason))
        else:
            signature.kernel = baseline.kernel(call) if baseline.original is None else None
        self._signatures[key] = signature
        return signature

    def _forget_signatures(self) -> None:
        self._signatures.clear()
        self._baseline_cache.clear()
