"""Writes a comparison to a folder: its plans, its figures, its clips and one page that shows them offline."""

import itertools
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import numpy
import torch
from torch import Tensor

from ..patcher import files
from ..patcher.errors import InputError
from . import media
from .candidates import plan_file_name
from .heat_map import heat_map
from .results import GUIDE, Comparison
from .tradeoff import TEMPLATES, tradeoff_chart
from .trials import Picture, Trial

NAMES = ("index.html", "comparison.json", "plan.json", "plan-*.json", "media")  # all that `save` writes


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {error.filename}: {error.strerror}. Choose another.") from None
    return folder


def unused_folder(folder: Path, names: Iterable[str]) -> Path:
    """The folder if it has none of these names or patterns, and else a new one inside it, such as run-2."""
    if not any(next(folder.glob(name), None) for name in names):
        return folder
    return next(path for number in itertools.count(2) if not (path := folder / f"run-{number}").exists())


def write(path: Path, text: str | bytes) -> Path:
    try:
        files.write(path, text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    return path


def keep_line(plan: Path) -> str:
    """It works from any folder."""
    return f"attnswitch.patch(pipe, plan={plan.resolve().as_posix()!r})"


class _Files:
    """Writes what the page shows, and gives each file's address on the page."""

    def __init__(self, result: Comparison, folder: Path, fps: float) -> None:
        self.result, self.folder, self.fps = result, folder, fps

    def picture(self, pixels: Tensor | None, stem: str) -> str | None:
        if pixels is None:
            return None
        name = f"media/{stem}.{'mp4' if len(pixels) > 1 else 'png'}"
        media.write(pixels, self.folder / name, self.fps)
        return name

    def card(self, number: int, trial: Trial, picture: Picture) -> dict[str, Any]:
        preview, stem = trial.previews[picture], f"seed-{picture[0]}-{picture[1] + 1}-setting-{number}"
        if preview.audio is not None:
            write(self.folder / f"media/{stem}.wav", media.wav(preview.audio, self.result.sample_rate))
        return {
            "trial": trial,
            "file": self.picture(preview.pixels, stem),
            "audio": None if preview.audio is None else f"media/{stem}.wav",
            "difference": self.picture(media.heat(preview), f"{stem}-difference"),
            "levels": 255 * preview.quality.largest_difference,
            "caption": trial.caption(picture),
            "keep": trial.plan and keep_line(self.folder / plan_file_name(trial.label)),
        }

    def group(self, picture: Picture) -> dict[str, Any]:
        trials = enumerate((self.result.stock, *self.result.rows))
        return {
            "seed": picture[0],
            "prompt": "".join(self.result.captions[picture[1] : picture[1] + 1]),
            "cards": [self.card(number, trial, picture) for number, trial in trials if picture in trial.previews],
        }

    def heat_map(self, number: int, trial: Trial) -> str | None:
        image = heat_map(trial.report.layers if trial.report else [], trial.error_budget)
        return self.picture(torch.from_numpy(numpy.array(image))[None], f"setting-{number}-layers")


def save(result: Comparison, folder: Path, fps: float) -> Path:
    if not (isinstance(fps, (int, float)) and 0 < fps < math.inf):
        raise InputError(f"fps is {fps!r:.60}. Pass a number of frames a second, such as 16.")
    make_folder(folder / "media")
    result.plan.save(folder / "plan.json")
    for trial in result.rows:
        if trial.plan:
            trial.plan.save(folder / plan_file_name(trial.label))
    write(folder / "comparison.json", json.dumps(result.to_dict(), indent=1))
    written = _Files(result, folder, fps)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True, trim_blocks=True)
    text = environment.get_template("saved.html").render(
        result=result,
        guide=GUIDE,
        groups=[written.group(picture) for picture in result.pictures],
        reports=[(trial, written.heat_map(number, trial)) for number, trial in enumerate(result.rows, 1)],
        tradeoff=tradeoff_chart(result.rows, result.winner) if result.is_a_trade else None,
        keep=keep_line(folder / "plan.json"),
    )
    return write(folder / "index.html", text)
