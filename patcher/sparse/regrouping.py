"""Orders each head's tokens so that every block holds similar ones."""

import torch
from torch import Tensor

_FEATURES = 32
_SAMPLED_TOKENS = 256
_TOKENS_PER_DIRECTION = 64


def spread(total: int, wanted: int, device: torch.device) -> Tensor:
    """One position in each of `wanted` equal stretches, at offsets that fall into step with no image width."""
    steps = torch.arange(wanted, device=device)
    return (steps * total + steps * steps * 7919 % 1009 * total // 1009) // wanted


def _orthonormal(columns: Tensor) -> Tensor:
    """A basis of the columns' span, by Cholesky: unlike QR and eigh, it is one launch and needs no host wait."""
    columns = columns / columns.norm(dim=1, keepdim=True).clamp(min=1e-20)
    gram = columns.mT @ columns
    gram.diagonal(dim1=1, dim2=2).add_(1e-4)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L.mT, columns, upper=True, left=False)


def _leading_span(matrix: Tensor) -> Tensor:
    """Roughly the leading left singular vectors, the strongest first."""
    span = matrix[:, :, :: matrix.shape[2] // _FEATURES][:, :, :_FEATURES]
    for factor in (matrix.mT, matrix):
        span = factor @ _orthonormal(span)
    return _orthonormal(span)


def effective_rank(q: Tensor, k: Tensor) -> float:
    """How many directions the scores of a few heads vary in. Noise has nearly as many as the head size."""
    some_q, some_k = (x[: min(4, len(k)), :: x.shape[1] // 128].float().nan_to_num(0, 0, 0) for x in (q, k))
    some_q, some_k = (x - x.mean(1, keepdim=True) for x in (some_q, some_k))
    scores = some_q @ some_k.mT
    scores = scores / scores.norm(dim=(1, 2), keepdim=True)
    return float((1 / (scores @ scores.mT).square().sum((1, 2))).mean().nan_to_num(1, 1, 1))


def features(q: Tensor, k: Tensor, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Coordinates in which two queries are close if they score keys alike, and two keys if they are scored alike."""
    some_q = q[:, queries[spread(len(queries), _SAMPLED_TOKENS, q.device)]].float()
    some_k = k[:, keys[spread(len(keys), _SAMPLED_TOKENS, q.device)]].float()
    some_k -= some_k.mean(1, keepdim=True)
    scores = some_q @ some_k.mT
    for_keys, for_queries = _leading_span(torch.cat([scores, (scores - scores.mean(1, keepdim=True)).mT])).chunk(2)
    to_q, to_k = some_k.mT @ for_queries, some_q.mT @ for_keys
    # Unit size, so that half precision cannot overflow.
    to_q, to_k = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20) for x in (to_q, to_k))
    return (q @ to_q.to(q.dtype)).float(), (k @ to_k.to(k.dtype)).float()


def _along_leading_direction(points: Tensor) -> Tensor:
    """For [sets, tokens, features], the order of each set's tokens along the direction in which it varies most."""
    some = points[:, :: max(1, points.shape[1] // _TOKENS_PER_DIRECTION)]
    some = some - some.mean(1, keepdim=True)
    power = some.mT @ some
    for _ in range(2):
        power = power / power.diagonal(dim1=1, dim2=2).amax(1).clamp(min=1e-30)[:, None, None]
        power = power @ power
    direction = power.sum(1, keepdim=True) @ power
    return (direction @ points.mT)[:, 0].argsort(stable=True)


def order(points: Tensor, chosen: Tensor, block: int) -> Tensor:
    """For [heads, tokens, features], the chosen tokens in an order in which each run of `block` is close together.

    Sets are halved again and again. Each half holds a power of two of blocks, but for the last of each level.
    """
    (heads, length, width), tokens = points.shape, len(chosen)
    flat = points.reshape(-1, width)
    first = torch.arange(heads, device=points.device)[:, None] * length
    places = first + chosen
    size = block << (-(-tokens // block) - 1).bit_length()
    while size > block:
        whole = tokens // size * size
        for part in (places[:, :whole], places[:, whole:]):
            if part.shape[1] > size // 2:
                sets = part.reshape(-1, min(size, part.shape[1]))
                ranks = _along_leading_direction(flat.index_select(0, sets.flatten()).view(*sets.shape, width))
                part.copy_(sets.gather(1, ranks).view_as(part))
        size //= 2
    return places - first
