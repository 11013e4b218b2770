"""What a lowered mask means: blocks of queries, each of which sees one set of keys."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import lasting

FORMS = ("none", "padding", "segments", "groups", "bias")

Tokens = slice | Tensor  # a range with explicit start and stop, or rising int64 positions on the call's device
T = TypeVar("T")


class Block(NamedTuple):
    items: slice  # the batch items that it applies to, in every head
    queries: Tokens
    keys: Tokens
    bias: Tensor | None = None  # [1, 1, 1, its keys], added to the scores of each of its queries


class BlockPattern(NamedTuple):
    """A block-sparse mask. Its tables start with [items or 1, heads or 1, query blocks]."""

    query_block: int  # tokens in a block
    key_block: int
    blocks: Tensor  # int32 [..., the largest count]: the whole key blocks that are seen, then others
    counts: Tensor  # int32: how many are seen
    sees_rest: Tensor  # bool: whether the keys after the last whole block are seen


def count(tokens: Tokens) -> int:
    return tokens.stop - tokens.start if isinstance(tokens, slice) else len(tokens)


def positions(tokens: Tokens, device: torch.device) -> Tensor:
    return torch.arange(tokens.start, tokens.stop, device=device) if isinstance(tokens, slice) else tokens


@dataclass(eq=False)
class Layout:
    """A lowered mask. Each item's query is in exactly one of `blocks` and `fully_masked`, unless both are empty.

    With neither, the call can run whole: without its mask for `none`, and otherwise with it. A block-sparse mask
    is such a layout, of the form `groups`, with a `pattern` for the routes that can skip its hidden blocks.
    """

    form: str
    blocks: tuple[Block, ...] = ()
    # Queries with no live key. They get zeros, or with a bias (all finite, all huge) what torch gives.
    fully_masked: tuple[Block, ...] = ()
    live: float = 1.0  # the share of the scores that is left to compute
    pattern: BlockPattern | None = None
    highest_hidden: float = -math.inf  # the highest value of the mask that is taken to hide its key
    _derived: dict[Any, Any] = field(default_factory=dict)

    @property
    def whole(self) -> bool:
        return not self.blocks and not self.fully_masked

    def derived(self, name: Any, build: Callable[[], T]) -> T:
        """What `build` returns, built only once: a layout is reused while masks keep the same contents."""
        if name not in self._derived:
            with lasting.allocations(), torch.inference_mode(False):  # so that a later call that trains can save them
                self._derived[name] = build()
        return self._derived[name]


NONE = Layout("none")
BIAS = Layout("bias")


@functools.lru_cache(maxsize=16)
def packed(query_offsets: tuple[int, ...], key_offsets: tuple[int, ...]) -> Layout:
    """Packed sequences in a batch of one. Blocks are in order, and sequences without queries are left out."""
    blocks = [
        Block(slice(0, 1), slice(*queries), slice(*keys))
        for queries, keys in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True)
        if queries[1] > queries[0]
    ]
    scores = sum(count(block.queries) * count(block.keys) for block in blocks)
    return Layout(
        "segments",
        tuple(block for block in blocks if count(block.keys)),
        tuple(block for block in blocks if not count(block.keys)),
        scores / max(1, query_offsets[-1] * key_offsets[-1]),
    )
