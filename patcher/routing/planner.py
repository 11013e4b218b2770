"""Builds a kind of call's fallback chain, giving the policy the proofs, plans and timings that it asks for."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from ..backends import BACKENDS
from ..backends.base import CallSpec
from ..call import Call
from ..checks import proof
from ..context import Host
from ..device import Device
from ..errors import BackendUnavailable, is_out_of_memory, must_propagate
from ..execution.offers import (
    DOWNCAST,
    SPARSE,
    STOCK,
    Route,
    in_pieces,
    offers,
    sparse_obstacle,
    sparse_offers,
    stock_hazard,
)
from ..execution.stock import sdpa_kernel
from ..masks.layout import Layout
from ..report import Row
from ..settings import Settings, is_approximate
from ..sparse import race as sparse_race
from . import kinds, plan, policy, switches, tuner
from .lengths import Lengths
from .plan import Choice, Plan
from .policy import Candidate, Facts, Policy
from .switches import Switches
from .tally import Tally

_log = logging.getLogger("attnswitch")
_tuning = threading.RLock()  # two timings at once would spoil each other
_MAY_DIFFER = "so another run with the same seed may differ in its last bits. Pin a saved plan to prevent that."


@dataclass
class FallbackChain:
    """The candidates for one kind of call. Each later one is for when those before do not apply or fail."""

    kind: str
    spec: CallSpec
    switches: Switches
    candidates: list[Candidate] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # every other route, with the reason
    complete: bool = True  # whether each kernel that may work here could be raced
    rows: dict[tuple[object, ...], Row] = field(default_factory=dict)  # saves looking them up on each call

    def reasons(self) -> str:
        return "; ".join(f"{name}: {why}" for name, why in self.refused.items())


def _hazard(call: Call, host: Host | None, device: Device) -> str:
    """Why stock must not run the call. Without a host, only what would give a wrong result."""
    if call.offsets is not None:
        return "it has no softcap" if call.options.softcap else ""
    kernel = host.kernel(call) if host and not call.options.dropout else None
    batch, heads, queries, _ = call.q.shape
    return stock_hazard(device, (batch, heads, queries, call.k.shape[2]), call.mask is not None, kernel)


def facts_of(call: Call, host: Host, device: Device) -> Facts:
    math_chosen = not Switches(*switches.read()).flash and host.kernel(call) == "math"
    return Facts(
        small=kinds.is_small(call, device),
        dropout=bool(call.options.dropout),
        packed=call.offsets is not None,
        stock_is_wrong=bool(_hazard(call, None, device)),
        stock_is_unsafe=bool(_hazard(call, None if math_chosen else host, device)),
        math_chosen=math_chosen,
    )


def _sdpa_is_math(call: Call, spec: CallSpec, device: Device) -> bool:
    """Whether torch would build the scores even of a call that the launcher has fitted, as without AOTriton."""
    backend = BACKENDS["sdpa"]
    if any(backend.device_refusals(device)):
        return False
    sizes = (size + -size % backend.head_multiple for size in (spec.head_dim, spec.value_dim))
    q, v = (call.q.new_empty(1, 1, 16, size).requires_grad_(call.needs_grad) for size in sizes)
    bias = q.new_empty(1, 1, 16, 16).requires_grad_(spec.bias_grad) if spec.bias else None
    return sdpa_kernel(Call(q, q, v, bias, call.options)) == "math"


class Planner:
    def __init__(self, settings: Settings, tally: Tally, on_change: Callable[[], None]) -> None:
        self.settings, self.tally = settings, tally
        self.plan = Plan(settings=settings.arguments)  # the choices that were used
        self._on_change = on_change  # called when chains that were handed out no longer hold
        self._lengths: dict[tuple[str, str], Lengths] = {}  # by hardware and plan key
        self._used: set[str] = set()  # the pinned plan's keys that some call matched
        self._failed: dict[str, dict[str, str]] = {}  # by kind, then route: a fault is met only once

    def chain(self, call: Call, layout: Layout, host: Host, device: Device) -> FallbackChain:
        spec, facts = kinds.spec_of(call, layout), facts_of(call, host, device)
        chain = FallbackChain(kinds.key_of(call, layout, spec), spec, Switches(*switches.read()))
        facts = facts._replace(sdpa_is_math=_sdpa_is_math(call, spec, device))
        if facts.stock_is_unsafe:
            chain.refused[STOCK] = _hazard(call, host, device)
        elif layout.whole and (call.mask is None or layout.form == "bias"):
            facts = facts._replace(stock_kernel=host.kernel(call))
        routes = partial(self._routes, chain, call, layout, device, facts)
        race = partial(self._race, chain, call, layout, host, device)
        chain.candidates = Policy(self.settings, facts, routes, race, partial(routes, sparse=True)).chain()
        first = chain.candidates[0].route if chain.candidates else None
        if self.settings.sparse and not (first and first.strategy == SPARSE):
            chain.refused[SPARSE] = sparse_obstacle(spec) or "no sparse route is clearly faster than dense here"
        elif first and first.backend.sparse:
            chain.refused.pop(first.family, None)  # it was refused as a dense backend
        for name in self.settings.backends:
            if name == (first.family if first else STOCK):
                break
            if name == DOWNCAST:
                chain.refused[name] = 'it needs precision="fast" and a float32 call without gradients'
            if is_approximate(name) and not self.settings.fast:
                self.tally.note(f'{name} is approximate, so it runs only with precision="fast".')
        if self.settings.strict and self.settings.backends and not chain.candidates:
            raise BackendUnavailable(
                f"No requested backend can run this call ({chain.kind}). {chain.reasons()}. "
                "Choose backend='auto', or turn strict off."
            )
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

    def keep_counts(self) -> None:
        """Before the report's counts go back to zero."""
        for lengths in list(self._lengths.values()):
            lengths.keep_counts()

    def forget(self) -> None:
        """Drops the choices, so that each kind of call is timed again. A pinned plan stays."""
        if self.settings.plan is None:
            with _tuning:
                self.plan, self._lengths = Plan(settings=self.settings.arguments), {}
                self._on_change()

    def rule_out(self, route: Route, kind: str, reason: str) -> None:
        """Keeps a route that failed out of this kind's later chains. Each route warns once."""
        if not any(route.name in earlier for earlier in list(self._failed.values())):
            _log.warning("attnswitch: not using %s for %s: %s", route.name, kind, reason)
        self._failed.setdefault(kind, {})[route.name] = reason

    def _routes(
        self, chain: FallbackChain, call: Call, layout: Layout, device: Device,
        facts: Facts, names: Iterable[str] | None, sparse: bool = False,
    ) -> list[Route]:  # fmt: skip
        """What these backends offer, less what has failed here before or in its proof."""
        automatic = names is None
        if names is None:
            names = [n for n, b in BACKENDS.items() if b.automatic and (not b.devices or device.kind in b.devices)]
        routes, failed = [], self._failed.get(chain.kind, {})
        for name in names:
            if sparse:
                offered, refusal = sparse_offers(BACKENDS[name], device, chain.spec)
            else:
                offered, refusal = offers(BACKENDS[name], device, chain.spec, layout.whole, self.settings.fast)
            if offered and automatic and not chain.switches.allow(name):
                offered, refusal = [], f"the caller switched off torch's kernels: {chain.switches.off}"
            if name == "sdpa" and facts.sdpa_is_math:
                offered = [in_pieces(route) for route in offered]
                if chain.spec.grad and facts.stock_is_unsafe:
                    offered, refusal = [], "torch has no fused kernel here, and would keep all scores for gradients"
            if offered and BACKENDS[name].load:
                result = proof.prove(name, call.q.device)
                if result.status != "working":
                    chain.complete &= result.status == "broken"
                    offered, refusal = [], f"it failed its proof: {result.detail}"
            if refusal and (not sparse or BACKENDS[name].sparse):  # any other has its reason as a dense backend
                chain.refused[name] = refusal
            chain.refused.update({route.name: failed[route.name] for route in offered if route.name in failed})
            routes += [route for route in offered if route.name not in failed]
        return routes

    def _race(
        self, chain: FallbackChain, call: Call, layout: Layout, host: Host, device: Device,
        ending: str, routes: list[Route], with_stock: bool,
    ) -> Choice | None:  # fmt: skip
        """From the pinned plan, which is never added to; else from the cache; else by timing now."""
        anywhere, off = f"{chain.kind} {ending}".strip(), chain.switches.off
        hosted = f"{anywhere} in {host.name}" if host.name else anywhere
        key = f"{hosted} with {off} off" if off else hosted  # stock and the routes on offer both depend on that
        if self.settings.plan is not None:
            # Python's plans serve ComfyUI too, and version 1 plans say nothing of switches.
            keys = [key, hosted, anywhere]
            if call.k.shape[1] != call.q.shape[1]:  # version 1 left stock out for large calls with shared key heads
                keys.append(f"{chain.kind} {policy.WITHOUT_STOCK} {ending}".strip())
            choice = self._pinned(self.settings.plan, chain, device, keys, routes)
        else:
            with _tuning:
                choice = self.plan.get(device, key) or self._cached(
                    chain, device, key, partial(self._tune, call, layout, routes, host if with_stock else None, device)
                )
                choice = self.plan.add(device, key, self._charged(choice, chain, call, layout, routes, device, key))
        if choice is not None:
            self.plan.add(device, key, choice)
            chain.refused = policy.losers(choice) | chain.refused | choice.rejected
        return choice

    def _pinned(
        self, pinned: Plan, chain: FallbackChain, device: Device, keys: Iterable[str], routes: list[Route]
    ) -> Choice | None:
        for key in keys:
            if choice := pinned.get(device, key):
                self._used.add(key)
                if choice.route not in (STOCK, *(route.name for route in routes)):
                    backend = choice.route.partition("/")[0]
                    why = chain.refused.get(choice.route) or chain.refused.get(backend)
                    if not why and backend in BACKENDS:
                        why = next(BACKENDS[backend].device_refusals(device), "")
                    self.tally.note(
                        f"The plan pins {choice.route}, which is not on offer here: {why or 'no such route fits'}. "
                        "Those calls take another route, so the result may differ from the saved run's.",
                        warn=True,
                    )
                return choice
        return None

    def _cached(self, chain: FallbackChain, device: Device, key: str, tune: Callable[[], tuple[Choice, str]]) -> Choice:
        earlier = plan.recall(device, key)
        if earlier is not None and not earlier.expired:
            return earlier
        choice, doubt = tune()
        if earlier is not None:
            self.tally.note(f"Some choices were old or made on a busy machine, and were timed again, {_MAY_DIFFER}")
        if doubt := doubt or ("" if chain.complete else "a kernel's proof did not finish"):
            self.tally.note(f"Some choices were not cached, since {doubt}. They will be timed again, {_MAY_DIFFER}")
            return replace(choice, expires=None)
        choice = replace(choice, expires=tuner.expiry()) if choice.seconds and not choice.expires else choice
        choice, trouble = plan.remember(device, key, choice, replacing=earlier)
        self.tally.note(trouble)
        return choice

    def _charged(
        self, choice: Choice, chain: FallbackChain, call: Call, layout: Layout,
        routes: list[Route], device: Device, key: str,
    ) -> Choice:  # fmt: skip
        """The choice, or another if lengths change so often that planning for them costs more than it gains."""
        if not choice.planning:
            return choice
        lengths = self._lengths.setdefault((device.name, key), Lengths())
        calls = lengths.add((*call.q.shape, *call.k.shape), chain.rows)
        charged = policy.with_planning(choice, routes, calls, layout, device.kind == "cpu") if calls else None
        if charged is None:
            return choice
        self.tally.note(
            f"Lengths keep changing, and cuDNN plans anew for each. Some calls moved from {choice.route} to "
            f"{charged.route}, {_MAY_DIFFER}"
        )
        self._on_change()
        return charged if choice.expires is None else plan.remember(device, key, charged, replacing=choice)[0]

    def _tune(
        self, call: Call, layout: Layout, routes: list[Route], host: Host | None, device: Device
    ) -> tuple[Choice, str]:
        untimed = Choice(routes[0].name if routes and host is None else STOCK)
        if len(routes) + (host is not None) < 2:
            return untimed, ""
        start = time.perf_counter()
        try:
            if any(route.strategy == SPARSE for route in routes):
                result = sparse_race.tune(call, layout, routes, host.run if host else None)
            else:
                result = tuner.tune(call, layout, routes, host, device)
        except Exception as error:  # races excuse their entrants, but cutting a slice takes memory too
            if must_propagate(error) or not is_out_of_memory(error):
                raise
            result = untimed, tuner.NO_MEMORY
        self.tally.tuning_seconds += time.perf_counter() - start
        return result
