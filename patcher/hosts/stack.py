"""Reads Python's call stack: the modules that are running, and the variables of the code that drives them."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

_MODULE_CALL = nn.Module.__call__.__code__


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From this frame or the caller's, outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_calls() -> list[FrameType]:
    """Innermost first. Each has the variables `self`, `args` and `kwargs`."""
    return [frame for frame in frames() if frame.f_code is _MODULE_CALL]


def running_modules() -> Iterator[nn.Module]:
    """Innermost first."""
    return (variables(frame)["self"] for frame in frames(sys._getframe(1)) if frame.f_code is _MODULE_CALL)


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables, which leaves the frame as it was."""
    code, snapshot = frame.f_code, frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 reading them leaves a snapshot in the frame, which would keep a deleted model alive.
    if sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):  # nobody else holds it
            snapshot.pop(name, None)
    return found
