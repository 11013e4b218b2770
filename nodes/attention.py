"""ComfyUI's attention functions as a host: their arguments become a Call, and the result takes their layout."""

from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules.attention import get_attn_precision
from torch import Tensor

from ..patcher import ops, torch_private
from ..patcher.call import Call, Options, from_sdpa
from ..patcher.errors import InputError
from ..patcher.hosts import sdpa
from ..patcher.hosts.stock import sdpa_kernel
from ..patcher.routing.context import Context, Host
from ..patcher.routing.router import Router

Attention = Callable[..., Tensor]
HOOK = "optimized_attention_override"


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


def _as_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, heads: int, has_heads: bool, gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    if not has_heads:
        batch, size = q.shape[0], q.shape[-1] // heads
        q, k, v = (x.reshape(batch, -1, x.shape[-1] // size if gqa else heads, size).transpose(1, 2) for x in (q, k, v))
    # A mask's first axis is the batch in ComfyUI, where torch would read heads.
    return q, k, v, mask[:, None] if mask is not None and mask.ndim == 3 else mask


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None, attn_precision: Any = None,
    skip_reshape: bool = False, skip_output_reshape: bool = False, **extra: Any,
) -> tuple[Any, ...]:  # fmt: skip
    return q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape, extra


def attend(router: Router | None, context: Context | None, stock: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
    """What `stock(*args, **kwargs)` means, by the router's choice of route. A compiled call needs no router."""
    q, k, v, heads, mask, upcast, has_heads, keeps_heads, extra = _arguments(*args, **kwargs)
    gqa, scale = bool(extra.get("enable_gqa")), extra.get("scale")
    exact_only = not extra.get("low_precision_attention", True) or get_attn_precision(upcast, q.dtype) == torch.float32
    if router is None or context is None or torch.compiler.is_compiling():
        if exact_only:  # the compiled op has no way to say so
            return stock(*args, **kwargs)
        out = sdpa.in_graph(ops.CURRENT, *_as_sdpa(q, k, v, mask, heads, has_heads, gqa), scale=scale, enable_gqa=gqa)
        return out if keeps_heads else out.transpose(1, 2).flatten(2)
    if reason := sdpa.unreadable(q, k, v, mask):
        router.note(f"Some calls stayed on stock, uncounted: {reason}.")
        return stock(*args, **kwargs)
    key = (
        stock, context.component, heads, q.shape, k.shape, v.shape, q.dtype, q.device, scale, gqa, exact_only,
        None if mask is None else (mask.shape, mask.dtype),
        torch.is_grad_enabled(), torch_private.is_any_autocast_enabled(),
    )  # fmt: skip
    if (settled := router.shortcuts.take(key, stock, *args, **kwargs)) is not None:
        return settled
    try:
        q, k, v, mask = sdpa.autocast(*_as_sdpa(q, k, v, mask, heads, has_heads, gqa))
        call, _ = from_sdpa(q, k, v, mask, Options(q.shape[-1] ** -0.5 if scale is None else float(scale)), gqa)
    except InputError as error:  # the model gets ComfyUI's own answer, or its own error
        router.note(f"Some calls stayed on stock, uncounted. {error}")
        return stock(*args, **kwargs)
    call.exact_only = exact_only

    def run(part: Call) -> Tensor:
        return stock(
            part.q, part.k, part.v, part.q.shape[1], mask=part.mask, attn_precision=upcast,
            skip_reshape=True, skip_output_reshape=True, **extra,
        )  # fmt: skip

    def original() -> Tensor:
        out = stock(*args, **kwargs)
        return out if out.ndim == 4 else out.unflatten(2, (q.shape[1], -1)).transpose(1, 2)

    with router.shortcuts.learn(key):
        out = router.attend(call, _host(run, stock, q)._replace(original=original), context)
    return out if keeps_heads else out.transpose(1, 2).flatten(2)
