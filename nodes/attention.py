"""ComfyUI's attention functions as a host: their arguments become a Call, and the result takes their layout."""

from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules.attention import get_attn_precision
from torch import Tensor

from ..patcher.call import Call, Options, from_sdpa
from ..patcher.errors import InputError
from ..patcher.hosts import sdpa
from ..patcher.hosts.stock import Host, sdpa_kernel
from ..patcher.report import Row
from ..patcher.routing.router import Router
from ..patcher.settings import Settings

Attention = Callable[..., Tensor]
HOOK = "optimized_attention_override"
# Compiled graphs all hold this token, and each forward pass points it at its own router. ComfyUI's compile
# node drops every guard on transformer_options, so a router's own token would go stale there.
COMPILED_TOKEN = "comfyui"


class ComfyRouter(Router):
    """Remembers, for one run, the calls that can only go to stock, so that they are not taken apart again."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.always_stock: dict[tuple[Any, ...], Row] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ComfyRouter, (self.settings,)

    def reset(self) -> None:
        super().reset()
        self.always_stock.clear()


def _only_math(call: Call) -> str | None:
    return "math" if sdpa_kernel(call) == "math" else None


def unknown_kernel(call: Call) -> None:
    return None


def _host(run: Callable[[Call], Tensor], stock: Attention, q: Tensor) -> Host:
    name = getattr(stock, "__name__", "another node's attention")
    if name != "attention_pytorch":
        return Host(run, unknown_kernel, f"ComfyUI {name}")
    # On CUDA, ComfyUI tries torch's kernels in an order of its own.
    return Host(run, _only_math, "ComfyUI attention_pytorch") if q.is_cuda else Host(run, sdpa_kernel)


def _heads_first(q: Tensor, k: Tensor, v: Tensor, heads: int, gqa: bool) -> list[Tensor]:
    batch, size = q.shape[0], q.shape[-1] // heads
    return [x.reshape(batch, -1, x.shape[-1] // size if gqa else heads, size).transpose(1, 2) for x in (q, k, v)]


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None, attn_precision: Any = None,
    skip_reshape: bool = False, skip_output_reshape: bool = False, **extra: Any,
) -> tuple[Any, ...]:  # fmt: skip
    return q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape, extra


def attend(router: ComfyRouter | None, layer: str, stock: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
    """What `stock(*args, **kwargs)` means, by the router's choice of route. A compiled call needs no router."""
    q, k, v, heads, mask, upcast, has_heads, keeps_heads, extra = _arguments(*args, **kwargs)
    gqa, scale = bool(extra.get("enable_gqa")), extra.get("scale")
    exact_only = not extra.get("low_precision_attention", True) or get_attn_precision(upcast, q.dtype) == torch.float32
    router, outline = None if torch.compiler.is_compiling() else router, None
    if router is not None:
        if reason := sdpa.unreadable(q, k, v, mask):
            router.note(f"Some calls stayed on stock, uncounted: {reason}.")
            return stock(*args, **kwargs)
        outline = (
            stock, heads, q.shape, k.shape, v.shape, q.dtype, q.device, scale, gqa, exact_only,
            None if mask is None else (mask.shape, mask.dtype),
            torch.is_grad_enabled(), torch._C._is_any_autocast_enabled(),
        )  # fmt: skip
        if (row := router.always_stock.get(outline)) is not None:
            out = stock(*args, **kwargs)
            row.count += 1
            return out
    if not has_heads:
        q, k, v = _heads_first(q, k, v, heads, gqa)
    if mask is not None and mask.ndim == 3:
        mask = mask[:, None]  # ComfyUI's first axis is the batch, where torch would read heads
    if router is None or outline is None:
        if exact_only:  # the compiled op has no way to say so
            return stock(*args, **kwargs)
        out = sdpa.in_graph(COMPILED_TOKEN, q, k, v, mask, scale=scale, enable_gqa=gqa)
        return out if keeps_heads else out.transpose(1, 2).flatten(2)

    try:
        options = Options(q.shape[-1] ** -0.5 if scale is None else float(scale))
        q, k, v, mask = sdpa.autocast(q, k, v, mask)
        call, _ = from_sdpa(q, k, v, mask, options, gqa)
    except InputError as error:  # the model gets ComfyUI's own answer, or its own error
        router.note(f"Some calls stayed on stock, uncounted. {error}")
        return stock(*args, **kwargs)
    call.exact_only = exact_only
    as_given = None

    def run_stock(part: Call) -> Tensor:
        nonlocal as_given
        if part is not call:
            return stock(
                part.q, part.k, part.v, part.q.shape[1], mask=part.mask, attn_precision=upcast,
                skip_reshape=True, skip_output_reshape=True, **extra,
            )  # fmt: skip
        as_given = stock(*args, **kwargs)
        return as_given if as_given.ndim == 4 else as_given.unflatten(2, (q.shape[1], -1)).transpose(1, 2)

    seen: list[Row | None] = []
    out = router.attend(call, _host(run_stock, stock, q), layer, seen)
    if seen and seen[0] is not None:
        router.always_stock[outline] = seen[0]
    if as_given is not None:
        return as_given
    return out if keeps_heads else out.transpose(1, 2).flatten(2)
