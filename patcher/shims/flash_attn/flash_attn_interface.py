"""flash-attn 2's attention functions.

Dense tensors are [batch, tokens, heads, size], and packed ones [tokens, heads, size].
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...errors import InputError, Unsupported
from ...execution.log_sum_exp import dense_log_sum_exp, packed_log_sum_exp
from ...hosts import shim_calls

Window = tuple[int, int] | Tensor
Output = Any  # the output, or with `return_attn_probs` the output, the log-sum-exp and an empty tensor


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise Unsupported(
                f"attnswitch's flash_attn shim cannot honour {name}. Leave it out, or install flash-attn."
            )


def _sides(window_size: Window) -> tuple[int, int]:
    if len(window_size) != 2:
        raise InputError(f"window_size is {window_size!r}. Pass (keys to the left, keys to the right).")
    return int(window_size[0]), int(window_size[1])


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Output:
    _refuse(alibi_slopes=alibi_slopes, block_table=block_table)
    _refuse(return_attn_probs=bool(return_attn_probs and dropout_p))  # it would have to give the dropout mask
    window, softcap = _sides(window_size), max(softcap, 0.0)
    out = shim_calls.packed(
        q,
        k,
        v,
        (cu_seqlens_q, cu_seqlens_k),
        causal=causal,
        window=window,
        softcap=softcap,
        scale=softmax_scale,
        max_seqlens=(max_seqlen_q, max_seqlen_k),
        dropout_p=dropout_p,
        deterministic=deterministic,
    ).contiguous()
    if not return_attn_probs:
        return out
    sums = packed_log_sum_exp(
        q, k, cu_seqlens_q, cu_seqlens_k, scale=softmax_scale, causal=causal, window=window, softcap=softcap
    )
    return out, sums, q.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    _refuse(alibi_slopes=alibi_slopes, return_attn_probs=bool(return_attn_probs and dropout_p))
    window, softcap = _sides(window_size), max(softcap, 0.0)
    if not (q.ndim == k.ndim == v.ndim == 4 and len(q) == len(k) == len(v)):
        raise InputError(
            f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not fit. "
            "Pass [batch, tokens, heads, head size], with one batch size."
        )
    batch, queries, keys = len(q), q.shape[1], k.shape[1]
    # torch aligns its causal mask top-left and flash-attn bottom-right, which agree only for a square.
    if max(window) < 0 and not softcap and not deterministic and (queries == keys or not causal):
        by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = shim_calls.dense(
            *by_head, dropout_p=dropout_p, is_causal=causal, scale=softmax_scale, enable_gqa=q.shape[2] != k.shape[2]
        )
        out = out.transpose(1, 2).contiguous()
    else:
        starts_q, starts_k = (torch.arange(batch + 1, device="cpu") * length for length in (queries, keys))
        out = shim_calls.packed(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            (starts_q, starts_k),
            causal=causal,
            window=window,
            softcap=softcap,
            scale=softmax_scale,
            dropout_p=dropout_p,
            deterministic=deterministic,
        )
        out = out.unflatten(0, (batch, queries)).contiguous()
    if not return_attn_probs:
        return out
    return out, dense_log_sum_exp(q, k, softmax_scale, causal, window=window, softcap=softcap), q.new_empty(0)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    k, v = kv.unbind(2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        max_seqlen_q=max_seqlen,
        max_seqlen_k=max_seqlen,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_unpadded_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Tensor:
    """Version 1's name for `flash_attn_varlen_func`. Its causal mask was aligned top-left."""
    _refuse(return_attn_probs=bool(return_attn_probs))
    if causal and cu_seqlens_q is not cu_seqlens_k and cu_seqlens_q.tolist() != cu_seqlens_k.tolist():
        raise Unsupported("attnswitch's flash_attn shim needs as many keys as queries in version 1's causal calls.")
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        deterministic=deterministic,
    )


def flash_attn_unpadded_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return flash_attn_unpadded_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_unpadded_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(1)
    return flash_attn_unpadded_func(q, k, v, *args, **kwargs)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the log-sum-exp as [batch, heads, queries], and placeholders for dropout's state."""
    _refuse(return_softmax=bool(return_softmax), dropout_p=dropout_p or None)
    window = window_size_left, window_size_right
    out, sums, empty = flash_attn_func(
        q,
        k,
        v,
        0.0,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=False,
        return_attn_probs=True,
    )
    return out, sums, empty, q.new_zeros(2, dtype=torch.int64)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the log-sum-exp as [heads, tokens], and placeholders for dropout's state."""
    _refuse(return_softmax=bool(return_softmax), dropout_p=dropout_p or None, leftpad_k=leftpad_k, seqused_k=seqused_k)
    out, sums, empty = flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=0.0,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=(window_size_left, window_size_right),
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=False,
        return_attn_probs=True,
        block_table=block_table,
    )
    return out, sums, empty, q.new_zeros(2, dtype=torch.int64)


def _only_importable(name: str) -> Callable[..., NoReturn]:
    """Models import these beside the functions that they use, and one missing name would lose them all."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(f"attnswitch's flash_attn shim has no {name}. Install flash-attn.")

    return refuse


flash_attn_with_kvcache = _only_importable("flash_attn_with_kvcache")
_flash_attn_backward = _only_importable("_flash_attn_backward")
_flash_attn_varlen_backward = _only_importable("_flash_attn_varlen_backward")
