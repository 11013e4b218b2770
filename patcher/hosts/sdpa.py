"""torch's scaled_dot_product_attention as a host: its arguments become a Call, eagerly or in a compiled graph."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .. import ops, torch_private
from ..call import Options, from_sdpa
from ..context import Context
from ..errors import InputError
from ..execution.stock import MATERIALISING
from ..routing.router import Router

_PLAIN = (Tensor, torch.nn.Parameter)


def replacement_notes() -> list[str]:
    """Says so if another package has put its own function in place of torch's SDPA."""
    current = torch.nn.functional.scaled_dot_product_attention
    home = getattr(current, "__module__", None) or type(current).__module__
    if current is torch_private.sdpa or home.startswith(__name__.removesuffix("patcher.hosts.sdpa")):
        return []
    name = getattr(current, "__name__", type(current).__name__)
    return [
        f"torch's scaled_dot_product_attention has been replaced by {home}.{name}. "
        "Only the calls that it passes on to torch are routed. It computes the others itself, unchecked. "
        "To route them all, turn that replacement off and choose its kernel as the backend."
    ]


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Casts the arguments as autocast does for torch's own call."""
    if not torch.compiler.is_compiling() and not torch_private.is_any_autocast_enabled():
        return tensors
    kind = tensors[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in tensors
    )


def unreadable(*tensors: Tensor | None) -> str:
    """Says why routing must not read these tensors' values, or returns "" if it may."""
    if torch_private.tracing_state() is not None or ops.is_exporting():
        return "the model is being traced or exported"
    if torch_private.is_functorch_active():
        return "a torch.func transform is active"
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_nested):
            return f"they hold no plain values ({type(tensor).__name__})"
        if tensor is not None and unpack_dual(tensor).tangent is not None:
            return "forward-mode autograd is active"
    return ""


def in_graph(
    token: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    layer: Tensor | None = None,
    baseline: str = "",
) -> Tensor:
    """Puts an SDPA call into a compiled graph, as one opaque op that routes each time it runs."""
    tensors = [tensor for tensor in (query, key, value, attn_mask) if tensor is not None]
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    odd = query.ndim != 4 or dropout_p > 0 or any(type(tensor) not in _PLAIN for tensor in tensors)
    learned_bias = training and attn_mask is not None and attn_mask.requires_grad
    if ops.is_exporting() or ops.stays_in_graph(token, training, odd or learned_bias):
        return torch_private.sdpa(
            query, key, value, attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    token = f"{token}@{baseline}" if baseline else token
    return ops.dense(query, key, value, attn_mask, is_causal, scale, enable_gqa, token, layer=layer)


def route(
    router: Router,
    context: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    baseline: str = "",
    as_torch: bool = True,
) -> Tensor:
    """Runs an SDPA call through the router, unless its tensors' values cannot be read.

    Arguments that do not fit get torch's own answer or error, or without `as_torch`, an InputError.
    """
    if reason := unreadable(query, key, value, attn_mask):
        router.note(f"Some calls stayed on stock, uncounted: {reason}.")
        return torch_private.sdpa(
            query, key, value, attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    q, k, v, mask = autocast(query, key, value, attn_mask)
    size = q.shape[-1] if q.ndim else 0
    options = Options(max(size, 1) ** -0.5 if scale is None else float(scale), bool(is_causal), dropout=dropout_p)
    try:
        call, shape = from_sdpa(q, k, v, mask, options=options, gqa=enable_gqa)
    except InputError:
        if not as_torch:
            raise
        return torch_private.sdpa(
            q, k, v, mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if call.q is q and call.k is k and (mask is None or mask.ndim != 3):
        return router.attend(call, ops.baseline_of(call, baseline), context)

    if not (q.numel() and k.numel() and v.numel()):  # torch does not broadcast these, so its shape may differ
        return torch_private.sdpa(
            q, k, v, mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )

    def original() -> Tensor:
        out = torch_private.sdpa(
            q, k, v, mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return out.reshape(*call.q.shape[:3], shape[-1])

    return router.attend(call, MATERIALISING._replace(original=original), context).reshape(shape)
