"""Every workload that `attnswitch bench` can run, by name."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...patcher.backends.base import dtype_name
from ...patcher.errors import is_out_of_memory
from .. import capture
from ..calls import Measurement, measure_case, notes_on
from . import cost, models, overhead, scaling, sparse, targets, wan
from .targets import JudgedRows, Target
from .workloads import WORKLOADS, Case


class BenchOptions(NamedTuple):
    device: torch.device
    seconds: float
    backends: Sequence[str] = ()
    dtype: torch.dtype | None = None
    precision: str | None = None


class ResultTable(NamedTuple):
    """The rows of one call or model. They are measured as they are read."""

    title: str
    rows: Iterable[Measurement]
    judge: Callable[[list[Measurement]], Iterable[Target]] = lambda _: ()
    counts: Mapping[str, Any] = {}  # figures that are no timings, by their key in the JSON


class Benchmark(NamedTuple):
    description: str
    run: Callable[[str, BenchOptions], Iterator[ResultTable]]  # given its name
    by_default: bool = False  # it runs when none is named
    takes_options: bool = False  # the backends, dtype and precision apply


def _table_of(case: Case, about: str, options: BenchOptions) -> ResultTable:
    case = replace(case, precision=options.precision or case.precision)
    q = case.call.q
    shape = "x".join(map(str, (*q.shape[:3], case.call.k.shape[2], q.shape[3])))
    rows = measure_case(case, options.backends, seconds=options.seconds, with_peers=not options.backends)
    title = "\n".join([f"{case.name}: {about} ({shape}, {dtype_name(q.dtype)})", *notes_on(case, is_random=False)])
    return ResultTable(title, rows, partial(targets.judge, case))


def _one_call(name: str, options: BenchOptions) -> Iterator[ResultTable]:
    try:
        case = WORKLOADS[name].case(name, options.device, options.dtype)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        yield ResultTable(name, [Measurement(name, "stock", "failed", "out of memory")])
    else:
        yield _table_of(case, WORKLOADS[name].description, options)


def _one_model(name: str, options: BenchOptions) -> Iterator[ResultTable]:
    rows: Iterable[Measurement] = [Measurement(name, "stock", "refused", "diffusers is not installed")]
    if importlib.util.find_spec("diffusers"):
        rows = models.measure_model(name, options.device, seconds=options.seconds)
    yield ResultTable(f"{name}: {BENCHMARKS[name].description}", rows, models.judge)


def _scaling(name: str, options: BenchOptions) -> Iterator[ResultTable]:
    options = options._replace(backends=options.backends or ["auto"])
    for case in scaling.cases(options.device, options.dtype):
        yield _table_of(case, "a call to compare", options)._replace(judge=lambda _: ())


def _with_own_targets(
    measure: Callable[[str, torch.device, float], JudgedRows], name: str, options: BenchOptions
) -> Iterator[ResultTable]:
    found = measure(name, options.device, options.seconds)
    title = f"{name}: {BENCHMARKS[name].description}\n{found.shown}".strip()
    yield ResultTable(title, found.results, lambda _: found.targets, found.counts)


def _captured_calls(path: str, options: BenchOptions) -> Iterator[ResultTable]:
    for case in capture.load(path, options.device, options.dtype):
        yield _table_of(case, f"from {Path(path).name}", options)


CAPTURE = Benchmark("The calls in a file from `run --capture`", _captured_calls, takes_options=True)
BENCHMARKS = {
    **{name: Benchmark(w.description, _one_call, by_default=True, takes_options=True) for name, w in WORKLOADS.items()},
    **{name: Benchmark(about, _one_model, by_default=True) for name, (about, _) in models.MODELS.items()},
    scaling.NAME: Benchmark(scaling.DESCRIPTION, _scaling, takes_options=True),
    **{
        name: Benchmark(about, partial(_with_own_targets, measure))
        for name, (about, measure) in (sparse.WORKLOADS | wan.WORKLOADS | cost.WORKLOADS).items()
    },
    "overhead": Benchmark("What a patch adds to each call", partial(_with_own_targets, overhead.measure)),
}
