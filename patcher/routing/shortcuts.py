"""Lets a host skip the router where every call is sure to stay on stock, and still be counted."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..errors import is_out_of_memory
from ..report import Row
from . import switches
from .stopwatch import wants_sample

T = TypeVar("T")
Key = tuple[Any, ...]
_MOST_KEYS = 4096


class _Thread(threading.local):
    rows: list[Row | None] | None = None


class Shortcuts:
    """A key is the host's cheap description of its arguments. The same key must lead to the same calls."""

    def __init__(self) -> None:
        self._rows: dict[Key, list[Row]] = {}
        self._learning = _Thread()

    def take(self, key: Key, stock: Callable[..., T], /, *args: Any, **kwargs: Any) -> T | None:
        """Runs the host's own function and counts its calls, or returns None if they have to be routed."""
        if (rows := self._rows.get((key, switches.read()))) is None or any(map(wants_sample, rows)):
            return None
        try:
            out = stock(*args, **kwargs)
        except Exception as error:
            if is_out_of_memory(error):  # the router has smaller routes to fall back on
                return None
            raise
        for row in rows:
            row.count += 1
        return out

    @contextlib.contextmanager
    def learn(self, key: Key | None) -> Iterator[None]:
        """Around the calls for a key. If all are settled on stock, the key becomes a shortcut."""
        rows: list[Row | None] = []
        outer, self._learning.rows = self._learning.rows, rows
        try:
            yield
        finally:
            self._learning.rows = outer
            self.saw(None)
        if key is not None and rows and all(rows):
            if len(self._rows) >= _MOST_KEYS:
                self.clear()
            self._rows[key, switches.read()] = list(filter(None, rows))

    def saw(self, row: Row | None) -> None:
        """Records a call: by its row if it is settled on stock, else as None."""
        if (rows := self._learning.rows) is not None:
            rows.append(row)

    def clear(self) -> None:
        self._rows.clear()
