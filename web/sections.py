"""One workload's results, and what they mean for someone choosing a backend."""

from dataclasses import dataclass, field

from ..bench.calls import Result
from ..patcher.routing.offers import NAMES, STOCK
from ..patcher.settings import is_approximate
from .pictures import MaskPicture

CLEAR_GAIN = 1.1  # below this, a half-second timing on a desktop cannot tell a gain from noise
_MOST_DRIFT = 1.5


def approximate(result: Result) -> bool:
    """Whether the route that ran was quantised or cast down, as in "cpu/split/bfloat16"."""
    parts = result.detail.replace(", ", "/").split("/") if result.status == "ok" else []
    return any(is_approximate(part) or part in ("float16", "bfloat16") for part in parts)


@dataclass
class Section:
    name: str
    title: str
    shape: str = ""
    mask: MaskPicture | None = None
    budget: float | None = None  # None for exact precision
    exact_share: float = 0.0  # of a run's steps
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
        """`auto` unless another is clearly faster, since it also suits the model's other calls."""
        return max(
            self._gains(),
            key=lambda row: (row.speedup or 0) * (CLEAR_GAIN if row.backend == "auto" else 1),
            default=None,
        )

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
