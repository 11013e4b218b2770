"""Decides which routes to try for a kind of call, and in what order. It touches no tensor, clock or file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..execution.available_routes import LAST_RESORT
from ..masks.layout import Layout
from ..plan import Choice
from ..reasons import Reason
from ..route import DOWNCAST, SPARSE, STOCK, Route
from ..settings import Settings

WITHOUT_STOCK = "without stock"  # in a plan's keys
_ASKED = Reason("asked")
_CLEAR_SPARSE_GAIN = 0.9
_TYPICAL_DENSITY, DENSEST = 0.1, 0.5  # trained models need about the first at the default budget


class Candidate(NamedTuple):
    """One entry of a fallback chain."""

    route: Route | None  # None is stock, which each call brings with it
    reason: str
    up_to: float = 1.0  # the largest share of live scores for which it is used
    gain: float | None = None


class Facts(NamedTuple):
    """What the policy knows of a call."""

    small: bool = False  # too small to gain
    dropout: bool = False
    packed: bool = False  # it has offsets, and so no single stock call
    stock_is_wrong: bool = False  # stock would give a wrong result
    stock_is_unsafe: bool = False  # that, or it would take too much memory
    stock_is_exact: bool = True
    stock_kernel: str | None = None  # the backend whose dense route is the very call that stock makes
    math_chosen: bool = False  # the caller switched torch's fused kernels off
    sdpa_is_math: bool = False  # torch has no fused kernel here, so the `sdpa` backend builds scores too

    @property
    def with_stock(self) -> bool:
        return not (self.stock_is_unsafe or self.packed)


def stays_on_stock(settings: Settings, facts: Facts) -> Reason | None:
    """Why a call's mask need not even be read, if it need not."""
    if settings.backends[:1] == (STOCK,) and not facts.stock_is_wrong:
        return _ASKED
    return None if settings.backends else _why_untuned(facts)


def _why_untuned(facts: Facts) -> Reason | None:
    codes = [code for code in ("math_chosen", "small", "dropout") if getattr(facts, code)]
    return Reason(codes[0]) if codes and facts.with_stock else None


class Policy(NamedTuple):
    settings: Settings
    facts: Facts
    # The working routes of the named backends, or of all automatic ones for None.
    routes: Callable[[Iterable[str] | None], list[Route]]
    # (the plan key's ending, the routes to time, whether stock takes part, others that a plan may name) -> the winner
    tune: Callable[[str, list[Route], bool, list[Route]], Choice]

    def chain(self) -> list[Candidate]:
        """The dense candidates in order. Empty if `strict` is set and every named backend refuses."""
        named, asked = self._named(), self.settings.backends
        exact = any(c.route.exact if c.route else self.facts.stock_is_exact for c in named)
        if self.settings.strict and asked and (exact or not named):
            return named
        if exact:
            return named + _fallbacks(self.routes([LAST_RESORT]))
        if named and named[0].route is None:
            return named + _fallbacks(self.routes(None))
        automatic = self._automatic(approximate=self.settings.fast and not named)
        if asked and not named:
            names = ", ".join(asked)
            return [c._replace(reason=Reason("asked_refused", names=names, then=c.reason)) for c in automatic]
        return named + automatic

    def with_sparse(self, dense: list[Candidate], available: Callable[..., list[Any]]) -> list[Candidate] | Reason:
        """The chain with a sparse route in front, or why it has none. `available` is `routes` for sparse routes."""
        asked = self.settings.backends
        if asked[:1] == (STOCK,):
            return _ASKED
        if named := available(name for name in asked if name not in (STOCK, DOWNCAST)):
            return [Candidate(replace(named[0], max_density=DENSEST), _ASKED), *(dense or self._automatic(False))]
        if not dense or not (routes := available(None)):
            return Reason("no_sparse_route")
        timed = [route for route in routes if route.family != LAST_RESORT] or routes
        dense_route = dense[0].route
        ending = SPARSE + (f" against {dense_route.name}" if dense_route else "")
        choice = self.tune(ending, [*timed, *filter(None, [dense_route])], dense_route is None, routes)
        if not (winner := self._winner(choice, [replace(route, max_density=choice.up_to) for route in routes])):
            return Reason("sparse_slower" if any(r.name in choice.seconds for r in routes) else "no_sparse_route")
        return [winner[0]._replace(up_to=1.0, gain=None), *dense]  # the gain hangs on the density, which the run shows

    def _named(self) -> list[Candidate]:
        """The first named backend that takes the call, on its fastest route."""
        for name in self.settings.backends:
            if name == STOCK:
                if self.facts.stock_is_wrong:
                    continue
                return [Candidate(None, _ASKED)]
            routes = [route for route in self.routes(None if name == DOWNCAST else [name]) if route.family == name]
            if len(routes) > 1 and not self.facts.small:
                choice = self.tune(f"via {name}", routes, False, [])
                routes = [route for route in routes if route.name not in choice.rejected]
                routes.sort(key=lambda route: route.name != choice.route)
            if routes:
                return [Candidate(routes[0], _ASKED)]
        return []

    def _automatic(self, approximate: bool) -> list[Candidate]:
        facts, available = self.facts, self.routes(None)
        exact = [route for route in available if route.exact]
        if facts.small and not facts.with_stock:
            return _fallbacks(exact, "untimed")
        if why := _why_untuned(facts):
            return [Candidate(None, why), *_fallbacks(exact)]
        to_time = [route for route in exact if route.family != LAST_RESORT or facts.sdpa_is_math] or exact
        eligible = to_time  # a pinned plan may name stock's own kernel, which there is no point in timing
        if facts.with_stock:
            to_time = [route for route in to_time if route.name != f"{facts.stock_kernel}/dense"]
        ending = WITHOUT_STOCK if facts.stock_is_unsafe else ""
        choice = self.tune(ending, to_time, facts.with_stock, eligible)
        chain = self._winner(choice, eligible)
        if approximate and (quantised := [route for route in available if not route.exact]):
            candidates = quantised + [candidate.route for candidate in chain if candidate.route]
            chain = (
                self._winner(self.tune(f"{ending} fast".strip(), candidates, facts.with_stock, []), quantised) + chain
            )
        if facts.with_stock:
            why = Reason("no_gain") if to_time else Reason("same_kernel", kernel=facts.stock_kernel)
            if choice.route not in (STOCK, *(route.name for route in eligible)):
                why = Reason("chosen_missing", route=choice.route)
            chain.append(Candidate(None, why))
        working = [route for route in exact if route.name not in choice.rejected]
        return chain + _fallbacks(sorted(working, key=lambda route: choice.seconds.get(route.name, float("inf"))))

    def _winner(self, choice: Choice, routes: Sequence[Route]) -> list[Candidate]:
        for route in routes:
            if route.name == choice.route:
                stock, own = choice.seconds.get(STOCK), choice.seconds.get(route.name)
                is_pinned = self.settings.plan is not None and self.settings.plan.holds(choice)
                reason = Reason("pinned" if is_pinned else "fastest" if own else "untimed")
                return [Candidate(route, reason, choice.up_to, stock / own if stock and own else None)]
        return []


