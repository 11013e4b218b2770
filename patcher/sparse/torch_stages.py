"""The stages in plain torch: the reference for each Triton kernel, and the route for CPUs, Macs and old cards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import stages
from ..backends.base import Backend
from ..backends.stages import KEY_BLOCK, SCORING_QUERIES, Blocks, Heads, Order, RowStats
from ..call import cdiv
from ..execution import gather
from .torch_correction import TorchCorrection
from .torch_regrouping import spans, take_rows


class KeyBlocks(NamedTuple):
    """One head's blocks: the pooled keys, then the keys after the last whole block, then the whole blocks."""

    k: Tensor  # [blocks, KEY_BLOCK, size], less the keys' mean, so that half precision keeps small scores' digits
    v: Tensor
    mass: Tensor  # [query blocks, whole key blocks]: the bias that gives a pooled key its block's weight
    spreads: Tensor  # [whole key blocks]: how far a block's keys and values lie from their means


@dataclass(frozen=True)
class TorchStages(TorchCorrection):
    backend: Backend  # an exact one that takes a bias

    def query_block(self, queries: int, keys: int) -> int:
        return stages.query_block(queries, keys, 1024 if queries >= 30000 and self.backend.devices == ("cpu",) else 0)

    def head_bytes(self, heads: Heads) -> int:
        queries, keys = heads.q.shape[1], heads.k.shape[1]
        scores = queries // self.query_block(queries, keys) * (keys // KEY_BLOCK) * 10
        tables = keys * (heads.k.shape[2] + heads.v.shape[2]) * heads.k.itemsize
        return scores + tables + min(tables, 2 * gather.MOST_BYTES) + 48 * queries

    def centre(self, heads: Heads, of_q: Order) -> tuple[Tensor, Tensor]:
        (count, queries, size), device = heads.q.shape, heads.q.device
        blocks = cdiv(queries, of_q.block)
        centres = heads.q.new_empty(count, blocks, size, dtype=torch.float32)
        distances = centres.new_empty(count, blocks, of_q.block)
        for head in range(count):
            tokens = _in_blocks(of_q, head)
            for span in spans(blocks, of_q.block * size, device):
                q = take_rows(heads.q[head], tokens[span]).float().mul_(heads.scale)
                centres[head, span] = q.mean(1)
                distances[head, span] = q.sub_(centres[head, span, None]).norm(dim=2).square_()
        is_outlier = torch.arange(queries, device=device) >= of_q.inliers
        return centres, distances.flatten(1)[:, :queries].masked_fill(is_outlier, 0)

    def score_blocks(self, heads: Heads, of_q: Order, of_k: Order, rounding: float) -> Blocks:
        centres, distances = self.centre(heads, of_q)
        importance = centres.new_empty(*centres.shape[:2], heads.k.shape[1] // KEY_BLOCK)
        tables = [
            _score(heads, head, of_q, of_k, centres=centres[head], importance=importance[head])
            for head in range(len(centres))
        ]
        spreads = F.pad(distances, (0, -distances.shape[1] % of_q.block)).unflatten(1, (-1, of_q.block)).mean(2)
        importance.add_(spreads.clamp_(min=1e-15).log_()[..., None], alpha=stages.SPREAD_POWER)
        return Blocks(of_q, of_k, importance, distances, norm_limit=norm_limit(heads.v), packed=tables)

    def probe(self, heads: Heads, blocks: Blocks, thresholds: Tensor, indices: Tensor, stats: RowStats) -> None:
        for head, tables in enumerate(blocks.packed):
            exact, k, v = _exact(blocks, thresholds, head), tables.k.flatten(0, 1), tables.v.flatten(0, 1)
            for span in spans(indices.shape[1], len(k) // 4, k.device):
                chosen, rows = indices[head, span] // blocks.of_q.block, blocks.of_q.tokens[head, indices[head, span]]
                q, bias = heads.q[head, rows], _bias(tables.mass[chosen], exact[chosen], exact[chosen], heads.k)
                result = gather.on_kernel(self.backend, q[None], k[None], v[None], bias=bias[None], scale=heads.scale)
                heads.out[head, rows] = result[0].to(heads.out.dtype)
                stats.pooled[head, rows] = _pooled(tables, q[:, None], chosen, exact, scale=heads.scale)[0][:, 0]

    def attend(self, heads: Heads, blocks: Blocks, thresholds: Tensor, active: Tensor, stats: RowStats) -> Tensor:
        counts = blocks.of_q.inliers.new_zeros(blocks.importance.shape[:2])
        for each in stats:
            each.zero_()
        stats.levels.masked_fill_(~active, torch.nan)
        for head in (head for head, is_active in enumerate(active.flatten().tolist()) if is_active):
            exact, tokens, tables = _exact(blocks, thresholds, head), _in_blocks(blocks.of_q, head), blocks.packed[head]
            counts[head] = exact.sum(1)
            for chosen, k, v, bias in _gathered(tables, exact, counts[head], heads.k):
                rows = tokens[chosen]
                result = gather.on_kernel(
                    self.backend, take_rows(heads.q[head], rows), k, v, bias=bias[:, None], scale=heads.scale
                )
                heads.out[head, rows] = result.to(heads.out.dtype)
            for span in spans(len(tokens), tokens.shape[1] * exact.shape[1], exact.device):
                rows = tokens[span]
                found = _pooled(tables, take_rows(heads.q[head], rows), span, exact, scale=heads.scale)
                stats.pooled[head, rows], stats.risks[head, rows] = found
            squares = torch.linalg.vector_norm(heads.out[head], dim=1, dtype=torch.float32).square_()[tokens]
            levels = squares.lerp_(squares.mean(1, keepdim=True), stages.BLOCK_LEVEL).sqrt_()
            stats.levels[head, tokens] = levels
            # A loud row's error counts in full in its head's, so its loudness must not lower its risk.
            scales = torch.minimum(levels, levels.mean(1, keepdim=True)).add_(1e-18)
            stats.risks[head, tokens] = stats.risks[head, tokens].div_(scales).sqrt_()
            stats.risks[head, blocks.of_q.tokens[head]] *= blocks.distances[head]
        return counts


def norm_limit(v: Tensor) -> Tensor:
    """An output is a mean of values. The margin is for rounding."""
    return torch.linalg.vector_norm(v, dim=2, dtype=torch.float32).amax(1, keepdim=True).mul_(stages.NORM_MARGIN)


def _in_blocks(order: Order, head: int) -> Tensor:
    """[blocks, tokens in one]. The last block is filled up with repeats of the last token."""
    tokens = order.tokens[head].long()
    return torch.cat([tokens, tokens[-1:].expand(-len(tokens) % order.block)]).view(-1, order.block)


def _pack(tokens: Tensor, order: Tensor, centred: bool) -> Tensor:
    """One of the Tables."""
    whole, rest = divmod(len(order), KEY_BLOCK)
    extra = cdiv(whole + rest, KEY_BLOCK)
    table = tokens.new_empty(extra + whole, KEY_BLOCK, tokens.shape[1])
    blocks, front = table[extra:], table[:extra].flatten(0, 1).zero_()
    torch.index_select(tokens, 0, order[: whole * KEY_BLOCK], out=blocks.flatten(0, 1))
    front[whole : whole + rest] = tokens.index_select(0, order[whole * KEY_BLOCK :])
    if centred:
        table -= blocks[:, 0].mean(0)
    front[:whole] = blocks.mean(1)
    return table


def _score(heads: Heads, head: int, of_q: Order, of_k: Order, centres: Tensor, importance: Tensor) -> KeyBlocks:
    """Packs one head's keys and values, and writes its importance."""
    (query_blocks, whole), device = importance.shape, importance.device
    k, v = _pack(heads.k[head], of_k.tokens[head], True), _pack(heads.v[head], of_k.tokens[head], False)
    pooled_k, pooled_v = (x.flatten(0, 1)[:whole].float() for x in (k, v))
    mass, variances = torch.empty_like(importance), importance.new_empty(2, whole)
    for span in spans(whole, KEY_BLOCK * max(centres.shape), device):
        scores = (k[-whole:][span].flatten(0, 1).float() @ centres.mT).unflatten(0, (-1, KEY_BLOCK))
        mass[:, span] = (_log_sum_exp(scores) - scores.mean(1)).mT
        for variance, table, means in zip(variances, (k, v), (pooled_k, pooled_v), strict=True):
            variance[span] = (table[-whole:][span] - means[span, None]).norm(dim=(1, 2)).square_() / KEY_BLOCK
    spreads = variances[0].pow(stages.SPREAD_POWER) * variances[1].sqrt()
    powers = pooled_v.square().sum(1) + variances[1]
    # Where attention is sharp, single queries weigh a block far more than their mean does.
    tokens = _in_blocks(of_q, head)[:, :: of_q.block // SCORING_QUERIES]
    for span in spans(query_blocks, SCORING_QUERIES * whole, device):
        weights = _pooled_weights(take_rows(heads.q[head], tokens[span]), pooled_k, mass[span], heads.scale)
        loudness = (weights.mean(1) @ powers).clamp_(min=1e-30)
        importance[span] = weights.square_().mean(1) / loudness[:, None]
    importance.log_().mul_(0.5).add_(spreads.clamp(min=1e-15).mul_(whole).log_())
    return KeyBlocks(k, v, mass, spreads)


def _log_sum_exp(scores: Tensor) -> Tensor:
    """Along axis 1. A CPU is many times slower where exp gives a denormal number."""
    peak = scores.amax(1, keepdim=True)
    return (scores - peak).clamp_(min=-60).exp_().sum(1).log_().add_(peak[:, 0])


def _pooled_weights(q: Tensor, pooled_k: Tensor, mass: Tensor, scale: float) -> Tensor:
    """The attention weights of [query blocks, queries, size] if every key block were pooled."""
    scores = (q.float() @ (pooled_k * scale).mT).add_(mass[:, None])
    return scores.softmax(2).clamp_(min=1e-13)  # their squares must not be denormal


def _pooled(tables: KeyBlocks, q: Tensor, chosen: Tensor | slice, exact: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Each query's pooled share, and the norm of its pooled weights times their spreads.

    Not every kernel returns its sum of weights, so the exact blocks count as their pooled keys here.
    """
    pooled_k = tables.k.flatten(0, 1)[: len(tables.spreads)].float()
    weights = _pooled_weights(q, pooled_k, tables.mass[chosen], scale).mul_((~exact[chosen]).float()[:, None])
    return weights.sum(2), weights.mul_(tables.spreads).norm(dim=2)


def _exact(blocks: Blocks, thresholds: Tensor, head: int) -> Tensor:
    """[query blocks, whole key blocks]"""
    of_rows, of_columns = (
        torch.arange(count, device=thresholds.device) * order.block >= order.inliers[head]
        for count, order in zip(blocks.importance.shape[1:], (blocks.of_q, blocks.of_k), strict=True)
    )
    return (blocks.importance[head] > thresholds[head]) | of_rows[:, None] | of_columns


def _bias(mass: Tensor, exact: Tensor, seen: Tensor, k: Tensor) -> Tensor:
    """For the front of the Tables, and then for blocks that are `seen` or not."""
    front = F.pad(mass.masked_fill(exact, -torch.inf), (0, k.shape[1] % KEY_BLOCK)).to(k.dtype)
    extra = cdiv(front.shape[1], KEY_BLOCK)
    bias = k.new_empty(len(seen), extra + seen.shape[1], KEY_BLOCK)
    bias[:, :extra] = F.pad(front, (0, -front.shape[1] % KEY_BLOCK), value=-torch.inf).view(len(seen), extra, -1)
    bias[:, extra:] = torch.where(seen, 0.0, -torch.inf)[..., None]
    return bias.flatten(1)


def _gathered(tables: KeyBlocks, exact: Tensor, counts: Tensor, all_k: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields some query blocks, with the keys, values and bias of each."""
    extra, device = len(tables.k) - exact.shape[1], exact.device
    counts, order = counts.sort(descending=True, stable=True)
    block_bytes = tables.k[0].nbytes + tables.v[0].nbytes
    for some, longest in gather.launches((counts + extra).tolist(), block_bytes, device):
        chosen = order[some]
        seen = own = exact[chosen]
        if longest > gather.MOST_BYTES // block_bytes or 8 * longest > 7 * len(tables.k):
            k, v = (x.flatten(0, 1).expand(len(chosen), -1, -1) for x in tables[:2])
        else:
            seen, listed = (x[:, : longest - extra] for x in own.to(torch.uint8).sort(descending=True, stable=True))
            listed = torch.cat([torch.arange(extra, device=device).expand(len(chosen), -1), listed + extra], 1)
            k, v = (x.index_select(0, listed.flatten()).view(len(chosen), -1, x.shape[2]) for x in tables[:2])
        yield chosen, k, v, _bias(tables.mass[chosen], own, seen.bool(), all_k)
