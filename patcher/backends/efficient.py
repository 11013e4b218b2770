"""torch's memory-efficient kernel: the only fused one below sm_80, in float32 and for large heads."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..call import Options
from ..device import Device
from ..torch_private import operator_changes
from .base import CUDA_GRID, HALF, INT32_MAX, Backend, CallSpec, Packing, needs_grad

_EITHER = "compute_log_sumexp dropout_p scale"
_DENSE = "_scaled_dot_product_efficient_attention", "query key value attn_bias", f"{_EITHER} is_causal"
_OFFSETS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_VARLEN = "_efficient_attention_forward", "query key value", f"{_EITHER} {_OFFSETS} bias custom_mask_type"


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention.default(
        q,
        k,
        v,
        bias,
        compute_log_sumexp=needs_grad(q, k, v, bias),
        dropout_p=options.dropout,
        is_causal=options.causal,
        scale=options.scale,
    )[0]


def _varlen(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: Options) -> Tensor:
    return torch.ops.aten._efficient_attention_forward.default(
        q[None],
        k[None],
        v[None],
        bias=None,
        cu_seqlens_q=packing.cu_q,
        cu_seqlens_k=packing.cu_k,
        max_seqlen_q=packing.max_q,
        max_seqlen_k=packing.max_k,
        dropout_p=0.0,
        custom_mask_type=0,
        compute_log_sumexp=needs_grad(q, k, v),
        scale=options.scale,
    )[0].squeeze(0)


def kernel_limits(device: Device, spec: CallSpec) -> Iterator[str]:
    """They bind xformers too, which calls this kernel."""
    if spec.dtype == torch.bfloat16 and device.kind == "nvidia" and device.sm < 80:
        yield f"bfloat16 needs sm_80 or newer, and this GPU is sm_{device.sm}"
    if spec.grad and spec.deterministic:
        yield "its backward pass is not deterministic"
    if spec.dropout and spec.strategy == "varlen":
        yield "on packed sequences its dropout repeats one pattern in every head"
    row = spec.keys + -spec.keys % 16  # a bias's rows are padded in memory
    if spec.bias and device.torch < (2, 13) and spec.queries * row > 2**32:
        yield "before torch 2.13 it misreads a mask of more than 2^32 scores"


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    yield from operator_changes(*(_VARLEN if spec.strategy == "varlen" else _DENSE))
    yield from kernel_limits(device, spec)


BACKEND = Backend(
    "efficient",
    "torch's memory-efficient kernel",
    devices=("nvidia",),
    dtypes=(*HALF, torch.float32),
    features=frozenset({"bias", "causal", "biased_causal", "dropout", "grad", "bias_grad", "value_dim"}),
    dense=_dense,
    varlen=_varlen,
    min_sm=50,
    max_sm=121,
    head_multiple=8,
    max_grid=CUDA_GRID,
    max_offset=INT32_MAX,
    limits=_limits,
)
