"""The strategies that run a Layout on a backend: dense, split, trim, varlen and fused."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import chunked
from ..backends.base import Backend, Packing
from ..call import Call
from ..masks.layout import Block, Layout, Tokens, count, positions
from ..routing.offers import Route
from . import block_sparse, launch

WORKSPACE_BYTES = 2**28  # gathers, casts and padding are made for as many heads at a time as fit in this
_TILE_QUERIES = 1024
_MOST_KEY_COPIES = 4  # of k and v, in one varlen launch


def run(route: Route, call: Call, layout: Layout) -> Tensor:
    if route.strategy in ("gather", "blocks"):
        if layout.pattern is not None:
            return block_sparse.run(route, call, layout.pattern)
        route = route._replace(strategy="fused" if route.backend.fused else "dense")  # a slice that hides nothing
    if layout.form == "none" and call.mask is not None:
        call = replace(call, mask=None)
    q, size = call.q, call.v.shape[3]
    heads = q.shape[1]
    step = _heads_at_once(route, call, layout)
    if step < heads:
        out = launch.new_output(q, size)
        for start in range(0, heads, step):
            some = slice(start, start + step)
            out[:, some] = _run_part(route, call.part(slice(None), some), layout)
        return out
    out = _run_part(route, call, layout)
    like_q = out.transpose(1, 2).is_contiguous() if launch.token_major(q) else out.is_contiguous() or q.is_cuda
    return out if like_q and out.dtype == q.dtype else launch.new_output(q, size).copy_(out)


def _heads_at_once(route: Route, call: Call, layout: Layout) -> int:
    backend, (batch, heads, queries, size), keys = route.backend, call.q.shape, call.k.shape[2]
    if route.strategy == "fused" and route.cast is None:
        return heads
    limit = min(
        backend.max_grid,
        backend.max_scores // (queries * keys),
        backend.max_offset // (max(queries, keys) * size),
    )
    if route.strategy == "varlen" and layout.blocks:  # blocks that share keys each get a copy of them
        keys = max(keys, *(count(pack.keys) // batch for pack in _packs(backend, call, layout)))
        limit = min(limit, backend.max_offset // (batch * max(queries, keys) * size))
    per_head = 2 * batch * (queries + keys) * size * (route.cast or call.q.dtype).itemsize
    if per_head * heads > WORKSPACE_BYTES and _copies(route, call, layout):
        limit = min(limit, WORKSPACE_BYTES // per_head)
    return heads if limit >= heads else call.head_step(limit)


def _copies(route: Route, call: Call, layout: Layout) -> bool:
    if route.cast or any(launch.needs_copy(route.backend, tensor) for tensor in (call.q, call.k, call.v)):
        return True
    if call.k.shape[1] != call.q.shape[1] and "gqa" not in route.backend.features:
        return True
    if route.strategy == "varlen":
        return not all(isinstance(rows, slice) for pack in _packs(route.backend, call, layout) for rows in pack[:2])
    return route.strategy == "split" and layout.derived(("copies", call.q.is_cpu), lambda: _split_copies(call, layout))


def _split_copies(call: Call, layout: Layout) -> bool:
    """Whether splitting gathers tokens, or holds a large piece beside the output. A CPU's pieces are tiles."""
    if any(isinstance(block.queries, Tensor) or isinstance(block.keys, Tensor) for block in layout.blocks):
        return True
    return 1 < len(layout.blocks) < 8 and not call.q.is_cpu


def _run_part(route: Route, call: Call, layout: Layout) -> Tensor:
    backend, dtype, size = route.backend, route.cast or call.q.dtype, call.v.shape[3]
    if route.strategy == "fused":
        assert backend.fused is not None
        call = replace(call, q=call.q.to(dtype), k=call.k.to(dtype), v=call.v.to(dtype))
        out = launch.new_output(call.q, size)
        if layout.whole or layout.blocks:
            backend.fused(call, layout, out)
        return _fill_dead(call, layout, out)
    q, k, v = (launch.fit(backend, tensor, dtype, call.q.shape[1]) for tensor in (call.q, call.k, call.v))
    call = Call(q, k, v, call.mask, call.options)
    if layout.whole:
        out = launch.dense(backend, q, k, v, call.mask, call.options)
    else:
        out = {"split": _split, "trim": _trim, "varlen": _varlen}[route.strategy](backend, call, layout)
    return out if out.shape[3] == size else out[..., :size]


