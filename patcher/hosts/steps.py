"""Tells the router which denoising step a diffusers pipeline is on.

Every pipeline counts its steps on its progress bar, whatever its scheduler, and outside any compiled graph.
"""

from collections.abc import Iterator
from typing import Any

from ..routing.router import Router


class _CountingBar:
    def __init__(self, bar: Any, router: Router) -> None:
        self._bar, self._done = bar, 0
        self._sampling, self._timed = router.sampling, router.sampling()
        self._run = router.start_run(getattr(bar, "total", None) or None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def update(self, steps: int = 1) -> None:
        self._done += steps
        self._run.step = self._done
        self._bar.update(steps)

    def __iter__(self) -> Iterator[Any]:
        with self._sampling():
            for step, item in enumerate(self._bar):
                self._run.step = step
                yield item

    def __enter__(self) -> "_CountingBar":
        self._bar.__enter__()
        self._timed.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._timed.__exit__(*exception)
        self._bar.__exit__(*exception)


class _Clock:
    def __init__(self, pipeline: Any, router: Router) -> None:
        self.router, self.inner = router, pipeline.progress_bar
        self.was_own = "progress_bar" in vars(pipeline)

    def __call__(self, *args: Any, **kwargs: Any) -> _CountingBar:
        return _CountingBar(self.inner(*args, **kwargs), self.router)


def attach(pipeline: Any, router: Router) -> None:
    if hasattr(pipeline, "progress_bar"):
        pipeline.progress_bar = _Clock(pipeline, router)


def detach(pipeline: Any, router: Router | None = None) -> None:
    clock = vars(pipeline).get("progress_bar")
    if isinstance(clock, _Clock) and router in (None, clock.router):
        del pipeline.progress_bar
        if clock.was_own:
            pipeline.progress_bar = clock.inner
