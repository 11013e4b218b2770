"""Reads a mask's rows a few at a time: where they change, which are equal, and which keys they hide."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

HIDDEN = -9984.0  # the usual -10000, as bf16 rounds it
NEAR_ZERO = -100.0  # beside a key at or above this, a HIDDEN one has no weight unless scores are huge
NO_SCORE_REACHES = -1e30  # at or under this, it has none whatever they are
_CHUNK_ELEMENTS = {"cpu": 2**18}  # within the cache; a GPU wants few, large launches
_GPU_CHUNK_ELEMENTS = 2**22  # 32 MB as int64, of which a step holds up to four


class Rows(NamedTuple):
    """Some rows of a mask. They are fetched when needed, since together they can be as large as the mask."""

    fetch: Callable[[Tensor], Tensor]  # numbers -> contiguous [rows, heads, keys]
    dtype: torch.dtype
    numbers: Tensor
    heads: int
    size: int  # elements in a row, in all its heads

    def chunks(self) -> Iterator[Tensor]:
        return map(self.fetch, self.numbers.split(rows_at_once(self.size, self.numbers.device)))


def rows_at_once(size: int, device: torch.device) -> int:
    return max(1, _CHUNK_ELEMENTS.get(device.type, _GPU_CHUNK_ELEMENTS) // max(1, size))


def words(mask: Tensor) -> Tensor:
    """The mask's bits as the widest integers that fit: faster to compare, and NaN equals itself."""
    size = mask.element_size()
    steps = (mask.shape[-1], mask.storage_offset(), *mask.stride()[:-1])
    if mask.stride(-1) == 1 and not any(step * size % 8 for step in steps):
        return mask.view(torch.int64)
    return mask.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[size])


def differ(first: Tensor, second: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Bytes that are 0 where the words are equal all along `axes`, which include the last. Faster than `!=`."""
    return (first ^ second).contiguous().flatten().view(torch.uint8).view(*first.shape[:-1], -1).amax(axes)


def fingerprints(rows: Tensor) -> Tensor:
    """A hash of each row of [rows, words]."""
    weights = torch.arange(1, rows.shape[1] + 1, device=rows.device) * 0x2545F4914F6CDD1D
    weights = (weights ^ (weights >> 31)) | 1
    chunks = (chunk.long() for chunk in rows.split(rows_at_once(rows.shape[1], rows.device)))
    return torch.cat([((chunk ^ (chunk >> 29)) * weights).sum(1) for chunk in chunks])


def run_starts(mask: Tensor) -> Tensor:
    """[items, queries]: true for the first row, and for each that differs from the row before in some head."""
    bits = words(mask)
    items, heads, queries, width = bits.shape
    changes = bits.new_ones(items, queries, dtype=torch.uint8)
    step = rows_at_once(heads * width * bits.itemsize // 8, mask.device)
    item_step = max(1, step // queries)
    for item in range(0, items, item_step):
        for start in range(1, queries, step):
            rows = bits[item : item + item_step, :, start - 1 : start + step]
            changes[item : item + item_step, start : start + step] = differ(rows[:, :, 1:], rows[:, :, :-1], (1, 3))
    return changes.bool()


def rows_of(mask: Tensor, numbers: Tensor) -> Rows:
    """Rows by their number among the [items x queries] of a four-axis mask."""
    by_query, queries = mask.transpose(1, 2), mask.shape[2]

    def fetch(some: Tensor) -> Tensor:
        return by_query[some // queries, some % queries].contiguous()

    return Rows(fetch, mask.dtype, numbers, mask.shape[1], size=mask.shape[1] * mask.shape[3])


def distinct(rows: Rows, most: int) -> tuple[Rows, Tensor] | None:
    """The different rows, and for each row which of them it is. None as soon as more than `most` are found."""
    device = rows.numbers.device
    first_with: dict[int, int] = {}
    firsts: list[int] = []
    for chunk in rows.chunks():
        bits, start = words(chunk.flatten(1)), len(firsts)
        guesses = [first_with.setdefault(mark, start + n) for n, mark in enumerate(fingerprints(bits).tolist())]
        if len(first_with) > most:
            return None
        # Hashes can collide, so a row that differs from the first with its hash stands for itself.
        wrong = differ(bits, words(rows.fetch(rows.numbers[guesses]).flatten(1)), (1,)).tolist()
        firsts += [start + n if wrong[n] else guess for n, guess in enumerate(guesses)]
    kept, which = torch.tensor(firsts, device=device).unique(return_inverse=True)
    return rows._replace(numbers=rows.numbers[kept]), which


def with_hidden_keys_infinite(rows: Tensor) -> Tensor:
    """Rows in which a hidden key is always False or -inf, and zero has one sign."""
    if rows.dtype == torch.bool:
        return rows
    hidden = (rows <= HIDDEN) & (rows.amax(-1, keepdim=True) >= NEAR_ZERO)
    return rows.masked_fill(hidden, -torch.inf).add_(0.0)
