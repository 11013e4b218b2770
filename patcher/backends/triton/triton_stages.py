"""Launches the stages of sparse attention, and dense int8 attention, which is two of them with full lists."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import device as devices
from ..stages import FEATURES, KEY_BLOCK, Heads, Order, Projection, Rated
from . import packed, rating_kernels, regrouping_kernels, tiles
from .launch import VECTOR, in_vectors

_TILE = 64
_PROBE_PROGRAMS = 256  # enough to fill a card
_DENSE_ROUNDING = 0.05  # in a score. The output errs by less, so that it keeps fast precision's default budget.
_DENSE_BYTES = 2**27


class Table(NamedTuple):
    """As `packed.py` describes it."""

    k8: Tensor
    k16: Tensor
    steps: Tensor
    values: Tensor
    units: Tensor
    spoilt: Tensor


def _rows(tokens: Tensor) -> tuple[Tensor, int, int]:
    tokens = in_vectors(tokens[None])[0]
    return tokens, tokens.stride(0) // VECTOR, tokens.stride(1) // VECTOR


def _widths(tokens: Tensor) -> tuple[int, int]:
    """The head size, and the power of two that holds it. int8 products need 32."""
    return tokens.shape[2], max(32, 1 << (tokens.shape[2] - 1).bit_length())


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


def _pack(heads: Heads, order: Tensor | None, rounding: float) -> tuple[Table, Tensor | None]:
    """The table, and with an order, the spread of each block's values."""
    (count, keys, _), widths, k = heads.k.shape, _widths(heads.k), heads.k
    key_tiles, all_tiles = _tiles(keys, order is not None)
    k16, values = (k.new_empty(count, all_tiles * _TILE, widths[1], dtype=torch.float16) for _ in range(2))
    units, spoilt, means = _floats(k, count), k.new_empty(count, dtype=torch.int32), _floats(k, count, widths[1])
    table = Table(k16.view(torch.int8), k16, _floats(k, count, all_tiles * _TILE), values, units, spoilt)
    programs = max(2 * key_tiles, (all_tiles - key_tiles) * _TILE)
    spreads = None if order is None else _floats(k, count, programs)
    tolerance = rounding if tiles.has_fast_int8(devices.describe(k.device)) else -1.0
    q_rows, k_rows, v_rows = map(_rows, heads[:3])
    _launch(
        packed.survey, (count,), *q_rows, *k_rows, *v_rows, heads.q.shape[1], keys, float(heads.scale), tolerance,
        means, units, spoilt, *widths, num_warps=8,
    )  # fmt: skip
    _launch(
        packed.pack,
        (programs, count),
        *k_rows,
        *v_rows,
        order,
        means,
        spreads,
        *table,
        keys,
        key_tiles,
        all_tiles,
        *widths,
    )
    return table, spreads


