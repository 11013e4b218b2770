"""The patch on one module: its forward runs in a torch function mode that hands SDPA calls to the router.

Pickled models name Layer and the functions that wrap a module's own, so those keep their names and this file its path.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops, torch_private
from ..backends.base import needs_grad
from ..call import stored
from ..context import Context
from ..routing.router import Router
from ..torch_private import sdpa as SDPA
from . import classic, diffusers_sage, function_modes, functions, sdpa, steps

_ATTRIBUTE = "_attnswitch_layer"
_REPLICATE = "_replicate_for_data_parallel"
_PYTHON_METHODS = frozenset(name for name, member in vars(Tensor).items() if inspect.isfunction(member))


class _RoutingMode(function_modes.OwnMode):
    """Hands SDPA calls to the router of the innermost patched module."""

    def __init__(self, layer: "Layer", baseline: str) -> None:
        self.layer, self.baseline = layer, baseline
        self.calls = 0  # in this run of the layer's forward
        self.signatures: list[Any] | None = []  # of those calls, unless something keeps the layer from a run_unrouted
        self.hooks, self.trains = torch_private.saved_tensor_hooks(True), torch.is_grad_enabled()

    def claim(self) -> tuple[Router, Context] | None:
        """The router and the context for an attention call that is being made, unless it has to stay unrouted."""
        layer, router = self.layer, self.layer.router
        layer.reached = True
        if router is None:
            return None
        if self.hooks != torch_private.saved_tensor_hooks(True):
            # Its recomputation will run outside this mode, and has to save the same tensors.
            router.note(f"{layer.name} checkpoints its attention call itself, so that stays on stock.")
            return None
        is_diffusers = layer.class_forward.__module__.startswith("diffusers.")  # which checkpoints whole blocks
        if not (torch_private.can_see_checkpoints or is_diffusers) and self.trains:
            router.note(f"With gradients on, {layer.name} stays on stock. Update torch to route it in training.")
            return None
        self.calls += 1
        return router, router.context(layer.component, numbered(layer.name, self.calls), signatures=self.signatures)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not SDPA:
            return func(*args, **kwargs) if kwargs else func(*args)
        return function_modes.after_others(self._route, args, kwargs or {})

    def _route(self, *args: Any, **kwargs: Any) -> Tensor:
        if claimed := self.claim():
            return sdpa.route(*claimed, *args, **kwargs, baseline=self.baseline)
        return SDPA(*args, **kwargs)


class _CompilingMode(function_modes.OwnMode):
    """Puts the patch's custom op in the graph, in place of SDPA and of the shims' calls."""

    def __init__(self, token: str, layer: Tensor, baseline: str) -> None:
        self.token, self.layer, self.baseline = token, layer, baseline

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is SDPA and function_modes.others_are_active():
            ops.stays_in_graph(self.token, False, True)
        elif func is SDPA:
            return sdpa.in_graph(
                self.token, *args, **{**(kwargs or {}), "layer": self.layer, "baseline": self.baseline}
            )
        if (func is ops.DENSE or func is ops.VARLEN) and args[-3].partition("@")[0] == functions.shim_token():
            ops.stays_in_graph(self.token, False, False)  # tells the router that it has compiled calls
            return func(*args[:-3], self.token + "".join(args[-3].partition("@")[1:]), args[-2], self.layer)
        name = getattr(func, "__name__", "")
        if name in _PYTHON_METHODS and getattr(Tensor, name) is func:
            # As a method, the compiler knows it. As a function, it would step into it and stop at super().
            return getattr(args[0], name)(*args[1:], **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class _Thread(threading.local):
    mode: _RoutingMode | None = None


_thread = _Thread()


def numbered(name: str, count: int) -> str:
    """Tells apart the attention calls that one forward makes: "attn", "attn#2" and so on."""
    return name if count == 1 else f"{name}#{count}"


def enclosing_patch() -> tuple[Router, Context] | None:
    """The router and the context for a shim's call, if it is made inside a patched module."""
    if (mode := _thread.mode) is None or (claimed := mode.claim()) is None:
        return None
    mode.signatures = None  # a run_unrouted runs the module with no mode, and the call would lose its patch
    return claimed


