"""Lowers a block-sparse mask: one that keeps or hides whole blocks of one size, in any pattern for each head."""

import math

import torch
from torch import Tensor

from ..call import cdiv
from .layout import BlockPattern, Layout
from .rows import Rows, with_hidden_keys_infinite

SMALLEST_BLOCK = 16  # the least that tensor cores multiply
_MOST_ENTRIES = 2**23  # in the lists of one mask; sorting them takes 13 bytes each


def lower_rows(rows: Rows, which: Tensor, starts: list[list[int]], sizes: tuple[int, int, int]) -> Layout | None:
    """None unless the mask is block-sparse. The last block of queries, and of keys, may be a short one.

    The arguments are those of `segments.lower_rows`.
    """
    _, queries, keys = sizes
    query_block = math.gcd(*(start for _, start in starts)) or queries
    key_block = _key_block(rows, keys) if query_block >= SMALLEST_BLOCK else 0
    if key_block < SMALLEST_BLOCK:
        return None
    items, heads = starts[-1][0] + 1, rows.heads
    query_blocks, whole_blocks = cdiv(queries, query_block), keys // key_block
    if items * heads * query_blocks * whole_blocks > _MOST_ENTRIES:
        return None
    device = which.device
    run_starts = torch.tensor([item * query_blocks + start // query_block for item, start in starts], device=device)
    runs = torch.searchsorted(run_starts, torch.arange(items * query_blocks, device=device), right=True) - 1
    kept = torch.cat([_kept(chunk)[..., ::key_block].clone() for chunk in rows.chunks()])
    kept = kept[which[runs]].unflatten(0, (items, query_blocks)).transpose(1, 2).contiguous()
    hidden = (~kept[..., :whole_blocks]).view(torch.uint8)
    counts = whole_blocks - hidden.sum(-1, dtype=torch.int32)
    sees_rest = kept[..., whole_blocks:].any(-1)
    # For each query block, the keys that it sees in all items and heads.
    seen = (counts.long() * key_block + sees_rest * (keys % key_block)).sum((0, 1)).tolist()
    scores = sum(total * min(query_block, queries - n * query_block) for n, total in enumerate(seen))
    live = scores / (items * heads * queries * keys)
    if live == 1:
        return None
    blocks = hidden.argsort(dim=-1, stable=True)[..., : max(1, int(counts.max()))].int().contiguous()
    return Layout(
        "groups", live=live, pattern=BlockPattern(query_block, key_block, blocks, counts, sees_rest=sees_rest)
    )


def _kept(rows: Tensor) -> Tensor:
    return rows if rows.dtype == torch.bool else rows == 0


def _key_block(rows: Rows, keys: int) -> int:
    """The largest size at whose multiples alone rows change. 0 if a key is biased, and not just kept or hidden."""
    size = 0
    for chunk in rows.chunks():
        kept = _kept(chunk)
        # This includes rows of a finite minimum, which are not fully masked: torch gives them a plain softmax.
        if kept is not chunk and not (kept | with_hidden_keys_infinite(chunk).isneginf()).all():
            return 0
        changes = (kept[..., 1:] != kept[..., :-1]).flatten(0, 1).any(0).nonzero() + 1
        size = math.gcd(size, *changes.flatten().tolist())
        if 0 < size < SMALLEST_BLOCK:
            break
    return size or keys
