"""Times a diffusers pipeline's sampling loop for the report. The pipeline's progress bar marks both of its ends."""

from collections.abc import Iterator
from typing import Any

from ..routing.router import Router


class _TimedBar:
    def __init__(self, bar: Any, router: Router) -> None:
        self._bar, self._timed = bar, router.sampling()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def __iter__(self) -> Iterator[Any]:
        with self._timed:
            yield from self._bar

    def __enter__(self) -> "_TimedBar":
        self._bar.__enter__()
        self._timed.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._timed.__exit__(*exception)
        self._bar.__exit__(*exception)


class LoopTimer:
    """Takes the place of a pipeline's `progress_bar` method."""

    def __init__(self, pipeline: Any, router: Router) -> None:
        self.router, self.inner = router, pipeline.progress_bar
        self.was_own = "progress_bar" in vars(pipeline)

    def __call__(self, *args: Any, **kwargs: Any) -> _TimedBar:
        return _TimedBar(self.inner(*args, **kwargs), self.router)


def attach(pipeline: Any, router: Router) -> None:
    if hasattr(pipeline, "progress_bar"):
        pipeline.progress_bar = LoopTimer(pipeline, router)


def detach(pipeline: Any, router: Router | None = None) -> None:
    """Takes the timer off, if it is this router's or none is named."""
    timer = vars(pipeline).get("progress_bar")
    if isinstance(timer, LoopTimer) and router in (None, timer.router):
        del pipeline.progress_bar
        if timer.was_own:
            pipeline.progress_bar = timer.inner
