"""What attnswitch is measured against: the ways to make the same call without it."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..patcher import torch_private
from ..patcher.call import Call
from ..patcher.device import describe
from ..patcher.execution.launch import additive
from ..patcher.execution.stock import run_sdpa
from ..patcher.masks.layout import Layout, count, positions

Attend = Callable[[Call], Tensor]
MOST_NAIVE_SCORES = {"cpu": 2**27}
MOST_MASKED_SCORES = {"cpu": 2**29}


def scores(call: Call) -> int:
    return call.q.shape[:3].numel() * call.k.shape[2]


def with_mask(call: Call) -> Call:
    """A packed call as stock SDPA has to be given it."""
    if call.offsets is None:
        return call
    tokens = torch.arange(call.q.shape[2], device=call.q.device)
    sequence = torch.bucketize(tokens, torch.tensor(call.offsets[0], device=tokens.device), right=True)
    mask = sequence[:, None] == sequence
    if call.options.window:
        mask = mask.triu(-call.options.window[0]).tril(call.options.window[1])
    return replace(call, mask=mask[None, None], offsets=None, options=call.options._replace(window=None))


def naive(call: Call) -> Tensor:
    k, v = (x.repeat_interleave(call.q.shape[1] // x.shape[1], 1) for x in (call.k, call.v))
    weights = call.q * call.options.scale @ k.mT
    if call.mask is not None:
        weights = weights + additive(call.mask, weights.dtype)
    if call.options.causal:
        weights = weights.masked_fill(torch.ones_like(weights[0, 0], dtype=torch.bool).triu(1), -torch.inf)
    return weights.softmax(-1) @ v


def floor_calls(call: Call, layout: Layout) -> list[Call]:
    """Unmasked calls on the live tokens alone, gathered beforehand. Nothing puts their results together."""
    whole = replace(call, mask=None, offsets=None)
    if layout.whole:
        return [] if layout.pattern else [whole]
    return [
        replace(
            whole,
            q=call.q[block.items, :, block.queries].detach().requires_grad_(call.q.requires_grad),
            k=call.k[block.items, :, block.keys].detach().requires_grad_(call.q.requires_grad),
            v=call.v[block.items, :, block.keys].detach().requires_grad_(call.q.requires_grad),
        )
        for block in layout.blocks
    ]


def bare_floor(calls: list[Call]) -> list[Tensor]:
    if calls[0].options.causal or calls[0].q.shape[1] != calls[0].k.shape[1]:
        return [run_sdpa(call) for call in calls]
    return [torch_private.sdpa(call.q, call.k, call.v) for call in calls]


def _torch_varlen(q: Tensor, k: Tensor, v: Tensor, *rest: Any, window: tuple[int, int] | None) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    band: dict[str, Any] = {"window_size": window} if window else {}
    return varlen_attn(q, k, v, *rest, **band)


def _flash_varlen(q: Tensor, k: Tensor, v: Tensor, *rest: Any, window: tuple[int, int] | None) -> Any:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(q, k, v, *rest, window_size=window or (-1, -1))


def _by_hand(kernel: Callable[..., Tensor], call: Call, layout: Layout) -> Attend:
    """Varlen as model authors write it, with the indices and offsets made once, outside the timing."""
    device, batch = call.q.device, len(call.q)
    blocks = [(item, block) for block in layout.blocks for item in range(block.items.start, block.items.stop)]
    lengths = [count(b.queries) for _, b in blocks], [count(b.keys) for _, b in blocks]
    cu_q, cu_k = (torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in lengths)
    longest = max(lengths[0]), max(lengths[1])
    kept = torch.cat([positions(b.keys, device) + item * call.k.shape[2] for item, b in blocks])

    def attend(call: Call) -> Tensor:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (call.q, call.k, call.v))
        if call.offsets is None:
            k, v = k[kept], v[kept]
        out = kernel(q, k, v, cu_q, cu_k, *longest, window=call.options.window)
        return out.unflatten(0, (batch, -1)).transpose(1, 2)

    return attend


def bare_sage(call: Call) -> Tensor:
    from sageattention import sageattn

    return sageattn(call.q, call.k, call.v)


def sol(call: Call, density: float) -> Tensor:
    """comfy-kitchen's Sol-Attn: its kernel, with its key order where the library has one, or on a CPU its reference."""
    import comfy_kitchen

    sol_attn = (comfy_kitchen.backends.eager if call.q.is_cpu else comfy_kitchen).sol_attn
    q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
    attend = partial(sol_attn, scale=call.options.scale, topk_ratio=min(density, 0.999))
    if not q.is_cpu:
        ordered = {"key_order_from": 0} if "key_order_from" in inspect.signature(sol_attn).parameters else {}
        return attend(q, k, v, **ordered).transpose(1, 2)
    heads = zip(*(x.split(1, 2) for x in (q, k, v)), strict=True)  # the reference builds all scores
    return torch.cat([attend(*head) for head in heads], 2).transpose(1, 2)


def _loop(call: Call) -> Tensor:
    """SDPA on each packed sequence, joined again."""
    assert call.offsets is not None
    lengths = [stop - start for start, stop in pairwise(call.offsets[0])]
    pieces = map(torch_private.sdpa, *(x.split(lengths, 2) for x in (call.q, call.k, call.v)))
    return torch.cat([piece.transpose(1, 2) for piece in pieces], 1).transpose(1, 2)


def hand_written(call: Call, layout: Layout, precision: str) -> dict[str, Attend]:
    device = describe(call.q.device)
    if device.kind != "nvidia":
        return {"hand loop": _loop} if call.offsets and not call.options.window else {}
    kernels = {"torch varlen": _torch_varlen} if device.torch_flash and device.torch >= (2, 10) else {}
    if device.version_of("flash-attn"):
        kernels["flash_attn varlen"] = _flash_varlen
    if call.offsets is not None:
        return {name: _by_hand(kernel, call, layout) for name, kernel in kernels.items()}
    if layout.form == "padding" and not layout.fully_masked and kernels:
        return {"hand varlen": _by_hand([*kernels.values()][-1], call, layout)}
    if precision == "fast" and call.mask is None and device.version_of("sageattention"):
        return {"bare sage": bare_sage}
    return {}
