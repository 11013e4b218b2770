"""One workload's results, and what they mean for someone choosing a backend."""

from dataclasses import dataclass, field, replace

from ..measure.calls import Measurement
from ..measure.candidates import comfyui_nodes, inexactness, most_exact_of_fastest, python_line
from ..patcher.execution.available_routes import NAMES
from ..patcher.route import STOCK
from ..patcher.settings import Settings
from ..patcher.verdict import source_of_gain
from .pictures import MaskPicture

_NOISE = 0.1  # within this share, a half-second timing on a desktop cannot tell two routes apart
_MOST_DRIFT = 1.5


def routes(result: Measurement) -> list[str]:
    return result.detail.split(", ") if result.status == "ok" else []


def approximate(result: Measurement) -> bool:
    return bool(inexactness(routes(result)))


@dataclass
class Section:
    name: str
    title: str
    shape: str = ""
    mask: MaskPicture | None = None
    settings: Settings = Settings()  # as asked, but for the backend
    dense_share: float = 0.0  # of a run's steps
    notes: tuple[str, ...] = ()
    results: list[Measurement] = field(default_factory=list)
    finished: bool = False
    stock_route: str = STOCK  # the route that is the very call that stock makes

    @property
    def budget(self) -> float | None:
        return self.settings.error_budget if self.settings.fast else None

    @property
    def precision(self) -> str:
        return self.settings.precision

    def over_budget(self, result: Measurement) -> bool:
        return self.budget is not None and approximate(result) and (result.error or 0) > self.budget

    def role(self, result: Measurement) -> str:
        if result.backend == STOCK:
            return "stock"
        return "choice" if result.backend in ("auto", *NAMES) and not self.over_budget(result) else "peer"

    def _speed(self, row: Measurement) -> float:
        """Rows on one route differ only by noise, so each has the best of their speeds. Stock's route has stock's."""
        stock = next((own for own in self.results if own.backend == STOCK and own.ms), None)
        if stock and (row.ms or 0) + (row.spread_ms or 0) >= (stock.ms or 0) - (stock.spread_ms or 0):
            return min(row.speedup or 0, 1.0)
        return max(other.speedup or 0 for other in self.results if other.detail == row.detail)

    def _winner(self, rows: list[Measurement]) -> Measurement | None:
        """None if it is stock. Of equally exact rows `auto` comes first, since it suits the model's other calls too."""
        stock = Measurement(self.name, STOCK, speedup=1.0)

        def speed(row: Measurement) -> float:
            return 1.0 if row is stock else self._speed(row)

        def looseness(row: Measurement) -> tuple[bool, int, bool]:
            is_stock = row is stock or row.detail in (STOCK, self.stock_route)
            return not is_stock, inexactness(routes(row)), row.backend != "auto"

        winner = most_exact_of_fastest([stock, *rows], speed, looseness, _NOISE)
        return winner if looseness(winner)[0] else None

    def _choices(self) -> list[Measurement]:
        return [row for row in self.results if self.role(row) == "choice" and row.speedup]

    @property
    def best(self) -> Measurement | None:
        return self._winner(self._choices())

    @property
    def source(self) -> str:
        """What the best row's gain is from, where that is an approximation."""
        return source_of_gain(routes(self.best), self.settings.sparse) if self.best and approximate(self.best) else ""

    def _settings_of_best(self) -> Settings:
        """The least that allows what the best row really ran."""
        assert self.best is not None
        level, backends = inexactness(routes(self.best)), () if self.best.backend == "auto" else (self.best.backend,)
        return replace(self.settings, backends=backends, fast=level > 0, sparse=level > 1)

    @property
    def usage(self) -> str:
        return python_line(self._settings_of_best())

    @property
    def comfyui_usage(self) -> str:
        return comfyui_nodes(self._settings_of_best())

    @property
    def unsteady(self) -> bool:
        """Stock is timed again beside each row, so its time shows whether the machine's speed changed."""
        stock = [row.ms * row.speedup for row in self.results if row.ms and row.speedup]
        return bool(stock) and max(stock) > _MOST_DRIFT * min(stock)

    @property
    def compared(self) -> bool:
        return bool(self._choices())

    @property
    def speedup_over_a_run(self) -> float | None:
        """With the dense steps on the best exact route. None where that changes nothing."""
        if not ((best := self.best) and best.speedup and approximate(best) and self.dense_share):
            return None
        exact = self._winner([row for row in self._choices() if not approximate(row)])
        return 1 / (self.dense_share / ((exact and exact.speedup) or 1) + (1 - self.dense_share) / best.speedup)
