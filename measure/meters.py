"""Time, memory and difference: the measures that every front end shares."""

import statistics
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..patcher import timing, torch_private
from ..patcher.timing import Prepared

T = TypeVar("T")
Tick = Callable[[], None]  # called between pieces of work; it may raise Cancelled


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

    def after_tick(prepare: Prepared) -> Callable[[], object]:
        tick()
        return prepare()

    ticking = {name: partial(after_tick, work) for name, work in works.items()}
    *_, samples = timing.in_turns(ticking, device, 3, 200, allowed_seconds=seconds)
    return {name: Times(times) for name, times in samples.items()}


def measured(work: Callable[[], T], device: torch.device, watch_cpu: bool) -> tuple[T, float, float | None]:
    """The result, its seconds and its peak MB. A CPU's memory cannot be watched without slowing it."""
    results: list[T] = []
    timed = partial(timing.seconds, lambda: results.append(work()), device)
    seconds, peak = with_peak_memory(timed, device) if watch_cpu or device.type != "cpu" else (timed(), None)
    return results[0], seconds, peak


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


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


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return psutil.virtual_memory().available
