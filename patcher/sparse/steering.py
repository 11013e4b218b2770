"""Runs some heads sparse, each at about the least density that keeps its budget."""

import functools
from itertools import groupby

import torch
from torch import Tensor

from ..backends.base import SPARSE_KERNEL_BLOCK, SparseKernel
from ..backends.stages import KEY_BLOCK, Heads, Stages
from .correction import Sample, draw
from .densities import DENSITIES, Goal, Memory
from .regrouping import Regrouping, groups, of_heads, regroup

_RATED = 4096  # blocks of a head, whose importance tells the level for each density
_LIKE_DENSITIES = 3  # steps, whose heads share a launch of a library's kernel

Exact = tuple[Tensor | None, Tensor | None]  # flags for the queries and the keys that stay dense


def _on(device: torch.device, numbers: list[float] | list[int], dtype: torch.dtype) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


@functools.lru_cache(maxsize=16)
def _rated_blocks(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A lattice of rows and columns, and each density's rank among them."""
    steps, ranks = torch.arange(_RATED, device=device), [int(density * (_RATED - 1)) for density in DENSITIES]
    return steps * rows // _RATED, steps * 2531 % _RATED * columns // _RATED, _on(device, ranks, torch.int64)


def _levels(importance: Tensor) -> Tensor:
    """[heads, DENSITIES]: the importance above which that share of the blocks lies."""
    rows, columns, ranks = _rated_blocks(*importance.shape[1:], importance.device)
    return importance[:, rows, columns].sort(descending=True).values.index_select(1, ranks)


@functools.lru_cache(maxsize=64)
def _usual_scores_needed(densest: float, scores: int, device: torch.device) -> Tensor:
    """For each density, how many scores must be of usual tokens for all that is computed to be within `densest`."""
    skipped = 1 + 1 / KEY_BLOCK - densest
    return _on(device, [skipped * scores / max(1 - density, 1e-6) for density in DENSITIES], torch.float32).clamp(
        min=-1
    )


def _prepare(
    stages: Stages, heads: Heads, exact: Exact, goal: Goal, block: int, one_order: bool = False
) -> tuple[Regrouping, Sample, Tensor]:
    """Also returns each head's first step of density that is too dense to gain."""
    regrouping, strays = regroup(stages, heads, exact, block, one_order)
    needed = _usual_scores_needed(goal.densest, heads.q.shape[1] * heads.k.shape[1], strays.device)
    too_dense = torch.bucketize(regrouping.of_q.usual.float().mul_(regrouping.of_k.usual), needed)
    return regrouping, draw(stages, heads, regrouping, strays), too_dense


def _corrected(stages: Stages, heads: Heads, regrouping: Regrouping, sample: Sample) -> Tensor:
    """Corrects the output. Returns each head's error, which is NaN where any of its rows is not finite."""
    weights, errors = sample.fit(sample.taken_from(heads.out))
    errors += stages.correct(heads, regrouping.of_q, regrouping.projection, weights)
    sample.put_in(heads.out)
    return errors


def on_stages(stages: Stages, heads: Heads, exact: Exact, goal: Goal, memory: Memory) -> Tensor:
    """Returns each head's error and density, as [heads, 2]. With the Triton stages, the host never waits."""
    (count, queries, _), block = heads.q.shape, stages.query_block(heads.q.shape[1])
    regrouping, sample, too_dense = _prepare(stages, heads, exact, goal, block)
    moves = () if goal.fixed else (goal.steer, goal.lift) if memory.steps is None else (goal.lift,)
    steps, counts = memory.recall(heads.q, goal), regrouping.of_q.usual.new_empty(count, -(-queries // block))
    for some in groups(heads, stages.head_bytes(heads)):
        group, rows, own = of_heads(heads, some), of_heads(sample, some), steps[some]
        of_q, of_k = of_heads(regrouping.of_q, some), of_heads(regrouping.of_k, some)
        rated = stages.rate(group, of_q, of_k, goal.budget / 2)
        levels = _levels(rated.importance)
        for move in moves:
            move(own, rows.fit(stages.probe(group, of_q, of_k, rated, levels.gather(1, own), rows.places))[1])
        stages.attend(group, of_q, of_k, rated, levels.gather(1, own), own < too_dense[some], counts[some])
        del rated  # before the next group's is made
    errors, skipped = _corrected(stages, heads, regrouping, sample), steps >= too_dense
    memory.keep(steps, errors, skipped, goal)
    shares = counts.mean(1, keepdim=True, dtype=torch.float32).div_(heads.k.shape[1] // KEY_BLOCK).add_(1 / KEY_BLOCK)
    return torch.cat([errors.masked_fill_(skipped, torch.inf), shares], 1)


def on_kernel(kernel: SparseKernel, stages: Stages, heads: Heads, exact: Exact, goal: Goal, memory: Memory) -> Tensor:
    """The same on a library's kernel. It can only be measured after it has run, so heads that miss run again."""
    (count, tokens, _), device = heads.q.shape, heads.q.device
    # The kernel always attends to the blocks beside a query's own, so one order errs less than two.
    regrouping, sample, too_dense = _prepare(stages, heads, exact, goal, SPARSE_KERNEL_BLOCK, one_order=True)
    steps, shares = memory.recall(heads.q, goal), [0.0] * count
    at_once = next(groups(heads, 6 * heads.q[0].nbytes)).stop  # four copies, and the kernel's own workspace

    def launch(due: Tensor) -> None:
        if not goal.fixed:
            steps.add_(-steps % _LIKE_DENSITIES)
        table = torch.cat([due & (steps < too_dense), steps, regrouping.of_q.usual], 1).tolist()
        wanted = sorted((step, usual, head) for head, (is_due, step, usual) in enumerate(table) if is_due)
        for step, alike in groupby(wanted, lambda entry: entry[0]):
            entries = list(alike)
            for first in range(0, len(entries), at_once):
                usual, chosen = entries[first][1], [head for *_, head in entries[first : first + at_once]]
                index = _on(device, chosen, torch.int64)
                rows = index[:, None], regrouping.of_q.tokens[index].long()
                q, k, v = (x[rows][None] for x in heads[:3])
                heads.out[rows] = kernel(q, k, v, heads.scale, DENSITIES[step], usual)[0]
                for head in chosen:
                    shares[head] = 1 - (1 - DENSITIES[step]) * (usual / tokens) ** 2

    launch(ran := steps < too_dense)
    if not goal.fixed:
        before = steps.clone()
        goal.lift(steps, sample.fit(sample.taken_from(heads.out))[1].masked_fill_(~ran, 0))
        launch(steps > before)
    errors, densities = _corrected(stages, heads, regrouping, sample), _on(device, shares, torch.float32)[:, None]
    memory.keep(steps, errors, densities == 0, goal)
    return torch.cat([errors.masked_fill_(densities == 0, torch.inf), densities], 1)
