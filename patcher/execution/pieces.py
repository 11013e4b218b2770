"""Takes pieces out of q, k and v, and joins pieces into an output, at a cost that is linear in their sizes.

Autograd gives each slice a gradient as large as the whole tensor, so plain indexing would make the backward pass
of n pieces n times too costly.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.base import narrowed, needs_grad
from ..masks.layout import Tokens, count

_ALL = slice(None)


class Place(NamedTuple):
    """Where a piece lies in a tensor of [batch, heads, tokens, size]."""

    items: slice = _ALL
    heads: slice = _ALL
    tokens: Tokens = _ALL


def token_major(q: Tensor) -> bool:
    return q.stride(1) < q.stride(2)


def new_output(q: Tensor, size: int, by_token: bool | None = None) -> Tensor:
    """Laid out like q, as torch's is: callers go on to `.view` it."""
    return _empty(q, (*q.shape[:3], size), token_major(q) if by_token is None else by_token)


def _empty(like: Tensor, shape: Sequence[int], by_token: bool) -> Tensor:
    _, heads, tokens, size = shape
    strides = (size, heads * size) if by_token else (tokens * size, size)
    return like.new_empty_strided(shape, (heads * tokens * size, *strides, 1))


def _read(tensor: Tensor, place: Place) -> Tensor:
    items, heads, tokens = place
    if isinstance(tokens, slice):
        return narrowed(tensor, items, heads, tokens)
    if token_major(tensor):  # whole tokens are then single runs of memory
        return narrowed(tensor, items, heads).transpose(1, 2).index_select(1, tokens).transpose(1, 2)
    return narrowed(tensor, items, heads).index_select(2, tokens)


def _write(tensor: Tensor, place: Place, piece: Tensor) -> None:
    items, heads, tokens = place
    if isinstance(tokens, slice):
        tensor[items, heads, tokens] = piece
    else:
        tensor[items, heads].transpose(1, 2)[:, tokens] = piece.transpose(1, 2).to(tensor.dtype)


def take(tensor: Tensor, places: Sequence[Place]) -> Iterator[Tensor]:
    """Yields the piece at each place. Places may overlap."""
    if not needs_grad(tensor):
        yield from (_read(tensor, place) for place in places)
        return
    # Pieces that add up to the tensor's size share one gradient, so few of their own are held at once.
    batch, heads, length, _ = tensor.shape
    start = rows = 0
    for stop, (some_items, some_heads, tokens) in enumerate(places, 1):
        width = len(range(length)[tokens]) if isinstance(tokens, slice) else count(tokens)
        rows += len(range(batch)[some_items]) * len(range(heads)[some_heads]) * width
        if rows >= batch * heads * length or stop == len(places):
            yield from _Take.apply(tensor, places[start:stop]) if stop - start > 1 else [_read(tensor, places[start])]
            start, rows = stop, 0


def fill(out: Tensor, places: Sequence[Place], pieces: Iterable[Tensor]) -> Tensor:
    """Writes each piece to its place in a tensor that needs no gradient yet, and returns that tensor."""
    trained, remaining = [], iter(pieces)
    for place in places:
        piece = next(remaining)
        if needs_grad(piece):
            trained.append((place, piece))
        else:
            _write(out, place, piece)
        del piece  # before the next one is made
    return _Fill.apply(out, [place for place, _ in trained], *(piece for _, piece in trained)) if trained else out


def join(q: Tensor, size: int, places: Sequence[Place], pieces: Iterable[Tensor]) -> Tensor:
    """An output for q with each piece at its place."""
    return fill(new_output(q, size), places, pieces)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, places: Sequence[Place]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.places, ctx.shape, ctx.by_token = places, tensor.shape, token_major(tensor)
        return tuple(_read(tensor, place) for place in places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        total = None
        for (items, heads, tokens), grad in zip(ctx.places, grads, strict=True):
            if grad is None:
                continue
            total = _empty(grad, ctx.shape, ctx.by_token).zero_() if total is None else total
            if isinstance(tokens, slice):
                narrowed(total, items, heads, tokens).add_(grad)
            else:
                narrowed(total, items, heads).index_add_(2, tokens, grad)
        return total, None


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, places: Sequence[Place], *pieces: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(out)
        ctx.places = places
        for place, piece in zip(places, pieces, strict=True):
            _write(out, place, piece)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *([None] * len(ctx.places) if grad is None else take(grad, ctx.places))
