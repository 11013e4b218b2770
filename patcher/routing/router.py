"""The hot path: recognise a call, lower its mask, run its lane and count it."""

import copy
import itertools
import logging
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import device as devices
from ..backends.base import dtype_name
from ..call import Call
from ..checks import reference
from ..checks.guard import Guard
from ..device import Device
from ..errors import BackendUnavailable, first_line, is_out_of_memory, must_propagate
from ..execution import strategies
from ..hosts.stock import Host
from ..masks.layout import BIAS, NONE, Layout
from ..masks.lowering import lower
from ..report import Report, Row
from ..settings import Settings
from . import kinds, tuner
from .chains import Chooser, Lane, Pick
from .offers import STOCK, Route

_log = logging.getLogger("attnswitch")
_MOST_SITES = 1024
_MOST_ROWS = 200
_tokens = itertools.count(1)
# Compiled graphs hold a router's token, as they cannot hold the router. A number could turn symbolic.
ROUTERS: "weakref.WeakValueDictionary[str, Router]" = weakref.WeakValueDictionary()


@dataclass
class _Site:
    """Calls of exactly one shape, dtype and set of options."""

    device: Device
    stock_row: Row | None = None  # set where every such call goes straight to stock
    lanes: dict[tuple[str, bool, int], Lane] = field(default_factory=dict)


class _Fault(Exception):
    """A route's result failed its check."""


