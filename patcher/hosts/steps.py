"""Adds the denoising step and the guidance branch to a call's context, whichever pipeline or script drives it."""

import threading
from collections import Counter
from typing import Any

from ..context import Context, Run
from ..routing.router import Router
from ..settings import Settings
from . import loops, stack
from .loop_timer import LoopTimer

TEXT_ENCODER = "text encoder"  # a component that stays exact, and has no steps
_MOST_BRANCHES = 8


class _Progress(threading.local):
    """One thread's way through its sampling loop."""

    def __init__(self) -> None:
        self.run = Run()
        self.schedule: object = None
        self.loop_end: tuple[object, int] = (None, 0)  # the code and the last line of the run's loop
        self.passes: Counter[int] = Counter()  # of each model, in this step
        self.told = False  # whether `set_step` has been called for this run


class StepFinder:
    """A router's `locate`. A step that is given with `set_step` wins, until another sampling loop begins."""

    def __init__(self, settings: Settings) -> None:
        self._needs_step = settings.sparse or settings.fast_steps != (0, None)
        self._progress = _Progress()
        self._given: tuple[int | None, int | None] = None, None
        self.unknown: dict[str, None] = {}  # the components that ran at no known step

    def notes(self) -> list[str]:
        if not (self._needs_step and self.unknown):
            return []
        return [
            f"The denoising step is unknown for calls in {', '.join(list(self.unknown))}: no `for` loop over "
            "`timesteps` or `sigmas` was around them. The choice of steps could not be followed there."
        ]

    def __call__(self, context: Context) -> Context:
        callers, progress = stack.callers(), self._progress
        just_told, self._given = (context.step, context.steps) != self._given, (context.step, context.steps)
        model_call: dict[Any, Any] = stack.notes_on(callers.modules[-1]) if callers.modules else {}
        if self not in model_call:  # once for each pass of the model
            model_call[self] = self._in_loop(callers)
        found = model_call[self] or self._beside_loop(callers)
        progress.told |= just_told
        if context.step is not None and (progress.told or not found):
            return context._replace(branch=found[2]) if found else context
        if found:
            run, step, branch = found
            return context._replace(run=run, step=step, steps=run.steps, branch=branch)
        if context.component != TEXT_ENCODER:
            self.unknown[context.component or "the model"] = None
        return context

    def _in_loop(self, callers: stack.Callers) -> tuple[Run, int, int | None] | None:
        """The run, the step and the branch: which of the step's passes through this model it is."""
        frame, progress = callers.sampler, self._progress
        for loop in callers.loops:
            if frame is None or (now := loops.position(frame, loop)) is None:
                continue
            last = progress.run.step
            if last is None or now.step < last or (now.step == 0 and now.schedule is not progress.schedule):
                progress.run, progress.told = Run(), False
            if now.step != progress.run.step:
                progress.passes.clear()
            progress.run.step, progress.run.steps, progress.schedule = now
            progress.loop_end = frame.f_code, loop.lines[-1]
            if not callers.modules:
                return progress.run, now.step, None
            progress.passes[model := id(stack.module_of(callers.modules[-1]))] += 1
            branch = progress.passes[model] - 1
            return progress.run, now.step, branch if branch < _MOST_BRANCHES else None
        return None

    def _beside_loop(self, callers: stack.Callers) -> tuple[Run, int, None] | None:
        """What a sampler runs before its loop counts as step 0, and what it runs after it as past the last step."""
        if callers.sampler is None or callers.loops:
            return None
        progress = self._progress
        code, line = progress.loop_end
        if callers.sampler.f_code is code and callers.sampler.f_lineno > line:
            return progress.run, progress.run.steps or 0, None
        if progress.run.step is not None:
            progress.run, progress.loop_end, progress.told = Run(), (None, 0), False
        return progress.run, 0, None


def follow(router: Router) -> StepFinder:
    """Makes the router find the step of its calls."""
    if not isinstance(router.locate, StepFinder):
        router.locate = StepFinder(router.settings)
    return router.locate


_Clock = LoopTimer  # its name in pipelines that release 0.1.0 pickled
