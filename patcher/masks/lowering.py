"""Lowering: from a mask to the cheapest Layout that means the same.

Models rebuild their masks in every layer, and tensors made under inference_mode carry no version, so a mask
is recognised by its contents alone: the rows at which it changes, and what those rows hold.
"""

from collections import defaultdict, deque
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call, stored
from .layout import BIAS, NONE, Block, Layout, Tokens, count, packed

HIDDEN = -9984.0  # the usual -10000, as bf16 rounds it
NEAR_ZERO = -100.0  # beside a key at or above this, a HIDDEN one has no weight in any float type
MAX_BLOCKS = 4096
MAX_GROUPS = 64  # in one batch item; each costs a gather of its keys
_GLANCE_ROWS = 48
_COMPARE_WORDS = {"cpu": 2**18}  # within the cache; a GPU wants few, large launches
_REMEMBERED_BYTES = 2**24


class _Seen(NamedTuple):
    sizes: tuple[object, ...]
    starts: list[int]
    rows: Tensor
    layout: Layout


_recent: deque[_Seen] = deque(maxlen=8)


def lower(call: Call) -> Layout:
    if call.offsets is not None:
        return packed(*call.offsets)
    if call.mask is None:
        return NONE
    if call.mask.requires_grad and torch.is_grad_enabled():
        return BIAS
    mask = stored(call.mask.detach())
    if mask.shape[2] > 4 * _GLANCE_ROWS and _plainly_a_bias(mask[0, 0]):
        return BIAS
    starts = _row_changes(mask)
    if len(starts) > MAX_BLOCKS:
        return BIAS
    rows = mask if len(starts) == mask.shape[2] else mask[:, :, starts]
    layout = _recall(rows, starts, call)
    # Blocks lose their place on the diagonal.
    return BIAS if call.options.causal and layout is not NONE else layout


def _recall(rows: Tensor, starts: list[int], call: Call) -> Layout:
    batch, _, queries, _ = call.q.shape
    sizes = (batch, queries, call.k.shape[2], rows.shape, rows.dtype, rows.device)
    words = _words(rows)
    for seen in tuple(_recent):
        if seen.sizes == sizes and seen.starts == starts and _same(seen.rows, words):
            return seen.layout
    with torch.inference_mode(False):  # so that a later call that trains can save the index tensors
        if _same(words, words[:, :1].expand_as(words)):
            layout = _build(rows[:, 0].expand(-1, -1, call.k.shape[2]), [*starts, queries], batch)
        else:
            layout = BIAS
    if rows.nbytes <= _REMEMBERED_BYTES:
        _recent.appendleft(_Seen(sizes, starts, words.clone(), layout))
    return layout


def _same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _words(mask: Tensor) -> Tensor:
    """The mask's bits as the widest integers that fit: faster to compare, and NaN equals itself."""
    size = mask.element_size()
    steps = (mask.shape[-1], mask.storage_offset(), *mask.stride()[:-1])
    if mask.stride(-1) == 1 and not any(step * size % 8 for step in steps):
        return mask.view(torch.int64)
    return mask.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[size])


def _fingerprints(rows: Tensor) -> Tensor:
    words = _words(rows).long()
    weights = torch.arange(1, words.shape[-1] + 1, device=rows.device) * 0x2545F4914F6CDD1D
    return ((words ^ (words >> 29)) * ((weights ^ (weights >> 31)) | 1)).sum(-1)


