"""Times a sample of the calls, and the sampling loop around them, for the report. It never makes the host wait."""

import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..execution.offers import STOCK
from ..report import Row

_FIRST_COUNTS = (1, 2, 4)  # the call after these is timed; a row's very first call is cold
_INTERVAL = 23  # a prime, so that it does not keep landing on one layer
_MOST_SAMPLES = 128
_MOST_KEYS = 2048


def wants_sample(row: Row) -> bool:
    """Whether a host should skip its shortcut, so that the next call of this row can be timed."""
    return row.count in _FIRST_COUNTS


class Interval:
    """Time on a device. A GPU notes both ends itself, in the order of its queue."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._now()

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        if self._device.type == "cpu":
            return self._end - self._start
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1e3


@dataclass
class _Loop:
    """A sampling loop that is under way."""

    start: float
    tuning: float  # the seconds spent on it before the loop
    counts: dict[int, int]


class _Thread(threading.local):
    open: tuple[Hashable, Interval | None, float] | None = None
    stopped: Interval | None = None


class Stopwatch:
    """Rows are known by identity: the tally keeps each one for good."""

    def __init__(self) -> None:
        self._thread = _Thread()
        self._latest: dict[Hashable, Row] = {}
        self._samples: dict[int, deque[Interval]] = {}
        self._loop: _Loop | None = None
        self.loop_seconds = 0.0  # without tuning
        self.loop_counts: Counter[int] = Counter()  # each row's calls within loops

    def reset(self) -> None:
        self._samples, self._loop, self.loop_seconds, self.loop_counts = {}, None, 0.0, Counter()

    def start_call(self, signature: Hashable, device: torch.device, tuning: float) -> None:
        """Starts the clock if a sample is due, going by the row in which the last such call was counted."""
        row = self._latest.get(signature)
        due = row is not None and (row.count in _FIRST_COUNTS or row.count % _INTERVAL == 0)
        # Other devices have no clock that can be read without a wait.
        self._thread.open = signature, Interval(device) if due and device.type in ("cpu", "cuda") else None, tuning

    def stop_call(self, row: Row, tuning: float) -> None:
        thread = self._thread
        opened, thread.open, thread.stopped = thread.open, None, None
        if opened is None:
            return
        signature, interval, tuning_before = opened
        if len(self._latest) >= _MOST_KEYS:
            self._latest.clear()
        same_row, self._latest[signature] = self._latest.get(signature) is row, row
        if interval is not None and tuning == tuning_before and (same_row or row.count > 1):
            interval.stop()
            self._samples.setdefault(id(row), deque(maxlen=_MOST_SAMPLES)).append(interval)
            thread.stopped = interval if row.route == STOCK else None

    def extend_call(self) -> None:
        """For a host that runs its own attention only after the router has returned, or after a shortcut."""
        interval, self._thread.stopped = self._thread.stopped, None
        if interval is not None:
            interval.stop()

    def seconds_a_call(self, row: Row) -> float | None:
        times = [interval.seconds() for interval in list(self._samples.get(id(row), ()))]
        if not times:
            return None
        # Exact calls of a row cost the same, so an outlier is noise. Sparse ones differ from layer to layer.
        return statistics.median(times) if row.density is None else statistics.fmean(times)

    def start_loop(self, rows: Iterable[Row], tuning: float) -> None:
        self._loop = _Loop(time.perf_counter(), tuning, {id(row): row.count for row in rows})

    def stop_loop(self, rows: Iterable[Row], tuning: float) -> None:
        loop, self._loop = self._loop, None
        if loop is None:
            return
        made = [(row, count) for row in rows if (count := row.count - loop.counts.get(id(row), 0))]
        for device in {row.device for row, _ in made if row.device.startswith("cuda")}:
            torch.cuda.synchronize(device)  # once a generation, whose result is about to be read anyway
        self.loop_seconds += time.perf_counter() - loop.start - (tuning - loop.tuning)
        self.loop_counts.update({id(row): count for row, count in made})
