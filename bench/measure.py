"""Time, memory and difference: the measures that every front end shares."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..patcher import device as devices

T = TypeVar("T")
Tick = Callable[[], None]  # called between pieces of work; it may raise Cancelled
Prepared = Callable[[], Callable[[], object]]  # does what must not be timed, and returns what must


class Cancelled(Exception):
    """Raised by a Tick to end the work."""


def no_tick() -> None:
    pass


class Times(NamedTuple):
    samples: list[float]

    @property
    def ms(self) -> float:
        return 1e3 * statistics.median(self.samples)

    @property
    def spread_ms(self) -> float:
        """Half the interquartile range."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return 1e3 * (high - low) / 2

    def speedup_over(self, other: "Times") -> float:
        """The median of the ratios within each round, so that slow drift cancels."""
        return statistics.median(theirs / ours for ours, theirs in zip(self.samples, other.samples, strict=True))


def paired(
    works: Mapping[str, Prepared], device: torch.device, seconds: float, tick: Tick = no_tick
) -> dict[str, Times]:
    """Times the works in turns for about `seconds`, and at least three rounds. Warm them up first."""
    times = {name: Times([]) for name in works}
    names, deadline = list(works), time.perf_counter() + seconds
    for finished in range(1, 201):
        for name in names:
            tick()
            times[name].samples.append(devices.seconds(works[name](), device))
        names.reverse()  # whoever goes second finds warmer caches
        if finished >= 3 and time.perf_counter() > deadline:
            break
    return times


@contextlib.contextmanager
def _allocations() -> Iterator[list[int]]:
    """Bytes allocated and freed on the CPU, in order. The older profiler, as the newer one prints."""
    sizes: list[int] = []
    autograd: Any = torch.autograd
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(
            autograd.ProfilerState.CPU,
            False,
            True,
            False,
            False,
            False,
            torch._C._profiler._ExperimentalConfig(),
        )
    )
    try:
        yield sizes
    finally:
        threads = autograd._disable_profiler_legacy()
    sizes += [event.cpu_memory_usage() for event in max(threads, key=len) if event.kind() == "memory_alloc"]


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
    with _allocations() as sizes:
        result = work()
    return result, max(accumulate(sizes, initial=0)) / 2**20


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


def psnr(actual: Tensor, expected: Tensor) -> float | None:
    """In dB, for values from 0 to 1. None where they are identical."""
    square = float((actual.double() - expected.double()).square().mean())
    return -10 * math.log10(square) if square else None
