"""Cumulative offsets of packed sequences: checking them, and making them from masks and position ids."""

from collections.abc import Sequence
from itertools import pairwise
from operator import sub
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..call import Call, Options, check_tensors
from ..errors import InputError

Offsets = Tensor | Sequence[int]


def _values(offsets: Offsets, name: str) -> tuple[int, ...]:
    """A GPU tensor is read each time, at the cost of a sync: a collective call can rewrite it unseen."""
    if not isinstance(offsets, Tensor):
        if not isinstance(offsets, (list, tuple)) or not all(isinstance(value, int) for value in offsets):
            raise InputError(f"{name} is {offsets!r:.40}. Pass an int32 tensor or a list of cumulative lengths.")
        return tuple(offsets)
    if offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise InputError(f"{name} is {offsets.dtype} of shape {list(offsets.shape)}. Pass one axis of int32.")
    return tuple(offsets.tolist())


def _checked(offsets: Offsets, side: str, tokens: int, longest: int) -> tuple[int, ...]:
    name = f"cu_seqlens_{side}"
    values = _values(offsets, name)
    if not values or values[0] != 0:
        raise InputError(f"{name} must start at 0, and it starts with {list(values[:3])}. Put a 0 in front.")
    lengths = list(map(sub, values[1:], values))
    if min(lengths, default=0) < 0:
        before, after = next(pair for pair in pairwise(values) if pair[1] < pair[0])
        raise InputError(f"{name} falls from {before} to {after}. Pass cumulative offsets, not lengths.")
    if values[-1] != tokens:
        how = "overruns" if values[-1] > tokens else "stops short of"
        raise InputError(f"{name} ends at {values[-1]}, which {how} the {tokens} tokens of {side}. End it there.")
    if 0 <= longest < max(lengths, default=0):
        raise InputError(f"max_seqlen_{side} is {longest}, but a sequence has {max(lengths)} tokens. Raise or omit it.")
    return values


def _check_counts(of_q: int, of_k: int) -> None:
    if of_q != of_k:
        raise InputError(
            f"cu_seqlens_q has {of_q} sequences and cu_seqlens_k has {of_k}. "
            "Give both the same number; a sequence may be empty."
        )


