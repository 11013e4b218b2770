"""Dense tensors are [batch, tokens, heads, size], and packed ones [tokens, heads, size]."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..patcher.errors import InputError, Unsupported
from ..patcher.functions import attention, varlen_attention

Window = tuple[int, int]


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise Unsupported(
                f"attnswitch's flash_attn stand-in cannot honour {name}. Leave it out, or install flash-attn."
            )


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Tensor:  # fmt: skip
    _refuse(alibi_slopes=alibi_slopes, return_attn_probs=return_attn_probs, block_table=block_table)
    return varlen_attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, causal, window_size, max(softcap, 0.0), softmax_scale,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, dropout_p=dropout_p, deterministic=deterministic,
    ).contiguous()  # fmt: skip


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:  # fmt: skip
    _refuse(alibi_slopes=alibi_slopes, return_attn_probs=return_attn_probs)
    if not (q.ndim == k.ndim == v.ndim == 4 and len(q) == len(k) == len(v)):
        raise InputError(
            f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not fit. "
            "Pass [batch, tokens, heads, head size], with one batch size."
        )
    batch, queries, keys = len(q), q.shape[1], k.shape[1]
    # torch aligns its causal mask top-left and flash-attn bottom-right, which agree only for a square.
    if max(window_size) < 0 and softcap <= 0 and not deterministic and (queries == keys or not causal):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out = attention(q, k, v, None, dropout_p, causal, softmax_scale, q.shape[1] != k.shape[1])
        return out.transpose(1, 2).contiguous()
    starts_q, starts_k = (torch.arange(batch + 1, device="cpu") * length for length in (queries, keys))
    out = varlen_attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), starts_q, starts_k,
        causal, window_size, max(softcap, 0.0), softmax_scale, dropout_p=dropout_p, deterministic=deterministic,
    )  # fmt: skip
    return out.unflatten(0, (batch, queries)).contiguous()


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:  # fmt: skip
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:  # fmt: skip
    k, v = kv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:  # fmt: skip
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:  # fmt: skip
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> NoReturn:
    """Here so that importing it works."""
    raise Unsupported("attnswitch's flash_attn stand-in has no flash_attn_with_kvcache. Install flash-attn.")
