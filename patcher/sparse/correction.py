"""Learns the error of pooling from a few exact rows, as a linear function of the query, to take it off all rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_RIDGE = 8.0


class Regression(NamedTuple):
    """A ridge regression from queries' coordinates, for each head."""

    everywhere: Tensor  # [heads, queries, coordinates]
    sampled: Tensor  # [heads, sampled rows, coordinates]
    solver: Tensor  # [heads, coordinates, sampled rows]: turns the sampled rows' errors into weights

    def held_out(self, errors: Tensor) -> Tensor:
        """What is left of each sampled row's error when the fit is made without that row."""
        leverage = (self.sampled * self.solver.mT).sum(2, keepdim=True)
        return torch.baddbmm(errors, self.sampled, self.solver @ errors, alpha=-1).div_(1 - leverage)

    def correct(self, out: Tensor, errors: Tensor) -> None:
        out.baddbmm_(self.everywhere.to(out.dtype), (self.solver @ errors).to(out.dtype))


def fit(q: Tensor, matrix: Tensor, rows: Tensor) -> Regression:
    """For q of [heads, queries, size], of which `rows` will be known exactly, and regrouping's matrix for them."""
    leading = (q @ matrix).float()
    deviation, mean = torch.std_mean(leading[:, rows], 1, keepdim=True)
    # Clamped, so that a query unlike all sampled ones gets no wild correction.
    everywhere = F.pad(((leading - mean) / deviation.clamp(min=1e-20)).clamp_(-4, 4), (0, 1), value=1.0)
    sampled = everywhere[:, rows]
    gram = sampled.mT @ sampled
    gram.diagonal(dim1=1, dim2=2).add_(_RIDGE)
    return Regression(everywhere, sampled, torch.linalg.solve_ex(gram, sampled.mT).result)
