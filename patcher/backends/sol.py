"""comfy-kitchen's Sol-Attn: int8 attention over the best key blocks, with the other blocks pooled."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

import torch
from packaging.version import Version
from torch import Tensor

from ..call import cdiv
from ..device import Device
from .base import CUDA_GRID, HALF, INT32_MAX, SPARSE_KERNEL_BLOCK, Backend, CallSpec
from .kitchen import sparse_limits
from .quantised import few_keys

_HEAD_SIZES = (64, 96, 128, 256)  # that the CUDA wheel is built for
# The library wants a share strictly between 0 and 1, and takes 0 to mean its threshold `tau` instead.
_LEAST_SHARE = 1e-6


def _load() -> ModuleType:
    return import_module("comfy_kitchen")


def _readable(tensor: Tensor) -> Tensor:
    """The tensor as [batch, tokens, heads, size], copied unless the kernel can read it in 16-byte vectors."""
    tensor = tensor.transpose(1, 2)
    if tensor.stride(3) == 1 and not tensor.data_ptr() % 16 and not any(step % 8 for step in tensor.stride()[:3]):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _sparse(q: Tensor, k: Tensor, v: Tensor, scale: float, density: float, inliers: tuple[int, int]) -> Tensor:
    """Each block of queries gets `density` of the key blocks, and always its own and its two neighbours."""
    kitchen, size = _load(), q.shape[3]
    if not kitchen.sol_attn_is_available(q.device, *([] if size == 128 else [size])):  # older ones take no size
        raise RuntimeError(f"this comfy-kitchen has no Sol-Attn kernel for this GPU at head size {size}")
    share = min(max(density, _LEAST_SHARE), 1 - _LEAST_SHARE)
    dense_queries, dense_keys = (
        [count // SPARSE_KERNEL_BLOCK, cdiv(x.shape[2], SPARSE_KERNEL_BLOCK)]
        for count, x in zip(inliers, (q, k), strict=True)
    )
    with torch.cuda.device_of(q):
        out = kitchen.sol_attn(
            *map(_readable, (q, k, v)), scale=scale, topk_ratio=share, sink_blocks=dense_keys, sink_q=dense_queries
        )
    return out.transpose(1, 2)


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    yield from sparse_limits(device)
    version = device.version_of("comfy-kitchen") or "0"
    is_old = Version(version).release < (0, 2, 44)
    if is_old and (spec.head_dim != 128 or 0 < device.sm < 80):
        yield f"comfy-kitchen {version} needs head size 128 and sm_80 or newer; 0.2.44 takes more"
    elif spec.head_dim not in _HEAD_SIZES:
        yield f"it takes head sizes {', '.join(map(str, _HEAD_SIZES))}, not {spec.head_dim}"
    if spec.queries > spec.keys:
        yield "it takes no more queries than keys"
    elif is_old and spec.queries < spec.keys:
        yield f"comfy-kitchen {version} needs as many queries as keys; 0.2.44 takes more keys"
    yield from few_keys(spec)


BACKEND = Backend(
    "sol",
    "comfy-kitchen's sparse int8 kernel, Sol-Attn",
    devices=("nvidia", "rocm"),
    dtypes=HALF,
    features=frozenset({"gqa"}),
    sparse=_sparse,
    min_sm=75,
    max_sm=121,
    max_grid=CUDA_GRID,
    max_offset=INT32_MAX,
    distributions=("comfy-kitchen",),
    min_version=(0, 2, 39),
    load=_load,
    exact=False,
    limits=_limits,
)
