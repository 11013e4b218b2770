"""The geometry of a sweep's line charts. Both axes are logarithmic."""

import math
from typing import NamedTuple

from ..bench.calls import Result

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 400, 10, 220  # within the view box in templates/sweep.html


class Point(NamedTuple):
    x: float
    y: float
    tokens: int
    value: float


class Chart(NamedTuple):
    lines: dict[str, list[Point]]  # by backend
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _place(value: float, low: float, high: float, start: float, stop: float) -> float:
    share = math.log(value / low) / math.log(high / low) if high > low else 0.5
    return round(start + share * (stop - start), 1)


def sweep_chart(results: dict[int, list[Result]], measure: str) -> Chart:
    """`results` has a key for every length, measured yet or not, so that the axis stays still."""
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
        lines.setdefault(backend, []).append(Point(x(tokens), y(value), tokens, value))
    return Chart(
        lines,
        [(x(tokens), f"{tokens:,}") for tokens in list(results)[:: math.ceil(len(results) / 7)]],
        [(y(10.0**power), f"{10.0**power:,.{max(0, -power)}f}") for power in decades],
    )
