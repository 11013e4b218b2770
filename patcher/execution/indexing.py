"""Reads chunks of q, k and v, and writes chunks of an output, at a cost that is linear in their sizes.

Autograd gives each slice a gradient as large as the whole tensor, so plain indexing would make the backward pass
of n chunks n times too costly.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.base import narrowed, needs_grad
from ..masks.layout import Tokens, count

_ALL = slice(None)


class Index(NamedTuple):
    """Where a chunk lies in a tensor of [batch, heads, tokens, size]."""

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


def _read(tensor: Tensor, index: Index) -> Tensor:
    items, heads, tokens = index
    if isinstance(tokens, slice):
        return narrowed(tensor, items, heads, tokens)
    if token_major(tensor):  # whole tokens are then single runs of memory
        return narrowed(tensor, items, heads).transpose(1, 2).index_select(1, tokens).transpose(1, 2)
    return narrowed(tensor, items, heads).index_select(2, tokens)


def _write(tensor: Tensor, index: Index, chunk: Tensor) -> None:
    items, heads, tokens = index
    if isinstance(tokens, slice):
        tensor[items, heads, tokens] = chunk
    else:
        tensor[items, heads].transpose(1, 2)[:, tokens] = chunk.transpose(1, 2).to(tensor.dtype)


def take(tensor: Tensor, indices: Sequence[Index]) -> Iterator[Tensor]:
    """Yields the chunk at each index. They may overlap."""
    if not needs_grad(tensor):
        yield from (_read(tensor, index) for index in indices)
        return
    # Chunks that add up to the tensor's size share one gradient, so few of their own are held at once.
    batch, heads, length, _ = tensor.shape
    start = rows = 0
    for stop, (some_items, some_heads, tokens) in enumerate(indices, 1):
        width = len(range(length)[tokens]) if isinstance(tokens, slice) else count(tokens)
        rows += len(range(batch)[some_items]) * len(range(heads)[some_heads]) * width
        if rows >= batch * heads * length or stop == len(indices):
            yield from _Take.apply(tensor, indices[start:stop]) if stop - start > 1 else [_read(tensor, indices[start])]
            start, rows = stop, 0


def fill(out: Tensor, indices: Sequence[Index], chunks: Iterable[Tensor]) -> Tensor:
    """Writes each chunk to its index in a tensor that needs no gradient yet, and returns that tensor."""
    trained, remaining = [], iter(chunks)
    for index in indices:
        chunk = next(remaining)
        if needs_grad(chunk):
            trained.append((index, chunk))
        else:
            _write(out, index, chunk)
        del chunk  # before the next one is made
    return _Fill.apply(out, [index for index, _ in trained], *(chunk for _, chunk in trained)) if trained else out


def join(q: Tensor, size: int, indices: Sequence[Index], chunks: Iterable[Tensor]) -> Tensor:
    """An output for q with each chunk at its index."""
    return fill(new_output(q, size), indices, chunks)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, indices: Sequence[Index]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.indices, ctx.shape, ctx.by_token = indices, tensor.shape, token_major(tensor)
        return tuple(_read(tensor, index) for index in indices)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        total = None
        for (items, heads, tokens), grad in zip(ctx.indices, grads, strict=True):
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
    def forward(ctx: Any, out: Tensor, indices: Sequence[Index], *chunks: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(out)
        ctx.indices = indices
        for index, chunk in zip(indices, chunks, strict=True):
            _write(out, index, chunk)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *([None] * len(ctx.indices) if grad is None else take(grad, ctx.indices))
