"""Orders each head's tokens so that every block holds similar ones."""

from typing import NamedTuple

import torch
from torch import Tensor

KEY_BLOCK = 32  # blocks of 64 have a third more error
_FEATURES = 32
_SAMPLED_TOKENS = 256
_TOKENS_PER_DIRECTION = 64


class Projection(NamedTuple):
    matrix: Tensor  # [heads, size, features]
    offset: Tensor

    def __call__(self, tokens: Tensor) -> Tensor:
        return torch.baddbmm(self.offset, tokens, self.matrix)


class Regrouping(NamedTuple):
    """Each has the heads on its first axis."""

    queries: Tensor  # the old position of each token, in the new order
    keys: Tensor
    query_matrix: Tensor  # turns a token into its features, the strongest first
    key_matrix: Tensor


def query_block(queries: int, device: torch.device) -> int:
    """Larger blocks run faster and err more. In a long sequence they are still close together."""
    if device.type == "cpu":  # torch's CPU kernel widens its tiles at 192 queries, and again at 768
        return 768 if queries >= 30000 else 256 if queries >= 16384 else 192
    return 256 if queries >= 16384 else 128


def spread(total: int, wanted: int, device: torch.device) -> Tensor:
    """One position in each of `wanted` equal stretches, at offsets that fall into step with no image width."""
    steps = torch.arange(wanted, device=device)
    return (steps * total + steps * steps * 7919 % 1009 * total // 1009) // wanted


def _unit(matrices: Tensor) -> Tensor:
    return matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_(min=1e-30)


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


def _projections(q: Tensor, k: Tensor, queries: Tensor, keys: Tensor) -> tuple[Projection, Projection]:
    """Coordinates in which two queries are close if they score keys alike, and two keys if they are scored alike."""
    some_q = q[:, queries[spread(len(queries), _SAMPLED_TOKENS, q.device)]].float()
    some_k = k[:, keys[spread(len(keys), _SAMPLED_TOKENS, q.device)]].float()
    centred_k = some_k - some_k.mean(1, keepdim=True)
    scores = some_q @ centred_k.mT
    for_keys, for_queries = _leading_span(torch.cat([scores, (scores - scores.mean(1, keepdim=True)).mT])).chunk(2)

    def projection(matrix: Tensor, sample: Tensor) -> Projection:
        # Centred and of unit size, so that half precision keeps its digits and cannot overflow.
        matrix = _unit(matrix)
        return Projection(matrix.to(q.dtype), (-sample.mean(1, keepdim=True) @ matrix).to(q.dtype))

    return projection(centred_k.mT @ for_queries, some_q), projection(some_q.mT @ for_keys, some_k)


def _along_leading_direction(points: Tensor) -> Tensor:
    """For [sets, tokens, features], each token's place along the direction in which its set varies most."""
    some = points[:, :: max(1, points.shape[1] // _TOKENS_PER_DIRECTION)].float()
    some = some - some.mean(1, keepdim=True)
    power = _unit(some.mT @ some)
    power = power @ power
    power = power @ power
    direction = _unit(power.sum(1, keepdim=True) @ power)
    return direction.to(points.dtype) @ points.mT


def order(points: Tensor, chosen: Tensor, block: int) -> Tensor:
    """For [heads, tokens, features], the chosen tokens in an order in which each run of `block` is close together.

    Sets are halved again and again. Each holds a power of two of blocks, but for the last of each level.
    """
    (heads, length, width), tokens = points.shape, len(chosen)
    flat = points.reshape(-1, width)
    first = torch.arange(heads, device=points.device)[:, None] * length
    places = first + chosen
    size = block << (-(-tokens // block) - 1).bit_length()
    room = points.new_empty(heads * size, width)
    while size > block:
        # A last set that is over half full is filled up with repeats, which sort to its end.
        stop = (tokens + size // 2 - 1) // size * size
        repeats = max(0, stop - tokens)
        sets = torch.cat([places[:, :stop], places[:, tokens - repeats :]], 1).view(-1, size)
        gathered = torch.index_select(flat, 0, sets.flatten(), out=room[: sets.numel()])
        along = _along_leading_direction(gathered.view(-1, size, width)).view(heads, -1)
        along.nan_to_num_()[:, tokens:] = torch.inf
        places[:, :stop] = sets.gather(1, along.view(-1, size).argsort(stable=True)).view(heads, -1)[:, :tokens]
        size //= 2
    return places - first


def regroup(q: Tensor, k: Tensor, queries: Tensor, keys: Tensor) -> Regrouping:
    """For q and k of [heads, tokens, size], and the positions of the tokens that take part."""
    of_q, of_k = _projections(q, k, queries, keys)
    query_places = order(of_q(q), queries, query_block(len(queries), q.device))
    return Regrouping(query_places, order(of_k(k), keys, KEY_BLOCK), of_q.matrix, of_k.matrix)
