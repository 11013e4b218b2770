"""`attnswitch run`."""

import argparse
import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..measure import media, page
from ..measure.candidates import Candidates, settings_to_try
from ..measure.capture import Capture
from ..measure.job import Job, compare_job
from ..measure.loading import Parts, load_pipeline
from ..measure.results import Comparison
from ..measure.runner import Progress, check_request
from ..measure.trials import Trial
from ..measure.user_files import open_image
from ..patcher.device import choose_device, describe
from ..patcher.errors import AttnSwitchError, InputError
from ..patcher.reasons import COMMAND_LINE
from ..patcher.report import wrapped
from . import outputs
from .options import exact_parts, unused_option_notes

_OTHER_FORMATS = (".mov", ".mkv", ".webm", ".avi", ".m4v", ".wmv", ".apng", ".avif", ".bmp", ".exr", ".tif", ".tiff")
_NAMES = (*page.NAMES, "stock.*", "patched.*", "patched-*")  # all that a run writes to its folder
_BAR = "{desc} {percentage:3.0f}%|{bar:20}| step {n} of {total}"


class _Bars:
    """One for each generation, from when its number of steps is known."""

    bar: Any = None
    _shown: object = None

    def __call__(self, progress: Progress) -> None:
        if not progress.steps:
            return
        if (generation := (progress.done, progress.seed, progress.label)) != self._shown:
            self.close()
            self.bar, self._shown = tqdm(desc=str(progress), total=progress.steps, bar_format=_BAR), generation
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
        page.make_folder(output)
    outputs.prepare(files, {"the model itself": options.model, "--plan": options.plan, "--image": options.image})


def _asked_rows(result: Comparison) -> list[Trial]:
    """Without the `fast` row that stands beside several sparse ones."""
    return [trial for trial in result.rows if trial.sparse and not result.min_psnr] or result.rows


def _write(result: Comparison, paths: dict[Trial, Path]) -> dict[Trial, Path]:
    """The first seed's first result on each setting. Where its format has no sound, a WAV file stands beside it."""
    for trial, path in paths.items():
        preview = next(iter(trial.previews.values()))
        sound = None if preview.audio is None else media.wav(preview.audio, result.sample_rate)
        media.write(preview.pixels, path, result.fps, sound)
        if sound and path.suffix.lower() != ".mp4":
            page.write(path.with_suffix(".wav"), sound)
    return paths


def _save_as_files(result: Comparison, output: Path) -> dict[Trial, Path]:
    """Stock's result, and the winner's or else the first setting's. Where the name is taken, they get a number."""
    if len(next(iter(result.stock.previews.values())).pixels) > 1 and output.suffix.lower() in (".jpg", ".jpeg"):
        output = output.with_suffix(".mp4")
    numbered = (output.with_stem(f"{output.stem}-{number}") for number in itertools.count(2))
    for path in itertools.chain([output], numbered):
        paths = {result.stock: _stock_beside(path), result.winner or _asked_rows(result)[0]: path}
        if not any(own.exists() or own.with_suffix(".wav").exists() for own in paths.values()):
            break
    return _write(result, paths)


def _save_in_folder(result: Comparison, folder: Path) -> dict[Trial, Path]:
    first, asked = next(iter(result.stock.previews.values())), _asked_rows(result)
    suffix = ".png" if len(first.pixels) == 1 else ".webp" if first.audio is None else ".mp4"
    paths = {result.stock: folder / f"stock{suffix}"}
    for trial in result.rows:
        assert trial.settings is not None
        has_budget = trial.error_budget and trial.sparse == any(other.sparse for other in result.rows)
        stem = f"patched-{trial.error_budget:g}" if has_budget else f"patched-{trial.settings.precision}"
        if folder / f"{stem}{suffix}" in paths.values():
            stem += "-first-step-dense"
        paths[trial] = folder / f"{'patched' if asked == [trial] else stem}{suffix}"
    return _write(result, paths)


