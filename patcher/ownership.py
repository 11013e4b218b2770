"""Tells whether a q that its caller has handed over can be overwritten, with no effect on any other tensor."""

from torch import Tensor

from . import torch_private


def may_overwrite_q(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """For tensors of which the caller holds the only references. They may be parts of one fused projection."""
    storage = q.untyped_storage()
    sharing = [other for other in (k, v) if other.untyped_storage().data_ptr() == storage.data_ptr()]
    # The storage's users are q, those that share it, and `storage` itself.
    if q.requires_grad or torch_private.storage_users(storage) != 2 + len(sharing):
        return False
    return not _overlaps_itself(q) and all(_lie_apart(q, other) for other in sharing)


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride and the length of each axis that has more than one entry, by rising stride."""
    return sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _overlaps_itself(tensor: Tensor) -> bool:
    extent = 1
    for stride, size in _axes(tensor):
        if stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def _columns(tensor: Tensor, period: int) -> range:
    """The columns that the tensor uses, with its storage read as rows of `period` elements."""
    first = int(tensor.storage_offset()) % period
    last = first + sum(stride * (size - 1) for stride, size in _axes(tensor) if stride % period)
    return range(first, last + 1) if last < period else range(period)


def _lie_apart(first: Tensor, second: Tensor) -> bool:
    for period in (first.untyped_storage().nbytes(), *(stride for stride, _ in _axes(first))):
        ours, theirs = _columns(first, period), _columns(second, period)
        if first.dtype == second.dtype and (ours.stop <= theirs.start or theirs.stop <= ours.start):
            return True
    return False
