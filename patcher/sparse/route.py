"""Sparse attention as a route: each long block of a lowered call runs sparse, and the short ones dense."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ..backends import BACKENDS
from ..backends.base import Backend, CallSpec
from ..backends.stages import Heads, Stages
from ..call import Call
from ..context import Context, TokenRanges
from ..device import Device
from ..execution import strategies
from ..execution.offers import casts, has_long_block, is_long, sparse_obstacle
from ..execution.pieces import Place, fill, new_output, take
from ..execution.rows import any_kernel
from ..masks.layout import Block, Layout, Tokens, count
from ..route import SPARSE, Result
from . import regrouping, steering
from .densities import Goal, Memory
from .torch_stages import TorchStages

_TIMED_DENSITY = 0.25  # at most, so that a slice with little structure still tells what the route costs
_PATIENCE, _RETRY_EVERY = 3, 4  # a layer that failed in that many calls in a row is then tried only now and then


@dataclass
class _Layer:
    memories: dict[tuple[int, ...], Memory] = field(default_factory=dict)  # by block and range of heads
    failures: int = 0


@dataclass(frozen=True)
class SparseRoute:
    backend: Backend
    cast: torch.dtype | None
    budget: float
    densest: float = 1.0  # a head that needs a higher density is left to the next route
    density: float | None = None  # for the benchmark: this share of the blocks is exact, whatever the error
    stages_of: Backend | None = None  # whose stages regroup the tokens for a library's kernel; else torch's do
    exact = False

    @property
    def name(self) -> str:
        return strategies.KernelRoute(self.backend, SPARSE, self.cast).name

    @property
    def family(self) -> str:
        return self.backend.name

    def takes(self, call: Call, layout: Layout, device: Device) -> bool:
        return has_long_block(layout)

    @torch.no_grad()
    def __call__(self, call: Call, layout: Layout, context: Context) -> Result:
        batch, heads = call.q.shape[:2]
        layer = context.run.state(_Layer, self.name, context.layer, context.branch, call.q.shape, call.k.shape)
        if not context.tuning and _rests(layer, call):
            layer.failures += 1
            return Result(call.q, [math.inf] * batch * heads)
        out, owners, tables = new_output(call.q, call.v.shape[3], call.by_token), [], []
        for index, block in enumerate(_long_blocks(call, layout)):
            for some in self._head_groups(call, block):
                memory = layer.memories.setdefault((index, some.start, some.stop), Memory())
                tables.append(self._run(call, block, some, out, context, memory))
                owners += [(block, head) for head in range(heads)[some]]
        errors, saved = [0.0] * batch * heads, [0.0] * batch * heads
        table = (torch.cat(tables) if len(tables) > 1 else tables[0]).tolist()  # the call's one wait for the device
        for (block, head), (error, density) in zip(owners, table, strict=True):
            entry = block.items.start * heads + head
            errors[entry] = max(errors[entry], math.inf if math.isnan(error) else error)
            saved[entry] += max(0.0, 1 - density) * _scores(block) / _live_scores(layout, block)
        if context.tuning or any(errors[block.items.start * heads + head] <= self.budget for block, head in owners):
            layer.failures = 0
        elif not self.density:
            layer.failures, layer.memories = layer.failures + 1, {}
            return Result(call.q, [math.inf] * batch * heads)
        for block in (block for block in layout.blocks if not is_long(block)):
            for some in self._head_groups(call, block):
                q, k, v = _piece(call, block, some, self.cast)
                fill(out, [Place(block.items, some, block.queries)], [any_kernel(q, k, v, None, call.options.scale)])
        return Result(strategies.fill_dead(call, layout, out), errors, [1 - gain for gain in saved])

    def _stages(self) -> Stages:
        own = (self.stages_of or self.backend).stages
        return own() if own else TorchStages(self.backend)

    def _head_groups(self, call: Call, block: Block) -> Iterator[slice]:
        """All heads at once, unless they have to be copied."""
        heads, size = call.q.shape[1], max(call.q.shape[3], call.v.shape[3])
        in_place = isinstance(block.queries, slice) and isinstance(block.keys, slice) and is_long(block)
        each = 2 * count(block.items) * (count(block.queries) + count(block.keys)) * size
        fitting = strategies.WORKSPACE_BYTES // 2 // (each * (self.cast or call.q.dtype).itemsize)
        step = heads if in_place and not self.cast and call.k.shape[1] == heads else call.head_step(max(1, fitting))
        return (slice(first, min(heads, first + step)) for first in range(0, heads, step))

    def _run(self, call: Call, block: Block, some: slice, out: Tensor, context: Context, memory: Memory) -> Tensor:
        (q, k, v), in_place = _piece(call, block, some, self.cast), isinstance(block.queries, slice)
        target = out[block.items, some, block.queries] if in_place else new_output(q, out.shape[3]).to(out.dtype)
        goal = Goal(self.budget, self.densest, fixed=self.density)
        if context.tuning or self.density:
            goal = goal._replace(densest=math.inf, cap=_TIMED_DENSITY)
        exact = (
            _flags(context.exact_tokens, call.q, block.queries),
            _flags(context.exact_tokens, call.k, block.keys),
        )
        run = partial(steering.on_kernel, self.backend.sparse) if self.backend.sparse else steering.on_stages
        table = run(self._stages(), Heads(q[0], k[0], v[0], target[0], call.options.scale), exact, goal, memory)
        if not in_place:
            fill(out, [Place(block.items, some, block.queries)], [target])
        return table


def _long_blocks(call: Call, layout: Layout) -> Iterator[Block]:
    """The blocks that can be sparse, with one of its own for each batch item."""
    whole = Block(slice(0, len(call.q)), slice(0, call.q.shape[2]), slice(0, call.k.shape[2]))
    for block in [whole] if layout.whole else filter(is_long, layout.blocks):
        yield from (block._replace(items=slice(item, item + 1)) for item in range(block.items.start, block.items.stop))


def _scores(block: Block) -> int:
    return count(block.queries) * count(block.keys)


def _live_scores(layout: Layout, block: Block) -> int:
    """Of one head of the block's item."""
    item = block.items.start
    return sum(_scores(b) for b in layout.blocks if b.items.start <= item < b.items.stop) or _scores(block)


