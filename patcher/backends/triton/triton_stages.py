"""Launches the stages of sparse attention, and dense int8 attention, which shares their packing."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ... import device as devices
from ...call import cdiv, head_chunks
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
_PROJECTED_TOKENS = 128  # in one program
_LONG_SCAN = 2048  # tokens that a program sorts at a time
_SPLIT_PROGRAMS, _FEWEST_SPLIT_KEYS = 128, 1024  # a few rows fill the card when their keys are split
_DENSE_ROUNDING = 0.02  # of the output, so that it keeps fast precision's default budget
_DENSE_BYTES = 2**27


class Table(NamedTuple):
    """As `packing_kernels.py` describes it."""

    packed_k: Tensor  # int8 [heads, rows, 2 x width]
    packed_v: Tensor  # int8 [heads, rows x width]
    scales: Tensor  # [heads, 2, rows]
    channels: Tensor  # [heads, 4, width]
    in_half: Tensor  # int32 [heads]


class _Packed(NamedTuple):
    table: Table
    block_stats: Tensor  # [heads, 3, key blocks]
    mass: Tensor
    importance: Tensor  # filled up to whole tiles


def _strided(**tensors: Tensor) -> dict[str, Any]:
    """A kernel's arguments for tensors of [heads, tokens, size]: `q`, and its strides `q_head` and `q_token`."""
    arguments: dict[str, Any] = {}
    for name, given in tensors.items():
        tensor = in_vectors(given[None])[0]
        head, token, _ = tensor.stride()
        arguments |= {name: tensor, f"{name}_head": head // VECTOR, f"{name}_token": token // VECTOR}
    return arguments


def _width(tokens: Tensor) -> int:
    """The power of two that holds a head. Triton 3.2 gets int8 products wrong that are narrower than 64."""
    return max(64, 1 << (tokens.shape[2] - 1).bit_length())


def _head_size(tokens: Tensor) -> dict[str, int]:
    return {"HEAD": tokens.shape[2], "WIDTH": _width(tokens)}


def _tile_counts(keys: int, pooled: bool) -> tuple[int, int]:
    """A table's tiles of keys, and all its tiles."""
    if not pooled:
        return cdiv(keys, _TILE), cdiv(keys, _TILE)
    key_tiles = cdiv(keys + KEY_BLOCK, _TILE)  # a block of padding ends each list of odd length
    return key_tiles, key_tiles + cdiv(key_tiles * _TILE // KEY_BLOCK, _TILE)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _launch(kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
    first = arguments[kernel.arg_names[0]]
    with torch.cuda.device_of(first):  # Triton launches on the current device
        kernel[grid](**tiles.launch_options(devices.describe(first.device), arguments))


def _table_bytes(k: Tensor, pooled: bool) -> int:
    _, all_tiles = _tile_counts(k.shape[1], pooled)
    return all_tiles * _TILE * (3 * _width(k) + 8)


def _pack(heads: Heads, order: Tensor | None, block_stats: Tensor | None, rounding: float) -> Table:
    k, width = heads.k, _width(heads.k)
    count, keys, _ = k.shape
    key_tiles, all_tiles = _tile_counts(keys, pooled=order is not None)
    table = Table(
        packed_k=k.new_empty(count, all_tiles * _TILE, 2 * width, dtype=torch.int8),
        packed_v=k.new_empty(count, all_tiles * _TILE * width, dtype=torch.int8),
        scales=_floats(k, count, 2, all_tiles * _TILE),
        channels=_floats(k, count, 4, width),
        in_half=k.new_empty(count, dtype=torch.int32),
    )
    keys_and_values = _strided(k=k, v=heads.v) | _head_size(k) | {"keys": keys}
    _launch(
        packing_kernels.survey,
        (count,),
        **_strided(q=heads.q),
        **keys_and_values,
        queries=heads.q.shape[1],
        scale=float(heads.scale),
        tolerance=rounding if tiles.has_fast_int8(devices.describe(k.device)) else -1.0,
        channels=table.channels,
        in_half=table.in_half,
        num_warps=8,
        num_stages=1,
    )
    _launch(
        packing_kernels.pack,
        (2 * key_tiles if block_stats is None else block_stats.shape[2], count),
        **keys_and_values,
        **table._asdict(),
        order=order,
        block_stats=block_stats,
        key_tiles=key_tiles,
        tiles=all_tiles,
    )
    return table


def _in_each_precision(kernel: Any, grid: tuple[int, ...], heads: Heads, /, **arguments: Any) -> None:
    """Launches an attention kernel for the heads whose keys are in int8, and for the others."""
    card = devices.describe(heads.q.device)
    tile = tiles.for_sparse(card)
    arguments |= _strided(q=heads.q, out=heads.out) | _head_size(heads.q)
    for int8 in (True, False) if tiles.has_fast_int8(card) else (False,):
        _launch(
            kernel,
            grid,
            **arguments,
            queries=heads.q.shape[1],
            scale=float(heads.scale),
            TILE_Q=tile.queries,
            INT8=int8,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _query_tile(q: Tensor) -> int:
    return tiles.for_sparse(devices.describe(q.device)).queries


def attend_densely(heads: Heads) -> None:
    _, all_tiles = _tile_counts(heads.k.shape[1], pooled=False)
    for some in head_chunks(len(heads.q), _DENSE_BYTES // _table_bytes(heads.k, pooled=False)):
        chunk = Heads(heads.q[some], heads.k[some], heads.v[some], heads.out[some], scale=heads.scale)
        grid = cdiv(heads.q.shape[1], _query_tile(heads.q)), len(chunk.q)
        table = _pack(chunk, order=None, block_stats=None, rounding=_DENSE_ROUNDING)
        _in_each_precision(attending_kernels.attend_densely, grid, chunk, **table._asdict(), tiles=all_tiles)
        del table  # before the next chunk's is made


def _ordered_queries(heads: Heads, of_q: Order) -> dict[str, Any]:
    """The arguments of a kernel that reads the queries block by block."""
    sizes = {"queries": heads.q.shape[1], "query_block": of_q.block, **_head_size(heads.q)}
    return {**_strided(q=heads.q), **sizes, "order": of_q.tokens, "scale": float(heads.scale)}


def _normalising(projection: Projection) -> dict[str, Tensor]:
    """The arguments that turn a token into its features."""
    return {"mean": projection.mean, "gain": projection.gain, "matrix": projection.matrix}


def _split_results(heads: Heads, rows: int, tile: int) -> tuple[tuple[int, int, int], Tensor, Tensor]:
    """The grid for so many rows of each head, and room for each split's outputs and logarithms of its weights' sums."""
    count, keys, size = heads.v.shape
    row_tiles = cdiv(rows, tile)
    splits = max(1, min(_SPLIT_PROGRAMS // (count * row_tiles), keys // _FEWEST_SPLIT_KEYS))
    parts, log_sums = _floats(heads.v, splits, count, rows, size), _floats(heads.v, splits, count, rows)
    return (row_tiles, splits, count), parts, log_sums


def _join(parts: Tensor, log_sums: Tensor, out: Tensor, **of_probe: Tensor) -> None:
    """A probe also gives its `shares`, their `indices` in the `order`, and `pooled`, where the shares go."""
    splits, count, rows, _ = parts.shape
    _launch(
        correcting_kernels.join_splits,
        (cdiv(rows, correcting_kernels.JOINED_ROWS.value), count),
        **_strided(out=out),
        **_head_size(out),
        **(of_probe or dict.fromkeys(("shares", "indices", "order", "pooled"))),
        parts=parts,
        log_sums=log_sums,
        sampled=rows,
        splits=splits,
        queries=out.shape[1],
    )


class TritonStages:
    regrouping_bytes: ClassVar[int] = FEATURES + 16

    def query_block(self, queries: int, keys: int) -> int:
        return stages.query_block(queries, keys)

    def head_bytes(self, heads: Heads) -> int:
        queries, keys = heads.q.shape[1], heads.k.shape[1]
        key_tiles, all_tiles = _tile_counts(keys, pooled=True)
        block_pairs = cdiv(queries, self.query_block(queries, keys)) * (all_tiles - key_tiles) * _TILE
        # A pair has a mass, an importance and a place in a list, of 2 bytes each.
        return _table_bytes(heads.k, pooled=True) + 6 * block_pairs + 24 * queries + 2**19

    def whiten(self, gram: Tensor) -> Tensor:
        roots = _floats(gram, *gram.shape)
        _launch(regrouping_kernels.whiten, (len(gram),), grams=gram.contiguous(), roots=roots)
        return roots

    def project(self, tokens: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
        count, length, _ = tokens.shape
        features = tokens.new_empty(count, length, FEATURES, dtype=torch.int8)
        buckets = tokens.new_empty(count, length, dtype=torch.uint8)
        _launch(
            regrouping_kernels.project,
            (cdiv(length, _PROJECTED_TOKENS), count),
            **_strided(x=tokens),
            **_head_size(tokens),
            **projection._asdict(),
            length=length,
            features=features,
            buckets=buckets,
            TILE=_PROJECTED_TOKENS,
            num_warps=8,
            num_stages=2,
        )
        return features, buckets

    def split_off_outliers(self, buckets: Tensor, block: int) -> Order:
        count, length = buckets.shape
        tokens = buckets.new_empty(count, length, dtype=torch.int32)
        inliers = buckets.new_empty(count, 1, dtype=torch.int32)
        _launch(
            regrouping_kernels.split_off_outliers,
            (count,),
            buckets=buckets,
            order=tokens,
            inliers=inliers,
            length=length,
            block=block,
            TILE=_LONG_SCAN,
            num_warps=8,
        )
        return Order(tokens, inliers, block)

    def split_in_two(self, features: Tensor, order: Order, size: int) -> Order:
        count, length = order.tokens.shape
        tokens, is_long = torch.empty_like(order.tokens), size >= _LONG_SCAN
        _launch(
            regrouping_kernels.split_in_two,
            (cdiv(length, size), count),
            features=features,
            source=order.tokens,
            target=tokens,
            inliers=order.inliers,
            buckets=torch.empty_like(tokens, dtype=torch.uint8),
            tokens=length,
            size=size,
            TILE=512 if is_long else 128,
            SCAN=_LONG_SCAN if is_long else 128,
            num_warps=8 if is_long else 4,
        )
        return order._replace(tokens=tokens)

    def centre(self, heads: Heads, of_q: Order) -> tuple[Tensor, Tensor]:
        count, queries, size = heads.q.shape
        blocks = cdiv(queries, of_q.block)
        centres, distances = _floats(heads.q, count, blocks, size), _floats(heads.q, count, queries)
        _launch(
            scoring_kernels.centre,
            (blocks, count),
            **_ordered_queries(heads, of_q),
            inliers=of_q.inliers,
            centres=centres,
            distances=distances,
        )
        return centres, distances

    def score_blocks(self, heads: Heads, of_q: Order, of_k: Order, rounding: float) -> Blocks:
        count, keys, _ = heads.k.shape
        key_tiles, all_tiles = _tile_counts(keys, pooled=True)
        pooled_tiles, whole = all_tiles - key_tiles, keys // KEY_BLOCK
        block_stats = _floats(heads.k, count, 3, pooled_tiles * _TILE)
        table = _pack(heads, of_k.tokens, block_stats, rounding)
        centres, distances = self.centre(heads, of_q)
        query_blocks = centres.shape[1]
        mass = centres.new_empty(count, query_blocks, pooled_tiles * _TILE, dtype=torch.float16)
        importance = torch.empty_like(mass)
        packed_keys = {name: tensor for name, tensor in table._asdict().items() if name != "packed_v"}
        _launch(
            scoring_kernels.weigh,
            (cdiv(query_blocks, _TILE), pooled_tiles, count),
            **packed_keys,
            **_head_size(heads.q),
            centres=centres,
            mass=mass,
            query_blocks=query_blocks,
            whole=whole,
            tiles=all_tiles,
        )
        _launch(
            scoring_kernels.score,
            (query_blocks, count),
            **_ordered_queries(heads, of_q),
            **packed_keys,
            mass=mass,
            block_stats=block_stats,
            distances=distances,
            importance=importance,
            whole=whole,
            key_tiles=key_tiles,
            tiles=all_tiles,
            num_stages=2,
        )
        norm_limit = block_stats[:, packing_kernels.NORM_LIMIT.value].amax(1, keepdim=True)
        packed = _Packed(table, block_stats, mass, importance)
        return Blocks(of_q, of_k, importance[..., :whole], distances, norm_limit=norm_limit, packed=packed)

    def probe(self, heads: Heads, blocks: Blocks, thresholds: Tensor, indices: Tensor, stats: RowStats) -> None:
        packed, of_q = blocks.packed, blocks.of_q
        key_tiles, all_tiles = _tile_counts(heads.k.shape[1], pooled=True)
        grid, parts, log_sums = _split_results(heads, indices.shape[1], _TILE)
        shares = torch.empty_like(log_sums)
        _launch(
            attending_kernels.probe,
            grid,
            **_ordered_queries(heads, of_q),
            **packed.table._asdict(),
            mass=packed.mass,
            importance=packed.importance,
            thresholds=thresholds,
            inliers_q=of_q.inliers,
            inliers_k=blocks.of_k.inliers,
            indices=indices,
            parts=parts,
            log_sums=log_sums,
            shares=shares,
            key_tiles=key_tiles,
            tiles=all_tiles,
            TILE_Q=_TILE,
            num_warps=_width(heads.q) // 16,  # fewer would spill, and Triton 3.2 miscompiles more
            num_stages=2,
        )
        _join(parts, log_sums, heads.out, shares=shares, indices=indices, order=of_q.tokens, pooled=stats.pooled)

    def attend(self, heads: Heads, blocks: Blocks, thresholds: Tensor, active: Tensor, stats: RowStats) -> Tensor:
        """Lists each query block's exact key blocks, then attends, with the longest lists first across all heads."""
        packed, of_q, keys = blocks.packed, blocks.of_q, heads.k.shape[1]
        count, query_blocks, _ = packed.mass.shape
        key_tiles, all_tiles = _tile_counts(keys, pooled=True)
        lists = packed.mass.new_empty(count, query_blocks, 2 * key_tiles, dtype=torch.int16)
        counts = packed.mass.new_empty(count, query_blocks, dtype=torch.int32)
        length_classes = torch.empty_like(counts)
        _launch(
            scoring_kernels.list_blocks,
            (query_blocks, count),
            mass=packed.mass,
            importance=packed.importance,
            thresholds=thresholds,
            inliers_q=of_q.inliers,
            inliers_k=blocks.of_k.inliers,
            lists=lists,
            counts=counts,
            length_classes=length_classes,
            query_block=of_q.block,
            keys=keys,
            key_tiles=key_tiles,
            tiles=all_tiles,
            TILE=512,
        )
        schedule = length_classes.flatten().argsort(descending=True, stable=True)
        _in_each_precision(
            attending_kernels.attend,
            (len(schedule) * of_q.block // _query_tile(heads.q),),
            heads,
            **packed.table._asdict(),
            **stats._asdict(),
            order=of_q.tokens,
            schedule=schedule,
            lists=lists,
            counts=counts,
            mass=packed.mass,
            block_stats=packed.block_stats,
            distances=blocks.distances,
            active=active,
            query_block=of_q.block,
            key_tiles=key_tiles,
            tiles=all_tiles,
        )
        return counts

    def attend_rows(self, heads: Heads, rows: Tensor, counts: Tensor | None = None) -> Tensor:
        tile = _query_tile(heads.q)
        grid, parts, log_sums = _split_results(heads, rows.shape[1], tile)
        _launch(
            correcting_kernels.attend_rows,
            grid,
            **_strided(q=heads.q, k=heads.k, v=heads.v),
            **_head_size(heads.q),
            rows=rows,
            counts=counts,
            parts=parts,
            log_sums=log_sums,
            sampled=rows.shape[1],
            keys=heads.k.shape[1],
            scale=float(heads.scale),
            TILE_Q=tile,
            TILE_K=32,
            num_warps=8,
            num_stages=3,
        )
        exact = torch.empty_like(parts[0])
        _join(parts, log_sums, exact)
        return exact

    def fit(self, heads: Heads, regrouping: Regrouping, stats: RowStats, sample: Sample, budget: float) -> Fit:
        count, queries, size = heads.q.shape
        fit = Fit(
            weights=_floats(heads.q, count, FEATURES, size),
            errors=_floats(heads.q, count, sample.rows.shape[1]),
            estimate=_floats(heads.q, count, 3),
        )
        _launch(
            correcting_kernels.fit,
            (count,),
            **_strided(q=heads.q, out=heads.out),
            **_head_size(heads.q),
            **_normalising(regrouping.projection),
            **stats._asdict(),
            **sample._asdict(),
            **fit._asdict(),
            inliers=regrouping.of_q.inliers,
            queries=queries,
            budget=float(budget),
            num_warps=8,
            num_stages=1,
        )
        return fit

    def correct(self, heads: Heads, correction: Correction, budget: float, target: Tensor, redo: Tensor) -> None:
        count, queries, _ = heads.q.shape
        _launch(
            correcting_kernels.correct,
            (cdiv(queries, STRETCH), count),
            **_strided(q=heads.q, out=heads.out, target=target),
            **_head_size(heads.q),
            **_normalising(correction.projection),
            **correction.stats._asdict(),
            **correction.fit._asdict(),
            rows=correction.sample.rows,
            stands_for=correction.sample.stands_for,
            highest_cutoff=correction.sample.highest_cutoff,
            norm_limit=correction.norm_limit,
            redo=redo,
            queries=queries,
            budget=float(budget),
            largest=torch.finfo(target.dtype).max,
            num_warps=8,
        )
