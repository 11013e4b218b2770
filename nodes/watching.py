"""Finds the attention that does not go through ComfyUI's functions: it routes torch's SDPA, and names the rest."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import nn

from ..patcher import torch_private
from ..patcher.hosts import function_modes
from . import interception

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_PRODUCTS = frozenset({"matmul", "__matmul__", "bmm", "baddbmm", "einsum"})


def _in_file(name: str, code: CodeType) -> str:
    return f"{name} in {'/'.join(Path(code.co_filename).parts[-2:])}"


def label_of(function: Any) -> str:
    """Names another node's function. The file tells an artist which pack it is."""
    maker = getattr(function, "__qualname__", type(function).__name__).partition(".<locals>")[0]
    return _in_file(maker, function.__code__) if hasattr(function, "__code__") else maker


def _caller() -> str:
    """The file and function that made the torch call."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    return _in_file(frame.f_code.co_name, frame.f_code)


class _Watch(function_modes.OwnMode):
    """It costs microseconds for each torch call, so a run keeps it past the first step only if it routed a call."""

    def __init__(self, route: Callable[..., Any], miss: Callable[[str, str], None]) -> None:
        self.route, self.miss = route, miss
        self._scores = 0  # the size of the latest matrix product

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not interception.is_handling():
            return func(*args, **kwargs)
        if func is torch_private.sdpa:
            return function_modes.after_others(functools.partial(interception.unhandled, self.route), args, kwargs)
        out, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if name in _PRODUCTS:
            self._scores = out.numel()
        elif name == "softmax" and out.ndim > 2 and out.numel() == self._scores:
            self.miss(_caller(), "it computes the attention weights itself")
        elif ("attn" in name or "attention" in name) and "attnswitch" not in str(func):
            self.miss(_caller(), f"it calls {name} directly")
        return out


class _Thread(threading.local):
    watch: _Watch | None = None


_thread = _Thread()


@contextlib.contextmanager
def torch_calls(route: Callable[..., Any], miss: Callable[[str, str], None]) -> Iterator[None]:
    """Hands this thread's SDPA calls to `route`, and names other attention to `miss`."""
    if (watch := _thread.watch) is None:
        try:
            with _Watch(route, miss) as _thread.watch:
                yield
        finally:
            _thread.watch = None
        return
    # A pass borrows its step's mode, since a second one would double the cost of every torch call.
    outer, (watch.route, watch.miss) = (watch.route, watch.miss), (route, miss)
    try:
        yield
    finally:
        watch.route, watch.miss = outer


def is_compiled(model: nn.Module) -> bool:
    return any("_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") for module in model.modules())


@contextlib.contextmanager
def silent_modules(model: nn.Module, seen: Callable[[], int], note: Callable[[str, str], None]) -> Iterator[None]:
    """Notes each attention module that runs while `seen`, the count of calls that were met, stands still.

    `note` gets its name, and that of the other node's function in place of its own, if there is one.
    """
    before: dict[nn.Module, int] = {}
    names = {module: name for name, module in model.named_modules() if _ATTENTION.search(type(module).__name__)}

    def enter(module: nn.Module, args: Any) -> None:
        before[module] = seen()

    def leave(module: nn.Module, args: Any, out: Any) -> None:
        if before[module] == seen():
            note(names[module], label_of(vars(module)["forward"]) if "forward" in vars(module) else "")

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.callback(module.register_forward_pre_hook(enter).remove)
            hooks.callback(module.register_forward_hook(leave).remove)
        yield
