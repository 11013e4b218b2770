"""Writes a comparison to a folder: its plan, its figures, its clips and one page that shows them offline."""

import json
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy
import torch
from torch import Tensor

from ..patcher import files
from ..patcher.errors import InputError
from . import media
from .heat_map import heat_map
from .results import GUIDE, Comparison
from .tradeoff import TEMPLATES, tradeoff_chart


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {error.filename}: {error.strerror}. Choose another.") from None
    return folder


def _write_text(path: Path, text: str) -> Path:
    try:
        files.write(path, text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    return path


def save(result: Comparison, folder: Path, fps: float, with_plan: bool = True) -> Path:
    if not (isinstance(fps, (int, float)) and 0 < fps < math.inf):
        raise InputError(f"fps is {fps!r:.60}. Pass a number of frames a second, such as 16.")
    make_folder(folder / "media")
    if with_plan:
        result.plan.save(folder / "plan.json")
    _write_text(folder / "comparison.json", json.dumps(result.to_dict(), indent=1))

    def written(pixels: Tensor | None, stem: str) -> str | None:
        if pixels is None:
            return None
        name = f"media/{stem}.{'mp4' if len(pixels) > 1 else 'png'}"
        media.write(pixels, folder / name, fps)
        return name

    groups: list[dict[str, Any]] = []
    for seed, item in result.stock.clips:
        shown = [
            {
                "label": trial.label,
                "file": written(clip.pixels, stem := f"seed-{seed}-{item + 1}-setting-{index}"),
                "difference": written(media.heat(clip), f"{stem}-difference"),
                "levels": 255 * clip.largest_difference,
            }
            for index, trial in enumerate((result.stock, *result.rows))
            if (clip := trial.clips.get((seed, item)))
        ]
        groups.append({"seed": seed, "caption": "".join(result.captions[item : item + 1]), "shown": shown})
    reports = []
    for index, trial in enumerate(result.rows, 1):
        if trial.report and trial.report.layers:
            pixels = torch.from_numpy(numpy.array(heat_map(trial.report.layers, trial.error_budget)))[None]
            reports.append((trial, written(pixels, f"setting-{index}-layers")))
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True, trim_blocks=True)
    tradeoff = tradeoff_chart(result.rows) if result.is_a_trade else None
    page = environment.get_template("saved.html")
    text = page.render(
        result=result, guide=GUIDE, groups=groups, reports=reports, tradeoff=tradeoff, with_plan=with_plan
    )
    return _write_text(folder / "index.html", text)
