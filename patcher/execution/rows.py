"""Exact attention for a few queries against many keys, on torch's own kernels. Every measurement of error uses it."""

import torch
from torch import Tensor

from .. import device as devices
from .. import torch_private
from ..call import cdiv
from ..errors import is_out_of_memory, must_propagate

# torch's GPU kernels give each tile of queries to one multiprocessor, so a few rows would leave the card idle.
_TILES_TO_FILL, _TILE_ROWS, _FEWEST_KEYS = 256, 64, 1024


def any_kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """torch's attention, even where the caller left on only kernels that refuse these rows or their bias."""
    try:
        return torch_private.sdpa(q, k, v, bias, scale=scale)
    except RuntimeError as error:
        if torch.backends.cuda.math_sdp_enabled() or must_propagate(error) or is_out_of_memory(error):
            raise
    return torch_private.math_sdpa(q, k, v, bias, scale=scale)[0]


def attend_rows(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """In float32, for [batch, heads, tokens, size]. It reads k and v once, copies neither and takes no GPU sync."""
    batch, heads, rows, _ = q.shape
    splits = min(_TILES_TO_FILL // (heads * cdiv(rows, _TILE_ROWS)), k.shape[2] // _FEWEST_KEYS)
    if bias is not None or splits < 2 * batch or not _can_split(q, k, v):
        return any_kernel(q, k, v, bias, scale=scale).float()
    items = [in_key_splits(q[item], k[item], v[item], scale, splits=splits) for item in range(batch)]
    return torch.stack(items) if batch > 1 else items[0][None]


def _can_split(*tensors: Tensor) -> bool:
    """Whether torch's efficient kernel takes them as they are."""
    q = tensors[0]
    if q.is_cpu or q.itemsize != 2 or devices.describe(q.device).sm < 80:
        return False
    steps = (step for x in tensors for step in (x.shape[3], x.storage_offset(), *x.stride()[:3]))
    return all(x.stride(3) == 1 for x in tensors) and not any(step % 8 for step in steps)


def in_key_splits(q: Tensor, k: Tensor, v: Tensor, scale: float, splits: int) -> Tensor:
    """For [heads, tokens, size]: ranges of keys run as a batch, and are joined by their log-sum-exp."""
    whole = k.shape[1] // splits * splits
    batches = [[x[:, :whole].unflatten(1, (splits, -1)).transpose(0, 1) for x in (k, v)]]
    if whole < k.shape[1]:
        batches.append([x[None, :, whole:] for x in (k, v)])
    parts = [
        torch_private.efficient_attention(q.expand(len(some_k), -1, -1, -1), some_k, some_v, None, True, scale=scale)
        for some_k, some_v in batches
    ]
    outputs, log_sums = (torch.cat([part[i] for part in parts]) if parts[1:] else parts[0][i] for i in (0, 1))
    return (outputs * log_sums[:, :, : q.shape[1], None].softmax(0)).sum(0)
