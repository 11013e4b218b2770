"""Reads the denoising step from the sampling loop of a running function.

A sampling loop is a `for` statement that goes through a schedule, such as `timesteps` or `sigmas`, or that indexes
one with its counter. The source says which loops those are, and the frame's variables say how far one has come.
"""

import ast
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

_SCHEDULE = re.compile(r"time_?steps|sigmas|^t_steps$|^step_matrix$")
_STEP_COUNT = re.compile(r"(inference|sampling|sample|denoising)_steps$")
_SCHEDULERS = ("scheduler", "self.scheduler", "components.scheduler")
_MOST_FUNCTIONS = 4096
_by_code: dict[int, tuple[CodeType, tuple["Loop", ...]]] = {}


class Loop(NamedTuple):
    lines: range  # of its body
    schedule: str  # a variable, or a dotted path from one, that holds the schedule or the number of steps
    counter: str | None  # the variable that counts from 0
    variables: tuple[str, ...]  # all that the `for` assigns


class Position(NamedTuple):
    step: int
    steps: int
    schedule: object  # a new one means a new generation


def sampling_loops(code: CodeType) -> tuple[Loop, ...]:
    """A function's sampling loops, inner ones first."""
    if (known := _by_code.get(id(code))) is None:  # by id, since hashing code reads all of it
        if len(_by_code) >= _MOST_FUNCTIONS:
            _by_code.clear()
        known = _by_code[id(code)] = code, _loops_in_code(code)
    return known[1]


def _loops_in_code(code: CodeType) -> tuple[Loop, ...]:
    names = (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
    if not any(_SCHEDULE.search(name) or _STEP_COUNT.search(name) for name in names):
        return ()
    own_lines = {line for _, _, line in code.co_lines()}
    return tuple(loop for line, loop in _loops_in_file(code.co_filename) if line in own_lines)


@functools.lru_cache(maxsize=64)
def _loops_in_file(filename: str) -> list[tuple[int, Loop]]:
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return []
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.For)]
    return [(node.lineno, loop) for node in reversed(statements) for loop in _readings(node)]


def _readings(node: ast.For) -> Iterator[Loop]:
    """Each way in which the statement may be going through a schedule."""
    lines = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
    variables = tuple(name.id for name in ast.walk(node.target) if isinstance(name, ast.Name))
    calls = [call for call in ast.walk(node.iter) if isinstance(call, ast.Call) and len(call.args) == 1]
    called = {_path(call.func) for call in calls if not call.keywords}
    counts = bool(variables and called & {"enumerate", "range", "trange"})
    reversals = {inner for inner in ast.walk(node.iter) if _reverses(inner)}
    enumerated = {inner for call in calls if _path(call.func) == "enumerate" for inner in ast.walk(call)}
    if reversals and not (counts and reversals <= enumerated):
        return  # going backwards, only a count that is taken after the reversal is the step
    for path in map(_path, ast.walk(node.iter)):
        name = path.rpartition(".")[2]
        if _SCHEDULE.search(name) or (counts and _STEP_COUNT.search(name)):
            yield Loop(lines, path, variables[0] if counts else None, variables)
    for item in (item for statement in node.body for item in ast.walk(statement) if not reversals):
        if isinstance(item, ast.Subscript) and (index := _path(item.slice)) in variables:
            path = _path(item.value)
            if _SCHEDULE.search(path.rpartition(".")[2]):
                yield Loop(lines, path, index, ())


def _reverses(node: ast.AST) -> bool:
    """Whether this is `reversed(x)`, `x.flip(0)`, `[::-1]` or `range(a, b, -1)`."""
    if isinstance(node, ast.Slice):
        return isinstance(node.step, ast.UnaryOp)
    if not isinstance(node, ast.Call):
        return False
    name = node.func.attr if isinstance(node.func, ast.Attribute) else _path(node.func)
    steps_down = name in ("range", "trange") and len(node.args) == 3 and isinstance(node.args[2], ast.UnaryOp)
    return steps_down or name in ("reversed", "flip")


def _path(node: ast.AST) -> str:
    """The text of a name or dotted path, and "" for any other expression."""
    if isinstance(node, ast.Attribute):
        return (owner := _path(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def position(frame: FrameType, loop: Loop) -> Position | None:
    """How far the frame's loop has come, or None if its variables do not say. No tensor's values are read."""
    variables = frame.f_locals
    try:
        return _position(variables, frame.f_globals, loop)
    finally:
        # Before Python 3.13 this is a copy that the frame keeps, and it would keep a deleted model alive.
        is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_copy and not {"locals", "vars"}.intersection(frame.f_code.co_names):
            variables.clear()


def _position(variables: Mapping[str, Any], module_variables: Mapping[str, Any], loop: Loop) -> Position | None:
    def value(path: str) -> Any:
        first, *rest = path.split(".")
        start = variables.get(first, module_variables.get(first))
        return functools.reduce(lambda owner, name: getattr(owner, name, None), rest, start)

    schedule = value(loop.schedule)
    if isinstance(schedule, int):
        length = schedule
    elif isinstance(schedule, (list, tuple)) or getattr(schedule, "ndim", 0) > 0:
        length = len(schedule)
    else:
        return None
    indices = [value(loop.counter)] if loop.counter else [_index(schedule, value(name)) for name in loop.variables]
    index = next((index for index in indices if isinstance(index, int) and 0 <= index < length), None)
    if index is None:
        return None
    if "sigmas" in loop.schedule and not isinstance(schedule, int):
        length = max(length - 1, index + 1)  # the last sigma is where the last step ends
    # As on diffusers' progress bar: Heun has two entries a step, and PNDM some extra ones at the start.
    orders = (value(f"{scheduler}.order") for scheduler in _SCHEDULERS if not isinstance(schedule, int))
    order = next((order for order in orders if isinstance(order, int) and order > 0), 1)
    extra = value("num_warmup_steps")
    extra = extra if isinstance(extra, int) and 0 < extra < length else 0
    return Position(max(index - extra, 0) // order, -((extra - length) // order), schedule)


def _index(schedule: Any, item: Any) -> int | None:
    """Where `item` is in the schedule, going by its place in memory, since values can repeat."""
    if isinstance(schedule, Tensor) and isinstance(item, Tensor):
        distance, stride = item.data_ptr() - schedule.data_ptr(), schedule.stride(0) * schedule.element_size()
        return distance // stride if stride and distance % stride == 0 else None
    if isinstance(schedule, (list, tuple)):
        return next((index for index, entry in enumerate(schedule) if entry is item), None)
    return None
