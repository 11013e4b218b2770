"""Grows calls tenfold, forward and backward, and flags time or memory that outgrows stock's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from ..calls import Measurement
from .workloads import Case, Shape, Workload, samples

NAME = "scaling"
DESCRIPTION = "Batch, blocks, sequences and tokens grown tenfold, forward and backward; only when named"
FACTOR = 10
_SLACK = 1.5  # for noise, and for a small call that fits in the cache
_PASSES = ("forward", "backward")


def _ragged(shape: Shape, device: torch.device) -> Tensor:
    """Another padding for each item."""
    lengths = 8 + torch.arange(shape[0], device=device) * 37 % 113
    return (torch.arange(shape[3], device=device) < lengths[:, None])[:, None, None]


def _lengths(count: int) -> tuple[int, ...]:
    return tuple(8 + index * 37 % 57 for index in range(count))


def _batch(factor: int) -> Workload:
    return Workload("", (6 * factor, 16, 4096, 300, 72), (6 * factor, 2, 1024, 300, 72), _ragged)


def _blocks(factor: int) -> Workload:
    count = 6 * factor
    edges = [(index + index % 2 / 3) / count for index in range(1, count)]  # unequal, or they would be one batch
    return Workload("", (1, 16, 8192, 8192, 64), (1, 4, 2048, 2048, 64), samples(*edges))


def _sequences(factor: int) -> Workload:
    lengths = _lengths(12 * factor)
    tokens = sum(lengths)
    return Workload("", (1, 16, tokens, tokens, 64), (1, 2, tokens, tokens, 64), lengths=lengths)


def _tokens(factor: int) -> Workload:
    tokens = 500 * factor
    return Workload("", (1, 16, tokens, tokens, 64), (1, 2, tokens, tokens, 64), lengths=(tokens,), window=(64, 64))


# What grows, and the workload at a multiple of its first size. The live scores grow at most as fast.
AXES: dict[str, Callable[[int], Workload]] = {
    "batch": _batch,
    "blocks": _blocks,
    "sequences": _sequences,
    "tokens": _tokens,
}


def _name(axis: str, passes: str, factor: int) -> str:
    return f"{NAME}, {axis} x{factor}, {passes}"


def cases(device: torch.device, dtype: torch.dtype | None = None) -> Iterator[Case]:
    """The calls to measure. A backward one includes its forward pass."""
    for (axis, grown), passes, factor in product(AXES.items(), _PASSES, (1, FACTOR)):
        yield replace(grown(factor), backward=passes == "backward").case(_name(axis, passes, factor), device, dtype)


@dataclass
class Growth:
    backend: str
    axis: str
    passes: str
    measure: str  # "time" or "memory"
    ours: float  # the large call's figure over the small one's
    stock: float | None  # the same for stock; None where it could not run both
    against_stock: float | None  # our figure over stock's, on the large call

    @property
    def flagged(self) -> bool:
        """Whether it grows faster than the work does, or faster than stock's and past it."""
        overtakes = self.stock is not None and self.ours > _SLACK * self.stock and (self.against_stock or 0) > 1
        return overtakes or self.ours > _SLACK * FACTOR


def growths(results: Sequence[Measurement]) -> Iterator[Growth]:
    """Compares the two sizes of each of `cases` that is among the results."""
    found = {(result.workload, result.backend): result for result in results}
    backends = dict.fromkeys(result.backend for result in results if result.backend not in ("stock", "floor"))
    for backend, axis, passes in product(backends, AXES, _PASSES):
        for measure, field in (("time", "ms"), ("memory", "peak_mb")):
            small, large, stock_small, stock_large = (
                getattr(found.get((_name(axis, passes, factor), who)), field, None)
                for who, factor in product((backend, "stock"), (1, FACTOR))
            )
            if small and large:
                stock = stock_large / stock_small if stock_small and stock_large else None
                against = large / stock_large if stock_large else None
                yield Growth(backend, axis, passes, measure, ours=large / small, stock=stock, against_stock=against)