def _piece(call: Call, block: Block, heads: slice, cast: torch.dtype | None) -> list[Tensor]:
    """Some heads' q, k and v within a block, with a key head for each query head."""
    part = call.part(block.items, heads)
    sides = zip((part.q, part.k, part.v), (block.queries, block.keys, block.keys), strict=True)
    q, k, v = (next(take(tensor, [Place(tokens=tokens)])).to(cast or tensor.dtype) for tensor, tokens in sides)
    group = q.shape[1] // k.shape[1]
    return [q, *(x.repeat_interleave(group, 1) if group > 1 else x for x in (k, v))]


def _flags(ranges: TokenRanges, tensor: Tensor, tokens: Tokens) -> Tensor | None:
    if not ranges:
        return None
    flags = tensor.new_zeros(tensor.shape[2], dtype=torch.bool)
    for start, stop in ranges:
        flags[start:stop].fill_(True)
    return flags[tokens]


def _rests(layer: _Layer, call: Call) -> bool:
    """Whether a layer that failed in its latest call is not worth trying in this one."""
    if layer.failures >= _PATIENCE and (layer.failures + 1) % _RETRY_EVERY:
        return True
    if not layer.failures or call.k.shape[1] != call.q.shape[1] or call.mask is not None:
        return False
    return all(regrouping.looks_like_noise(q, k) for q, k in zip(call.q, call.k, strict=True))


def offers(
    backend: Backend, device: Device, spec: CallSpec, budget: float, works: Callable[[str], bool] = lambda _: False
) -> tuple[list[SparseRoute], str]:
    """The backend's sparse route for such a call, or why it has none. `works` tells a self-test's result."""
    if obstacle := sparse_obstacle(spec):
        return [], obstacle
    gathers = not (backend.sparse or backend.stages)
    if gathers and not (backend.exact and backend.dense and not backend.replans):
        return [], "it cannot run gathered blocks"
    reasons: list[str] = []
    for cast in casts(backend, device, spec.dtype, fast=False):
        variant = spec._replace(dtype=cast or spec.dtype, strategy=SPARSE, bias=gathers)
        if not (reasons := backend.refusals(device, variant)):
            route = SparseRoute(backend, cast, budget)
            if backend.sparse:
                helpers = (b for b in BACKENDS.values() if b.stages and not b.refusals(device, variant))
                route = replace(route, stages_of=next((b for b in helpers if works(b.name)), None))
            return [route], ""
    return [], "; ".join(reasons)
