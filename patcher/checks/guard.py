"""Runs approximate routes under the error budget, layer by layer, so that they cannot give a black image."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..call import Call
from ..context import COMPILED, Context
from ..execution import strategies
from ..execution.launch import additive, token_major
from ..execution.offers import Route
from ..execution.rows import attend_rows
from ..masks.layout import Layout
from ..settings import Settings
from . import reference

_LARGE_FLOPS = 2e12  # beside such a call, a check is cheap enough to make often
_MOST_LAYERS = 128
_ROWS = 32
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples never fall into step with a period
_DEMOTED = "this layer was demoted to exact"


class Declined(Exception):
    """The call goes to the next route of its chain. `note` is for the log and the report."""

    def __init__(self, reason: str, note: str = "") -> None:
        self.reason, self.note = reason, note


class Measurement(NamedTuple):
    error: float  # of the worst head
    density: float | None = None


@dataclass
class _History:
    """Of one layer's calls of one kind, in one run."""

    calls: int = 0
    checks: int = 0
    largest: int = 0
    demoted: bool = False

    def is_due(self, call: Call, named: bool) -> bool:
        interval = 8 if call.flops >= _LARGE_FLOPS else 32
        if call.flops > self.largest:
            return True
        if named:
            return self.calls % interval == 0
        # Many layers share this count, and a fixed interval would keep landing on the same ones.
        return self.calls < _MOST_LAYERS or self.calls * _GOLDEN_RATIO % 1 < 1 / interval


def check_step(context: Context, settings: Settings) -> None:
    """Raises Declined outside `fast_steps`."""
    first, stop = settings.fast_steps
    if context.step is not None and (context.step < first or (stop is not None and context.step >= stop)):
        raise Declined("outside the fast steps")


def run(
    route: Route, call: Call, layout: Layout, context: Context, kind: str, settings: Settings
) -> tuple[Tensor, Measurement | None]:
    """The route's result and, if it was checked, its error. Raises Declined where the call must be exact."""
    check_step(context, settings)
    history = context.run.state(_History, context.layer, kind, route.name)
    if history.demoted:
        raise Declined(_DEMOTED)
    out, measured, fault = strategies.run(route, call, layout), None, ""
    if not _finite(out):
        fault = "gave NaN or infinity for finite input" if _has_finite_input(call, layout) else ""
    elif history.is_due(call, context.layer not in ("", COMPILED)):
        measured = Measurement(worst_head_error(call, out, history.checks))
        history.checks, history.largest = history.checks + 1, max(history.largest, call.flops)
        if measured.error > settings.error_budget:
            fault = f"had an error of {measured.error:.2%}, over the budget of {settings.error_budget:.2%}"
    history.calls += 1
    if fault:
        history.demoted = True
        when = "" if context.step is None else f" at step {context.step + 1}"
        where = context.layer or "a layer"
        raise Declined(_DEMOTED, f"{route.name} {fault}{when} in {where}. That call was redone exactly.")
    return out, measured


def worst_head_error(call: Call, out: Tensor, check: int) -> float:
    """The largest relative error of any item's head against stock, on rows that move with each check."""
    batch, heads, queries, size = call.q.shape
    key_heads, keys = call.k.shape[1:3]
    # Each row has its own place in its stretch of the queries, so that no period is missed.
    spread = (int((row + (check * _ROWS + row + check) * _GOLDEN_RATIO % 1) * queries / _ROWS) for row in range(_ROWS))
    rows = sorted({*spread, queries - 1})
    with torch.no_grad(), torch_private.unrecorded():
        visible = reference.visible_keys(call, rows)
        bias = None if visible is None else additive(visible, call.q.dtype)[None, None]
        if call.mask is not None:
            mask = additive(call.mask.expand(-1, -1, queries, keys)[:, :, rows], call.q.dtype)
            bias = mask if bias is None else mask + bias
        if bias is not None and key_heads != heads:
            bias = bias.expand(-1, heads, -1, -1).reshape(len(bias), key_heads, -1, keys)
        q = call.q[:, :, rows].reshape(batch, key_heads, -1, size)  # a GQA group's heads become more rows
        actual = out[:, :, rows].float().flatten(2)

        def against(given: Call) -> float:
            expected = attend_rows(q, given.k, given.v, bias, call.options.scale)
            expected = expected.reshape(actual.shape)
            return float(((actual - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-30)).max())

        error = against(call)
        error = error if error == error else against(reference.without_nan(call))
        return error if error == error else torch.inf


def _has_finite_input(call: Call, layout: Layout) -> bool:
    """Whether all that the route had to read is finite. Padding may hold anything."""
    if not layout.blocks:
        return all(map(_finite, (call.q, call.k, call.v)))
    parts = ((x, block.items, getattr(block, side)) for block in layout.blocks for x, side in _sides(call))
    return all(_finite(x[items][:, :, tokens]) for x, items, tokens in parts)


def _sides(call: Call) -> tuple[tuple[Tensor, str], ...]:
    return (call.q, "queries"), (call.k, "keys"), (call.v, "keys")


def _finite(tensor: Tensor) -> bool:
    """One read and no copy: the extremes carry any NaN or infinity."""
    flat = tensor.transpose(1, 2) if token_major(tensor) else tensor
    return bool(torch.stack(flat.aminmax()).isfinite().all())
