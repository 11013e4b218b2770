"""Reaches the modules that call ComfyUI's attention without the options that carry its hook.

For the length of a forward pass, such a module gets a copy of its own method in which the global name
`optimized_attention` means a routed function. Its class, its file and other instances stay as they are.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .attention import HOOK, Attention, attend

_NAMES = ("optimized_attention", "optimized_attention_masked")
_HELPER_DEPTH = 2


class _Thread(threading.local):
    route: Callable[..., Tensor] | None = None  # takes the stock function, then its arguments


_thread = _Thread()


class Swap(NamedTuple):
    module: nn.Module
    name: str
    function: Callable[..., Any]


def _words(code: CodeType) -> set[Any]:
    """The names that it uses, and the keywords that it passes, which are marked with =."""
    words: set[Any] = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            words |= _words(constant)
        elif isinstance(constant, (tuple, str)):
            words.update(f"{word}=" for word in (constant if isinstance(constant, tuple) else [constant]))
    return words


@functools.cache
def _routed(stock: Attention) -> Attention:
    def routed(*args: Any, **kwargs: Any) -> Tensor:
        if HOOK in (kwargs.get("transformer_options") or ()):
            return stock(*args, **kwargs)
        if torch.compiler.is_compiling():
            return attend(None, None, stock, *args, **kwargs)
        return stock(*args, **kwargs) if _thread.route is None else _thread.route(stock, *args, **kwargs)

    return routed


_copies: dict[tuple[FunctionType, bool], FunctionType] = {}


def _rebound(function: Any, every: bool, depth: int = _HELPER_DEPTH) -> FunctionType | None:
    if not isinstance(function, FunctionType) or (function.__module__ or "").startswith("torch."):
        return None
    words, scope = _words(function.__code__), function.__globals__
    if "transformer_options=" in words and not every:
        return None
    used = {name: scope[name] for name in words if name in scope and name != "__name__"}
    changed: dict[str, Any] = {name: _routed(used[name]) for name in _NAMES if name in used}
    for name, value in used.items():
        if depth and name not in changed and (helper := _rebound(value, every, depth - 1)):
            changed[name] = helper
    if not changed:
        return None
    # A copy is kept while its globals hold, since a new one would be compiled anew.
    copy, used = _copies.get((function, every)), used | changed
    if copy is None or any(copy.__globals__.get(name) is not value for name, value in used.items()):
        # The compiler would look globals up in the module that __name__ names, and tells code apart by identity.
        scope = {name: value for name, value in (scope | changed).items() if name != "__name__"}
        code = function.__code__.replace()
        copy = FunctionType(code, scope, function.__name__, function.__defaults__, function.__closure__)
        copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
        _copies[function, every] = copy
    return copy


# By `every`, the methods with nothing to route. That is nearly all, and reading them is most of a run's set-up.
_idle: dict[bool, "weakref.WeakSet[FunctionType]"] = {False: weakref.WeakSet(), True: weakref.WeakSet()}


def _method(function: FunctionType, every: bool) -> FunctionType | None:
    if function in _idle[every]:
        return None
    if (copy := _rebound(function, every)) is None:
        _idle[every].add(function)
    return copy


def _replaced(module: nn.Module, name: str) -> bool:
    """By another node. To undo such a patch, ComfyUI sets the class's own method on the instance."""
    return name in vars(module) and vars(module)[name] != MethodType(getattr(type(module), name), module)


def swaps(model: nn.Module, every: bool = False) -> list[Swap]:
    """With `every`, the methods that do pass the options on are copied too."""

    @functools.cache
    def methods(kind: type) -> dict[str, FunctionType]:
        own = [base for base in reversed(kind.__mro__) if not base.__module__.startswith(("torch.", "builtins"))]
        named = {name: value for base in own for name, value in vars(base).items() if name[:2] != "__"}
        functions = {name: value for name, value in named.items() if type(value) is FunctionType}
        return {name: copy for name, function in functions.items() if (copy := _method(function, every))}

    return [
        Swap(module, name, MethodType(copy, module))
        for module in model.modules()
        for name, copy in methods(type(module)).items()  # type: ignore[arg-type]
        if not _replaced(module, name)
    ]


@contextlib.contextmanager
def swapped(found: Sequence[Swap], route: Callable[..., Tensor]) -> Iterator[None]:
    outer, _thread.route = _thread.route, route
    before = [vars(module).get(name) for module, name, _ in found]
    try:
        for module, name, function in found:
            vars(module)[name] = function
        yield
    finally:
        _thread.route = outer
        for (module, name, function), own in zip(found, before, strict=True):
            if vars(module).get(name) is function:
                del vars(module)[name]
                if own is not None:
                    vars(module)[name] = own
