"""One workload's results, and what they mean for someone choosing a backend."""

import math
from dataclasses import dataclass, field

from ..bench.calls import Result
from ..patcher.execution.offers import NAMES
from ..patcher.reasons import Reason
from ..patcher.route import STOCK, is_sparse
from ..patcher.verdict import methods
from .pictures import MaskPicture

CLEAR_GAIN = 1.1  # below this, a half-second timing on a desktop cannot tell a gain from noise
_MOST_DRIFT = 1.5


def routes(result: Result) -> list[str]:
    return result.detail.split(", ") if result.status == "ok" else []


def approximate(result: Result) -> bool:
    return bool(methods(routes(result)))


@dataclass
class Section:
    name: str
    title: str
    shape: str = ""
    mask: MaskPicture | None = None
    budget: float | None = None  # None for exact precision
    exact_share: float = 0.0  # of a run's steps
    precision: str = "exact"
    notes: tuple[str, ...] = ()
    results: list[Result] = field(default_factory=list)
    finished: bool = False
    stock_route: str = STOCK  # the route that is the very call that stock makes
    dense_steps: int | None = None  # as typed

    def over_budget(self, result: Result) -> bool:
        return self.budget is not None and approximate(result) and (result.error or 0) > self.budget

    def role(self, result: Result) -> str:
        if result.backend == STOCK:
            return "stock"
        return "choice" if result.backend in ("auto", *NAMES) and not self.over_budget(result) else "peer"

    def _gains(self) -> list[Result]:
        """A row on stock's own kernel gained nothing, whatever its timing says. Nor did one within stock's spread."""
        rows = [r for r in self.results if self.role(r) == "choice" and r.detail not in (STOCK, self.stock_route)]
        stock = (row.ms - (row.spread_ms or 0) for row in self.results if row.backend == STOCK and row.ms)
        limit = next(stock, math.inf)
        return [r for r in rows if (r.speedup or 0) >= CLEAR_GAIN and (r.ms or 0) + (r.spread_ms or 0) < limit]

    @property
    def best(self) -> Result | None:
        """`auto` unless another route is clearly faster, since it also suits the model's other calls."""
        auto = next((row for row in self.results if row.backend == "auto" and row.speedup), None)
        # Two timings of one route differ only by noise, so auto's stands for both.
        rows = [row for row in self._gains() if not auto or row is auto or row.detail != auto.detail]
        return max(rows, key=lambda row: (row.speedup or 0) * (CLEAR_GAIN if row is auto else 1), default=None)

    @property
    def best_precision(self) -> str:
        """The least that allows what the best row really ran."""
        if not (self.best and approximate(self.best)):
            return "exact"
        return "sparse" if any(map(is_sparse, routes(self.best))) else "fast"

    @property
    def source(self) -> str:
        """What the best row's gain is from, where that is an approximation."""
        if not (self.best and (used := methods(routes(self.best)))):
            return ""
        return Reason("gain_from" if self.best_precision == self.precision else "gain_not_sparse", methods=used)

    @property
    def usage(self) -> str:
        """The line of Python that repeats the best row."""
        best, arguments = self.best, ["pipe"]
        if best and best.backend != "auto":
            arguments.append(f'backend="{best.backend}"')
        if self.best_precision != "exact":
            arguments.append(f'precision="{self.best_precision}"')
            arguments += [f"error_budget={self.budget:g}"] if self.budget else []
            arguments += [] if self.dense_steps is None else [f"fast_steps=({self.dense_steps}, None)"]
        return f"attnswitch.patch({', '.join(arguments)})"

    @property
    def comfyui_usage(self) -> str:
        """The nodes, and their widgets, that repeat the best row."""
        best, budget = self.best, [f"error_budget {self.budget:g}"] if self.budget else []
        nodes = {"Model": [f"backend {best.backend}"] if best and best.backend != "auto" else []}
        if self.best_precision == "sparse":
            nodes = (nodes if nodes["Model"] else {}) | {"Sparse": [*budget, f"start_percent {self.exact_share:.3g}"]}
        elif self.best_precision == "fast":
            nodes["Model"] += [
                "precision fast",
                *budget,
                *[f"first_fast_step {self.dense_steps}"] * bool(self.dense_steps),
            ]
        each = (f"the AttnSwitch {node} node" + f" with {', '.join(own)}" * bool(own) for node, own in nodes.items())
        return ", and ".join(each)

    @property
    def unsteady(self) -> bool:
        """Stock is timed again beside each row, so its time shows whether the machine's speed changed."""
        stock = [row.ms * row.speedup for row in self.results if row.ms and row.speedup]
        return bool(stock) and max(stock) > _MOST_DRIFT * min(stock)

    @property
    def compared(self) -> bool:
        return any(self.role(row) == "choice" and row.speedup for row in self.results)

    @property
    def speedup_over_a_run(self) -> float | None:
        """With the first steps on the best route that they may take. None where that changes nothing."""
        best, typed = self.best, self.dense_steps is not None
        if not (best and best.speedup and approximate(best) and self.exact_share):
            return None
        if not typed and self.best_precision != "sparse":
            return None
        allowed = (row for row in self._gains() if not (approximate(row) if typed else row.density))
        exact = max((row.speedup or 1 for row in allowed), default=1)
        return 1 / (self.exact_share / exact + (1 - self.exact_share) / best.speedup)
