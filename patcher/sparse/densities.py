"""How a head's measured error steers its density. Densities come in steps, so that steering is a lookup."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# In V-JEPA 2's and dinov2's heads, the error goes about with (density + _OFFSET) ** -_POWER.
_LEAST, _OFFSET, _POWER, _STEP = 0.03, 0.05, 1 / 0.6, 1.04
DENSITIES = tuple(min(1.0, (_LEAST + _OFFSET) * _STEP**step - _OFFSET) for step in range(67))
_FIRST = 0.12
_MOST_STEPS = 20  # at once, in either direction
# As shares of the budget. A trial that passes is kept. One that fails aims lower, as its next result is final.
_AIM, _PASSES, _AIM_AFTER_FAILING = 0.9, 0.98, 0.78


def step_of(density: float) -> int:
    """The index of the nearest of DENSITIES."""
    step = round(math.log((min(density, 1.0) + _OFFSET) / (_LEAST + _OFFSET), _STEP))
    return max(0, min(step, len(DENSITIES) - 1))


class Goal(NamedTuple):
    budget: float
    densest: float  # a head that needs more is not run
    cap: float = 1.0  # no head gets more, whatever its error
    fixed: float | None = None  # every head gets this

    def steer(self, steps: Tensor, errors: Tensor) -> None:
        """Moves each head to the density that should keep it a little under the budget."""
        moves = torch.bucketize(errors, _edges(self.budget, errors.device)[0])
        steps.add_(moves).sub_(_MOST_STEPS).clamp_(0, step_of(self.cap))

    def lift(self, steps: Tensor, errors: Tensor) -> None:
        """The same for the heads that are over it. Less density is never taken untried."""
        steps.add_(torch.bucketize(errors, _edges(self.budget, errors.device)[1])).clamp_(max=step_of(self.cap))


@functools.lru_cache(maxsize=64)
def _edges(budget: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The errors that each call for one more step."""
    factors = _STEP ** (_POWER * torch.arange(-_MOST_STEPS, _MOST_STEPS, dtype=torch.float32, device=device))
    return factors * (budget * _AIM), (factors[_MOST_STEPS:] * (budget * _AIM_AFTER_FAILING)).clamp(
        min=budget * _PASSES
    )


@dataclass
class Memory:
    """What the latest step showed of some heads."""

    steps: Tensor | None = None  # [heads, 1]: the densities to try next, as indices into DENSITIES

    def recall(self, q: Tensor, goal: Goal) -> Tensor:
        if self.steps is not None and not goal.fixed:
            return self.steps.clone()  # one that was made under inference mode cannot change outside it
        return q.new_full((len(q), 1), step_of(goal.fixed or _FIRST), dtype=torch.int64)

    def keep(self, steps: Tensor, errors: Tensor, skipped: Tensor, goal: Goal) -> None:
        """A head that was too dense to run is next tried at less, in case it has become easier."""
        goal.steer(steps, errors.masked_fill(skipped, 0))
        self.steps = steps
