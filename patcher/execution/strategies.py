"""The strategies that run a Layout on a backend: dense, split, trim, varlen and fused."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, pairwise

import torch
from torch import Tensor

from ..backends import chunked
from ..backends.base import Backend, dtype_name
from ..call import Call, stored
from ..context import Context
from ..device import Device
from ..masks.layout import Block, Layout, count, positions
from ..route import DOWNCAST, RouteOutput
from . import block_sparse, gradients, launch
from .indexing import Index, fill, join, new_output, take, token_major
from .packing import packs

WORKSPACE_BYTES = 2**28  # gathers, casts and padding are made for as many heads at a time as fit in this
_TILE_QUERIES = 1024


@dataclass(frozen=True)
class KernelRoute:
    """A backend, a strategy and perhaps a cast."""

    backend: Backend
    strategy: str
    cast: torch.dtype | None = None

    @cached_property
    def name(self) -> str:
        return "/".join([self.backend.name, self.strategy, *([dtype_name(self.cast)] if self.cast else [])])

    @property
    def family(self) -> str:
        return DOWNCAST if self.cast not in (None, torch.float32) else self.backend.name

    @property
    def exact(self) -> bool:
        return self.backend.exact and self.cast in (None, torch.float32)

    def takes(self, call: Call, layout: Layout, device: Device) -> bool:
        suits, queries = self.backend.suits, call.q.shape[2]
        if suits is None:
            return True
        if layout.whole:
            return suits(device, queries, call.k.shape[2], call.options)
        if self.strategy == "trim":
            return suits(device, queries, count(_kept_range(call, layout)), call.options)
        sizes = layout.derived("sizes", lambda: {(count(block.queries), count(block.keys)) for block in layout.blocks})
        return any(suits(device, *size, call.options) for size in sizes)

    def __call__(self, call: Call, layout: Layout, context: Context) -> RouteOutput:
        return RouteOutput(run(self, call, layout))


def run(route: KernelRoute, call: Call, layout: Layout) -> Tensor:
    """The call's output by this route, in q's dtype, and laid out as stock's is or else as q is."""
    if route.strategy in ("gather", "blocks"):
        if layout.pattern is not None:
            return block_sparse.run(route, call, layout.pattern)
        route = replace(route, strategy="fused" if route.backend.fused else "dense")  # a slice that hides nothing
    if layout.form == "none" and call.mask is not None:
        call = replace(call, mask=None)
    if not call.math_gradients:
        return _run_heads(route, call, layout)
    if call.mask is not None and not call.mask.requires_grad and (layout.whole or route.strategy == "trim"):
        call = replace(call, mask=stored(call.mask).clone())  # the math kernel saves no mask, so callers may reuse it
    own = partial(_run_heads, route, layout=layout)
    if route.backend is chunked.BACKEND or call.options.dropout:  # no other kernel could draw the same dropout
        return own(call)
    plain = KernelRoute(chunked.BACKEND, "dense" if layout.whole else "split")
    return gradients.like_math(call, layout, own, partial(_run_heads, plain, layout=layout))


def _run_heads(route: KernelRoute, call: Call, layout: Layout) -> Tensor:
    q, size = call.q, call.v.shape[3]
    most = _heads_at_once(route, call, layout)
    by_token = token_major(q) if call.by_token is None else call.by_token
    if most < q.shape[1]:
        indices = [Index(heads=heads) for heads in call.head_chunks(most)]
        parts = (_run_part(route, part, layout) for part in _by_heads(call, indices))
        return fill(new_output(q, size, by_token), indices, parts)
    out = _run_part(route, call, layout)
    free = q.is_cuda and call.by_token is None  # torch's own kernels differ there
    laid_out = out.transpose(1, 2).is_contiguous() if by_token else out.is_contiguous() or free
    return out if laid_out and out.dtype == q.dtype else new_output(q, size, by_token).copy_(out)


