"""Runs a lowered call sparse: each long block of it, a few heads at a time, and all the rest dense."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import filterfalse, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.base import BlockKernel
from ..call import Call
from ..execution import gather, strategies
from ..execution.offers import FEWEST_SPARSE_TOKENS
from ..execution.pieces import Place, fill, new_output, take
from ..execution.strategies import KernelRoute
from ..masks.layout import NONE, Block, Layout, count, positions
from . import methods, outliers
from .methods import Heads, Outcome

Dense = Callable[[Call], Tensor]


class Result(NamedTuple):
    out: Tensor | None  # None where no head met the budget, and so nothing was computed
    density: float = 1.0  # over the long blocks, with dense heads as 1
    error: float = 0.0  # of the worst head
    dense_share: float = 1.0  # of the long blocks' heads


def block_kernel(route: KernelRoute) -> BlockKernel:
    return route.backend.blocks or partial(gather.attend, route.backend)


def dense_on(route: KernelRoute) -> Dense:
    """The route's backend and cast, for a part of a call that has no mask."""
    plain = replace(route, strategy="dense" if route.backend.dense else "fused")
    return lambda part: strategies.run(plain, part, NONE)


def long_blocks(call: Call, layout: Layout) -> list[Block]:
    """Returns the blocks that can be sparse, with a block of its own for each batch item."""
    whole = Block(slice(0, len(call.q)), slice(0, call.q.shape[2]), slice(0, call.k.shape[2]))
    return [
        block._replace(items=slice(item, item + 1))
        for block in ([whole] if layout.form == "none" else layout.blocks)
        if _is_long(block)
        for item in range(block.items.start, block.items.stop)
    ]


def _is_long(block: Block) -> bool:
    return min(count(block.queries), count(block.keys)) >= FEWEST_SPARSE_TOKENS


def piece(call: Call, block: Block, heads: slice) -> Call:
    """Some heads of a block, as a call of its own."""
    part = call.part(block.items, heads)
    sides = zip((part.q, part.k, part.v), (block.queries, block.keys, block.keys), strict=True)
    q, k, v = (next(take(tensor, [Place(tokens=tokens)])) for tensor, tokens in sides)
    return Call(q, k, v, None, call.options)


def heads_at_once(route: KernelRoute, call: Call, block: Block) -> int:
    """How many heads of the block fit in the workspace together."""
    tokens = count(block.items) * (count(block.queries) + count(block.keys))
    size = max(call.q.shape[3], call.v.shape[3])
    in_place = isinstance(block.queries, slice) and isinstance(block.keys, slice) and not route.backend.sparse
    copied = route.cast or not (in_place and _is_long(block)) or call.q.shape[1] != call.k.shape[1]
    itemsize = (route.cast or call.q.dtype).itemsize
    each = tokens * (48 * itemsize + 24 + (4 * size * itemsize if copied else 0))  # features, places and copies
    return call.head_step(min(call.q.shape[1], max(1, methods.bytes_at_once(call.q.device) // each)))


def as_heads(route: KernelRoute, part: Call, out: Tensor, splits: tuple[outliers.Split, outliers.Split]) -> Heads:
    q, k, v = (x[0].to(route.cast or x.dtype) for x in (part.q, part.k, part.v))
    if len(k) < len(q):
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    return Heads(q, k, v, out, part.options.scale, *splits)


def splits_of(call: Call, block: Block) -> tuple[outliers.Split, outliers.Split]:
    """The block's outlying queries and keys."""
    narrow = Call(call.q[..., : outliers.WIDTH], call.k[..., : outliers.WIDTH], call.v[..., :1], None, call.options)
    part = piece(narrow, block, slice(0, call.head_step(outliers.HEADS)))  # a copy, where the block has gaps
    of_q = outliers.find(part.q[0])
    return of_q, of_q if part.q.shape[2] == part.k.shape[2] else outliers.find(part.k[0])


def method(route: KernelRoute) -> Callable[[Heads, float, float], list[Outcome | None]]:
    if route.backend.sparse:
        return partial(methods.on_sparse_kernel, route.backend.sparse)
    return partial(methods.on_block_lists, block_kernel(route))


@torch.no_grad()
def run(
    route: KernelRoute, call: Call, layout: Layout, dense: KernelRoute | Dense, budget: float, densest: float
) -> Result:
    """Runs the call within the budget. `dense` runs the heads that would need a density above `densest`."""
    attend, exactly = method(route), dense_on(dense) if isinstance(dense, KernelRoute) else dense
    out, outcomes, dense_parts = new_output(call.q, call.v.shape[3]), [], []
    for block in long_blocks(call, layout):
        splits, step = splits_of(call, block), heads_at_once(route, call, block)
        outlying = block._replace(queries=positions(block.queries, call.q.device)[splits[0].outliers])
        for first in range(0, call.q.shape[1], step):
            heads = slice(first, first + step)
            part, in_place = piece(call, block, heads), isinstance(block.queries, slice)
            target = out[block.items, heads, block.queries] if in_place else new_output(part.q, out.shape[3])
            found = attend(as_heads(route, part, target[0], splits), budget, densest)
            if not in_place:
                fill(out, [Place(block.items, heads, block.queries)], [target])
            outcomes += found
            dense_parts += [(block, some) for some in _dense_heads(call, first, found)]
            if len(splits[0].outliers) and any(found):
                dense_parts.append((outlying, heads))
    if not (sparse := [outcome for outcome in outcomes if outcome]):
        return Result(None)
    for block in filterfalse(_is_long, layout.blocks):
        step = heads_at_once(route, call, block)
        dense_parts += [(block, slice(first, first + step)) for first in range(0, call.q.shape[1], step)]
    for block, heads in dense_parts:
        fill(out, [Place(block.items, heads, block.queries)], [exactly(piece(call, block, heads))])
    dense_share = 1 - len(sparse) / len(outcomes)
    density = dense_share + sum(outcome.density for outcome in sparse) / len(outcomes)
    return Result(strategies.fill_dead(call, layout, out), density, max(o.error for o in sparse), dense_share)


def _dense_heads(call: Call, first: int, outcomes: list[Outcome | None]) -> Iterator[slice]:
    """Yields the ranges of heads that have no outcome. With GQA, none crosses from one key head to the next."""
    group = call.q.shape[1] // call.k.shape[1]
    failed = [first + index for index, outcome in enumerate(outcomes) if outcome is None]
    for _, run in groupby(enumerate(failed), lambda pair: (pair[1] - pair[0], group > 1 and pair[1] // group)):
        heads = [head for _, head in run]
        yield slice(heads[0], heads[-1] + 1)
