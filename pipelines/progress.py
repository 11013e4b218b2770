"""Shows a pipeline's steps somewhere else than on its progress bar."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from ..patcher.hosts.progress_bar import FollowedBar, OnStep, length


@contextlib.contextmanager
def showing(pipe: Any, show: OnStep) -> Iterator[None]:
    """Calls `show(steps done, steps)` in place of the bar. Goes on before a patch, which may count on it too."""

    def progress_bar(iterable: Any = None, total: int | None = None) -> FollowedBar:
        return FollowedBar(tqdm(iterable, total=total, disable=True), length(iterable, total), show)

    pipe.progress_bar = progress_bar
    try:
        yield
    finally:
        del pipe.progress_bar
