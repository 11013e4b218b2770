"""Follows a pipeline's steps, through its progress bar."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


class _Bar(contextlib.nullcontext["_Bar"]):
    """Stands where a pipeline expects tqdm."""

    def __init__(self, show: Callable[[int, int], None], iterable: Any = None, total: int | None = None) -> None:
        super().__init__(self)
        self.show, self.iterable, self.done = show, iterable, 0
        self.total = total or (len(iterable) if hasattr(iterable, "__len__") else 0)
        show(0, self.total)

    def update(self, steps: int = 1) -> None:
        self.done += steps
        self.show(self.done, self.total)

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self.update()


@contextlib.contextmanager
def showing(pipe: Any, show: Callable[[int, int], None]) -> Iterator[None]:
    """Calls `show(steps done, steps)` in place of the bar. Goes on before a patch, which may count on it too."""
    pipe.progress_bar = partial(_Bar, show)
    try:
        yield
    finally:
        del pipe.progress_bar
