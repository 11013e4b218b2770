"""Lowering: from a mask to the cheapest Layout that means the same."""

import math

import torch
from torch import Tensor

from .. import lasting
from ..call import Call, stored
from . import patterns, recent, segments
from .layout import BIAS, NONE, Layout, packed
from .rows import HIDDEN, NEAR_ZERO, NO_SCORE_REACHES, Rows, distinct, rows_of, run_starts

_LOST = 100.0  # a key whose score is this far below the best has no weight in any float type


def lower(call: Call) -> Layout:
    """The layout of a call's mask or offsets. It depends on nothing but this call's tensors."""
    if call.offsets is not None:
        return packed(*call.offsets)
    if call.mask is None:
        return NONE
    if call.mask.requires_grad and torch.is_grad_enabled():
        return BIAS
    sizes = (call.q.shape[0], call.q.shape[2], call.k.shape[2])
    layout = _by_contents(call.mask, sizes)
    if layout.highest_hidden > NO_SCORE_REACHES and _scores_can_differ_by(
        call, NEAR_ZERO - layout.highest_hidden - _LOST
    ):
        return BIAS
    # Blocks lose their place on the diagonal.
    return BIAS if call.options.causal and layout is not NONE else layout


def forget_masks() -> None:
    """Frees the copies of recent masks, and their index tables."""
    recent.forget()
    packed.cache_clear()


def _scores_can_differ_by(call: Call, gap: float) -> bool:
    """A finite value in a mask hides a key only as long as no score makes up for it."""
    q, k = (torch.linalg.vector_norm(x.detach(), dim=3).nan_to_num_(0).amax().float() for x in (call.q, call.k))
    return 2 * abs(call.options.scale) * float(q * k) >= gap


def _highest_hidden(rows: Rows) -> float:
    if rows.dtype == torch.bool:
        return -math.inf
    return max(float(chunk.masked_fill(chunk > HIDDEN, -math.inf).max()) for chunk in rows.chunks())


def _by_contents(mask: Tensor, sizes: tuple[int, int, int]) -> Layout:
    mask = stored(mask.detach())
    if 0 in sizes or not mask.numel():
        return BIAS
    lookup = recent.Lookup(mask, sizes)
    if (layout := lookup.find()) is not None:
        return layout
    with (
        lasting.allocations(),
        torch.inference_mode(False),
    ):  # so that a later call that trains can save the index tensors
        starts = run_starts(mask) if lookup.starts is None else lookup.starts
        found = None
        if starts.any(0).sum() <= segments.MAX_BLOCKS:
            found = distinct(rows_of(mask, starts.flatten().nonzero()[:, 0]), segments.MAX_BLOCKS)
        if found is not None:
            runs = (*found, starts.nonzero().tolist(), sizes)
            layout = segments.lower_rows(*runs) or patterns.lower_rows(*runs)
            if layout is not None and not (layout is NONE or layout is BIAS):
                layout.highest_hidden = _highest_hidden(found[0])
        lookup.remember(layout or BIAS, starts, found)
    return layout or BIAS
