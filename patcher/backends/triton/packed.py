"""The kernels that pack keys and values, and attend to the packed ones.

A head's table holds its keys in their new order, then blocks of padding, then one pooled key for each whole block.
A key is stored less the keys' mean, as whole numbers times a step of its own. Padding has a step of 0. A head that
int8 would spoil keeps the same numbers unrounded, in float16, in the same memory. Values are float16, in a unit that
keeps a tile's sum in range, since consumer cards add up float16 twice as fast as float32.
"""

from typing import Any

import triton
import triton.language as tl

from .. import stages
from .kernel import LOG2_E, load_piece, store_piece, unspecialised

KEY_BLOCK = tl.constexpr(stages.KEY_BLOCK)
TILE_K = tl.constexpr(2 * stages.KEY_BLOCK)
LOG2_BLOCK = tl.constexpr(stages.KEY_BLOCK.bit_length() - 1)
SAMPLED = tl.constexpr(64)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet gives no NaN


@triton.jit
def load_tokens(
    head: tl.tensor, step: tl.tensor, tokens: tl.tensor, real: tl.tensor, HEAD: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return load_piece(head + tokens.to(tl.int64) * step * 8, real, 0, WIDTH, HEAD).to(tl.float32)


@triton.jit
def quantise(rows: tl.tensor, INT8: tl.constexpr) -> Any:
    """Numbers from -127 to 127, and each row's step. A row that is not finite gets a step of NaN."""
    steps = tl.maximum(tl.max(tl.abs(rows), 1) / 127, 1e-15) + tl.sum(rows * 0, 1)
    rows *= (1 / steps)[:, None]
    numbers = (rows + tl.where(rows < 0, -0.5, 0.5)).to(tl.int8) if INT8 else rows.to(tl.float16)
    return numbers, steps


@triton.jit
def _rounding(rows: tl.tensor, others: tl.tensor) -> tl.tensor:
    """The variance that rounding the rows adds to their products with the others."""
    steps = tl.max(tl.abs(rows), 1) / 127
    return tl.sum(steps * steps) * tl.sum(others * others) / (12 * SAMPLED * SAMPLED)


@unspecialised
def survey(
    q: tl.tensor, q_head: tl.int64, q_token: tl.int64, k: tl.tensor, k_head: tl.int64, k_token: tl.int64,
    v: tl.tensor, v_head: tl.int64, v_token: tl.int64, queries: tl.int32, keys: tl.int32,
    scale: tl.float32, tolerance: tl.float32, key_means: tl.tensor, units: tl.tensor, spoilt: tl.tensor,
    HEAD: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """From a sample of each head: its keys' mean, its values' unit, and whether int8 errs above the tolerance."""
    head, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, SAMPLED).to(tl.int64)
    spread = lanes * 101 + lanes * lanes * 37 % 101  # out of step with any image width
    some_q = load_tokens(q + head * q_head * 8, q_token, spread * queries // (SAMPLED * 101), None, HEAD, WIDTH) * scale
    some_k = load_tokens(k + head * k_head * 8, k_token, spread * keys // (SAMPLED * 101), None, HEAD, WIDTH)
    some_v = load_tokens(v + head * v_head * 8, v_token, spread * keys // (SAMPLED * 101), None, HEAD, WIDTH)
    mean = tl.sum(some_k, 0) / SAMPLED
    some_k -= mean[None, :]
    tl.store(key_means + head * WIDTH + tl.arange(0, WIDTH), mean)
    tl.store(units + head, tl.maximum(tl.max(tl.abs(some_v)) * 8, 1e-20))
    error = tl.sqrt(_rounding(some_q, some_k) + _rounding(some_k, some_q))
    tl.store(spoilt + head, (error > tolerance).to(tl.int32))


@triton.jit
def _store_rows(
    k8: tl.tensor, k16: tl.tensor, steps: tl.tensor, values: tl.tensor, in_half: tl.tensor,
    rows: tl.tensor, real: tl.tensor, k: tl.tensor, v: tl.tensor,
) -> None:  # fmt: skip
    entries = rows[:, None] * k.shape[1] + tl.arange(0, k.shape[1])[None, :]
    if in_half:
        halves, own = quantise(k, False)
        tl.store(k16 + entries, halves)
    else:
        wholes, own = quantise(k, True)
        tl.store(k8 + entries, wholes)
    tl.store(steps + rows, tl.where(real, own, 0.0))
    tl.store(values + entries, v.to(tl.float16))


@unspecialised
def pack(
    k: tl.tensor, k_head: tl.int64, k_token: tl.int64, v: tl.tensor, v_head: tl.int64, v_token: tl.int64,
    order: tl.tensor, key_means: tl.tensor, spreads: tl.tensor,  # `order` and `spreads` are None for dense attention
    k8: tl.tensor, k16: tl.tensor, steps: tl.tensor, values: tl.tensor, units: tl.tensor, spoilt: tl.tensor,
    keys: tl.int32, key_tiles: tl.int32, tiles: tl.int64, HEAD: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program is one block. `spreads` gets how far its values lie from their mean."""
    head, block = tl.program_id(1).to(tl.int64), tl.program_id(0)
    k8, k16, steps = keys_of(head, k8, k16, steps, tiles, WIDTH)
    values += head * tiles * TILE_K * WIDTH
    places = block * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
    real, in_half = places < keys, tl.load(spoilt + head) != 0
    tokens = places if order is None else tl.load(order + head * keys + places, real, 0)
    some_k = load_tokens(k + head * k_head * 8, k_token, tokens, real, HEAD, WIDTH)
    some_k -= tl.load(key_means + head * WIDTH + tl.arange(0, WIDTH))[None, :]
    some_v = load_tokens(v + head * v_head * 8, v_token, tokens, real, HEAD, WIDTH) / tl.load(units + head)
    if block < 2 * key_tiles:
        _store_rows(k8, k16, steps, values, in_half, places, real, some_k, some_v)
    if spreads is not None:
        pooled_k, pooled_v = tl.sum(some_k, 0)[None, :] / KEY_BLOCK, tl.sum(some_v, 0)[None, :] / KEY_BLOCK
        own = block + tl.arange(0, 1)
        _store_rows(
            k8, k16, steps, values, in_half, key_tiles * TILE_K + own, own < keys // KEY_BLOCK, pooled_k, pooled_v
        )
        some_v -= pooled_v
        tl.store(spreads + head * tl.num_programs(0) + block, tl.sqrt(tl.sum(some_v * some_v)))


@triton.jit
def keys_of(
    head: tl.tensor, k8: tl.tensor, k16: tl.tensor, steps: tl.tensor, tiles: tl.tensor, WIDTH: tl.constexpr
) -> Any:
    rows = head * tiles * TILE_K
    return k8 + rows * WIDTH * 2, k16 + rows * WIDTH, steps + rows


@triton.jit
def products(q: tl.tensor, k: tl.tensor, steps: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Scores against these rows of a table, in units of each query's step. Padding gives -inf."""
    tile = tl.load(k + rows[:, None] * q.shape[1] + tl.arange(0, q.shape[1])[None, :])
    own = tl.load(steps + rows)
    return tl.dot(q, tl.trans(tile)).to(tl.float32) * own[None, :] + tl.where(own == 0, -float("inf"), 0.0)[None, :]


@triton.jit
def fold(
    peak: tl.tensor, total: tl.tensor, out: tl.tensor, q: tl.tensor, factors: tl.tensor,
    k: tl.tensor, steps: tl.tensor, values: tl.tensor, rows: tl.tensor, bias: tl.tensor, HALF_SUMS: tl.constexpr,
) -> Any:  # fmt: skip
    """One online softmax step in base 2, over these rows of a table."""
    scores = products(q, k, steps, rows)
    if bias is None:
        new_peak = tl.maximum(peak, tl.max(scores, 1) * factors)
        weights = tl.exp2(scores * factors[:, None] - new_peak[:, None])
    else:
        scores = scores * factors[:, None] + bias
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    tile = tl.load(values + rows[:, None] * q.shape[1] + tl.arange(0, q.shape[1])[None, :])
    if HALF_SUMS:
        out = out * decay[:, None] + tl.dot(weights.to(tl.float16), tile, out_dtype=tl.float16).to(tl.float32)
    else:
        out = tl.dot(weights.to(tl.float16), tile, out * decay[:, None])
    return new_peak, total, out


@triton.jit
def _attend(
    q: tl.tensor, k: tl.tensor, steps: tl.tensor, values: tl.tensor, blocks: tl.tensor, count: tl.tensor,
    mass: tl.tensor, key_tiles: tl.tensor, tiles: tl.tensor, INT8: tl.constexpr, HALF_SUMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    numbers, factors = quantise(q, INT8)
    peak, total = tl.full((q.shape[0],), NO_PEAK, tl.float32), tl.zeros((q.shape[0],), tl.float32)
    out, lanes = tl.zeros(q.shape, tl.float32), tl.arange(0, TILE_K)
    if blocks is None:
        for start in range(0, key_tiles * TILE_K, TILE_K):
            peak, total, out = fold(
                peak, total, out, numbers, factors, k, steps, values, start + lanes, None, HALF_SUMS
            )
    else:
        padding = 2 * key_tiles - 1
        first, second = tl.load(blocks, count > 0, 0), tl.load(blocks + 1, count > 1, padding)
        for entry in range(2, count + 2, 2):
            rows = tl.where(lanes < KEY_BLOCK, first, second - 1) * KEY_BLOCK + lanes
            # Read a step ahead, so that the tile's loads do not wait for the list.
            first = tl.load(blocks + entry, entry < count, 0)
            second = tl.load(blocks + entry + 1, entry + 1 < count, padding)
            peak, total, out = fold(peak, total, out, numbers, factors, k, steps, values, rows, None, HALF_SUMS)
        for start in range(0, (tiles - key_tiles) * TILE_K, TILE_K):
            bias = tl.load(mass + start + lanes).to(tl.float32)[None, :] + LOG2_BLOCK
            pooled = key_tiles * TILE_K + start + lanes
            peak, total, out = fold(peak, total, out, numbers, factors, k, steps, values, pooled, bias, HALF_SUMS)
    return out / total[:, None]


@unspecialised
def attend(
    q: tl.tensor, q_head: tl.int64, q_token: tl.int64, out: tl.tensor, out_head: tl.int64, out_token: tl.int64,
    k8: tl.tensor, k16: tl.tensor, steps: tl.tensor, values: tl.tensor, units: tl.tensor, spoilt: tl.tensor,
    order: tl.tensor, lists: tl.tensor, counts: tl.tensor, mass: tl.tensor, active: tl.tensor,  # None when dense
    queries: tl.int32, query_block: tl.int32, key_tiles: tl.int32, tiles: tl.int32, scale: tl.float32,
    HEAD: tl.constexpr, WIDTH: tl.constexpr, TILE_Q: tl.constexpr, INT8: tl.constexpr, HALF_SUMS: tl.constexpr,
) -> None:  # fmt: skip
    """One program is one tile of queries. A launch serves the heads that are packed in int8, or else the others."""
    head = tl.program_id(1).to(tl.int64)
    due = (tl.load(spoilt + head) == 0) == INT8
    if active is not None:
        due &= tl.load(active + head)
    if due:
        first = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_Q  # outliers take longest, so they start first
        places = first + tl.arange(0, TILE_Q)
        tokens, count = tl.minimum(places, queries - 1), 0
        blocks, own_mass = None, None
        if order is not None:
            tokens = tl.load(order + head * queries + tokens)
            row = head * tl.cdiv(queries, query_block) + first // query_block
            count, blocks = tl.load(counts + row), lists + row * 2 * key_tiles
            own_mass = mass + row * (tiles - key_tiles) * TILE_K
        k8, k16, steps = keys_of(head, k8, k16, steps, tiles, WIDTH)
        values += head * tiles * TILE_K * WIDTH
        some_q = load_tokens(q + head * q_head * 8, q_token, tokens, None, HEAD, WIDTH) * (scale * LOG2_E)
        k = k8 if INT8 else k16
        result = _attend(some_q, k, steps, values, blocks, count, own_mass, key_tiles, tiles, INT8, HALF_SUMS)
        rows = out + (head * out_head + tokens.to(tl.int64) * out_token) * 8
        store_piece(rows, places < queries, result * tl.load(units + head), 0, HEAD)
