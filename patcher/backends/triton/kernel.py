"""Flash attention's forward pass over blocks of queries and keys. One program is one query tile of one head.

A head is held as a wide part and, unless NARROW is 0, a narrow one. Tensors that a variant does not use are
None. Strides come in vectors of 8 elements (16 for a bias): the compiler then knows that rows are aligned
without specialising on any number, so no length, batch or stride causes a compile.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

VECTOR = tl.constexpr(8)  # halves in 16 bytes, and the unit of every stride
LOG2_E = tl.constexpr(1.4426950408889634)
# Small tables that can start at any head.
_SLICED = ("order", "inliers", "inliers_q", "inliers_k", "counts", "gain", "thresholds", "redo")


def unspecialised(function: Callable[..., None]) -> Any:
    """triton.jit, without its variants for integers that are 1 or a multiple of 16, or for aligned small tables."""
    parameters = inspect.signature(function).parameters.values()
    small = [p.name for p in parameters if p.name in _SLICED]
    integers = [p.name for p in parameters if p.annotation is tl.int32 or p.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=integers, do_not_specialize_on_alignment=small)


@triton.jit
def load_part(
    rows: tl.tensor, real: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, HEAD: tl.constexpr
) -> tl.tensor:
    """WIDTH columns of some rows, with zeros past the head and in rows that are not `real`."""
    columns = START + tl.arange(0, WIDTH)[None, :]
    pointers = rows[:, None] + columns
    if START + WIDTH > HEAD:
        if real is None:
            part = tl.load(pointers, columns < HEAD, 0.0)
        else:
            part = tl.load(pointers, real[:, None] & (columns < HEAD), 0.0)
    elif real is None:
        part = tl.load(pointers)
    else:
        part = tl.load(pointers, real[:, None], 0.0)
    return part


@triton.jit
def store_part(rows: tl.tensor, real: tl.tensor, part: tl.tensor, START: tl.constexpr, HEAD: tl.constexpr) -> None:
    columns = START + tl.arange(0, part.shape[1])[None, :]
    tl.store(rows[:, None] + columns, part.to(rows.dtype.element_ty), real[:, None] & (columns < HEAD))


@triton.jit
def fold_tile(
    peak: tl.tensor,
    total: tl.tensor,
    out_wide: tl.tensor,
    out_narrow: tl.tensor,
    q_wide: tl.tensor,
    q_narrow: tl.tensor,
    k_rows: tl.tensor,
    v_rows: tl.tensor,
    real: tl.tensor,
    seen: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    HEAD: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    ADDED: tl.constexpr,
) -> Any:
    """One online softmax step. `real` marks keys that exist and `seen` scores that count; None is all."""
    k_wide = load_part(k_rows, real, 0, WIDE, HEAD)
    if NARROW:
        k_narrow = load_part(k_rows, real, WIDE, NARROW, HEAD)
    scores = tl.dot(q_wide, tl.trans(k_wide))
    if NARROW:
        scores = tl.dot(q_narrow, tl.trans(k_narrow), scores)
    if ADDED:
        scores = scores * scale + bias.to(tl.float32)
    elif bias is not None:
        scores = tl.where(bias != 0, scores, -float("inf"))
    if seen is not None:
        scores = tl.where(seen, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    origin = new_peak
    if seen is not None or bias is not None:
        origin = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    # Subtract first. Scaling first would fuse into one multiply-add, in which a large maximum no longer cancels itself,
    # and would make a bias of the lowest finite float overflow. The scale is positive, so it can follow the maximum.
    factor = LOG2_E if ADDED else scale * LOG2_E
    weights = tl.exp2((scores - origin[:, None]) * factor)
    decay = tl.exp2((peak - origin) * factor)
    total = total * decay + tl.sum(weights, 1)
    weights = weights.to(q_wide.dtype)
    out_wide *= decay[:, None]
    v_wide = load_part(v_rows, real, 0, WIDE, HEAD)
    if NARROW:
        out_narrow *= decay[:, None]
        v_narrow = load_part(v_rows, real, WIDE, NARROW, HEAD)
    out_wide = tl.dot(weights, v_wide, out_wide)
    if NARROW:
        out_narrow = tl.dot(weights, v_narrow, out_narrow)
    return new_peak, total, out_wide, out_narrow


@unspecialised
def attention(
    q: tl.tensor,
    q_item: tl.int64,
    q_head: tl.int64,
    q_token: tl.int64,
    k: tl.tensor,
    k_item: tl.int64,
    k_head: tl.int64,
    k_token: tl.int64,
    v: tl.tensor,
    v_item: tl.int64,
    v_head: tl.int64,
    v_token: tl.int64,
    out: tl.tensor,
    out_item: tl.int64,
    out_head: tl.int64,
    out_token: tl.int64,
    # tables.Tables
    rows: tl.tensor,
    owners: tl.tensor,
    query_index: tl.tensor,
    key_index: tl.tensor,
    key_bias: tl.tensor,
    # bias.Bias
    bias: tl.tensor,
    bias_item: tl.int64,
    bias_head: tl.int64,
    bias_query: tl.int64,
    bias_key: tl.int32,
    live: tl.tensor,
    live_item: tl.int64,
    live_head: tl.int64,
    live_tile: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    scale: tl.float32,
    # Keys seen before and after a query's own, and 1 to align the last query with the last key.
    before: tl.int32,
    after: tl.int32,
    from_end: tl.int32,
    # Whether those apply, and whether the bias or key bias is one of floats.
    BANDED: tl.constexpr,
    ADDED: tl.constexpr,
    HEAD: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    EDGE_STAGES: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    first_item = 0
    query_start = 0
    key_start = 0
    run = keys
    if rows is not None:
        row = rows + tl.load(owners + program // heads).to(tl.int64) * 8
        program -= tl.load(row) * heads
        first_item = tl.load(row + 1)
        queries = tl.load(row + 2)
        query_start = tl.load(row + 3)
        keys = tl.load(row + 4)
        key_start = tl.load(row + 5)
        run = tl.load(row + 6)
        key_entry = tl.load(row + 7).to(tl.int64) * TILE_K

    # Neighbouring programs share a head, so its keys and values stay in L2.
    tiles = (queries + TILE_Q - 1) // TILE_Q
    tile = program % tiles
    if BANDED:
        tile = tiles - 1 - tile  # late queries see the most keys, so they start first
    head = (program // tiles % heads).to(tl.int64)
    item = (first_item + program // tiles // heads).to(tl.int64)
    k += (item * k_item + head // group * k_head) * VECTOR
    v += (item * v_item + head // group * v_head) * VECTOR

    # Places past the block's end repeat its last query, and are not stored.
    indices = tile * TILE_Q + tl.arange(0, TILE_Q)
    tokens = query_start + tl.minimum(indices, queries - 1)
    if query_index is not None:
        tokens = tl.load(query_index + tokens)
    q_rows = q + (item * q_item + head * q_head + tokens.to(tl.int64) * q_token) * VECTOR
    q_wide = load_part(q_rows, None, 0, WIDE, HEAD)
    out_wide = tl.zeros((TILE_Q, WIDE), tl.float32)
    q_narrow = 0.0
    out_narrow = 0.0
    if NARROW:
        q_narrow = load_part(q_rows, None, WIDE, NARROW, HEAD)
        out_narrow = tl.zeros((TILE_Q, NARROW), tl.float32)
    peak = tl.full((TILE_Q,), -float("inf"), tl.float32)
    total = tl.zeros((TILE_Q,), tl.float32)

    # Key tiles `first` to `last` are needed. Those from `inner_first` to `inner_last` need no mask or index.
    first = 0
    inner_first = 0
    inner_last = run // TILE_K
    last = (keys + TILE_K - 1) // TILE_K
    if BANDED:
        shift = (keys - queries) * from_end
        top = tile * TILE_Q + shift
        bottom = tl.minimum(tile * TILE_Q + TILE_Q, queries) - 1 + shift
        first = tl.maximum(top - before, 0) // TILE_K
        last = tl.minimum(last, tl.maximum(bottom + after + TILE_K, 0) // TILE_K)
        inner_first = tl.minimum((tl.maximum(bottom - before, 0) + TILE_K - 1) // TILE_K, last)
        inner_last = tl.minimum(inner_last, tl.maximum(top + after + 1, 0) // TILE_K)
        inner_last = tl.maximum(inner_last, inner_first)
    inner_stop = inner_last
    if bias is not None:
        bias_rows = bias + (item * bias_item + head * bias_head + tokens.to(tl.int64) * bias_query) * 16
        live += item * live_item + head * live_head + tile.to(tl.int64) * live_tile
        inner_stop = tl.load(live)
        last = inner_last + tl.load(live + 1)
        upcoming = tl.load(live + 2, inner_stop > 0, 0)

    lanes = tl.arange(0, TILE_K)
    k_tile = k + (key_start + lanes).to(tl.int64) * k_token * VECTOR
    v_tile = v + (key_start + lanes).to(tl.int64) * v_token * VECTOR
    for step in range(inner_first, inner_stop):
        start = step * TILE_K
        terms = None
        if bias is not None:
            start = upcoming * TILE_K  # read a step ahead, so that the tile's loads do not wait for it
            upcoming = tl.load(live + 3 + step, step + 1 < inner_stop, 0)
            terms = tl.load(bias_rows[:, None] + (start * bias_key + lanes)[None, :])
        if key_bias is not None:
            terms = tl.load(key_bias + key_entry + start + lanes)[None, :]
        peak, total, out_wide, out_narrow = fold_tile(
            peak,
            total,
            out_wide,
            out_narrow,
            q_wide,
            q_narrow,
            k_tile + tl.cast(start, tl.int64) * k_token * VECTOR,
            v_tile + tl.cast(start, tl.int64) * v_token * VECTOR,
            None,
            None,
            terms,
            scale,
            HEAD,
            WIDE,
            NARROW,
            ADDED,
        )

    # The tiles on both sides of the inner ones, in one loop.
    for step in tl.range(first, last - (inner_last - inner_first), num_stages=EDGE_STAGES):
        start = tl.where(step < inner_first, step, step + inner_last - inner_first) * TILE_K
        columns = start + lanes
        real = columns < keys
        seen = real[None, :]
        if BANDED:
            ahead = columns[None, :] - (indices + shift)[:, None]
            seen = seen & (ahead >= -before) & (ahead <= after)
        terms = None
        if bias is not None:
            stored = (columns < (keys + 15) // 16 * 16)[None, :]  # rows are whole vectors of 16
            terms = tl.load(bias_rows[:, None] + (start * bias_key + lanes)[None, :], stored, 0)
        if key_bias is not None:
            terms = tl.load(key_bias + key_entry + columns)[None, :]
        if key_index is not None:
            sources = tl.load(key_index + key_entry + columns).to(tl.int64)
        else:
            sources = (key_start + columns).to(tl.int64)
        peak, total, out_wide, out_narrow = fold_tile(
            peak,
            total,
            out_wide,
            out_narrow,
            q_wide,
            q_narrow,
            k + sources * k_token * VECTOR,
            v + sources * v_token * VECTOR,
            real,
            seen,
            terms,
            scale,
            HEAD,
            WIDE,
            NARROW,
            ADDED,
        )

    share = 1.0 / tl.where(total == 0, 1.0, total)[:, None]  # a row that saw no key gives zeros
    out_rows = out + (item * out_item + head * out_head + tokens.to(tl.int64) * out_token) * VECTOR
    store_part(out_rows, indices < queries, out_wide * share, 0, HEAD)
    if NARROW:
        store_part(out_rows, indices < queries, out_narrow * share, WIDE, HEAD)
