"""Our own Triton kernels: a lowered mask, a bias or block lists in one launch; sparse attention; and int8 attention."""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from ...call import Call, Options
from ...device import Device
from ...masks.block_lists import BlockLists
from ...masks.layout import Layout
from ...route import SPARSE
from ..base import CUDA_GRID, HALF, Backend, CallSpec
from ..quantised import MIN_KEYS, exactly, few_keys, has_enough_keys, matrix_cores
from ..stages import Heads, Stages
from .tiles import has_fast_int8

_DISTRIBUTIONS = ("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm")
_OLDEST = (3, 2)  # which comes with torch 2.6
_PACKED_HEAD = 128
_MOST_PACKED_KEYS = 600_000  # one head of more would not fit the workspace


def load() -> ModuleType:
    from . import launch as triton_launch

    return triton_launch


def fused(call: Call, layout: Layout, output: Tensor) -> None:
    load().attend(call, layout, output)


def blocks(q: Tensor, k: Tensor, v: Tensor, lists: BlockLists, scale: float) -> Tensor:
    return load().attend_blocks(q, k, v, lists, scale)


def stages() -> Stages:
    from .triton_stages import TritonStages

    return TritonStages()


def _int8(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    from .triton_stages import attend_densely

    if k.shape[2] < MIN_KEYS:
        return exactly(q, k, v, bias, options=options)
    out = torch.empty_like(q)
    for item in range(len(q)):
        attend_densely(Heads(q[item], k[item], v[item], out[item], scale=options.scale))
    return out


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    if spec.strategy == SPARSE:
        yield from matrix_cores(device)
        if spec.head_dim > _PACKED_HEAD or spec.head_dim % 8:
            yield f"its sparse kernels take head sizes up to {_PACKED_HEAD}, in steps of 8"
    elif device.kind == "rocm":
        yield "on AMD cards it runs only sparse attention"
    if spec.bias and spec.window:
        yield "it takes a mask or a sliding window, not both"


def _int8_limits(device: Device, spec: CallSpec) -> Iterator[str]:
    yield from matrix_cores(device)
    yield from few_keys(spec)
    if spec.keys > _MOST_PACKED_KEYS:
        yield f"it takes up to {_MOST_PACKED_KEYS:,} keys"
    if not has_fast_int8(device):
        yield "RDNA3 is no faster in int8"


BACKEND = Backend(
    name="triton",
    summary="attnswitch's own Triton kernels, for lowered masks and sparse attention",
    devices=("nvidia", "rocm"),
    dtypes=HALF,
    features=frozenset({"bias", "any_bias", "fully_masked_rows", "causal", "window", "gqa"}),
    fused=fused,
    blocks=blocks,
    stages=stages,
    min_sm=80,
    max_head_dim=256,
    distributions=_DISTRIBUTIONS,
    min_version=_OLDEST,
    load=load,
    limits=_limits,
)
INT8 = Backend(
    name="triton_int8",
    summary="attnswitch's own int8 kernel, which needs only Triton",
    devices=("nvidia", "rocm"),
    dtypes=HALF,
    features=frozenset(),
    dense=_int8,
    min_sm=80,
    max_head_dim=_PACKED_HEAD,
    head_multiple=8,
    max_grid=CUDA_GRID,
    distributions=_DISTRIBUTIONS,
    min_version=_OLDEST,
    load=load,
    exact=False,
    suits=has_enough_keys,
    limits=_int8_limits,
)
