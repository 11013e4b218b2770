"""Meets a kernel's preconditions (see DenseKernel), so that no backend has to."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.base import Backend, needs_grad
from ..call import Options, stored
from .indexing import Index, join, new_output, take

_ALIGN_BYTES = 16


def largest_offset(tensor: Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _aligned(tensor: Tensor) -> bool:
    steps = (tensor.storage_offset(), *tensor.stride()[:-1])
    return tensor.stride(-1) == 1 and not any(step * tensor.element_size() % _ALIGN_BYTES for step in steps)


def needs_copy(backend: Backend, tensor: Tensor) -> bool:
    if tensor.shape[-1] % backend.head_multiple or largest_offset(tensor) > backend.max_offset:
        return True
    return tensor.stride(-1) != 1 if backend.devices == ("cpu",) else not _aligned(tensor)


def fit(backend: Backend, tensor: Tensor, dtype: torch.dtype, heads: int) -> Tensor:
    """q, k or v as the backend wants it. Zeros added to the head size change no score."""
    tensor = tensor.to(dtype)
    if tensor.shape[1] != heads and "gqa" not in backend.features:
        tensor = tensor.repeat_interleave(heads // tensor.shape[1], 1)
    if not needs_copy(backend, tensor):
        return tensor
    if padding := -tensor.shape[-1] % backend.head_multiple:
        tensor = F.pad(tensor, (0, padding))
    return new_output(tensor, tensor.shape[-1]).copy_(tensor) if needs_copy(backend, tensor) else tensor


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.full_like(mask, -torch.inf, dtype=dtype).masked_fill_(mask, 0)
    if torch.finfo(mask.dtype).min < torch.finfo(dtype).min:
        # A cast would turn a finite minimum into -inf, which means something else in a row of them.
        mask = torch.where(mask.isinf(), mask, mask.clamp(min=torch.finfo(dtype).min))
    return mask.to(dtype)


def _bias(backend: Backend, mask: Tensor, q: Tensor, keys: int) -> Tensor:
    mask = stored(mask)
    if "any_bias" not in backend.features:
        mask = additive(mask, q.dtype).expand(-1, -1, -1, keys)
        if not _aligned(mask):  # after the cast, which would undo it
            mask = mask.new_empty(*mask.shape[:3], keys + -keys % _ALIGN_BYTES)[..., :keys].copy_(mask)
    return mask.expand(*q.shape[:3], keys)


def dense(backend: Backend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """The dense kernel on fitted tensors, in as many launches as its limits ask for."""
    assert backend.dense is not None
    batch, heads, queries, size = q.shape
    keys = k.shape[2]
    too_many_scores = batch * heads * queries * keys > backend.max_scores
    too_far = batch * heads * max(queries, keys) * size > backend.max_offset
    if batch > 1 and (batch > backend.max_grid or too_many_scores or too_far):
        indices = [Index(items=half) for half in _halves(batch)]
        masks = take(mask, indices) if mask is not None and len(mask) > 1 else (mask, mask)
        halves = zip(take(q, indices), take(k, indices), take(v, indices), masks, strict=True)
        return join(q, v.shape[3], indices, (dense(backend, *half, options) for half in halves))
    if options.window is not None and ("window" not in backend.features or too_many_scores):
        if options.window != (-1, 0) or queries != keys or "causal" not in backend.features:
            return _band(backend, q, k, v, options=options, window=options.window, shift=keys - queries)
        options = options._replace(window=None, causal=True)
    if too_many_scores and queries > 1:
        if options.causal:
            return _band(backend, q, k, v, options=options, window=(-1, 0), shift=0)
        indices = [Index(tokens=half) for half in _halves(queries)]
        masks = take(mask, indices) if mask is not None and mask.shape[2] > 1 else (mask, mask)
        rows = zip(take(q, indices), masks, strict=True)
        return join(
            q, v.shape[3], indices, (dense(backend, part, k, v, mask=bias, options=options) for part, bias in rows)
        )
    if mask is None:
        return backend.dense(q, k, v, None, options)
    training = needs_grad(q, k, v, mask)
    if training and mask.is_inference():  # autograd cannot save one
        mask = stored(mask).clone()
    if "fully_masked_rows" in backend.features:
        return backend.dense(q, k, v, _bias(backend, mask, q, keys), options)
    mask = stored(mask)
    fully_masked = ~mask.any(-1, keepdim=True) if mask.dtype == torch.bool else mask.amax(-1, keepdim=True).isneginf()
    if not training:
        return backend.dense(q, k, v, _bias(backend, mask, q, keys), options).masked_fill_(fully_masked, 0)
    # In a backward pass such a row's NaN would reach the other rows' gradients, so there it is opened first.
    opened = mask.masked_fill(fully_masked, mask.dtype == torch.bool)
    return backend.dense(q, k, v, _bias(backend, opened, q, keys), options).masked_fill(fully_masked, 0)


def _halves(length: int) -> tuple[slice, slice]:
    return slice(0, length // 2), slice(length // 2, length)


def _band(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, options: Options, window: tuple[int, int], shift: int
) -> Tensor:
    """A window for a kernel that has none: each tile of queries gets only the keys within its window."""
    queries, keys = q.shape[2], k.shape[2]
    left, right = (queries + keys if side < 0 else side for side in window)
    options = options._replace(window=None, causal=False)
    blind = min(queries, max(0, -shift - right))  # leading queries whose window ends before the first key
    rows = min(max(64, (left + right) // 4), 256) if q.is_cpu else 1024

    @functools.lru_cache(maxsize=1)  # tiles away from the edges share one
    def band(height: int, width: int, first: int) -> Tensor:
        seen = torch.ones(1, 1, height, width, dtype=torch.bool, device=q.device)
        return additive(seen.triu(first - left).tril(first + right), q.dtype)

    tiles = [slice(start, min(queries, start + rows)) for start in range(blind, queries, rows)]
    reaches = [slice(max(0, tile.start + shift - left), min(keys, tile.stop + shift + right)) for tile in tiles]
    of_queries, of_keys = ([Index(tokens=span) for span in spans] for spans in (tiles, reaches))

    def results() -> Iterator[Tensor]:
        yield q.new_zeros(())
        parts = zip(tiles, reaches, take(q, of_queries), take(k, of_keys), take(v, of_keys), strict=True)
        for tile, reach, some_q, some_k, some_v in parts:
            bias = band(some_q.shape[2], some_k.shape[2], tile.start + shift - reach.start)
            yield dense(backend, some_q, some_k, some_v, mask=bias, options=options)

    return join(q, v.shape[3], [Index(tokens=slice(0, blind)), *of_queries], results())
