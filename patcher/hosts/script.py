"""A whole process as a host, for `attnswitch exec`: no module is patched, so the call stack says where a call is."""

import functools
import re
import sys
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..call import Call
from ..context import Baseline, Context
from ..errors import AttnSwitchError
from ..reasons import COMMAND_LINE, Wording
from ..report import Report
from ..routing.router import Router
from ..routing.schedule import unknown_layers
from ..settings import Settings
from . import discovery, function_modes, functions, sdpa, shim_calls, stack
from .layer import numbered
from .steps import TEXT_ENCODER, follow

_NAMED_LIKE_TEXT_ENCODER = re.compile(r"Text_?(Encoder|Model|Transformer)|T5|CLIP|Bert|Roberta|Llama|Conditioner")
_UNROUTED = ("flash_attn_interface", "flash_attn.cute", "sageattn3")  # flash-attn 3 and 4, and SageAttention 3
_NAMED_LIKE_VAE_HALF = re.compile(r"(Video)?(En|De)coder(Causal)?(\d[dD])?")  # a VAE's methods call its halves


class ScriptRouter(Router):
    """Names each call's model and layer, finds its step, and keeps text encoders exact."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._steps = follow(self)
        self._steps.has_other_models, self._steps.wording = True, COMMAND_LINE
        self._names: weakref.WeakKeyDictionary[nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()
        self._models_of_class: Counter[str] = Counter()
        self._attention_layers: dict[str, None] = {}
        self._has_checked_layers = not settings.exact_layers

    def context(self, component: str = "", layer: str = "", branch: Hashable = None, **more: Any) -> Context:
        if calls := [stack.variables(frame) for frame in stack.module_calls()]:
            component, name = self._name([call["self"] for call in calls])
            layer = layer or name
            self._attention_layers[name] = None
            if any(map(_encodes_text, calls)):
                component = TEXT_ENCODER
        return super().context(component, layer, branch, **more)

    def attend(self, call: Call, baseline: Baseline, context: Context) -> Tensor:
        call.exact_only |= self.settings.fast and context.component == TEXT_ENCODER
        out = super().attend(call, baseline, context)
        # Once the first pass of the denoiser has ended, its layers have their names.
        if not self._has_checked_layers and self._steps.is_past_the_first_step:
            self._has_checked_layers = True
            if unknown := self._unknown_layers():
                raise AttnSwitchError(unknown)
        return out

    def _unknown_layers(self) -> str:
        return unknown_layers(self.settings, self._attention_layers) if self._attention_layers else ""

    def report(self, wording: Wording = COMMAND_LINE) -> Report:
        report = super().report(wording)
        report.notes += [*self._steps.notes(), *sdpa.replacement_notes(), *filter(None, [self._unknown_layers()])]
        report.not_reached |= {name: "its calls stay with that package" for name in _UNROUTED if name in sys.modules}
        report.reword(wording)
        return report

    def _name(self, running: list[nn.Module]) -> tuple[str, str]:
        """Names the innermost module's component and path, after the outermost running model that holds it."""
        if (module := running[0]) not in self._names:
            model = next(outer for outer in reversed(running) if any(x is module for x in outer.modules()))
            kind, in_vae = type(model).__name__, discovery.autoencoder_parts(model)
            if model not in self._names:
                self._models_of_class[kind] += 1
                component = "vae" if model in in_vae or _NAMED_LIKE_VAE_HALF.fullmatch(kind) else kind
                self._names[model] = component, numbered(kind, self._models_of_class[kind])
            component, prefix = self._names[model]
            for path, inner in model.named_modules(prefix=prefix):
                self._names.setdefault(inner, ("vae" if inner in in_vae else component, path))
        return self._names[module]


def _encodes_text(call: dict[str, Any]) -> bool:
    """Whether a running module is a text encoder: by its class, or because it was given token ids and no features."""
    tensors = [x for x in (*call["args"], *call["kwargs"].values()) if isinstance(x, Tensor)]
    first_is_ids = bool(tensors) and tensors[0].ndim == 2 and tensors[0].dtype in (torch.int32, torch.int64)
    takes_ids = first_is_ids and not any(x.is_floating_point() and x.ndim > 2 for x in tensors)
    return takes_ids or _is_text_class(type(call["self"]))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_text_class(kind: type) -> bool:
    return discovery.is_from_transformers(kind) or bool(_NAMED_LIKE_TEXT_ENCODER.search(kind.__name__))


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name, routed."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # it answers only to what F holds
        return attn_mask.__torch_function__(scaled_dot_product_attention, (type(attn_mask),), arguments, options)
    if function_modes.others_are_active():  # each in turn sees this function where it would see torch's
        return torch.overrides.handle_torch_function(scaled_dot_product_attention, (query,), *arguments, **options)
    if not all(isinstance(tensor, Tensor) for tensor in (query, key, value)):
        return torch_private.sdpa(*arguments, **options)
    return shim_calls.dense(
        query, key, value, attn_mask, dropout_p=dropout_p, is_causal=is_causal, as_torch=True, **options
    )


def route_process(settings: Settings) -> ScriptRouter:
    """Sends every SDPA call and every shim's call of this process to one router, from now on."""
    router = functions.script_router = ScriptRouter(settings)
    torch_private.register_script_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    torch.nn.functional.scaled_dot_product_attention = scaled_dot_product_attention
    return router
