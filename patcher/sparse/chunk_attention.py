"""Runs some heads sparse, each at about the least density that keeps its budget."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import lasting
from ..backends.stages import KEY_BLOCK, Blocks, Correction, Heads, Regrouping, RowStats, Stages
from ..call import head_chunks
from . import sampling
from .regrouping import ExactTokens, of_heads, regroup
from .thresholds import LEAST_DENSITY, Goal, HeadOutcome, History

_RANKED = 4096  # blocks of a head, whose importance tells the threshold for a density
_PROBES = 2
_ROUNDING = 1 / 3  # of the budget, which int8 scores may take. That adds a twentieth to the error.


class HeadChunk(NamedTuple):
    """Some heads of one block of a call. Their `out` may be their q."""

    stages: Stages
    heads: Heads
    exact: ExactTokens
    goal: Goal
    history: History
    workspace: int  # the bytes that a chunk of these heads may take
    before_writing: Callable[[], None] = lambda: None  # is called whenever `heads.out` is about to change


class _ThresholdLimits(NamedTuple):
    """Each is [heads, 1]. A higher threshold gives a lower density."""

    highest: Tensor
    lowest: Tensor


def to_device(numbers: Tensor, device: torch.device) -> Tensor:
    """With no wait for the device."""
    return numbers.to(device, non_blocking=device.type == "cuda")


@lasting.cached
def _lattice(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    steps = torch.arange(_RANKED, device=device)
    return steps * rows // _RANKED, steps * 2531 % _RANKED * columns // _RANKED


def highest_densities(job: HeadChunk, regrouping: Regrouping) -> Tensor:
    """[heads, 1]: the share of the inliers' blocks that may be exact, for all that is computed to be in the goal."""
    skipped = (1 + 1 / KEY_BLOCK - job.goal.max_density) * job.heads.q.shape[1] * job.heads.k.shape[1]
    return 1 - skipped / regrouping.of_q.inliers.float().mul_(regrouping.of_k.inliers)


def _limit_ranks(job: HeadChunk, regrouping: Regrouping) -> Tensor:
    """[heads, 2]: the ranks among the lattice's blocks of the least and the highest density."""
    goal, inliers = job.goal, regrouping.of_q.inliers
    ranks = inliers.new_full(
        (len(inliers), 2), int((goal.fixed_density or LEAST_DENSITY) * (_RANKED - 1)), dtype=torch.int64
    )
    if goal.timed_density:
        ranks[:, 1:] = int(goal.timed_density * (_RANKED - 1))
    elif not goal.fixed_density:
        ranks[:, 1:] = highest_densities(job, regrouping).clamp_(0, 1).mul_(_RANKED - 1)
    return ranks


def _thresholds_at(importance: Tensor, ranks: Tensor) -> _ThresholdLimits:
    rows, columns = _lattice(importance.shape[1], importance.shape[2], importance.device)
    ranked = importance[:, rows, columns].sort(descending=True).values
    return _ThresholdLimits(*ranked.gather(1, ranks).split(1, 1))


def _probe(
    job: HeadChunk, heads: Heads, regrouping: Regrouping, blocks: Blocks, thresholds: Tensor, limits: _ThresholdLimits
) -> None:
    """Tries each head's threshold on a sample of its rows, and adjusts it."""
    sample, indices, stats = sampling.before_attending(job.stages, heads, regrouping.of_q, blocks.distances)
    for _ in range(_PROBES):
        job.stages.probe(heads, blocks, thresholds.clamp_(limits.lowest, limits.highest), indices, stats=stats)
        fit = job.stages.fit(heads, regrouping, stats, sample, budget=job.goal.budget)
        job.goal.adjust(thresholds, fit.estimate[:, :1])


def correct(
    job: HeadChunk, heads: Heads, regrouping: Regrouping, stats: RowStats, limit: Tensor, target: Tensor, redo: Tensor
) -> Tensor:
    """Measures `heads.out` and writes it to `target`, corrected. Returns `Fit.estimate`."""
    stages, budget = job.stages, job.goal.allowed_error
    sample = sampling.after_attending(stages, heads, stats)
    if job.goal.fixed_density:
        sample = sample._replace(highest_cutoff=math.inf)
    fit = stages.fit(heads, regrouping, stats, sample, budget=budget)
    sampling.put_in(sample, heads.out, stats)
    job.before_writing()
    stages.correct(
        heads, Correction(regrouping.projection, stats, sample, fit, norm_limit=limit), budget, target, redo=redo
    )
    return fit.estimate


