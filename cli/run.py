"""`attnswitch run`."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..bench.capture import Capture
from ..bench.generation import Generation, Job, compare, variants
from ..patcher.device import choose_device, describe
from ..patcher.errors import InputError
from ..patcher.report import table
from ..pipelines.loading import load_pipeline
from . import outputs
from .options import places, unused_option_notes

_PSNR_GUIDE = "A higher PSNR is closer to stock. Above about 40 dB, the difference is hard to see."


class _Bars:
    bar: Any = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not done:
            self.bar = tqdm(desc=stage, total=total, unit="step")
        self.bar.update(done - self.bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def _figures(result: Generation, path: Path) -> dict[str, Any]:
    names = ("backend", "seconds", "steps_per_second", "peak_mb", "attention_share")
    return {"image": str(path), **{name: getattr(result, name) for name in names}}


def _comparison(result: Generation, path: Path) -> dict[str, Any]:
    names = ("speedup", "psnr", "contrast", "largest_difference")
    figures = {name: getattr(result, name) for name in names}
    return {"patched": _figures(result, path), **figures, "report": result.report and result.report.to_dict()}


def _cells(result: Generation, path: Path) -> list[str]:
    peak = "" if result.peak_mb is None else f"{result.peak_mb:.0f}"
    times = [f"{result.seconds:.2f}", f"{result.steps_per_second:.2f}"]
    return [result.label, *times, peak, f"{result.attention_share:.0%}", str(path)]


def _print_one(result: Generation, stock: Generation) -> None:
    caveat = result.speed_caveat(stock)
    print(f"\nSpeed-up: {result.speedup:.2f}x" + f" ({caveat})" * bool(caveat))
    if result.psnr is None:
        print("Difference: none, the two are identical")
    else:
        print(f"Difference: PSNR {result.psnr:.1f} dB, at most {255 * result.largest_difference:.3g} of 255 levels")
        if result.contrast is not None:
            print(f"Contrast: {result.contrast:.3f} of stock's")
        print(_PSNR_GUIDE)
    print(f"\n{result.report}")


def _print_budgets(results: list[Generation], stock: Generation) -> None:
    rows = [
        [
            f"{result.error_budget:g}",
            f"{result.speedup:.2f}x",
            "identical" if result.psnr is None else f"{result.psnr:.1f} dB",
            "" if result.contrast is None else f"{result.contrast:.3f}",
            result.speed_caveat(stock),
        ]
        for result in results
    ]
    print("\n" + table(("error budget", "speed-up", "PSNR", "contrast", ""), rows), _PSNR_GUIDE, sep="\n")
    for result in results:
        print(f"\n{result.label}: {result.report}")


def _make_room(options: argparse.Namespace) -> Path:
    """Makes the folders and checks the names before the job, so that a bad path costs no work."""
    output = Path(options.output)
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {error.filename}: {error.strerror}. Choose another.") from None
    inputs = {"the model itself": options.model, "--plan": options.plan}
    outputs.prepare({"--capture": options.capture, "--save-plan": options.save_plan}, inputs)
    return output


def _save(result: Generation, output: Path, name: str) -> Path:
    try:
        return result.save(output / (name if result.error_budget is None else f"{name}-{result.error_budget:g}"))
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}. Choose another --output.") from None


def main(options: argparse.Namespace) -> int:
    device = choose_device(options.device)
    routing = {name: getattr(options, name) for name in ("precision", "plan", "strict")}
    routing["budgets"] = options.error_budget or ()
    routing |= places(options)
    several = len(variants([options.backend], **routing)) > 1
    if several and options.save_plan:
        raise InputError("A plan holds the choices of one run. Give one error budget with --save-plan.")
    job = Job(options.prompt, options.steps, options.seed, options.width, options.height, options.frames)
    output, capture = _make_room(options), Capture() if options.capture else None
    pipe = load_pipeline(options.model, device, options.config)
    saved: list[tuple[Generation, Path]] = []
    with contextlib.closing(_Bars()) as bars:
        for result in compare(pipe, job, [options.backend], capture=capture, progress=bars, **routing):
            saved.append((result, _save(result, output, "patched" if saved else "stock")))
    stock, *patched = (result for result, _ in saved)
    stock.notes.extend(unused_option_notes(options))
    if capture:
        capture.save(options.capture)
    if options.save_plan and patched[0].plan is not None:
        outputs.save_plan(patched[0].plan, options.save_plan, options.plan)
    if options.json:
        about = {"model": options.model, "device": describe(device).name, "stock": _figures(*saved[0])}
        each = [{"error_budget": result.error_budget, **_comparison(result, path)} for result, path in saved[1:]]
        figures = {"budgets": each} if several else _comparison(*saved[1])
        print(json.dumps({**about, **figures, "notes": stock.notes}, indent=1))
        return 0
    header = ("attention", "seconds", "steps/s", "peak MB", "attention in a warm-up step", "saved as")
    print(f"\n{options.model} on {describe(device).name}, {job.steps} steps, seed {job.seed}", *stock.notes, sep="\n")
    print("\n" + table(header, [_cells(*row) for row in saved]))
    if several:
        _print_budgets(patched, stock)
    else:
        _print_one(patched[0], stock)
    return 0
