"""Orders each head's tokens so that every block holds similar ones, with the outliers last."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..backends.stages import ANCHORS, FEATURES, KEY_BLOCK, LAST_BUCKET, Heads, Order, Projection, Stages
from ..execution.strategies import WORKSPACE_BYTES

T = TypeVar("T", bound=tuple)
_SAMPLED = 256
_ISOLATION = 0.5  # the share of an anchor's own distance that counts for the tokens that it is nearest to


class Regrouping(NamedTuple):
    of_q: Order
    of_k: Order
    projection: Projection  # of the queries


def of_heads(data: T, heads: slice) -> T:
    """The same record for some of its heads."""
    return type(data)(*(x[heads] if isinstance(x, Tensor) else x for x in data))


def groups(heads: Heads, bytes_each: int) -> Iterator[slice]:
    """Even groups of heads that fit in the workspace, beside what is kept of all heads for the whole call."""
    count, queries, size = heads.q.shape
    kept = count * (4 * (queries + heads.k.shape[1]) + 4096 * (size + FEATURES))  # the orders and the sampled rows
    # On a CPU, small tensors stay in the cache and need no fresh pages.
    allowed = WORKSPACE_BYTES // 32 if heads.q.is_cpu else WORKSPACE_BYTES - 2**24 - kept
    number = -(-count // max(1, allowed // bytes_each))
    return (slice(count * index // number, count * (index + 1) // number) for index in range(number))


@functools.lru_cache(maxsize=64)
def _sampled_places(total: int, device: torch.device) -> Tensor:
    """Out of step with any image width. Text and audio come first or last, and must not count as usual."""
    steps, span = torch.arange(_SAMPLED, device=device), total * 3 // 4
    return total // 8 + (steps * span + steps * steps * 7919 % 1009 * span // 1009) // _SAMPLED


def _sample(q: Tensor, k: Tensor) -> Tensor:
    """The queries' heads, then the keys'."""
    return torch.cat([x.index_select(1, _sampled_places(x.shape[1], x.device)) for x in (q, k)]).float()


def looks_like_noise(q: Tensor, k: Tensor) -> bool:
    """Whether every head's scores have about the effective rank of random ones, so that no tokens are alike."""
    sample = _sample(q, k)
    q, k = (sample - sample.mean(1, keepdim=True)).chunk(2)
    product = (q.mT @ q) @ (k.mT @ k)
    ranks = product.diagonal(dim1=1, dim2=2).sum(1).square() / (product * product.mT).sum((1, 2))
    return bool(ranks.min() > max(FEATURES / 2, 0.85 / (1 / q.shape[2] + 2 / _SAMPLED)))


def _projections(stages: Stages, heads: Heads) -> Projection:
    """Features in which two queries are close if they score keys alike, and two keys if they are scored alike."""
    sample, count = _sample(heads.q, heads.k), len(heads.q)
    deviation, mean = torch.std_mean(sample, 1, keepdim=True)
    gain = deviation.norm(dim=2, keepdim=True).reciprocal_()
    centred = (sample - mean).mul_(gain)
    # What all keys share changes no softmax, but what all queries share does.
    others = torch.cat([centred[count:], sample[:count] * gain[:count]])
    scores = others @ centred[:, :: _SAMPLED // FEATURES].mT
    matrix = others.mT @ (scores @ stages.whiten(scores.mT @ scores))
    matrix /= (centred @ matrix).std((1, 2), keepdim=True)
    anchors = centred[:, :: _SAMPLED // ANCHORS].contiguous()
    norms = anchors.square().sum(2)
    distances = torch.baddbmm(norms[:, None], anchors, anchors.mT, alpha=-2).topk(3, largest=False).values[..., 2]
    return Projection(mean, gain, matrix, anchors, norms.add(distances + norms, alpha=_ISOLATION))


def _order(stages: Stages, tokens: Tensor, projection: Projection, block: int, exact: Tensor | None) -> list[Tensor]:
    features, buckets = stages.project(tokens, projection)
    if exact is not None:
        buckets.masked_fill_(exact, LAST_BUCKET)
    order, size = stages.split(buckets, block), 1 << (tokens.shape[1] - 1).bit_length()
    while size > block:
        order, size = stages.halve(features, order, size), size // 2
    return [order.tokens, order.usual, *([] if block == KEY_BLOCK else [stages.stray(features, order)])]


def regroup(
    stages: Stages, heads: Heads, exact: tuple[Tensor | None, Tensor | None], block: int, one_order: bool = False
) -> tuple[Regrouping, Tensor]:
    """Also returns the queries' `Stages.stray`. `exact` flags the queries and the keys that must be outliers.

    With `one_order`, the keys take the queries' order.
    """
    both, count = _projections(stages, heads), len(heads.q)

    def side(tokens: Tensor, projection: Projection, size: int, flags: Tensor | None) -> list[Tensor]:
        each = tokens.shape[1] * FEATURES * (3 if tokens.itemsize == 2 and not tokens.is_cpu else 5)
        parts = [_order(stages, tokens[some], of_heads(projection, some), size, flags) for some in groups(heads, each)]
        return [torch.cat(part) if len(part) > 1 else part[0] for part in zip(*parts, strict=True)]

    projection = of_heads(both, slice(count))
    tokens, usual, strays = side(heads.q, projection, block, exact[0])
    of_q = of_k = Order(tokens, usual, block)
    if not one_order:
        tokens, usual = side(heads.k, of_heads(both, slice(count, None)), KEY_BLOCK, exact[1])
        of_k = Order(tokens, usual, KEY_BLOCK)
    return Regrouping(of_q, of_k, projection), strays
