"""Orders each head's tokens so that every block holds similar ones, with the outliers last."""

from typing import TypeVar

import torch
from torch import Tensor

from .. import lasting
from ..backends.stages import FEATURES, KEY_BLOCK, LANDMARKS, LAST_BUCKET, Heads, Order, Projection, Regrouping, Stages
from ..call import head_chunks

T = TypeVar("T", bound=tuple)
ExactTokens = tuple[Tensor | None, Tensor | None]  # flags for the queries and the keys that must be outliers
_SAMPLED = 256
_ISOLATION = 0.5  # the share of a landmark's own distance that counts for the tokens that it is nearest to


def of_heads(data: T, heads: slice) -> T:
    """The same record for some of its heads."""
    fields = (x[heads] if isinstance(x, Tensor) else of_heads(x, heads) if isinstance(x, tuple) else x for x in data)
    return type(data)(*fields)


@lasting.cached
def _sampled_tokens(total: int, device: torch.device) -> Tensor:
    """Out of step with any image width. Text and audio come first or last, and must not count as inliers."""
    steps, span = torch.arange(_SAMPLED, device=device), total * 3 // 4
    return total // 8 + (steps * span + steps * steps * 7919 % 1009 * span // 1009) // _SAMPLED


def _sample(q: Tensor, k: Tensor) -> Tensor:
    """The queries' heads, then the keys'."""
    return torch.cat([x[:, _sampled_tokens(x.shape[1], x.device)] for x in (q, k)]).float()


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
    landmarks = centred[:, :: _SAMPLED // LANDMARKS].contiguous()
    norms = landmarks.square().sum(2)
    distances = torch.baddbmm(norms[:, None], landmarks, landmarks.mT, alpha=-2).topk(3, largest=False).values[..., 2]
    return Projection(mean, gain, matrix, landmarks, offsets=norms.add(distances + norms, alpha=_ISOLATION))


def _order(
    stages: Stages, tokens: Tensor, projection: Projection, block: int, exact: Tensor | None, workspace: int
) -> Order:
    count, length, _ = tokens.shape
    parts = []
    for some in head_chunks(count, workspace // (length * stages.regrouping_bytes)):
        features, buckets = stages.project(tokens[some], of_heads(projection, some))
        if exact is not None:
            buckets.masked_fill_(exact, LAST_BUCKET)
        order, size = stages.split_off_outliers(buckets, block), 1 << (length - 1).bit_length()
        while size > block:
            order, size = stages.split_in_two(features, order, size), size // 2
        parts.append(order)
        del features  # before the next chunk's are made
    if len(parts) == 1:
        return parts[0]
    return Order(torch.cat([part.tokens for part in parts]), torch.cat([part.inliers for part in parts]), block)


def regroup(
    stages: Stages, heads: Heads, exact: ExactTokens, block: int, workspace: int, one_order: bool = False
) -> Regrouping:
    """`block` is the queries' block size. With `one_order`, the keys take the queries' order."""
    both, count = _projections(stages, heads), len(heads.q)
    projection = of_heads(both, slice(count))
    of_q = of_k = _order(stages, heads.q, projection, block, exact=exact[0], workspace=workspace)
    if not one_order:
        of_k = _order(
            stages, heads.k, of_heads(both, slice(count, None)), KEY_BLOCK, exact=exact[1], workspace=workspace
        )
    return Regrouping(of_q, of_k, projection)
