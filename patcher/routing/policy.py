"""Decides which routes to try for a kind of call, and in what order. It touches no tensor, clock or file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..backends import BACKENDS
from ..execution.offers import DOWNCAST, LAST_RESORT, SPARSE, STOCK, Route
from ..masks.layout import Layout
from ..settings import Settings
from .plan import Choice

WITHOUT_STOCK = "without stock"  # in a plan's keys


class Candidate(NamedTuple):
    """One link of a fallback chain."""

    route: Route | None  # None is stock
    reason: str
    up_to: float = 1.0  # the largest share of live scores for which it is used
    gain: float | None = None
    densest: float = 0.5  # on a sparse route, a head that needs a higher density runs dense

    @property
    def exact(self) -> bool:
        return self.route is None or self.route.exact


class Facts(NamedTuple):
    """What the policy knows of a call."""

    small: bool = False  # too small to gain
    dropout: bool = False
    packed: bool = False  # it has offsets, and so no single stock call
    stock_is_wrong: bool = False  # stock would give a wrong result
    stock_is_unsafe: bool = False  # that, or it would take too much memory
    stock_kernel: str | None = None  # the backend whose dense route is the very call that stock makes
    math_chosen: bool = False  # the caller switched torch's fused kernels off
    sdpa_is_math: bool = False  # torch has no fused kernel here, so the `sdpa` backend builds scores too

    @property
    def with_stock(self) -> bool:
        return not (self.stock_is_unsafe or self.packed)


def stays_on_stock(settings: Settings, facts: Facts) -> str:
    """Why a call's mask need not even be read, if it need not."""
    if settings.backends[:1] == (STOCK,) and not facts.stock_is_wrong:
        return "asked for"
    if settings.backends or not facts.with_stock:
        return ""
    if facts.math_chosen:
        return "the caller chose torch's math kernel"
    return "too small to gain" if facts.small else "only stock draws the same dropout" if facts.dropout else ""


class Policy(NamedTuple):
    settings: Settings
    facts: Facts
    # The working routes of the named backends, or of all automatic ones for None.
    routes: Callable[[Iterable[str] | None], list[Route]]
    # (the plan key's ending, routes, whether stock takes part) -> the winner, or None if a pinned plan lacks it.
    race: Callable[[str, list[Route], bool], Choice | None]
    sparse_routes: Callable[[Iterable[str] | None], list[Route]] = lambda names: []

    def chain(self) -> list[Candidate]:
        """The candidates in order. Empty if `strict` is set and every named backend refuses."""
        asked, dense = self.settings.backends, self._dense_chain()
        if not self.settings.sparse or asked[:1] == (STOCK,):
            return dense
        if named := self.sparse_routes(name for name in asked if name in BACKENDS):
            return [Candidate(named[0], "asked for"), *(dense or self._automatic(approximate=False))]
        if not dense or not (routes := self.sparse_routes(None)):
            return dense
        rival = dense[0].route
        ending = SPARSE + (f" against {rival.name}" if rival else "")
        choice = self.race(ending, [*routes, *filter(None, [rival])], rival is None)
        # The gain depends on the density, which only the run can show.
        return [c._replace(up_to=1.0, gain=None, densest=c.up_to) for c in self._winner(choice, routes)] + dense

    def _dense_chain(self) -> list[Candidate]:
        named, asked = self._named(), self.settings.backends
        exact = any(candidate.exact for candidate in named)
        if self.settings.strict and asked:
            # The guard needs an exact route to turn to.
            return named if exact or not named else named + self._automatic(approximate=False)
        if exact:
            return named + _fallbacks(self.routes([LAST_RESORT]))
        automatic = self._automatic(approximate=self.settings.fast and not named)
        if asked and not named:
            return [c._replace(reason=f"{', '.join(asked)} refused; {c.reason}") for c in automatic]
        return named + automatic

    def _named(self) -> list[Candidate]:
        """The first named backend that takes the call, on its fastest route."""
        for name in self.settings.backends:
            if name == STOCK:
                if self.facts.stock_is_wrong:
                    continue
                return [Candidate(None, "asked for")]
            routes = [route for route in self.routes(None if name == DOWNCAST else [name]) if route.family == name]
            if len(routes) > 1 and not self.facts.small and (choice := self.race(f"via {name}", routes, False)):
                routes = [route for route in routes if route.name not in choice.rejected]
                routes.sort(key=lambda route: route.name != choice.route)
            if routes:
                return [Candidate(routes[0], "asked for")]
        return []

    def _automatic(self, approximate: bool) -> list[Candidate]:
        facts, offered = self.facts, self.routes(None)
        exact = [route for route in offered if route.exact]
        if facts.small and not facts.with_stock:
            return _fallbacks(exact, "first in the chain")
        if facts.with_stock and (facts.small or facts.dropout or facts.math_chosen):
            return [Candidate(None, "stock is the default"), *_fallbacks(exact)]
        rivals = [route for route in exact if route.backend.name != LAST_RESORT or facts.sdpa_is_math] or exact
        eligible = rivals  # a pinned plan may name stock's own kernel, which there is no point in timing
        if facts.with_stock:
            rivals = [route for route in rivals if route.name != f"{facts.stock_kernel}/dense"]
        ending = WITHOUT_STOCK if facts.stock_is_unsafe else ""
        choice = self.race(ending, eligible if self.settings.plan else rivals, facts.with_stock)
        chain = self._winner(choice, eligible)
        if approximate and (quantised := [route for route in offered if not route.exact]):
            entrants = quantised + [candidate.route for candidate in chain if candidate.route]
            chain = self._winner(self.race(f"{ending} fast".strip(), entrants, facts.with_stock), quantised) + chain
        if facts.with_stock:
            why = "nothing else is clearly faster" if rivals else f"it already runs the {facts.stock_kernel} kernel"
            if choice and choice.route not in (STOCK, *(route.name for route in eligible)):
                why = f"{choice.route} was chosen, and is not on offer"
            chain.append(Candidate(None, why if choice else "not in the pinned plan"))
        return chain + _fallbacks(route for route in exact if not choice or route.name not in choice.rejected)

    def _winner(self, choice: Choice | None, routes: list[Route]) -> list[Candidate]:
        for route in routes:
            if choice and route.name == choice.route:
                stock, own = choice.seconds.get(STOCK), choice.seconds.get(route.name)
                reason = "pinned" if self.settings.plan else "fastest" if own else "first in the chain"
                return [Candidate(route, reason, choice.up_to, stock / own if stock and own else None)]
        return []


