"""Lowering: from a mask to the cheapest Layout that means the same."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import lasting, torch_private
from ..call import Call, stored
from . import patterns, recent, segments
from .layout import BIAS, NONE, Layout, packed
from .rows import distinct, rows_of, run_starts


def lower(call: Call, known: dict[Any, Any] | None = None) -> Layout:
    """The layout of a call's mask or offsets.

    A recent mask makes the host wait for the device once. Pass one `known` dict throughout a forward pass, and a
    tensor that was lowered in that pass is not even read again, if torch can tell that it has not changed.
    """
    if call.offsets is not None:
        return packed(*call.offsets)
    if call.mask is None:
        return NONE
    if call.mask.requires_grad and torch.is_grad_enabled():
        return BIAS
    sizes = (call.q.shape[0], call.q.shape[2], call.k.shape[2])
    if known is None or call.mask.is_inference():  # torch does not count the changes to an inference tensor
        layout = _by_contents(call.mask, sizes)
    else:
        layout = _by_identity(call.mask, sizes, known)
    # Blocks lose their place on the diagonal.
    return BIAS if call.options.causal and layout is not NONE else layout


def _by_identity(mask: Tensor, sizes: tuple[int, int, int], known: dict[Any, Any]) -> Layout:
    """Hosts make a new view of their mask for each call, so it is known by the tensor that it is a view of."""
    base = torch_private.base_of(mask)
    base = mask if base is None else base
    key = (id(base), torch_private.version_of(mask), mask.data_ptr(), mask.shape, mask.stride(), mask.dtype, sizes)
    entry = known.get(key)
    # A weak reference shows when an address was reused, and does not keep a mask for each layer in memory.
    if entry is None or entry[0]() is not base:
        entry = known[key] = weakref.ref(base), _by_contents(mask, sizes)
    return entry[1]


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
        lookup.remember(layout or BIAS, starts, found)
    return layout or BIAS