def _describe(value: Any) -> Any:
    """Describes an argument by all that can change the attention calls of a diffusers processor."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device, type(value)
    if value is None or isinstance(value, (int, str)):
        return value
    return tuple(map(_describe, value)) if isinstance(value, (tuple, list)) else object()  # which never recurs


class Layer:
    """The patch on one module."""

    component = ""  # a model pickled by release 0.1.0 has none
    replaced = False  # by a later patch
    ran = reached = False

    def __init__(self, name: str, module: nn.Module, router: Router, component: str = "") -> None:
        self.name, self.component = name, component
        self.router: Router | None = router
        self.token, self.number = router.token, ops.layer_number(component, name)
        self.class_forward = type(module).forward  # the compiler cannot look it up on diffusers' classes
        holder, slot = next(_forward_slots(module))
        self.inner: Callable[..., Any] | None = vars(holder).get(slot)
        if getattr(self.inner, "__func__", None) is type(module).forward:
            self.inner = None
        setattr(holder, slot, _bound_forward(self, module))
        vars(module)["__getstate__"] = functools.partial(_state, self, module)
        # A class's own version may compute something else than attention.
        if getattr(getattr(module, "get_attention_scores", None), "__module__", "").startswith("diffusers."):
            vars(module)["get_attention_scores"] = functools.partial(_scores, self, module)
        vars(module)[_REPLICATE] = functools.partial(_replicate, self, module)
        vars(module)[_ATTRIBUTE] = self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "ran": False, "reached": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, token=state["router"].token if state["router"] else "")
        self.number = ops.layer_number(self.component, self.name)
        if self.router is not None:
            steps.follow(self.router)

    def remove(self, module: nn.Module) -> None:
        """Puts the module's own functions back."""
        self.router = None  # a wrapper that someone else has wrapped in turn stays, and does nothing
        for holder, slot in _forward_slots(module):
            if self._owns(vars(holder).get(slot)):
                if self.inner is None and holder is module and slot == "forward":
                    del module.forward
                else:
                    setattr(holder, slot, self.inner or type(module).forward.__get__(module))
        for name in ("get_attention_scores", "__getstate__", _REPLICATE):
            if self._owns(vars(module).get(name)):
                del vars(module)[name]
        if layer_of(module) is self:
            del vars(module)[_ATTRIBUTE]

    def _owns(self, function: Any) -> bool:
        if isinstance(function, MethodType):
            return getattr(function.__func__, _ATTRIBUTE, None) is self
        return isinstance(function, functools.partial) and bool(function.args) and function.args[0] is self


def _bound_forward(layer: Layer, module: nn.Module) -> MethodType:
    """A method, since the compiler tells those apart by their code, and any other wrapper by its identity."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _forward(layer, self, *args, **kwargs)

    vars(forward).update({_ATTRIBUTE: layer, "__signature__": inspect.signature(type(module).forward)})
    return MethodType(forward, module)


class _CopiedForward(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _bound_forward, self.args


def _state(layer: Layer, module: nn.Module) -> dict[str, Any]:
    """For pickle and deepcopy, which would take a method for the class's own, or leave it with this layer."""
    state = type(module).__getstate__(module)
    methods = (name for name, value in state.items() if isinstance(value, MethodType) and layer._owns(value))
    return state | {name: _CopiedForward(_forward, layer, module) for name in methods}


def layer_of(module: nn.Module) -> Layer | None:
    return vars(module).get(_ATTRIBUTE)


