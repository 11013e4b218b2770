"""The kernels that pack keys and values in int8, and the functions that read such a table.

A head's table holds its keys in their new order, then blocks of padding, then one pooled key for each whole block.

- Keys are stored less their mean, as whole numbers times a scale of their own. Before rounding, loud channels are
  balanced against the queries' and all are rotated, which changes no score. A head that int8 would spoil keeps the same
  numbers unrounded, in float16, so each head has room for those.
- Values are stored less their mean, in a unit for each channel and a scale for each key. A block lies channel by
  channel, as int8 products read it.
"""

from typing import Any

import triton
import triton.language as tl

from .. import stages
from .kernel import LOG2_E, VECTOR, load_part, unspecialised

KEY_BLOCK = tl.constexpr(stages.KEY_BLOCK)
TILE_K = tl.constexpr(2 * stages.KEY_BLOCK)
SPREAD_POWER, NORM_MARGIN = tl.constexpr(stages.SPREAD_POWER), tl.constexpr(stages.NORM_MARGIN)
SURVEYED, SURVEYED_KEYS = tl.constexpr(64), tl.constexpr(512)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet gives no NaN

# The rows of a head's `channels`, its `scales` and its `block_stats`.
KEY_MEAN, BALANCE, VALUE_MEAN, VALUE_UNIT = (tl.constexpr(row) for row in range(4))
KEY_SCALE, LOG2_VALUE_SCALE = (tl.constexpr(row) for row in range(2))
SPREAD, POWER, NORM_LIMIT = (tl.constexpr(row) for row in range(3))


