"""Cuts regrouped tokens into blocks, pools each key block, and rates what pooling it would lose."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..masks.block_lists import BlockLists, ExtraKeys
from . import regrouping
from .outliers import Split

KEY_BLOCK = 32  # blocks of 64 have a third more error
_RATING_QUERIES = 32  # of each block
_SCORES_AT_ONCE = {"cpu": 2**20}  # within the cache; a GPU wants few, large launches


class Blocks(NamedTuple):
    """Some heads in their new order. Scores are `scale * q @ k.mT`."""

    scale: float
    places: Tensor  # [heads, query blocks, queries in one]: where each came from. The last block repeats some.
    q: Tensor  # [heads, query blocks, queries in one, size]
    features: Tensor  # the same for regrouping's coordinates
    k: Tensor  # [heads, keys, size], less their mean, which changes no softmax
    v: Tensor
    pooled_k: Tensor  # [heads, key blocks, size]. The keys after the last whole block are always exact.
    pooled_v: Tensor
    bias: Tensor  # [heads, query blocks, key blocks]: gives a pooled key its block's mass, for the mean query
    importance: Tensor  # the same shape: about the error that pooling the block adds

    @property
    def pooled_keys(self) -> int:
        return self.pooled_k.shape[1] * KEY_BLOCK


def query_block(queries: int) -> int:
    """Larger blocks run faster and err more. In a long sequence they are still close together."""
    return 128 if queries < 16384 else 256


def take(tensor: Tensor, places: Tensor) -> Tensor:
    """`tensor[head, places[head]]` for each head."""
    out = tensor.new_empty(len(places), places[0].numel(), tensor.shape[2])
    if not tensor.is_cpu:
        return torch.gather(tensor, 1, places.flatten(1)[..., None].expand_as(out), out=out).view(*places.shape, -1)
    for source, chosen, target in zip(tensor, places, out, strict=True):  # it copies whole rows, unlike gather
        torch.index_select(source, 0, chosen.flatten(), out=target)
    return out.view(*places.shape, -1)


def tiles(heads: int, rows: int, scores_per_row: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Slices of heads and of rows that hold a bounded number of scores."""
    at_once = max(1, _SCORES_AT_ONCE.get(device.type, 2**23) // scores_per_row)
    for head in range(0, heads, together := max(1, at_once // rows)):
        for row in range(0, rows, at_once):
            yield slice(head, head + together), slice(row, row + at_once)


def _deviation(blocks: Tensor, means: Tensor) -> Tensor:
    """How far each block's members lie from its mean."""
    return torch.linalg.vector_norm(blocks[:, :, ::2] - means[:, :, None], dim=(2, 3), dtype=torch.float32)


def pool(q: Tensor, k: Tensor, v: Tensor, scale: float, of_q: Split, of_k: Split) -> Blocks:
    """For q, k and v of [heads, tokens, size]. Outlying queries are left out, and outlying keys come last."""
    heads, queries = len(q), len(of_q.usual)
    size = query_block(queries)
    q_features, k_features = regrouping.features(q, k, of_q.usual, of_k.usual)
    places = regrouping.order(q_features, of_q.usual, size)
    key_places = regrouping.order(k_features, of_k.usual, KEY_BLOCK)
    key_places = torch.cat([key_places, of_k.outliers.expand(heads, -1)], 1)
    if rest := queries % size:
        places = torch.cat([places, places[:, -rest:].repeat(1, size // rest)[:, : size - rest]], 1)
    places = places.view(heads, -1, size)
    q, q_features = take(q, places), take(q_features, places)
    k, v, k_features = (take(x, key_places) for x in (k, v, k_features))
    k -= k.mean(1, keepdim=True)  # small scores keep their digits in half precision
    whole = len(of_k.usual) // KEY_BLOCK * KEY_BLOCK
    k_blocks, v_blocks, k_features = (x[:, :whole].unflatten(1, (-1, KEY_BLOCK)) for x in (k, v, k_features))
    pooled_k, pooled_v, centres = k_blocks.mean(2), v_blocks.mean(2), q.mean(2) * scale
    bias = q.new_empty(*places.shape[:2], pooled_k.shape[1], dtype=torch.float32)
    importance = torch.empty_like(bias)
    for some, rows in tiles(heads, places.shape[1], whole, q.device):
        scores = (k[some, :whole] @ centres[some, rows].mT).float().unflatten(1, (-1, KEY_BLOCK))
        bias[some, rows] = (scores.logsumexp(2) - scores.mean(2)).mT
        # Where attention is sharp, single queries weigh a block far more than their mean does.
        sample = q[some, rows, :: size // _RATING_QUERIES] * scale
        scores = (sample.flatten(1, 2) @ pooled_k[some].mT).float().unflatten(1, (-1, _RATING_QUERIES))
        importance[some, rows] = scores.add_(bias[some, rows, None]).softmax(3).square_().sum(2).sqrt_()
    importance *= (_deviation(k_features, k_features.mean(2)) * _deviation(v_blocks, pooled_v))[:, None]
    return Blocks(scale, places, q, q_features, k, v, pooled_k, pooled_v, bias, importance)


def block_lists(blocks: Blocks, counts: Tensor) -> BlockLists:
    """Each query block's `counts` most important key blocks, with the others pooled."""
    ranked = blocks.importance.argsort(dim=2, descending=True, stable=True)
    is_exact = torch.arange(ranked.shape[2], device=ranked.device) < counts[..., None]
    bias = blocks.bias.masked_fill(torch.empty_like(is_exact).scatter_(2, ranked, is_exact), -torch.inf)
    whole = blocks.pooled_keys
    extra = ExtraKeys(
        torch.cat([blocks.pooled_k, blocks.k[:, whole:]], 1),
        torch.cat([blocks.pooled_v, blocks.v[:, whole:]], 1),
        F.pad(bias, (0, blocks.k.shape[1] - whole)),
    )
    return BlockLists(blocks.q.shape[2], KEY_BLOCK, ranked.int(), counts.int(), extra)
