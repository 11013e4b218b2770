"""SageAttention 1 and 2: int8 scores. `sageattn` swallows unknown arguments, such as a mask or `scale`."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from .. import device as devices
from ..call import Options
from ..device import Device, version_pair
from .base import CUDA_GRID, HALF, INT32_MAX, Backend, CallSpec
from .quantised import MIN_KEYS, exactly, few_keys

_TILE = 64
_LEAK_IS_SMALL = 4096


def _load() -> ModuleType:
    return import_module("sageattention")


def _version(device: Device) -> tuple[int, int]:
    return version_pair(device.version_of("sageattention") or "0")


def _leaks(version: tuple[int, int], keys: int) -> bool:
    """Before 2.2 the last tile's padding joins the softmax. It takes at most 63 / keys of a row's weight."""
    return version < (2, 2) and keys % _TILE != 0 and keys < _LEAK_IS_SMALL


def _suits(device: Device, queries: int, keys: int, options: Options) -> bool:
    lopsided = options.causal and queries != keys
    return keys >= MIN_KEYS and options.scale > 0 and not lopsided and not _leaks(_version(device), keys)


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    device = devices.describe(q.device)
    if not _suits(device, q.shape[2], k.shape[2], options):
        return exactly(q, k, v, None, options=options)
    first_version, smoothing = _version(device) < (2, 0), {}
    if first_version:  # its own smoothing would overwrite the caller's k
        k, smoothing = k - k.mean(2, keepdim=True), {"smooth_k": False}
    by_token = q.stride(1) < q.stride(2)  # its output is contiguous in the layout that it is given
    launch = partial(
        _load().sageattn,
        *(x.transpose(1, 2) if by_token else x for x in (q, k, v)),
        tensor_layout="NHD" if by_token else "HND",
        is_causal=options.causal,
        sm_scale=options.scale,
        **smoothing,
    )
    with torch.cuda.device_of(q):  # version 1 launches on the current device, and version 2 changes it
        out = launch() if first_version else _on_default_stream(launch)
    return out.transpose(1, 2) if by_token else out


def _on_default_stream(launch: Callable[[], Tensor]) -> Tensor:
    """Version 2's CUDA kernels name no stream, so on any other they would race with the torch calls around them."""
    current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
    if current == default:
        return launch()
    default.wait_stream(current)
    with torch.cuda.stream(default):
        out = launch()
    current.wait_stream(default)
    out.record_stream(current)
    return out


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    version = _version(device)
    # woct0rdho's builds, which carry the torch version, also run sm_75 and sm_87, and from post6 head size 256,
    # but for sm_90.
    label = device.version_of("sageattention") or ""
    cards = {80, 86, 89, 90, 120, *((100, 121) if version >= (2, 2) else ()), *((75, 87) if "torch" in label else ())}
    if device.sm not in cards and (version >= (2, 0) or device.sm < 80):
        yield f"SageAttention {label} has no kernel for sm_{device.sm}"
    post = re.search(r"torch.*\.post(\d+)", label)
    if spec.head_dim > 128 and not (version >= (2, 2) and post and int(post[1]) >= 6 and device.sm != 90):
        yield f"head size {spec.head_dim} is above this build's limit of 128"
    if not (device.version_of("triton") or device.version_of("triton-windows")):
        yield "it needs triton (on Windows, triton-windows), which is not installed"
    if spec.causal and spec.queries != spec.keys:
        yield "its causal mode needs as many queries as keys"
    if spec.strategy == "dense" and _leaks(version, spec.keys):
        yield f"before 2.2 it is wrong for under {_LEAK_IS_SMALL} keys unless they are a multiple of {_TILE}"
    yield from few_keys(spec)


BACKEND = Backend(
    "sage",
    "SageAttention's int8 kernels",
    devices=("nvidia",),
    dtypes=HALF,
    features=frozenset({"causal"}),
    dense=_dense,
    min_sm=75,
    max_sm=121,
    max_head_dim=256,
    head_multiple=64,
    max_grid=CUDA_GRID,
    max_offset=INT32_MAX,
    distributions=("sageattention",),
    load=_load,
    exact=False,
    suits=_suits,
    limits=_limits,
)
