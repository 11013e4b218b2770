"""Gives attributes other values for a while. Each gets its own back when the last thread that swapped it is done."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Slot(NamedTuple):
    holder: Any
    name: str
    replacement: Any


@dataclass
class _Swap:
    original: Any
    users: int = 0


_lock = threading.RLock()
_swaps: dict[tuple[int, str], _Swap] = {}


def original(holder: Any, name: str) -> Any:
    """The attribute's own value, whether or not it is swapped."""
    with _lock:
        swap = _swaps.get((id(holder), name))
        return getattr(holder, name) if swap is None else swap.original


@contextlib.contextmanager
def swapped(slots: Iterable[Slot]) -> Iterator[None]:
    """Threads that swap the same attribute at once have to bring replacements that do the same."""
    held: list[Slot] = []
    try:
        with _lock:
            for slot in slots:
                swap = _swaps.setdefault((id(slot.holder), slot.name), _Swap(getattr(slot.holder, slot.name)))
                swap.users += 1
                held.append(slot)
                setattr(slot.holder, slot.name, slot.replacement)
        yield
    finally:
        with _lock:
            for holder, name, _ in held:
                swap = _swaps[id(holder), name]
                swap.users -= 1
                if not swap.users:
                    setattr(holder, name, _swaps.pop((id(holder), name)).original)