@triton.jit
def load_tokens(
    head: tl.tensor, stride: tl.tensor, tokens: tl.tensor, real: tl.tensor, HEAD: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return load_part(head + tokens.to(tl.int64) * stride * VECTOR, real, 0, WIDTH, HEAD).to(tl.float32)


@triton.jit
def load_channels(channels: tl.tensor, head: tl.tensor, ROW: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(channels + (head * 4 + ROW) * WIDTH + tl.arange(0, WIDTH))[None, :]


@triton.jit
def _rotate(rows: tl.tensor) -> tl.tensor:
    """By a Hadamard matrix, which spreads a loud channel over all of them."""
    lanes = tl.arange(0, rows.shape[1])
    shared_bits = lanes[:, None] & lanes[None, :]
    is_odd = (0x6996 >> ((shared_bits ^ (shared_bits >> 4)) & 15)) & 1  # the constant lists each nibble's parity
    largest = tl.maximum(tl.max(tl.abs(rows), 1), 1e-30)[:, None]
    rotated = tl.dot((rows / largest).to(tl.float16), tl.where(is_odd != 0, -1.0, 1.0).to(tl.float16))
    return rotated * (largest * rows.shape[1] ** -0.5)


@triton.jit
def _quantise(rows: tl.tensor, least_scale: tl.constexpr, INT8: tl.constexpr) -> Any:
    """Numbers from -127 to 127, and each row's scale. A row that is not finite gets a scale of NaN."""
    scales = tl.maximum(tl.max(tl.abs(rows), 1) / 127, least_scale) + tl.sum(rows * 0, 1)
    rows *= (1 / scales)[:, None]
    numbers = (rows + tl.where(rows < 0, -0.5, 0.5)).to(tl.int8) if INT8 else rows.to(tl.float16)
    return numbers, scales


@triton.jit
def pack_queries(q: tl.tensor, balance: tl.tensor, INT8: tl.constexpr) -> Any:
    """From queries times the scale: their numbers, and the factors that give scores in base 2."""
    return _quantise(_rotate(q * (balance * LOG2_E)), 1e-15, INT8)


@triton.jit
def _root_mean_squares(rows: tl.tensor, share_of_mean: tl.constexpr) -> tl.tensor:
    """Of each channel, plus a share of their mean: one that is quiet in a sample may not be elsewhere."""
    each = tl.sqrt(tl.sum(rows * rows, 0) / rows.shape[0])
    return each + (share_of_mean / rows.shape[1] * tl.sum(each) + 1e-18)


@triton.jit
def _spread_out(lanes: tl.tensor, count: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    """Tokens from all along a sequence, out of step with any image width."""
    return (lanes * 101 + lanes * lanes * 37 % 101).to(tl.int64) * tokens // (count * 101)


@triton.jit
def _fold_sample(peak: tl.tensor, total: tl.tensor, out: tl.tensor, scores: tl.tensor, values: tl.tensor) -> Any:
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    return new_peak, total * decay + tl.sum(weights, 1), tl.dot(weights.to(tl.float16), values, out * decay[:, None])


@unspecialised
def survey(
    q: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int64,
    k: tl.tensor,
    k_head: tl.int64,
    k_token: tl.int64,
    v: tl.tensor,
    v_head: tl.int64,
    v_token: tl.int64,
    queries: tl.int32,
    keys: tl.int32,
    scale: tl.float32,
    tolerance: tl.float32,
    channels: tl.tensor,
    in_half: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """From a sample of each head: its `channels`, and whether int8 scores put its output above the tolerance."""
    head, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, SURVEYED)
    k += head * k_head * VECTOR
    v += head * v_head * VECTOR
    some_q = (
        load_tokens(q + head * q_head * VECTOR, q_token, _spread_out(lanes, SURVEYED, queries), None, HEAD, WIDTH)
        * scale
    )
    some_k = load_tokens(k, k_token, _spread_out(lanes, SURVEYED, keys), None, HEAD, WIDTH)
    some_v = load_tokens(v, v_token, _spread_out(lanes, SURVEYED, keys), None, HEAD, WIDTH)
    key_mean, value_mean = tl.sum(some_k, 0) / SURVEYED, tl.sum(some_v, 0) / SURVEYED
    balance = tl.sqrt(_root_mean_squares(some_k - key_mean[None, :], 0.03) / _root_mean_squares(some_q, 0.03))
    stored = channels + head * 4 * WIDTH + tl.arange(0, WIDTH)
    tl.store(stored + KEY_MEAN * WIDTH, key_mean)
    tl.store(stored + BALANCE * WIDTH, balance)
    tl.store(stored + VALUE_MEAN * WIDTH, value_mean)
    tl.store(stored + VALUE_UNIT * WIDTH, _root_mean_squares(some_v - value_mean[None, :], 0.5))

    unit = tl.maximum(tl.max(tl.abs(some_v)), 1e-30)
    q_halves, factors = pack_queries(some_q, balance[None, :], False)
    q_wholes, _ = _quantise(q_halves.to(tl.float32), 1.0, True)
    peak, total = tl.full((SURVEYED,), NO_PEAK, tl.float32), tl.zeros((SURVEYED,), tl.float32)
    out = tl.zeros((SURVEYED, WIDTH), tl.float32)
    rounded_peak, rounded_total, rounded_out = peak, total, out
    for start in range(0, SURVEYED_KEYS, 32):
        tokens = _spread_out(start + tl.arange(0, 32), SURVEYED_KEYS, keys)
        tile = _rotate((load_tokens(k, k_token, tokens, None, HEAD, WIDTH) - key_mean[None, :]) / balance[None, :])
        values = (load_tokens(v, v_token, tokens, None, HEAD, WIDTH) / unit).to(tl.float16)
        halves, scales = _quantise(tile, 1e-15, False)
        wholes, scales = _quantise(tile, 1e-15, True)
        both = factors[:, None] * scales[None, :]
        peak, total, out = _fold_sample(peak, total, out, tl.dot(q_halves, tl.trans(halves)) * both, values)
        scores = tl.dot(q_wholes, tl.trans(wholes)).to(tl.float32) * both
        rounded_peak, rounded_total, rounded_out = _fold_sample(
            rounded_peak, rounded_total, rounded_out, scores, values
        )
    out /= total[:, None]
    rounded_out = rounded_out / rounded_total[:, None] - out
    is_close = tl.sqrt(tl.sum(rounded_out * rounded_out)) <= tolerance * tl.sqrt(tl.sum(out * out))
    tl.store(in_half + head, tl.where(is_close, 0, 1))


@triton.jit
def table_of(
    head: tl.tensor, packed_k: tl.tensor, packed_v: tl.tensor, scales: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr
) -> Any:
    """A head's keys in int8 and in float16, its values and its scales. `rows` is the length of a table."""
    keys = packed_k + head * rows * WIDTH * 2
    return keys, keys.to(tl.pointer_type(tl.float16)), packed_v + head * rows * WIDTH, scales + head * rows * 2


@triton.jit
def _store_rows(
    k8: tl.tensor,
    k16: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    in_half: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
) -> None:
    columns = tl.arange(0, k.shape[1])[None, :]
    if in_half:
        halves, key_scales = _quantise(k, 1e-15, False)
        tl.store(k16 + rows[:, None] * k.shape[1] + columns, halves)
    else:
        wholes, key_scales = _quantise(k, 1e-15, True)
        tl.store(k8 + rows[:, None] * k.shape[1] + columns, wholes)
    numbers, value_scales = _quantise(v, 1e-5, True)
    # The order in which `fold` hands a block's weights to the second product.
    slots = (rows & 17) | (rows & 6) << 1 | (rows & 8) >> 2
    tl.store(values + (rows // KEY_BLOCK * k.shape[1] * KEY_BLOCK + slots)[:, None] + columns * KEY_BLOCK, numbers)
    tl.store(scales + KEY_SCALE * length + rows, tl.where(real, key_scales, 0.0))
    tl.store(scales + LOG2_VALUE_SCALE * length + rows, tl.where(real, tl.log2(value_scales), -float("inf")))


@unspecialised
def pack(
    k: tl.tensor,
    k_head: tl.int64,
    k_token: tl.int64,
    v: tl.tensor,
    v_head: tl.int64,
    v_token: tl.int64,
    order: tl.tensor,
    block_stats: tl.tensor,
    packed_k: tl.tensor,
    packed_v: tl.tensor,
    scales: tl.tensor,
    channels: tl.tensor,
    in_half: tl.tensor,
    keys: tl.int32,
    key_tiles: tl.int32,
    tiles: tl.int32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program is one block. `order` and `block_stats` are None for dense attention."""
    head, block, length = tl.program_id(1).to(tl.int64), tl.program_id(0), tiles * TILE_K
    k8, k16, values, scales = table_of(head, packed_k, packed_v, scales, length, WIDTH)
    rows = block * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
    real, is_half = rows < keys, tl.load(in_half + head) != 0
    tokens = rows if order is None else tl.load(order + head * keys + rows, real, 0)
    some_k = load_tokens(k + head * k_head * VECTOR, k_token, tokens, real, HEAD, WIDTH)
    some_v = load_tokens(v + head * v_head * VECTOR, v_token, tokens, real, HEAD, WIDTH)
    if block_stats is not None:
        block_stats += head * 3 * tl.num_programs(0) + block
        gaps_k = some_k - tl.sum(some_k, 0)[None, :] / KEY_BLOCK
        gaps_v = some_v - tl.sum(some_v, 0)[None, :] / KEY_BLOCK
        key_spread = tl.exp2(SPREAD_POWER * tl.log2(tl.sum(gaps_k * gaps_k) / KEY_BLOCK))
        tl.store(block_stats + SPREAD * tl.num_programs(0), key_spread * tl.sqrt(tl.sum(gaps_v * gaps_v) / KEY_BLOCK))
        powers = tl.sum(some_v * some_v, 1)
        tl.store(block_stats + POWER * tl.num_programs(0), tl.sum(powers) / KEY_BLOCK)
        tl.store(block_stats + NORM_LIMIT * tl.num_programs(0), NORM_MARGIN * tl.sqrt(tl.max(powers)))
    some_k -= load_channels(channels, head, KEY_MEAN, WIDTH)
    some_k = _rotate(some_k / load_channels(channels, head, BALANCE, WIDTH))
    some_v -= load_channels(channels, head, VALUE_MEAN, WIDTH)
    some_v /= load_channels(channels, head, VALUE_UNIT, WIDTH)
    if block < 2 * key_tiles:
        _store_rows(k8, k16, values, scales, length, is_half, rows, real, some_k, some_v)
    if block_stats is not None:
        own = block + tl.arange(0, 1)
        pooled_k, pooled_v = tl.sum(some_k, 0)[None, :] / KEY_BLOCK, tl.sum(some_v, 0)[None, :] / KEY_BLOCK
        is_whole = own < keys // KEY_BLOCK
        _store_rows(k8, k16, values, scales, length, is_half, key_tiles * TILE_K + own, is_whole, pooled_k, pooled_v)


@triton.jit
def products(q: tl.tensor, k: tl.tensor, scales: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Scores against these rows of a table, in units of each query's factor. Padding gives 0."""
    tile = tl.load(k + rows[:, None] * q.shape[1] + tl.arange(0, q.shape[1])[None, :])
    return tl.dot(q, tl.trans(tile)).to(tl.float32) * tl.load(scales + rows)[None, :]
