"""Works out the lane for a kind of call: which route to take, which to fall back on, and why not the others."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..backends import BACKENDS
from ..call import Call
from ..checks import proof
from ..device import Device
from ..errors import BackendUnavailable
from ..hosts.stock import Host
from ..masks.layout import Layout
from ..report import Row
from ..settings import Settings, is_approximate
from . import kinds, plan, tuner
from .offers import DOWNCAST, LAST_RESORT, STOCK, Route, offers, stock_hazard
from .plan import Choice, Plan

_tuning = threading.RLock()  # two timings at once would spoil each other


@dataclass
class Pick:
    route: Route | None  # None is stock
    reason: str
    up_to: float = 1.0
    gain: float | None = None


@dataclass
class Lane:
    kind: str
    options: str
    picks: list[Pick]  # in the order to try; each later one is for when those before do not apply or fail
    refused: dict[str, str] = field(default_factory=dict)
    rows: dict[tuple[int, str], Row] = field(default_factory=dict)


class Chooser:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.plan = Plan()  # the choices that were used
        self.failed: dict[str, dict[str, str]] = {}  # by kind, then route: a fault is met only once
        self.notes: dict[str, None] = {}
        self.tuning_seconds = 0.0

    def lane(self, call: Call, layout: Layout, host: Host, device: Device) -> Lane:
        return _Survey(self, call, layout, host, device).lane()

    def stays_stock(self, call: Call, host: Host, device: Device) -> str:
        """Why `auto` need not even read this call's mask, if it need not."""
        if self.settings.backends[:1] == (STOCK,) and not _hazard(call, None, device):
            return "asked for"
        if self.settings.backends or call.offsets is not None or _hazard(call, host, device):
            return ""
        if kinds.is_small(call, device):
            return "too small to gain"
        if call.options.dropout:
            return "only stock draws the same dropout"
        return ""


def _hazard(call: Call, host: Host | None, device: Device) -> str:
    """Without a host, only what would give a wrong result: whoever asks for stock accepts its memory use."""
    if call.offsets is not None:
        return "it has no softcap" if call.options.softcap else ""
    sizes = (call.q.shape[0], call.q.shape[1], call.q.shape[2], call.k.shape[2])
    return stock_hazard(
        device, sizes, call.mask is not None, host.kernel(call) if host and not call.options.dropout else None
    )


