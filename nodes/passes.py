"""The attention calls of one forward pass: each is given its layer and routed, or named as missed."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from comfy.ldm.modules import attention as core
from torch import Tensor

from ..patcher import torch_private
from ..patcher.context import Context
from ..patcher.errors import InputError
from ..patcher.hosts import sdpa
from . import interception
from .attention import Attention, Stock, attend, attend_in_graph, outside_recording
from .overrides import Override
from .runs import Run

_BLOCK_KEYS = ("block_type", "block", "block_index")


@functools.lru_cache(maxsize=4096)
def _layer_name(block: tuple[Any, ...], place: int) -> str:
    kind, stage, index = block
    words = [*(stage if isinstance(stage, tuple) else [stage]), kind, None if index is None else f"block {index}"]
    return " ".join([*(str(word) for word in words if word is not None), f"attention {place}"])


class Pass:
    def __init__(self, run: Run, component: str, branch: Hashable = None) -> None:
        self.run, self.router, self.component, self.branch = run, run.router, component, branch
        self._places: dict[tuple[Any, ...], int] = {}
        self._default = getattr(core.optimized_attention, "__name__", "")

    def _context(self, component: str, options: dict[str, Any] | None) -> Context:
        self.run.routed += 1
        layer = self._layer(options or {}) if self.router.settings.fast else ""  # only the error budget needs it
        return self.router.context(component, layer, self.branch)

    def _layer(self, options: dict[str, Any]) -> str:
        """The block, where the model tells it, and the call's place there: the same at every step."""
        block = tuple(map(options.get, _BLOCK_KEYS))
        place = self._places[block] = self._places.get(block, 0) + 1
        name = _layer_name(block, place)
        return name if self.component == "model" else f"{self.component} {name}"

    def route(self, stock: Stock, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """A call of one of ComfyUI's attention functions."""
        component = self.component
        self.run.other_sparse |= stock.is_sparse and not self.router.settings.backends
        if stock.name != self._default:
            kernel = stock.name.partition(" ")[0].removeprefix("attention_")
            component = f"{component} ({kernel})"
            self.router.note(f"In rows marked ({kernel}), stock is the choice of the model, a LoRA or another node.")
        return attend(self.router, self._context(component, kwargs.get("transformer_options")), stock, args, kwargs)

    def route_sdpa(self, *args: Any, **kwargs: Any) -> Tensor:
        """A call of torch's own attention."""
        self.run.calls_torch = True
        try:
            with outside_recording():
                return sdpa.route(self.router, self._context(self.component, None), *args, **kwargs)
        except InputError:  # the model gets torch's own answer, or torch's own error
            return torch_private.sdpa(*args, **kwargs)

    def beside(self, other: Override) -> Callable[..., Tensor]:
        """An override in place of another node's. A choice of kernel becomes stock, and any other keeps its say."""

        def through(theirs: Attention, *args: Any, **kwargs: Any) -> Tensor:
            if torch.compiler.is_compiling() or not interception.is_handling():
                return theirs(*args, **kwargs)
            if other.stock is not None and other.is_plain(args, kwargs):
                return interception.unhandled(self.route, other.stock, args, kwargs)
            before = self.run.routed
            out = theirs(*args, **kwargs)
            if self.run.routed == before:
                self.run.miss(other.label, "this node's attention is not plain attention, so its calls stay with it")
                self.run.other_sparse |= "sparse" in other.label.lower()
            return out

        def override(function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
            return through(functools.partial(other.function, function), *args, **kwargs)

        if hasattr(other.function, "container_function"):
            override.container_function = functools.partial(through, other.function.container_function)  # type: ignore[attr-defined]
        return override

    def for_training(self, other: Any) -> Callable[..., Tensor]:
        """An override that routes. Gradient checkpointing recomputes after the pass, and keeps only the options."""

        def routed(function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
            stock = Stock(getattr(function, "__name__", "attention"), function)
            if torch.compiler.is_compiling():
                return attend_in_graph(stock, args, kwargs)
            return interception.unhandled(self.route, stock, args, kwargs)

        def override(function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
            ours = functools.partial(routed, function)
            return ours(*args, **kwargs) if other is None else other(ours, *args, **kwargs)

        return override
