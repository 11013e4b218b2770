"""Spares reads of masks within a run, since on a GPU each read makes the host wait."""

from collections.abc import Hashable
from typing import Any

from ..context import COMPILED, Context
from ..report import Row

_MOST_KNOWN = 256  # a step has no end if its loop was interrupted


class MaskReads:
    """One run's. Nothing outlives the run, so its routes depend on its own masks alone, and its seed repeats."""

    def __init__(self) -> None:
        self._known: tuple[int | None, dict[Any, Any]] = None, {}
        # By signature: the first step that had such calls, and their row if all of them were left to stock.
        self._first: dict[Hashable, tuple[int | None, Row | None]] = {}

    @classmethod
    def of(cls, context: Context) -> "MaskReads | None":
        """None outside a sampling loop, where nothing tells one prompt from the next."""
        return None if context.step in (None, context.steps) else context.run.state(cls)

    def known(self, context: Context) -> dict[Any, Any] | None:
        """For `lower`: the masks that were read in this step."""
        if context.layer == COMPILED:  # a compiler reuses a buffer without torch noting the change
            return None
        if self._known[0] != context.step or len(self._known[1]) > _MOST_KNOWN:
            self._known = context.step, {}
        return self._known[1]

    def settled(self, signature: Hashable, step: int | None) -> Row | None:
        """The row of calls whose masks need no more reading, since stock won them all for a whole step."""
        first, row = self._first.get(signature, (step, None))
        return None if first == step else row

    def record(self, signature: Hashable, step: int | None, stock_row: Row | None) -> None:
        if stock_row is None or signature not in self._first:
            self._first[signature] = step, stock_row
