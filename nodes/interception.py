"""Hands calls of attention functions to a handler, for the length of a patched model's forward pass.

There is one mechanism: each slot that holds an attention function gets a routed one, and later its own back.
ComfyUI wraps each attention function, and the wrapper picks what runs: another node's override, the checkpoint's
choice for the layer, or the function itself. ComfyUI's own hook is the first of these, so it would switch off the
second, and it is reached only by callers that pass their options on. So the slots are those *inside* each wrapper.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from comfy.ldm.modules import attention as core
from torch import Tensor

from ..patcher import torch_private
from ..patcher.hosts import swapping
from ..patcher.hosts.function_modes import OwnMode
from ..patcher.hosts.swapping import Slot
from . import graphs
from .attention import Attention, ComfyAttention, Exactness, exactness_of

Handler = Callable[[ComfyAttention, tuple[Any, ...], dict[str, Any], str], Tensor]


class _Thread(threading.local):
    handler: Handler | None = None  # other threads' calls pass straight through


_thread = _Thread()
_routed: dict[Attention, Attention] = {}  # by original, since a new function would be compiled anew
_WRAPPER_CODE = core.wrap_attn(lambda: None).__code__


def is_handling() -> bool:
    return _thread.handler is not None


def unhandled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a function whose own attention calls, such as a kernel's fallback, must not be routed again."""
    handler, _thread.handler = _thread.handler, None
    try:
        if any(isinstance(mode, OwnMode) for mode in torch_private.function_modes()[-1:]):
            return torch.overrides.handle_torch_function(function, (), *args, **kwargs)  # the mode would slow tuning
        return function(*args, **kwargs)
    finally:
        _thread.handler = handler


def routed(stock: ComfyAttention, original: Attention) -> Attention:
    """What takes the place of stock's function, or of its form for containers."""
    if original in _routed:
        return _routed[original]

    def eagerly(args: tuple[Any, ...], kwargs: dict[str, Any], path: str = "") -> Tensor:
        if (handler := _thread.handler) is None:
            return stock.run(args, kwargs)
        return unhandled(handler, stock, args, kwargs, path)

    body, fits_op = graphs.register(stock.name, eagerly), stock.exactness is not Exactness.SPARSE

    def function(*args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            return eagerly(args, kwargs)
        return graphs.attend(body, args, kwargs) if fits_op else original(*args, **kwargs)

    function.__name__ = stock.name  # other nodes' overrides are given this function, and some look at its name
    return _routed.setdefault(original, function)


def routed_form(function: Attention) -> Attention:
    return _routed.get(function, function)


def _slots_of(wrapper: Any, maker: str = "") -> Iterator[Slot]:
    function = swapping.original(wrapper, "__wrapped__")
    takes_containers = hasattr(wrapper, "container_function")
    consuming = swapping.original(wrapper, "container_function") if takes_containers else None
    name = getattr(function, "__name__", "")
    if (exactness := exactness_of(name)) is None:
        return
    stock = ComfyAttention(f"{name} from {maker}" if maker else name, exactness, function, consuming)
    replacement = routed(stock, function)
    yield Slot(wrapper, "__wrapped__", replacement)
    for cell in wrapper.__closure__:
        if cell.cell_contents is function or cell.cell_contents is replacement:
            yield Slot(cell, "cell_contents", replacement)
    if consuming is not None:
        yield Slot(wrapper, "container_function", routed(stock, consuming))
    elif takes_containers and exactness is not Exactness.SPARSE:  # to learn that q is handed over
        yield Slot(wrapper, "container_function", replacement)


def _is_wrapper(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__ is _WRAPPER_CODE


def core_slots() -> Iterator[Slot]:
    for wrapper in set(filter(_is_wrapper, [*vars(core).values(), *core.REGISTERED_ATTENTION_FUNCTIONS.values()])):
        yield from _slots_of(wrapper)


def override_slots(override: Any, depth: int = 4) -> Iterator[Slot]:
    """Of the attention functions that an override has declared to ComfyUI, or that those before it have."""
    if not (isinstance(override, FunctionType) and depth):
        return
    for cell in override.__closure__ or ():
        if cell == type(cell)():  # an unset cell cannot be read
            continue
        if _is_wrapper(cell.cell_contents):
            yield from _slots_of(cell.cell_contents, override.__qualname__.partition(".<locals>")[0])
        else:
            yield from override_slots(cell.cell_contents, depth - 1)


@contextlib.contextmanager
def handled_by(handler: Handler, more: Iterable[Slot] = ()) -> Iterator[None]:
    """This thread's attention calls go to the handler. Each slot is restored when the last thread is done."""
    outer, _thread.handler = _thread.handler, handler
    try:
        with swapping.swapped(itertools.chain(core_slots() if outer is None else (), more)):
            yield
    finally:
        _thread.handler = outer
