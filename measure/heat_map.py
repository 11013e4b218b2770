"""A report's layers and steps as a picture: what ran in each, and with what error. It needs only PIL."""

import math
import os
from collections.abc import Mapping, Sequence

from PIL import Image, ImageColor, ImageDraw, ImageFont

from ..patcher.report import LayerRow
from ..patcher.route import STOCK
from ..patcher.verdict import approximations

Colour = tuple[int, ...]
_PAPER, _INK, _FAINT, _NO_ERROR = "#1e1f24", "#f0f0f0", "#a8adb7", "#33353d"
_KINDS = {STOCK: "#666b75", "exact": "#5b9bd5", "approximate": "#e0a83c"}
_SPARSEST, _DENSEST, _SMALL_ERROR, _LARGE_ERROR = "#b9f6d3", "#14794b", "#4a3038", "#ff6b57"
_WIDTH, _LEFT, _MARGIN, _LINE, _TALLEST_PANEL = 880, 64, 12, 20, 150


def _blend(start: str, end: str, share: float) -> Colour:
    pairs = zip(ImageColor.getrgb(start), ImageColor.getrgb(end), strict=True)
    return tuple(round(first + (last - first) * min(1.0, share)) for first, last in pairs)


def route_colour(rows: Sequence[LayerRow]) -> Colour:
    """Of the loosest route that ran in one layer and step."""
    if densities := [row.density for row in rows if row.density is not None]:
        return _blend(_SPARSEST, _DENSEST, sum(densities) / len(densities))
    if any(approximations(row.route) or row.error is not None for row in rows):
        return ImageColor.getrgb(_KINDS["approximate"])
    return ImageColor.getrgb(_KINDS[STOCK if all(row.route == STOCK for row in rows) else "exact"])


def error_colour(rows: Sequence[LayerRow], scale: float) -> Colour:
    errors = [row.error for row in rows if row.error is not None]
    return _blend(_SMALL_ERROR, _LARGE_ERROR, max(errors) / scale) if errors else ImageColor.getrgb(_NO_ERROR)


def _draw_legend(pen: ImageDraw.ImageDraw, top: float, title: str, legend: Mapping[str, str | Colour]) -> None:
    font, left = ImageFont.load_default(13), _LEFT + 90.0
    pen.text((_LEFT, top + _LINE / 2), title, _INK, ImageFont.load_default(15), "lm")
    for text, colour in legend.items():
        pen.rectangle((left, top + 5, left + 10, top + 15), colour)
        pen.text((left + 14, top + _LINE / 2), text, _FAINT, font, "lm")
        left += 28 + font.getlength(text)


def _draw_names(pen: ImageDraw.ImageDraw, top: float, names: Sequence[str], cell_width: float) -> None:
    """As many as fit, each starting under its column."""
    font, free_from = ImageFont.load_default(13), 0.0
    model, dot, _ = os.path.commonprefix([name[: name.rfind(".") + 1] for name in names]).partition(".")
    for column, name in enumerate(names):
        left, label = _LEFT + column * cell_width, name.removeprefix(model + dot) if name.count(".") > 2 else name
        if left >= free_from and (not column or left + font.getlength(label) < _WIDTH):
            pen.line((left, top, left, top + _LINE - 4), _FAINT)
            pen.text((left + 4, top + _LINE / 2), label, _FAINT, font, "lm")
            free_from = left + font.getlength(label) + 16


def heat_map(layers: Sequence[LayerRow], budget: float | None = None) -> Image.Image:
    """Layers run across and steps down. Calls outside the steps, such as a VAE's, show only if there are no others."""
    layers = [row for row in layers if row.step is not None] or layers
    cells: dict[tuple[str, int], list[LayerRow]] = {}
    for row in layers:
        cells.setdefault((row.layer, row.step or 0), []).append(row)
    columns = {name: column for column, name in enumerate(dict.fromkeys(row.layer for row in layers))}
    steps = 1 + max((step for _, step in cells), default=0)
    wide, high = (_WIDTH - _LEFT - _MARGIN) / max(1, len(columns)), min(_LINE, _TALLEST_PANEL / steps)
    panel_height = _MARGIN + _LINE + 4 + steps * high
    image = Image.new("RGB", (_WIDTH, round(2 * panel_height) + _LINE + _MARGIN), _PAPER)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(13)
    if not cells:
        pen.text((_MARGIN, 2 * _LINE), "No attention call was reached.", _INK, font, "lm")
        return image
    scale = budget or max(row.error or 0 for row in layers) or 1.0
    sparse = {"sparse: 10% computed": _blend(_SPARSEST, _DENSEST, 0.1), "50%": _blend(_SPARSEST, _DENSEST, 0.5)}
    errors = {"not measured": _NO_ERROR, "0%": _SMALL_ERROR, f"{100 * scale:.3g}%": _LARGE_ERROR}
    legends: dict[str, Mapping[str, str | Colour]] = {"What ran": {**_KINDS, **sparse}, "Error": errors}
    for panel, (title, legend) in enumerate(legends.items()):
        _draw_legend(pen, _MARGIN + panel * panel_height, title, legend)
        top = (panel + 1) * panel_height - steps * high
        for step in range(0, steps, math.ceil(15 / high)) if layers[0].step is not None else ():
            pen.text((_LEFT - 6, top + high * (step + 0.5)), f"step {step + 1}", _FAINT, font, "rm")
        for (name, step), rows in cells.items():
            x, y = _LEFT + wide * columns[name], top + high * step
            box = x, y, x + max(0, wide - 1 - (wide > 5)), y + max(0, high - 1 - (high > 5))
            pen.rectangle(box, error_colour(rows, scale) if panel else route_colour(rows))
    _draw_names(pen, 2 * panel_height + 2, list(columns), wide)
    return image
