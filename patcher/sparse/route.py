"""Sparse attention as a route: each long block of a lowered call runs sparse, and the short ones dense."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..backends import BACKENDS
from ..backends.base import Backend, CallSpec
from ..backends.stages import FEATURES, LANDMARKS, Heads, Stages
from ..call import Call
from ..context import Context, TokenRanges
from ..device import Device
from ..execution import strategies
from ..execution.available_routes import casts, has_long_block, is_long, why_never_sparse
from ..execution.indexing import Index, fill, new_output, take
from ..execution.rows import any_kernel
from ..masks.layout import Block, Layout, Tokens, count
from ..reasons import Reason
from ..route import SPARSE, RouteOutput
from . import chunk_attention, library_kernel, regrouping
from .thresholds import Goal, HeadOutcome, History
from .torch_stages import TorchStages

_MOST_KEYS = 900_000  # the kernels list blocks in int16, which ends at 2**20 keys
_TIMED_DENSITY = 0.25  # at most, so that a slice with little structure still tells what the route costs
_PATIENCE, _RETRY_EVERY = 3, 4  # a layer that failed in that many calls in a row is then tried only now and then
EARLY_BUDGET = 0.5  # as a share of the budget, in the steps that set the composition
_RESERVED_BYTES = 10 * 2**20  # of the workspace, for the sampled rows
_KEPT_BYTES = 5 * 2**23  # of it, for what all heads of a chunk keep throughout: their orders, above all
_CPU_BYTES = 5 * 2**21  # small tensors stay in a CPU's cache, and need no fresh pages


@dataclass
class _LayerHistory:
    histories: dict[tuple[int, ...], History] = field(default_factory=dict)  # by block and range of heads
    failures: int = 0


@dataclass(frozen=True)
class SparseRoute:
    backend: Backend
    cast: torch.dtype | None
    budget: float
    max_density: float = 1.0  # a head that needs a higher density is left to the next route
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

    def why_too_long(self, call: Call, layout: Layout) -> str:
        """Says so if a single head would not fit the workspace. A CPU has memory to spare."""
        for block in () if call.q.is_cpu else _long_blocks(call, layout):
            if count(block.keys) > _MOST_KEYS or self._head_bytes(call, block, False) > self._workspace(call, block, 1):
                return Reason("too_long", tokens=max(count(block.queries), count(block.keys)))
        return ""

    @torch.no_grad()
    def __call__(self, call: Call, layout: Layout, context: Context) -> RouteOutput:
        batch, heads = call.q.shape[:2]
        layer = context.run.state(_LayerHistory, self.name, context.layer, context.branch, call.q.shape, call.k.shape)
        if not context.tuning and _backs_off(layer, call):
            layer.failures += 1
            return _all_heads_missed(call)
        out = call.q if self._can_overwrite_q(call, layout) else new_output(call.q, call.v.shape[3], call.by_token)
        errors, saved, any_kept = [0.0] * batch * heads, [0.0] * batch * heads, False
        for index, block in enumerate(_long_blocks(call, layout)):
            for some in self._head_chunks(call, block):
                history = layer.histories.setdefault((index, some.start, some.stop), History())
                outcomes = self._run(call, block, some, out, context=context, history=history)
                for entry, outcome in enumerate(outcomes, block.items.start * heads + some.start):
                    errors[entry] = max(errors[entry], outcome.error)
                    saved[entry] += max(0.0, 1 - outcome.density) * _scores(block) / _live_scores(layout, block)
                    any_kept |= math.isfinite(outcome.error)
        if not (any_kept or context.tuning or self.density):
            layer.failures, layer.histories, call.overwrote_q = layer.failures + 1, {}, False
            return _all_heads_missed(call)
        layer.failures = 0
        for block in (block for block in layout.blocks if not is_long(block)):
            for some in self._head_chunks(call, block):
                q, k, v = _chunk(call, block, some, self.cast)
                fill(
                    out,
                    [Index(block.items, some, block.queries)],
                    [any_kernel(q, k, v, None, scale=call.options.scale)],
                )
        return RouteOutput(strategies.fill_fully_masked(call, layout, out), errors, [1 - gain for gain in saved])

    def stages(self) -> Stages:
        own = (self.stages_of or self.backend).stages
        return own() if own else TorchStages(self.backend)

    def _copied_bytes(self, call: Call, block: Block) -> int:
        """Of one head's q, k, v and output, where they cannot be read in place."""
        each = count(block.items) * max(call.q.shape[3], call.v.shape[3]) * (self.cast or call.q.dtype).itemsize
        is_span = isinstance(block.queries, slice) and is_long(block)
        q_copies = 0 if is_span and not self.cast else 1
        output_copies = 0 if is_span else 1
        keys_in_place = isinstance(block.keys, slice) and not self.cast and call.k.shape[1] == call.q.shape[1]
        key_copies = 0 if keys_in_place else 2
        return each * ((q_copies + output_copies) * count(block.queries) + key_copies * count(block.keys))

    def _head_chunks(self, call: Call, block: Block) -> list[slice]:
        """The heads that are regrouped together. Each chunk takes one GPU sync."""
        copied = self._copied_bytes(call, block)
        most = _KEPT_BYTES // _kept_bytes(call, block)
        if copied:
            fitting = (self._workspace(call, block, 0) - _KEPT_BYTES - self._head_bytes(call, block, False)) // copied
            most = min(most, strategies.WORKSPACE_BYTES // 2 // copied, fitting)
        return call.head_chunks(most)

    def _workspace(self, call: Call, block: Block, heads: int) -> int:
        """What is left beside the things that a chunk of so many heads holds throughout."""
        held = heads * (_kept_bytes(call, block) + self._copied_bytes(call, block))
        return strategies.WORKSPACE_BYTES - _RESERVED_BYTES - held

    def _head_bytes(self, call: Call, block: Block, in_place: bool) -> int:
        dtype, sides = self.cast or call.q.dtype, (block.queries, block.keys, block.keys)
        shapes = ((1, count(tokens), x.shape[3]) for x, tokens in zip((call.q, call.k, call.v), sides, strict=True))
        q, k, v = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
        return chunk_attention.head_bytes(self.stages(), Heads(q, k, v, q, scale=1.0), in_place)

    def _can_overwrite_q(self, call: Call, layout: Layout) -> bool:
        q = call.q
        if (
            not (call.may_overwrite_q and layout.whole)
            or self.cast
            or self.backend.sparse
            or q.shape[3] != call.v.shape[3]
        ):
            return False
        if q.stride(3) != 1 or q.data_ptr() % 16 or any(stride % 8 for stride in q.stride()[1:3]):
            return False
        block = next(_long_blocks(call, layout))
        return self._head_bytes(call, block, True) <= self._workspace(
            call, block, self._head_chunks(call, block)[0].stop + 1
        )

    def _run(
        self, call: Call, block: Block, some: slice, out: Tensor, context: Context, history: History
    ) -> list[HeadOutcome]:
        (q, k, v), is_span = (x[0] for x in _chunk(call, block, some, self.cast)), isinstance(block.queries, slice)
        if out is call.q:
            target = q
        else:
            target = (
                out[block.items.start, some, block.queries] if is_span else out.new_empty(*q.shape[:2], out.shape[3])
            )
        goal = Goal(self.budget * (EARLY_BUDGET if context.early else 1), self.max_density, fixed_density=self.density)
        if context.tuning:
            goal = goal._replace(timed_density=_TIMED_DENSITY)
        exact = (
            _flags(context.exact_tokens, call.q, block.queries),
            _flags(context.exact_tokens, call.k, block.keys),
        )
        workspace = _CPU_BYTES if q.is_cpu else self._workspace(call, block, len(q))
        job = chunk_attention.HeadChunk(
            self.stages(),
            Heads(q, k, v, target, scale=call.options.scale),
            exact,
            goal,
            history=history,
            workspace=workspace,
            before_writing=lambda: setattr(call, "overwrote_q", out is call.q),
        )
        outcomes = library_kernel.run(self.backend.sparse, job) if self.backend.sparse else chunk_attention.run(job)
        if not is_span:
            fill(out, [Index(block.items, some, block.queries)], [target[None]])
        return outcomes


def _all_heads_missed(call: Call) -> RouteOutput:
    """Sends the whole call to the next route. Nobody reads the output."""
    return RouteOutput(call.q, [math.inf] * call.q.shape[0] * call.q.shape[1])


def _kept_bytes(call: Call, block: Block) -> int:
    """Of one head: its orders, its flags of rows to redo, and its projections."""
    return 5 * count(block.queries) + 4 * count(block.keys) + 8 * (FEATURES + LANDMARKS) * call.q.shape[3]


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


def _chunk(call: Call, block: Block, heads: slice, cast: torch.dtype | None) -> list[Tensor]:
    """Some heads' q, k and v within a block, with a key head for each query head."""
    part = call.part(block.items, heads)
    sides = zip((part.q, part.k, part.v), (block.queries, block.keys, block.keys), strict=True)
    q, k, v = (next(take(tensor, [Index(tokens=tokens)])).to(cast or tensor.dtype) for tensor, tokens in sides)
    group = q.shape[1] // k.shape[1]
    return [q, *(x.repeat_interleave(group, 1) if group > 1 else x for x in (k, v))]


def _flags(ranges: TokenRanges, tensor: Tensor, tokens: Tokens) -> Tensor | None:
    if not ranges:
        return None
    flags = tensor.new_zeros(tensor.shape[2], dtype=torch.bool)
    for start, stop in ranges:
        flags[start:stop].fill_(True)
    return flags[tokens]


def _backs_off(layer: _LayerHistory, call: Call) -> bool:
    """Whether a layer that failed in its latest call is not worth trying in this one."""
    if layer.failures >= _PATIENCE and (layer.failures + 1) % _RETRY_EVERY:
        return True
    if not layer.failures or call.k.shape[1] != call.q.shape[1] or call.mask is not None:
        return False
    return all(regrouping.looks_like_noise(q, k) for q, k in zip(call.q, call.k, strict=True))


def routes_for(
    backend: Backend, device: Device, spec: CallSpec, budget: float, works: Callable[[str], bool] = lambda _: False
) -> tuple[list[SparseRoute], str]:
    """The backend's sparse route for such a call, or why it has none. `works` tells a self-test's result."""
    if why_not := why_never_sparse(spec):
        return [], why_not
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
