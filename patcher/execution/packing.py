"""Packs a Layout's blocks end to end, as a varlen kernel takes them."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.base import Backend, Packing
from ..call import Call
from ..masks.layout import Block, Layout, Tokens, count, positions

_MOST_KEY_COPIES = 4  # of k and v, in one launch


class Pack(NamedTuple):
    queries: Tokens  # rows of the tensor seen as [batch * tokens, heads, size]
    keys: Tokens
    packing: Packing


def _launches(
    sequences: list[tuple[int, Block]], most_sequences: int, most_keys: int
) -> Iterable[list[tuple[int, Block]]]:
    start = keys = 0
    for index, (_, block) in enumerate(sequences):
        keys += count(block.keys)
        if index - start == most_sequences or keys > most_keys:
            yield sequences[start:index]
            start, keys = index, count(block.keys)
    if sequences:
        yield sequences[start:]


def packs(backend: Backend, call: Call, layout: Layout) -> list[Pack]:
    """One pack for each launch that the kernel's grid and the workspace ask for."""
    device = call.q.device

    def rows(parts: list[tuple[int, Tokens]], length: int) -> tuple[Tokens, Tensor, tuple[int, ...]]:
        lengths = tuple(count(tokens) for _, tokens in parts)
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        starts = [item * length + tokens.start for item, tokens in parts if isinstance(tokens, slice)]
        if starts and starts == list(accumulate(lengths[:-1], initial=starts[0])):
            return slice(starts[0], starts[0] + sum(lengths)), offsets, lengths
        return (
            torch.cat([positions(tokens, device) + item * length for item, tokens in parts]),
            offsets,
            lengths,
        )

    def build() -> list[Pack]:
        sequences = [(item, b) for b in layout.blocks for item in range(b.items.start, b.items.stop)]
        sequences.sort(key=lambda sequence: sequence[0])
        built = []
        for some in _launches(sequences, backend.max_grid, _MOST_KEY_COPIES * call.k.shape[0] * call.k.shape[2]):
            queries, cu_q, lengths_q = rows([(item, b.queries) for item, b in some], call.q.shape[2])
            keys, cu_k, lengths_k = rows([(item, b.keys) for item, b in some], call.k.shape[2])
            packing = Packing(cu_q, cu_k, lengths_q, lengths_k, max_q=max(lengths_q), max_k=max(lengths_k))
            built.append(Pack(queries, keys, packing))
        return built

    return layout.derived(("packs", backend.max_grid, device), build)
