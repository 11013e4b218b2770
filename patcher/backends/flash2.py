"""The flash-attn package, version 2."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

from torch import Tensor

from ..call import Options
from ..device import Device
from .base import CUDA_GRID, HALF, Backend, CallSpec, Packing
from .flash_family import FlashKernels, call_library, version_2_limits


def _load() -> ModuleType:
    # Not the bare package: version 4 makes an empty one of the same name.
    return import_module("flash_attn.flash_attn_interface")


def _launch(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: Options) -> Tensor:
    return call_library(_load(), q, k, v, packing=packing, options=options, dropout_p=options.dropout)


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    if spec.softcap and spec.dropout:
        yield "it takes softcap or dropout, not both"
    if device.kind == "rocm" and (spec.softcap or spec.window):
        yield "not every ROCm build of it honours softcap and windows"
    yield from version_2_limits(device, spec)


_KERNELS = FlashKernels(_launch)
BACKEND = Backend(
    "flash2",
    "flash-attn 2",
    devices=("nvidia", "rocm"),
    dtypes=HALF,
    features=frozenset({"causal", "window", "softcap", "dropout", "grad", "gqa"}),
    dense=_KERNELS.dense,
    varlen=_KERNELS.varlen,
    min_sm=80,
    max_sm=121,
    max_head_dim=256,
    head_multiple=8,
    max_grid=CUDA_GRID,
    distributions=("flash-attn",),
    min_version=(2, 7),
    load=_load,
    limits=_limits,
)
