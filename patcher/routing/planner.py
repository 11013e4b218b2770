"""Builds a kind of call's fallback chain, giving the policy the self-tests, plans and timings that it asks for."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .. import plan
from ..backends import BACKENDS
from ..backends.base import CallSpec
from ..call import Call
from ..checks import self_test
from ..checks.checker import Checker
from ..context import Baseline, Context
from ..device import Device, aotriton_advice
from ..errors import BackendUnavailable, is_out_of_memory, must_propagate
from ..execution import call_keys
from ..execution.available_routes import routes_for, why_never_sparse, why_stock_is_unsafe, with_small_launches
from ..execution.stock import StockRoute, sdpa_kernel
from ..masks.layout import Layout
from ..plan import Choice, Plan
from ..reasons import Reason
from ..route import DOWNCAST, SPARSE, STOCK, Route
from ..settings import Settings, is_approximate
from ..sparse import route as sparse
from . import policy, switches, tuner
from .counts import Counts, RowLabel
from .policy import Candidate, Facts, Policy
from .switches import Switches

_log = logging.getLogger("attnswitch")
_MAY_DIFFER = "so another run with the same seed may differ in its last bits. Pin a saved plan to prevent that."
_tuning = threading.RLock()  # two timings at once would spoil each other


@dataclass
class FallbackChain:
    """The candidates for one kind of call. Each later one is for when those before do not apply or fail."""

    call_key: str
    candidates: list[Candidate] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # every other route, with the reason
    labels: dict[tuple[int, str], RowLabel] = field(default_factory=dict)  # saves making them on each call

    def reasons(self) -> str:
        return "; ".join(f"{name}: {why}" for name, why in self.refused.items())


@dataclass
class _NewCall:
    """The call for which a chain is being built."""

    call: Call
    layout: Layout
    baseline: Baseline
    context: Context
    device: Device
    spec: CallSpec
    facts: Facts
    chain: FallbackChain
    complete: bool = True  # whether each kernel that may work here could be timed


def _why_stock_is_unsafe(call: Call, baseline: Baseline | None, device: Device) -> str:
    """Why stock must not run the call. Without a host, only what would give a wrong result."""
    if call.offsets is not None:
        return "it has no softcap" if call.options.softcap else ""
    kernel = baseline.kernel(call) if baseline and not call.options.dropout else None
    batch, heads, queries, _ = call.q.shape
    return why_stock_is_unsafe(device, (batch, heads, queries, call.k.shape[2]), call.mask is not None, kernel)


def facts_of(call: Call, baseline: Baseline, device: Device) -> Facts:
    math_chosen = not Switches(*switches.read()).flash and baseline.kernel(call) == "math"
    return Facts(
        small=call_keys.is_small(call, device),
        dropout=bool(call.options.dropout),
        packed=call.offsets is not None,
        stock_is_wrong=bool(_why_stock_is_unsafe(call, None, device)),
        stock_is_unsafe=bool(_why_stock_is_unsafe(call, None if math_chosen else baseline, device)),
        stock_is_exact=baseline.exact,
        math_chosen=math_chosen,
    )


def _plan_keys(request: _NewCall, ending: str) -> list[str]:
    """The call's key in a plan, then the more general keys that also serve it."""
    call, call_key, baseline_name = request.call, request.chain.call_key, request.baseline.name
    anywhere, off = f"{call_key} {ending}".strip(), Switches(*switches.read()).off
    with_baseline = f"{anywhere} in {baseline_name}" if baseline_name else anywhere
    # Stock and the available routes depend on torch's switches. Python's plans serve ComfyUI too.
    keys = [f"{with_baseline} with {off} off" if off else with_baseline, with_baseline, anywhere]
    if call.k.shape[1] != call.q.shape[1]:  # version 1 left stock out for large calls with shared key heads
        keys.append(f"{call_key} {policy.WITHOUT_STOCK} {ending}".strip())
    return keys


def _sdpa_is_math(call: Call, spec: CallSpec, device: Device) -> bool:
    """Whether torch would build the scores even of a call that the launcher has fitted, as without AOTriton."""
    backend = BACKENDS["sdpa"]
    if any(backend.device_refusals(device)):
        return False
    sizes = (size + -size % backend.head_multiple for size in (spec.head_dim, spec.value_dim))
    q, v = (call.q.new_empty(1, 1, 16, size).requires_grad_(call.needs_grad) for size in sizes)
    bias = q.new_empty(1, 1, 16, 16).requires_grad_(spec.bias_grad) if spec.bias else None
    return sdpa_kernel(Call(q, q, v, bias, options=call.options)) == "math"


