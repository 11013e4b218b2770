"""Runs a block-sparse mask as block lists: gathered for a dense kernel, or by a kernel that reads lists."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..call import Call
from ..masks.block_lists import BlockLists, ExtraKeys
from ..masks.layout import BlockPattern
from . import gather, launch
from .indexing import new_output

if TYPE_CHECKING:
    from .strategies import KernelRoute

_COPY_BYTES = 2**27  # of the heads in work at one time: half the workspace, as gathering needs room too


def run(route: "KernelRoute", call: Call, pattern: BlockPattern) -> Tensor:
    """The call may have fewer heads than the mask that was lowered. They are then its first ones."""
    (batch, heads, queries, size), keys = call.q.shape, call.k.shape[2]
    dtype, lists_per_head = route.cast or call.q.dtype, pattern.counts.shape[2]
    tokens = lists_per_head * pattern.query_block + keys
    per_head = tokens * (size + call.v.shape[3]) * dtype.itemsize
    per_head += lists_per_head * (pattern.blocks.shape[3] + keys % pattern.key_block) * 4
    at_once = max(1, _COPY_BYTES // per_head)
    item_step = max(1, at_once // heads)
    out = new_output(call.q, call.v.shape[3], call.by_token)
    for item in range(0, batch, item_step):
        for some_heads in call.head_chunks(at_once):
            some = slice(item, min(item + item_step, batch)), some_heads
            out[some] = _attend(route, call.part(*some), pattern, some, dtype=dtype)[:, :, :queries]
    return out


def _attend(
    route: "KernelRoute", part: Call, pattern: BlockPattern, where: tuple[slice, slice], dtype: torch.dtype
) -> Tensor:
    items, heads = part.q.shape[:2]

    def of_part(table: Tensor) -> Tensor:
        spans = tuple(span if length > 1 else slice(None) for span, length in zip(where, table.shape, strict=False))
        return table[spans].expand(items, heads, *table.shape[2:]).flatten(0, 1).contiguous()

    whole = part.k.shape[2] // pattern.key_block * pattern.key_block
    q = _by_head(part.q, heads, dtype, pattern.counts.shape[2] * pattern.query_block)
    k, v = (_by_head(tensor[:, :, :whole], heads, dtype) for tensor in (part.k, part.v))
    extra = None
    if rest := part.k.shape[2] - whole:  # the short last block
        extra_k, extra_v = (_by_head(tensor[:, :, whole:], heads, dtype) for tensor in (part.k, part.v))
        bias = launch.additive(of_part(pattern.sees_rest), torch.float32)
        extra = ExtraKeys(extra_k, extra_v, bias[..., None].expand(-1, -1, rest))
    lists = BlockLists(
        pattern.query_block, pattern.key_block, of_part(pattern.blocks), of_part(pattern.counts), extra=extra
    )
    if route.strategy == "gather":
        out = gather.attend(route.backend, q, k, v, lists=lists, scale=part.options.scale)
    else:
        assert route.backend.blocks is not None
        out = route.backend.blocks(q, k, v, lists, part.options.scale)
    return out.unflatten(0, (items, heads))


def _by_head(tensor: Tensor, heads: int, dtype: torch.dtype, tokens: int | None = None) -> Tensor:
    """Contiguous [items x heads, tokens, size], with shared key heads repeated and zeros for missing tokens."""
    items, own_heads, own_tokens, size = tensor.shape
    tokens = tokens or own_tokens
    if (own_heads, own_tokens, tensor.dtype) == (heads, tokens, dtype):
        return tensor.contiguous().flatten(0, 1)
    copy = tensor.new_empty(items, own_heads, heads // own_heads, tokens, size, dtype=dtype)
    copy[..., :own_tokens, :] = tensor[:, :, None]
    copy[..., own_tokens:, :] = 0
    return copy.flatten(0, 2)
