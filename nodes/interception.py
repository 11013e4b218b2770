"""Hands every call of ComfyUI's attention functions to a handler, for the length of a patched model's forward pass.

ComfyUI wraps each attention function, and the wrapper picks what runs: another node's override, the checkpoint's
choice for the layer, or the function itself. ComfyUI's own hook is the first of these, so it would switch off the
second, and it is reached only by callers that pass their options on. So the function *inside* each wrapper is
exchanged instead. That works whoever holds the wrapper, and leaves ComfyUI's choice as the stock to beat.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from comfy.ldm.modules import attention as core
from torch import Tensor

from .attention import Attention, Stock, attend_in_graph

Handler = Callable[[Stock, tuple[Any, ...], dict[str, Any]], Tensor]


class _Thread(threading.local):
    handler: Handler | None = None  # other threads' calls pass straight through


_thread = _Thread()
_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()
_WRAPPER_CODE = core.wrap_attn(lambda: None).__code__


def is_wrapper(function: Any) -> bool:
    """Whether this was declared to ComfyUI as an attention function."""
    return isinstance(function, FunctionType) and function.__code__ is _WRAPPER_CODE


def is_handling() -> bool:
    return _thread.handler is not None


def unhandled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a function whose own attention calls, such as a kernel's fallback, must not be routed again."""
    handler, _thread.handler = _thread.handler, None
    try:
        if torch.overrides.has_torch_function((None,)):  # this leaves the mode, which would slow down tuning
            return torch.overrides.handle_torch_function(function, (), *args, **kwargs)
        return function(*args, **kwargs)
    finally:
        _thread.handler = handler


@functools.cache  # a new function would be compiled anew
def _routed(stock: Stock, original: Attention) -> Attention:
    def routed(*args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return attend_in_graph(stock, args, kwargs)
        if (handler := _thread.handler) is None:
            return original(*args, **kwargs)
        return unhandled(handler, stock, args, kwargs)

    routed.__name__ = stock.name  # other nodes' overrides are given this function, and some look at its name
    return routed


def _exchange(wrapper: Any) -> None:
    function, consuming = wrapper.__wrapped__, getattr(wrapper, "container_function", None)
    stock = Stock(getattr(function, "__name__", "attention"), function, consuming)
    for cell in wrapper.__closure__:
        if cell.cell_contents is function:
            _undo.callback(setattr, cell, "cell_contents", function)
            cell.cell_contents = _routed(stock, function)
    if consuming is not None:
        _undo.callback(setattr, wrapper, "container_function", consuming)
        wrapper.container_function = _routed(stock, consuming)


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """This thread's attention calls go to the handler. ComfyUI is left as it was when the last thread is done."""
    global _users
    outer, _thread.handler = _thread.handler, handler
    try:
        with _lock:
            _users += 1
            if _users == 1:
                known = [*vars(core).values(), *core.REGISTERED_ATTENTION_FUNCTIONS.values()]
                for wrapper in set(filter(is_wrapper, known)):
                    _exchange(wrapper)
        yield
    finally:
        _thread.handler = outer
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()