class Planner:
    def __init__(self, settings: Settings, counts: Counts, checker: Checker) -> None:
        self.settings, self.counts, self.checker = settings, counts, checker
        self.plan = Plan(settings=settings.arguments)  # the choices that were used
        self._used: set[str] = set()  # the pinned plan's keys that some call matched
        self._failed: dict[str, dict[str, str]] = {}  # by kind, then route: a fault is met only once

    def chain(
        self, call: Call, layout: Layout, baseline: Baseline, context: Context, device: Device, why_dense: str | None
    ) -> FallbackChain:
        """Sparse routes are timed only for a call that may be sparse, which has no `why_dense`."""
        spec, facts = call_keys.spec_of(call, layout), facts_of(call, baseline, device)
        chain = FallbackChain(call_keys.key_of(call, layout, spec))
        facts = facts._replace(sdpa_is_math=_sdpa_is_math(call, spec, device))
        if facts.sdpa_is_math and not (facts.small or facts.math_chosen) and (advice := aotriton_advice(device)):
            self.counts.note(advice)
        if facts.stock_is_unsafe:
            chain.refused[STOCK] = _why_stock_is_unsafe(call, baseline, device)
        elif layout.whole and (call.mask is None or layout.form == "bias"):
            facts = facts._replace(stock_kernel=baseline.kernel(call))
        request = _NewCall(call, layout, baseline, context, device=device, spec=spec, facts=facts, chain=chain)
        rules = Policy(self.settings, facts, partial(self._routes, request), partial(self._choice, request))
        chain.candidates = rules.chain()
        if self.settings.sparse:
            available = partial(self._routes, request, are_sparse=True)
            found = why_never_sparse(spec) or why_dense or rules.with_sparse(chain.candidates, available)
            if isinstance(found, str):
                chain.refused[SPARSE] = found
            else:
                chain.candidates = found
        first = next((c.route.family if c.route else STOCK for c in chain.candidates), "")
        chain.refused.pop(first, None)  # it may have been refused as a dense backend
        for name in self.settings.backends:
            if name == first:
                break
            if name == DOWNCAST:
                chain.refused[name] = Reason("needs_float32")
            if is_approximate(name) and not self.settings.fast:
                self.counts.note(Reason("unused_backend", name=name))
        if self.settings.strict and self.settings.backends and not chain.candidates:
            reasons, has_failed = chain.reasons(), bool(self._failed.get(chain.call_key))
            raise BackendUnavailable(Reason("strict", call_key=chain.call_key, reasons=reasons, has_failed=has_failed))
        return chain

    def notes(self, has_run: bool) -> list[str]:
        """Where this run departs from its pinned plan."""
        if self.settings.plan is None:
            return []
        keys = dict.fromkeys(key for choices in self.settings.plan.choices.values() for key in choices)
        notes = [self.settings.conflicts()]
        if has_run and (unused := [key for key in keys if key not in self._used]):
            notes.append(
                f'{len(unused)} of the plan\'s {len(keys)} choices went unused, such as "{unused[0][:200]}". '
                "They are for other models, sizes or settings, or for backends that are not here."
            )
        return list(filter(None, notes))

    def forget(self) -> None:
        """Drops the choices, so that each kind of call is timed again."""
        with _tuning:
            self.plan = Plan(settings=self.settings.arguments)

    def rule_out(self, route: Route, call_key: str, reason: str) -> None:
        """Keeps a route that failed out of this kind's later chains. Each route warns once."""
        if not any(route.name in earlier for earlier in list(self._failed.values())):
            _log.warning("attnswitch: not using %s for %s: %s", route.name, call_key, reason)
        self._failed.setdefault(call_key, {})[route.name] = reason

    def _routes(self, request: _NewCall, names: Iterable[str] | None, are_sparse: bool = False) -> list[Any]:
        """What these backends offer, less what has failed here before or in its self-test."""
        chain, device, spec, switched = request.chain, request.device, request.spec, Switches(*switches.read())
        automatic = names is None
        if names is None:
            names = [n for n, b in BACKENDS.items() if b.automatic and (not b.devices or device.kind in b.devices)]
        routes, failed = [], self._failed.get(chain.call_key, {})

        def works(name: str) -> bool:
            return self_test.result_of(self_test.of_stages(name), request.call.q.device).status == "working"

        for name in names:
            backend = BACKENDS[name]
            available: list[Any]
            if are_sparse:
                available, refusal = sparse.routes_for(backend, device, spec, self.settings.error_budget, works=works)
            else:
                available, refusal = routes_for(backend, device, spec, request.layout.whole, fast=self.settings.fast)
            if available and automatic and not switched.allow(name):
                available, refusal = [], Reason("switched_off", kernels=switched.off)
            if name == "sdpa" and request.facts.sdpa_is_math:
                available = [with_small_launches(route) for route in available]
                if spec.grad and request.facts.stock_is_unsafe:
                    available, refusal = [], "torch has no fused kernel here, and would keep all scores for gradients"
            test = self_test.of_stages(name) if are_sparse and backend.stages else name
            if (
                available
                and backend.load
                and (result := self_test.result_of(test, request.call.q.device)).status != "working"
            ):
                request.complete &= result.status == "broken"
                available, refusal = [], Reason("self_test", why=result.detail)
            first_sparse: Any = available[0] if are_sparse and available else None
            if first_sparse and (too_long := first_sparse.why_too_long(request.call, request.layout)):
                chain.refused[available.pop().name] = too_long
            if refusal and (not are_sparse or backend.sparse):  # any other has its reason as a dense backend
                chain.refused[name] = refusal
            chain.refused.update({route.name: failed[route.name] for route in available if route.name in failed})
            routes += [route for route in available if route.name not in failed]
        return routes

    def _choice(
        self, request: _NewCall, ending: str, routes: list[Route], with_stock: bool, others: list[Route]
    ) -> Choice:
        """From the pinned plan; else from the cache; else by timing now."""
        chain, device, pinned = request.chain, request.device, self.settings.plan
        keys = _plan_keys(request, ending)
        choice = self._pinned(pinned, request, keys, [*routes, *others]) if pinned else None
        if choice is None and pinned and self._had_no_quantised_kernel(pinned, request, ending):
            return Choice(STOCK)
        if choice is None:
            if pinned:
                self._note_unplanned(chain.call_key)
            candidates = [StockRoute(request.baseline._replace(original=None)), *routes] if with_stock else routes
            tune = partial(self._tune, request, candidates)
            with _tuning:
                choice = self.plan.get(device, keys[0]) or self._cached(request, keys[0], tune)
                self.plan.add(device, keys[0], choice)
        self.plan.add(device, keys[0], choice)
        chain.refused = policy.losers(choice) | chain.refused | choice.rejected
        return choice

    def _had_no_quantised_kernel(self, pinned: Plan, request: _NewCall, ending: str) -> bool:
        """One that was installed since must not change the bits of a call that the plan has."""
        was_fast = (pinned.settings or {}).get("precision") in ("fast", "sparse")
        exact_keys = _plan_keys(request, ending.removesuffix("fast").strip())
        return was_fast and ending.endswith("fast") and any(pinned.get(request.device, key) for key in exact_keys)

    def _note_unplanned(self, call_key: str) -> None:
        settings = self.settings
        if settings.strict and not settings.backends:
            raise BackendUnavailable(f"The plan lacks this call ({call_key}). To have it tuned, turn strict off.")
        budget = f" with an error budget of {100 * settings.error_budget:g}%" if settings.fast else ""
        self.counts.note(Reason("plan_lacks", setting=settings.precision + budget))

    def _pinned(self, pinned: Plan, request: _NewCall, keys: Iterable[str], routes: list[Route]) -> Choice | None:
        for key in keys:
            if choice := pinned.get(request.device, key):
                self._used.add(key)
                if choice.route not in (STOCK, *(route.name for route in routes)):
                    backend, refused = choice.route.partition("/")[0], request.chain.refused
                    why = refused.get(choice.route) or refused.get(backend)
                    if not why and backend in BACKENDS:
                        why = next(BACKENDS[backend].device_refusals(request.device), "")
                    note = (
                        f"The plan pins {choice.route}, which is not available here: {why or 'no such route fits'}. "
                        "Those calls take another route, so the result may differ from the saved run's."
                    )
                    self.counts.note(note, warn=True)
                return choice
        return None

    def _cached(self, request: _NewCall, key: str, tune: Callable[[], tuple[Choice, str | None]]) -> Choice:
        earlier = plan.recall(request.device, key)
        if earlier is not None and not earlier.expired:
            return earlier
        choice, doubt = tune()
        if earlier is not None:
            self.counts.note(f"Some choices were old or made on a busy machine, and were timed again, {_MAY_DIFFER}")
        if doubt := doubt or (None if request.complete else "a kernel's self-test did not finish"):
            self.counts.note(f"Some choices were not cached, since {doubt}. They will be timed again, {_MAY_DIFFER}")
            return replace(choice, expires=None)
        choice, trouble = plan.remember(request.device, key, choice, replacing=earlier)
        self.counts.note(trouble)
        return choice

    def _tune(self, request: _NewCall, routes: list[Route]) -> tuple[Choice, str | None]:
        untimed, start = Choice(routes[0].name if routes else STOCK), time.perf_counter()
        if len(routes) < 2:
            return untimed, None
        try:
            return tuner.tune(
                request.call, request.layout, routes, request.device, checker=self.checker, context=request.context
            )
        except Exception as error:  # the tuner excuses its routes, but cutting a slice takes memory too
            if must_propagate(error) or not is_out_of_memory(error):
                raise
            return untimed, tuner.NO_MEMORY
        finally:
            self.counts.tuning_seconds += time.perf_counter() - start
