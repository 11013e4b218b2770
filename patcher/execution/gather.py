"""Runs block lists on any dense kernel, by gathering each query block's keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.base import Backend
from ..call import Options
from ..masks.block_lists import BlockLists
from . import launch

_GATHER_BYTES = {"cpu": 2**22}  # in one launch: within the cache; a GPU wants few, large launches


def _table(tokens: Tensor, extra: Tensor | None, block: int) -> Tensor:
    """[heads x blocks, block, size]: each head's blocks, then its extra keys filled up to whole blocks."""
    if extra is not None:
        tokens = torch.cat([tokens, F.pad(extra, (0, 0, 0, -extra.shape[1] % block))], 1)
    return tokens.reshape(-1, block, tokens.shape[2])


def attend(backend: Backend, q: Tensor, k: Tensor, v: Tensor, lists: BlockLists, scale: float) -> Tensor:
    """Attention over the listed blocks and the extra keys. A query block that sees no key gets zeros."""
    (heads, per_head), block, extra, device = lists.counts.shape, lists.key_block, lists.extra, q.device
    keys, values = _table(k, extra and extra.k, block), _table(v, extra and extra.v, block)
    own, total = k.shape[1] // block, len(keys) // heads
    # Each list starts with the blocks of extra keys, so that one gather fetches all.
    index = torch.cat([torch.arange(own, total, device=device).expand(heads, per_head, -1), lists.blocks], 2)
    index = index.add_(torch.arange(heads, device=device)[:, None, None] * total).flatten(0, 1)
    # Query blocks with alike counts share a launch.
    counts, order = (lists.counts.flatten() + total - own).sort(descending=True, stable=True)
    sizes, start, budget = counts.tolist(), 0, _GATHER_BYTES.get(device.type, 2**26)
    queries = q.reshape(heads * per_head, 1, lists.query_block, -1)
    out = q.new_empty(*queries.shape[:3], v.shape[2])
    while start < len(sizes) and (longest := sizes[start]):
        stop = start + max(2, budget // (longest * block * (k.shape[2] + v.shape[2]) * k.itemsize) // 2 * 2)
        chosen = order[start:stop]
        listed = index[chosen, :longest].flatten()
        some_k, some_v = (x.index_select(0, listed).view(len(chosen), 1, -1, x.shape[2]) for x in (keys, values))
        seen = torch.arange(longest, device=device) < counts[start:stop, None]
        bias = launch.additive(seen, q.dtype).repeat_interleave(block, 1)
        if extra:
            bias[:, : extra.k.shape[1]] = extra.bias.flatten(0, 1)[chosen]
            bias[:, extra.k.shape[1] : (total - own) * block] = -torch.inf
        parts = (queries.index_select(0, chosen), some_k, some_v)
        some_q, some_k, some_v = (launch.fit(backend, x, q.dtype, 1) for x in parts)
        result = launch.dense(backend, some_q, some_k, some_v, bias[:, None, None], Options(scale))
        out.index_copy_(0, chosen, result[..., : v.shape[2]])
        start = stop
    return out.index_fill_(0, order[start:], 0).view(heads, -1, v.shape[2])
