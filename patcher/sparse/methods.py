"""The two methods that make some heads sparse: our own, on block lists, and a kernel that picks its own blocks."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..backends.base import BlockKernel, SparseKernel
from ..execution.strategies import WORKSPACE_BYTES
from . import correction, density, pooling
from .outliers import Split
from .regrouping import KEY_BLOCK, Regrouping, query_block, regroup, spread

_FITTED_ROWS = 4  # of each query block
_MEASURED_ROWS = 128
_TOLERANCE = 1.25  # a measured error can be this far over a true one that is within the budget
_KERNEL_DENSITIES = (0.08, 0.15, 0.3, 0.5)
_KERNEL_MARGIN = 0.9


class Heads(NamedTuple):
    """Some heads of one batch item, each as [heads, tokens, size]. A method fills the usual queries' rows of `out`."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    scale: float
    of_q: Split
    of_k: Split


class Outcome(NamedTuple):
    """Of one head that met the budget."""

    density: float  # the share of its scores that were computed, sampled rows and pooled keys included
    error: float  # relative, on rows that neither the density nor the correction was fitted to


def bytes_at_once(device: torch.device) -> int:
    """For copies of heads. The rest of the workspace is for tiles of scores."""
    return 2**26 if device.type == "cpu" else WORKSPACE_BYTES * 5 // 8


def _errors(rows: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> list[float]:
    """Each head's relative error on these rows. It is infinite if any row at all is not finite."""
    exact = torch_private.sdpa(q[None, :, rows], k[None], v[None], scale=scale)[0].float().flatten(1)
    ratio = (out[:, rows].flatten(1) - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)
    return (ratio + 0 * out.sum((1, 2), dtype=torch.float32)).nan_to_num(torch.inf, torch.inf).tolist()


def pooled(heads: Heads) -> Iterator[tuple[Heads, Regrouping, pooling.Blocks]]:
    """The heads in groups whose copies fit in the workspace. Regrouping is many small launches, so all share it."""
    regrouping = regroup(heads.q, heads.k, heads.of_q.usual, heads.of_k.usual)
    queries, keys, size = heads.q.shape[1], heads.k.shape[1], max(heads.q.shape[2], heads.v.shape[2])
    ratings = queries // query_block(queries, heads.q.device) * (keys // KEY_BLOCK) * 32
    each = 2 * (queries + keys) * size * heads.q.itemsize + (queries + keys) * 64 + ratings
    # On a CPU, small tensors stay in the cache and need no fresh pages.
    groups = -(-len(heads.q) // max(1, bytes_at_once(heads.q.device) // (8 if heads.q.is_cpu else 1) // each))
    for index in range(groups):
        some = slice(len(heads.q) * index // groups, len(heads.q) * (index + 1) // groups)
        group = heads._replace(q=heads.q[some], k=heads.k[some], v=heads.v[some], out=heads.out[some])
        own = Regrouping(*(x[some] for x in regrouping))
        yield group, own, pooling.pool(group.q, group.k, group.v, group.scale, own, group.of_k.outliers)


def on_block_lists(kernel: BlockKernel, heads: Heads, budget: float, densest: float) -> list[Outcome | None]:
    """Regroups, fits the density, runs the blocks, corrects and measures. None is a head that has to run dense."""
    return [*chain.from_iterable(starmap(partial(_run_blocks, kernel, budget, densest), pooled(heads)))]


def _run_blocks(
    kernel: BlockKernel, budget: float, densest: float, heads: Heads, regrouping: Regrouping, blocks: pooling.Blocks
) -> list[Outcome | None]:
    device = heads.q.device
    q, query_blocks, queries, keys = blocks.q.flatten(1, 2), blocks.q.shape[1], len(heads.of_q.usual), heads.k.shape[1]
    rows = spread(q.shape[1], query_blocks * max(_FITTED_ROWS, _MEASURED_ROWS // query_blocks), device)
    regression = correction.fit(q, regrouping.query_matrix, rows)
    counts, helps, exact = density.fit(blocks, rows, regression, budget)
    listed = (counts.float().mean(1) * KEY_BLOCK + blocks.rest_k.shape[1]) / keys
    shares = listed.tolist()
    if min(shares) > densest:
        return [None] * len(shares)
    lists = pooling.block_lists(blocks, counts * (listed <= densest)[:, None])
    out = kernel(q, blocks.k, blocks.v, lists, heads.scale)
    regression.correct(out, (exact - out[:, rows]) * helps[:, None, None])
    errors = _errors(queries - 1 - spread(queries, _MEASURED_ROWS, device), q, heads.k, heads.v, out, heads.scale)
    for target, places, result in zip(heads.out, blocks.places.flatten(1), out, strict=True):
        target.index_copy_(0, places[:queries], result[:queries].to(target.dtype))
    overhead = (len(rows) + _MEASURED_ROWS + len(heads.of_q.outliers)) / heads.q.shape[1] + 1 / KEY_BLOCK
    return [
        Outcome(share + overhead, error) if share <= densest and error <= budget * _TOLERANCE else None
        for share, error in zip(shares, errors, strict=True)
    ]


def on_sparse_kernel(kernel: SparseKernel, heads: Heads, budget: float, densest: float) -> list[Outcome | None]:
    """Runs the kernel at rising densities, each time for the heads that have not met the budget yet."""
    rows = heads.of_q.usual[spread(len(heads.of_q.usual), 2 * _MEASURED_ROWS, heads.q.device)]
    outcomes: list[Outcome | None] = [None] * len(heads.q)
    needed = dict.fromkeys(range(len(heads.q)), 0.0)  # the least density that is still worth a try, by head
    for share in _KERNEL_DENSITIES:
        if share > densest or not (chosen := [head for head, least in needed.items() if least <= share]):
            continue
        q, k, v = heads[:3] if len(chosen) == len(outcomes) else (x[chosen] for x in heads[:3])
        out = kernel(q[None], k[None], v[None], heads.scale, share)[0]
        heads.out[chosen] = out.to(heads.out.dtype)
        for head, error in zip(chosen, _errors(rows, q, k, v, out, heads.scale), strict=True):
            needed[head] = share * error / budget  # the error falls no faster than the density rises
            if error <= budget * _KERNEL_MARGIN:
                outcomes[head] = Outcome(share + (len(rows) + len(heads.of_q.outliers)) / q.shape[1], error)
                del needed[head]
    return outcomes