def _plainly_a_bias(mask: Tensor) -> bool:
    """Spares a full pass where a few rows already show that there is nothing to skip."""
    middle = len(mask) // 2
    strip = mask[middle : middle + _GLANCE_ROWS]
    if mask.dtype != torch.bool:
        lowest, highest = torch.stack(mask[:: len(mask) // 8].aminmax()).tolist()
        if lowest > HIDDEN and (lowest or highest):
            return True
    return len(set(_fingerprints(strip).tolist())) == _GLANCE_ROWS


def _row_changes(mask: Tensor) -> list[int]:
    """The first row, and each that differs from the row before it in some item or head."""
    if mask.shape[2] == 1:
        return [0]
    words = _words(mask)
    step = max(1, _COMPARE_WORDS.get(mask.device.type, 2**25) // words[:, :, 0].numel())
    changed = []
    for start in range(0, words.shape[2] - 1, step):
        rows = words[:, :, start : start + step + 1]
        changed.append((rows[:, :, 1:] ^ rows[:, :, :-1]).contiguous().view(torch.uint8).amax((0, 1, 3)))
    return [0, *(torch.cat(changed).nonzero()[:, 0] + 1).tolist()]


def _distinct(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The different rows, and for each row which of them it is."""
    first: dict[int, int] = {}
    firsts = [first.setdefault(mark, index) for index, mark in enumerate(_fingerprints(rows).tolist())]
    first_equal = torch.tensor(firsts, device=rows.device)
    words = _words(rows)
    first_equal = torch.where(
        (words == words[first_equal]).all(-1), first_equal, torch.arange(len(rows), device=rows.device)
    )
    kept, which = first_equal.unique(return_inverse=True)
    return rows[kept], which


class _Row(NamedTuple):
    keys: Tokens
    bias: Tensor | None
    dead: bool


def _read(rows: Tensor) -> list[_Row]:
    """What each row means, given that its hidden keys are False or -inf."""
    live = rows if rows.dtype == torch.bool else rows != -torch.inf
    soft = torch.zeros_like(live[:, 0]) if rows is live else (live & (rows != 0)).any(-1)
    dead = ~live.any(-1) if rows is live else rows.amax(-1) <= HIDDEN
    flags = live.to(torch.uint8)
    stops = rows.shape[1] - flags.flip(-1).argmax(-1)
    facts = torch.stack([live.sum(-1), flags.argmax(-1), stops, soft, dead], 1).tolist()
    meanings = []
    for index, (total, start, stop, is_soft, is_dead) in enumerate(facts):
        keys = slice(start, start + total) if total in (0, stop - start) else live[index].nonzero()[:, 0]
        meanings.append(_Row(keys, rows[index, keys].view(1, 1, 1, -1) if is_soft else None, bool(is_dead)))
    return meanings


def _build(rows: Tensor, edges: list[int], batch: int) -> Layout:
    """`rows` is [items, runs, keys]: run i holds for the queries from edges[i] to edges[i + 1]."""
    items, runs, keys = rows.shape
    distinct, which = _distinct(rows.flatten(0, 1))
    if len(distinct) > MAX_BLOCKS:
        return BIAS
    if distinct.dtype != torch.bool:
        hidden = (distinct <= HIDDEN) & (distinct.amax(-1, keepdim=True) >= NEAR_ZERO)
        distinct, merged = _distinct(distinct.masked_fill(hidden, -torch.inf) + 0.0)  # -0.0 becomes 0.0
        which = merged[which]
    meanings = _read(distinct)
    blocks: list[Block] = []
    dead: list[Block] = []
    item = most_groups = 0
    for pattern, alike in groupby(which.view(items, runs).tolist()):
        span = slice(item, item + (len(list(alike)) if items > 1 else batch))
        item = span.stop
        ranges = defaultdict(list)
        for run, meaning in enumerate(pattern):
            ranges[meaning].append((edges[run], edges[run + 1]))
        most_groups = max(most_groups, len(ranges))
        if most_groups > max(1, edges[-1] // 2) or len(blocks) + len(ranges) > MAX_BLOCKS:
            return BIAS
        for meaning, queries in ranges.items():
            row = meanings[meaning]
            (dead if row.dead else blocks).append(Block(span, _tokens(queries, rows.device), row.keys, row.bias))
    scores = sum(count(b.items) * count(b.queries) * count(b.keys) for b in (*blocks, *dead))
    live = scores / (batch * edges[-1] * keys)
    form = _form(blocks, dead, most_groups, live)
    if form is None:
        return BIAS
    return NONE if form == "none" else Layout(form, tuple(blocks), tuple(dead), live)


def _tokens(ranges: list[tuple[int, int]], device: torch.device) -> Tokens:
    if sum(stop - start for start, stop in ranges) == ranges[-1][1] - ranges[0][0]:
        return slice(ranges[0][0], ranges[-1][1])
    return torch.cat([torch.arange(*bounds) for bounds in ranges]).to(device)


def _form(blocks: list[Block], dead: list[Block], most_groups: int, live: float) -> str | None:
    """None where blocks would gain nothing over the mask as it is."""
    spans = all(isinstance(block.queries, slice) and isinstance(block.keys, slice) for block in blocks)
    if not spans and most_groups > MAX_GROUPS:
        return None
    if any(block.bias is not None for block in blocks):
        return "bias" if live < 1 else None
    if live == 1:
        return None if dead else "none"
    if most_groups == 1:
        return "padding"
    return "segments" if spans else "groups"
