"""Counts and times calls for the report. Nothing here steers a call, or takes a GPU sync."""

import contextlib
import logging
import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from .. import torch_private
from ..backends.base import dtype_name
from ..call import Call
from ..context import Context
from ..execution import call_keys
from ..masks.layout import Layout
from ..report import LayerRow, Report, Row
from ..route import STOCK
from ..timing import Interval
from .policy import Candidate

_log = logging.getLogger("attnswitch")
_MOST_ROWS, _MOST_LAYER_ROWS = 200, 2**16
_FEWEST_TIMINGS, _MOST_TIMINGS = 4, 512


class RowLabel(NamedTuple):
    """What the report says of some calls. Labels with one key share a row."""

    key: tuple[str, ...]
    row: Row  # with nothing counted


@dataclass
class _Count:
    calls: int = 0
    error: float | None = None
    densities: float = 0.0  # their sum

    def add(self, error: float | None, density: float | None) -> None:
        self.calls += 1
        self.error = self.error if error is None else max(error, self.error or 0.0)
        self.densities += density or 0.0

    @property
    def density(self) -> float | None:
        return self.densities / self.calls or None


@dataclass
class _RowCount(_Count):
    row: Row | None = None  # of the latest label
    live: float = 1.0
    in_loops: int = 0
    timings: deque[Interval] = field(default_factory=lambda: deque(maxlen=_MOST_TIMINGS))


class Counts:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.tuning_seconds = self._loop_seconds = self._compile_seconds = 0.0
        self._loops = 0  # that are under way
        self._rows: dict[tuple[str, ...], _RowCount] = {}
        self._layers: dict[tuple[str, int | None, str], _Count] = {}
        self._notes: dict[str, None] = {}

    def note(self, text: str, warn: bool = False) -> None:
        """Adds a line to the report, once. With `warn` it goes to the log too."""
        if text and text not in self._notes:
            self._notes[text] = None
            if warn:
                _log.warning("attnswitch: %s", text)

    def label(self, call: Call, layout: Layout, component: str, by: Candidate, refused: Mapping[str, str]) -> RowLabel:
        q, (backend, route) = call.q, (by.route.family, by.route.name) if by.route else (STOCK, STOCK)
        shape, call_key, options = [*q.shape[:3], call.k.shape[2], q.shape[3]], "", ""
        if call.k.shape[1]:
            spec = call_keys.spec_of(call, layout)
            call_key, options = call_keys.key_of(call, layout, spec), call_keys.option_words(call, spec)
        # Each size gets a row, but not each length of padded text or packed batch, and not without end.
        size = "" if call.offsets or len(self._rows) >= _MOST_ROWS else str(shape[: 4 if call.mask is None else 3])
        others = {name: why for name, why in refused.items() if name != route}
        about = dtype_name(q.dtype), str(q.device), options, layout.live, by.gain, by.reason, others, component
        return RowLabel(
            (component, call_key, size, str(q.device), route, by.reason),
            Row(backend, layout.form, 0, route, shape, *about),
        )

    def count(
        self,
        label: RowLabel,
        context: Context,
        timing: Interval | None = None,
        live: float | None = None,
        error: float | None = None,
        density: float | None = None,
    ) -> None:
        count = self._rows.get(label.key) or self._rows.setdefault(label.key, _RowCount())
        count.add(error, density)
        count.row, count.live = label.row, label.row.live if live is None else live
        count.in_loops += self._loops > 0
        if timing is not None:
            timing.stop()
            count.timings.append(timing)
        key = context.layer, context.step, label.row.route
        if (cell := self._layers.get(key)) is None and len(self._layers) < _MOST_LAYER_ROWS:
            cell = self._layers[key] = _Count()
        if cell is not None:
            cell.add(error, density)

    def needs_timing(self, label: RowLabel) -> bool:
        """Whether such a call should still come through the router, where it can be timed."""
        return (count := self._rows.get(label.key)) is None or count.calls < _FEWEST_TIMINGS

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Around a sampling loop, whose time attention's share is taken of."""
        start, tuning, compiled = time.perf_counter(), self.tuning_seconds, torch_private.compile_seconds()
        self._loops += 1
        try:
            yield
        finally:
            self._loops = max(0, self._loops - 1)
        for device in {count.row.device for count in list(self._rows.values()) if count.row}:
            if device.startswith("cuda"):
                torch.cuda.synchronize(device)  # once a generation, whose result is about to be read anyway
        compiling = torch_private.compile_seconds() - compiled
        self._compile_seconds += compiling
        # A kernel that compiles while it is tuned counts in both.
        self._loop_seconds += max(0.0, time.perf_counter() - start - (self.tuning_seconds - tuning) - compiling)

    def report(self) -> Report:
        rows = [
            replace(
                count.row,
                count=count.calls,
                live=count.live,
                error=count.error,
                density=count.density,
                seconds=_seconds_a_call(count),
                sampling_count=count.in_loops,
            )
            for count in list(self._rows.values())
            if count.row
        ]
        layers = [LayerRow(*key, cell.density, cell.error, cell.calls) for key, cell in list(self._layers.items())]
        return Report(
            rows,
            list(self._notes),
            {},
            self.tuning_seconds,
            sampling_seconds=self._loop_seconds or None,
            layers=layers,
            compile_seconds=self._compile_seconds,
        )


def _seconds_a_call(count: _RowCount) -> float | None:
    times = [interval.seconds() for interval in list(count.timings)]
    # Dense calls of a row cost the same, so an outlier is noise. Sparse ones differ from layer to layer.
    return (statistics.fmean if count.density else statistics.median_low)(times) if times else None
