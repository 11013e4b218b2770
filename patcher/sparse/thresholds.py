"""How a head's measured error moves its threshold: the importance above which a block is exact."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_DENSITY = 0.015  # the pooled keys cost 3%, so less would gain little
# In trained models the logarithm of a head's error rises by 0.4 to 1 with the threshold. Taking a high slope makes
# moves short, so that they seldom overshoot.
_SLOPE, _LARGEST_MOVE = 0.9, 3.0
_FIRST_AT_A_TENTH = 4.0  # the threshold that gives a typical head an error of 0.1
_AIM = 0.95  # as a share of the budget. A head that just misses has its riskiest rows redone, which costs little.


class Goal(NamedTuple):
    budget: float
    max_density: float  # a head that needs more is not run
    timed_density: float | None = None  # while a route is timed, no head gets more, whatever its error
    fixed_density: float | None = None  # every head gets this, and no row is redone

    @property
    def allowed_error(self) -> float:
        return 1e9 if self.fixed_density else self.budget

    def adjust(self, thresholds: Tensor, errors: Tensor) -> None:
        """Moves each head's threshold to where its error should be a little under the budget."""
        moves = errors.div(_AIM * self.budget).log_().nan_to_num_(0).clamp_(-_LARGEST_MOVE, _LARGEST_MOVE)
        thresholds.sub_(moves, alpha=1 / _SLOPE)


class HeadOutcome(NamedTuple):
    """What a call did in one head."""

    threshold: float
    first_error: float  # before any row was redone; not finite if the head did not run
    error: float  # infinite if the head is left to another route
    density: float  # with the rows that were redone
    redone: float  # their share


@dataclass
class History:
    """Some heads' outcomes in their layer's latest call."""

    heads: list[HeadOutcome] | None = None

    def must_probe(self, some: slice) -> bool:
        """Whether the latest call says too little about the threshold that any of these heads needs."""
        return self.heads is None or any(math.isinf(head.error) for head in self.heads[some])

    def thresholds(self, count: int, goal: Goal) -> Tensor:
        """Where each head starts, as [heads, 1] on the CPU. The budget may be another than in the latest call."""
        known = [(head.threshold, head.first_error) for head in self.heads or ()] or [(math.nan, math.nan)] * count
        pairs = [pair if all(map(math.isfinite, pair)) else (_FIRST_AT_A_TENTH, 0.1) for pair in known]
        thresholds, errors = torch.tensor(pairs, dtype=torch.float32, device="cpu").split(1, 1)
        goal.adjust(thresholds, errors)
        return thresholds.contiguous()
