"""Runs every route, and holds each to its own tolerance: rounding if it is exact, and else the error budget."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..call import Call
from ..context import Context
from ..device import Device
from ..execution import slices
from ..masks.layout import NONE, Layout
from ..reasons import Reason
from ..route import STOCK, Route
from . import reference, sampled

NO_STRUCTURE = Reason("no_structure")
_NONSENSE = 0.25  # an approximate kernel's error above this is a fault; below it, each layer is judged alone


class Fault(Exception):
    """The route is wrong for this kind of call. Its argument is the reason."""


class Missed(Exception):
    """The route's result is not good enough for this call. `note` is for the log and the report."""

    def __init__(self, reason: Reason, note: str = "") -> None:
        self.reason, self.note = reason, note


class Checked(NamedTuple):
    out: Tensor
    error: float | None = None  # of the worst head that is kept
    density: float | None = None  # the mean, with the heads to redo as dense
    redo: tuple[int, ...] = ()  # the heads that another route has to fill, counted item by item


class Checker:
    def __init__(self, budget: float | None) -> None:
        """With no budget, as in exact precision, a quantised stock only has to lie in v's range."""
        self.budget = budget
        self._largest: dict[tuple[str, str], int] = {}  # by call key and route, the largest call that has passed

    def run(self, route: Route, call: Call, layout: Layout, context: Context, call_key: str, device: Device) -> Checked:
        if not route.exact:
            return self._approximate(route, call, layout, context, call_key=call_key)
        largest = self._largest.get((call_key, route.name), 0)
        if route.name == STOCK or call.flops <= largest:  # rounding is measured against stock's
            return Checked(route(call, layout, context).out)
        # Each new largest call is checked, since some faults show only at full length.
        if not largest and (call.needs_grad or call.options.dropout):
            with slices.unobserved():
                probe, probe_layout = slices.cut(call, layout, device)
                check_slice(route, probe, route(probe, probe_layout, context).out)
        out = route(call, layout, context).out
        verdict = None if call.options.dropout else reference.judge(call, out)
        if verdict and not verdict.exact:
            raise Fault(Reason("wrong", verdict=str(verdict)))
        if verdict is None or verdict.conclusive:
            self._largest[call_key, route.name] = call.flops
        return Checked(out)

    def _approximate(self, route: Route, call: Call, layout: Layout, context: Context, call_key: str) -> Checked:
        missed, key = context.run.state(set, self), (route.name, call_key, context.layer, context.branch)
        if key in missed:
            raise Missed(Reason("missed", route=route.name))
        out, errors, densities = route(call, layout, context)
        if errors is not None:
            return self._by_head(out, errors, densities or [1.0] * len(errors))
        fault, error = self._judge(route.name, call, layout, out, context=context)
        if not fault:
            return Checked(out, error)
        if self.budget is not None:  # in exact precision, each healthy call keeps stock's bits
            missed.add(key)
        raise Missed(Reason("missed", route=route.name), fault)

    def fault_in(self, call: Call, out: Tensor, context: Context, is_plain: bool) -> str:
        """What is wrong with a result that stock has computed, if anything."""
        return (self if is_plain else Checker(budget=None))._judge(STOCK, call, NONE, out, context=context)[0]

    def _judge(self, name: str, call: Call, layout: Layout, out: Tensor, context: Context) -> tuple[str, float | None]:
        """An approximate result's fault, if it has one, and its error."""
        (finite, in_range, error), facts = self.measure(call, out, context), {"route": name, "where": _where(context)}
        if not finite:
            return Reason("not_finite", **facts) if sampled.has_finite_input(call, layout) else "", None
        if error is not None and error > (self.budget or math.inf):
            return Reason("over_budget", error=error, budget=self.budget, **facts), error
        return "" if in_range else Reason("out_of_range", **facts), error

    def measure(self, call: Call, out: Tensor, context: Context) -> sampled.Measures:
        """It takes one GPU sync."""
        with torch.no_grad(), torch_private.unrecorded():
            return sampled.measure(call, out, None if self.budget is None else context.step or 0)

    def _by_head(self, out: Tensor, errors: list[float], densities: list[float]) -> Checked:
        kept = {head: error for head, error in enumerate(errors) if error <= (self.budget or 0)}
        if not kept:
            raise Missed(NO_STRUCTURE)
        redo = tuple(head for head in range(len(errors)) if head not in kept)
        return Checked(out, max(kept.values()), (sum(densities[head] for head in kept) + len(redo)) / len(errors), redo)


def check_slice(route: Route, probe: Call, out: Tensor) -> None:
    """Raises Fault if a route's result on a slice is wrong against float64, or its gradients are."""
    verdict = reference.judge(probe, out)
    if not (verdict.exact if route.exact else verdict.error <= _NONSENSE):
        raise Fault(Reason("wrong", verdict=str(verdict)))
    if probe.needs_grad and not (verdict := reference.judge_gradients(probe, out)).exact:
        raise Fault(Reason("wrong_gradients", verdict=str(verdict)))


def _where(context: Context) -> str:
    return ("" if context.step is None else f" at step {context.step + 1}") + f" in {context.layer or 'a layer'}"
