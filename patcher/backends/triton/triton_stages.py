"""Launches the stages of sparse attention, and dense int8 attention, which shares their packing."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ... import device as devices
from ...call import head_chunks
from .. import stages
from ..stages import (
    FEATURES,
    KEY_BLOCK,
    STRETCH,
    Blocks,
    Correction,
    Fit,
    Heads,
    Order,
    Projection,
    Regrouping,
    RowStats,
    Sample,
)
from . import attending_kernels, correcting_kernels, packing_kernels, regrouping_kernels, scoring_kernels, tiles
from .launch import VECTOR, in_vectors

_TILE = 64
_SPLIT_PROGRAMS, _FEWEST_SPLIT_KEYS = 128, 1024  # a few rows fill the card when their keys are split
_DENSE_ROUNDING = 0.02  # of the output, so that it keeps fast precision's default budget
_DENSE_BYTES = 2**27


class Table(NamedTuple):
    """As `packing_kernels.py` describes it."""

    packed_k: Tensor  # int8 [heads, rows, 2 x width]
    packed_v: Tensor  # int8 [heads, rows x width]
    steps: Tensor  # [heads, 2, rows]
    channels: Tensor  # [heads, 4, width]
    in_half: Tensor  # int32 [heads]


class _Packed(NamedTuple):
    table: Table
    block_stats: Tensor  # [heads, 3, key blocks]
    mass: Tensor
    importance: Tensor  # filled up to whole tiles


def _rows(tokens: Tensor) -> tuple[Tensor, int, int]:
    tokens = in_vectors(tokens[None])[0]
    return tokens, tokens.stride(0) // VECTOR, tokens.stride(1) // VECTOR


def _widths(tokens: Tensor) -> tuple[int, int]:
    """The head size, and the power of two that holds it. Triton 3.2 gets narrower int8 products wrong."""
    return tokens.shape[2], max(64, 1 << (tokens.shape[2] - 1).bit_length())


def _tiles(keys: int, pooled: bool) -> tuple[int, int]:
    """A table's tiles of keys, and all its tiles. A list of odd length ends with the last block, which is padding."""
    key_tiles = -(-(keys + KEY_BLOCK * pooled) // _TILE)
    return key_tiles, key_tiles + pooled * -(-2 * key_tiles // _TILE)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    options = tiles.launch_options(devices.describe(arguments[0].device), options)
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
        kernel[grid](*arguments, **options)


def _table_bytes(k: Tensor, pooled: bool) -> int:
    return _tiles(k.shape[1], pooled)[1] * _TILE * (3 * _widths(k)[1] + 8)


def _pack(heads: Heads, order: Tensor | None, block_stats: Tensor | None, rounding: float) -> Table:
    (count, keys, _), widths, k = heads.k.shape, _widths(heads.k), heads.k
    key_tiles, all_tiles = _tiles(keys, order is not None)
    table = Table(
        packed_k=k.new_empty(count, all_tiles * _TILE, 2 * widths[1], dtype=torch.int8),
        packed_v=k.new_empty(count, all_tiles * _TILE * widths[1], dtype=torch.int8),
        steps=_floats(k, count, 2, all_tiles * _TILE),
        channels=_floats(k, count, 4, widths[1]),
        in_half=k.new_empty(count, dtype=torch.int32),
    )
    tolerance = rounding if tiles.has_fast_int8(devices.describe(k.device)) else -1.0
    q_rows, k_rows, v_rows = map(_rows, heads[:3])
    sizes = heads.q.shape[1], keys, float(heads.scale), tolerance
    _launch(
        packing_kernels.survey,
        (count,),
        *q_rows,
        *k_rows,
        *v_rows,
        *sizes,
        *table[3:],
        *widths,
        num_warps=8,
        num_stages=1,
    )
    grid = 2 * key_tiles if block_stats is None else block_stats.shape[2], count
    _launch(
        packing_kernels.pack, grid, *k_rows, *v_rows, order, block_stats, *table, keys, key_tiles, all_tiles, *widths
    )
    return table


def _in_each_precision(kernel: Any, grid: tuple[int, ...], heads: Heads, *arguments: Any) -> None:
    """Launches an attention kernel for the heads whose keys are in int8, and for the others."""
    card = devices.describe(heads.q.device)
    own, tensors = tiles.for_sparse(card), (*_rows(heads.q), *_rows(heads.out))
    constants = float(heads.scale), *_widths(heads.q), own.queries
    for int8 in (True, False) if tiles.has_fast_int8(card) else (False,):
        _launch(kernel, grid, *tensors, *arguments, *constants, int8, num_warps=own.warps, num_stages=own.stages)


def _query_tile(q: Tensor) -> int:
    return tiles.for_sparse(devices.describe(q.device)).queries


def attend_densely(heads: Heads) -> None:
    queries, all_tiles = heads.q.shape[1], _tiles(heads.k.shape[1], False)[1]
    for some in head_chunks(len(heads.q), _DENSE_BYTES // _table_bytes(heads.k, False)):
        chunk = Heads(heads.q[some], heads.k[some], heads.v[some], heads.out[some], scale=heads.scale)
        grid = -(-queries // _query_tile(heads.q)), len(chunk.q)
        table = _pack(chunk, None, None, _DENSE_ROUNDING)
        _in_each_precision(attending_kernels.attend_densely, grid, chunk, *table, queries, all_tiles)
        del table  # before the next chunk's is made


def _ordered(heads: Heads, of_q: Order) -> tuple[Any, ...]:
    return *_rows(heads.q), of_q.tokens, heads.q.shape[1], of_q.block, float(heads.scale)


def _split_results(heads: Heads, rows: int, tile: int) -> tuple[tuple[int, int, int], Tensor, Tensor]:
    """The grid for so many rows of each head, and room for each split's outputs and logarithms of its weights' sums."""
    (count, keys, size), row_tiles = heads.v.shape, -(-rows // tile)
    splits = max(1, min(_SPLIT_PROGRAMS // (count * row_tiles), keys // _FEWEST_SPLIT_KEYS))
    return (
        (row_tiles, splits, count),
        _floats(heads.v, splits, count, rows, size),
        _floats(heads.v, splits, count, rows),
    )


def _join(parts: Tensor, log_sums: Tensor, out: Tensor, probed: tuple[Any, ...] = (None,) * 4) -> None:
    """`probed` has a probe's pooled shares, its indices, the order, and where the shares go."""
    splits, count, rows, _ = parts.shape
    grid, sizes = (-(-rows // correcting_kernels.JOINED_ROWS.value), count), (rows, splits, out.shape[1], *_widths(out))
    _launch(correcting_kernels.join_splits, grid, parts, log_sums, *probed[:3], *_rows(out), probed[3], *sizes)


class TritonStages:
    regrouping_bytes: ClassVar[int] = FEATURES + 16

    def query_block(self, queries: int, keys: int) -> int:
        return stages.query_block(queries, keys)

    def head_bytes(self, heads: Heads) -> int:
        queries, keys = heads.q.shape[1], heads.k.shape[1]
        key_tiles, all_tiles = _tiles(keys, True)
        scores = -(-queries // self.query_block(queries, keys)) * (all_tiles - key_tiles) * _TILE * 6
        return _table_bytes(heads.k, True) + scores + 24 * queries + 2**19

    def whiten(self, gram: Tensor) -> Tensor:
        roots = _floats(gram, *gram.shape)
        _launch(regrouping_kernels.whiten, (len(gram),), gram.contiguous(), roots)
        return roots

    def project(self, tokens: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
        count, length, _ = tokens.shape
        features = tokens.new_empty(count, length, FEATURES, dtype=torch.int8)
        buckets = tokens.new_empty(count, length, dtype=torch.uint8)
        arguments = *_rows(tokens), length, *projection, features, buckets, *_widths(tokens), 128
        _launch(regrouping_kernels.project, (-(-length // 128), count), *arguments, num_warps=8, num_stages=2)
        return features, buckets

    def split_off_outliers(self, buckets: Tensor, block: int) -> Order:
        count, length = buckets.shape
        tokens, inliers = (buckets.new_empty(count, columns, dtype=torch.int32) for columns in (length, 1))
        _launch(
            regrouping_kernels.split_off_outliers, (count,), buckets, tokens, inliers, length, block, 2048, num_warps=8
        )
        return Order(tokens, inliers, block)

    def split_in_two(self, features: Tensor, order: Order, size: int) -> Order:
        count, length = order.tokens.shape
        tokens, scratch = torch.empty_like(order.tokens), torch.empty_like(order.tokens, dtype=torch.uint8)
        tile, scan, warps = (512, 2048, 8) if size >= 2048 else (128, 128, 4)
        arguments = features, order.tokens, tokens, order.inliers, scratch, length, size, tile, scan
        _launch(regrouping_kernels.split_in_two, (-(-length // size), count), *arguments, num_warps=warps)
        return order._replace(tokens=tokens)

    def centre(self, heads: Heads, of_q: Order) -> tuple[Tensor, Tensor]:
        count, queries, size = heads.q.shape
        centres, distances = _floats(heads.q, count, -(-queries // of_q.block), size), _floats(heads.q, count, queries)
        arguments = *_ordered(heads, of_q), of_q.inliers, centres, distances, *_widths(heads.q)
        _launch(scoring_kernels.centre, (centres.shape[1], count), *arguments)
        return centres, distances

    def score_blocks(self, heads: Heads, of_q: Order, of_k: Order, rounding: float) -> Blocks:
        (count, keys, _), widths = heads.k.shape, _widths(heads.q)
        (key_tiles, all_tiles), whole = _tiles(keys, True), keys // KEY_BLOCK
        block_stats = _floats(heads.k, count, 3, (all_tiles - key_tiles) * _TILE)
        table = _pack(heads, of_k.tokens, block_stats, rounding)
        centres, distances = self.centre(heads, of_q)
        blocks, packed_keys = centres.shape[1], (table.packed_k, *table[2:])
        mass, importance = (
            centres.new_empty(count, blocks, block_stats.shape[2], dtype=torch.float16) for _ in range(2)
        )
        grid = -(-blocks // _TILE), all_tiles - key_tiles, count
        _launch(scoring_kernels.weigh, grid, centres, *packed_keys, mass, blocks, whole, all_tiles, *widths)
        tensors = *_ordered(heads, of_q), *packed_keys, mass, block_stats, distances, importance
        _launch(scoring_kernels.score, (blocks, count), *tensors, whole, key_tiles, all_tiles, *widths, num_stages=2)
        norm_limit = block_stats[:, packing_kernels.NORM_LIMIT.value].amax(1, keepdim=True)
        packed = _Packed(table, block_stats, mass, importance)
        return Blocks(of_q, of_k, importance[..., :whole], distances, norm_limit=norm_limit, packed=packed)

    def probe(self, heads: Heads, blocks: Blocks, thresholds: Tensor, indices: Tensor, stats: RowStats) -> None:
        (table, _, mass, importance), of_q = blocks.packed, blocks.of_q
        grid, parts, log_sums = _split_results(heads, indices.shape[1], _TILE)
        shares, sizes = torch.empty_like(log_sums), (*_tiles(heads.k.shape[1], True), *_widths(heads.q), _TILE)
        inputs = (
            *_ordered(heads, of_q),
            *table,
            mass,
            importance,
            thresholds,
            of_q.inliers,
            blocks.of_k.inliers,
            indices,
        )
        warps = _widths(heads.q)[1] // 16  # fewer would spill, and Triton 3.2 miscompiles more
        _launch(attending_kernels.probe, grid, *inputs, parts, log_sums, shares, *sizes, num_warps=warps, num_stages=2)
        _join(parts, log_sums, heads.out, (shares, indices, of_q.tokens, stats.pooled))

    def attend(self, heads: Heads, blocks: Blocks, thresholds: Tensor, active: Tensor, stats: RowStats) -> Tensor:
        (table, block_stats, mass, importance), of_q, keys = blocks.packed, blocks.of_q, heads.k.shape[1]
        (count, query_blocks, _), tile_counts = mass.shape, _tiles(keys, True)
        lists = mass.new_empty(count, query_blocks, 2 * tile_counts[0], dtype=torch.int16)
        counts, length_classes = (mass.new_empty(count, query_blocks, dtype=torch.int32) for _ in range(2))
        tensors = mass, importance, thresholds, of_q.inliers, blocks.of_k.inliers, lists, counts, length_classes
        _launch(scoring_kernels.list_blocks, (query_blocks, count), *tensors, of_q.block, keys, *tile_counts, 512)
        schedule = length_classes.flatten().argsort(descending=True, stable=True)
        inputs = *table, of_q.tokens, schedule, lists, counts, mass, block_stats, blocks.distances, active
        grid = (len(schedule) * of_q.block // _query_tile(heads.q),)
        _in_each_precision(
            attending_kernels.attend, grid, heads, *inputs, *stats, heads.q.shape[1], of_q.block, *tile_counts
        )
        return counts

    def attend_rows(self, heads: Heads, rows: Tensor, counts: Tensor | None = None) -> Tensor:
        tile = _query_tile(heads.q)
        grid, parts, log_sums = _split_results(heads, rows.shape[1], tile)
        tensors = *_rows(heads.q), *_rows(heads.k), *_rows(heads.v), rows, counts, parts, log_sums
        sizes = rows.shape[1], heads.k.shape[1], float(heads.scale), *_widths(heads.q), tile, 32
        _launch(correcting_kernels.attend_rows, grid, *tensors, *sizes, num_warps=8, num_stages=3)
        _join(parts, log_sums, exact := torch.empty_like(parts[0]))
        return exact

    def fit(self, heads: Heads, regrouping: Regrouping, stats: RowStats, sample: Sample, budget: float) -> Fit:
        (count, queries, size), rows = heads.q.shape, sample.rows.shape[1]
        fit = Fit(_floats(heads.q, count, FEATURES, size), _floats(heads.q, count, rows), _floats(heads.q, count, 3))
        tensors = *_rows(heads.q), *_rows(heads.out), *regrouping.projection[:3], *stats, *sample, *fit
        arguments = *tensors, regrouping.of_q.inliers, queries, float(budget), *_widths(heads.q)
        _launch(correcting_kernels.fit, (count,), *arguments, num_warps=8, num_stages=1)
        return fit

    def correct(self, heads: Heads, correction: Correction, budget: float, target: Tensor, redo: Tensor) -> None:
        (count, queries, _), (projection, stats, sample, fit, norm_limit) = heads.q.shape, correction
        tokens = *_rows(heads.q), *_rows(heads.out), *_rows(target)
        tensors = *tokens, *projection[:3], *stats, *sample[:2], *fit, norm_limit, redo
        sizes = queries, float(budget), torch.finfo(target.dtype).max, *_widths(heads.q)
        _launch(correcting_kernels.correct, (-(-queries // STRETCH), count), *tensors, *sizes, num_warps=8)
