"""A whole process as a host, for `attnswitch exec`: no module is patched, so the call stack says where a call is."""

import functools
import re
import weakref
from collections import Counter
from collections.abc import Hashable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .. import functions, torch_private
from ..call import Call
from ..context import Context, Host
from ..errors import InputError
from ..report import Report
from ..routing.router import Router
from ..settings import Settings
from ..verdict import COMMAND_LINE, Wording
from . import discovery, libraries, sdpa, stack
from .layer import numbered
from .steps import TEXT_ENCODER, follow

_NAMED_LIKE_TEXT_ENCODER = re.compile(r"Text_?(Encoder|Model|Transformer)|T5|CLIP|Bert|Roberta|Llama|Conditioner")
_NAMED_LIKE_VAE = re.compile(r"VAE|Vae|vae|[Aa]utoencod|\.(Video)?(En|De)coder(Causal)?(\d[dD])?$")
_WORDING = COMMAND_LINE._replace(measure="To compare, run it with `--backend stock`")


class ScriptRouter(Router):
    """Names each call's model and layer, finds its step, and keeps text encoders exact."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._steps = follow(self)
        self._names: weakref.WeakKeyDictionary[nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()
        self._models_of_class: Counter[str] = Counter()

    def context(self, component: str = "", layer: str = "", branch: Hashable = None) -> Context:
        callers = stack.callers()
        if callers.modules:
            component, name = self._name(callers.modules)
            layer = layer or numbered(name, _count_call(callers.modules[0]))
            if any(map(_encodes_text, callers.modules)):
                component = TEXT_ENCODER
        return super().context(component, layer, branch)

    def attend(self, call: Call, host: Host, context: Context) -> Tensor:
        call.exact_only |= self.settings.fast and context.component == TEXT_ENCODER
        return super().attend(call, host, context)

    def report(self, wording: Wording | None = None) -> Report:
        report = super().report(wording or _WORDING)
        report.notes += self._steps.notes() + sdpa.replacement_notes()
        return report

    def _name(self, frames: list[FrameType]) -> tuple[str, str]:
        """Names the innermost module's component and path, after the outermost running model that holds it."""
        module = stack.module_of(frames[0])
        if module not in self._names:
            model = next(m for m in map(stack.module_of, reversed(frames)) if any(x is module for x in m.modules()))
            kind = type(model).__name__
            component = "vae" if _NAMED_LIKE_VAE.search(f"{type(model).__module__}.{kind}") else kind
            if model not in self._names:
                self._models_of_class[kind] += 1
                self._names[model] = component, numbered(kind, self._models_of_class[kind])
            for path, inner in model.named_modules(prefix=self._names[model][1]):
                self._names.setdefault(inner, (component, path))
        return self._names[module]


def _count_call(frame: FrameType) -> int:
    notes = stack.notes_on(frame)
    notes["calls"] = notes.get("calls", 0) + 1
    return notes["calls"]


def _encodes_text(frame: FrameType) -> bool:
    """Whether a running module is a text encoder: by its class, or because it was given token ids and no features."""
    notes = stack.notes_on(frame)
    if "text" not in notes:
        variables = frame.f_locals
        tensors = [x for x in (*variables["args"], *variables["kwargs"].values()) if isinstance(x, Tensor)]
        first_is_ids = bool(tensors) and tensors[0].ndim == 2 and tensors[0].dtype in (torch.int32, torch.int64)
        takes_ids = first_is_ids and not any(x.is_floating_point() and x.ndim > 2 for x in tensors)
        notes["text"] = takes_ids or _is_text_class(type(variables["self"]))  # type: ignore[arg-type]
    return notes["text"]


@functools.lru_cache(maxsize=1024)
def _is_text_class(kind: type) -> bool:
    return discovery.is_from_transformers(kind) or bool(_NAMED_LIKE_TEXT_ENCODER.search(kind.__name__))


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False,
    scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """torch's function of this name, routed."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    options = {"scale": scale, "enable_gqa": enable_gqa}
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # it answers only to what F holds
        return attn_mask.__torch_function__(scaled_dot_product_attention, (type(attn_mask),), arguments, options)
    try:
        return libraries.dense(*arguments, scale, enable_gqa)
    except InputError:  # the script gets torch's own answer, or torch's own error
        pass
    return torch_private.sdpa(*arguments, **options)


def route_process(settings: Settings) -> ScriptRouter:
    """Sends every SDPA call and every stand-in's call of this process to one router, from now on."""
    router = functions.script_router = ScriptRouter(settings)
    torch_private.register_script_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    torch.nn.functional.scaled_dot_product_attention = scaled_dot_product_attention
    return router
