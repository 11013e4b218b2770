"""xformers, which picks among flash-attn 3, flash-attn 2 and torch's memory-efficient kernel."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

import torch
from packaging.version import Version
from torch import Tensor

from ..call import Options
from ..device import Device
from .base import CUDA_GRID, HALF, INT32_MAX, Backend, CallSpec, Packing
from .efficient import kernel_limits


def _load() -> ModuleType:
    fmha = import_module("xformers.ops.fmha")
    if not hasattr(fmha, "memory_efficient_attention"):
        raise ImportError("xformers has no memory_efficient_attention: this version takes it from mslk")
    return fmha


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    fmha = _load()
    return fmha.memory_efficient_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_bias=fmha.attn_bias.LowerTriangularMask() if options.causal else bias,
        p=options.dropout,
        scale=options.scale,
    ).transpose(1, 2)


def _varlen(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: Options) -> Tensor:
    fmha = _load()
    blocks = fmha.attn_bias.BlockDiagonalMask.from_seqlens(packing.lengths_q, packing.lengths_k, device=q.device)
    out = fmha.memory_efficient_attention(q[None], k[None], v[None], attn_bias=blocks, scale=options.scale)
    return out.squeeze(0)


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    if Version(device.version_of("xformers") or "0").release >= (0, 0, 36) and device.version_of("mslk") in (
        None,
        "0.0.0",
    ):
        yield "from 0.0.36 it has no attention without mslk; install that from torch's package index"
    if device.kind == "rocm" and (spec.dtype not in HALF or max(spec.head_dim, spec.value_dim) > 256):
        yield "on ROCm it takes float16 and bfloat16, with head sizes up to 256"
    yield from kernel_limits(device, spec)


# No "bias_grad": xformers drops that gradient unless q, k or v needs one too.
BACKEND = Backend(
    "xformers",
    "xformers' memory_efficient_attention",
    devices=("nvidia", "rocm"),
    dtypes=(*HALF, torch.float32),
    features=frozenset({"bias", "causal", "dropout", "grad", "value_dim"}),
    dense=_dense,
    varlen=_varlen,
    min_sm=50,
    max_sm=90,  # on Blackwell some releases end the process, and the rest only pass the call to flash-attn 2
    head_multiple=8,
    max_grid=CUDA_GRID,
    max_offset=INT32_MAX,
    distributions=("xformers",),
    load=_load,
    limits=_limits,
)
