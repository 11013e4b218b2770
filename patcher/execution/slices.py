"""Cuts a slice out of a live call, on which routes can be checked and timed cheaply."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .. import torch_private
from ..call import Call
from ..device import Device
from ..masks.layout import Layout
from ..masks.lowering import lower
from .call_keys import slowness

_MOST_MASK_ELEMENTS = 2**26
# Some 15 ms on a CPU. A GPU gets more, so that an idle last wave of tiles does not decide the timing.
_FLOPS = {"cpu": 1.5e12}


def work(call: Call, layout: Layout) -> float:
    return call.flops * (layout.live if call.offsets and layout.live else 1)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Gradient checkpointing counts what a forward pass saves, and must not count a slice's tensors."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor), torch_private.unrecorded():
        yield


def cut(
    call: Call, layout: Layout, device: Device, all_queries: bool = False, all_items: bool = False, heads: int = 1
) -> tuple[Call, Layout]:
    """Fewer heads first, as that changes least, though not under `heads`. Then fewer items and queries."""
    budget = _FLOPS.get(device.kind, 1e13) / slowness(device, call.q.dtype) / (3 if call.needs_grad else 1)
    batch, fitting = len(call.q), int(call.q.shape[1] * budget / work(call, layout))
    threads = min(torch.get_num_threads(), 4) if device.kind == "cpu" else 1  # or they idle on small blocks
    call = call.part(slice(None), call.first_heads(max(heads, threads, fitting)))
    if not layout.pattern:  # fewer queries would shrink its blocks
        items = batch if all_items else max(4, int(batch * budget / work(call, layout)))
        smaller = call.part(slice(0, items), slice(None))
        mask_excess = 0 if smaller.mask is None else smaller.mask.numel() / _MOST_MASK_ELEMENTS
        factor = min(int(max(work(smaller, layout) / budget, mask_excess)), call.q.shape[2] // 1024)
        smaller = _fewer_queries(smaller, factor) if factor > 1 and not all_queries else smaller
        lowered = lower(smaller)
        if (lowered.whole, lowered.form == "bias") == (layout.whole, layout.form == "bias") and lowered.live:
            call, layout = smaller, lowered
    return _own_leaves(call), layout


def _fewer_queries(call: Call, factor: int) -> Call:
    if call.offsets is None and not call.options.causal:
        mask = call.mask
        if mask is not None and mask.shape[2] > 1:
            mask = mask[:, :, ::factor].contiguous()
        return replace(call, q=call.q[:, :, ::factor], mask=mask)
    if call.mask is not None:
        return call
    # The diagonal has to stay where it is, so queries and keys are both cut short.
    share = 1 / factor if call.offsets and len(call.offsets[0]) > factor else factor**-0.5
    queries, keys = (max(1, int(tensor.shape[2] * share)) for tensor in (call.q, call.k))
    offsets = call.offsets and (
        tuple(min(offset, queries) for offset in call.offsets[0]),
        tuple(min(offset, keys) for offset in call.offsets[1]),
    )
    return replace(call, q=call.q[:, :, :queries], k=call.k[:, :, :keys], v=call.v[:, :, :keys], offsets=offsets)


def _own_leaves(call: Call) -> Call:
    """Cut off from the caller's graph, and without dropout, which would draw random numbers."""
    training = call.needs_grad
    q, k, v = (tensor.detach().requires_grad_(training) for tensor in (call.q, call.k, call.v))
    mask = call.mask
    if mask is not None:
        mask = mask.detach().requires_grad_(training and mask.requires_grad)
    return replace(call, q=q, k=k, v=v, mask=mask, options=call.options._replace(dropout=0.0))
