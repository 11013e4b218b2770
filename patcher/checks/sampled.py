"""The check of an approximate result: all of it for impossible numbers, and a few rows of each head for their error."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call import Call
from ..execution.indexing import token_major
from ..execution.launch import additive
from ..execution.rows import attend_rows
from ..masks.layout import Layout
from . import reference

_ROWS = 32
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples never fall into step with a period
_RANGE_MARGIN = 0.25  # of a head's largest value. fp8 rounds values and weights by up to 6% each.


class Measures(NamedTuple):
    finite: bool
    in_range: bool  # an output is a mean of its head's values, or 0
    error: float | None  # the largest of any item's head


def _extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """One read and no copy. They carry any NaN or infinity."""
    return (tensor.transpose(1, 2) if token_major(tensor) else tensor).aminmax()


def is_finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, torch.stack(_extremes(tensor)).tolist()))


def has_finite_input(call: Call, layout: Layout) -> bool:
    """Whether all that a route had to read is finite. Padding may hold anything."""
    parts = (
        [call.q, call.k, call.v]
        if not layout.blocks
        else (
            x[block.items][:, :, tokens]
            for block in layout.blocks
            for x, tokens in ((call.q, block.queries), (call.k, block.keys), (call.v, block.keys))
        )
    )
    return all(map(is_finite, parts))


def measure(call: Call, out: Tensor, step: int | None) -> Measures:
    """With a step, also the relative error, on rows that move with it. It takes one GPU sync."""
    found = [_excess(out, call.v)]
    if step is not None and not call.options.dropout:
        found.append(_worst_error(call, out, step))
    excess, *errors = torch.stack(found).tolist() if found[1:] else found[0][None].tolist()
    finite = math.isfinite(excess)
    if finite and errors and math.isnan(errors[0]):
        errors = [float(_worst_error(reference.without_nan(call), out, step or 0))]
    error = (math.inf if math.isnan(errors[0]) else errors[0]) if errors else None
    return Measures(finite, excess <= _RANGE_MARGIN or bool(call.options.dropout), error)


def _excess(out: Tensor, v: Tensor) -> Tensor:
    """How far any head's output lies outside its values' range, as a share of the largest. It carries NaN in `out`."""
    (low, high), (out_low, out_high) = (
        torch.stack(x.aminmax(dim=2)).float().unflatten(2, (v.shape[1], -1)).flatten(3) for x in (v, out)
    )
    # Padding may hold anything, and then nothing is known of the range.
    low = low.amin(2).nan_to_num_(-1e30, neginf=-1e30).clamp_(max=0)
    high = high.amax(2).nan_to_num_(1e30, 1e30).clamp_(min=0)
    beyond = torch.maximum(low - out_low.amin(2), out_high.amax(2) - high)
    share = (beyond / torch.maximum(-low, high).add_(1e-6)).clamp_(max=1e6)
    return share.add_(beyond * 0).max()  # infinity times 0 is NaN


def _rows(q: Tensor, step: int, shared: bool) -> Tensor:
    """[batch, heads, 2, _ROWS]: rows from all along each head, and its stretch with the largest queries.

    Rounding errs in step with the scores, so that stretch errs most. With `shared`, one set serves all heads.
    """
    queries = q.shape[2]
    # Each row has its own place in its part of the queries, so that no period is missed.
    parts = _ROWS - 1
    spread = [int((part + (step * _ROWS + part + step) * _GOLDEN_RATIO % 1) * queries / parts) for part in range(parts)]
    fixed = torch.tensor([[*spread, queries - 1], [min(row, queries - 1) for row in range(_ROWS)]], device="cpu")
    squares = torch.linalg.vector_norm(q, dim=3).float().square_()
    squares = squares.amax((0, 1), keepdim=True) if shared else squares
    rows = fixed.to(q.device, non_blocking=q.is_cuda).repeat(*squares.shape[:2], 1, 1)
    rows[:, :, 1] += F.avg_pool1d(squares, min(_ROWS, queries), 1).argmax(2, keepdim=True)
    return rows


def _worst_error(call: Call, out: Tensor, step: int) -> Tensor:
    batch, heads, queries, size = call.q.shape
    key_heads, keys = call.k.shape[1:3]
    has_own_keys = call.offsets or call.options.window or call.options.causal
    # A bias for each head's own rows would be large.
    shared = bool(has_own_keys) or (call.mask is not None and call.mask.shape[2] > 1)
    rows = _rows(call.q, step, shared).flatten(2)
    visible = reference.visible_keys(call, rows[0, 0])
    bias = None if visible is None else additive(visible, call.q.dtype)[None, None]
    if call.mask is not None:
        mask = call.mask.index_select(2, rows[0, 0]) if call.mask.shape[2] > 1 else call.mask
        mask = additive(mask, call.q.dtype).expand(-1, -1, -1, keys)
        bias = mask if bias is None else mask + bias
    if bias is not None and key_heads != heads and bias.shape[1:3] != (1, 1):
        bias = bias.expand(-1, heads, 2 * _ROWS, -1).reshape(len(bias), key_heads, -1, keys)
    q, found = (x.gather(2, rows[..., None].expand(batch, heads, -1, x.shape[3])) for x in (call.q, out))
    q = q.reshape(batch, key_heads, -1, size)  # a GQA group's heads become more rows
    expected = attend_rows(q, call.k, call.v, bias, scale=call.options.scale).reshape(batch, heads, 2, -1)
    return ((found.reshape(expected.shape) - expected).norm(dim=3) / expected.norm(dim=3).clamp(min=1e-30)).max()
