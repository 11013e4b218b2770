"""Which step a sampler is on, and where that lies in the whole way from noise to picture."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_BISECTIONS = 14


def own_step(options: dict[str, Any]) -> int | None:
    """From 0, within the sampler that is running."""
    schedule, now = options.get("sample_sigmas"), options.get("sigmas")
    if schedule is None or now is None:
        return None
    return int((schedule[1:] >= float(now.max()) * (1 - 1e-5)).sum())


def _percent(sigma: float, percent_to_sigma: Callable[[float], float]) -> float:
    """ComfyUI's measure of progress: 0 is pure noise, and 1 the finished picture."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if percent_to_sigma(middle) > sigma else (low, middle)
    return (low + high) / 2


def place(schedule: Tensor, percent_to_sigma: Callable[[float], float]) -> tuple[int, int]:
    """The steps before this sampler's first, and those of the whole way, if all were as long as its own.

    The second sampler of a pair, or one with denoise below 1, joins part of the way along.
    """
    steps = len(schedule) - 1
    start, end = (_percent(float(schedule[index]), percent_to_sigma) for index in (0, -1))
    if end <= start:  # it adds noise, or stands still
        return 0, steps
    before, after = (round(steps * share / (end - start)) for share in (start, 1 - end))
    return before, before + steps + after