def _redo_rows(job: HeadChunk, redo: Tensor, counts: Tensor, most: int) -> None:
    """Computes the flagged rows exactly. `counts` has their number in each head, which is at most `most`."""
    count, queries, size = job.heads.out.shape
    for some in head_chunks(count, job.workspace // 2 // (32 * queries)):
        heads = of_heads(job.heads, some)
        flags, rows = redo[some].to(torch.uint8).sort(descending=True, stable=True)
        at_once = max(1, job.workspace // 2 // (len(rows) * size * 16))
        for first in range(0, most, at_once):
            span = slice(first, min(most, first + at_once))
            exact = job.stages.attend_rows(heads, rows[:, span].contiguous(), counts[some] - first)
            index = rows[:, span, None].expand_as(exact)
            result = torch.where(flags[:, span, None].bool(), exact.to(heads.out.dtype), heads.out.gather(1, index))
            heads.out.scatter_(1, index, result)


def finish(job: HeadChunk, thresholds: Tensor, estimates: Tensor, densities: Tensor, redo: Tensor) -> list[HeadOutcome]:
    """Waits for the device, and redoes the flagged rows. Each tensor has a row for each head."""
    counts, queries, outcomes = redo.sum(1, keepdim=True), redo.shape[1], []
    table = torch.cat([thresholds, estimates[:, :2], densities, counts], 1).tolist()
    for threshold, first_error, error, density, count in table:
        redone, error = count / queries, error if error <= job.goal.allowed_error else math.inf
        outcomes.append(HeadOutcome(threshold, first_error, error, density + redone * (1 - density), redone=redone))
    if most := max(int(count) for *_, count in table):
        _redo_rows(job, redo, counts, most)
    job.history.heads = outcomes
    return outcomes


def run(job: HeadChunk) -> list[HeadOutcome]:
    """Runs the stages in order. With the Triton stages, it takes one GPU sync.

    1. Regroup the tokens of all heads. Then, for as many heads at a time as the workspace holds:
    2. Score each pair of blocks.
    3. Probe for each head's threshold, unless the layer's latest call tells it.
    4. Attend.
    5. Measure the error on sampled rows, and correct the output.
    6. Last, read the errors back and redo the flagged rows exactly.
    """
    stages, goal = job.stages, job.goal
    (count, queries, _), keys = job.heads.q.shape, job.heads.k.shape[1]
    regrouping = regroup(stages, job.heads, job.exact, stages.query_block(queries, keys), workspace=job.workspace)
    ranks, in_place = _limit_ranks(job, regrouping), job.heads.out is job.heads.q
    thresholds = to_device(job.history.thresholds(count, goal), ranks.device)
    redo, counts, estimates = ranks.new_empty(count, queries, dtype=torch.bool), [], []
    for some in head_chunks(count, job.workspace // head_bytes(stages, job.heads, in_place)):
        heads, chunk_regrouping = of_heads(job.heads, some), of_heads(regrouping, some)
        target, chunk_thresholds = heads.out, thresholds[some]
        if in_place:  # a head that misses still needs its q
            heads = heads._replace(out=heads.q.new_empty(heads.q.shape))
        blocks = stages.score_blocks(heads, chunk_regrouping.of_q, chunk_regrouping.of_k, _ROUNDING * goal.budget)
        limits = _thresholds_at(blocks.importance, ranks[some])
        if job.history.must_probe(some) and not goal.fixed_density:
            _probe(job, heads, chunk_regrouping, blocks, thresholds=chunk_thresholds, limits=limits)
        chunk_thresholds.clamp_(limits.lowest if goal.fixed_density or goal.timed_density else None, limits.highest)
        within_max_density = chunk_thresholds >= limits.lowest
        stats, norm_limit = sampling.new_stats(heads.q), blocks.norm_limit
        counts.append(stages.attend(heads, blocks, chunk_thresholds, within_max_density, stats=stats))
        del blocks
        estimates.append(correct(job, heads, chunk_regrouping, stats, limit=norm_limit, target=target, redo=redo[some]))
        del heads, stats  # before the next chunk's are made
    densities = torch.cat(counts).mean(1, keepdim=True, dtype=torch.float32).div_(keys // KEY_BLOCK)
    return finish(job, thresholds, torch.cat(estimates), densities.add_(1 / KEY_BLOCK), redo=redo)


def head_bytes(stages: Stages, heads: Heads, in_place: bool) -> int:
    """The workspace that `run` takes for one head."""
    return stages.head_bytes(heads) + (heads.q[0].nbytes if in_place else 0)
