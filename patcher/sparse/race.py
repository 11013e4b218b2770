"""Times the sparse routes against the best dense one, and finds the density at which they stop gaining."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from .. import timing, torch_private
from ..call import Call
from ..errors import is_out_of_memory, must_propagate
from ..execution.offers import SPARSE, STOCK, Route
from ..execution.pieces import new_output
from ..masks.layout import Layout
from ..routing import faults, tuner
from ..routing.plan import Choice
from . import methods, pooling, run
from .density import LADDER
from .methods import Heads

DENSITY = 0.08  # at which routes are compared; trained models need about that at the default budget
_CLEAR_GAIN = 0.9
_DENSE_QUERIES = {"cpu": 1024}  # dense time is linear in them; a GPU needs all to stay busy
Work = Callable[[], object]


def decide(dense: float, fixed: dict[str, float], listed: dict[str, float]) -> tuple[str | None, float]:
    """Returns the winner, if any, and the density up to which a head is faster on it than dense.

    `fixed` holds each route's seconds at the lowest density, and `listed` what its blocks add to that at DENSITY.
    A head's density is known only once the fixed part is paid for, so that part does not count towards the limit.
    """
    best = min(fixed, key=lambda name: fixed[name] + listed[name], default=None)
    if best is None or fixed[best] + listed[best] > _CLEAR_GAIN * dense:
        return None, 1.0
    return best, min(0.7, (DENSITY - LADDER[0]) * _CLEAR_GAIN * dense / listed[best])


def works(route: Route, heads: Heads, density: float = DENSITY) -> tuple[Work, Work]:
    """Returns two works to time: the route at the lowest density, and the blocks that `density` adds to it."""
    if route.backend.sparse:  # its choosing cannot be timed apart
        return (lambda: None), partial(run.method(route), heads, math.inf, 1.0)
    group, _, blocks = next(methods.pooled(heads))
    counts = torch.full_like(blocks.places[..., 0], round((density - LADDER[0]) * blocks.pooled_k.shape[1]))
    lists, kernel = pooling.block_lists(blocks, counts)._replace(extra=None), run.block_kernel(route)

    def listed() -> None:
        for _ in range(0, len(heads.q), len(group.q)):
            kernel(blocks.q.flatten(1, 2), blocks.k, blocks.v, lists, heads.scale)

    return partial(run.method(route), heads, 1e9, 1.0), listed


@torch.no_grad()
def tune(call: Call, layout: Layout, routes: Sequence[Route], stock: run.Dense | None) -> tuple[Choice, str]:
    """Races the routes on a few heads of the call. Their rival is `stock` if given, or else the one dense route.

    Returns the choice, and a reason if it should not be cached.
    """
    rival = next((route for route in routes if route.strategy != SPARSE), None)
    rival_name, dense = (rival.name, run.dense_on(rival)) if rival else (STOCK, stock)
    if dense is None or not (blocks := run.long_blocks(call, layout)):
        return Choice(rival_name), "no block of the call was long enough to time sparse attention on"
    device, block, sparse = call.q.device, blocks[0], [route for route in routes if route is not rival]
    fixed, listed, rejected, doubt, busy = {}, {}, {}, "", False
    with torch_private.unrecorded():
        part = run.piece(call, block, slice(0, min(run.heads_at_once(route, call, block) for route in sparse)))
        fewer = replace(part, q=part.q[:, :, : _DENSE_QUERIES.get(device.type)])
        splits, out = run.splits_of(call, block), new_output(part.q, part.v.shape[3])[0]
        dense_seconds = math.inf
        for route in sparse:  # one at a time, as each holds its own copies of the heads
            try:
                names, heads = ("fixed", "listed", "dense"), run.as_heads(route, part, out, splits)
                each: list[Work] = [*works(route, heads), partial(dense, fewer)]
                prepared = {name: partial(partial, work) for name, work in zip(names, each, strict=True)}
                *_, samples = timing.in_turns(prepared, device, 2, 4, 0.2)
            except Exception as error:
                if must_propagate(error):
                    raise
                rejected[route.name] = faults.explain(error, route)
                doubt = "memory ran out while they were timed" if is_out_of_memory(error) else doubt
                continue
            busy |= tuner.looks_busy(samples)
            del each, heads, prepared
            fixed[route.name], listed[route.name] = min(samples["fixed"]), min(samples["listed"])
            dense_seconds = min(dense_seconds, min(samples["dense"]) * part.flops / fewer.flops)
    best, densest = decide(dense_seconds, fixed, listed)
    if best is None and busy and not doubt:  # a cached loss would turn sparse attention off for later runs too
        doubt = tuner.TOO_BUSY
    scale = call.flops * layout.live / part.flops
    seconds = {name: (fixed[name] + listed[name]) * scale for name in fixed}
    seconds |= {rival_name: dense_seconds * scale} if fixed else {}
    return Choice(best or rival_name, densest, DENSITY, seconds, rejected, expires=tuner.expiry(busy)), doubt