class _Survey:
    """One decision, and the facts that it rests on."""

    def __init__(self, chooser: Chooser, call: Call, layout: Layout, host: Host, device: Device) -> None:
        self.chooser, self.settings = chooser, chooser.settings
        self.call, self.layout, self.host, self.device = call, layout, host, device
        self.spec = kinds.spec_of(call, layout)
        self.kind = kinds.key_of(call, layout, self.spec)
        self.refused: dict[str, str] = {}
        self.rejected: set[str] = set()
        self.complete = True  # whether every kernel that may work here could take part
        self.hazard = _hazard(call, host, device)
        if self.hazard:
            self.refused[STOCK] = self.hazard
        self.with_stock = not self.hazard and call.offsets is None  # a packed call has no host to return to

    def lane(self) -> Lane:
        picks = self._named()
        if self.settings.strict and self.settings.backends:
            if not picks:
                reasons = "; ".join(f"{name}: {why}" for name, why in self.refused.items())
                raise BackendUnavailable(
                    f"No requested backend can run this call ({self.kind}). {reasons}. "
                    "Choose backend='auto', or turn strict off."
                )
            if not all(pick.route is None or pick.route.exact for pick in picks):
                picks += self._automatic(fast=False)  # the guard needs an exact route to turn to
        elif any(pick.route is None or pick.route.exact for pick in picks):
            picks += self._fallbacks(self._routes([LAST_RESORT]))
        else:
            automatic = self._automatic(fast=self.settings.fast and not picks)
            if self.settings.backends and not picks:
                wanted = ", ".join(self.settings.backends)
                automatic = [Pick(p.route, f"{wanted} refused; {p.reason}", p.up_to, p.gain) for p in automatic]
            picks += automatic
        return Lane(self.kind, kinds.option_words(self.call, self.spec), picks, self.refused)

    def _routes(self, names: Iterable[str]) -> list[Route]:
        """What these backends offer, less what has failed here before or in its proof."""
        routes = []
        failed = self.chooser.failed.get(self.kind, {})
        for name in names:
            offered, refusal = offers(BACKENDS[name], self.device, self.spec, self.layout.whole, self.settings.fast)
            if offered and BACKENDS[name].load:
                result = proof.prove(name, self.call.q.device)
                if result.status != "working":
                    self.complete &= result.status == "broken"
                    offered, refusal = [], f"it failed its proof: {result.detail}"
            if refusal:
                self.refused[name] = refusal
            self.refused.update({route.name: failed[route.name] for route in offered if route.name in failed})
            routes += [route for route in offered if route.name not in failed]
        return routes

    def _all_routes(self) -> list[Route]:
        kind = self.device.kind
        return self._routes(n for n, b in BACKENDS.items() if b.automatic and (not b.devices or kind in b.devices))

    def _named(self) -> list[Pick]:
        for name in self.settings.backends:
            if name == STOCK:
                if not _hazard(self.call, None, self.device):
                    return [Pick(None, "asked for")]
                continue
            offered = self._all_routes() if name == DOWNCAST else self._routes([name])
            routes = [route for route in offered if route.family == name]
            if name == DOWNCAST and not routes:
                self.refused[name] = 'it needs precision="fast" and a float32 call without gradients'
            if len(routes) > 1 and not kinds.is_small(self.call, self.device):
                choice = self._choice(f"{self.kind} via {name}", routes, against_stock=False)
                routes = [route for route in routes if not choice or route.name not in choice.rejected]
                routes.sort(key=lambda route: choice is None or route.name != choice.route)
            if routes:
                return [Pick(routes[0], "asked for")]
            if is_approximate(name) and not self.settings.fast:
                self.chooser.notes[f'{name} is approximate, so it runs only with precision="fast".'] = None
        return []

    def _automatic(self, fast: bool) -> list[Pick]:
        offered = self._all_routes()
        exact = [route for route in offered if route.exact]
        small = kinds.is_small(self.call, self.device)
        if small and not self.with_stock:
            return self._fallbacks(exact, "first in the chain")
        if self.with_stock and (small or self.spec.dropout):
            return [Pick(None, "stock is the default"), *self._fallbacks(exact)]
        rivals = [route for route in exact if route.backend.name != LAST_RESORT] or exact
        twin = self.host.kernel(self.call) if self.layout.whole and self.with_stock else None
        if twin and (self.call.mask is None or self.layout.form == "bias"):
            rivals = [route for route in rivals if route.name != f"{twin}/dense"]
        key = " ".join(filter(None, [self.kind, "without stock" if self.hazard else ""]))
        picks = self._picks(self._choice(key, rivals), rivals)
        approximate = [route for route in offered if not route.exact]
        if fast and approximate:
            choice = self._choice(f"{key} fast", approximate + [pick.route for pick in picks if pick.route])
            picks = self._picks(choice, approximate) + picks
        if self.with_stock:
            why = "nothing else is clearly faster" if rivals else f"it already runs the {twin} kernel"
            picks.append(Pick(None, "not in the pinned plan" if self._unplanned(key) else why))
        return picks + self._fallbacks(exact)

    def _fallbacks(self, routes: list[Route], reason: str = "next in the chain") -> list[Pick]:
        return [Pick(r, reason) for r in routes if r.exact and r.name not in self.rejected]

    def _picks(self, choice: Choice | None, routes: list[Route]) -> list[Pick]:
        for route in routes:
            if choice and route.name == choice.route:
                stock, own = choice.seconds.get(STOCK), choice.seconds.get(route.name)
                reason = "pinned" if self.settings.plan else "fastest" if own else "first in the chain"
                return [Pick(route, reason, choice.up_to, stock / own if stock and own else None)]
        if choice and choice.route != STOCK and choice.route.partition("/")[0] not in BACKENDS:
            self.refused[choice.route] = "the plan names it, and this attnswitch has no such backend"
        return []

    def _unplanned(self, key: str) -> bool:
        return self.settings.plan is not None and self._pinned(key) is None

    def _pinned(self, key: str) -> Choice | None:
        assert self.settings.plan is not None
        known = self.settings.plan.get(self.device, f"{key} in {self.host.name}")
        return known or self.settings.plan.get(self.device, key)  # one made in Python serves ComfyUI too

    def _choice(self, key: str, routes: list[Route], against_stock: bool = True) -> Choice | None:
        """From the pinned plan, which is never added to; else from the cache; else by timing now."""
        chooser, device = self.chooser, self.device
        hosted = f"{key} in {self.host.name}" if self.host.name else key
        if self.settings.plan is not None:
            choice = self._pinned(key)
        else:
            with _tuning:
                choice = chooser.plan.get(device, hosted) or plan.recall(device, hosted)
                choice = choice or self._tune(hosted, routes, against_stock and self.with_stock)
        if choice is not None:
            chooser.plan.add(device, hosted, choice)
            self.refused.update(choice.rejected)
            self.rejected.update(choice.rejected)
            fastest = min(choice.seconds.values(), default=0.0)
            for name, seconds in choice.seconds.items():
                if name not in (STOCK, choice.route) and seconds > fastest:
                    self.refused.setdefault(name, f"it took {seconds / fastest:.2f}x as long as the fastest")
        return choice

    def _tune(self, key: str, routes: list[Route], against_stock: bool) -> Choice:
        if len(routes) + against_stock > 1:
            start = time.perf_counter()
            stock = self.host.run if against_stock else None
            choice, lasting = tuner.tune(self.call, self.layout, routes, stock, self.device)
            self.chooser.tuning_seconds += time.perf_counter() - start
        else:
            choice, lasting = Choice(routes[0].name if routes else STOCK), True
        if lasting and self.complete:
            choice, trouble = plan.remember(self.device, key, choice)
            if trouble:
                self.chooser.notes[trouble] = None
        return choice
