"""Chooses the next error budget to try. PSNR falls about linearly with a budget's logarithm, so a secant finds it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

LEAST, MOST = 0.01, 0.5
MOST_TRIES = 4
_SLOPE = 20.0  # dB for each tenfold budget, if a picture's error grows in step with a layer's
_NEAR = 2.0  # dB above the target, where a larger budget would gain too little for another generation
_FINEST_STEP, _LARGEST_STEP = 1.2, 4.0  # between budgets


class TriedBudget(NamedTuple):
    budget: float
    psnr: float


def next_budget(points: Sequence[TriedBudget], target: float) -> float | None:
    """None where the largest budget that holds the target is known well enough. `points` has at least one."""
    missed = min((point for point in points if point.psnr < target), default=None)
    below = (point for point in points if point.psnr >= target and (missed is None or point.budget < missed.budget))
    held, aim = max(below, default=None), target + _NEAR / 2
    if held and held.psnr < target + _NEAR:
        return None
    if held and missed:
        # A held budget at which nothing ran sparse has a PSNR far off the line, so the guess keeps to the middle.
        share = min(max((held.psnr - aim) / (held.psnr - missed.psnr), 0.25), 0.75)
        budget = held.budget * (missed.budget / held.budget) ** share
    else:
        nearest = held or min(points)
        others = (point for point in points if point.budget != nearest.budget)
        other = min(others, key=lambda point: abs(point.budget - nearest.budget), default=None)
        slope = (other.psnr - nearest.psnr) / math.log10(nearest.budget / other.budget) if other else _SLOPE
        factor = 10 ** ((nearest.psnr - aim) / min(max(slope, _SLOPE / 2), 2 * _SLOPE))
        factor = min(max(factor, _FINEST_STEP), _LARGEST_STEP) if held else min(factor, 1 / _FINEST_STEP)
        budget = nearest.budget * max(factor, 1 / _LARGEST_STEP)
    budget = float(f"{min(max(budget, LEAST), MOST):.2g}")
    too_close = held and missed and missed.budget < _FINEST_STEP * held.budget
    is_new = (not held or budget > held.budget) and (not missed or budget < missed.budget)
    return budget if is_new and not too_close else None
