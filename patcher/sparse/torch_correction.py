"""The stages that measure and correct a sparse result, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import stages
from ..backends.stages import STRETCH, Correction, Fit, Heads, Projection, Regrouping, RowStats, Sample
from ..execution.rows import attend_rows
from .regrouping import of_heads
from .torch_regrouping import TorchRegrouping, normalised, spans


def _rows(tokens: Tensor, rows: Tensor) -> Tensor:
    return tokens.gather(1, rows[..., None].expand(-1, -1, tokens.shape[2]))


def _regressors(q: Tensor, projection: Projection) -> Tensor:
    """The queries' features, with a constant in the last one's place."""
    features = (normalised(q, projection) @ projection.matrix).clamp_(-stages.FEATURE_LIMIT, stages.FEATURE_LIMIT)
    features[..., -1].fill_(1)
    return features


def _with_standard_error(squares: Tensor) -> Tensor:
    return (squares.sum(-1) + squares.norm(dim=-1)).sqrt_()


class TorchCorrection(TorchRegrouping):
    def attend_rows(self, heads: Heads, rows: Tensor, counts: Tensor | None = None) -> Tensor:
        q, k, v = (x[None] for x in (_rows(heads.q, rows), heads.k, heads.v))
        if counts is None:
            return attend_rows(q, k, v, None, scale=heads.scale)[0]
        found = q.new_empty(*rows.shape, v.shape[3], dtype=torch.float32)
        for head, count in enumerate(counts.flatten().tolist()):
            if count > 0:
                one = slice(head, head + 1)
                found[one, :count] = attend_rows(q[:, one, :count], k[:, one], v[:, one], None, scale=heads.scale)[0]
        return found

    def fit(self, heads: Heads, regrouping: Regrouping, stats: RowStats, sample: Sample, budget: float) -> Fit:
        rows, queries, device = sample.rows, heads.q.shape[1], sample.rows.device
        pooled, risks, levels = (each.gather(1, rows) for each in stats)
        levels += 1e-18
        others = (sample.stands_for - 1).clamp_(min=0)  # a drawn row will be exact itself
        errors = (sample.exact - _rows(heads.out, rows)).mul_((others.sqrt() / levels)[..., None])
        design = _regressors(_rows(heads.q, rows), regrouping.projection).mul_((others.sqrt() * pooled)[..., None])
        gram = design.mT @ design
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += (diagonal.mean(1, keepdim=True) + queries * stages.LEAST_VARIANCE) * (stages.RIDGE / rows.shape[1])
        root = self.whiten(gram)
        whitened = design @ root
        weights = root @ (whitened.mT @ errors)
        left = (errors.baddbmm_(design, weights, alpha=-1).norm(dim=2) / (1 - whitened.square().sum(2))).square_()

        cutoffs = stages.LOWEST_CUTOFF * 2 ** (
            torch.arange(stages.CUTOFFS, device=device).float() / stages.CUTOFFS_IN_A_DOUBLING
        )
        cutoffs[-1:].fill_(torch.inf)
        kept = left[:, None] * (risks[:, None] <= cutoffs[:, None])
        squares = levels.square_()
        loudness = squares / (squares * sample.stands_for).sum(1, keepdim=True)
        of_cutoffs = torch.maximum(
            _with_standard_error(kept * loudness[:, None]),
            _with_standard_error(kept / regrouping.of_q.inliers[:, None].clamp(min=1)) / stages.ROW_BUDGETS,
        )
        chosen = ((of_cutoffs <= budget).sum(1, keepdim=True) - 1).clamp_(min=0)
        cutoff = cutoffs[chosen].clamp_(max=sample.highest_cutoff)
        estimate = torch.cat([of_cutoffs[:, -1:], of_cutoffs.gather(1, chosen), cutoff], 1)
        return Fit(weights, left, estimate)

    def correct(self, heads: Heads, correction: Correction, budget: float, target: Tensor, redo: Tensor) -> None:
        (count, queries, size), device = heads.out.shape, heads.out.device
        projection, stats, sample, fit, norm_limit = correction
        misses = _missed_stretches(correction, budget).repeat_interleave(STRETCH, 1)
        stands_out = stats.risks * _loudness(stats.levels).square_() > sample.highest_cutoff
        flagged = ((stats.risks > fit.estimate[:, 2:]) | misses | stands_out) & (stats.pooled > 0)
        is_wild = ~(torch.linalg.vector_norm(heads.out, dim=2, dtype=torch.float32) <= norm_limit)
        keeps_budget = fit.estimate[:, 1:2] <= budget
        redo.copy_((flagged[:, :queries] | is_wild) & keeps_budget)
        gains = (stats.pooled * stats.levels).nan_to_num_(0)[:, :queries, None]
        written, largest = (keeps_budget & ~redo)[..., None], torch.finfo(target.dtype).max
        for some in spans(count, queries * size, device):
            for span in spans(queries, size, device):
                features = _regressors(heads.q[some, span], of_heads(projection, some)).mul_(gains[some, span])
                result = torch.baddbmm(heads.out[some, span].float(), features, fit.weights[some])
                result = result.clamp_(-largest, largest).to(target.dtype)
                target[some, span] = torch.where(written[some, span], result, target[some, span])


def _loudness(levels: Tensor) -> Tensor:
    """Each row's level, over the geometric mean of its stretch's."""
    stretches = levels.unflatten(1, (-1, STRETCH))
    is_real = stretches > 0
    logs = torch.where(is_real, stretches, 1).log_()
    mean_log = logs.sum(2, keepdim=True) / is_real.sum(2, keepdim=True).clamp_(min=1)
    return (stretches / mean_log.exp_()).flatten(1)


def _missed_stretches(correction: Correction, budget: float) -> Tensor:
    """[heads, stretches]: from each one's risks, and from the errors of the sampled rows around it."""
    _, stats, sample, fit, _ = correction
    stays = stats.risks <= fit.estimate[:, 2:]
    risks = (stats.risks * (stays & (stats.pooled > 0))).unflatten(1, (-1, STRETCH)).sum(2)
    errors = fit.errors * stays.gather(1, sample.rows)
    their_risks = (stats.risks * stays).gather(1, sample.rows) * (sample.stands_for - 1).clamp_(min=0)
    sampled, side = torch.stack([errors, errors.square(), their_risks, sample.stands_for]), stages.NEARBY_ROWS
    middles = torch.arange(risks.shape[1], device=risks.device) * STRETCH + STRETCH // 2
    nearest = torch.searchsorted(sample.rows, middles.repeat(len(risks), 1)).expand(len(sampled), -1, -1)
    error, squares, their_risk, rows = F.pad(sampled, (side, side)).unfold(2, 2 * side, 1).sum(3).gather(2, nearest)
    error = error - squares.sqrt()  # less one standard error, so that no single row decides
    short = error * risks > their_risk * STRETCH * (stages.SHORT_BUDGETS * budget) ** 2
    return short | (error > rows * (stages.LONG_BUDGETS * budget) ** 2)
