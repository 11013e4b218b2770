"""The attention calls of one forward pass: each is given its layer and routed, or named as missed."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from comfy.ldm.modules import attention as core
from torch import Tensor

from ..patcher.context import Context, KeyRanges
from ..patcher.hosts import sdpa
from . import interception, watching
from .attention import HOOK, Attention, ComfyAttention, Exactness, attend, exactness_of, sharing_the_recording
from .layers import Layers
from .runs import NodeRun


class Pass:
    def __init__(self, run: NodeRun, component: str, branch: Hashable = None, dense_keys: KeyRanges = ()) -> None:
        self.run, self.router, self.component = run, run.router, component
        self._branch, self._dense_keys = branch, dense_keys
        self._layers = Layers(run.module_names, component)
        self.kept_by: set[str] = set()  # other nodes that computed attention themselves
        self._default = getattr(core.optimized_attention, "__name__", "")

    def _context(self, component: str, path: str = "") -> Context:
        self.run.routed += 1
        context = self.router.context(component, self._layers.current(path), self._branch)
        return context._replace(dense_keys=self._dense_keys, why_dense=self.run.why_dense)

    def route(self, stock: ComfyAttention, args: tuple[Any, ...], kwargs: dict[str, Any], path: str = "") -> Tensor:
        """A call of an attention function."""
        component = self.component
        self.run.other_sparse |= stock.exactness is Exactness.SPARSE and not self.router.settings.backends
        if stock.name != self._default:
            kernel = stock.name.partition(" ")[0].removeprefix("attention_")
            component = f"{component} ({kernel})"
            self.router.note(f"In rows marked ({kernel}), stock is the choice of the model, a LoRA or another node.")
        return attend(self.router, self._context(component, path), stock, args, kwargs=kwargs)

    def route_sdpa(self, *args: Any, **kwargs: Any) -> Tensor:
        """A call of torch's own attention."""
        self.run.calls_torch = True
        with sharing_the_recording():
            return sdpa.route(self.router, self._context(self.component), *args, **kwargs)

    def watch_other_nodes(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options, with other nodes' override and block replacements watched for calls that they keep."""
        if torch.is_grad_enabled():
            return options | {HOOK: self._for_training(options.get(HOOK))}
        options, replaced = dict(options), options.get("patches_replace", {})
        if (other := options.pop(HOOK, None)) is not None and self._is_on(other):
            options[HOOK] = self._watched(other, other)
            if hasattr(other, "container_function"):
                consuming = interception.routed_form(other.container_function)
                options[HOOK].container_function = self._watched(other, consuming)
        if blocks := replaced.get("dit"):
            watched = {
                key: functools.partial(self._block, patch) for key, patch in blocks.items() if self._is_on(patch)
            }
            options["patches_replace"] = replaced | {"dit": watched}
        return options

    def _is_on(self, function: Any) -> bool:
        return not self.run.switched_off or watching.label_of(function) not in self.run.switched_off

    def _watched(self, owner: Any, function: Callable[..., Any]) -> Any:
        """A function that should lead to an attention call. If it leads to none, `owner` has kept that call."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not interception.is_handling():
                return function(*args, **kwargs)
            before = self.run.routed
            out = function(*args, **kwargs)
            if self.run.routed == before:
                self.run.keep_with(label := watching.label_of(owner))
                self.kept_by.add(label)
                self.run.other_sparse |= exactness_of(label) is Exactness.SPARSE
            return out

        return watched

    def _block(self, patch: Callable[..., Any], args: Any, extra: dict[str, Any]) -> Any:
        """Only a block that runs is watched, since many such patches skip theirs."""
        return patch(args, extra | {"original_block": self._watched(patch, extra["original_block"])})

    def _for_training(self, other: Any) -> Callable[..., Tensor]:
        """An override that routes. Gradient checkpointing recomputes after the pass, and keeps only the options."""

        def routed(function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
            name = getattr(function, "__name__", "")
            if torch.compiler.is_compiling() or exactness_of(name) is not Exactness.EXACT:
                return function(*args, **kwargs)
            return interception.unhandled(self.route, ComfyAttention(name, Exactness.EXACT, function), args, kwargs)

        def override(function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
            ours = functools.partial(routed, function)
            return ours(*args, **kwargs) if other is None else other(ours, *args, **kwargs)

        return override
