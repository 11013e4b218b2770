"""Draws the few rows of each head that are computed exactly. They measure its error, and teach the correction."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import lasting
from ..backends.stages import SAMPLED_ROWS, STRETCH, Heads, Order, RowStats, Sample, Stages

# A row's sampling weight is _LEAST + _TYPICAL * (its risk / the mean risk) ** 2.
_LEAST, _TYPICAL = 6, 24
# Squared risks, as shares of the rows for each one that is sampled. A row above the first would only be drawn twice.
# One above the second is unlike any that the sample has, and can spoil a short stretch alone.
_HIGHEST_RISK, _ALWAYS_REDONE = 1.5, 0.75


@lasting.cached
def _constants(device: torch.device) -> tuple[Tensor, Tensor]:
    """Evenly spaced points from 0 to 1, one for each sampled row; and _LEAST."""
    steps = torch.arange(SAMPLED_ROWS, dtype=torch.float32, device=device)
    return (steps + 0.5) / len(steps), steps[_LEAST]


def _draw(risks: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """Rising indices from all along [heads, rows], and how many rows each stands for.

    A few risky rows can hold most of a head's error, and evenly spread ones would miss them. It turns the risks into
    the sampling weights.
    """
    points, least = _constants(risks.device)
    highest = (_HIGHEST_RISK * queries / SAMPLED_ROWS) ** 0.5
    risks.div_(risks.mean(1, keepdim=True)).nan_to_num_(0).clamp_(max=highest)
    weights = torch.addcmul(least, risks, risks, value=_TYPICAL, out=risks)
    running = weights[:, :queries].cumsum(1, dtype=torch.int32)  # a GPU's running sums of floats do not repeat
    marks = running[:, -1:] * points
    indices = torch.searchsorted(running, marks.int())
    return indices, (marks[:, 1:2] - marks[:, :1]) / weights.gather(1, indices)


def new_stats(q: Tensor) -> RowStats:
    heads, queries, _ = q.shape
    return RowStats(*q.new_empty(3, heads, queries + -queries % STRETCH, dtype=torch.float32))


def before_attending(stages: Stages, heads: Heads, of_q: Order, distances: Tensor) -> tuple[Sample, Tensor, RowStats]:
    """A sample of the queries that lie far from their block's mean, their indices in the order, and stats to probe."""
    indices, stands_for = _draw(distances.clone(), heads.q.shape[1])
    rows, stats = of_q.tokens.gather(1, indices).long(), new_stats(heads.q)
    exact = stages.attend_rows(heads, rows)
    stats.risks.zero_()
    # Neighbours in the sample are alike, and stand in for a row's block.
    stats.levels.scatter_(1, rows, F.avg_pool1d(exact.norm(dim=2), 3, 1, 1, count_include_pad=False))
    return Sample(rows, stands_for, exact), indices, stats


def after_attending(stages: Stages, heads: Heads, stats: RowStats) -> Sample:
    """A sample of the risky rows. It turns `stats.risks` into the sampling weights, in which cutoffs are given."""
    queries = heads.q.shape[1]
    rows, stands_for = _draw(stats.risks, queries)
    highest_cutoff = _LEAST + _TYPICAL * _ALWAYS_REDONE * queries / SAMPLED_ROWS
    return Sample(rows, stands_for, stages.attend_rows(heads, rows), highest_cutoff)


def put_in(sample: Sample, out: Tensor, stats: RowStats) -> None:
    """Gives the sampled rows their exact results, which then need no correction."""
    out.scatter_(1, sample.rows[..., None].expand_as(sample.exact), sample.exact.to(out.dtype))
    stats.pooled.scatter_(1, sample.rows, 0)
