"""Recognises recent masks by their contents, with one read from the device.

Models rebuild their masks in every layer, and tensors made under inference_mode carry no version, so identity is
not enough. A mask gets an earlier one's blocks only if all its bits are the same. A large mask is a bias if a
sample of its rows says so: any mask may run as one, so a mistake there costs only time.
"""

from collections.abc import Hashable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import BIAS, Layout
from .rows import HIDDEN, Rows, differ, fingerprints, rows_at_once, rows_of, run_starts, words

_MOST_MASKS = 8
_MOST_BYTES = 2**26  # of all their copies together
_COPIED_BYTES = 2**20  # a mask up to this size is kept whole; of a larger one, only the different rows
_STRIP_ROWS = 48  # so many neighbouring rows that all differ are taken as a sign of a bias
_SAMPLED_ROWS = 8


class _Runs(NamedTuple):
    """Where the rows that were kept belong in their mask."""

    starts: Tensor  # as `run_starts` gives them
    numbers: Tensor  # of those rows
    which: Tensor  # for each, the kept row that it equals


class _Entry(NamedTuple):
    signature: Hashable
    layout: Layout
    kept: Tensor  # as words
    runs: _Runs | None = None


_masks: list[_Entry] = []


def forget() -> None:
    _masks.clear()


class Lookup:
    """Looks for one stored mask among the recent ones, and adds it to them once it is lowered."""

    def __init__(self, mask: Tensor, sizes: tuple[int, int, int]) -> None:
        self.mask, self.bits = mask, words(mask)
        self.signature = (sizes, mask.shape, mask.dtype, mask.device, self.bits.dtype)
        self.starts: Tensor | None = None  # set if looking has worked them out

    def find(self) -> Layout | None:
        """An earlier mask's layout, BIAS if a sample shows that there is nothing to skip, or else None."""
        entries = [entry for entry in _masks if entry.signature == self.signature]
        tall = self.mask.shape[2] > 4 * _STRIP_ROWS
        # All that may be needed is sent for at once, as each read takes a GPU sync.
        answers = [self._differs(entry) for entry in entries]
        if tall and not entries:
            answers += self._sample()
        values = (torch.cat(answers) if len(answers) > 1 else answers[0]).tolist() if answers else []
        for entry, differs in zip(entries, values, strict=False):
            if not differs:
                return entry.layout
        if not tall:
            return None
        is_soft, *strip = values[len(entries) :] or torch.cat(self._sample()).tolist()
        return BIAS if is_soft or len(set(strip)) == _STRIP_ROWS else None

    def _differs(self, entry: _Entry) -> Tensor:
        """One flag, on the device."""
        if entry.runs is None:
            return (self.bits != entry.kept).any().view(1)
        if self.starts is None:
            self.starts = run_starts(self.mask)
        rows = rows_of(self.bits, entry.runs.numbers)
        kept = entry.runs.which.split(rows_at_once(rows.size, self.mask.device))
        flags = [differ(chunk, entry.kept[some], (0, 1, 2)) for chunk, some in zip(rows.chunks(), kept, strict=True)]
        return torch.stack([(self.starts != entry.runs.starts).any(), *flags]).bool().any().view(1)

    def _sample(self) -> list[Tensor]:
        """A flag for rows that bias keys and hide none, and hashes of a strip of rows."""
        mask, bits = self.mask, self.bits
        queries = mask.shape[2]
        step = queries // _SAMPLED_ROWS
        if mask.dtype == torch.bool:
            soft = bits.new_zeros(1, dtype=torch.int64)
        else:
            lowest, highest = mask[0, 0, ::step].aminmax()
            soft = ((lowest.float() > HIDDEN) & ((lowest != 0) | (highest != 0))).long().view(1)
        strip = bits[0, 0, queries // 2 : queries // 2 + _STRIP_ROWS]
        return [soft, fingerprints(strip)]

    def remember(self, layout: Layout, starts: Tensor, found: tuple[Rows, Tensor] | None) -> None:
        """`found` holds the different rows, and for each run which of them it is."""
        if self.mask.nbytes <= _COPIED_BYTES:
            entry = _Entry(self.signature, layout, self.bits.clone())
        elif found and len(found[0].numbers) * found[0].size * self.mask.itemsize <= _MOST_BYTES:
            runs = _Runs(starts.clone(), starts.flatten().nonzero()[:, 0], found[1])
            entry = _Entry(self.signature, layout, rows_of(self.bits, runs.numbers).fetch(found[0].numbers), runs)
        else:
            return
        entries = [entry, *_masks[: _MOST_MASKS - 1]]
        totals = accumulate(entry.kept.nbytes for entry in entries)
        _masks[:] = [entry for entry, total in zip(entries, totals, strict=True) if total <= _MOST_BYTES]
