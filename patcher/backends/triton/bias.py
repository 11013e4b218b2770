"""A full bias made ready for the Triton kernel: aligned, and with a list of the tiles that are not hidden.

The list is made on the GPU beforehand, with no sync, because a branch in the key loop would stop its
loads from being pipelined. Making it reads the bias at its stored size, not once a head.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...call import cdiv, stored
from ...masks import rows
from .kernel import unspecialised
from .tiles import Tiles

# A value at or under HIDDEN hides its key if the row also has one at or above NEAR_ZERO.
HIDDEN = tl.constexpr(rows.NO_SCORE_REACHES)
NEAR_ZERO = tl.constexpr(rows.NEAR_ZERO)
VECTOR = 16


class Bias(NamedTuple):
    values: Tensor | None = None  # uint8 for a bool mask
    item: int = 0  # strides in vectors, 0 where it is broadcast
    head: int = 0
    query: int = 0
    key: int = 0  # 1, or 0 where every key tile reads the same columns
    # For each query tile: how many whole key tiles are live, 1 if a partial last one is, then the whole ones.
    live: Tensor | None = None
    live_item: int = 0
    live_head: int = 0
    live_tile: int = 0


@unspecialised
def tile_peaks(
    bias: tl.tensor,
    bias_item: tl.int64,
    bias_head: tl.int64,
    bias_query: tl.int64,
    peaks: tl.tensor,
    heads: tl.int32,
    queries: tl.int32,
    vectors: tl.int32,
    key_tiles: tl.int32,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Each row's largest value in each key tile, as [items x heads x query tiles, key tiles, TILE_Q]."""
    program = tl.program_id(0)
    tiles = (queries + TILE_Q - 1) // TILE_Q
    strip = program // key_tiles
    plane = (strip // tiles).to(tl.int64)
    tokens = tl.minimum(strip % tiles * TILE_Q + tl.arange(0, TILE_Q), queries - 1).to(tl.int64)
    bias_rows = bias + (plane // heads * bias_item + plane % heads * bias_head + tokens * bias_query) * 16
    columns = (program % key_tiles * TILE_K + tl.arange(0, TILE_K))[None, :]
    real = columns < vectors * 16
    values = tl.load(bias_rows[:, None] + columns, real, 0)
    if values.dtype == tl.uint8:
        levels = tl.where(values != 0, 0.0, -float("inf"))
    else:
        levels = tl.where(real, values.to(tl.float32), -float("inf"))
        levels = tl.where(levels != levels, float("inf"), levels)  # a NaN must reach the output
    tl.store(peaks + program.to(tl.int64) * TILE_Q + tl.arange(0, TILE_Q), tl.max(levels, 1))


@unspecialised
def list_tiles(
    peaks: tl.tensor,
    live: tl.tensor,
    key_tiles: tl.int32,
    whole_tiles: tl.int32,
    key_step: tl.int32,
    stored_tiles: tl.int32,
    TILE_Q: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Fills one query tile's row of `Bias.live` from its peaks."""
    strip = tl.program_id(0).to(tl.int64)
    peaks += strip * stored_tiles * TILE_Q
    live += strip * (key_tiles + 2)
    indices = tl.arange(0, TILE_Q)[None, :]
    row_peaks = tl.full((TILE_Q,), -float("inf"), tl.float32)
    for start in range(0, stored_tiles, CHUNK):
        tiles = tl.minimum(start + tl.arange(0, CHUNK), stored_tiles - 1)
        row_peaks = tl.maximum(row_peaks, tl.max(tl.load(peaks + tiles[:, None] * TILE_Q + indices), 0))
    floor = tl.where(row_peaks >= NEAR_ZERO, HIDDEN, -float("inf"))[None, :]
    listed = 0
    partial = 0
    for start in range(0, key_tiles, CHUNK):
        tiles = start + tl.arange(0, CHUNK)
        levels = tl.load(peaks + tl.minimum(tiles, key_tiles - 1)[:, None] * key_step * TILE_Q + indices)
        needed = tl.max((levels > floor).to(tl.int32), 1)
        whole = tl.where(tiles < whole_tiles, needed, 0)
        tl.store(live + 1 + listed + tl.cumsum(whole, 0), tiles, whole != 0)
        listed += tl.sum(whole, 0)
        partial += tl.sum(tl.where((tiles >= whole_tiles) & (tiles < key_tiles), needed, 0), 0)
    tl.store(live, listed)
    tl.store(live + 1, partial)


def _steps(tensor: Tensor, unit: int = 1) -> list[int]:
    return [tensor.stride(axis) // unit if tensor.shape[axis] > 1 else 0 for axis in range(3)]


def _in_vectors(mask: Tensor) -> Tensor:
    """The mask itself if its rows are whole aligned vectors, or else a copy filled up with hidden keys."""
    keys = mask.shape[3]
    if mask.stride(3) == 1 and not any(n % VECTOR for n in (keys, mask.data_ptr(), *_steps(mask))):
        return mask
    copy = mask.new_empty(*mask.shape[:3], keys + -keys % VECTOR)
    copy[..., :keys] = mask
    copy[..., keys:] = False if mask.dtype == torch.bool else -torch.inf
    return copy


def prepare(mask: Tensor, keys: int, tiles: Tiles) -> Bias:
    """The kernel's arguments for a bool or additive mask."""
    mask = stored(mask.detach())
    key_step = int(mask.shape[3] == keys)
    mask = _in_vectors(mask if key_step else mask.expand(-1, -1, -1, tiles.keys))
    values = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    items, heads, queries, width = mask.shape
    key_tiles, stored_tiles = cdiv(keys, tiles.keys), cdiv(width, tiles.keys)
    live = mask.new_empty(items, heads, cdiv(queries, tiles.queries), key_tiles + 2, dtype=torch.int32)
    strips = live.shape[:3].numel()
    peaks = mask.new_empty(strips, stored_tiles, tiles.queries, dtype=torch.float32)
    item, head, query = _steps(mask, VECTOR)
    tile_peaks[(strips * stored_tiles,)](
        values,
        item,
        head,
        query,
        peaks,
        heads,
        queries,
        width // VECTOR,
        stored_tiles,
        tiles.queries,
        tiles.keys,
    )
    list_tiles[(strips,)](peaks, live, key_tiles, keys // tiles.keys, key_step, stored_tiles, tiles.queries, 32)
    live_item, live_head, live_tile = _steps(live)
    return Bias(
        values,
        item,
        head,
        query,
        key=key_step,
        live=live,
        live_item=live_item,
        live_head=live_head,
        live_tile=live_tile,
    )
