"""A layout as the tables that the Triton kernel reads. Only building them syncs with the GPU."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...call import cdiv
from ...masks.layout import Layout, Tokens, count, positions
from .tiles import Tiles

HOST = torch.device("cpu")


class BlockEntry(NamedTuple):
    """One block, as the kernel reads it. A unit is one query tile of one batch item."""

    first_unit: int
    first_item: int
    queries: int
    query_start: int  # a position, or where the block's queries start in `query_index` if there is one
    keys: int
    key_start: int  # the position of the first key
    run: int  # how many keys follow on from it without a gap
    key_entry: int  # where the block starts in `key_index` and `key_bias`, counted in key tiles


class Tables(NamedTuple):
    """The kernel's arguments for a layout's blocks. All are None for a call that runs whole."""

    rows: Tensor | None = None  # int32 [blocks, fields of Row]
    owners: Tensor | None = None  # int32 [units]: each unit's row
    query_index: Tensor | None = None  # int32, where any block's queries are not a span
    key_index: Tensor | None = None  # the same for keys
    key_bias: Tensor | None = None  # float32


def _longest_run(keys: Tensor, in_order: bool) -> tuple[int, int]:
    """Where the longest stretch without a gap starts, and its length. `in_order` allows only the first."""
    lengths = (keys - torch.arange(len(keys), device=HOST)).unique_consecutive(return_counts=True)[1]
    best = 0 if in_order else int(lengths.argmax())
    return int(lengths[:best].sum()), int(lengths[best])


def _span_start(tokens: Tokens) -> int:
    assert isinstance(tokens, slice)
    return tokens.start


def build(layout: Layout, tiles: Tiles, in_order: bool, device: torch.device) -> Tables:
    """The layout's tables. `in_order` keeps each block's keys in order, which causal masks and windows need."""
    # The longest programs start first, so that none of them is left running alone at the end.
    blocks = sorted(layout.blocks, key=lambda block: -count(block.keys))
    index_queries = any(isinstance(block.queries, Tensor) for block in blocks)
    index_keys = any(isinstance(block.keys, Tensor) for block in blocks)
    biased = any(block.bias is not None for block in blocks)
    rows, units, query_index, key_index, key_bias = [], [], [], [], []
    first_unit = query_entry = key_entry = 0
    for block in blocks:
        queries, keys = count(block.queries), count(block.keys)
        filler = (0, -keys % tiles.keys)
        if index_queries:
            query_index.append(positions(block.queries, HOST).to(HOST))
        skipped, run = 0, keys
        if index_keys:
            # Softmax does not mind the keys' order, so the longest run goes first and is read as a span.
            index = positions(block.keys, HOST).to(HOST)
            skipped, run = _longest_run(index, in_order)
            key_index.append(F.pad(index.roll(-skipped), filler))
        if biased:
            bias = torch.zeros(keys, device=HOST) if block.bias is None else block.bias.detach().to(HOST)
            key_bias.append(F.pad(bias.flatten().float().roll(-skipped), filler))
        query_start = query_entry if index_queries else _span_start(block.queries)
        key_start = int(key_index[-1][0]) if index_keys else _span_start(block.keys)
        rows.append(
            BlockEntry(
                first_unit,
                block.items.start,
                queries,
                query_start,
                keys=keys,
                key_start=key_start,
                run=run,
                key_entry=key_entry,
            )
        )
        units.append(count(block.items) * cdiv(queries, tiles.queries))
        first_unit += units[-1]
        query_entry += queries
        key_entry += cdiv(keys, tiles.keys)
    return Tables(
        torch.tensor(rows, dtype=torch.int32, device=device),
        torch.repeat_interleave(torch.tensor(units, device=HOST)).to(device, torch.int32),
        torch.cat(query_index).to(device, torch.int32) if index_queries else None,
        torch.cat(key_index).to(device, torch.int32) if index_keys else None,
        key_bias=torch.cat(key_bias).to(device) if biased else None,
    )
