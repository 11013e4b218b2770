"""The stages in plain torch: the reference for each Triton kernel, and the route for CPUs, Macs and old cards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import stages
from ..backends.base import Backend
from ..backends.stages import FEATURES, KEY_BLOCK, LAST_BUCKET, RATING_QUERIES, Heads, Order, Projection, Rated
from ..execution import gather
from .regrouping import of_heads

_ELEMENTS_AT_ONCE = {"cpu": 2**19}  # within the cache; a GPU wants few, large launches


class Tables(NamedTuple):
    """One head's blocks: the pooled keys, then the keys after the last whole block, then the whole blocks."""

    k: Tensor  # [blocks, KEY_BLOCK, size], less the keys' mean, so that half precision keeps small scores' digits
    v: Tensor
    mass: Tensor  # [query blocks, whole key blocks]: the bias that gives a pooled key its block's weight


def _spans(total: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    step = max(1, _ELEMENTS_AT_ONCE.get(device.type, 2**23) // elements_each)
    return (slice(start, min(total, start + step)) for start in range(0, total, step))


def _unit(matrices: Tensor) -> Tensor:
    return matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp_(min=1e-30)


def _in_blocks(order: Order, head: int) -> Tensor:
    """[blocks, tokens in one]. The last block is filled up with repeats of the last token."""
    tokens = order.tokens[head].long()
    return torch.cat([tokens, tokens[-1:].expand(-len(tokens) % order.block)]).view(-1, order.block)


def _take(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.index_select(0, places.flatten()).view(*places.shape, -1)


def _normalised(tokens: Tensor, projection: Projection) -> Tensor:
    return (tokens - projection.mean).mul_(projection.gain)


def regressors(q: Tensor, projection: Projection) -> Tensor:
    """What the correction is linear in: the queries' features, with a constant in the last one's place."""
    features = (_normalised(q, projection) @ projection.matrix).clamp_(-stages.FEATURE_LIMIT, stages.FEATURE_LIMIT)
    features[..., -1].fill_(1)
    return features


@dataclass(frozen=True)
class TorchStages:
    backend: Backend  # an exact one that takes a bias

    def query_block(self, queries: int) -> int:
        return 1024 if queries >= 30000 and self.backend.devices == ("cpu",) else 256 if queries >= 16384 else 128

    def head_bytes(self, heads: Heads) -> int:
        queries, keys = heads.q.shape[1], heads.k.shape[1]
        ratings = queries // self.query_block(queries) * (keys // KEY_BLOCK) * 8
        # Twice the tables, to leave room for what is gathered from them.
        return ratings + 2 * keys * (heads.k.shape[2] + heads.v.shape[2]) * heads.k.itemsize

    def whiten(self, gram: Tensor) -> Tensor:
        """By Newton-Schulz iteration. torch.linalg fails on many users' cards."""
        identity = torch.eye(FEATURES, dtype=gram.dtype, device=gram.device)
        norm = gram.norm(dim=(1, 2), keepdim=True).clamp_(min=1e-20)
        root, inverse = gram / norm, identity.expand_as(gram)
        for _ in range(stages.WHITENING_STEPS):
            step = torch.baddbmm(identity, inverse, root, beta=1.5, alpha=-0.5)
            root, inverse = root @ step, step @ inverse
        return inverse * norm.rsqrt_()

    def project(self, tokens: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
        count, length, size = tokens.shape
        features, distances = (
            projection.mean.new_empty(count, length, FEATURES),
            projection.mean.new_empty(count, length),
        )
        for span in _spans(length, count * max(size, stages.ANCHORS), tokens.device):
            points = _normalised(tokens[:, span], projection)
            features[:, span] = points @ projection.matrix
            nearest = torch.baddbmm(projection.offsets[:, None], points, projection.anchors.mT, alpha=-2).amin(2)
            distances[:, span] = nearest.add_(points.norm(dim=2).square_())
        buckets = distances.clamp_(min=1e-9).log2_().mul_(stages.DOUBLING).add_(128).nan_to_num_(LAST_BUCKET)
        return features, buckets.clamp_(0, LAST_BUCKET - 1).to(torch.uint8)

    def split(self, buckets: Tensor, block: int) -> Order:
        rising, tokens = buckets.short().sort(stable=True)
        median = rising[:, (buckets.shape[1] - 1) // 2, None].clamp(stages.LEAST_MEDIAN, LAST_BUCKET - 1 - stages.FAR)
        usual = (buckets <= median + stages.FAR).sum(1, keepdim=True, dtype=torch.int32) // block * block
        return Order(tokens.int(), usual, block)

    def halve(self, features: Tensor, order: Order, size: int) -> Order:
        (count, length, _), device = features.shape, features.device
        places = torch.arange(length + -length % size, device=device)
        tokens = F.pad(order.tokens, (0, -length % size))
        starts, steps = places[::size], torch.arange(stages.DIRECTION_TOKENS, device=device)
        for some in _spans(count, len(places) * FEATURES, device):
            heads = torch.arange(some.stop - some.start, device=device)[:, None]
            points = _take(features[some].flatten(0, 1), tokens[some] + heads * length)
            sampled = starts[:, None] + steps * (order.usual[some] - starts).clamp_(1, size)[..., None] // len(steps)
            sample = _take(points.flatten(0, 1), sampled + heads[..., None] * len(places)).flatten(0, 1)
            mean = sample.mean(1, keepdim=True)
            power = _unit(sample.sub_(mean).mT @ sample)
            power = power @ power
            power = power @ power
            direction = _unit(power.sum(1, keepdim=True) @ power)
            # 64 buckets for each standard deviation.
            direction *= 64 * len(steps) ** 0.5 / (direction @ sample.mT).norm(dim=2, keepdim=True).clamp_(min=1e-20)
            along = torch.baddbmm(128 - direction @ mean.mT, direction, points.view(-1, size, FEATURES).mT)
            buckets = along.nan_to_num_().clamp_(0, LAST_BUCKET - 1).to(torch.uint8).view(len(heads), -1)
            rising = buckets.masked_fill_(places >= order.usual[some], LAST_BUCKET).view(-1, size).argsort(stable=True)
            tokens[some] = tokens[some].view(-1, size).gather(1, rising).view(len(heads), -1)
        return order._replace(tokens=tokens[:, :length])

    def stray(self, features: Tensor, order: Order) -> Tensor:
        (count, length, _), device = features.shape, features.device
        whole, found = length // order.block * order.block, features.new_zeros(count, length)
        for some in _spans(count, length * FEATURES, device):
            places = order.tokens[some, :whole] + torch.arange(some.stop - some.start, device=device)[:, None] * length
            points = _take(features[some].flatten(0, 1), places).unflatten(1, (-1, order.block))
            found[some, :whole] = points.sub_(points.mean(2, keepdim=True)).norm(dim=3).square_().flatten(1)
        return found.masked_fill_(torch.arange(length, device=device) >= order.usual, 0)

    def rate(self, heads: Heads, of_q: Order, of_k: Order, rounding: float) -> Rated:
        (count, queries, _), whole = heads.q.shape, heads.k.shape[1] // KEY_BLOCK
        importance = heads.q.new_empty(count, -(-queries // of_q.block), whole, dtype=torch.float32)
        return Rated(importance, [_rate(heads, head, of_q, of_k, importance[head]) for head in range(count)])

    def probe(self, heads: Heads, of_q: Order, of_k: Order, rated: Rated, levels: Tensor, places: Tensor) -> Tensor:
        found = levels.new_empty(*places.shape, heads.v.shape[2], dtype=torch.float32)
        for head, tables in enumerate(rated.packed):
            exact, k, v = _exact(of_q, of_k, rated, levels, head), tables.k.flatten(0, 1), tables.v.flatten(0, 1)
            for span in _spans(places.shape[1], len(k) // 4, k.device):
                blocks = places[head, span] // of_q.block
                bias = _bias(tables.mass[blocks], exact[blocks], exact[blocks], heads.k)
                q = _take(heads.q[head], of_q.tokens[head, places[head, span]])
                found[head, span] = gather.on_kernel(self.backend, q[None], k[None], v[None], bias[None], heads.scale)[
                    0
                ]
        return found

    def attend(
        self, heads: Heads, of_q: Order, of_k: Order, rated: Rated, levels: Tensor, active: Tensor, counts: Tensor
    ) -> None:
        for head in (head for head, is_active in enumerate(active.flatten().tolist()) if is_active):
            exact, places = _exact(of_q, of_k, rated, levels, head), _in_blocks(of_q, head)
            counts[head] = exact.sum(1)
            for chosen, k, v, bias in _gathered(rated.packed[head], exact, counts[head], heads.k):
                rows = places[chosen]
                result = gather.on_kernel(self.backend, _take(heads.q[head], rows), k, v, bias[:, None], heads.scale)
                heads.out[head].index_copy_(0, rows.flatten(), result.flatten(0, 1).to(heads.out.dtype))

    def correct(self, heads: Heads, of_q: Order, projection: Projection, weights: Tensor) -> Tensor:
        (count, queries, size), device = heads.out.shape, heads.out.device
        in_order = torch.arange(queries, device=device) < of_q.usual
        totals = weights.new_zeros(count, 1)
        for some in _spans(count, queries * size, device):
            is_usual = torch.empty_like(in_order[some]).scatter_(1, of_q.tokens[some].long(), in_order[some])
            for span in _spans(queries, size, device):
                features, out = regressors(heads.q[some, span], of_heads(projection, some)), heads.out[some, span]
                out += features.mul_(is_usual[:, span, None]) @ weights[some]
                totals[some, 0] += out.sum((1, 2), dtype=torch.float32) * 0
        return totals


def _pack(tokens: Tensor, order: Tensor, centred: bool) -> Tensor:
    """One of the Tables."""
    whole, rest = divmod(len(order), KEY_BLOCK)
    extra = -(-(whole + rest) // KEY_BLOCK)
    table = tokens.new_zeros(extra + whole, KEY_BLOCK, tokens.shape[1])
    blocks, front = table[extra:], table[:extra].flatten(0, 1)
    torch.index_select(tokens, 0, order[: whole * KEY_BLOCK], out=blocks.flatten(0, 1))
    front[whole : whole + rest] = tokens.index_select(0, order[whole * KEY_BLOCK :])
    if centred:
        table -= blocks[:, 0].mean(0)
    front[:whole] = blocks.mean(1)
    return table


def _rate(heads: Heads, head: int, of_q: Order, of_k: Order, importance: Tensor) -> Tables:
    """Packs one head's keys and values, and writes its importance."""
    (query_blocks, whole), device = importance.shape, importance.device
    k, v = _pack(heads.k[head], of_k.tokens[head], True), _pack(heads.v[head], of_k.tokens[head], False)
    pooled_k, pooled_v = (x.flatten(0, 1)[:whole].float() for x in (k, v))
    sample = _take(heads.q[head], _in_blocks(of_q, head)[:, :: of_q.block // RATING_QUERIES]).float().mul_(heads.scale)
    mass, spread, centres = torch.empty_like(importance), importance.new_empty(whole), sample.mean(1)
    for span in _spans(whole, KEY_BLOCK * max(centres.shape), device):
        scores = (k[-whole:][span].flatten(0, 1).float() @ centres.mT).unflatten(0, (-1, KEY_BLOCK))
        mass[:, span] = (_log_sum_exp(scores) - scores.mean(1)).mT
        spread[span] = (v[-whole:][span] - pooled_v[span, None]).norm(dim=(1, 2))
    # Where attention is sharp, single queries weigh a block far more than their mean does.
    for span in _spans(query_blocks, RATING_QUERIES * whole, device):
        weights = (sample[span] @ pooled_k.mT).add_(mass[span, None]).log_softmax(2).clamp_(min=-30).mul_(2).exp_()
        importance[span] = weights.mean(1)
    importance *= (mass - math.log(KEY_BLOCK)).clamp_(min=0).add_(stages.LEAST_SPREAD).sqrt_()
    importance.log_().mul_(0.5).add_(spread.clamp_(min=1e-15).log_())
    return Tables(k, v, mass)


def _log_sum_exp(scores: Tensor) -> Tensor:
    """Along axis 1. A CPU is many times slower where exp gives a denormal number."""
    peak = scores.amax(1, keepdim=True)
    return (scores - peak).clamp_(min=-60).exp_().sum(1).log_().add_(peak[:, 0])


def _exact(of_q: Order, of_k: Order, rated: Rated, levels: Tensor, head: int) -> Tensor:
    """[query blocks, whole key blocks]"""
    of_rows, of_columns = (
        torch.arange(blocks, device=levels.device) * order.block >= order.usual[head]
        for blocks, order in zip(rated.importance.shape[1:], (of_q, of_k), strict=True)
    )
    return (rated.importance[head] > levels[head]) | of_rows[:, None] | of_columns


def _bias(mass: Tensor, exact: Tensor, seen: Tensor, k: Tensor) -> Tensor:
    """For the front of the Tables, and then for blocks that are `seen` or not."""
    front = F.pad(mass.masked_fill(exact, -torch.inf), (0, k.shape[1] % KEY_BLOCK)).to(k.dtype)
    extra = -(-front.shape[1] // KEY_BLOCK)
    bias = k.new_empty(len(seen), extra + seen.shape[1], KEY_BLOCK)
    bias[:, :extra] = F.pad(front, (0, -front.shape[1] % KEY_BLOCK), value=-torch.inf).view(len(seen), extra, -1)
    bias[:, extra:] = torch.where(seen, 0.0, -torch.inf)[..., None]
    return bias.flatten(1)


def _gathered(tables: Tables, exact: Tensor, counts: Tensor, all_k: Tensor) -> Iterator[tuple[Tensor, ...]]:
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
