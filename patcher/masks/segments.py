"""Lowers a mask whose heads agree to blocks of queries that see the same keys: padding, segments or groups."""

from collections import defaultdict
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import NONE, Block, Layout, Tokens, count
from .rows import HIDDEN, Rows, differ, distinct, with_hidden_keys_infinite, words

MAX_BLOCKS = 4096
MAX_GROUPS = 64  # in one batch item; each costs a gather of its keys
_MOST_TABLE_BYTES = 2**27  # of all blocks' key positions and biases


class _RowSummary(NamedTuple):
    """What one row does with the keys."""

    live: int  # how many it keeps
    start: int  # the first of them, and the end of the last
    stop: int
    biased: bool
    fully_masked: bool

    @property
    def is_span(self) -> bool:
        return self.live in (0, self.stop - self.start)


class _Group(NamedTuple):
    items: slice
    queries: list[tuple[int, int]]  # rising ranges, with gaps between them
    row: int


def lower_rows(rows: Rows, which: Tensor, starts: list[list[int]], sizes: tuple[int, int, int]) -> Layout | None:
    """None where blocks would gain nothing over the mask as it is.

    `starts` holds the (item, query) at which each run of equal rows starts, and `which` its row among `rows`.
    `sizes` are the call's batch, queries and keys.
    """
    batch, queries, keys = sizes
    if rows.heads > 1 and any(map(_heads_differ, rows.chunks())):
        return None
    if rows.dtype != torch.bool:  # rows that hide their keys with different values may mean the same
        fetch = rows.fetch
        merged = distinct(rows._replace(fetch=lambda some: with_hidden_keys_infinite(fetch(some)[:, :1])), MAX_BLOCKS)
        if merged is None:
            return None
        rows, which = merged[0], merged[1][which]
    items = _groups(starts, which.tolist(), batch, queries)
    groups, most_groups = [group for item in items for group in item], max(map(len, items))
    if most_groups > max(1, queries // 2) or len(groups) > MAX_BLOCKS:
        return None
    facts: list[_RowSummary] = []
    for chunk in rows.chunks():
        facts += _facts(chunk[:, 0].expand(-1, keys))
        if most_groups > MAX_GROUPS and not all(fact.is_span or fact.fully_masked for fact in facts[-len(chunk) :]):
            return None  # as `_form` would find, without reading the other rows
    scores = sum(count(g.items) * facts[g.row].live * sum(stop - start for start, stop in g.queries) for g in groups)
    live = scores / (batch * queries * keys)
    form = _form(groups, facts, most_groups, live)
    if form == "none":
        return NONE
    if (
        form is None
        or sum(f.live * ((0 if f.is_span else 8) + (4 if f.biased else 0)) for f in facts) > _MOST_TABLE_BYTES
    ):
        return None
    all_rows = (row for chunk in rows.chunks() for row in chunk[:, 0].expand(-1, keys))
    seen = [_keys_and_bias(row, fact) for row, fact in zip(all_rows, facts, strict=True)]
    blocks: list[Block] = []
    fully_masked: list[Block] = []
    for group in groups:
        block = Block(group.items, _tokens(group.queries, which.device), *seen[group.row])
        (fully_masked if facts[group.row].fully_masked else blocks).append(block)
    return Layout(form, tuple(blocks), tuple(fully_masked), live)


def _heads_differ(rows: Tensor) -> bool:
    bits = words(rows)
    return bool(differ(bits, bits[:, :1], (0, 1, 2)))


def _groups(starts: list[list[int]], row_of_run: list[int], batch: int, queries: int) -> list[list[_Group]]:
    """For each stretch of batch items with the same mask, its queries sorted by the row that they have."""
    runs: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for (item, start), row in zip(starts, row_of_run, strict=True):
        runs[item].append((start, row))
    joined = ([next(alike) for _, alike in groupby(item, itemgetter(1))] for item in runs.values())
    stretches, stop = [], 0
    for pattern, alike in groupby(joined):
        items = slice(stop, stop + (len(list(alike)) if len(runs) > 1 else batch))
        stop = items.stop
        ranges = defaultdict(list)
        for (start, row), (end, _) in pairwise([*pattern, (queries, 0)]):
            ranges[row].append((start, end))
        stretches.append([_Group(items, spans, row) for row, spans in ranges.items()])
    return stretches


def _live(rows: Tensor) -> Tensor:
    return rows if rows.dtype == torch.bool else rows != -torch.inf


def _facts(rows: Tensor) -> list[_RowSummary]:
    live = _live(rows)
    biased = torch.zeros_like(live[:, 0]) if rows is live else (live & (rows != 0)).any(-1)
    fully_masked = ~live.any(-1) if rows is live else rows.amax(-1) <= HIDDEN
    flags = live.to(torch.uint8)
    stops = rows.shape[1] - flags.flip(-1).argmax(-1)
    return list(
        map(_RowSummary._make, torch.stack([live.sum(-1), flags.argmax(-1), stops, biased, fully_masked], 1).tolist())
    )


def _keys_and_bias(row: Tensor, facts: _RowSummary) -> tuple[Tokens, Tensor | None]:
    keys = slice(facts.start, facts.start + facts.live) if facts.is_span else _live(row).nonzero()[:, 0]
    return keys, row[keys].clone().view(1, 1, 1, -1) if facts.biased else None


def _tokens(ranges: list[tuple[int, int]], device: torch.device) -> Tokens:
    if len(ranges) == 1:
        return slice(*ranges[0])
    return torch.cat([torch.arange(*bounds, device="cpu") for bounds in ranges]).to(device)


def _form(groups: list[_Group], facts: list[_RowSummary], most_groups: int, live: float) -> str | None:
    blocks = [group for group in groups if not facts[group.row].fully_masked]
    spans = all(len(group.queries) == 1 and facts[group.row].is_span for group in blocks)
    if not spans and most_groups > MAX_GROUPS:
        return None
    if any(facts[group.row].biased for group in blocks):
        return "bias" if live < 1 else None
    if live == 1:
        return "none" if len(blocks) == len(groups) else None
    if most_groups == 1:
        return "padding"
    return "segments" if spans else "groups"