def _attend(heads: Heads, table: Table, lists: tuple[Tensor | None, ...], query_block: int) -> None:
    (count, queries, _), card = heads.q.shape, devices.describe(heads.q.device)
    own = tiles.for_sparse(card)
    for int8 in (True, False) if tiles.has_fast_int8(card) else (False,):
        _launch(
            packed.attend, (-(-queries // own.queries), count), *_rows(heads.q), *_rows(heads.out), *table, *lists,
            queries, query_block, *_tiles(heads.k.shape[1], bool(query_block)), float(heads.scale), *_widths(heads.q),
            own.queries, int8, tiles.has_fast_half_sums(card), num_warps=own.warps, num_stages=own.stages,
        )  # fmt: skip


def attend_densely(heads: Heads) -> None:
    step = max(1, _DENSE_BYTES // (4 * heads.k.shape[1] * _widths(heads.k)[1]))
    for first in range(0, len(heads.q), step):
        q, k, v, out = (x[first : first + step] for x in heads[:4])
        some = Heads(q, k, v, out, heads.scale)
        _attend(some, _pack(some, None, _DENSE_ROUNDING)[0], (None,) * 5, 0)


class TritonStages:
    def query_block(self, queries: int) -> int:
        return 256 if queries >= 16384 else 128

    def head_bytes(self, heads: Heads) -> int:
        key_tiles, all_tiles = _tiles(heads.k.shape[1], True)
        ratings = -(-heads.q.shape[1] // self.query_block(heads.q.shape[1])) * (all_tiles - key_tiles) * _TILE * 8
        return ratings + all_tiles * _TILE * (_widths(heads.k)[1] + 1) * 4

    def whiten(self, gram: Tensor) -> Tensor:
        roots = _floats(gram, *gram.shape)
        _launch(regrouping_kernels.whiten, (len(gram),), gram.contiguous(), roots)
        return roots

    def project(self, tokens: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
        count, length, _ = tokens.shape
        features = tokens.new_empty(count, length, FEATURES, dtype=torch.float16)
        buckets = tokens.new_empty(count, length, dtype=torch.uint8)
        _launch(
            regrouping_kernels.project, (-(-length // 128), count), *_rows(tokens), length, *projection, features,
            buckets, *_widths(tokens), 128, num_warps=8, num_stages=2,
        )  # fmt: skip
        return features, buckets

    def split(self, buckets: Tensor, block: int) -> Order:
        count, length = buckets.shape
        tokens, usual = (buckets.new_empty(count, columns, dtype=torch.int32) for columns in (length, 1))
        _launch(regrouping_kernels.split, (count,), buckets, tokens, usual, length, block, 2048, num_warps=8)
        return Order(tokens, usual, block)

    def halve(self, features: Tensor, order: Order, size: int) -> Order:
        count, length = order.tokens.shape
        tokens, scratch = torch.empty_like(order.tokens), torch.empty_like(order.tokens, dtype=torch.uint8)
        tile, scan, warps = (512, 2048, 8) if size >= 2048 else (128, 128, 4)
        _launch(
            regrouping_kernels.halve, (-(-length // size), count), features, order.tokens, tokens, order.usual, scratch,
            length, size, tile, scan, num_warps=warps,
        )  # fmt: skip
        return order._replace(tokens=tokens)

    def stray(self, features: Tensor, order: Order) -> Tensor:
        count, length = order.tokens.shape
        found = _floats(features, count, length)
        _launch(
            regrouping_kernels.stray,
            (-(-length // order.block), count),
            features,
            *order[:2],
            found,
            length,
            order.block,
        )
        return found

    def rate(self, heads: Heads, of_q: Order, of_k: Order, rounding: float) -> Rated:
        (count, queries, _), keys, widths = heads.q.shape, heads.k.shape[1], _widths(heads.q)
        table, spreads = _pack(heads, of_k.tokens, rounding)
        (key_tiles, all_tiles), blocks = _tiles(keys, True), -(-queries // of_q.block)
        centres, ordered = _floats(heads.q, count, blocks, widths[1]), _ordered(heads, of_q)
        mass, importance = (table.values.new_empty(count, blocks, (all_tiles - key_tiles) * _TILE) for _ in range(2))
        _launch(rating_kernels.find_centres, (blocks, count), *ordered, centres, *widths)
        _launch(
            rating_kernels.weigh, (-(-blocks // _TILE), all_tiles - key_tiles, count), centres, *table[:3],
            table.spoilt, mass, blocks, keys // KEY_BLOCK, all_tiles, widths[1],
        )  # fmt: skip
        _launch(
            rating_kernels.rate, (blocks, count), *ordered, *table[:3], table.spoilt, mass, spreads, importance,
            key_tiles, all_tiles, *widths, num_stages=2,
        )  # fmt: skip
        return Rated(importance[..., : keys // KEY_BLOCK], (table, mass, importance))

    def probe(self, heads: Heads, of_q: Order, of_k: Order, rated: Rated, levels: Tensor, places: Tensor) -> Tensor:
        (count, rows), (table, *ratings) = places.shape, rated.packed
        splits = max(1, min(_PROBE_PROGRAMS // (count * rows // _TILE), heads.k.shape[1] // 1024))
        out, log_sums = (_floats(places, splits, count, rows, size) for size in (heads.v.shape[2], 1))
        _launch(
            rating_kernels.probe, (rows // _TILE, splits, count), *_ordered(heads, of_q), *table, *ratings, levels,
            of_q.usual, of_k.usual, places, out, log_sums, *_tiles(heads.k.shape[1], True), *_widths(heads.q),
            num_stages=2,
        )  # fmt: skip
        return out.mul_(log_sums.softmax(0)).sum(0)

    def attend(
        self, heads: Heads, of_q: Order, of_k: Order, rated: Rated, levels: Tensor, active: Tensor, counts: Tensor
    ) -> None:
        (table, mass, importance), keys = rated.packed, heads.k.shape[1]
        lists = counts.new_empty(*counts.shape, 2 * _tiles(keys, True)[0])
        _launch(
            rating_kernels.list_blocks, tuple(reversed(counts.shape)), mass, importance, levels, of_q.usual, of_k.usual,
            lists, counts, of_q.block, keys, *_tiles(keys, True), 512,
        )  # fmt: skip
        _attend(heads, table, (of_q.tokens, lists, counts, mass, active), of_q.block)

    def correct(self, heads: Heads, of_q: Order, projection: Projection, weights: Tensor) -> Tensor:
        count, queries, _ = heads.q.shape
        totals = _floats(weights, count, -(-queries // _TILE))
        _launch(
            regrouping_kernels.correct, (totals.shape[1], count), *_rows(heads.q), *_rows(heads.out), *of_q[:2],
            queries, *projection[:3], weights, totals, *_widths(heads.q), _TILE, num_warps=8,
        )  # fmt: skip
        return totals.sum(1, keepdim=True)


def _ordered(heads: Heads, of_q: Order) -> tuple[Any, ...]:
    return *_rows(heads.q), of_q.tokens, heads.q.shape[1], of_q.block, float(heads.scale)