def _figures(trial: Trial, result: Comparison, options: argparse.Namespace, paths: dict[Trial, Path]) -> dict[str, Any]:
    return {
        "image": str(paths[trial]) if trial in paths else None,
        "backend": options.backend if trial.settings else "stock",
        "seconds": trial.seconds,
        "steps_per_second": options.steps * len(result.captions) / trial.seconds,
        "peak_mb": trial.peak_mb,
        "attention_share": (trial.report and trial.report.attention_share) or result.attention_share,
    }


def _as_json(result: Comparison, options: argparse.Namespace, paths: dict[Trial, Path]) -> dict[str, Any]:
    each = [
        trial.to_dict()
        | {"patched": _figures(trial, result, options, paths), "psnr": None if trial.identical else trial.psnr}
        for trial in _asked_rows(result)
    ]
    figures = {"budgets": each} if len(each) > 1 else each[0]
    return {**result.to_dict(), **figures, "stock": _figures(result.stock, result, options, paths)}


def _candidates(options: argparse.Namespace) -> Candidates:
    budgets, given = options.error_budget, exact_parts(options)
    if budgets and len(budgets) == 1 and not options.min_psnr:
        given["error_budget"] = budgets[0]
        budgets = None
    candidates = settings_to_try(
        [options.backend],
        budgets,
        search=bool(options.min_psnr),
        dense_first_step=options.dense_first_step,
        precision=options.precision or ("sparse" if options.min_psnr else None),
        plan=options.plan,
        strict=options.strict,
        **given,
    )
    if len(candidates.fixed) > 1 and options.save_plan and not options.min_psnr:
        raise InputError("A plan holds one setting. Give one error budget with --save-plan, or add --min-psnr.")
    return candidates


def _compare(options: argparse.Namespace, output: Path) -> Comparison:
    check_request(options.seed or [0], options.min_psnr)
    device, candidates = choose_device(options.device), _candidates(options)
    job = Job(
        prompts=options.prompt or (),
        steps=options.steps,
        seeds=options.seed or [0],
        width=options.width,
        height=options.height,
        frames=options.frames,
        negative_prompt=options.negative_prompt,
        guidance_scale=options.guidance_scale,
        image=options.image and open_image(options.image),
    )
    job.check()
    _make_room(options, output)
    parts = Parts(
        config=options.config,
        transformers=tuple(options.transformer or ()),
        loras=tuple(options.lora or ()),
        low_noise_loras=tuple(options.low_noise_lora or ()),
        scheduler=options.scheduler,
        shift=options.shift,
        from_picture=bool(options.image),
    )
    pipe, notes = load_pipeline(options.model, device, parts, COMMAND_LINE)
    capture = Capture() if options.capture else None
    with contextlib.closing(_Bars()) as bars:
        result = compare_job(pipe, job, candidates, min_psnr=options.min_psnr, capture=capture, progress=bars)
    if capture:
        capture.save(options.capture)
    if not result.rows:
        raise AttnSwitchError(f"{' '.join(result.remarks())} Choose another backend, or exact precision.")
    result.title = options.model
    result.notes += notes if options.min_psnr else notes + unused_option_notes(options)
    return result


def main(options: argparse.Namespace) -> int:
    output = Path(options.output)
    result, index = _compare(options, output), None
    if options.save_plan and (plan := result.plan if options.min_psnr else result.rows[0].plan):
        plan.save(options.save_plan)  # first, so that the page takes none of its names
    if _is_a_file(output):
        paths = _save_as_files(result, output)
    else:
        folder = page.unused_folder(output, _NAMES)
        index, paths = page.save(result, folder, result.fps), _save_in_folder(result, folder)
    device = describe(choose_device(options.device)).name
    if options.json:
        about = {"model": options.model, "device": device, "page": index and str(index)}
        print(json.dumps(about | _as_json(result, options, paths), indent=1))
        return 0
    print(f"\n{options.model} on {device}\n\n{result.table()}\n")
    print(*map(wrapped, [*result.headline, *result.remarks(), *result.report_notes()]), sep="\n")
    if index:
        print(f"\nThe pictures, what ran and a plan for each setting are on this page: {index}")
    else:
        print(f"\nSaved: {', '.join(f'{path} ({trial.label})' for trial, path in paths.items())}")
    return 0