def _take(tensor: Tensor, items: slice, tokens: Tokens) -> Tensor:
    if isinstance(tokens, slice):
        return tensor[items, :, tokens]
    if launch.token_major(tensor):  # whole tokens are then single runs of memory
        return tensor[items].transpose(1, 2).index_select(1, tokens).transpose(1, 2)
    return tensor[items].index_select(2, tokens)


def _put(out: Tensor, block: Block, piece: Tensor) -> None:
    if isinstance(block.queries, slice):
        out[block.items, :, block.queries] = piece
    else:
        out[block.items].transpose(1, 2)[:, block.queries] = piece.transpose(1, 2)


def _fill_dead(call: Call, layout: Layout, out: Tensor) -> Tensor:
    for block in layout.dead:
        q = _take(call.q, block.items, block.queries)
        k, v = _take(call.k, block.items, block.keys), _take(call.v, block.items, block.keys)
        if block.bias is None:
            # Zeros, as sums over nothing: the backward pass then reaches q, k and v.
            piece = (q[..., :0].sum(-1, keepdim=True) + k.sum() + v.sum()).expand(-1, -1, -1, out.shape[3])
        else:
            # A fused kernel's log-sum-exp is lost beside such values, and its gradients with it.
            k, v = (launch.fit(chunked.BACKEND, tensor, q.dtype, q.shape[1]) for tensor in (k, v))
            piece = launch.dense(chunked.BACKEND, q, k, v, block.bias, call.options)
        _put(out, block, piece)
    return out


def _trim(backend: Backend, call: Call, layout: Layout) -> Tensor:
    """One launch over the range of keys that any item keeps, with what is left of the mask."""

    def kept_range() -> slice:
        if layout.dead:
            return slice(None)
        ends = [positions(block.keys, call.q.device)[[0, -1]] for block in layout.blocks]
        first, last = torch.stack(torch.stack(ends).aminmax()).tolist()
        return slice(first, last + 1)

    assert call.mask is not None
    kept = layout.derived("kept range", kept_range)
    mask = call.mask.expand(-1, -1, -1, call.k.shape[2])[..., kept]
    return launch.dense(backend, call.q, call.k[:, :, kept], call.v[:, :, kept], mask, call.options)


def _cuts(blocks: Sequence[Block], tokens: list[Tokens], length: int) -> list[int] | None:
    """Sizes of gap, block, gap, ..., gap, where the blocks are rising ranges of the same items."""
    spans = [span for span in tokens if isinstance(span, slice)]
    if not spans or len(spans) < len(tokens) or any(block.items != blocks[0].items for block in blocks):
        return None
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), length]
    sizes = [stop - start for start, stop in pairwise(edges)]
    return sizes if min(sizes) >= 0 else None


def _pieces(tensor: Tensor, layout: Layout, side: str) -> Iterable[Tensor]:
    """Each block's queries or keys. One split costs less than many slices, above all in the backward pass."""
    blocks = layout.blocks
    sizes = layout.derived(side, lambda: _cuts(blocks, [getattr(b, side) for b in blocks], tensor.shape[2]))
    if sizes is None:
        return (_take(tensor, block.items, getattr(block, side)) for block in blocks)
    if any(sizes[::2]):
        return tensor[blocks[0].items].split(sizes, 2)[1::2]
    return tensor[blocks[0].items].split(sizes[1::2], 2)


def _equal_sequences(call: Call, layout: Layout) -> bool:
    """Whether the blocks are a batch in all but name."""
    total = len(layout.blocks)
    if total < 2 or call.q.shape[0] > 1 or call.q.shape[2] % total or call.k.shape[2] % total:
        return False
    queries, keys = call.q.shape[2] // total, call.k.shape[2] // total
    return all(
        isinstance(block.queries, slice)
        and isinstance(block.keys, slice)
        and block.bias is None
        and block.queries == slice(index * queries, (index + 1) * queries)
        and block.keys == slice(index * keys, (index + 1) * keys)
        for index, block in enumerate(layout.blocks)
    )


