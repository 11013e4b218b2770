"""The check of an approximate result: all of it for NaN and infinity, and a few rows of each head for their error."""

import math

import torch
from torch import Tensor

from ..call import Call
from ..execution.launch import additive, token_major
from ..execution.rows import attend_rows
from ..masks.layout import Layout
from . import reference

_ROWS = 32
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples never fall into step with a period


def _extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """One read and no copy. They carry any NaN or infinity."""
    return (tensor.transpose(1, 2) if token_major(tensor) else tensor).aminmax()


def is_finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, torch.stack(_extremes(tensor)).tolist()))


def has_finite_input(call: Call, layout: Layout) -> bool:
    """Whether all that a route had to read is finite. Padding may hold anything."""
    parts = [call.q, call.k, call.v] if not layout.blocks else (
        x[block.items][:, :, tokens]
        for block in layout.blocks
        for x, tokens in ((call.q, block.queries), (call.k, block.keys), (call.v, block.keys))
    )  # fmt: skip
    return all(map(is_finite, parts))


def measure(call: Call, out: Tensor, step: int) -> tuple[bool, float]:
    """Whether `out` is finite, and the largest relative error of any item's head, on rows that move with the step."""
    low, high, error = torch.stack([*_extremes(out), _worst_error(call, out, step)]).tolist()
    finite = math.isfinite(low) and math.isfinite(high)
    if finite and math.isnan(error):
        error = float(_worst_error(reference.without_nan(call), out, step))
    return finite, math.inf if math.isnan(error) else error


def _worst_error(call: Call, out: Tensor, step: int) -> Tensor:
    batch, heads, queries, size = call.q.shape
    key_heads, keys = call.k.shape[1:3]
    # Each row has its own place in its stretch of the queries, so that no period is missed.
    spread = (int((row + (step * _ROWS + row + step) * _GOLDEN_RATIO % 1) * queries / _ROWS) for row in range(_ROWS))
    places = sorted({*spread, queries - 1})
    rows = torch.tensor(places, device="cpu").to(out.device, non_blocking=out.is_cuda)
    visible = reference.visible_keys(call, places)
    bias = None if visible is None else additive(visible, call.q.dtype)[None, None]
    if call.mask is not None:
        mask = additive(call.mask.expand(-1, -1, queries, keys).index_select(2, rows), call.q.dtype)
        bias = mask if bias is None else mask + bias
    if bias is not None and key_heads != heads:
        bias = bias.expand(-1, heads, -1, -1).reshape(len(bias), key_heads, -1, keys)
    q = call.q.index_select(2, rows).reshape(batch, key_heads, -1, size)  # a GQA group's heads become more rows
    expected = attend_rows(q, call.k, call.v, bias, call.options.scale).reshape(batch, heads, -1)
    return ((out.index_select(2, rows).flatten(2) - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-30)).max()
