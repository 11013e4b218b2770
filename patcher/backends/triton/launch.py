"""Launches the Triton kernels: one on a call and its layout, the other on block lists."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import device as devices
from ...call import Call, Options, cdiv
from ...masks.block_lists import BlockLists
from ...masks.layout import Layout
from . import bias as triton_bias
from . import block_kernel
from . import kernel as triton_kernel
from . import tables as triton_tables
from . import tiles as triton_tiles

VECTOR: int = triton_kernel.VECTOR.value
NO_LIMIT = 2**30  # a window side that reaches every key and cannot overflow int32


def in_vectors(tensor: Tensor) -> Tensor:
    """The tensor itself if its rows are whole aligned vectors. Else a copy, which beats scalar loads."""
    batch, heads, tokens, size = tensor.shape
    item, head, token, column = tensor.stride()
    steps = size | item * (batch > 1) | head * (heads > 1) | token * (tokens > 1)
    if column == 1 and steps % VECTOR == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    copy = tensor.new_zeros(batch, heads, tokens, size + -size % VECTOR)
    copy[..., :size] = tensor
    return copy


def _strided(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    item, head, token, _ = tensor.stride()
    return tensor, item // VECTOR, head // VECTOR, token // VECTOR


def _band(options: Options) -> tuple[int, int, int]:
    if options.window is None:
        return NO_LIMIT, 0, 0
    before, after = (NO_LIMIT if side < 0 else min(side, NO_LIMIT) for side in options.window)
    return before, after, 1


def _with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The same scores from a scale above zero, which the kernels need."""
    if scale > 0:
        return q, scale
    return (-q, -scale) if scale else (q * 0, 1.0)


def attend(call: Call, layout: Layout, output: Tensor) -> None:
    if layout.fully_masked and not layout.blocks:
        return
    options, device = call.options, output.device
    q, scale = _with_positive_scale(call.q, float(options.scale))
    q, k, v, out = map(in_vectors, (q, call.k, call.v, output))
    batch, heads, queries, size = q.shape
    keys = k.shape[2]
    mask = call.mask if layout.whole else None
    banded = options.causal or options.window is not None
    tiles = triton_tiles.choose(devices.describe(device).sm, size, mask is not None)
    if layout.whole:
        tables = triton_tables.Tables()
    else:
        name = ("triton", tiles, banded, device)
        tables = layout.derived(name, lambda: triton_tables.build(layout, tiles, banded, device))
    units = batch * cdiv(queries, tiles.queries) if tables.owners is None else len(tables.owners)
    added = tables.key_bias is not None or (mask is not None and mask.is_floating_point())
    # Where addresses come from an index, Triton gives half of a loop's stages to loading that index.
    edge_stages = tiles.stages if tables.key_index is None else 2 * tiles.stages - 1
    with torch.cuda.device_of(q):  # Triton launches on the current device
        bias = triton_bias.Bias() if mask is None else triton_bias.prepare(mask, keys, tiles)
        # One grid axis: only the first goes past 65,535.
        triton_kernel.attention[(units * heads,)](
            *_strided(q),
            *_strided(k),
            *_strided(v),
            *_strided(out),
            *tables,
            *bias,
            heads,
            heads // k.shape[1],
            queries,
            keys,
            scale,
            *_band(options),
            banded,
            added,
            size,
            *triton_tiles.head_parts(size),
            tiles.queries,
            tiles.keys,
            edge_stages,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
    if out is not output:
        output.copy_(out[..., : output.shape[3]])


def _contiguous_vectors(tensor: Tensor) -> Tensor:
    """The tensor contiguous and aligned, with zeros to fill up the last vector of each row."""
    if filler := -tensor.shape[-1] % VECTOR:
        tensor = F.pad(tensor, (0, filler))
    # A tensor that is not aligned would be read in scalars, by a kernel compiled for it alone.
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 16 else tensor.contiguous()


def attend_blocks(q: Tensor, k: Tensor, v: Tensor, lists: BlockLists, scale: float) -> Tensor:
    """Attention over the listed blocks and the extra keys. A query block that sees no key gets zeros."""
    head_size, extra = v.shape[2], lists.extra
    q, scale = _with_positive_scale(q, float(scale))
    q, k, v = map(_contiguous_vectors, (q, k, v))
    out, size = torch.empty_like(q), q.shape[2]
    tiles = triton_tiles.for_blocks(devices.describe(q.device).sm, size, lists.query_block, lists.key_block)
    extras: tuple[Tensor | int | None, ...] = (None, None, None, 0)
    if extra is not None and extra.k.shape[1]:
        extras = (*map(_contiguous_vectors, (extra.k, extra.v)), extra.bias.contiguous(), extra.k.shape[1])
    with torch.cuda.device_of(q):
        block_kernel.attention[(lists.counts.numel() * cdiv(lists.query_block, tiles.queries),)](
            q,
            k,
            v,
            out,
            lists.blocks.contiguous(),
            lists.counts.contiguous(),
            lists.blocks.shape[2],
            *extras,
            lists.counts.shape[1],
            lists.query_block,
            k.shape[1],
            scale,
            lists.key_block,
            size,
            *triton_tiles.head_parts(size),
            tiles.queries,
            tiles.keys,
            max(triton_tiles.SMALLEST_TILE, tiles.keys // 2),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
    return out if size == head_size else out[..., :head_size].contiguous()
