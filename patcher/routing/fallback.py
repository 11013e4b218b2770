"""Runs a call down its fallback chain. Heads that a route misses, or has no memory for, go down it on their own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from ..call import Call, cdiv
from ..checks.checker import Checked, Checker, Missed
from ..context import Baseline, Context
from ..device import Device
from ..errors import BackendUnavailable, command, is_out_of_memory, must_propagate
from ..execution.indexing import new_output
from ..execution.stock import StockRoute
from ..masks.layout import Layout
from ..masks.lowering import lower
from ..reasons import Reason
from ..route import STOCK, Route
from . import schedule, tuner
from .counts import Counts
from .planner import FallbackChain

TOO_LITTLE_HIDDEN = Reason("too_little_hidden")
_HEAD_CHUNKS = 4


class _RouteFailed(Exception):
    """The chain has to be built again, and the call run on that one."""


class Served(NamedTuple):
    result: Checked
    position: int  # of the candidate in its chain
    skipped: str  # why the ones before it did not serve


@dataclass
class Attempt:
    """One call's way down its chain."""

    chain: FallbackChain
    device: Device
    checker: Checker
    counts: Counts
    why_exact: Reason | None
    failed: list[tuple[Route, str]] = field(default_factory=list)  # routes to leave out from now on, and why
    _can_start_again: bool = True

    def serve(self, call: Call, layout: Layout, baseline: Baseline, context: Context) -> Served | None:
        """None if a route has failed, and the call has to go down a chain without it."""
        try:
            return self.run(call, layout, baseline, context)
        except _RouteFailed:
            return None

    def run(self, call: Call, layout: Layout, baseline: Baseline, context: Context, start: int = 0) -> Served:
        skipped, shortage = "", None
        for position in range(start, len(self.chain.candidates)):
            candidate = self.chain.candidates[position]
            route = candidate.route or StockRoute(baseline)
            if reason := TOO_LITTLE_HIDDEN if layout.live > candidate.up_to else self._why_not(route, call, layout):
                skipped = skipped if skipped == self.why_exact else reason
                continue
            try:
                result = self.checker.run(
                    route, call, layout, context, call_key=self.chain.call_key, device=self.device
                )
            except Missed as missed:
                skipped = missed.reason
                self.counts.note(missed.note, warn=True)
                continue
            except Exception as error:
                if call.overwrote_q:
                    raise
                if must_propagate(error) or not is_out_of_memory(error):
                    self.failed.append((route, tuner.why_failed(route, error)))
                    if self._can_start_again:
                        raise _RouteFailed from None
                    continue
                shortage = error.with_traceback(None)  # the traceback holds tensors
            else:
                self._can_start_again &= not call.overwrote_q
                if result.redo:
                    self._fill(
                        result.out,
                        _ranges(call, result.redo),
                        call,
                        layout,
                        baseline=baseline,
                        context=context,
                        start=position + 1,
                    )
                return Served(result, position, skipped)
            # Memory comes and goes, so this is not held against the route.
            skipped = Reason("out_of_memory", route=route.name)
            if call.q.shape[1] > 1 and not (call.needs_grad or call.options.dropout or layout.pattern):
                return self._in_head_chunks(
                    route, call, layout, baseline, context=context, position=position, shortage=skipped
                )
        raise shortage or BackendUnavailable(
            f"No backend can run this call ({self.chain.call_key}). {self.chain.reasons()}. Run {command('doctor')}."
        )

    def _why_not(self, route: Route, call: Call, layout: Layout) -> Reason | None:
        # A quantised stock is what the user runs anyway, so only naming a layer keeps it off.
        if self.why_exact and not route.exact and (route.name != STOCK or self.why_exact is schedule.EXACT_LAYER):
            return self.why_exact
        return None if route.takes(call, layout, self.device) else Reason("no_block", route=route.family)

    def _in_head_chunks(
        self,
        route: Route,
        call: Call,
        layout: Layout,
        baseline: Baseline,
        context: Context,
        position: int,
        shortage: str,
    ) -> Served:
        out = new_output(call.q, call.v.shape[3], call.by_token)
        indices = ((slice(None), heads) for heads in call.head_chunks(cdiv(call.q.shape[1], _HEAD_CHUNKS)))
        parts = self._fill(out, indices, call, layout, baseline=baseline, context=context, start=position)
        last = max(part.position for part in parts)
        errors = [part.result.error for part in parts if part.result.error is not None]
        densities = [part.result.density for part in parts]
        density = sum(each or 1.0 for each in densities) / len(parts) if all(densities) else None
        if last == position:
            self.counts.note(f"Memory was short, so some calls ran on {route.name} a few heads at a time.")
        return Served(Checked(out, max(errors, default=None), density), last, "" if last == position else shortage)

    def _fill(
        self,
        out: Tensor,
        indices: Iterable[tuple[slice, slice]],
        call: Call,
        layout: Layout,
        baseline: Baseline,
        context: Context,
        start: int,
    ) -> list[Served]:
        """Runs some items' heads from the chain's `start` on, and writes them to `out`."""
        served, baseline = [], baseline._replace(original=None)
        for items, heads in indices:
            part = call.part(items, heads)
            own_layout = layout if len(part.q) == len(call.q) else lower(part)
            own_context = context._replace(branch=(context.branch, items.start, heads.start))
            one = self.run(part, own_layout, baseline, own_context, start=start)
            out[items, heads] = one.result.out
            served.append(one._replace(result=one.result._replace(out=out)))
            del one  # before the next one is made
        return served


def _ranges(call: Call, heads: Iterable[int]) -> Iterator[tuple[slice, slice]]:
    """Joins neighbouring heads of an item, so that none is copied. With GQA, none crosses to the next key head."""
    per_item, group = call.q.shape[1], call.q.shape[1] // call.k.shape[1]
    span = group if group > 1 else per_item
    for _, run in groupby(enumerate(heads), lambda pair: (pair[1] - pair[0], pair[1] // span)):
        flat = [head for _, head in run]
        item, first = divmod(flat[0], per_item)
        yield slice(item, item + 1), slice(first, first + len(flat))
