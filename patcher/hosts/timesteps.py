"""Reads the timestep that a running denoiser was given, and finds the schedules that hold it."""

import functools
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import stack

_TIMESTEP = re.compile(r"_?(t|time|time_?steps?|sigmas?|noise_labels)")
_LIBRARIES = ("torch.", __name__.removesuffix("hosts.timesteps"))
_LONGEST = 2001
_TRAINING_LENGTH = 500  # a schedule as long is more likely the one that the model was trained with
_MOST_VALUES = 8  # frames or tokens may have timesteps of their own


class Timestep(NamedTuple):
    values: tuple[float, ...]  # the different ones, highest first
    tolerance: float  # how far rounding may have moved one from its schedule's, as a share
    is_whole: bool  # it was cast to an integer


class Schedule(NamedTuple):
    """A list of numbers that holds the timestep, in the timestep's units."""

    values: tuple[float, ...]
    steps: int  # one fewer, where the last value is only where the last step ends
    step: int

    def from_here(self) -> "Schedule":
        return Schedule(self.values[self.step :], self.steps - self.step, 0)

    def moved_to(self, timestep: Timestep) -> "Schedule | None":
        for value in timestep.values:
            gap, step = min((abs(own - value), step) for step, own in enumerate(self.values))
            if gap <= timestep.tolerance * abs(value) or (timestep.is_whole and gap < 1):
                return Schedule(self.values, max(self.steps, step + 1), step)
        return None


def timestep_parameter(module: Any) -> tuple[int, str] | None:
    """Its place among the arguments of a module's forward, and its name."""
    forward = getattr(type(module), "forward", None)
    return _timestep_parameter(forward) if inspect.isfunction(forward) else None


@functools.lru_cache(maxsize=1024)
def _timestep_parameter(forward: Any) -> tuple[int, str] | None:
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((place, name) for place, name in enumerate(names) if _TIMESTEP.fullmatch(name)), None)


def argument() -> tuple[Tensor | Real, FrameType] | None:
    """The timestep of the outermost running module that takes one, and the frame of that call."""
    for depth, frame in enumerate(reversed(stack.module_calls())):
        call = stack.variables(frame)
        if parameter := timestep_parameter(call["self"]._modules.get("_orig_mod", call["self"])):
            args, (place, name) = call["args"], parameter
            value = args[place] if place < len(args) else call["kwargs"].get(name)
            # Further in, a plain number named t is more likely a count of frames.
            if (isinstance(value, Tensor) and value.numel()) or (isinstance(value, Real) and not depth):
                return value, frame
    return None


def read(given: Tensor | Real) -> Timestep | None:
    """None for a timestep's embedding, which has many numbers of both signs. It takes a GPU sync."""
    tensor = torch.as_tensor(given).detach().cpu()
    different = tensor.double().unique().flip(0)
    if len(different) > _MOST_VALUES and different[-1] < 0 < different[0]:
        return None
    values = different[:_MOST_VALUES].tolist()
    if not tensor.is_floating_point():
        return Timestep(tuple(values), 0.0, True)
    # It may have been in bfloat16 on its way.
    is_rounded = all(float(torch.tensor(value, device="cpu").bfloat16()) == value for value in values)
    return Timestep(tuple(values), 2**-7 if is_rounded else max(1e-5, torch.finfo(tensor.dtype).eps), False)


def _numbers(value: Any) -> list[float]:
    """Its different numbers, if it is a list that rises or falls."""
    is_array = type(value).__name__ in ("Tensor", "Parameter", "ndarray") and value.ndim == 1
    if not (is_array or type(value) in (list, tuple, range)) or not 0 < len(value) <= _LONGEST:
        return []
    if getattr(value, "is_meta", False):
        return []
    entries = value.tolist() if is_array else value
    if all(isinstance(entry, Tensor) and entry.numel() == 1 for entry in entries):
        entries = [entry.item() for entry in entries]
    if not all(isinstance(entry, Real) for entry in entries):
        return []
    numbers = list(dict.fromkeys(map(float, entries)))
    return numbers if len({later > number for number, later in pairwise(numbers)}) == 1 else []


def _lists_in_scope(frame: FrameType) -> Iterator[list[float]]:
    """Among the variables that the callers use, and their attributes as far as `pipe.scheduler.timesteps`."""
    seen = set()
    for caller in stack.frames(frame):
        if caller.f_globals.get("__name__", "").startswith(_LIBRARIES):
            continue
        names = caller.f_code.co_names
        found = [caller.f_globals[name] for name in names if name in caller.f_globals]
        if caller.f_code.co_flags & inspect.CO_OPTIMIZED:
            found += stack.variables(caller).values()
        for _ in range(3):
            for value in found:
                if id(value) not in seen and (numbers := _numbers(value)):
                    seen.add(id(value))
                    yield numbers
            owners = [vars(value) for value in found if type(value).__dictoffset__ and not inspect.ismodule(value)]
            owners += [owner["_buffers"] for owner in owners if isinstance(owner.get("_buffers"), dict)]
            found = [owner[name] for owner in owners for name in names if name in owner]


def schedules_holding(timestep: Timestep, frame: FrameType) -> list[Schedule]:
    """The likeliest first: one that starts with it, and then the longest, of which others may list a few steps."""
    found = []
    for numbers in _lists_in_scope(frame):
        is_fractional = not all(map(float.is_integer, numbers))
        is_continuous = is_fractional or numbers[0] == 1000  # whole timesteps run from 999, and 0 is one of them
        ends_clean = is_continuous and numbers[-1] == (0 if numbers[0] > numbers[-1] else 1)
        for scale in (1, 1000, 0.001) if is_fractional or max(numbers) > 1 else (1,):  # often a thousand sigmas
            whole = Schedule(tuple(number * scale for number in numbers), len(numbers) - ends_clean, 0)
            # Many a list that is no schedule ends in 0.
            if (schedule := whole.moved_to(timestep)) and (any(timestep.values) or not schedule.step):
                found.append(schedule)
                break
    return sorted(found, key=lambda each: (each.steps >= _TRAINING_LENGTH, each.step > 0, -each.steps))
