"""Time, memory and difference: the measures that every front end shares."""

import math
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..comparison.memory import with_peak_memory as with_peak_memory
from ..patcher import timing
from ..patcher.timing import Prepared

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
    *_, samples = timing.in_turns(ticking, device, 3, 200, seconds)
    return {name: Times(times) for name, times in samples.items()}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


def psnr(actual: Tensor, expected: Tensor) -> float | None:
    """In dB, for values from 0 to 1. None where they are identical."""
    square = float((actual.double() - expected.double()).square().mean())
    return -10 * math.log10(square) if square else None
