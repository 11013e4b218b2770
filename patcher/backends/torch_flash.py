"""torch's own copy of the flash-attn 2 kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..call import Options
from ..device import Device
from ..torch_private import operator_changes
from .base import CUDA_GRID, HALF, Backend, CallSpec, Packing
from .flash_family import FlashKernels, version_2_limits

_POSITIONAL = "query key value cum_seq_q cum_seq_k max_q max_k"
_KEYWORDS = "dropout_p is_causal return_debug_mask scale window_size_left window_size_right"


def _launch(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: Options) -> Tensor:
    causal = options.window == (-1, 0)
    left, right = options.window if options.window and not causal else (None, None)
    if packing is None:
        sizes: tuple = (None, None, q.shape[1], k.shape[1])
    else:
        sizes = (packing.cu_q, packing.cu_k, packing.max_q, packing.max_k)
    return torch.ops.aten._flash_attention_forward.default(
        q,
        k,
        v,
        *sizes,
        dropout_p=options.dropout,
        is_causal=causal,
        return_debug_mask=False,
        scale=options.scale,
        window_size_left=left,
        window_size_right=right,
    )[0]


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    yield from operator_changes("_flash_attention_forward", _POSITIONAL, _KEYWORDS)
    if not device.torch_flash:
        yield "this build of torch has no flash kernel"
    if spec.grad and spec.deterministic:
        yield "its backward pass is not deterministic"
    yield from version_2_limits(device, spec)


_KERNELS = FlashKernels(_launch)
BACKEND = Backend(
    "flash",
    "torch's flash kernel",
    devices=("nvidia",),
    dtypes=HALF,
    features=frozenset({"causal", "window", "dropout", "grad", "gqa"}),
    dense=_KERNELS.dense,
    varlen=_KERNELS.varlen,
    min_sm=80,
    max_sm=121,
    max_head_dim=256,
    head_multiple=8,
    max_grid=CUDA_GRID,
    limits=_limits,
)