def _forward_slots(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """Yields where a module's forward is kept, innermost first. There, a patch outlives offload hooks around it."""
    if "_old_forward" in vars(module):  # accelerate
        yield module, "_old_forward"
    for hook in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        yield hook, "original_forward" if hook.original_forward else "forward"
    yield module, "forward"


def _replicate(layer: Layer, module: nn.Module) -> nn.Module:
    """Makes nn.DataParallel's replica, with wrappers that run its own weights and not the original's."""
    replica = getattr(type(module), _REPLICATE)(module)
    for name, value in vars(module).items():
        if layer._owns(value):
            vars(replica)[name] = functools.partial(getattr(value, "func", _forward), layer, replica)
    return replica


def _run_original(layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if layer.inner is None:
        return layer.class_forward(module, *args, **kwargs)
    return layer.inner(*args, **kwargs)


def _forward(layer: Layer, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a patched module's forward with its attention routed."""
    if (router := layer.router) is None:
        return _run_original(layer, module, args, kwargs)
    processor = vars(module).get("processor") or module._modules.get("processor")
    return diffusers_sage.run_guarded(
        processor, lambda baseline: _routed(layer, router, baseline, module, args=args, kwargs=kwargs), enclosing_patch
    )


def _routed(layer: Layer, router: Router, baseline: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        with _CompilingMode(layer.token, layer.number, baseline):
            return _run_original(layer, module, args, kwargs)
    layer.ran = True
    if (outer := _thread.mode) is not None:
        around = outer.layer, outer.baseline, outer.calls
        outer.layer, outer.baseline, outer.calls, outer.signatures = layer, baseline, 0, None
        try:
            return _run_original(layer, module, args, kwargs)
        finally:
            outer.layer, outer.baseline, outer.calls = around
    # The mode slows every torch call under it. diffusers' own processors make the same calls for arguments of
    # the same shapes, so the module can run without it once those are known to stay on stock.
    processor = vars(module).get("processor")
    key: Any = None
    if not baseline and type(processor).__module__.startswith("diffusers.") and not torch.is_grad_enabled():
        modes = type(processor), vars(processor).get("_attention_backend"), torch_private.is_any_autocast_enabled()
        key = layer, modes, *map(_describe, args), *kwargs, *map(_describe, kwargs.values())
        stock = functools.partial(_run_original, layer, module, args, kwargs)
        if (out := router.run_unrouted(key, router.context(layer.component, layer.name), stock)) is not None:
            return out
    mode = _thread.mode = _RoutingMode(layer, baseline)
    try:
        with mode:
            out = _run_original(layer, module, args, kwargs)
    finally:
        _thread.mode = None
    if key is not None and mode.signatures and len(mode.signatures) == mode.calls:
        router.remember_calls(key, mode.signatures)
    return out


def _scores(layer: Layer, module: Any, query: Tensor, key: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """Replaces diffusers' `get_attention_scores`, so that classic processors are routed too."""
    router, scores = layer.router, type(module).get_attention_scores
    if router is None or torch.compiler.is_compiling() or sdpa.unreadable(query, key, attention_mask):
        return scores(module, query, key, attention_mask)
    if needs_grad(query, key, attention_mask):
        layer.reached = True
        router.note("With gradients on, diffusers' classic processors stay on stock. AttnProcessor2_0 is routed.")
        return scores(module, query, key, attention_mask)
    # The weights are computed later, from what the module and the tensors hold now.
    module = classic.as_it_is_now(module)
    query, key = (stored(x).clone().expand_as(x) for x in (query, key))
    if attention_mask is not None:
        attention_mask = stored(attention_mask).clone().expand_as(attention_mask)

    def route(call: Any, baseline: Any) -> Tensor:
        layer.reached = True
        if mode := _thread.mode:
            mode.calls += 1
        context = router.context(layer.component, numbered(layer.name, mode.calls if mode else 1))
        call.exact_only = bool(module.upcast_attention or module.upcast_softmax)
        with torch_private.without_torch_function():
            return router.attend(call, baseline, context)

    compute = classic.in_these_modes(functools.partial(scores, module, query, key, attention_mask), query.device.type)
    q, k, mask = sdpa.autocast(query, key, attention_mask)
    return classic.pending_weights(route, compute, q, k, mask=mask, scale=module.scale)
