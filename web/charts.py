"""The geometry of the line charts: a sweep's, and speed against quality."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..bench.calls import Result
from ..bench.generation import Generation

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 400, 10, 220  # within the view box of the charts in templates/


class Point(NamedTuple):
    x: float
    y: float
    label: str
    value: float

    def is_under_a_neighbour(self, line: Sequence["Point"]) -> bool:
        """Whether a label above this point would be taken for the nearest other point's."""
        others = [other for other in line if other is not self]
        nearest = min(others, key=lambda other: math.dist(self[:2], other[:2]), default=self)
        return (nearest.y, nearest.x, nearest.label) < (self.y, self.x, self.label)


class Chart(NamedTuple):
    lines: dict[str, list[Point]]  # by backend
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _place(value: float, low: float, high: float, start: float, stop: float) -> float:
    share = math.log(value / low) / math.log(high / low) if high > low else 0.5
    return round(start + share * (stop - start), 1)


def sweep_chart(results: dict[int, list[Result]], measure: str) -> Chart:
    """On logarithmic axes. `results` has a key for every length, measured yet or not, so that the axis stays still."""
    values = [
        (result.backend, tokens, value)
        for tokens, rows in results.items()
        for result in rows
        if (value := getattr(result, measure))
    ]
    powers = [math.log10(value) for _, _, value in values] or [0.0]
    decades = range(math.floor(min(powers)), math.floor(max(powers)) + 2)

    def x(tokens: int) -> float:
        return _place(tokens, min(results), max(results), _LEFT, _RIGHT)

    def y(value: float) -> float:
        return _place(value, 10.0 ** decades[0], 10.0 ** decades[-1], _BOTTOM, _TOP)

    lines: dict[str, list[Point]] = {}
    for backend, tokens, value in values:
        lines.setdefault(backend, []).append(Point(x(tokens), y(value), f"{tokens:,} tokens", value))
    return Chart(
        lines,
        [(x(tokens), f"{tokens:,}") for tokens in list(results)[:: math.ceil(len(results) / 7)]],
        [(y(10.0**power), f"{10.0**power:,.{max(0, -power)}f}") for power in decades],
    )


def _round_ticks(values: Sequence[float], steps: Sequence[float]) -> list[float]:
    """A few round numbers, evenly spaced, from below the least of `values` to above the greatest."""
    step = next((step for step in steps if (max(values) - min(values)) / step <= 4), steps[-1])
    return [step * n for n in range(math.ceil(min(values) / step) - 1, math.floor(max(values) / step) + 2)]


def tradeoff_chart(results: Sequence[Generation]) -> Chart:
    """Speed-up against PSNR. A picture that is identical to stock's has no PSNR, and gets a place at the far right."""
    decibels = [result.psnr for result in results if result.psnr is not None]
    across = _round_ticks(decibels or [45], (1, 2, 5, 10, 20, 50))
    up = _round_ticks([1, *(result.speedup for result in results)], (0.05, 0.1, 0.25, 0.5, 1, 2, 5))
    labels = [f"{tick:g}" for tick in across]
    if len(decibels) < len(results):
        across, labels = [*across, 2 * across[-1] - across[-2]], [*labels, "identical"]

    def x(psnr: float) -> float:
        return round(_LEFT + (psnr - across[0]) / (across[-1] - across[0]) * (_RIGHT - _LEFT), 1)

    def y(speedup: float) -> float:
        return round(_BOTTOM + (speedup - up[0]) / (up[-1] - up[0]) * (_TOP - _BOTTOM), 1)

    lines: dict[str, list[Point]] = {}
    for result in sorted(results, key=lambda result: result.error_budget or 0):
        place = x(across[-1] if result.psnr is None else result.psnr), y(result.speedup)
        lines.setdefault(result.backend, []).append(
            Point(*place, f"{100 * (result.error_budget or 0):g}%", result.speedup)
        )
    return Chart(lines, list(zip(map(x, across), labels, strict=True)), [(y(tick), f"{tick:.2f}×") for tick in up])
