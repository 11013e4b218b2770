"""`attnswitch run`."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..bench.capture import Capture
from ..bench.generation import Generation, Job, compare
from ..patcher import settings
from ..patcher.device import choose_device, describe
from ..patcher.errors import InputError
from ..patcher.report import table
from ..pipelines.loading import load_pipeline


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


def _cells(result: Generation, path: Path) -> list[str]:
    peak = "" if result.peak_mb is None else f"{result.peak_mb:.0f}"
    times = [f"{result.seconds:.2f}", f"{result.steps_per_second:.2f}"]
    return [result.backend, *times, peak, f"{result.attention_share:.0%}", str(path)]


def _make_room(options: argparse.Namespace) -> Path:
    """Before the job, so that a bad path costs no work."""
    output = Path(options.output)
    files = [Path(name) for name in (options.capture, options.save_plan) if name]
    try:
        for folder in (output, *(file.parent for file in files)):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {error.filename}: {error.strerror}. Choose another.") from None
    for file in files:
        if file.is_dir() or file.resolve() == Path(options.model).resolve():
            raise InputError(f"{file} is a folder or the model itself. Give the name of a new file.")
    return output


def main(options: argparse.Namespace) -> int:
    device = choose_device(options.device)
    routing = {name: getattr(options, name) for name in ("precision", "plan", "strict")}
    routing["fast_steps"] = (options.exact_steps, None)
    if options.error_budget is not None:
        routing["error_budget"] = options.error_budget
    settings.parse(options.backend, **routing)
    job = Job(options.prompt, options.steps, options.seed, options.width, options.height, options.frames)
    output, capture = _make_room(options), Capture() if options.capture else None
    pipe = load_pipeline(options.model, device, options.config)
    with contextlib.closing(_Bars()) as bars:
        stock, patched = compare(pipe, job, [options.backend], capture=capture, progress=bars, **routing)
    assert patched.report is not None and patched.plan is not None
    try:
        paths = stock.save(output / "stock"), patched.save(output / "patched")
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}. Choose another --output.") from None
    if capture:
        capture.save(options.capture)
    if options.save_plan:
        patched.plan.save(options.save_plan)
    if options.json:
        result = {
            "model": options.model,
            "device": describe(device).name,
            "stock": _figures(stock, paths[0]),
            "patched": _figures(patched, paths[1]),
            "speedup": patched.speedup,
            "psnr": patched.psnr,
            "largest_difference": patched.largest_difference,
            "report": patched.report.to_dict(),
        }
        print(json.dumps(result, indent=1))
        return 0
    header = ("attention", "seconds", "steps/s", "peak MB", "attention's share", "saved as")
    print(f"\n{options.model} on {describe(device).name}, {job.steps} steps, seed {job.seed}\n")
    print(table(header, [_cells(stock, paths[0]), _cells(patched, paths[1])]))
    same = all(row.backend == "stock" for row in patched.report.calls)
    print(f"\nSpeed-up: {patched.speedup:.2f}x" + same * " (every call stayed on stock, so this is timing noise)")
    if patched.psnr is None:
        print("Difference: none, the two are identical")
    else:
        print(f"Difference: PSNR {patched.psnr:.1f} dB, at most {255 * patched.largest_difference:.3g} of 255 levels")
    print(f"\n{patched.report}")
    return 0
