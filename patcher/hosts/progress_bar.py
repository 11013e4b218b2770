"""Follows a diffusers pipeline's steps through its progress bar, which marks each of them and both ends of the loop."""

import contextlib
import functools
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


def owners(pipeline: Any) -> Iterator[Any]:
    """What draws the bars: the pipeline, or a modular one's blocks."""
    if hasattr(pipeline, "progress_bar"):
        yield pipeline
    members = getattr(pipeline, "__dict__", {})
    for block in (members.get("_blocks"), *getattr(members.get("sub_blocks"), "values", tuple)()):
        if block is not None:
            yield from owners(block)


def attach(pipeline: Any, router: Router) -> None:
    for owner in owners(pipeline):
        owner.progress_bar = ProgressHook(owner, router)


def detach(pipeline: Any, router: Router | None = None) -> None:
    """Takes the hooks off, if they are this router's or none is named."""
    for owner in owners(pipeline):
        hook = vars(owner).get("progress_bar")
        if isinstance(hook, ProgressHook) and router in (None, hook.router):
            _restore(owner, hook.inner if hook.was_own else None)


def _restore(owner: Any, own_method: Any) -> None:
    del owner.progress_bar
    if own_method is not None:
        owner.progress_bar = own_method


@contextlib.contextmanager
def on_steps(pipeline: Any, listener: OnStep, hide_bar: bool = False) -> Iterator[None]:
    """Tells `listener` of a pipeline's steps, patched or not. A patch goes on after it, and comes off before."""

    def followed(inner: Any, iterable: Any = None, total: int | None = None, **more: Any) -> FollowedBar:
        if hide_bar:
            from tqdm import tqdm

            return FollowedBar(tqdm(iterable, total=total, disable=True), length(iterable, total), listener)
        given = {name: value for name, value in {"total": total, **more}.items() if value is not None}
        return FollowedBar(inner(*([] if iterable is None else [iterable]), **given), length(iterable, total), listener)

    with contextlib.ExitStack() as undo:
        for owner in owners(pipeline):
            undo.callback(_restore, owner, vars(owner).get("progress_bar"))
            owner.progress_bar = functools.partial(followed, owner.progress_bar)
        yield
