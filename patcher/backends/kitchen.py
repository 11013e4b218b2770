"""comfy-kitchen's int8 attention, the one quantised kernel that takes a bias."""

import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from ..call import Options
from ..device import Device
from ..reasons import Reason
from .base import CUDA_GRID, HALF, INT32_MAX, Backend, CallSpec
from .quantised import MIN_KEYS, exactly, few_keys, has_enough_keys, matrix_cores


def _load() -> ModuleType:
    return import_module("comfy_kitchen")


def sparse_limits(device: Device) -> Iterator[str]:
    """The sparse kernel goes through the library's registry, where a host can turn it off. The dense one does not."""
    yield from matrix_cores(device)
    library = sys.modules.get("comfy_kitchen")  # nobody has turned off what nobody has imported
    if library and device.kind == "nvidia" and library.list_backends().get("cuda", {}).get("disabled"):
        yield Reason("kitchen_off")


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    if k.shape[2] < MIN_KEYS:
        return exactly(q, k, v, bias, options=options)
    with torch.cuda.device_of(q):
        return _load().int8_attention(q, k, v, scale=options.scale, attn_mask=bias)


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    yield from matrix_cores(device)
    yield from few_keys(spec)


BACKEND = Backend(
    "kitchen",
    "comfy-kitchen's int8 kernel",
    devices=("nvidia", "rocm"),
    dtypes=(*HALF, torch.float32),
    features=frozenset({"bias"}),
    dense=_dense,
    min_sm=75,
    max_sm=121,
    max_head_dim=256,
    max_grid=CUDA_GRID,
    max_offset=INT32_MAX,
    distributions=("comfy-kitchen",),
    load=_load,
    exact=False,
    min_version=(0, 2, 29),  # the first with int8 attention
    suits=has_enough_keys,
    limits=_limits,
)
