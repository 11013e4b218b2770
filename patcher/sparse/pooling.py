"""Cuts regrouped tokens into blocks, pools each key block, and rates what pooling it would lose."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..masks.block_lists import BlockLists, ExtraKeys
from .regrouping import KEY_BLOCK, Regrouping, query_block

_RATING_QUERIES = 32  # of each block
_SCORES_AT_ONCE = {"cpu": 2**19}  # within the cache; a GPU wants few, large launches


class Blocks(NamedTuple):
    """Some heads in their new order. Scores are `scale * q @ k.mT`."""

    scale: float
    places: Tensor  # [heads, query blocks, queries in one]: where each came from. The last block repeats some.
    q: Tensor  # [heads, query blocks, queries in one, size]
    k: Tensor  # [heads, keys in whole blocks, size], less their mean, which changes no softmax
    v: Tensor
    rest_k: Tensor  # the outliers and the keys after the last whole block, which are always exact
    rest_v: Tensor
    pooled_k: Tensor  # [heads, key blocks, size]
    pooled_v: Tensor
    bias: Tensor  # [heads, query blocks, key blocks]: gives a pooled key its block's mass, for the mean query
    importance: Tensor  # the same shape: about the error that pooling the block adds


def take(tensor: Tensor, places: Tensor) -> Tensor:
    """`tensor[head, places[head]]` for each head."""
    shape = (*places.shape, tensor.shape[2])
    out = tensor.new_empty(len(places), places[0].numel(), tensor.shape[2])
    if not tensor.is_cpu:
        return torch.gather(tensor, 1, places.flatten(1)[..., None].expand_as(out), out=out).view(shape)
    for source, chosen, target in zip(tensor, places, out, strict=True):  # it copies whole rows, unlike gather
        torch.index_select(source, 0, chosen.flatten(), out=target)
    return out.view(shape)


def tiles(heads: int, rows: int, scores_per_row: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Slices of heads and of rows that hold a bounded number of scores."""
    at_once = max(1, _SCORES_AT_ONCE.get(device.type, 2**24) // scores_per_row)
    for head in range(0, heads, together := max(1, at_once // rows)):
        for row in range(0, rows, at_once):
            yield slice(head, head + together), slice(row, row + at_once)


def _deviation(blocks: Tensor, means: Tensor) -> Tensor:
    """How far each block's members lie from its mean."""
    return torch.linalg.vector_norm(blocks - means[:, :, None], dim=(2, 3), dtype=torch.float32)


def pool(q: Tensor, k: Tensor, v: Tensor, scale: float, regrouping: Regrouping, outlying_keys: Tensor) -> Blocks:
    """For q, k and v of [heads, tokens, size]. The outlying keys come last."""
    places, (heads, queries) = regrouping.queries, regrouping.queries.shape
    size = query_block(queries, q.device)
    key_places = torch.cat([regrouping.keys, outlying_keys.expand(heads, -1)], 1)
    if rest := queries % size:
        places = torch.cat([places, places[:, -rest:].repeat(1, size // rest)[:, : size - rest]], 1)
    places = places.view(heads, -1, size)
    whole = regrouping.keys.shape[1] // KEY_BLOCK * KEY_BLOCK
    rest_k, rest_v = take(k, key_places[:, whole:]), take(v, key_places[:, whole:])
    q, k, v = take(q, places), take(k, key_places[:, :whole]), take(v, key_places[:, :whole])
    mean = k.mean(1, keepdim=True)  # small scores keep their digits in half precision
    k, rest_k = k.sub_(mean), rest_k.sub_(mean)
    k_blocks, v_blocks = (x.unflatten(1, (-1, KEY_BLOCK)) for x in (k, v))
    pooled_k, pooled_v, centres = k_blocks.mean(2), v_blocks.mean(2), q.mean(2) * scale
    bias = q.new_empty(*places.shape[:2], pooled_k.shape[1], dtype=torch.float32)
    importance = torch.empty_like(bias)
    for some, rows in tiles(heads, places.shape[1], whole, q.device):
        scores = (k[some] @ centres[some, rows].mT).float().unflatten(1, (-1, KEY_BLOCK))
        bias[some, rows] = (scores.logsumexp(2) - scores.mean(2)).mT
        # Where attention is sharp, single queries weigh a block far more than their mean does.
        sample = q[some, rows, :: size // _RATING_QUERIES] * scale
        scores = (sample.flatten(1, 2) @ pooled_k[some].mT).float().unflatten(1, (-1, _RATING_QUERIES))
        importance[some, rows] = scores.add_(bias[some, rows, None]).softmax(3).square_().sum(2).sqrt_()
    k_features = (k[:, ::2] @ regrouping.key_matrix).unflatten(1, (-1, KEY_BLOCK // 2))
    importance *= (_deviation(k_features, k_features.mean(2)) * _deviation(v_blocks[:, :, ::2], pooled_v))[:, None]
    return Blocks(scale, places, q, k, v, rest_k, rest_v, pooled_k, pooled_v, bias, importance)


def block_lists(blocks: Blocks, counts: Tensor) -> BlockLists:
    """Each query block's `counts` most important key blocks, with the others pooled."""
    ranked = blocks.importance.argsort(dim=2, descending=True, stable=True)
    is_exact = torch.arange(ranked.shape[2], device=ranked.device) < counts[..., None]
    bias = blocks.bias.masked_fill(torch.empty_like(is_exact).scatter_(2, ranked, is_exact), -torch.inf)
    extra = ExtraKeys(
        torch.cat([blocks.pooled_k, blocks.rest_k], 1),
        torch.cat([blocks.pooled_v, blocks.rest_v], 1),
        F.pad(bias, (0, blocks.rest_k.shape[1])),
    )
    return BlockLists(blocks.q.shape[2], KEY_BLOCK, ranked.int(), counts.int(), extra)
