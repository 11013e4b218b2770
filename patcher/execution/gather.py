"""Runs block lists on any dense kernel, by gathering each query block's keys."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.base import Backend
from ..call import Options
from ..masks.block_lists import BlockLists
from . import launch

_CPU_BYTES, MOST_BYTES = 2**21, 2**25  # gathered for a launch: a CPU thread's cache; a GPU wants few, large launches


def launches(sizes: list[int], block_bytes: int, device: torch.device) -> Iterator[tuple[slice, int]]:
    """For lists of falling sizes: the lists that share a launch, and how many blocks it gathers for each."""
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    allowed, start = min(_CPU_BYTES * threads, MOST_BYTES) if device.type == "cpu" else MOST_BYTES, 0
    while start < len(sizes) and (longest := sizes[start]):
        if device.type == "mps":  # it keeps a graph for each shape, so there must be few
            longest += -longest % (1 << max(0, longest.bit_length() - 3))
        fitting = allowed // (longest * block_bytes)
        stop = start + max(1, fitting // threads * threads or min(threads, MOST_BYTES // (longest * block_bytes)))
        yield slice(start, stop), longest
        start = stop


def on_kernel(backend: Backend, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """For [lists, tokens, size], and a bias of [lists, queries or 1, keys]."""
    some_q, some_k, some_v = (launch.fit(backend, x[:, None], q.dtype, 1) for x in (q, k, v))
    return launch.dense(backend, some_q, some_k, some_v, mask=bias[:, None], options=Options(scale))[
        :, 0, :, : v.shape[2]
    ]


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
    counts, order = (lists.counts.flatten() + total - own).sort(descending=True, stable=True)
    queries = q.reshape(heads * per_head, lists.query_block, -1)
    out = q.new_zeros(*queries.shape[:2], v.shape[2])
    for some, longest in launches(counts.tolist(), keys[0].nbytes + values[0].nbytes, device):
        chosen = order[some]
        listed = index[chosen, :longest]
        some_k, some_v = (x.index_select(0, listed.flatten()).view(len(chosen), -1, x.shape[2]) for x in (keys, values))
        seen = torch.arange(listed.shape[1], device=device) < counts[some, None]
        bias = launch.additive(seen, q.dtype).repeat_interleave(block, 1)
        if extra:
            bias[:, : extra.k.shape[1]] = extra.bias.flatten(0, 1)[chosen]
            bias[:, extra.k.shape[1] : (total - own) * block] = -torch.inf
        out.index_copy_(
            0,
            chosen,
            on_kernel(backend, queries.index_select(0, chosen), some_k, some_v, bias=bias[:, None], scale=scale),
        )
    return out.view(heads, -1, v.shape[2])
