"""What the int8 kernels share: few keys stay off them, as they gain nothing there and can give NaN."""

from collections.abc import Iterator

from torch import Tensor

from .. import torch_private
from ..call import Options
from ..device import Device
from .base import CallSpec

MIN_KEYS = 256


def matrix_cores(device: Device) -> Iterator[str]:
    if device.arch and not device.arch.startswith(("gfx11", "gfx120")):
        yield f"it needs RDNA3 or RDNA4, and this GPU is {device.arch}"


def has_enough_keys(device: Device, queries: int, keys: int, options: Options) -> bool:
    return keys >= MIN_KEYS


def few_keys(spec: CallSpec) -> Iterator[str]:
    if spec.keys < MIN_KEYS:
        yield f"quantising fewer than {MIN_KEYS} keys gains nothing and can give NaN"


def exactly(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """For a block that the kernel would get wrong. A mask can cut one out of a call that it takes."""
    return torch_private.sdpa(q, k, v, bias, is_causal=options.causal, scale=options.scale)
