"""`attnswitch bench`."""

import argparse
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from ..measure import capture
from ..measure.benchmarks import cost, models, overhead, scaling, sparse, targets, wan
from ..measure.benchmarks.workloads import WORKLOADS, Case
from ..measure.calls import Result, measure_case, notes_on
from ..patcher import cache, settings
from ..patcher.backends.base import dtype_name
from ..patcher.device import choose_device, describe
from ..patcher.errors import InputError, command, is_out_of_memory
from ..patcher.report import table, wrapped

Judge = Callable[[list[Result]], Iterable[targets.Target]]
_DESCRIPTIONS = {name: w.description for name, w in WORKLOADS.items()} | {n: m[0] for n, m in models.MODELS.items()}
_DESCRIPTIONS[scaling.NAME] = scaling.DESCRIPTION
_BY_NAME_ONLY = {
    **sparse.WORKLOADS,
    **wan.WORKLOADS,
    **cost.WORKLOADS,
    "overhead": ("What a patch adds to each call", overhead.measure),
}
_DESCRIPTIONS |= {name: description for name, (description, _) in _BY_NAME_ONLY.items()}
_LINE = "  {:<28}{:>18}{:>9}{:>10}{:>9}{:>9}{:>9}  {}"


def _line(result: Result) -> str:
    if result.status != "ok":
        return f"  {result.backend:<28}{result.status}: {result.detail}"
    columns = zip(
        (result.speedup, result.of_floor, result.tflops, result.peak_mb, result.error),
        ("{:.2f}x", "{:.2f}x", "{:.3g}", "{:.0f}", "{:.2g}"),
        strict=True,
    )
    cells = ("" if value is None else pattern.format(value) for value, pattern in columns)
    route = result.detail if result.density is None else f"{result.detail} at {result.density:.0%}"
    ms = "" if result.ms is None else f"{result.ms:.2f} +-{result.spread_ms:.2f}"
    return _LINE.format(result.backend, ms, *cells, route).rstrip()


def _growth_table(growths: list[scaling.Growth]) -> str:
    rows = []
    for each in growths:
        ratios = ("" if ratio is None else f"{ratio:.2f}x" for ratio in (each.ours, each.stock, each.against_stock))
        rows.append([each.backend, each.axis, each.passes, each.measure, *ratios, "FLAGGED" if each.flagged else ""])
    return table(("", "ten times the", "pass", "measure", "grew", "stock's grew", "over stock's", ""), rows)


def _of_case(case: Case, about: str, options: argparse.Namespace) -> tuple[str, Iterable[Result], Judge]:
    case = replace(case, precision=options.precision or case.precision)
    q = case.call.q
    shape = "x".join(map(str, (*q.shape[:3], case.call.k.shape[2], q.shape[3])))
    backends = [name.strip().lower() for name in options.backend.split(",")] if options.backend else []
    results = measure_case(case, backends, seconds=options.seconds, with_peers=not backends)
    title = "\n".join([f"{case.name}: {about} ({shape}, {dtype_name(q.dtype)})", *notes_on(case, is_random=False)])
    return title, results, partial(targets.judge, case)


def _notes(options: argparse.Namespace) -> Iterator[str]:
    """Says where the options do not do what one would expect."""
    names = options.workloads or [*WORKLOADS, *models.MODELS]
    given = [f"--{name}" for name in ("backend", "dtype", "precision") if getattr(options, name)]
    if given and (fixed := [name for name in names if name in _BY_NAME_ONLY or name in models.MODELS]):
        yield f"These workloads have settings of their own, and ignore {', '.join(given)}: {', '.join(fixed)}."
    if options.precision == "sparse" and any(name in WORKLOADS for name in names):
        yield (
            "Random tensors have no structure, so sparse attention will stay dense on them. Measure it on a "
            f"trained model with {command('bench', 'sparse-photo')}, or on a file from `run --capture`."
        )


def _sections(
    options: argparse.Namespace, device: torch.device, counts: dict[str, object]
) -> Iterator[tuple[str, Iterable[Result], Judge]]:
    """`counts` gets those of the workloads that time nothing."""
    for name in options.workloads or _DESCRIPTIONS:
        if name == scaling.NAME:
            routed = argparse.Namespace(**{**vars(options), "backend": options.backend or "auto"})
            dtype = options.dtype and getattr(torch, options.dtype)
            for case in scaling.cases(device, dtype) if options.workloads else ():
                yield *_of_case(case, "a call to compare", routed)[:2], lambda _: ()
        elif name in _BY_NAME_ONLY:
            if options.workloads:
                outcome = _BY_NAME_ONLY[name][1](name, device, options.seconds)
                counts |= outcome.counts
                yield f"{name}: {_DESCRIPTIONS[name]}\n{outcome.shown}".strip(), outcome.results, outcome.judge
        elif name in models.MODELS:
            if options.workloads or importlib.util.find_spec("diffusers"):
                results = models.measure_model(name, device, seconds=options.seconds)
            else:
                results = iter([Result(name, "stock", "refused", "diffusers is not installed")])
            yield f"{name}: {_DESCRIPTIONS[name]}", results, models.judge
        elif name in WORKLOADS:
            try:
                case = WORKLOADS[name].case(name, device, options.dtype and getattr(torch, options.dtype))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                yield name, [Result(name, "stock", "failed", "out of memory")], models.judge
            else:
                yield _of_case(case, _DESCRIPTIONS[name], options)
        else:
            for case in capture.load(name, device, options.dtype and getattr(torch, options.dtype)):
                yield _of_case(case, f"from {Path(name).name}", options)


def main(options: argparse.Namespace) -> int:
    if options.list:
        rows = list(_DESCRIPTIONS.items())
        print(json.dumps(_DESCRIPTIONS, indent=1) if options.json else table(("workload", "what it is"), rows))
        return 0
    for name in options.workloads:
        if name not in _DESCRIPTIONS and not os.path.isfile(name):
            listing = command("bench", "--list")
            raise InputError(f"{name!r} is neither a workload nor a capture file. See {listing}.")
    if not 0 <= options.seconds <= 600:
        raise InputError(f"--seconds is {options.seconds}. Give a number from 0 to 600.")
    settings.backend_names(options.backend)
    device = choose_device(options.device)
    show = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    show(f"{describe(device).name}, torch {torch.__version__}")
    for note in _notes(options):
        show(wrapped(note))
    everything: list[Result] = []
    verdicts: list[targets.Target] = []
    counts: dict[str, object] = {}
    for title, stream, judge in _sections(options, device, counts):
        show(f"\n{title}")
        if stream:
            show(_LINE.format("", "ms", "vs stock", "vs floor", "TFLOP/s", "peak MB", "error", "route"))
        results = []
        for result in stream:
            results.append(result)
            show(_line(result))
        everything += results
        verdicts += judge(results)
    if verdicts:
        cells = [[t.workload, t.ratio, t.goal, f"{t.measured:.4g}", "met" if t.met else "MISSED"] for t in verdicts]
        show("\n" + table(("workload", "measure", "target", "measured", ""), cells))
    growths = list(scaling.growths(everything))
    if growths:
        show("\n" + _growth_table(growths))
    if options.json:
        data = {
            "device": describe(device).name,
            "environment": cache.environment(describe(device)),
            "results": [asdict(result) for result in everything],
            "targets": [{**asdict(target), "met": target.met} for target in verdicts],
            "growth": [{**asdict(growth), "flagged": growth.flagged} for growth in growths],
            **counts,
        }
        print(json.dumps(data, indent=1))
    return 0
