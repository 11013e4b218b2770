"""The geometry of a sweep's line charts."""

import math

from ..measure.calls import Measurement
from ..measure.tradeoff import BOTTOM, LEFT, RIGHT, TOP, Chart, Point


def _place(value: float, low: float, high: float, start: float, stop: float) -> float:
    share = math.log(value / low) / math.log(high / low) if high > low else 0.5
    return round(start + share * (stop - start), 1)


def sweep_chart(results: dict[int, list[Measurement]], measure: str) -> Chart:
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
        return _place(tokens, min(results), max(results), LEFT, stop=RIGHT)

    def y(value: float) -> float:
        return _place(value, 10.0 ** decades[0], 10.0 ** decades[-1], BOTTOM, stop=TOP)

    lines: dict[str, list[Point]] = {}
    for backend, tokens, value in values:
        lines.setdefault(backend, []).append(Point(x(tokens), y(value), f"{tokens:,} tokens", value))
    return Chart(
        lines,
        [(x(tokens), f"{tokens:,}") for tokens in list(results)[:: math.ceil(len(results) / 7)]],
        [(y(10.0**power), f"{10.0**power:,.{max(0, -power)}f}") for power in decades],
    )
