"""flash-attn 3, written for Hopper. A failed launch ends the process, so its range of cards is strict."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

from torch import Tensor

from ..call import Options
from ..device import Device
from .base import CUDA_GRID, HALF, Backend, CallSpec, Packing
from .flash_family import FlashKernels, call_library


def _load() -> ModuleType:
    return import_module("flash_attn_interface")


def _launch(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: Options) -> Tensor:
    return call_library(_load(), q, k, v, packing=packing, options=options)


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    if spec.grad and spec.deterministic and spec.head_dim > 192:
        yield "its backward pass is not deterministic for head sizes above 192"


_KERNELS = FlashKernels(_launch)
BACKEND = Backend(
    "flash3",
    "flash-attn 3",
    devices=("nvidia",),
    dtypes=HALF,
    features=frozenset({"causal", "window", "softcap", "grad", "gqa"}),
    dense=_KERNELS.dense,
    varlen=_KERNELS.varlen,
    min_sm=80,
    max_sm=90,
    max_head_dim=256,
    head_multiple=8,
    max_grid=CUDA_GRID,
    distributions=("flash-attn-3",),
    load=_load,
    limits=_limits,
)
