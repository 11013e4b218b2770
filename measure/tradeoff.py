"""The geometry of the chart of speed against quality."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .trials import Trial

TEMPLATES = Path(__file__).with_name("templates")
LEFT, RIGHT, TOP, BOTTOM = 52, 400, 10, 220  # within the view box of the charts in templates/


class Point(NamedTuple):
    x: float
    y: float
    label: str
    value: float
    has_won: bool = False

    def is_under_a_neighbour(self, line: Sequence["Point"]) -> bool:
        """Whether a label above this point would be taken for the nearest other point's."""
        others = [other for other in line if other is not self]
        nearest = min(others, key=lambda other: math.dist(self[:2], other[:2]), default=self)
        return (nearest.y, nearest.x, nearest.label) < (self.y, self.x, self.label)


class Chart(NamedTuple):
    lines: dict[str, list[Point]]  # by backend
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _round_ticks(values: Sequence[float], steps: Sequence[float]) -> list[float]:
    """A few round numbers, evenly spaced, from below the least of `values` to above the greatest."""
    step = next((step for step in steps if (max(values) - min(values)) / step <= 4), steps[-1])
    return [step * n for n in range(math.ceil(min(values) / step) - 1, math.floor(max(values) / step) + 2)]


def tradeoff_chart(results: Sequence[Trial], winner: Trial | None = None) -> Chart:
    """Speed-up against PSNR. A picture that is identical to stock's has no PSNR, and gets a place at the far right."""
    decibels = [result.quality.lowest_psnr for result in results if not result.identical]
    across = _round_ticks(decibels or [45], (1, 2, 5, 10, 20, 50))
    up = _round_ticks([1, *(result.speedup for result in results)], (0.05, 0.1, 0.25, 0.5, 1, 2, 5))
    labels = [f"{tick:g}" for tick in across]
    if len(decibels) < len(results):
        across, labels = [*across, 2 * across[-1] - across[-2]], [*labels, "identical"]

    def x(psnr: float) -> float:
        return round(LEFT + (psnr - across[0]) / (across[-1] - across[0]) * (RIGHT - LEFT), 1)

    def y(speedup: float) -> float:
        return round(BOTTOM + (speedup - up[0]) / (up[-1] - up[0]) * (TOP - BOTTOM), 1)

    lines: dict[str, list[Point]] = {}
    for result in sorted(results, key=lambda result: result.error_budget or 0):
        place = x(across[-1] if result.identical else result.quality.lowest_psnr), y(result.speedup)
        label = f"{100 * result.error_budget:g}%" if result.error_budget else "exact"
        if any(other.sparse for other in results) and result.error_budget and not result.sparse:
            label = "fast"
        line = re.sub(r" at [\d.e+-]+%", "", result.label)
        lines.setdefault(line, []).append(Point(*place, label, result.speedup, result is winner))
    return Chart(lines, list(zip(map(x, across), labels, strict=True)), [(y(tick), f"{tick:.2f}×") for tick in up])
