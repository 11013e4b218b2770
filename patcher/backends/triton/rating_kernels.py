"""The kernels that rate packed key blocks, try a level on a few rows, and list the exact blocks.

Tables of [heads, query blocks, key blocks] are float16, and their rows are filled up to whole tiles. `mass` is the
bias of a pooled key in base 2, less that of an even block.
"""

import triton
import triton.language as tl

from .. import stages
from .kernel import LOG2_E, store_piece, unspecialised
from .packed import KEY_BLOCK, LOG2_BLOCK, NO_PEAK, TILE_K, fold, keys_of, load_tokens, products, quantise

RATING_QUERIES, LEAST_SPREAD = tl.constexpr(stages.RATING_QUERIES), tl.constexpr(stages.LEAST_SPREAD)
TILE_Q = tl.constexpr(64)


@triton.jit
def _rating_queries(
    q: tl.tensor, q_token: tl.tensor, order: tl.tensor, queries: tl.tensor, query_block: tl.tensor,
    HEAD: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    places = tl.program_id(0) * query_block + tl.arange(0, RATING_QUERIES) * (query_block // RATING_QUERIES)
    return load_tokens(q, q_token, tl.load(order + tl.minimum(places, queries - 1)), None, HEAD, WIDTH)


@unspecialised
def find_centres(
    q: tl.tensor, q_head: tl.int64, q_token: tl.int64, order: tl.tensor, queries: tl.int32, query_block: tl.int32,
    scale: tl.float32, centres: tl.tensor, HEAD: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1).to(tl.int64)
    sample = _rating_queries(q + head * q_head * 8, q_token, order + head * queries, queries, query_block, HEAD, WIDTH)
    centres += (head * tl.num_programs(0) + tl.program_id(0)) * WIDTH
    tl.store(centres + tl.arange(0, WIDTH), tl.sum(sample, 0) * (scale * LOG2_E / RATING_QUERIES))


@triton.jit
def _weigh(
    centres: tl.tensor, k: tl.tensor, steps: tl.tensor, mass: tl.tensor, real: tl.tensor, whole: tl.tensor,
    INT8: tl.constexpr,
) -> None:  # fmt: skip
    numbers, factors = quantise(centres, INT8)
    first = tl.program_id(1) * TILE_K
    found = tl.zeros((TILE_Q, TILE_K), tl.float32)
    for block in range(first, tl.minimum(first + TILE_K, whole)):
        scores = products(numbers, k, steps, tl.arange(0, KEY_BLOCK) + block * KEY_BLOCK) * factors[:, None]
        peak = tl.max(scores, 1)
        scores -= peak[:, None]
        own = tl.log2(tl.sum(tl.exp2(scores), 1)) - tl.sum(scores, 1) / KEY_BLOCK - LOG2_BLOCK
        found = tl.where(first + tl.arange(0, TILE_K)[None, :] == block, own[:, None], found)
    store_piece(mass + first, real, found, 0, TILE_K)


@unspecialised
def weigh(
    centres: tl.tensor, k8: tl.tensor, k16: tl.tensor, steps: tl.tensor, spoilt: tl.tensor,
    mass: tl.tensor, query_blocks: tl.int32, whole: tl.int32, tiles: tl.int32, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program is a tile of query blocks against a tile of key blocks."""
    head, blocks = tl.program_id(2).to(tl.int64), tl.program_id(0) * TILE_Q + tl.arange(0, TILE_Q)
    k8, k16, steps = keys_of(head, k8, k16, steps, tiles, WIDTH)
    real, rows = blocks < query_blocks, head * query_blocks + blocks
    own, targets = load_tokens(centres, WIDTH // 8, rows, real, WIDTH, WIDTH), mass + rows * tl.num_programs(1) * TILE_K
    if tl.load(spoilt + head) != 0:
        _weigh(own, k16, steps, targets, real, whole, False)
    else:
        _weigh(own, k8, steps, targets, real, whole, True)


@triton.jit
def _rate(
    sample: tl.tensor, k: tl.tensor, steps: tl.tensor, mass: tl.tensor, spreads: tl.tensor, importance: tl.tensor,
    pooled: tl.tensor, columns: tl.tensor, INT8: tl.constexpr,
) -> None:  # fmt: skip
    numbers, factors = quantise(sample, INT8)
    peak, total = tl.full((RATING_QUERIES,), NO_PEAK, tl.float32), tl.zeros((RATING_QUERIES,), tl.float32)
    for start in range(0, columns, TILE_K):
        blocks = start + tl.arange(0, TILE_K)
        scores = products(numbers, k, steps, pooled + blocks) * factors[:, None] + tl.load(mass + blocks)[None, :]
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(scores - new_peak[:, None]), 1)
        peak = new_peak
    peak += tl.log2(total)
    for start in range(0, columns, TILE_K):
        blocks = start + tl.arange(0, TILE_K)
        own = tl.load(mass + blocks).to(tl.float32)
        scores = products(numbers, k, steps, pooled + blocks) * factors[:, None] + own[None, :]
        squares = tl.sum(tl.exp2(2 * tl.maximum(scores - peak[:, None], -30 * LOG2_E)), 0) / RATING_QUERIES
        squares *= tl.sqrt(tl.maximum(own, 0) / LOG2_E + LEAST_SPREAD)
        tl.store(importance + blocks, 0.5 * tl.log(squares) + tl.log(tl.maximum(tl.load(spreads + blocks), 1e-15)))


@unspecialised
def rate(
    q: tl.tensor, q_head: tl.int64, q_token: tl.int64, order: tl.tensor, queries: tl.int32, query_block: tl.int32,
    scale: tl.float32, k8: tl.tensor, k16: tl.tensor, steps: tl.tensor, spoilt: tl.tensor,
    mass: tl.tensor, spreads: tl.tensor, importance: tl.tensor, key_tiles: tl.int32, tiles: tl.int32,
    HEAD: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program is one query block."""
    head, columns = tl.program_id(1).to(tl.int64), (tiles - key_tiles) * TILE_K
    k8, k16, steps = keys_of(head, k8, k16, steps, tiles, WIDTH)
    sample = _rating_queries(q + head * q_head * 8, q_token, order + head * queries, queries, query_block, HEAD, WIDTH)
    sample *= scale * LOG2_E
    row, spreads = (head * tl.num_programs(0) + tl.program_id(0)) * columns, spreads + head * columns
    if tl.load(spoilt + head) != 0:
        _rate(sample, k16, steps, mass + row, spreads, importance + row, key_tiles * TILE_K, columns, False)
    else:
        _rate(sample, k8, steps, mass + row, spreads, importance + row, key_tiles * TILE_K, columns, True)


@triton.jit
def _probe(
    q: tl.tensor, k: tl.tensor, steps: tl.tensor, values: tl.tensor, mass: tl.tensor, importance: tl.tensor,
    levels: tl.tensor, usual_blocks: tl.tensor, key_tiles: tl.tensor, tiles: tl.tensor,
    out: tl.tensor, log_sums: tl.tensor, unit: tl.tensor, HEAD: tl.constexpr, INT8: tl.constexpr,
) -> None:  # fmt: skip
    numbers, factors = quantise(q, INT8)
    peak, total = tl.full((TILE_Q,), NO_PEAK, tl.float32), tl.zeros((TILE_Q,), tl.float32)
    result, lanes = tl.zeros(q.shape, tl.float32), tl.arange(0, KEY_BLOCK)
    for block in range(tl.program_id(1), 2 * key_tiles, tl.num_programs(1)):
        exact = ~(tl.load(importance + block) <= levels) | (block >= usual_blocks)
        bias = tl.where(exact, 0.0, -float("inf"))[:, None]
        rows = lanes + block * KEY_BLOCK
        peak, total, result = fold(peak, total, result, numbers, factors, k, steps, values, rows, bias, False)
    for part in range(tl.program_id(1), 2 * (tiles - key_tiles), tl.num_programs(1)):
        blocks = lanes + part * KEY_BLOCK
        pooled = (tl.load(importance[:, None] + blocks[None, :]) <= levels[:, None]) & (blocks < usual_blocks)[None, :]
        masses = tl.where(pooled, tl.load(mass[:, None] + blocks[None, :]).to(tl.float32) + LOG2_BLOCK, -float("inf"))
        rows = key_tiles * TILE_K + blocks
        peak, total, result = fold(peak, total, result, numbers, factors, k, steps, values, rows, masses, False)
    total = tl.maximum(total, 1e-30)
    store_piece(out, tl.full((TILE_Q,), True, tl.int1), result * (unit / total)[:, None], 0, HEAD)
    tl.store(log_sums, (peak + tl.log2(total)) / LOG2_E)


@unspecialised
def probe(
    q: tl.tensor, q_head: tl.int64, q_token: tl.int64, order: tl.tensor, queries: tl.int32, query_block: tl.int32,
    scale: tl.float32, k8: tl.tensor, k16: tl.tensor, steps: tl.tensor, values: tl.tensor, units: tl.tensor,
    spoilt: tl.tensor, mass: tl.tensor, importance: tl.tensor, levels: tl.tensor, usual_q: tl.tensor,
    usual_k: tl.tensor, places: tl.tensor, out: tl.tensor, log_sums: tl.tensor, key_tiles: tl.int32, tiles: tl.int32,
    HEAD: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program is a tile of rows against a share of the keys, as so few rows would not fill the card."""
    head, sampled = tl.program_id(2).to(tl.int64), tl.num_programs(0) * TILE_Q
    k8, k16, steps = keys_of(head, k8, k16, steps, tiles, WIDTH)
    values += head * tiles * TILE_K * WIDTH
    entries = head * sampled + tl.program_id(0) * TILE_Q + tl.arange(0, TILE_Q)
    own = tl.load(places + entries)
    tokens = tl.load(order + head * queries + own)
    some_q = load_tokens(q + head * q_head * 8, q_token, tokens, None, HEAD, WIDTH) * (scale * LOG2_E)
    rows = (head * tl.cdiv(queries, query_block) + own // query_block) * (tiles - key_tiles) * TILE_K
    own_levels = tl.where(own < tl.load(usual_q + head), tl.load(levels + head), -float("inf"))
    entries += tl.program_id(1) * tl.num_programs(2) * sampled
    usual_blocks, unit = tl.load(usual_k + head) // KEY_BLOCK, tl.load(units + head)
    if tl.load(spoilt + head) != 0:
        _probe(
            some_q, k16, steps, values, mass + rows, importance + rows, own_levels, usual_blocks, key_tiles, tiles,
            out + entries * HEAD, log_sums + entries, unit, HEAD, False,
        )  # fmt: skip
    else:
        _probe(
            some_q, k8, steps, values, mass + rows, importance + rows, own_levels, usual_blocks, key_tiles, tiles,
            out + entries * HEAD, log_sums + entries, unit, HEAD, True,
        )  # fmt: skip


@unspecialised
def list_blocks(
    mass: tl.tensor, importance: tl.tensor, levels: tl.tensor, usual_q: tl.tensor, usual_k: tl.tensor,
    lists: tl.tensor, counts: tl.tensor, query_block: tl.int32, keys: tl.int32, key_tiles: tl.int32, tiles: tl.int32,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program is one query block. A listed block's pooled key is hidden from it."""
    head = tl.program_id(1).to(tl.int64)
    row = head * tl.num_programs(0) + tl.program_id(0)
    level = tl.where(tl.program_id(0) * query_block < tl.load(usual_q + head), tl.load(levels + head), -float("inf"))
    usual_blocks, count = tl.load(usual_k + head) // KEY_BLOCK, 0
    for start in range(0, tl.cdiv(keys, KEY_BLOCK), TILE):
        blocks = start + tl.arange(0, TILE)
        real, entries = blocks * KEY_BLOCK < keys, row * (tiles - key_tiles) * TILE_K + blocks
        exact = real & (~(tl.load(importance + entries, real, 0.0) <= level) | (blocks >= usual_blocks))
        tl.store(lists + row * 2 * key_tiles + count + tl.cumsum(exact.to(tl.int32), 0) - 1, blocks, exact)
        tl.store(mass + entries, -float("inf"), exact)
        count += tl.sum(exact.to(tl.int32))
    tl.store(counts + row, count)
