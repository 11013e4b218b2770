"""`attnswitch run`."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..bench.capture import Capture
from ..bench.generation import Job, compare
from ..comparison import media, patched, saving
from ..comparison.results import GUIDE, Comparison
from ..comparison.runner import Progress, check_request
from ..comparison.trials import Trial
from ..patcher.device import choose_device, describe
from ..patcher.errors import AttnSwitchError, InputError
from ..patcher.reasons import COMMAND_LINE
from ..patcher.report import wrapped
from ..pipelines.extras import open_image
from ..pipelines.loading import load_pipeline
from . import outputs
from .options import places, unused_option_notes

_OTHER_FORMATS = (".mov", ".mkv", ".webm", ".avi", ".m4v", ".wmv", ".apng", ".avif", ".bmp", ".exr", ".tif", ".tiff")
_WORDING = COMMAND_LINE._replace(measure="The speed-up above is that of the whole run")


class _Bars:
    """One for each generation."""

    bar: Any = None
    _shown: object = None

    def __call__(self, progress: Progress) -> None:
        if (progress.done, progress.seed) != self._shown:
            self.close()
            self.bar, self._shown = tqdm(desc=str(progress), unit="step"), (progress.done, progress.seed)
        self.bar.total = progress.steps
        self.bar.update(progress.step - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def _is_a_file(output: Path) -> bool:
    return output.suffix.lower() in media.SUFFIXES and not output.is_dir()


def _stock_beside(output: Path) -> Path:
    return output.with_stem(f"{output.stem}-stock")


def _make_room(options: argparse.Namespace, output: Path) -> None:
    """Makes the folders and checks the names before the job, so that a bad path costs no work."""
    files = {"--capture": options.capture, "--save-plan": options.save_plan}
    if _is_a_file(output):
        files |= {"--output": output, "--output, for stock's result": _stock_beside(output)}
    elif output.suffix.lower() in _OTHER_FORMATS and not (output.is_dir() or options.output.endswith(("/", "\\"))):
        raise InputError(f"Cannot write {output.suffix} files. End --output with one of {', '.join(media.SUFFIXES)}.")
    else:
        saving.make_folder(output)
    outputs.prepare(files, {"the model itself": options.model, "--plan": options.plan, "--image": options.image})


def _save(result: Comparison, output: Path, fps: float) -> dict[str, Path]:
    """The first seed's first result on each setting, by label. One file gets the setting that the headline names."""
    is_clip = len(next(iter(result.stock.clips.values())).pixels) > 1
    if _is_a_file(output):
        if is_clip and output.suffix.lower() in (".jpg", ".jpeg"):
            output = output.with_suffix(".mp4")
        paths = {result.stock: _stock_beside(output), result.shown or result.rows[-1]: output}
    else:
        suffix, paths = ".webp" if is_clip else ".png", {}
        for trial in (result.stock, *result.rows):
            paths[trial] = output / f"{_stem(trial, result)}{suffix}"
    return {t.label: media.write(next(iter(t.clips.values())).pixels, path, fps) for t, path in paths.items()}


def _stem(trial: Trial, result: Comparison) -> str:
    if trial.settings is None or len(result.rows) == 1:
        return "patched" if trial.settings else "stock"
    has_budget = trial.error_budget and trial.sparse == any(other.sparse for other in result.rows)
    return f"patched-{trial.error_budget:g}" if has_budget else f"patched-{trial.settings.precision}"


def _figures(trial: Trial, result: Comparison, options: argparse.Namespace, paths: dict[str, Path]) -> dict[str, Any]:
    return {
        "image": str(paths[trial.label]) if trial.label in paths else None,
        "backend": options.backend if trial.settings else "stock",
        "seconds": trial.seconds,
        "steps_per_second": options.steps * len(result.captions) / trial.seconds,
        "peak_mb": trial.peak_mb,
        "attention_share": (trial.report and trial.report.attention_share) or result.attention_share,
    }


