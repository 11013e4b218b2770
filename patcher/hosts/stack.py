"""Finds the modules and the sampling loop that an attention call comes from, on Python's call stack."""

import sys
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from .loops import Loop, sampling_loops

_MODULE_CALL = nn.Module.__call__.__code__


class Callers(NamedTuple):
    modules: list[FrameType]  # the module calls inside the sampling loop, innermost first
    sampler: FrameType | None  # the innermost function that is in a sampling loop, or else that has one
    loops: list[Loop]  # the ones that it is in


def callers() -> Callers:
    modules, sampler = [], None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL:
            modules.append(frame)
        elif loops := sampling_loops(code):
            if running := [loop for loop in loops if frame.f_lineno in loop.lines]:
                return Callers(modules, frame, running)
            sampler = sampler or frame
        frame = frame.f_back
    return Callers(modules, sampler, [])


def module_of(frame: FrameType) -> nn.Module:
    return frame.f_locals["self"]


def notes_on(frame: FrameType) -> dict[Any, Any]:
    """A dict that lasts as long as this one module call. Holding the frame instead would hold its tensors."""
    return frame.f_locals.setdefault("_attnswitch", {})
