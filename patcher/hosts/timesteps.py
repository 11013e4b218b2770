"""Reads the timestep that a running denoiser was given, and the schedule that its caller takes it from."""

import functools
import inspect
import re
from collections.abc import Iterator
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

from . import stack

_TIMESTEP = re.compile(r"_?(t|time|time_?steps?|sigmas?|noise_labels)")
_LOOP_VARIABLE = re.compile(r"_?(t|timestep|sigma|(?P<counter>i|step))")
_SCHEDULE = re.compile(r"steps|step_(list|matrix)|sigmas|times$|schedule$|^ts$")
_LIBRARIES = ("torch.", __name__.removesuffix("hosts.timesteps"))
_LONGEST_SCHEDULE = 2001


class Timestep(NamedTuple):
    value: float
    caller: FrameType  # its schedule is in this frame, or further out
    is_counter: bool = False


class Schedule(NamedTuple):
    source: object  # another one means another generation
    steps: int
    values: list[float]  # from the first step on, if they are in the timestep's units

    def step_at(self, value: float) -> int:
        return min(range(len(self.values)), key=lambda step: abs(self.values[step] - value))


def timestep_parameter(module: Any) -> tuple[int, str] | None:
    """Its place among the arguments of a module's forward, and its name."""
    forward = getattr(type(module), "forward", None)
    return _timestep_parameter(forward) if inspect.isfunction(forward) else None


@functools.lru_cache(maxsize=1024)
def _timestep_parameter(forward: Any) -> tuple[int, str] | None:
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((place, name) for place, name in enumerate(names) if _TIMESTEP.fullmatch(name)), None)


def _number(value: Any) -> float | None:
    """The highest, where frames or tokens have timesteps of their own."""
    if hasattr(value, "shape") and 0 not in value.shape:
        return float(value.max())
    return float(value) if isinstance(value, Real) else None


def current() -> Timestep | None:
    """The argument of the innermost module that takes one. If none does, the loop variable beside a schedule."""
    given = []
    for frame in stack.module_calls():
        call = stack.variables(frame)
        if parameter := timestep_parameter(call["self"]):
            args, (place, name) = call["args"], parameter
            given.append((args[place] if place < len(args) else call["kwargs"].get(name), frame))
    # Blocks get an embedding under the same name, and it has more axes.
    flat = [each for each in given if getattr(each[0], "ndim", 0) < 2]
    for value, frame in flat + given[::-1]:
        if (number := _number(value)) is not None:
            return Timestep(number, frame)
    for frame in stack.frames():
        if any(True for _ in _schedules(frame)):
            named = ((_LOOP_VARIABLE.fullmatch(name), value) for name, value in stack.variables(frame).items())
            found = [(bool(match["counter"]), _number(value)) for match, value in named if match]
            for is_counter, number in sorted(found, key=lambda each: each[0]):
                if number is not None:
                    return Timestep(number, frame, is_counter)
    return None


def _schedules(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The variables and attributes that a function uses, if they are named like a schedule or its length."""
    code = frame.f_code
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names)
    if frame.f_globals.get("__name__", "").startswith(_LIBRARIES) or not any(map(_SCHEDULE.search, names)):
        return
    scopes = [frame.f_globals | stack.variables(frame)]
    for _ in range(3):  # as far as pipe.scheduler.timesteps
        used = [(name, scope[name]) for scope in scopes for name in names if name in scope]
        yield from ((name, value) for name, value in used if _SCHEDULE.search(name))
        scopes = [vars(value) for _, value in used if type(value).__dictoffset__ and not inspect.ismodule(value)]


def _values(name: str, schedule: Any) -> list[float]:
    """The distinct timesteps at which a schedule runs the model. Empty if this is no schedule."""
    is_flat = isinstance(schedule, (list, tuple, range)) or getattr(schedule, "ndim", 0) == 1
    if not (is_flat and 1 < len(schedule) <= _LONGEST_SCHEDULE):
        return []
    numbers = [_number(entry) for entry in (schedule.tolist() if hasattr(schedule, "tolist") else schedule)]
    values = [number for number in dict.fromkeys(numbers) if number is not None]
    if len(values) < 2:
        return []
    ends_clean = values[-1] == 0 and ("sigma" in name or values[0] <= 1)  # that is where the last step ends
    return values[:-1] if ends_clean else values


def schedule_from(first: Timestep) -> Schedule | None:
    """The shortest schedule that goes on from this timestep, or else the nearest that says how many steps there are."""
    holding, others = [], []
    found = ((depth, *each) for depth, frame in enumerate(stack.frames(first.caller)) for each in _schedules(frame))
    for depth, name, source in found:
        if type(source) is int and source > 0 and name.endswith("steps") and not re.search("train|warm", name):
            others.append((depth, True, Schedule(source, source, [])))
        elif values := _values(name, source):
            others.append((depth, False, Schedule(source, len(values), [])))
            for scale in () if first.is_counter else (1, 1000, 0.001):  # a timestep is often a thousand sigmas
                scaled = Schedule(source, len(values), [value * scale for value in values])
                rest = scaled.values[scaled.step_at(first.value) :]
                if abs(rest[0] - first.value) <= 0.005 * abs(first.value):  # within bfloat16's rounding
                    holding.append((scale != 1, len(values), Schedule(source, len(rest), rest)))
    return min(holding or others, key=lambda each: each[:2])[2] if holding or others else None
