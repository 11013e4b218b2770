"""Finds the denoising step where no host tells it, from the running model's timestep. Exact precision never asks."""

import threading
import weakref
from collections import Counter
from types import FrameType
from typing import Any

from torch import Tensor

from ..context import Context, Run, is_autoencoder
from ..errors import InputError
from ..reasons import PYTHON, Reason
from ..routing.router import Router
from ..settings import Settings
from . import models, timesteps
from .progress_bar import ProgressHook
from .timesteps import Schedule, Timestep

TEXT_ENCODER = "text encoder"  # a component that stays exact, and has no steps
_MOST_BETWEEN_STEPS = 4  # timesteps at which a sampler of higher order runs the model
_PASSES_BEFORE_THE_LOOP = 2  # a model that prepares the prompt runs for the negative one too


class _SchedulePosition(threading.local):
    """This thread's way through its timesteps. All patches share it, as Wan 2.2's two models share one schedule."""

    def __init__(self) -> None:
        self.number, self.step = 0, 0
        self.between = 0  # timesteps since the last one that a schedule held
        self.timestep: Timestep | None = None
        self.direction = -1
        self.schedules: list[Schedule] = []  # those that have held each of its timesteps, the likeliest first

    @property
    def steps(self) -> int | None:
        return self.schedules[0].steps if self.schedules else None

    def follow(self, timestep: Timestep, frame: FrameType, joins: bool) -> None:
        """`joins` is for a patch that has had no part in this generation. Only a schedule can show that it has now."""
        if joins:
            in_scope = [schedule.values for schedule in timesteps.schedules_holding(timestep, frame)]
            self.schedules = [
                own for own in self.schedules if any(own.values == values[-len(own.values) :] for values in in_scope)
            ]
        earlier, self.timestep = None if joins and not self.schedules else self.timestep, timestep
        if timestep == earlier and self.step:
            return
        moved = [(old, old.moved_to(timestep)) for old in self.schedules]
        later = [(new.step - old.step, new) for old, new in moved if new and new.step > old.step]
        if later:
            self.schedules = [new for steps, new in later if steps == 1] or [new for _, new in later]
            self.step, self.between = self.schedules[0].step, 0
            return
        if timestep != earlier and any(new and new.step == old.step for old, new in moved):
            return  # rounding has moved it nearer to the step before
        found = timesteps.schedules_holding(timestep, frame)
        # A generation that begins within a list, as one from a picture does, counts its steps from there.
        beginning = [schedule.from_here() for schedule in found]
        if timestep == earlier and beginning == self.schedules:
            return
        if self.schedules and not found and _lies_ahead(self.schedules[0], timestep):
            self.between += timestep != earlier
            if self.between > _MOST_BETWEEN_STEPS:  # the list was no schedule
                self.step, self.between, self.schedules = self.step + self.between, 0, []
            return
        goes_on = earlier is not None and (sum(timestep.values) - sum(earlier.values)) * self.direction > 0
        is_confirmed = bool(self.schedules) and self.step > 0
        if goes_on and not is_confirmed and all(schedule.step for schedule in found):
            self.step, self.schedules = self.step + self.between + 1, []
        else:
            self.number, self.step, self.schedules = self.number + 1, 0, beginning
            self.direction = -1 if any(timestep.values) else 1  # time that starts at 0 runs upwards
        self.between = 0


def _lies_ahead(schedule: Schedule, timestep: Timestep) -> bool:
    """Whether the timestep lies between the schedule's current value and its next."""
    ends = schedule.values[schedule.step : schedule.step + 2]
    return min(ends) < timestep.values[0] < max(ends)


_position = _SchedulePosition()


class _LatestForward(threading.local):
    """What one patch knows of this thread's latest forward pass."""

    def __init__(self) -> None:
        self.layers: set[tuple[str, str]] = set()
        self.argument: Any = None  # its timestep, or a weak reference to it
        self.run, self.generation = Run(), 0
        self.told: tuple[Run, int | None, int] | None = None  # what `set_step` said last, and in which generation


class StepFinder:
    """A step that a host tells wins. One from `set_step` holds until the timesteps begin another generation."""

    def __init__(self, settings: Settings) -> None:
        self._asks_for_steps, self._pass = settings.fast_steps != (0, None), _LatestForward()
        self._is_sparse, self._uses_steps = settings.sparse, settings.sparse or self._asks_for_steps
        self._unknown: Counter[tuple[str, str]] = Counter()  # each layer's calls at no known step
        self.has_found_steps = False
        self.has_other_models = False  # some may run before the loop, and have no step
        self.wording = PYTHON

    @property
    def is_past_the_first_step(self) -> bool:
        return bool(self._pass.run.step)

    def notes(self) -> list[str]:
        passes = _PASSES_BEFORE_THE_LOOP if self.has_other_models else 0
        unknown = {component or "the model": None for (component, _), count in self._unknown.items() if count > passes}
        return [Reason("unknown_step", components=", ".join(unknown))] if self._uses_steps and unknown else []

    def reset(self) -> None:
        self._unknown.clear()
        self._pass.run.forget()

    def __call__(self, context: Context, is_own_run: bool) -> Context:
        """`is_own_run` is False where the context's run is another thread's."""
        if context.component == TEXT_ENCODER or is_autoencoder(context.component):
            return context
        context = context._replace(run=self._run(context, is_own_run))
        return models.described(context) if self._is_sparse else context

    def _run(self, context: Context, is_own_run: bool) -> Run:
        told = context.run
        run = told if told.has_bar and is_own_run else self._told_or_found(context, is_own_run)
        if run.step is not None:
            self.has_found_steps = True
        elif not (self.has_other_models and self.has_found_steps):
            self._unknown[layer := (context.component, context.layer)] += 1
            if self._asks_for_steps and self._unknown[layer] > _PASSES_BEFORE_THE_LOOP * self.has_other_models:
                raise InputError(Reason("steps_asked_for", self.wording, component=context.component or "the model"))
        return run

    def _told_or_found(self, context: Context, is_own_run: bool) -> Run:
        told, found, latest = context.run, self._found((context.component, context.layer)), self._pass
        if found is None or told.step is None or not is_own_run:
            return found or told
        if latest.told is None or latest.told[0] is not told or latest.told[1] != told.step:
            latest.told = told, told.step, latest.generation
        return told if latest.told[2] == latest.generation else found

    def _found(self, layer: tuple[str, str]) -> Run | None:
        if (given := timesteps.argument()) is None:
            return None
        latest, (argument, frame) = self._pass, given
        earlier = latest.argument() if isinstance(latest.argument, weakref.ref) else latest.argument
        # Reading it takes a GPU sync, so it is read once in each pass.
        if argument is not earlier or layer in latest.layers:
            if (timestep := timesteps.read(argument)) is None:
                return None
            latest.argument, latest.layers = weakref.ref(argument) if isinstance(argument, Tensor) else argument, set()
            _position.follow(timestep, frame, joins=latest.generation != _position.number)
            if latest.generation != _position.number:
                latest.run, latest.generation = Run(), _position.number
            if (latest.run.step, latest.run.steps) != (_position.step, _position.steps):
                latest.run.move_to(_position.step)
                latest.run.steps = _position.steps  # None again, if the schedule was given up
        latest.layers.add(layer)
        return latest.run


def follow(router: Router) -> StepFinder:
    """Makes the router find the step of its calls."""
    if not isinstance(router.steps.find, StepFinder):
        router.steps.find = StepFinder(router.settings)
    return router.steps.find


_Clock = ProgressHook  # its name in pipelines that release 0.1.0 pickled
