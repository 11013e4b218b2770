"""Runs some heads on a library's sparse kernel, which picks its own blocks, with our order and our correction."""

import math
from itertools import groupby

import torch
from torch import Tensor

from ..backends.base import SPARSE_KERNEL_BLOCK, SparseKernel
from ..backends.stages import Heads, Order, Regrouping, RowStats, Stages
from ..call import head_chunks
from . import chunk_attention, sampling
from .chunk_attention import HeadChunk, to_device
from .regrouping import of_heads, regroup
from .thresholds import LEAST_DENSITY, HeadOutcome
from .torch_stages import norm_limit

_THRESHOLD_STEP = 0.25  # thresholds are rounded down to this, so that heads share launches


def _density(threshold: float) -> float:
    """The share of blocks that gives a typical head about the error that this threshold does on our own kernels."""
    return max(LEAST_DENSITY, 0.17 * math.exp(2 - threshold / 2) - 0.05)


def _launch(
    kernel: SparseKernel, job: HeadChunk, orders: Regrouping, wanted: dict[int, tuple[float, int, int]]
) -> None:
    """`wanted` has, for each head to run, its density and how many of its queries and keys are inliers."""
    heads = job.heads
    at_once = max(1, job.workspace // (6 * heads.k[0].nbytes))  # four copies, and the kernel's own workspace
    for density, alike in groupby(sorted(wanted, key=wanted.__getitem__), lambda head: wanted[head][0]):
        numbers = list(alike)
        for first in range(0, len(numbers), at_once):
            some = numbers[first : first + at_once]
            chosen = to_device(torch.tensor(some, device="cpu"), heads.q.device)
            rows, columns = ((chosen[:, None], order.tokens[chosen].long()) for order in (orders.of_q, orders.of_k))
            q, k, v = heads.q[rows][None], heads.k[columns][None], heads.v[columns][None]
            inliers = min(wanted[head][1] for head in some), min(wanted[head][2] for head in some)
            heads.out[rows] = kernel(q, k, v, heads.scale, density, inliers)[0]


def _row_stats(stages: Stages, heads: Heads, order: Order, ran: Tensor) -> RowStats:
    """The kernel tells nothing of its rows, so each inlier counts as wholly pooled."""
    stats, tokens, queries = sampling.new_stats(heads.q), order.tokens.long(), heads.q.shape[1]
    is_inlier = torch.arange(queries, device=tokens.device) < order.inliers
    stats.pooled.zero_().scatter_(1, tokens, is_inlier.float())
    stats.risks.zero_().scatter_(1, tokens, stages.centre(heads, order)[1])
    stats.levels.zero_()[:, :queries] = torch.linalg.vector_norm(heads.out, dim=2, dtype=torch.float32)
    stats.levels.masked_fill_(~ran, torch.nan)
    return stats


def run(kernel: SparseKernel, job: HeadChunk) -> list[HeadOutcome]:
    """The kernel can only be measured after it has run, so heads that miss run again. That takes three GPU syncs."""
    stages, goal, (count, tokens, _), device = job.stages, job.goal, job.heads.q.shape, job.heads.q.device
    # The kernel always attends to the blocks beside a query's own, so one order errs less than two.
    keys = job.heads.k.shape[1]
    regrouping = regroup(
        stages, job.heads, job.exact, SPARSE_KERNEL_BLOCK, workspace=job.workspace, one_order=keys == tokens
    )
    counts = regrouping.of_q.inliers, regrouping.of_k.inliers
    limits = torch.cat([chunk_attention.highest_densities(job, regrouping), *counts], 1).tolist()
    thresholds, densities = job.history.thresholds(count, goal), torch.zeros(count, 1, device="cpu").float()
    chunks = head_chunks(count, job.workspace // (64 * tokens))

    def launch(due: list[int]) -> None:
        thresholds.div_(_THRESHOLD_STEP).floor_().mul_(_THRESHOLD_STEP).clamp_(max=6.0)
        wanted = {}
        for head in due:
            density = goal.fixed_density or min(_density(float(thresholds[head])), goal.timed_density or 1)
            highest, query_inliers, key_inliers = limits[head]
            if goal.fixed_density or goal.timed_density or density <= highest:
                wanted[head] = density, int(query_inliers), int(key_inliers)
                densities[head] = 1 - (1 - density) * (query_inliers / tokens) * (key_inliers / keys)
        _launch(kernel, job, regrouping, wanted)

    def measured(some: slice) -> tuple[Heads, RowStats]:
        heads, ran = of_heads(job.heads, some), to_device(densities[some] > 0, device)
        return heads, _row_stats(stages, heads, of_heads(regrouping.of_q, some), ran)

    def errors_of(some: slice) -> Tensor:
        heads, stats = measured(some)
        sample = sampling.after_attending(stages, heads, stats)
        return stages.fit(heads, of_heads(regrouping, some), stats, sample, budget=goal.budget).estimate[:, :2]

    launch(list(range(count)))
    if not goal.fixed_density:
        errors = torch.tensor(torch.cat([errors_of(some) for some in chunks]).tolist(), device="cpu").float()
        misses = errors[:, 1:] > goal.budget
        goal.adjust(thresholds, errors[:, :1].masked_fill(~misses, torch.nan))
        launch(misses[:, 0].nonzero()[:, 0].tolist())
    redo, estimates = job.heads.q.new_empty(count, tokens, dtype=torch.bool), []
    for some in chunks:
        (heads, stats), own = measured(some), of_heads(regrouping, some)
        estimates.append(
            chunk_attention.correct(
                job, heads, own, stats, limit=norm_limit(heads.v), target=heads.out, redo=redo[some]
            )
        )
    return chunk_attention.finish(
        job, to_device(thresholds, device), torch.cat(estimates), to_device(densities, device), redo=redo
    )