def _split(backend: Backend, call: Call, layout: Layout) -> Tensor:
    """One dense launch a block."""
    blocks, options, training = layout.blocks, call.options, call.needs_grad
    if layout.derived("equal", lambda: _equal_sequences(call, layout)):
        q, k, v = (x[0].unflatten(1, (len(blocks), -1)).transpose(0, 1) for x in (call.q, call.k, call.v))
        return launch.dense(backend, q, k, v, None, options).transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)
    lone_key_is_the_answer = len(blocks) > 1 and not (training or options.dropout or options.window)

    def attend(block: Block, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if k.shape[2] == 1 and lone_key_is_the_answer and block.bias is None and k.shape[1] == q.shape[1]:
            return v.expand(-1, -1, q.shape[2], -1)
        return launch.dense(backend, q, k, v, block.bias, options)

    keys, values = _pieces(call.k, layout, "keys"), _pieces(call.v, layout, "keys")
    queries = _pieces(call.q, layout, "queries")
    results = map(attend, blocks, queries, keys, values)
    if len(blocks) == 1 and not layout.dead:
        return next(results)
    in_order = isinstance(queries, tuple) and not layout.dead
    if in_order and training:
        return torch.cat([piece.transpose(1, 2) for piece in results], 1).transpose(1, 2)
    out = launch.new_output(call.q, call.v.shape[3])
    if in_order and call.q.shape[2] < len(blocks) * _TILE_QUERIES:
        for target in _pieces(out, layout, "queries"):
            target.copy_(next(results))
        return out
    tiled = call.q.is_cpu and not (training or options.window)
    for whole, k, v in zip(blocks, keys, values, strict=True):
        for block in _query_tiles(whole) if tiled else (whole,):
            _put(out, block, attend(block, _take(call.q, block.items, block.queries), k, v))
    return _fill_dead(call, layout, out)


def _query_tiles(block: Block) -> Iterable[Block]:
    """A small piece is still in the CPU's cache when it is copied, and needs no fresh pages."""
    total, queries = count(block.queries), block.queries
    tiles = max(1, total // _TILE_QUERIES)
    for start, stop in pairwise(total * tile // tiles for tile in range(tiles + 1)):
        if isinstance(queries, slice):
            yield block._replace(queries=slice(queries.start + start, queries.start + stop))
        else:
            yield block._replace(queries=queries[start:stop])


class _Pack(NamedTuple):
    queries: Tokens  # rows of the tensor seen as [batch * tokens, heads, size]
    keys: Tokens
    packing: Packing


def _launches(
    sequences: list[tuple[int, Block]], most_sequences: int, most_keys: int
) -> Iterable[list[tuple[int, Block]]]:
    start = keys = 0
    for index, (_, block) in enumerate(sequences):
        keys += count(block.keys)
        if index - start == most_sequences or keys > most_keys:
            yield sequences[start:index]
            start, keys = index, count(block.keys)
    if sequences:
        yield sequences[start:]


def _packs(backend: Backend, call: Call, layout: Layout) -> list[_Pack]:
    device = call.q.device

    def rows(parts: list[tuple[int, Tokens]], length: int) -> tuple[Tokens, Tensor, tuple[int, ...]]:
        lengths = tuple(count(tokens) for _, tokens in parts)
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        starts = [item * length + tokens.start for item, tokens in parts if isinstance(tokens, slice)]
        if starts and starts == list(accumulate(lengths[:-1], initial=starts[0])):
            return slice(starts[0], starts[0] + sum(lengths)), offsets, lengths
        return (
            torch.cat([positions(tokens, device) + item * length for item, tokens in parts]),
            offsets,
            lengths,
        )

    def build() -> list[_Pack]:
        sequences = [(item, b) for b in layout.blocks for item in range(b.items.start, b.items.stop)]
        sequences.sort(key=lambda sequence: sequence[0])
        packs = []
        for some in _launches(sequences, backend.max_grid, _MOST_KEY_COPIES * call.k.shape[0] * call.k.shape[2]):
            queries, cu_q, lengths_q = rows([(item, b.queries) for item, b in some], call.q.shape[2])
            keys, cu_k, lengths_k = rows([(item, b.keys) for item, b in some], call.k.shape[2])
            packing = Packing(cu_q, cu_k, lengths_q, lengths_k, max(lengths_q), max(lengths_k))
            packs.append(_Pack(queries, keys, packing))
        return packs

    return layout.derived(("packs", backend.max_grid, device), build)


def _varlen(backend: Backend, call: Call, layout: Layout) -> Tensor:
    """One launch for all blocks, packed end to end."""
    assert backend.varlen is not None
    batch, heads, queries, _ = call.q.shape
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (call.q, call.k, call.v))
    out = None
    for pack in _packs(backend, call, layout):
        piece = backend.varlen(q[pack.queries], k[pack.keys], v[pack.keys], pack.packing, call.options)
        if len(piece) == len(q) and isinstance(pack.queries, slice):
            return piece.unflatten(0, (batch, queries)).transpose(1, 2)
        out = q.new_empty(len(q), heads, v.shape[2]) if out is None else out
        out[pack.queries] = piece
    out = q.new_empty(len(q), heads, v.shape[2]) if out is None else out
    return _fill_dead(call, layout, out.unflatten(0, (batch, queries)).transpose(1, 2))