def _fallbacks(routes: Iterable[Route], reason: str = "next in the chain") -> list[Candidate]:
    return [Candidate(route, reason) for route in routes if route.exact]


def decide(
    routes: Sequence[Route], seconds: dict[str, float], rejected: dict[str, str], layout: Layout, on_cpu: bool
) -> Choice:
    """The winner of a race, and up to what share of live scores it goes on winning."""
    clear_gain = 0.95 if on_cpu else 0.98  # a CPU's timings are noisier
    # Giving up exactness takes more than a hair's gain.
    cost = {r.name: seconds[r.name] * (1 if r.exact else 1.1) for r in routes if r.name in seconds}
    best, up_to = min(cost, key=cost.__getitem__, default=STOCK), 1.0
    if best != STOCK and STOCK in seconds:
        ratio = cost[best] / seconds[STOCK]
        if layout.whole or layout.live == 0:
            best = best if ratio < clear_gain else STOCK
        else:
            # Stock pays for every score and the route for live ones, at no more than stock's price each.
            up_to = min(1.0, layout.live + (clear_gain - ratio) / min(1.0, ratio / layout.live))
    return Choice(best, up_to, layout.live, seconds, rejected)


def with_planning(
    choice: Choice, routes: Sequence[Route], calls_per_length: float, layout: Layout, on_cpu: bool
) -> Choice | None:
    """The choice once each kernel bears its planning for new lengths, or None if that changes nothing."""
    planning = choice.planning or {}
    seconds = {name: time + planning.get(name, 0) / calls_per_length for name, time in choice.seconds.items()}
    charged = decide(routes, seconds, choice.rejected, replace(layout, live=choice.live), on_cpu)
    before, after = (c.route if c.live <= c.up_to else STOCK for c in (choice, charged))
    return None if before == after else replace(charged, expires=choice.expires)


def losers(choice: Choice) -> dict[str, str]:
    """Why each other route of a race is not used."""
    fastest = min(choice.seconds.values(), default=0.0)
    slower = {name: time for name, time in choice.seconds.items() if name not in (STOCK, choice.route)}
    reasons = {name: f"it took {time / fastest:.2f}x as long as the fastest" for name, time in slower.items()}
    if choice.route != STOCK and choice.route.partition("/")[0] not in BACKENDS:
        reasons[choice.route] = "the plan names it, and this attnswitch has no such backend"
    return {name: why for name, why in reasons.items() if slower.get(name) != fastest} | choice.rejected
