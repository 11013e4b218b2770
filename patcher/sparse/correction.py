"""A few exact rows of each head. They measure its error, and teach a correction that is linear in the query."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.stages import FEATURES, Heads, Stages
from ..execution.rows import attend_rows
from .regrouping import Regrouping
from .torch_stages import regressors

_RIDGE = 8.0
# A row's risk is the least one, plus the steps times the square of how far it strays, over the mean row.
_LEAST_RISK, _RISK_STEPS, _FURTHEST = 10, 24, 30


@functools.lru_cache(maxsize=16)
def _constants(queries: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The middles of one stretch for each sampled row, from 0 to 1; the ridge; and the least risk."""
    rows = min(max(256, queries // 8192 * 64), 512)
    steps = torch.arange(rows, dtype=torch.float32, device=device)
    return (
        (steps + 0.5) / rows,
        torch.eye(FEATURES, dtype=torch.float32, device=device) * (_RIDGE * queries / rows),
        steps[_LEAST_RISK],
    )


class Sample(NamedTuple):
    """The rows are weighted by their chance of being drawn, so sums over them stand for sums over all others."""

    places: Tensor  # [heads, rows]: in the new order
    rows: Tensor  # [heads, rows, 1]: in the caller's
    exact: Tensor  # [heads, rows, size]
    weight: Tensor  # [heads, rows, 1]
    design: Tensor  # [heads, rows, FEATURES]: the weighted regressors, which are 0 for an outlier
    solver: Tensor  # [heads, FEATURES, rows]: turns the weighted errors into the correction's weights
    # [heads, rows]: what the fit leaves of a row, over this, is what a fit without that row would leave, as a share of
    # the usual rows' norm. Loud outliers then hide no error.
    divisor: Tensor

    def fit(self, found: Tensor) -> tuple[Tensor, Tensor]:
        """From results for the rows: the correction's weights, and each head's error after it, as [heads, 1].

        The error includes one standard error of its own estimate.
        """
        errors = (self.exact - found).mul_(self.weight)
        weights = self.solver @ errors
        left = errors.baddbmm_(self.design, weights, alpha=-1).norm(dim=2).div_(self.divisor)
        return weights, torch.hypot(left.norm(2, 1, keepdim=True), left.norm(4, 1, keepdim=True))

    def taken_from(self, out: Tensor) -> Tensor:
        return out.gather(1, self.rows.expand_as(self.exact))

    def put_in(self, out: Tensor) -> None:
        out.scatter_(1, self.rows.expand_as(self.exact), self.exact.to(out.dtype))


def draw(stages: Stages, heads: Heads, regrouping: Regrouping, strays: Tensor) -> Sample:
    """Rows from all along the new order, and most of those that stray from their block.

    A few such rows can hold most of a head's error, and evenly spread ones would miss them. It uses up `strays`.
    """
    order, (_, queries, size) = regrouping.of_q, heads.q.shape
    middles, ridge, least = _constants(queries, heads.q.device)
    strays.div_(strays.mean(1, keepdim=True)).nan_to_num_(0).clamp_(max=_FURTHEST)
    risks = torch.addcmul(least, strays, strays, value=_RISK_STEPS, out=strays)
    running = risks.cumsum(1, dtype=torch.int32)  # a GPU's running sums of floats do not repeat
    marks = running[:, -1:] * middles
    places = torch.searchsorted(running, marks.int())
    stands_for = (marks[:, :1] / risks.gather(1, places)).mul_(2)[..., None]
    rows = order.tokens.gather(1, places).long()[..., None]
    some_q = heads.q.gather(1, rows.expand(-1, -1, size))
    exact = attend_rows(some_q[None], heads.k[None], heads.v[None], None, heads.scale)[0]
    is_usual = (places < order.usual)[..., None]
    norm = (exact * (stands_for * is_usual).sqrt_()).norm(dim=(1, 2))[:, None]
    weight = stands_for.sub_(1).clamp_(min=0).sqrt_()  # a drawn row will be exact itself
    design = regressors(some_q, regrouping.projection).mul_(weight * is_usual)
    root = stages.whiten(torch.baddbmm(ridge, design.mT, design))
    whitened = design @ root
    divisor = torch.addcmul(norm, norm, whitened.square().sum(2), value=-1)
    return Sample(places, rows, exact, weight, design, root @ whitened.mT, divisor)
