"""Finds the tokens that are unlike the rest, such as text or audio in joint attention."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .regrouping import spread

HEADS, WIDTH = 4, 64  # an outlier stands out everywhere, so a few heads and channels are enough to find it
_SAMPLED_TOKENS = 1024
_TYPICAL_SHARE = 0.75
_DISTANCE = 4.0  # squared, over the median token's
_RUN = 16
# Beyond these shares, far tokens are a part of the picture, and exact rows for them would cost too much.
_MOST_SCATTERED = 1 / 128
_MOST_IN_RUNS = 1 / 6


class Split(NamedTuple):
    """Positions of tokens. Outliers are computed exactly, as queries and as keys."""

    usual: Tensor
    outliers: Tensor


def _whitening(sample: Tensor) -> tuple[Tensor, Tensor]:
    mean = sample.mean(1, keepdim=True)
    covariance = (sample - mean).mT @ (sample - mean)
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    diagonal += 1e-3 * diagonal.mean(1, keepdim=True) + 1e-20
    identity = torch.eye(sample.shape[2], device=sample.device).expand_as(covariance)
    return mean, torch.linalg.solve_triangular(torch.linalg.cholesky_ex(covariance).L.mT, identity, upper=True)


def _distances(points: Tensor, sample: Tensor) -> Tensor:
    """Each token's squared Mahalanobis distance from the sample, summed over the heads."""
    mean, whitening = _whitening(sample)
    return torch.baddbmm(-mean @ whitening, points, whitening).square_().sum(2).sum(0)


def _in_runs(flags: Tensor) -> Tensor:
    """The flags that belong to a run of at least _RUN."""
    starts = -F.max_pool1d(-flags.float()[None], _RUN, 1)
    return F.max_pool1d(F.pad(starts, (_RUN - 1, _RUN - 1)), _RUN, 1)[0] > 0


def find(tokens: Tensor) -> Split:
    """Splits [heads, tokens, size] into the tokens that lie far outside where most do, and the others."""
    points, total = tokens[:HEADS, :, :WIDTH].float(), tokens.shape[1]
    # Text and audio come first or last, and a tight group inside the sample would hide itself.
    sample = points[:, total // 8 + spread(total * 3 // 4, _SAMPLED_TOKENS, tokens.device)]
    typical = _distances(sample, sample).topk(int(_SAMPLED_TOKENS * _TYPICAL_SHARE), largest=False).indices
    distances = _distances(points, sample[:, typical])
    far = distances > _DISTANCE * distances.median()
    runs = _in_runs(far)
    furthest = distances > distances.topk(int(total * _MOST_SCATTERED)).values[-1]
    flags = (far & furthest) | (runs & (runs.sum() <= total * _MOST_IN_RUNS))
    order, usual = flags.to(torch.uint8).argsort(stable=True), total - int(flags.sum())
    return Split(order[:usual], order[usual:])
