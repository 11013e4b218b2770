"""Counts how many calls each length gets, which is what a kernel that plans for each length spreads that over."""

from collections.abc import Mapping
from typing import Any

from ..report import Row

_FEWEST_LENGTHS = 8  # a model has a few of its own, and those are planned only once
_MOST_CHAINS = 1024


class Lengths:
    """Of one kind of call. It reads the report's rows, so that the hot path counts nothing twice."""

    def __init__(self) -> None:
        self._shapes: set[tuple[int, ...]] = set()
        self._rows: list[Mapping[Any, Row]] = []
        self._earlier_calls = 0

    def add(self, shape: tuple[int, ...], rows: Mapping[Any, Row]) -> float | None:
        """Adds a shape, whose calls `rows` will count. Returns the calls for each length, if lengths keep changing."""
        if len(self._rows) >= _MOST_CHAINS:
            return None
        earlier = len(self._shapes)
        self._shapes.add(shape)
        self._rows.append(rows)
        return max(1.0, self._calls() / earlier) if _FEWEST_LENGTHS <= earlier < len(self._shapes) else None

    def keep_counts(self) -> None:
        """Before the report's counts go back to zero."""
        self._earlier_calls = self._calls()

    def _calls(self) -> int:
        counts = {id(row): row.count for rows in self._rows for row in list(rows.values())}
        return self._earlier_calls + sum(counts.values())
