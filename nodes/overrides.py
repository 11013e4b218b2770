"""Tells whether another node's attention override is only a choice of kernel, which can be raced like stock."""

import dis
import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..patcher.checks import sampled
from ..patcher.errors import InputError
from .attention import Arguments, Attention, Stock, peeked
from .interception import is_wrapper, unhandled
from .watching import in_file

_QUANTISED_ERROR = 0.10
_PLACE_WORDS = {"transformer_options", "sigmas", "block_index"}


def _closed_over(function: FunctionType) -> list[Any]:
    cells = [cell for cell in function.__closure__ or () if cell != type(cell)()]  # an unset cell cannot be read
    return [cell.cell_contents for cell in cells]


def _ignores_comfyui(function: Any) -> bool:
    """Whether it never uses the function that ComfyUI hands it as its first argument."""
    code = function.__code__
    if not code.co_argcount or code.co_varnames[0] in code.co_cellvars:
        return False
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    return not any(code.co_varnames[0] in (names if isinstance(names, tuple) else (names,)) for names in loads)


def _reads_its_place(function: Any) -> bool:
    """Then it may be plain attention in one layer or step, and something else in the next."""
    code = getattr(function, "__wrapped__", function).__code__
    return any(word in _PLACE_WORDS for word in (*code.co_consts, *code.co_varnames) if isinstance(word, str))


class Override:
    """Another node's override, with what is known of it."""

    def __init__(self, function: Any) -> None:
        self.function = function
        maker = getattr(function, "__qualname__", type(function).__name__).split(".<locals>")[0]
        code = getattr(function, "__code__", None)
        self.label = in_file(maker, code) if code else maker  # the file tells an artist which pack it is
        self.stock: Stock | None = None  # set if it may be a choice of kernel
        self._tolerance: float | None = None
        self._plain: dict[tuple[Any, ...], bool] = {}
        if not (isinstance(function, FunctionType) and _ignores_comfyui(function)):
            return
        inner = [value for value in _closed_over(function) if isinstance(value, FunctionType)]
        if any(map(_reads_its_place, [function, *inner])):
            return
        kernel = next(filter(is_wrapper, inner), None)
        self._tolerance = _QUANTISED_ERROR if kernel else None
        name = f"{(kernel or function).__name__} from {maker}"
        self.stock = Stock(name, functools.partial(function, None), getattr(function, "container_function", None))

    def is_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether it computes plain attention for such a call. It is run once for each shape to find out."""
        if self.stock is None:
            return False
        given = Arguments(*peeked(args), **kwargs)
        key = (given.q.shape, given.k.shape, given.q.dtype, given.mask is None)
        if key not in self._plain:
            self._plain[key] = unhandled(self._agrees, self.stock.function, given, peeked(args), kwargs)
        return self._plain[key]

    def _agrees(self, function: Attention, given: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            call = given.call()
        except InputError:
            return False

        out: Tensor = given.heads_first(function(*args, **kwargs))
        rounding = max(1e-4, 4 * torch.finfo(call.q.dtype).eps)
        return sampled.measure(call, out, 0)[1] <= (self._tolerance or rounding)
