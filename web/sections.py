"""One workload's results, and what they mean for someone choosing a backend."""

from dataclasses import dataclass, field

from ..bench.calls import Result
from ..patcher.execution.offers import NAMES
from ..patcher.route import STOCK
from ..patcher.settings import is_approximate
from .pictures import MaskPicture

CLEAR_GAIN = 1.1  # below this, a half-second timing on a desktop cannot tell a gain from noise
_MOST_DRIFT = 1.5


def approximate(result: Result) -> bool:
    """Whether the route that ran was quantised, sparse or cast down, as in "cpu/split/bfloat16"."""
    parts = result.detail.replace(", ", "/").split("/") if result.status == "ok" else []
    return result.density is not None or any(is_approximate(part) or part in ("float16", "bfloat16") for part in parts)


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

    def over_budget(self, result: Result) -> bool:
        return self.budget is not None and approximate(result) and (result.error or 0) > self.budget

    def role(self, result: Result) -> str:
        if result.backend == STOCK:
            return "stock"
        return "choice" if result.backend in ("auto", *NAMES) and not self.over_budget(result) else "peer"

    def _gains(self) -> list[Result]:
        """A row whose route was stock gained nothing, whatever its timing says."""
        rows = [row for row in self.results if self.role(row) == "choice" and row.detail != STOCK]
        return [row for row in rows if (row.speedup or 0) >= CLEAR_GAIN]

    @property
    def best(self) -> Result | None:
        """`auto` unless another route is clearly faster, since it also suits the model's other calls."""
        auto = next((row for row in self.results if row.backend == "auto" and row.speedup), None)
        # Two timings of one route differ only by noise, so auto's stands for both.
        rows = [row for row in self._gains() if not auto or row is auto or row.detail != auto.detail]
        return max(rows, key=lambda row: (row.speedup or 0) * (CLEAR_GAIN if row is auto else 1), default=None)

    @property
    def usage(self) -> str:
        """The line of Python that uses the best backend."""
        best, arguments = self.best, ["pipe"]
        if best and best.backend != "auto":
            arguments.append(f'backend="{best.backend}"')
        if best and approximate(best):
            arguments.append(f'precision="{self.precision}"')
            arguments += [f"error_budget={self.budget:g}"] if self.budget else []
        return f"attnswitch.patch({', '.join(arguments)})"

    @property
    def comfyui_usage(self) -> str:
        """The node, and its settings, that use the best backend."""
        best = self.best
        if best and approximate(best) and self.precision == "sparse":
            return "the AttnSwitch Sparse node"
        changes = [f"backend {best.backend}"] if best and best.backend != "auto" else []
        changes += ["precision fast"] if best and approximate(best) else []
        return "the AttnSwitch Model node" + f" with {' and '.join(changes)}" * bool(changes)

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
        """With the first steps on the best exact route. None where that changes nothing."""
        best = self.best
        if not (best and best.speedup and approximate(best) and self.exact_share):
            return None
        exact = max((row.speedup or 1 for row in self._gains() if not approximate(row)), default=1)
        return 1 / (self.exact_share / exact + (1 - self.exact_share) / best.speedup)
