"""The peak memory of a piece of work."""

from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import torch

from ..patcher import torch_private

T = TypeVar("T")


def with_peak_memory(work: Callable[[], T], device: torch.device) -> tuple[T, float | None]:
    """The result, and the most MB of tensors held beyond those at the start. None where torch cannot tell."""
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        before = module.memory_allocated(device)
        result = work()
        return result, (module.max_memory_allocated(device) - before) / 2**20
    if device.type != "cpu":
        return work(), None
    with torch_private.cpu_allocations() as sizes:
        result = work()
    return result, max(accumulate(sizes, initial=0)) / 2**20
