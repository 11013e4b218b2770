"""flash-attn 4, which compiles its kernels at the first call."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from ..call import Options
from ..device import Device
from .base import CUDA_GRID, HALF, Backend, CallSpec, Packing
from .flash_family import FlashKernels, call_library


def _load() -> ModuleType:
    return import_module("flash_attn.cute")


def _launch(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: Options) -> Tensor:
    sides = {}
    if options.window and options.window != (-1, 0):
        sides["window_size"] = tuple(None if side < 0 else side for side in options.window)
    with torch.cuda.device_of(q):  # it launches on the current device
        return call_library(_load(), q, k, v, packing=packing, options=options, **sides)


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    generation = device.sm // 10
    if generation == 8 and (spec.grad or spec.softcap):
        yield "its backward pass and its softcap need sm_90 or newer"
    if generation == 12 and spec.grad and (spec.deterministic or spec.softcap):
        yield f"on sm_{device.sm} its backward pass is not deterministic and has no softcap"
    if generation in (10, 11) and spec.head_dim > 128:
        if spec.head_dim != 256:
            yield f"on sm_{device.sm} it takes head sizes up to 128, and 256"
        elif spec.softcap or spec.window or (spec.grad and spec.deterministic):
            yield f"on sm_{device.sm} head size 256 rules out softcap, windows and deterministic gradients"


_KERNELS = FlashKernels(_launch)
BACKEND = Backend(
    "flash4",
    "flash-attn 4",
    devices=("nvidia",),
    dtypes=HALF,
    features=frozenset({"causal", "window", "softcap", "grad", "gqa"}),
    dense=_KERNELS.dense,
    varlen=_KERNELS.varlen,
    min_sm=80,
    max_sm=121,
    max_head_dim=256,
    head_multiple=8,
    max_grid=CUDA_GRID,
    distributions=("flash-attn-4",),
    load=_load,
    limits=_limits,
)
