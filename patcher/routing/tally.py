"""Counts calls into the rows of a report."""

import contextlib
import copy
import logging
from collections.abc import Hashable, Iterator, Mapping

from ..backends.base import dtype_name
from ..call import Call
from ..execution.offers import STOCK
from ..masks.layout import Layout
from ..report import Report, Row
from . import kinds
from .policy import Candidate
from .stopwatch import Stopwatch

_log = logging.getLogger("attnswitch")
_MOST_ROWS = 200


class Tally:
    def __init__(self) -> None:
        self.tuning_seconds = 0.0
        self.stopwatch = Stopwatch()
        self._rows: dict[tuple[str, ...], Row] = {}
        self._notes: dict[str, None] = {}

    def note(self, text: str, warn: bool = False) -> None:
        """Adds a line to the report, once. With `warn` it goes to the log too."""
        if text and text not in self._notes:
            self._notes[text] = None
            if warn:
                _log.warning("attnswitch: %s", text)

    def row(self, call: Call, layout: Layout, component: str, candidate: Candidate, refused: Mapping[str, str]) -> Row:
        """The row that counts such calls on this candidate."""
        q, route = call.q, candidate.route.name if candidate.route else STOCK
        shape, kind, options = [*q.shape[:3], call.k.shape[2], q.shape[3]], "", ""
        if call.k.shape[1]:
            spec = kinds.spec_of(call, layout)
            kind, options = kinds.key_of(call, layout, spec), kinds.option_words(call, spec)
        # Each size gets a row, but not each length of padded text or packed batch, and not without end.
        merged = call.offsets or len(self._rows) >= _MOST_ROWS
        size = "" if merged else str(shape[: 4 if call.mask is None else 3])
        backend = candidate.route.family if candidate.route else STOCK
        fresh = Row(backend, layout.form, 0, route, shape, dtype_name(q.dtype), str(q.device), options)
        row = self._rows.setdefault((component, kind, size, str(q.device), route, candidate.reason), fresh)
        row.shape, row.live, row.gain, row.reason = shape, layout.live, candidate.gain, candidate.reason
        row.component = component
        row.refused.update({name: why for name, why in refused.items() if name != route})
        return row

    def start_call(self, signature: Hashable, call: Call) -> None:
        self.stopwatch.start_call(signature, call.q.device, self.tuning_seconds)

    def count(self, row: Row) -> None:
        """Ends the call that this thread started."""
        row.count += 1
        self.stopwatch.stop_call(row, self.tuning_seconds)

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Around a sampling loop, whose time attention's share is taken of."""
        self.stopwatch.start_loop(list(self._rows.values()), self.tuning_seconds)
        yield
        self.stopwatch.stop_loop(list(self._rows.values()), self.tuning_seconds)

    def report(self) -> Report:
        rows, watch = [], self.stopwatch
        for row in list(self._rows.values()):
            if row.count:
                rows.append(copy.deepcopy(row))
                rows[-1].seconds, rows[-1].sampling_count = watch.seconds_a_call(row), watch.loop_counts[id(row)]
        sampling = watch.loop_seconds or None
        return Report(rows, list(self._notes), tuning_seconds=self.tuning_seconds, sampling_seconds=sampling)

    def reset(self) -> None:
        for row in list(self._rows.values()):
            row.count, row.density, row.error = 0, None, None
        self._notes.clear()
        self.stopwatch.reset()
        self.tuning_seconds = 0.0
