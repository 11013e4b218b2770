"""torch's own copy of the flash-attn 2 kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..call import Options
from ..device import Device
from .base import CUDA_GRID, HALF, Backend, CallSpec, Packing
from .flash_family import FlashKernels, version_2_limits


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
