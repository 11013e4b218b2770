"""The benchmark's results, and a report's heat map, as ComfyUI IMAGEs."""

import importlib

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..comparison.heat_map import heat_map
from ..patcher.report import Report
from .benchmark import Outcome, difference, megabytes

_WIDTH, _TOP, _ROW, _MARGIN = 1280, 124, 46, 28
_PAPER, _INK, _FAINT = "#1e1f24", "#f0f0f0", "#a8adb7"
_STOCK, _OTHER, _BEST = "#7c828d", "#5b9bd5", "#4cc38a"
_TIME_BARS, _MEMORY_BARS, _DIFFERENCES = (170, 330), (690, 260), 1066  # left edge and longest bar


def draw(outcome: Outcome) -> Tensor:
    results = outcome.results
    image = Image.new("RGB", (_WIDTH, _TOP + _ROW * len(results) + _MARGIN // 2), _PAPER)
    pen = ImageDraw.Draw(image)

    def write(x: float, y: float, text: str, size: int = 20, colour: str = _INK) -> None:
        pen.text((x, y), text, colour, ImageFont.load_default(size), anchor="lm")

    def bars(left: int, longest: int, heading: str, values: list[float], labels: list[str]) -> None:
        write(left, _TOP - 36, heading, 18, _FAINT)
        for row, (value, label) in enumerate(zip(values, labels, strict=True)):
            y, right = _TOP + row * _ROW, left + longest * value / (max(values) or 1)
            colour = _BEST if value == min(values) < values[0] else _OTHER if row else _STOCK
            pen.rectangle((left, y - 14, right, y + 14), colour)
            write(right + 10, y, label)

    write(_MARGIN, 36, outcome.title, 20)
    times = [f"{result.seconds:.3f} ({result.speedup:.2f}x)" for result in results]
    bars(*_TIME_BARS, "Seconds a step (speed against stock)", [r.seconds for r in results], times)
    bars(*_MEMORY_BARS, "Peak MB beyond the weights", [r.peak_mb or 0 for r in results], [*map(megabytes, results)])
    write(_DIFFERENCES, _TOP - 36, "Difference from stock", 18, _FAINT)
    for row, result in enumerate(results):
        write(_MARGIN, _TOP + row * _ROW, result.name)
        write(_DIFFERENCES, _TOP + row * _ROW, difference(result))
    return _as_image(image)


def layers(report: Report | None, budget: float | None) -> Tensor:
    return _as_image(heat_map(report.layers if report else [], budget))


def preview(image: Tensor) -> list[dict[str, str]]:
    """Saves it for the page as Preview Image does."""
    return importlib.import_module("nodes").PreviewImage().save_images(image, "attnswitch")["ui"]["images"]


def _as_image(image: Image.Image) -> Tensor:
    return torch.from_numpy(numpy.array(image))[None] / 255
