"""The kernels that score packed key blocks, and list the exact ones.

Tables of [heads, query blocks, key blocks] are float16, and their rows are filled up to whole tiles. `mass` is the
bias of a pooled key in base 2, less that of an even block.
"""

import triton
import triton.language as tl

from .. import stages
from .attending_kernels import LOG2_BLOCK
from .kernel import VECTOR, store_part, unspecialised
from .packing_kernels import (
    BALANCE,
    KEY_BLOCK,
    NO_PEAK,
    POWER,
    SPREAD,
    SPREAD_POWER,
    TILE_K,
    load_channels,
    load_tokens,
    pack_queries,
    products,
    table_of,
)

SCORING_QUERIES = tl.constexpr(stages.SCORING_QUERIES)
TILE_Q = tl.constexpr(64)


@unspecialised
def centre(
    q: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int64,
    order: tl.tensor,
    queries: tl.int32,
    query_block: tl.int32,
    scale: tl.float32,
    inliers: tl.tensor,
    centres: tl.tensor,
    distances: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program is one query block."""
    head, first, lanes = tl.program_id(1).to(tl.int64), tl.program_id(0) * query_block, tl.arange(0, TILE_Q)
    q += head * q_head * VECTOR
    order += head * queries
    mean = tl.zeros((WIDTH,), tl.float32)
    for start in range(first, first + query_block, TILE_Q):
        tokens = tl.load(order + tl.minimum(start + lanes, queries - 1))
        mean += tl.sum(load_tokens(q, q_token, tokens, None, HEAD, WIDTH), 0) * (scale / query_block)
    columns = tl.arange(0, WIDTH)
    tl.store(centres + (head * tl.num_programs(0) + tl.program_id(0)) * HEAD + columns, mean, columns < HEAD)
    is_inlier = first < tl.load(inliers + head)
    for start in range(first, first + query_block, TILE_Q):
        tokens = tl.load(order + tl.minimum(start + lanes, queries - 1))
        gaps = load_tokens(q, q_token, tokens, None, HEAD, WIDTH) * scale - mean[None, :]
        found = tl.where(is_inlier, tl.sum(gaps * gaps, 1), 0.0)
        tl.store(distances + head * queries + start + lanes, found, start + lanes < queries)


@triton.jit
def _weigh(
    centres: tl.tensor, balance: tl.tensor, k: tl.tensor, scales: tl.tensor, whole: tl.tensor, INT8: tl.constexpr
) -> tl.tensor:
    numbers, factors = pack_queries(centres, balance, INT8)
    first = tl.program_id(1) * TILE_K
    found = tl.full((TILE_Q, TILE_K), -float("inf"), tl.float32)
    for block in range(first, tl.minimum(first + TILE_K, whole)):
        scores = products(numbers, k, scales, tl.arange(0, KEY_BLOCK) + block * KEY_BLOCK) * factors[:, None]
        scores = tl.minimum(scores - tl.max(scores, 1)[:, None], 0.0)  # a fused product can overshoot its own maximum
        own = tl.log2(tl.sum(tl.exp2(scores), 1)) - tl.sum(scores, 1) / KEY_BLOCK - LOG2_BLOCK
        found = tl.where(first + tl.arange(0, TILE_K)[None, :] == block, own[:, None], found)
    return found


@unspecialised
def weigh(
    centres: tl.tensor,
    packed_k: tl.tensor,
    scales: tl.tensor,
    channels: tl.tensor,
    in_half: tl.tensor,
    mass: tl.tensor,
    query_blocks: tl.int32,
    whole: tl.int32,
    tiles: tl.int32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program is a tile of query blocks against a tile of key blocks. Blocks that are not whole get -inf."""
    head, blocks = tl.program_id(2).to(tl.int64), tl.program_id(0) * TILE_Q + tl.arange(0, TILE_Q)
    k8, k16, _, scales = table_of(head, packed_k, packed_k, scales, tiles * TILE_K, WIDTH)
    real, rows = blocks < query_blocks, head * query_blocks + blocks
    own = load_tokens(centres, HEAD // VECTOR, rows, real, HEAD, WIDTH)
    balance = load_channels(channels, head, BALANCE, WIDTH)
    if tl.load(in_half + head) != 0:
        found = _weigh(own, balance, k16, scales, whole, False)
    else:
        found = _weigh(own, balance, k8, scales, whole, True)
    store_part(mass + (rows * tl.num_programs(1) + tl.program_id(1)) * TILE_K, real, found, 0, TILE_K)


@triton.jit
def _score(
    sample: tl.tensor,
    balance: tl.tensor,
    k: tl.tensor,
    scales: tl.tensor,
    mass: tl.tensor,
    block_stats: tl.tensor,
    importance: tl.tensor,
    offset: tl.tensor,
    pooled: tl.tensor,
    columns: tl.tensor,
    INT8: tl.constexpr,
) -> None:
    numbers, factors = pack_queries(sample, balance, INT8)
    peak, total = tl.full((SCORING_QUERIES,), NO_PEAK, tl.float32), tl.zeros((SCORING_QUERIES,), tl.float32)
    loudness = total
    for start in range(0, columns, TILE_K):
        blocks = start + tl.arange(0, TILE_K)
        scores = products(numbers, k, scales, pooled + blocks) * factors[:, None] + tl.load(mass + blocks)[None, :]
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        loudness = loudness * decay + tl.sum(weights * tl.load(block_stats + POWER * columns + blocks)[None, :], 1)
    peak += tl.log2(total)
    offset -= 0.5 * tl.log(tl.maximum(tl.sum(loudness / total), 1e-30))  # both sums are over the same queries
    for start in range(0, columns, TILE_K):
        blocks = start + tl.arange(0, TILE_K)
        scores = products(numbers, k, scales, pooled + blocks) * factors[:, None] + tl.load(mass + blocks)[None, :]
        squares = tl.sum(tl.exp2(2 * tl.maximum(scores - peak[:, None], -43.0)), 0)
        spreads = tl.maximum(tl.load(block_stats + SPREAD * columns + blocks), 1e-15)
        tl.store(importance + blocks, 0.5 * tl.log(squares) + tl.log(spreads) + offset)


@unspecialised
def score(
    q: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int64,
    order: tl.tensor,
    queries: tl.int32,
    query_block: tl.int32,
    scale: tl.float32,
    packed_k: tl.tensor,
    scales: tl.tensor,
    channels: tl.tensor,
    in_half: tl.tensor,
    mass: tl.tensor,
    block_stats: tl.tensor,
    distances: tl.tensor,
    importance: tl.tensor,
    whole: tl.int32,
    key_tiles: tl.int32,
    tiles: tl.int32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program is one query block."""
    head, first, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * query_block, (tiles - key_tiles) * TILE_K
    k8, k16, _, scales = table_of(head, packed_k, packed_k, scales, tiles * TILE_K, WIDTH)
    indices = tl.minimum(first + tl.arange(0, SCORING_QUERIES) * (query_block // SCORING_QUERIES), queries - 1)
    sample = load_tokens(
        q + head * q_head * VECTOR, q_token, tl.load(order + head * queries + indices), None, HEAD, WIDTH
    )
    sums = tl.zeros((TILE_Q,), tl.float32)
    for start in range(first, first + query_block, TILE_Q):
        some = start + tl.arange(0, TILE_Q)
        sums += tl.load(distances + head * queries + some, some < queries, 0.0)
    offset = SPREAD_POWER * tl.log(tl.maximum(tl.sum(sums) / query_block, 1e-15)) + tl.log(whole.to(tl.float32))
    row = (head * tl.num_programs(0) + tl.program_id(0)) * columns
    balance = load_channels(channels, head, BALANCE, WIDTH)
    sample = sample * scale
    mass = mass + row
    importance = importance + row
    block_stats = block_stats + head * 3 * columns
    if tl.load(in_half + head) != 0:
        _score(sample, balance, k16, scales, mass, block_stats, importance, offset, key_tiles * TILE_K, columns, False)
    else:
        _score(sample, balance, k8, scales, mass, block_stats, importance, offset, key_tiles * TILE_K, columns, True)


@unspecialised
def list_blocks(
    mass: tl.tensor,
    importance: tl.tensor,
    thresholds: tl.tensor,
    inliers_q: tl.tensor,
    inliers_k: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    length_classes: tl.tensor,
    query_block: tl.int32,
    keys: tl.int32,
    key_tiles: tl.int32,
    tiles: tl.int32,
    TILE: tl.constexpr,
) -> None:
    """One program is one query block. A listed block's pooled key is hidden from it.

    Lists within a factor of two share a class. Sorted by that alone, neighbours stay together, and share keys in L2.
    """
    head = tl.program_id(1).to(tl.int64)
    row = head * tl.num_programs(0) + tl.program_id(0)
    is_inlier = tl.program_id(0) * query_block < tl.load(inliers_q + head)
    threshold = tl.where(is_inlier, tl.load(thresholds + head), -float("inf"))
    inlier_blocks, count = tl.load(inliers_k + head) // KEY_BLOCK, 0
    for start in range(0, tl.cdiv(keys, KEY_BLOCK), TILE):
        blocks = start + tl.arange(0, TILE)
        real, entries = blocks * KEY_BLOCK < keys, row * (tiles - key_tiles) * TILE_K + blocks
        exact = real & (~(tl.load(importance + entries, real, 0.0) <= threshold) | (blocks >= inlier_blocks))
        tl.store(lists + row * 2 * key_tiles + count + tl.cumsum(exact.to(tl.int32), 0) - 1, blocks, exact)
        tl.store(mass + entries, -float("inf"), exact)
        count += tl.sum(exact.to(tl.int32))
    tl.store(counts + row, count)
    tl.store(length_classes + row, tl.log2(count + 2.0 * (tiles - key_tiles)).to(tl.int32))
