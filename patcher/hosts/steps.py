"""Finds the denoising step where no pipeline or caller tells it: a new timestep is a new step."""

import threading

from ..context import Context, Run, is_autoencoder
from ..reasons import Reason
from ..routing.router import Router
from ..settings import Settings
from . import timesteps
from .progress_bar import ProgressHook

TEXT_ENCODER = "text encoder"  # a component that stays exact, and has no steps


class _Progress(threading.local):
    """One thread's way through its generation."""

    def __init__(self) -> None:
        self.layers: set[tuple[str, str]] = set()  # that have run in this pass of the model
        self.first = "", ""  # of the model's layers
        self.current = Run()  # what this pass's calls get
        self.found = Run()
        self.timestep = self.direction = 0.0
        self.code: object = None  # that the timestep was read in
        self.schedule: timesteps.Schedule | None = None
        self.told: tuple[Run, int | None] | None = None  # what `set_step` said last
        self.obeys = False


class StepFinder:
    """A step that is given with `set_step` wins, until another generation begins without one."""

    def __init__(self, settings: Settings) -> None:
        self._needs_step = settings.sparse or settings.fast_steps != (0, None)
        self._progress = _Progress()
        self.unknown: dict[str, None] = {}  # the components that ran at no known step

    @property
    def step(self) -> int | None:
        """The one that it found last in this thread."""
        return self._progress.found.step

    def notes(self) -> list[str]:
        return [Reason("unknown_step", components=", ".join(self.unknown))] if self._needs_step and self.unknown else []

    def __call__(self, context: Context) -> Run:
        told, progress, layer = context.run, self._progress, (context.component, context.layer)
        if told.has_bar:
            return told
        if context.component != progress.first[0] or not progress.layers:
            progress.first = layer
        # The stack is read once for each pass, which may have begun when a layer runs again.
        if layer in progress.layers or layer == progress.first:
            progress.layers, progress.current = set(), self._follow(context.component)
        progress.layers.add(layer)
        if progress.told is None or progress.told[0] is not told or progress.told[1] != told.step:
            progress.told, progress.obeys = (told, told.step), True
        if told.step is not None and (progress.obeys or progress.current.step is None):
            return told
        if progress.current.step is None and _has_steps(context.component):
            self.unknown[context.component or "the model"] = None
        return progress.current

    def _follow(self, component: str) -> Run:
        progress = self._progress
        if not _has_steps(component) or (now := timesteps.current()) is None:
            return Run()
        run, change = progress.found, now.value - progress.timestep
        if run.step is None or self._starts_again(now, change):
            progress.schedule = schedule = timesteps.schedule_from(now)
            run = progress.found = Run(0, schedule and schedule.steps)
            values = schedule.values if schedule else []
            progress.direction, progress.obeys = values[-1] - values[0] if values else 0.0, False
        elif change:
            schedule, progress.direction = progress.schedule, change
            step = schedule.step_at(now.value) if schedule and schedule.values else run.step + 1
            if now.value == 0 and schedule and schedule.values and schedule.values[-1]:
                step, run.steps = len(schedule.values), len(schedule.values) + 1  # its 0 was a step after all
            run.move_to(min(step, run.steps - 1) if run.steps else step)
        progress.timestep, progress.code = now.value, now.caller.f_code
        return run

    def _starts_again(self, now: timesteps.Timestep, change: float) -> bool:
        """Whether this is another generation: the timestep has turned back, or it comes from another schedule."""
        progress = self._progress
        if change * progress.direction < 0 or now.caller.f_code is not progress.code:
            return True
        if change or progress.found.step or progress.schedule is None:
            return False
        return (schedule := timesteps.schedule_from(now)) is None or schedule.source is not progress.schedule.source


def _has_steps(component: str) -> bool:
    return component != TEXT_ENCODER and not is_autoencoder(component)


def follow(router: Router) -> StepFinder:
    """Makes the router find the step of its calls."""
    if not isinstance(router.steps.find, StepFinder):
        router.steps.find = StepFinder(router.settings)
    return router.steps.find


_Clock = ProgressHook  # its name in pipelines that release 0.1.0 pickled
