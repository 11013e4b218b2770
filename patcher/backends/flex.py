"""torch's FlexAttention, with a block mask made from the lowered layout. Forward only."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..call import Call
from ..device import Device
from ..masks.layout import Layout
from .base import HALF, Backend, CallSpec

TILE = 128
MOST_VARIANTS = 64  # torch's own limit of 8 is too few for several dtypes, head sizes and kinds of mask


class Masking(NamedTuple):
    block_mask: Any
    score_mod: Callable[..., Tensor] | None
    served: Tensor  # [batch, 1, queries, 1]: false for the layout's fully masked queries


@functools.cache
def compiled(device_type: str) -> Callable[..., Tensor]:
    """FlexAttention, compiled for this kind of device."""
    from torch.nn.attention.flex_attention import flex_attention

    # A function of our own, so that a host's use of FlexAttention does not share torch's limit on recompiles.
    def attend(q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any, scale: float) -> Any:
        gqa = bool(q.shape[1] != k.shape[1])
        return flex_attention(q, k, v, score_mod, block_mask, scale=scale, enable_gqa=gqa)

    # Past that limit, fullgraph raises. Without it torch would quietly store every score.
    # On a CPU each shape is compiled apart: with dynamic sizes torch writes C++ that does not build.
    function = torch.compile(attend, fullgraph=True, dynamic=False if device_type == "cpu" else None)
    return torch_private.with_recompile_limit(function, MOST_VARIANTS)


def _at(table: Tensor, *index: Tensor) -> Tensor:
    """`table[index]`. FlexAttention can trace brackets only while torch function modes are on."""
    return torch.ops.aten.index(table, list(index))


def _tiled(flags: Tensor) -> Tensor:
    """The last axis cut into tiles, the last of them filled up with false."""
    return F.pad(flags, (0, -flags.shape[-1] % TILE)).unflatten(-1, (-1, TILE))


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """How many tiles each row flags, and their numbers, as BlockMask wants them."""
    tiles = tiles[:, None].to(torch.int32).contiguous()
    return tiles.sum(-1, dtype=torch.int32), tiles.argsort(dim=-1, descending=True, stable=True).int()


def _masking(layout: Layout, batch: int, queries: int, keys: int, device: torch.device) -> Masking:
    """The layout as FlexAttention's block mask and score function."""
    from torch.nn.attention.flex_attention import BlockMask

    nobody = len(layout.blocks)  # the block of fully masked queries, which sees no key
    owner = torch.full((batch, queries), nobody, device=device)
    rows = nobody + 16 - nobody % 16  # rounded up, so that another count of blocks rarely means a compile
    sees = torch.zeros(rows, keys, dtype=torch.bool, device=device)
    biases = torch.zeros(rows, keys, device=device)
    for number, block in enumerate(layout.blocks):
        owner[block.items, block.queries] = number
        sees[number, block.keys] = True
        if block.bias is not None:
            biases[number, block.keys] = block.bias.flatten().float()

    def mask_mod(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _at(sees, _at(owner, item, query), key)

    def score_mod(score: Tensor, item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + _at(biases, _at(owner, item, query), key)

    # [batch, query tiles, key tiles], reduced along the keys first so that no full mask is ever built.
    some = _tiled(_tiled(sees).any(-1)[owner].mT).any(-1).mT
    full = _tiled(_tiled(sees).all(-1)[owner].mT).all(-1).mT
    block_mask = BlockMask.from_kv_blocks(
        *_listed(some & ~full), *_listed(full), TILE, mask_mod, seq_lengths=(queries, keys)
    )
    biased = any(block.bias is not None for block in layout.blocks)
    return Masking(block_mask, score_mod if biased else None, (owner != nobody)[:, None, :, None])


def _adding(bias: Tensor) -> Callable[..., Tensor]:
    """A score function that applies a bool or additive mask."""

    def score_mod(score: Tensor, item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        entry = _at(bias, item, head, query, key)
        return torch.where(entry, score, -torch.inf) if bias.dtype == torch.bool else score + entry

    return score_mod


def fused(call: Call, layout: Layout, output: Tensor) -> None:
    q, k, v = (tensor.detach() for tensor in (call.q, call.k, call.v))
    attend = compiled(q.device.type)
    if layout.whole:
        scores = (*q.shape[:3], k.shape[2])
        score_mod = None if call.mask is None else _adding(call.mask.detach().expand(scores))
        output.copy_(attend(q, k, v, score_mod, None, call.options.scale))
        return
    sizes = (q.shape[0], q.shape[2], k.shape[2], q.device)
    masking = layout.derived(("flex", *sizes), lambda: _masking(layout, *sizes))
    result = attend(q, k, v, masking.score_mod, masking.block_mask, call.options.scale)
    output.copy_(torch.where(masking.served, result, output) if layout.fully_masked else result)


def limits(device: Device, spec: CallSpec) -> Iterator[str]:
    if device.torch < (2, 7):
        yield "it needs torch 2.7 or newer"
    if device.kind == "cpu" and not (device.system == "Linux" and "AVX" in device.name):
        yield "on a CPU it needs Linux and AVX2"
    if device.kind == "nvidia" and not (device.version_of("triton") or device.version_of("triton-windows")):
        yield "triton is not installed"
    if device.kind == "nvidia" and spec.head_dim < 16:
        yield f"head size {spec.head_dim} is below its minimum of 16"


BACKEND = Backend(
    name="flex",
    summary="torch's FlexAttention, compiled at its first call",
    devices=("nvidia", "cpu"),
    dtypes=(*HALF, torch.float32),
    features=frozenset({"bias", "any_bias", "fully_masked_rows", "gqa"}),
    fused=fused,
    min_sm=80,
    max_head_dim=256,
    automatic=False,
    compiles=True,
    replans=True,
    limits=limits,
)
