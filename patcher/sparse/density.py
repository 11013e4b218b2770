"""Finds the least density that keeps each head, and each block of its queries, within the error budget.

One pass over a few exact rows gives their error at every density of a ladder.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .correction import Regression
from .pooling import Blocks, tiles
from .regrouping import KEY_BLOCK

# Below the first, fewer blocks would save next to no time, and the picture would lose.
LADDER = (0.03, 0.04, 0.055, 0.07, 0.09, 0.115, 0.145, 0.18, 0.22, 0.28, 0.36, 0.48, 0.66)
_SKETCH = 15  # values are projected to this many directions, beside a column of ones for the mass
_MARGIN = 0.88  # of the budget: a sample's error is off by about a tenth
_BLOCK_MARGIN = 1.25  # a block has only a few sampled rows


@functools.lru_cache(maxsize=16)
def _projection(size: int, device: torch.device) -> Tensor:
    noise = torch.randn(size, min(size, _SKETCH), generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.linalg.qr(noise).Q.to(device)


def thresholds(blocks: Blocks) -> Tensor:
    """[heads, rungs]: the importance above which a block is exact. The last rung is dense."""
    flat = blocks.importance.flatten(1)
    some = flat[:, :: flat.shape[1] // 4096 * 2 + 1].sort(descending=True).values
    levels = torch.stack([some[:, int(density * some.shape[1])] for density in LADDER], 1)
    return F.pad(levels, (0, 1), value=-1.0)


def _errors(blocks: Blocks, levels: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' exact output, and their errors as [heads, query blocks, rows, rungs, sketch] of about true length."""
    heads, query_blocks, sampled, _ = q.shape
    projection, whole = _projection(blocks.v.shape[2], q.device), blocks.k.shape[1]
    values = F.pad(blocks.v @ projection.to(q.dtype), (0, 1), value=1.0).unflatten(1, (-1, KEY_BLOCK))
    pooled_values = values.mean(2, dtype=torch.float32)
    exact = pooled_values.new_empty(*q.shape[:3], blocks.v.shape[2])
    errors = exact.new_empty(*q.shape[:3], levels.shape[1], projection.shape[1])
    all_pooled = torch.empty_like(exact)
    for some, rows in tiles(heads, query_blocks, sampled * whole, q.device):
        part = (q[some, rows] * blocks.scale).flatten(1, 2)
        scores = blocks.k[some] @ part.mT  # keys first, so that each block's weights lie together
        peak = scores.amax(1, keepdim=True)
        rest = blocks.rest_k[some] @ part.mT
        peak = torch.cat([peak, rest], 1).amax(1, keepdim=True)
        weights, rest = scores.sub_(peak).exp_(), rest.sub_(peak).exp_()
        # [heads, key blocks, rows, sketch]: what each block adds to a row's sums, exact and pooled
        sums = (weights.unflatten(1, (-1, KEY_BLOCK)).mT @ values[some]).float()
        bias = blocks.bias[some, rows].repeat_interleave(sampled, 1).mT
        masses = ((blocks.pooled_k[some] @ part.mT).float() - peak + bias).exp_()
        total = sums[..., -1].sum(1) + rest.sum(1, dtype=torch.float32)
        output = weights.div_(total[:, None]).mT @ blocks.v[some] + rest.div_(total[:, None]).mT @ blocks.rest_v[some]
        exact[some, rows] = output.unflatten(1, (-1, sampled))
        gaps = sums.addcmul_(masses[..., None], pooled_values[some, :, None], value=-1)
        gaps = gaps.unflatten(2, (-1, sampled)).transpose(1, 2).flatten(3)
        is_pooled = blocks.importance[some, rows, None] <= levels[some, None, :, None]
        lost = (is_pooled.float() @ gaps).unflatten(3, (sampled, -1)).transpose(2, 3)
        total = total.unflatten(1, (-1, sampled))[..., None, None]
        kept = (total - lost[..., -1:]).clamp(min=1e-20)
        errors[some, rows] = (lost[..., :-1] - lost[..., -1:] * (exact[some, rows] @ projection)[..., None, :]) / kept
        all_pooled[some, rows] = (F.normalize(masses, 1, 1).mT @ blocks.pooled_v[some].float()).view_as(
            exact[some, rows]
        )
    # The share of an error that the sketch sees is known where every block is pooled.
    known = exact - all_pooled
    seen = (known @ projection).flatten(1).norm(dim=1) / known.flatten(1).norm(dim=1).clamp(min=1e-20)
    return exact, errors.div_(seen.clamp(min=0.1).view(-1, 1, 1, 1, 1))


def _lowest_safe_rung(within: Tensor) -> Tensor:
    """The first rung from which on all are within the budget."""
    return within.shape[-1] - within.flip(-1).cummin(-1).values.sum(-1).clamp(min=1)


class Fit(NamedTuple):
    counts: Tensor  # [heads, query blocks]: how many key blocks must be exact
    helps: Tensor  # [heads]: whether the correction lowers the error
    exact: Tensor  # [heads, sampled rows, size]


def fit(blocks: Blocks, rows: Tensor, regression: Regression, budget: float) -> Fit:
    """`rows` are as many places in each query block."""
    levels, by_block = thresholds(blocks), (blocks.q.shape[1], -1)
    exact, errors = _errors(blocks, levels, blocks.q.flatten(1, 2)[:, rows].unflatten(1, by_block))
    corrected = regression.held_out(errors.flatten(3).flatten(1, 2)).view_as(errors)
    plain, corrected = (torch.linalg.vector_norm(x, dim=(2, 4)).square() for x in (errors, corrected))
    allowed = exact.square().sum((2, 3))[..., None] * budget**2
    rungs = [_lowest_safe_rung(x.sum(1) <= allowed.sum(1) * _MARGIN**2) for x in (plain, corrected)]
    rung = torch.minimum(*rungs)[:, None]
    helps = (corrected.sum(1) < plain.sum(1)).gather(1, rung)
    own = _lowest_safe_rung(torch.where(helps[..., None], corrected, plain) <= allowed * _BLOCK_MARGIN**2)
    counts = (blocks.importance > levels.gather(1, own.maximum(rung))[..., None]).sum(2)
    return Fit(counts, helps[:, 0], exact.flatten(1, 2))
