"""Follows a diffusers pipeline's steps through its progress bar, which marks each of them and both ends of the loop."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..routing.router import Router

OnStep = Callable[[int, int], None]  # (steps done, steps or 0)


class FollowedBar:
    """A progress bar that tells `on_step` when its loop starts and after each step."""

    def __init__(self, bar: Any, total: int, on_step: OnStep, around: Any = None) -> None:
        self._bar, self._total, self._on_step, self._done = bar, total, on_step, 0
        self._around = around or contextlib.nullcontext()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def _advance(self, steps: int) -> None:
        self._done += steps
        self._on_step(self._done, self._total)

    def update(self, n: int = 1) -> None:
        self._bar.update(n)
        self._advance(n)

    def __iter__(self) -> Iterator[Any]:
        with self._around:
            self._advance(0)
            for item in self._bar:
                yield item
                self._advance(1)

    def __enter__(self) -> "FollowedBar":
        self._bar.__enter__()
        self._around.__enter__()
        self._advance(0)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._around.__exit__(*exception)
        self._bar.__exit__(*exception)


def length(iterable: Iterable[Any] | None = None, total: int | None = None, **_: Any) -> int:
    """Of the bar that `progress_bar` makes from these arguments."""
    return total or (len(iterable) if hasattr(iterable, "__len__") else 0)  # type: ignore[arg-type]


class ProgressHook:
    """Takes the place of a pipeline's `progress_bar` method."""

    def __init__(self, pipeline: Any, router: Router) -> None:
        self.router, self.inner = router, pipeline.progress_bar
        self.was_own = "progress_bar" in vars(pipeline)

    def __call__(self, *args: Any, **kwargs: Any) -> FollowedBar:
        return FollowedBar(self.inner(*args, **kwargs), length(*args, **kwargs), self._on_step, self._generation())

    @contextlib.contextmanager
    def _generation(self) -> Iterator[None]:
        self.router.steps.start().has_bar = True
        try:
            with self.router.sampling():
                yield
        finally:
            self.router.steps.start(None)

    def _on_step(self, done: int, total: int) -> None:
        if (run := self.router.steps.run).has_bar:
            run.move_to(done, total)


LoopTimer = ProgressHook  # its name in pickled pipelines


def attach(pipeline: Any, router: Router) -> None:
    if hasattr(pipeline, "progress_bar"):
        pipeline.progress_bar = ProgressHook(pipeline, router)


def detach(pipeline: Any, router: Router | None = None) -> None:
    """Takes the hook off, if it is this router's or none is named."""
    hook = vars(pipeline).get("progress_bar")
    if isinstance(hook, ProgressHook) and router in (None, hook.router):
        del pipeline.progress_bar
        if hook.was_own:
            pipeline.progress_bar = hook.inner


@contextlib.contextmanager
def watching(pipeline: Any, on_step: OnStep) -> Iterator[None]:
    """Tells `on_step` of a pipeline's steps, patched or not. A patch goes on after it, and comes off before."""
    if not hasattr(pipeline, "progress_bar"):
        yield
        return
    inner, was_own = pipeline.progress_bar, "progress_bar" in vars(pipeline)
    pipeline.progress_bar = lambda *args, **more: FollowedBar(inner(*args, **more), length(*args, **more), on_step)
    try:
        yield
    finally:
        del pipeline.progress_bar
        if was_own:
            pipeline.progress_bar = inner