class Router:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.chooser = Chooser(settings)
        self.guard = Guard(settings)
        self.token = str(next(_tokens))
        ROUTERS[self.token] = self
        self.compiled = False  # compiled graphs do not say which module a call is from
        self._sites: dict[tuple[Any, ...], _Site] = {}
        self._rows: dict[tuple[str, ...], Row] = {}
        self._checked: dict[tuple[str, str], int] = {}  # the largest call on which a route has proved right

    def __reduce__(self) -> tuple[Any, ...]:
        return Router, (self.settings,)  # a copied model gets a router and a report of its own

    def attend(self, call: Call, host: Host, layer: str = "", seen: list[Row | None] | None = None) -> Tensor:
        """`seen` gets the call's row if it was never a candidate for anything but stock, else None."""
        q, k, mask = call.q, call.k, call.mask
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            self.count_stock(call, "a CUDA graph is being captured")
            return host.run(call)
        signature = (
            q.shape, k.shape, call.v.shape[3], q.dtype, q.device, q.stride(3), k.stride(3), call.v.stride(3),
            None if mask is None else (mask.shape, mask.dtype, mask.requires_grad),
            call.options, call.offsets is None, call.exact_only, host.name, host.kernel,
            kinds.is_training(call), torch.are_deterministic_algorithms_enabled(),
        )  # fmt: skip
        site = self._sites.get(signature) or self._open(signature, call, host)
        if seen is not None:
            seen.append(site.stock_row)
        if site.stock_row is not None:
            out = host.run(call)
            site.stock_row.count += 1
            return out
        layout = NONE
        if mask is not None or call.offsets is not None:
            with reference.unrecorded():
                layout = lower(call)
        if torch.is_autocast_enabled(q.device.type):  # hosts have cast already; float32 steps must stay so
            as_called = torch.autocast(q.device.type, torch.get_autocast_dtype(q.device.type))
            host = host._replace(run=as_called(host.run))
            with torch.autocast(q.device.type, enabled=False):
                return self._route(site, call, layout, host, layer)
        return self._route(site, call, layout, host, layer)

    def _open(self, signature: tuple[Any, ...], call: Call, host: Host) -> _Site:
        if len(self._sites) >= _MOST_SITES:
            self._sites.clear()
        site = _Site(devices.describe(call.q.device))
        if 0 in (call.q.numel(), call.k.numel(), call.v.numel()):
            site.stock_row = self._stock_row(call, NONE, "the call is empty")
        elif reason := self.chooser.stays_stock(call, host, site.device):
            site.stock_row = self._stock_row(call, lower(call), reason)
        self._sites[signature] = site
        return site

    def _route(self, site: _Site, call: Call, layout: Layout, host: Host, layer: str) -> Tensor:
        shape = kinds.shape_class(layout)
        lane = site.lanes.get(shape)
        if lane is None:
            lane = site.lanes[shape] = self.chooser.lane(call, layout, host, site.device)
        detour, shortage = "", None
        for index, pick in enumerate(lane.picks):
            route = pick.route
            if layout.live > pick.up_to:
                detour = "too little is hidden to gain"
                continue
            if route and not route.exact and (objection := self.guard.objection(layer, lane.kind)):
                detour = objection
                continue
            try:
                out = host.run(call) if route is None else self._run(route, call, layout, lane, site)
            except Exception as error:
                if is_out_of_memory(error) and not must_propagate(error):
                    # Memory comes and goes, so this is not held against the route. The traceback holds tensors.
                    shortage = shortage or error.with_traceback(None)
                    detour = f"{route.name if route else STOCK} ran out of memory"
                    continue
                if route is None or must_propagate(error):
                    raise
                self._demote(lane, route, str(error) if isinstance(error, _Fault) else f"it raised {first_line(error)}")
                del site.lanes[shape]
                break
            if route and not route.exact and (fault := self.guard.fault(call, out, layer, lane.kind)):
                self.note(f"{route.name} {fault} in {layer or 'a layer'}. That call was redone exactly.", warn=True)
                detour = "this layer was demoted to exact"
                del out
                continue
            row = lane.rows.get((index, detour)) or self._lane_row(lane, index, detour, call, layout)
            row.count += 1
            row.live = layout.live
            return out
        else:
            if shortage:
                raise shortage
            reasons = "; ".join(f"{name}: {why}" for name, why in lane.refused.items())
            raise BackendUnavailable(f"No backend can run this call ({lane.kind}). {reasons}. Run `attnswitch doctor`.")
        return self._route(site, call, layout, host, layer)

    def _run(self, route: Route, call: Call, layout: Layout, lane: Lane, site: _Site) -> Tensor:
        """Some faults show only at full length, so each new largest call is checked, in every process."""
        size = call.flops
        if not route.exact or size <= self._checked.get((lane.kind, route.name), 0):
            return strategies.run(route, call, layout)
        first = (lane.kind, route.name) not in self._checked
        needs_trial = first and (call.needs_grad or call.options.dropout)
        if needs_trial and (fault := tuner.trial(route, call, layout, site.device)):
            raise _Fault(fault)
        out = strategies.run(route, call, layout)
        verdict = None if call.options.dropout else reference.judge(call, out)
        if verdict and not verdict.exact:
            raise _Fault(f"it failed its check: {verdict}")
        if verdict is None or verdict.conclusive:
            self._checked[lane.kind, route.name] = size
        return out

    def _demote(self, lane: Lane, route: Route, reason: str) -> None:
        failed = self.chooser.failed.setdefault(lane.kind, {})
        if not any(route.name in earlier for earlier in self.chooser.failed.values()):
            _log.warning("attnswitch: not using %s for %s: %s", route.name, lane.kind, reason)
        failed[route.name] = reason

    def note(self, text: str, warn: bool = False) -> None:
        if warn and text not in self.chooser.notes:
            _log.warning("attnswitch: %s", text)
        self.chooser.notes[text] = None

    def count_stock(self, call: Call, reason: str) -> None:
        """For a call that stays with its host, and whose mask must not be read."""
        self._stock_row(call, NONE if call.mask is None else BIAS, reason).count += 1

    def _stock_row(self, call: Call, layout: Layout, reason: str) -> Row:
        spec = kinds.spec_of(call, layout) if call.k.shape[1] else None
        kind = kinds.key_of(call, layout, spec) if spec else ""
        lane = Lane(kind, kinds.option_words(call, spec) if spec else "", [Pick(None, reason)])
        return self._lane_row(lane, 0, "", call, layout)

    def _lane_row(self, lane: Lane, index: int, detour: str, call: Call, layout: Layout) -> Row:
        pick, q = lane.picks[index], call.q
        route, reason = pick.route.name if pick.route else STOCK, detour or pick.reason
        shape = [*q.shape[:3], call.k.shape[2], q.shape[3]]
        # Each size gets a row, but not each length of padded text or packed batch, and not without end.
        merged = call.offsets or len(self._rows) >= _MOST_ROWS
        size = "" if merged else str(shape[: 4 if call.mask is None else 3])
        backend = pick.route.family if pick.route else STOCK
        fresh = Row(backend, layout.form, 0, route, shape, dtype_name(q.dtype), str(q.device), lane.options)
        row = self._rows.setdefault((lane.kind, size, str(q.device), route, reason), fresh)
        row.shape, row.live, row.gain, row.reason = shape, layout.live, pick.gain, reason
        row.refused.update({name: why for name, why in lane.refused.items() if name != route})
        lane.rows[index, detour] = row
        return row

    def report(self) -> Report:
        rows = [copy.deepcopy(row) for row in list(self._rows.values()) if row.count]
        return Report(rows, list(self.chooser.notes), tuning_seconds=self.chooser.tuning_seconds)

    def reset(self) -> None:
        """Start the report, and the guard's view of each layer, afresh. Choices stay."""
        for row in list(self._rows.values()):
            row.count = 0
        self.chooser.notes.clear()
        self.chooser.tuning_seconds = 0.0
        self.guard.forget()
