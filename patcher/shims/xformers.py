"""xformers' `memory_efficient_attention` and its common masks, on any card and system."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, Unsupported
from ..hosts import shim_calls


class AttentionBias:
    """A mask that is described and not stored."""

    def to(self, device: Any) -> "AttentionBias":
        return self


class LowerTriangularMask(AttentionBias):
    """Causal attention, aligned top-left."""

    def __init__(self, device: Any = None) -> None:
        pass


@dataclass
class _Sequences:
    seqstart_py: list[int]  # cumulative offsets, under xformers' name for them
    seqlen_py: list[int] | None = None  # where each sequence is padded: how many of its tokens count


@dataclass
class BlockDiagonalMask(AttentionBias):
    """Sequences that are packed into a batch of one, and that each attend to their own keys."""

    q_seqinfo: _Sequences
    k_seqinfo: _Sequences

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> "BlockDiagonalMask":
        sides = q_seqlen, q_seqlen if kv_seqlen is None else kv_seqlen
        return cls(*(_Sequences(_offsets(lengths)) for lengths in sides))

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """The same, and causal within each sequence."""


@dataclass
class BlockDiagonalPaddedKeysMask(AttentionBias):
    """Packed queries, against keys that have a slot of `kv_padding` tokens for each sequence."""

    q_seqinfo: _Sequences
    k_seqinfo: _Sequences

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], *, device: Any = None
    ) -> "BlockDiagonalPaddedKeysMask":
        lengths = [int(length) for length in kv_seqlen]
        if max(lengths, default=0) > kv_padding:
            raise InputError(f"A sequence has {max(lengths)} keys, and kv_padding is {kv_padding}. Raise kv_padding.")
        return cls(_Sequences(_offsets(q_seqlen)), _Sequences(_offsets([kv_padding] * len(lengths)), lengths))


def _offsets(lengths: Sequence[int]) -> list[int]:
    return [0, *accumulate(map(int, lengths))]


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention on [batch, tokens, heads, size], with no axis for heads or with two. `op` only names a kernel."""
    if not (query.ndim == key.ndim == value.ndim and 3 <= query.ndim <= 5):
        raise InputError(
            f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)} do not fit. "
            "Pass [batch, tokens, heads, head size]."
        )
    q, k, v = (x.unsqueeze(2) if x.ndim == 3 else x.flatten(2, -2) for x in (query, key, value))
    kind = type(attn_bias).__name__  # by name, since an installed xformers has classes of its own
    if kind in ("BlockDiagonalMask", "BlockDiagonalCausalMask", "BlockDiagonalPaddedKeysMask"):
        out = _packed(q, k, v, attn_bias, causal=kind == "BlockDiagonalCausalMask", p=p, scale=scale)
    else:
        causal = kind == "LowerTriangularMask"
        bias = None if causal or attn_bias is None else _tensor_bias(attn_bias, len(q))
        out = shim_calls.dense(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, dropout_p=p, is_causal=causal, scale=scale
        )
        out = out.transpose(1, 2)
    return out.reshape(*query.shape[:-1], value.shape[-1]).contiguous().to(output_dtype or out.dtype)


def _tensor_bias(bias: Any, batch: int) -> Tensor:
    if type(bias) not in (Tensor, torch.nn.Parameter):  # some releases make their masks subclasses of Tensor
        raise Unsupported(f"attnswitch's xformers shim has no {type(bias).__name__}. Pass the mask as a tensor.")
    if bias.ndim == 3:  # batch and heads in one axis
        return bias[None] if len(bias) == 1 else bias.unflatten(0, (batch, -1))
    return bias.flatten(1, 2) if bias.ndim == 5 else bias


def _packed(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, p: float, scale: float | None) -> Tensor:
    starts_q, starts_k = mask.q_seqinfo.seqstart_py, mask.k_seqinfo.seqstart_py
    if len(q) != 1:
        raise InputError(f"A {type(mask).__name__} needs a batch of 1, and this one has {len(q)}. Pack the sequences.")
    if lengths := getattr(mask.k_seqinfo, "seqlen_py", None):
        kept = [slice(start, start + length) for start, length in zip(starts_k, lengths, strict=False)]
        k, v = (torch.cat([x[:, keys] for keys in kept], 1) if len(kept) > 1 else x[:, kept[0]] for x in (k, v))
        starts_k = _offsets(lengths)
    if causal and starts_q != starts_k:  # it is aligned top-left, and packed calls bottom-right
        raise Unsupported("attnswitch's xformers shim needs as many keys as queries in causal blocks.")
    return shim_calls.packed(q[0], k[0], v[0], (starts_q, starts_k), causal=causal, scale=scale, dropout_p=p)