def _fallbacks(routes: Iterable[Route], code: str = "fallback") -> list[Candidate]:
    return [Candidate(route, Reason(code)) for route in routes if route.exact]


def _break_even(ratio: float, live: float, clear_gain: float) -> float:
    """The largest share of live scores at which a route wins. The baseline's time is fixed, and its own is linear."""
    return live + (clear_gain - ratio) / min(1.0, ratio / live)


def decide(
    routes: Sequence[Route], seconds: dict[str, float], rejected: dict[str, str], layout: Layout, on_cpu: bool
) -> Choice:
    """The fastest route, and up to what share of live scores it goes on winning."""
    clear_gain = 0.95 if on_cpu else 0.98  # a CPU's timings are noisier
    # Giving up exactness takes more than a hair's gain.
    cost = {r.name: seconds[r.name] * (1 if r.exact else 1.1) for r in routes if r.name in seconds and r.name != STOCK}
    best, up_to = min(cost, key=cost.__getitem__, default=STOCK), 1.0
    if best != STOCK and STOCK in seconds:
        ratio = cost[best] / seconds[STOCK]
        if layout.whole or layout.live == 0:
            best = best if ratio < clear_gain else STOCK
        else:
            up_to = min(1.0, _break_even(ratio, layout.live, clear_gain))
    return Choice(best, up_to, layout.live, seconds, rejected=rejected)


def decide_sparse(
    dense_route: str, seconds: dict[str, float], densities: dict[str, float], rejected: dict[str, str]
) -> Choice:
    """The fastest sparse route and the density up to which it gains, or else the dense one."""
    if (best := min(densities, key=seconds.__getitem__, default=None)) is None:
        return Choice(dense_route, 1.0, 1.0, seconds, rejected=rejected)
    ratio = seconds[best] / seconds[dense_route] if dense_route in seconds else 1e-9
    up_to = min(DENSEST, _break_even(ratio, densities[best], _CLEAR_SPARSE_GAIN))
    # The timed layer may need a higher density than the others, so a loss there need not be one everywhere.
    gains = up_to >= min(densities[best], _TYPICAL_DENSITY)
    return Choice(best if gains else dense_route, up_to if gains else 1.0, densities[best], seconds, rejected=rejected)


def losers(choice: Choice) -> dict[str, str]:
    """Why each other route that was timed is not used."""
    fastest = min(choice.seconds.values(), default=0.0)
    slower = {name: time for name, time in choice.seconds.items() if name not in (STOCK, choice.route)}
    return {name: Reason("slower", times=t / fastest) for name, t in slower.items() if t > fastest} | choice.rejected
