"""Timing, shared by the autotuner, the self-tests, the report and the benchmark."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Prepared = Callable[[], Callable[[], object]]  # does what must not be timed, and returns what must


def synchronize(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Times one piece of work, with the device idle before and after."""
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return max(time.perf_counter() - start, 1e-9)


def in_turns(
    works: Mapping[str, Prepared], device: torch.device, fewest: int, most: int, allowed_seconds: float = 0.0
) -> Iterator[dict[str, list[float]]]:
    """Times the works in turns, so that a busy moment hits all alike, and yields all samples after each round.

    It runs `fewest` rounds, then up to `most` while time is left. The caller may drop works between rounds.
    """
    samples: dict[str, list[float]] = {name: [] for name in works}
    deadline = time.perf_counter() + allowed_seconds
    for finished in itertools.count(1):
        for name in list(works)[:: 1 if finished % 2 else -1]:  # whoever goes second finds warmer caches
            samples[name].append(seconds(works[name](), device))
        yield samples
        if finished >= most or (finished >= fewest and time.perf_counter() > deadline):
            return


class Interval:
    """Time on a CPU or a CUDA device, taken with no wait: a GPU notes both ends itself, in the order of its queue."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._now()

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        if self._device.type == "cpu":
            return self._end - self._start
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1e3