def _by_heads(call: Call, indices: Sequence[Index]) -> Iterator[Call]:
    group, mask = call.q.shape[1] // call.k.shape[1], call.mask
    shared = [Index(heads=slice(p.heads.start // group, (p.heads.stop - 1) // group + 1)) for p in indices]
    masks = take(mask, indices) if mask is not None and mask.shape[1] > 1 else [mask] * len(indices)
    for q, k, v, part in zip(take(call.q, indices), take(call.k, shared), take(call.v, shared), masks, strict=True):
        yield replace(call, q=q, k=k, v=v, mask=part)


def _heads_at_once(route: KernelRoute, call: Call, layout: Layout) -> int:
    backend, (batch, heads, queries, size), keys = route.backend, call.q.shape, call.k.shape[2]
    if route.strategy == "fused" and route.cast is None:
        return heads
    limit = min(
        backend.max_grid,
        backend.max_scores // (queries * keys),
        backend.max_offset // (max(queries, keys) * size),
    )
    if route.strategy == "varlen" and layout.blocks:  # blocks that share keys each get a copy of them
        keys = max(keys, *(count(pack.keys) // batch for pack in packs(backend, call, layout)))
        limit = min(limit, backend.max_offset // (batch * max(queries, keys) * size))
    per_head = 2 * batch * (queries + keys) * size * (route.cast or call.q.dtype).itemsize
    if per_head * heads > WORKSPACE_BYTES and _copies(route, call, layout):
        limit = min(limit, WORKSPACE_BYTES // per_head)
    elif call.by_token not in (None, token_major(call.q)):  # only the result is copied
        limit = min(limit, WORKSPACE_BYTES // (batch * queries * call.v.shape[3] * call.q.itemsize))
    return min(limit, heads)


def _copies(route: KernelRoute, call: Call, layout: Layout) -> bool:
    if route.cast or any(launch.needs_copy(route.backend, tensor) for tensor in (call.q, call.k, call.v)):
        return True
    if call.k.shape[1] != call.q.shape[1] and "gqa" not in route.backend.features:
        return True
    if route.strategy == "varlen":
        return not all(isinstance(rows, slice) for pack in packs(route.backend, call, layout) for rows in pack[:2])
    return route.strategy == "split" and layout.derived(("copies", call.q.is_cpu), lambda: _split_copies(call, layout))


def _split_copies(call: Call, layout: Layout) -> bool:
    """Whether splitting gathers tokens, or holds a large chunk beside the output. A CPU's chunks are tiles."""
    if any(isinstance(block.queries, Tensor) or isinstance(block.keys, Tensor) for block in layout.blocks):
        return True
    return 1 < len(layout.blocks) < 8 and not call.q.is_cpu


def _run_part(route: KernelRoute, call: Call, layout: Layout) -> Tensor:
    backend, dtype, size = route.backend, route.cast or call.q.dtype, call.v.shape[3]
    if route.strategy == "fused":
        assert backend.fused is not None
        call = replace(call, q=call.q.to(dtype), k=call.k.to(dtype), v=call.v.to(dtype))
        out = new_output(call.q, size, call.by_token)
        if layout.whole or layout.blocks:
            backend.fused(call, layout, out)
        return fill_fully_masked(call, layout, out)
    q, k, v = (launch.fit(backend, tensor, dtype, call.q.shape[1]) for tensor in (call.q, call.k, call.v))
    call = Call(q, k, v, call.mask, options=call.options)
    if layout.whole:
        out = launch.dense(backend, q, k, v, mask=call.mask, options=call.options)
    else:
        out = {"split": _split, "trim": _trim, "varlen": _varlen}[route.strategy](backend, call, layout)
    return out if out.shape[3] == size else out[..., :size]


def _indices(blocks: Sequence[Block], side: str) -> list[Index]:
    return [Index(block.items, tokens=getattr(block, side)) for block in blocks]


def _inputs(call: Call, blocks: Sequence[Block]) -> Iterator[tuple[Block, Tensor, Tensor, Tensor]]:
    """Each block with its q, k and v."""
    queries, keys = _indices(blocks, "queries"), _indices(blocks, "keys")
    return zip(blocks, take(call.q, queries), take(call.k, keys), take(call.v, keys), strict=True)


def _fully_masked_results(call: Call, layout: Layout) -> Iterator[Tensor]:
    for block, q, k, v in _inputs(call, layout.fully_masked):
        if block.bias is None:
            # Zeros, as sums over nothing: the backward pass then reaches q, k and v.
            yield (q[..., :0].sum(-1, keepdim=True) + k.sum() + v.sum()).expand(-1, -1, -1, v.shape[3])
        else:
            # A fused kernel's log-sum-exp is lost beside such values, and its gradients with it.
            k, v = (launch.fit(chunked.BACKEND, tensor, q.dtype, q.shape[1]) for tensor in (k, v))
            yield launch.dense(chunked.BACKEND, q, k, v, mask=block.bias, options=call.options)


def fill_fully_masked(call: Call, layout: Layout, out: Tensor) -> Tensor:
    """Completes an output whose fully masked rows are still unwritten."""
    if not layout.fully_masked:
        return out
    indices, results = _indices(layout.fully_masked, "queries"), _fully_masked_results(call, layout)
    if call.needs_grad:
        return join(call.q, out.shape[3], [Index(), *indices], chain([out], results))
    return fill(out, indices, results)


def _kept_range(call: Call, layout: Layout) -> slice:
    """From the first key that any item keeps to the last."""

    def find() -> slice:
        if layout.fully_masked:
            return slice(0, call.k.shape[2])
        ends = [positions(block.keys, call.q.device)[[0, -1]] for block in layout.blocks]
        first, last = torch.stack(torch.stack(ends).aminmax()).tolist()
        return slice(first, last + 1)

    return layout.derived("kept range", find)


def _trim(backend: Backend, call: Call, layout: Layout) -> Tensor:
    """One launch over the range of keys that any item keeps, with what is left of the mask."""
    assert call.mask is not None
    kept = _kept_range(call, layout)
    mask = call.mask.expand(-1, -1, -1, call.k.shape[2])[..., kept]
    return launch.dense(backend, call.q, call.k[:, :, kept], call.v[:, :, kept], mask=mask, options=call.options)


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
        return (
            launch.dense(backend, q, k, v, mask=None, options=options)
            .transpose(1, 2)
            .flatten(0, 1)[None]
            .transpose(1, 2)
        )
    lone_key_is_the_answer = len(blocks) > 1 and not (training or options.dropout or options.window)

    def attend(block: Block, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if k.shape[2] == 1 and lone_key_is_the_answer and block.bias is None and k.shape[1] == q.shape[1]:
            return v.expand(-1, -1, q.shape[2], -1)
        return launch.dense(backend, q, k, v, mask=block.bias, options=options)

    if len(blocks) == 1 and not layout.fully_masked:
        return attend(*next(_inputs(call, blocks)))
    tiled = call.q.is_cpu and not (training or options.window)
    tiles, of_queries, of_keys = layout.derived(("tiles", tiled), lambda: _tiling(layout, tiled))

    def results() -> Iterator[Tensor]:
        queries = take(call.q, of_queries)
        for block, repeats, k, v in zip(blocks, tiles, take(call.k, of_keys), take(call.v, of_keys), strict=True):
            for _ in range(repeats):
                yield attend(block, next(queries), k, v)

    indices = [*of_queries, *_indices(layout.fully_masked, "queries")]
    return join(call.q, call.v.shape[3], indices, chain(results(), _fully_masked_results(call, layout)))


def _tiling(layout: Layout, tiled: bool) -> tuple[list[int], list[Index], list[Index]]:
    """How many tiles of queries each block has, the places of all tiles, and the place of each block's keys."""
    tiles = [list(_query_tiles(block)) if tiled else [block] for block in layout.blocks]
    return [*map(len, tiles)], _indices([*chain(*tiles)], "queries"), _indices(layout.blocks, "keys")


def _query_tiles(block: Block) -> Iterable[Block]:
    """A small chunk is still in the CPU's cache when it is copied, and needs no fresh pages."""
    total, queries = count(block.queries), block.queries
    tiles = max(1, total // _TILE_QUERIES)
    for start, stop in pairwise(total * tile // tiles for tile in range(tiles + 1)):
        if isinstance(queries, slice):
            yield block._replace(queries=slice(queries.start + start, queries.start + stop))
        else:
            yield block._replace(queries=queries[start:stop])


def _varlen(backend: Backend, call: Call, layout: Layout) -> Tensor:
    """One launch for all blocks, packed end to end."""
    assert backend.varlen is not None
    batch, heads, queries, _ = call.q.shape
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (call.q, call.k, call.v))
    out = None
    for pack in packs(backend, call, layout):
        chunk = backend.varlen(q[pack.queries], k[pack.keys], v[pack.keys], pack.packing, call.options)
        if len(chunk) == len(q) and isinstance(pack.queries, slice):
            return chunk.unflatten(0, (batch, queries)).transpose(1, 2)
        out = q.new_empty(len(q), heads, v.shape[2]) if out is None else out
        out[pack.queries] = chunk
    out = q.new_empty(len(q), heads, v.shape[2]) if out is None else out
    return fill_fully_masked(call, layout, out.unflatten(0, (batch, queries)).transpose(1, 2))
