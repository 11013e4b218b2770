"""Builds a kind of call's fallback chain, giving the policy the proofs, plans and timings that it asks for."""

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from ..backends import BACKENDS
from ..backends.base import CallSpec
from ..call import Call
from ..checks import proof
from ..device import Device
from ..errors import BackendUnavailable
from ..masks.layout import Layout
from ..report import Row
from ..settings import Settings, is_approximate
from . import kinds, plan, policy, tuner
from .context import Host
from .offers import DOWNCAST, STOCK, Route, offers, stock_hazard
from .plan import Choice, Plan
from .policy import Candidate, Facts, Policy
from .tally import Tally

_log = logging.getLogger("attnswitch")
_tuning = threading.RLock()  # two timings at once would spoil each other


@dataclass
class FallbackChain:
    """The candidates for one kind of call. Each later one is for when those before do not apply or fail."""

    kind: str
    spec: CallSpec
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
    return Facts(
        small=kinds.is_small(call, device),
        dropout=bool(call.options.dropout),
        packed=call.offsets is not None,
        stock_is_wrong=bool(_hazard(call, None, device)),
        stock_is_unsafe=bool(_hazard(call, host, device)),
    )


class Planner:
    def __init__(self, settings: Settings, tally: Tally) -> None:
        self.settings, self.tally = settings, tally
        self.plan = Plan()  # the choices that were used
        self._failed: dict[str, dict[str, str]] = {}  # by kind, then route: a fault is met only once

    def chain(self, call: Call, layout: Layout, host: Host, device: Device) -> FallbackChain:
        spec, facts = kinds.spec_of(call, layout), facts_of(call, host, device)
        chain = FallbackChain(kinds.key_of(call, layout, spec), spec)
        if facts.stock_is_unsafe:
            chain.refused[STOCK] = _hazard(call, host, device)
        elif layout.whole and (call.mask is None or layout.form == "bias"):
            facts = facts._replace(stock_kernel=host.kernel(call))
        routes = partial(self._routes, chain, call, layout, device)
        race = partial(self._race, chain, call, layout, host, device)
        chain.candidates = Policy(self.settings, facts, routes, race).chain()
        first = chain.candidates[0].route if chain.candidates else None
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

    def rule_out(self, route: Route, kind: str, reason: str) -> None:
        """Keeps a route that failed out of this kind's later chains. Each route warns once."""
        if not any(route.name in earlier for earlier in list(self._failed.values())):
            _log.warning("attnswitch: not using %s for %s: %s", route.name, kind, reason)
        self._failed.setdefault(kind, {})[route.name] = reason

    def _routes(
        self, chain: FallbackChain, call: Call, layout: Layout, device: Device, names: Iterable[str] | None
    ) -> list[Route]:
        """What these backends offer, less what has failed here before or in its proof."""
        if names is None:
            names = [n for n, b in BACKENDS.items() if b.automatic and (not b.devices or device.kind in b.devices)]
        routes, failed = [], self._failed.get(chain.kind, {})
        for name in names:
            offered, refusal = offers(BACKENDS[name], device, chain.spec, layout.whole, self.settings.fast)
            if offered and BACKENDS[name].load:
                result = proof.prove(name, call.q.device)
                if result.status != "working":
                    chain.complete &= result.status == "broken"
                    offered, refusal = [], f"it failed its proof: {result.detail}"
            if refusal:
                chain.refused[name] = refusal
            chain.refused.update({route.name: failed[route.name] for route in offered if route.name in failed})
            routes += [route for route in offered if route.name not in failed]
        return routes

    def _race(
        self, chain: FallbackChain, call: Call, layout: Layout, host: Host, device: Device,
        ending: str, routes: list[Route], with_stock: bool,
    ) -> Choice | None:  # fmt: skip
        """From the pinned plan, which is never added to; else from the cache; else by timing now."""
        anywhere = f"{chain.kind} {ending}".strip()
        key = f"{anywhere} in {host.name}" if host.name else anywhere
        if (pinned := self.settings.plan) is not None:
            choice = pinned.get(device, key) or pinned.get(device, anywhere)  # Python's plans serve ComfyUI too
        else:
            with _tuning:
                choice = self.plan.get(device, key) or plan.recall(device, key)
                if choice is None:
                    choice, lasting = self._tune(call, layout, routes, host if with_stock else None, device)
                    if lasting and chain.complete:
                        choice, trouble = plan.remember(device, key, choice)
                        self.tally.note(trouble)
        if choice is not None:
            self.plan.add(device, key, choice)
            chain.refused = policy.losers(choice) | chain.refused | choice.rejected
        return choice

    def _tune(
        self, call: Call, layout: Layout, routes: list[Route], host: Host | None, device: Device
    ) -> tuple[Choice, bool]:
        if len(routes) + (host is not None) < 2:
            return Choice(routes[0].name if routes else STOCK), True
        start = time.perf_counter()
        result = tuner.tune(call, layout, routes, host.run if host else None, device)
        self.tally.tuning_seconds += time.perf_counter() - start
        return result