def check_packed(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_tensors(q, k, v)
    if not q.ndim == k.ndim == v.ndim == 3:
        problem = "offsets need the packed layout [tokens, heads, head size]. Use unpad() on a batch"
    elif q.shape[2] != k.shape[2] or k.shape[:2] != v.shape[:2]:
        problem = "q and k need the same head size, and k and v the same tokens and heads"
    elif not k.shape[1] or q.shape[1] % k.shape[1]:
        problem = "the number of key heads must divide q's"
    else:
        return
    raise InputError(f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not fit: {problem}.")


def packed_options(q: Tensor, scale: float | None, window: Sequence[int], **others: Any) -> Options:
    """`window` holds -1 for no limit. `others` are further fields of Options."""
    band = None if max(window) < 0 else (window[0], window[1])
    return Options(q.shape[2] ** -0.5 if scale is None else scale, window=band, **others)


def packed_call(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Offsets, Offsets], *, longest: Sequence[int], options: Options
) -> Call:
    """`offsets` and `longest` are the queries' and the keys'. `longest` holds -1 where it is not known."""
    cu_q, cu_k = offsets
    starts_q = _checked(cu_q, "q", len(q), longest[0])
    same = cu_k is cu_q and len(k) == len(q) and longest[0] == longest[1]
    starts_k = starts_q if same else _checked(cu_k, "k", len(k), longest[1])
    _check_counts(len(starts_q) - 1, len(starts_k) - 1)
    q, k, v = (tensor[None].transpose(1, 2) for tensor in (q, k, v))
    return Call(q, k, v, None, options=options, offsets=(starts_q, starts_k))


def _check_in_place(offsets: Tensor, side: str, tokens: int, longest: int) -> None:
    """Where Python cannot read the offsets, the device checks them."""
    if torch.compiler.is_compiling() or (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        are_right = (offsets[0] == 0) & (offsets[-1] == tokens) & (offsets.diff() >= 0).all()
        torch_private.assert_async(are_right, f"cu_seqlens_{side} must rise from 0 to the number of tokens")
        return
    plain = torch_private.outside_transforms(offsets)
    with torch_private.without_transforms():
        for row in plain.reshape(-1, len(offsets)) if offsets.ndim == 1 else [plain]:
            _checked(row, side, tokens, longest)


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Offsets, Offsets], *, longest: Sequence[int], options: Options
) -> Tensor:
    """Packed attention whose launches do not depend on the offsets' values, at the price of a full mask."""
    cu_q, cu_k = torch.as_tensor(offsets[0]), torch.as_tensor(offsets[1])
    _check_in_place(cu_q, "q", len(q), longest[0])
    _check_in_place(cu_k, "k", len(k), longest[1])
    _check_counts(len(cu_q) - 1, len(cu_k) - 1)
    window, softcap, dropout = options.window or (-1, -1), options.softcap, options.dropout
    rows, columns = torch.arange(len(q), device=q.device), torch.arange(len(k), device=q.device)
    cu_q, cu_k = cu_q.to(rows), cu_k.to(rows)
    sequence = (rows[:, None] >= cu_q[:-1]).sum(1, keepdim=True)
    own = rows[:, None] + cu_k[sequence] - cu_q[sequence]
    seen = (columns >= cu_k[sequence - 1]) & (columns < cu_k[sequence])
    if window[0] >= 0:
        seen = seen & (columns >= own - window[0])
    if window[1] >= 0:
        seen = seen & (columns <= own + window[1])
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)[None] for x in (q, k, v))
    if softcap:
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = q.to(wide) @ k.to(wide).mT * options.scale
        weights = (softcap * (scores / softcap).tanh()).masked_fill(~seen, -1e30).softmax(-1) * seen
        return (F.dropout(weights, dropout).to(v.dtype) @ v)[0].transpose(0, 1)
    return torch_private.sdpa(q, k, v, seen, dropout_p=dropout, scale=options.scale)[0].transpose(0, 1)


def unpad(batch: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """Pack the tokens of [batch, tokens, ...] that a [batch, tokens] mask keeps, wherever its gaps are.

    Returns the packed tokens, their places (for `pad`), the int32 offsets and the longest length.
    """
    if mask.ndim != 2 or mask.shape != batch.shape[:2]:
        raise InputError(f"The mask is {list(mask.shape)}. Pass [batch, tokens], here {list(batch.shape[:2])}.")
    if mask.is_floating_point() and bool((mask < 0).any()):
        raise InputError("The mask has negative values, so it looks additive. Pass `mask == 0`: true or 1 keeps.")
    lengths = mask.bool().sum(1)
    indices = mask.flatten().nonzero()[:, 0]
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
    return batch.flatten(0, 1)[indices], indices, offsets, max(lengths.tolist(), default=0)


def pad(packed: Tensor, indices: Tensor, batch: int, tokens: int) -> Tensor:
    """Undo `unpad`, with zeros in the gaps."""
    return (
        packed.new_zeros(batch * tokens, *packed.shape[1:]).index_copy(0, indices, packed).unflatten(0, (batch, tokens))
    )


def offsets_from_position_ids(position_ids: Tensor) -> tuple[Tensor, int]:
    """The int32 offsets and longest length of packed samples, from [tokens] or [batch, tokens] position ids.

    A sample starts with each row, and wherever a position is not the one before it plus one.
    """
    if position_ids.ndim not in (1, 2) or position_ids.is_floating_point():
        raise InputError(f"position_ids is {position_ids.dtype} {list(position_ids.shape)}. Pass [batch, tokens] ints.")
    starts = torch.ones_like(position_ids, dtype=torch.bool)
    starts[..., 1:] = position_ids.diff() != 1
    offsets = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=position_ids.numel()).int()
    return offsets, max(offsets.diff().tolist(), default=0)
