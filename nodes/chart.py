"""The benchmark's results, and a report's heat map, as ComfyUI IMAGEs."""

import importlib

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..measure.heat_map import heat_map
from ..measure.results import Comparison
from ..patcher.report import Report

_WIDTH, _TOP, _ROW, _MARGIN, _CAPTION = 1280, 124, 46, 28, 24
_PAPER, _INK, _FAINT = "#1e1f24", "#f0f0f0", "#a8adb7"
_STOCK, _OTHER, _BEST = "#7c828d", "#5b9bd5", "#4cc38a"
_TIME_BARS, _MEMORY_BARS, _DIFFERENCES = (390, 230), (790, 180), 1090  # left edge and longest bar


def draw(result: Comparison) -> Tensor:
    trials, cells = (result.stock, *result.rows), result.cells(("speed-up", "peak MB", "PSNR"))
    image = Image.new("RGB", (_WIDTH, _TOP + _ROW * len(trials) + _MARGIN // 2), _PAPER)
    pen = ImageDraw.Draw(image)

    def write(x: float, y: float, text: str, size: int = 20, colour: str = _INK) -> None:
        pen.text((x, y), text, colour, ImageFont.load_default(size), anchor="lm")

    def bars(left: int, longest: int, heading: str, values: list[float], labels: list[str]) -> None:
        write(left, _TOP - 36, heading, 18, colour=_FAINT)
        for row, (value, label) in enumerate(zip(values, labels, strict=True)):
            y, right = _TOP + row * _ROW, left + longest * value / (max(values) or 1)
            colour = _BEST if trials[row] is result.winner else _OTHER if row else _STOCK
            pen.rectangle((left, y - 14, right, y + 14), colour)
            write(right + 10, y, label)

    write(_MARGIN, 36, result.title, 20)
    times = [f"{trial.seconds:.2f} ({trial.speedup:.2f}x)" for trial in trials]
    bars(*_TIME_BARS, "Seconds (speed against stock)", [trial.seconds for trial in trials], times)
    peaks = [row.get("peak MB", "unknown") for row in cells]
    bars(*_MEMORY_BARS, "Peak MB beyond the weights", [trial.peak_mb or 0 for trial in trials], peaks)
    write(_DIFFERENCES, _TOP - 36, "PSNR against stock", 18, colour=_FAINT)
    for row, trial in enumerate(trials):
        has_won = trial is result.winner
        write(_MARGIN, _TOP + row * _ROW, f"{trial.label}, winner" if has_won else trial.label, 16)
        write(_DIFFERENCES, _TOP + row * _ROW, cells[row].get("PSNR", ""))
    return _as_image(image)


def pictures(result: Comparison) -> Tensor:
    """The frames of the worst picture, with stock's and each setting's side by side under their names."""
    picture, strips = result.pictures[0], []
    for trial in (result.stock, *result.rows):
        pixels = trial.previews[picture].pixels
        caption = Image.new("RGB", (pixels.shape[2], _CAPTION), _PAPER)
        ImageDraw.Draw(caption).text((4, _CAPTION / 2), trial.label, _INK, ImageFont.load_default(14), anchor="lm")
        strips.append(torch.cat([torch.from_numpy(numpy.array(caption)).expand(len(pixels), -1, -1, -1), pixels], 1))
    return torch.cat(strips, 2) / 255


def layers(report: Report | None, budget: float | None) -> Tensor:
    return _as_image(heat_map(report.layers if report else [], budget))


def preview(image: Tensor) -> list[dict[str, str]]:
    """Saves it for the page as Preview Image does."""
    return importlib.import_module("nodes").PreviewImage().save_images(image, "attnswitch")["ui"]["images"]


def _as_image(image: Image.Image) -> Tensor:
    return torch.from_numpy(numpy.array(image))[None] / 255
