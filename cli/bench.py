"""`attnswitch bench`."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import torch

from ..measure.benchmarks import scaling, targets
from ..measure.benchmarks.catalogue import BENCHMARKS, CAPTURE, BenchOptions
from ..measure.benchmarks.workloads import WORKLOADS
from ..measure.calls import Measurement
from ..patcher import cache, settings
from ..patcher.device import choose_device, describe
from ..patcher.errors import InputError, command
from ..patcher.report import table, wrapped

_LINE = "  {:<28}{:>18}{:>9}{:>10}{:>9}{:>9}{:>9}  {}"


def _line(result: Measurement) -> str:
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


def _notes(names: list[str], options: argparse.Namespace) -> Iterator[str]:
    """Says where the options do not do what one would expect."""
    given = [f"--{name}" for name in ("backend", "dtype", "precision") if getattr(options, name)]
    if given and (fixed := [name for name in names if not BENCHMARKS.get(name, CAPTURE).takes_options]):
        yield f"These workloads have settings of their own, and ignore {', '.join(given)}: {', '.join(fixed)}."
    if options.precision == "sparse" and any(name in WORKLOADS for name in names):
        yield (
            "Random tensors have no structure, so sparse attention will stay dense on them. Measure it on a "
            f"trained model with {command('bench', 'sparse-photo')}, or on a file from `run --capture`."
        )


def main(options: argparse.Namespace) -> int:
    if options.list:
        listed = {name: benchmark.description for name, benchmark in BENCHMARKS.items()}
        print(json.dumps(listed, indent=1) if options.json else table(("workload", "what it is"), list(listed.items())))
        return 0
    for name in options.workloads:
        if name not in BENCHMARKS and not os.path.isfile(name):
            listing = command("bench", "--list")
            raise InputError(f"{name!r} is neither a workload nor a capture file. See {listing}.")
    if not 0 <= options.seconds <= 600:
        raise InputError(f"--seconds is {options.seconds}. Give a number from 0 to 600.")
    settings.backend_names(options.backend)
    device = choose_device(options.device)
    show = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    show(f"{describe(device).name}, torch {torch.__version__}")
    names = options.workloads or [name for name, benchmark in BENCHMARKS.items() if benchmark.by_default]
    asked = BenchOptions(
        device=device,
        seconds=options.seconds,
        backends=[name.strip().lower() for name in options.backend.split(",")] if options.backend else [],
        dtype=options.dtype and getattr(torch, options.dtype),
        precision=options.precision,
    )
    for note in _notes(names, options):
        show(wrapped(note))
    everything: list[Measurement] = []
    verdicts: list[targets.Target] = []
    counts: dict[str, object] = {}
    tables = (each for name in names for each in BENCHMARKS.get(name, CAPTURE).run(name, asked))
    for title, stream, judge, own_counts in tables:
        counts |= own_counts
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