def _as_json(result: Comparison, options: argparse.Namespace, paths: dict[str, Path]) -> dict[str, Any]:
    each = [
        trial.to_dict()
        | {"patched": _figures(trial, result, options, paths), "psnr": None if trial.identical else trial.psnr}
        for trial in result.rows
    ]
    figures = {"budgets": each} if len(each) > 1 else each[0]
    return {**result.to_dict(), **figures, "stock": _figures(result.stock, result, options, paths)}


def _print(result: Comparison) -> None:
    trial = result.shown or result.rows[-1]
    print(*map(wrapped, result.headline), "", result.table(), "", sep="\n")
    if len(result.rows) == 1:
        print(f"Speed-up: {trial.speedup:.2f}x" + f" ({trial.caveat})" * bool(trial.caveat))
        levels = f"PSNR {trial.psnr:.1f} dB, at most {255 * trial.largest_difference:.3g} of 255 levels"
        print("Difference:", "none, the two are identical" if trial.identical else levels)
    print(*map(wrapped, [GUIDE, *result.remarks()]), sep="\n")
    if trial.report:  # the headline has the next step
        trial.report.verdict[-1:] = [line for line in trial.report.verdict[-1:] if line not in result.headline]
        print(f"\nWhat ran with {trial.label}:\n{trial.report}")


def main(options: argparse.Namespace) -> int:
    device, output, budgets = choose_device(options.device), Path(options.output), options.error_budget
    routing = {name: getattr(options, name) for name in ("precision", "plan", "strict")} | places(options)
    check_request(options.seed or [0], options.min_psnr)
    if options.min_psnr:
        candidates, search = patched.to_choose_from([options.backend], budgets, **routing)
    else:
        candidates, search = patched.labelled([options.backend], budgets, **routing), None
        if len(candidates) > 1 and options.save_plan:
            raise InputError("A plan holds one setting. Give one error budget with --save-plan, or add --min-psnr.")
    job = Job(
        options.prompt or (), options.steps, options.seed or [0], options.width, options.height, options.frames,
        options.negative_prompt, options.guidance_scale, options.image and open_image(options.image),
    )  # fmt: skip
    job.check()
    _make_room(options, output)
    files = (names or () for names in (options.transformer, options.lora, options.low_noise_lora))
    pipe = load_pipeline(options.model, device, options.config, *files)
    capture = Capture() if options.capture else None
    with contextlib.closing(_Bars()) as bars:
        result = compare(
            pipe, job, candidates, search=search, min_psnr=options.min_psnr, capture=capture, wording=_WORDING,
            progress=bars,
        )  # fmt: skip
    if capture:
        capture.save(options.capture)
    if not result.rows:
        raise AttnSwitchError(f"{' '.join(result.remarks())} Choose another backend, or exact precision.")
    result.title = options.model
    result.notes += [] if options.min_psnr else unused_option_notes(options)
    paths = _save(result, output, result.fps)
    with_plan = bool(options.min_psnr) and not outputs.same_file(options.plan, output / "plan.json")
    page = None if _is_a_file(output) else saving.save(result, output, result.fps, with_plan)
    if options.save_plan and (plan := result.plan if options.min_psnr else result.rows[0].plan):
        outputs.save_plan(plan, options.save_plan, options.plan)
    if options.json:
        about = {"model": options.model, "device": describe(device).name, "page": page and str(page)}
        print(json.dumps(about | _as_json(result, options, paths), indent=1))
        return 0
    seeds = f"seed{'s' * (len(result.seeds) > 1)} {', '.join(map(str, result.seeds))}"
    print(f"\n{options.model} on {describe(device).name}, {job.steps} steps, {seeds}\n")
    _print(result)
    print(f"\nSaved: {', '.join(map(str, paths.values()))}" + f"\nTo see them side by side, open {page}" * bool(page))
    return 0
