"""The kernels that attend to a packed table: for all queries, or to try a threshold on a few."""

from typing import Any

import triton
import triton.language as tl

from .. import stages
from .kernel import LOG2_E, VECTOR, store_part, unspecialised
from .packing_kernels import (
    BALANCE,
    KEY_BLOCK,
    LOG2_VALUE_SCALE,
    NO_PEAK,
    TILE_K,
    VALUE_MEAN,
    VALUE_UNIT,
    load_channels,
    load_tokens,
    pack_queries,
    products,
    table_of,
)

LOG2_BLOCK = tl.constexpr(stages.KEY_BLOCK.bit_length() - 1)
STRETCH, BLOCK_LEVEL = tl.constexpr(stages.STRETCH), tl.constexpr(stages.BLOCK_LEVEL)
ROUNDER = tl.constexpr(1.5 * 2**23)  # added to a small float, it leaves the nearest whole number in the lowest bits


@triton.jit
def fold(
    peak: tl.tensor,
    origin: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    q: tl.tensor,
    factors: tl.tensor,
    k: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    bias: tl.tensor,
) -> Any:
    """One online softmax step in base 2, over two blocks of a table, with both products in int8.

    A weight, times its value's scale, is rounded against the largest in its own tile. So `total` and `out` are held
    against that tile's maximum, the `origin`, and not against the row's. Also returns the weights and the decay.
    """
    lanes = tl.arange(0, TILE_K)
    starts = tl.where(lanes < KEY_BLOCK, first, second) * KEY_BLOCK
    rows = starts + lanes % KEY_BLOCK
    log_scales = tl.load(scales + LOG2_VALUE_SCALE * length + rows)[None, :]  # -inf for padding
    terms = log_scales if bias is None else log_scales + bias
    scores = products(q, k, scales, rows) * factors[:, None] + terms
    tile_peak = tl.max(scores, 1)
    peak = tl.maximum(peak, tile_peak)
    new_origin = tl.maximum(tile_peak, peak - 24)  # the sums must not overflow for a tile that counts for nothing
    scaled, decay = tl.exp2(scores - new_origin[:, None]), tl.exp2(origin - new_origin)
    weights = scaled * tl.exp2(tl.minimum(-log_scales, 32.0))
    wholes = (scaled * 127 + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    # In this order each thread already holds the columns that the next product wants of it, so none is moved.
    wholes = tl.reshape(tl.permute(tl.reshape(wholes, (q.shape[0], 4, 2, 4, 2)), (0, 1, 3, 2, 4)), (q.shape[0], TILE_K))
    tile = tl.load(
        values + (starts * q.shape[1] + lanes % KEY_BLOCK)[None, :] + tl.arange(0, q.shape[1])[:, None] * KEY_BLOCK
    )
    out = out * decay[:, None] + tl.dot(wholes, tl.trans(tile)).to(tl.float32)
    return peak, new_origin, total * decay + tl.sum(weights, 1), out, weights, decay


@triton.jit
def _unpacked(out: tl.tensor, total: tl.tensor, channels: tl.tensor, head: tl.tensor) -> tl.tensor:
    units = load_channels(channels, head, VALUE_UNIT, out.shape[1])
    return out * (1 / (127 * total))[:, None] * units + load_channels(channels, head, VALUE_MEAN, out.shape[1])


@triton.jit
def _attend_to_lists(
    q: tl.tensor,
    factors: tl.tensor,
    k: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    mass: tl.tensor,
    spreads: tl.tensor,
    key_tiles: tl.tensor,
    tiles: tl.tensor,
) -> Any:
    """Returns the sums, each row's pooled share, and the sum of its squared pooled weights times their spreads."""
    peak, total = tl.full((q.shape[0],), NO_PEAK, tl.float32), tl.zeros((q.shape[0],), tl.float32)
    origin, out, length, padding = peak, tl.zeros(q.shape, tl.float32), tiles * TILE_K, 2 * key_tiles - 1
    first, second = tl.load(listed, count > 0, 0).to(tl.int32), tl.load(listed + 1, count > 1, padding).to(tl.int32)
    for entry in range(2, count + 2, 2):
        # Read a step ahead, so that the tile's loads do not wait for the list.
        next_first = tl.load(listed + entry, entry < count, 0).to(tl.int32)
        next_second = tl.load(listed + entry + 1, entry + 1 < count, padding).to(tl.int32)
        peak, origin, total, out, _, _ = fold(
            peak, origin, total, out, q, factors, k, values, scales, length, first, second, None
        )
        first, second = next_first, next_second
    pooled, squares = tl.zeros((q.shape[0],), tl.float32), tl.zeros((q.shape[0],), tl.float32)
    for tile in range(key_tiles, tiles):
        blocks = (tile - key_tiles) * TILE_K + tl.arange(0, TILE_K)
        bias = tl.load(mass + blocks).to(tl.float32)[None, :] + LOG2_BLOCK
        earlier = total
        peak, origin, total, out, weights, decay = fold(
            peak, origin, total, out, q, factors, k, values, scales, length, 2 * tile, 2 * tile + 1, bias
        )
        inverse = 1 / tl.maximum(total, 1e-30)
        kept, parts = earlier * decay * inverse, weights * tl.load(spreads + blocks)[None, :]
        pooled = pooled * kept + tl.sum(weights, 1) * inverse
        squares = squares * kept * kept + tl.sum(parts * parts, 1) * inverse * inverse
    return total, out, pooled, squares


@unspecialised
def attend(
    q: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int64,
    out: tl.tensor,
    out_head: tl.int64,
    out_token: tl.int64,
    packed_k: tl.tensor,
    packed_v: tl.tensor,
    scales: tl.tensor,
    channels: tl.tensor,
    in_half: tl.tensor,
    order: tl.tensor,
    schedule: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    mass: tl.tensor,
    block_stats: tl.tensor,
    distances: tl.tensor,
    active: tl.tensor,
    pooled: tl.tensor,
    risks: tl.tensor,
    levels: tl.tensor,
    queries: tl.int32,
    query_block: tl.int32,
    key_tiles: tl.int32,
    tiles: tl.int32,
    scale: tl.float32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_Q: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    """One program is one tile of queries. A launch serves the heads whose keys are in int8, or else the others.

    `schedule` lists all heads' query blocks, those with the longest lists first.
    """
    tiles_in_block, blocks = query_block // TILE_Q, tl.cdiv(queries, query_block)
    row = tl.load(schedule + tl.program_id(0) // tiles_in_block)
    head, first = row // blocks, (row % blocks).to(tl.int32) * query_block + tl.program_id(0) % tiles_in_block * TILE_Q
    if ((tl.load(in_half + head) == 0) == INT8) & (first < queries):
        indices, length = first + tl.arange(0, TILE_Q), tl.cdiv(queries, STRETCH) * STRETCH
        real = indices < queries
        tokens = tl.load(order + head * queries + tl.minimum(indices, queries - 1))
        share, risk = tl.zeros((TILE_Q,), tl.float32), tl.zeros((TILE_Q,), tl.float32)
        level = tl.full((TILE_Q,), float("nan"), tl.float32)
        if tl.load(active + head):
            k8, k16, values, scales = table_of(head, packed_k, packed_v, scales, tiles * TILE_K, WIDTH)
            some_q = load_tokens(q + head * q_head * VECTOR, q_token, tokens, None, HEAD, WIDTH) * scale
            numbers, factors = pack_queries(some_q, load_channels(channels, head, BALANCE, WIDTH), INT8)
            columns = (tiles - key_tiles) * TILE_K
            total, sums, share, squares = _attend_to_lists(
                numbers,
                factors,
                k8 if INT8 else k16,
                values,
                scales,
                lists + row * 2 * key_tiles,
                tl.load(counts + row),
                mass + row * columns,
                block_stats + head * 3 * columns,
                key_tiles,
                tiles,
            )
            result = _unpacked(sums, total, channels, head)
            store_part(out + (head * out_head + tokens.to(tl.int64) * out_token) * VECTOR, real, result, 0, HEAD)
            powers = tl.sum(result * result, 1)
            level = tl.sqrt((1 - BLOCK_LEVEL) * powers + BLOCK_LEVEL / TILE_Q * tl.sum(powers))
            risk = tl.sqrt(tl.sqrt(squares) / (tl.minimum(level, tl.sum(level) / TILE_Q) + 1e-18))
            risk *= tl.load(distances + head * queries + indices, real, 0.0)
        entries = head * length + tl.where(real, tokens, indices)
        tl.store(pooled + entries, tl.where(real, share, 0.0), indices < length)
        tl.store(risks + entries, tl.where(real, risk, 0.0), indices < length)
        tl.store(levels + entries, tl.where(real, level, 0.0), indices < length)


@unspecialised
def attend_densely(
    q: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int64,
    out: tl.tensor,
    out_head: tl.int64,
    out_token: tl.int64,
    packed_k: tl.tensor,
    packed_v: tl.tensor,
    scales: tl.tensor,
    channels: tl.tensor,
    in_half: tl.tensor,
    queries: tl.int32,
    tiles: tl.int32,
    scale: tl.float32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_Q: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    """The same over all keys, with the tokens as they lie."""
    head = tl.program_id(1).to(tl.int64)
    if (tl.load(in_half + head) == 0) == INT8:
        tokens = tl.program_id(0) * TILE_Q + tl.arange(0, TILE_Q)
        k8, k16, values, scales = table_of(head, packed_k, packed_v, scales, tiles * TILE_K, WIDTH)
        some_q = (
            load_tokens(q + head * q_head * VECTOR, q_token, tl.minimum(tokens, queries - 1), None, HEAD, WIDTH) * scale
        )
        numbers, factors = pack_queries(some_q, load_channels(channels, head, BALANCE, WIDTH), INT8)
        peak, total = tl.full((TILE_Q,), NO_PEAK, tl.float32), tl.zeros((TILE_Q,), tl.float32)
        origin, sums, k = peak, tl.zeros((TILE_Q, WIDTH), tl.float32), k8 if INT8 else k16
        for block in range(0, 2 * tiles, 2):
            peak, origin, total, sums, _, _ = fold(
                peak, origin, total, sums, numbers, factors, k, values, scales, tiles * TILE_K, block, block + 1, None
            )
        rows = out + (head * out_head + tokens.to(tl.int64) * out_token) * VECTOR
        store_part(rows, tokens < queries, _unpacked(sums, total, channels, head), 0, HEAD)


@triton.jit
def _probe(
    q: tl.tensor,
    balance: tl.tensor,
    k: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    mass: tl.tensor,
    importance: tl.tensor,
    thresholds: tl.tensor,
    inlier_blocks: tl.tensor,
    key_tiles: tl.tensor,
    tiles: tl.tensor,
    INT8: tl.constexpr,
) -> Any:
    numbers, factors = pack_queries(q, balance, INT8)
    peak, total = tl.full((q.shape[0],), NO_PEAK, tl.float32), tl.zeros((q.shape[0],), tl.float32)
    origin = peak
    pooled = total
    out = tl.zeros(q.shape, tl.float32)
    lanes = tl.arange(0, TILE_K)
    length = tiles * TILE_K
    for block in range(2 * tl.program_id(1), 2 * key_tiles, 2 * tl.num_programs(1)):
        first_is_pooled = (tl.load(importance + block) <= thresholds) & (block < inlier_blocks)
        second_is_pooled = (tl.load(importance + block + 1) <= thresholds) & (block + 1 < inlier_blocks)
        hidden = tl.where(lanes[None, :] < KEY_BLOCK, first_is_pooled[:, None], second_is_pooled[:, None])
        peak, origin, total, out, _, _ = fold(
            peak,
            origin,
            total,
            out,
            numbers,
            factors,
            k,
            values,
            scales,
            length,
            block,
            block + 1,
            tl.where(hidden, -float("inf"), 0.0),
        )
    for tile in range(key_tiles + tl.program_id(1), tiles, tl.num_programs(1)):
        blocks = ((tile - key_tiles) * TILE_K + lanes)[None, :]
        is_pooled = (tl.load(importance[:, None] + blocks) <= thresholds[:, None]) & (blocks < inlier_blocks)
        bias = tl.where(is_pooled, tl.load(mass[:, None] + blocks).to(tl.float32) + LOG2_BLOCK, -float("inf"))
        peak, origin, total, out, weights, decay = fold(
            peak, origin, total, out, numbers, factors, k, values, scales, length, 2 * tile, 2 * tile + 1, bias
        )
        pooled = pooled * decay + tl.sum(weights, 1)
    return origin, tl.maximum(total, 1e-30), out, pooled


@unspecialised
def probe(
    q: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int64,
    order: tl.tensor,
    queries: tl.int32,
    query_block: tl.int32,
    scale: tl.float32,
    packed_k: tl.tensor,
    packed_v: tl.tensor,
    scales: tl.tensor,
    channels: tl.tensor,
    in_half: tl.tensor,
    mass: tl.tensor,
    importance: tl.tensor,
    thresholds: tl.tensor,
    inliers_q: tl.tensor,
    inliers_k: tl.tensor,
    indices: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    shares: tl.tensor,
    key_tiles: tl.int32,
    tiles: tl.int32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_Q: tl.constexpr,
) -> None:
    """One program is a tile of rows against a split of the keys, as so few rows would not fill the card."""
    head, sampled = tl.program_id(2).to(tl.int64), tl.num_programs(0) * TILE_Q
    k8, k16, values, scales = table_of(head, packed_k, packed_v, scales, tiles * TILE_K, WIDTH)
    entries = head * sampled + tl.program_id(0) * TILE_Q + tl.arange(0, TILE_Q)
    own = tl.load(indices + entries)
    some_q = (
        load_tokens(q + head * q_head * VECTOR, q_token, tl.load(order + head * queries + own), None, HEAD, WIDTH)
        * scale
    )
    rows = (head * tl.cdiv(queries, query_block) + own // query_block) * (tiles - key_tiles) * TILE_K
    own_thresholds = tl.where(own < tl.load(inliers_q + head), tl.load(thresholds + head), -float("inf"))
    inlier_blocks, balance = tl.load(inliers_k + head) // KEY_BLOCK, load_channels(channels, head, BALANCE, WIDTH)
    mass, importance = mass + rows, importance + rows
    if tl.load(in_half + head) != 0:
        origin, total, out, pooled = _probe(
            some_q,
            balance,
            k16,
            values,
            scales,
            mass,
            importance,
            own_thresholds,
            inlier_blocks,
            key_tiles,
            tiles,
            False,
        )
    else:
        origin, total, out, pooled = _probe(
            some_q, balance, k8, values, scales, mass, importance, own_thresholds, inlier_blocks, key_tiles, tiles, True
        )
    entries += tl.program_id(1) * tl.num_programs(2) * sampled
    store_part(parts + entries * HEAD, own >= 0, _unpacked(out, total, channels, head), 0, HEAD)
    tl.store(log_sums + entries, (origin + tl.log2(total)) / LOG2_E)
    tl.store(shares + entries, pooled / total)
