"""Runs block lists on any dense kernel, by gathering each query block's keys."""

import torch
from torch import Tensor

from ..backends.base import Backend
from ..call import Options
from ..masks.block_lists import BlockLists
from . import launch

_GATHER_BYTES = {"cpu": 2**23}  # in one launch: within the cache; a GPU wants few, large launches


def attend(backend: Backend, q: Tensor, k: Tensor, v: Tensor, lists: BlockLists, scale: float) -> Tensor:
    """Attention over the listed blocks and the extra keys. A query block that sees no key gets zeros."""
    heads, per_head = lists.counts.shape
    key_blocks, extra = k.shape[1] // lists.key_block, lists.extra
    queries = q.reshape(heads * per_head, 1, lists.query_block, -1)
    keys, values = (x.reshape(heads * key_blocks, lists.key_block, -1) for x in (k, v))
    out = q.new_zeros(*queries.shape[:3], v.shape[2])
    # Query blocks with alike counts share a launch.
    counts, order = lists.counts.flatten().sort(descending=True, stable=True)
    sizes, start, budget = counts.tolist(), 0, _GATHER_BYTES.get(q.device.type, 2**26)
    while start < len(sizes) and (sizes[start] or extra):
        longest = sizes[start]
        width = longest * lists.key_block + (extra.k.shape[1] if extra else 0)
        stop = start + max(1, budget // (width * (k.shape[2] + v.shape[2]) * k.itemsize))
        chosen = order[start:stop]
        head = chosen // per_head
        index = (lists.blocks.flatten(0, 1)[chosen, :longest] + head[:, None] * key_blocks).flatten()
        some_k, some_v = (x.index_select(0, index).view(len(chosen), -1, x.shape[2]) for x in (keys, values))
        seen = torch.arange(longest, device=q.device) < counts[start:stop, None]
        bias = launch.additive(seen, q.dtype).repeat_interleave(lists.key_block, 1)
        if extra:
            some_k, some_v = torch.cat([some_k, extra.k[head]], 1), torch.cat([some_v, extra.v[head]], 1)
            bias = torch.cat([bias, extra.bias.flatten(0, 1)[chosen].to(q.dtype)], 1)
        some_q, some_k, some_v = (
            launch.fit(backend, x, q.dtype, 1) for x in (queries[chosen], some_k[:, None], some_v[:, None])
        )
        out[chosen] = launch.dense(backend, some_q, some_k, some_v, bias[:, None, None], Options(scale))[
            ..., : v.shape[2]
        ]
        start = stop
    return out.view(heads, -1, v.shape[2])
