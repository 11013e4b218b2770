"""A report's layers and steps as a picture: what ran in each, and with what error. It needs only PIL."""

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
_PANEL, _MARGIN, _TOP, _LINE, _TALLEST, _LONGEST_NAME = 420, 20, 64, 16, 960, 44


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


def heat_map(layers: Sequence[LayerRow], budget: float | None = None) -> Image.Image:
    """Layers run down and steps across. Calls outside the steps, such as a VAE's, show only if there are no others."""
    layers = [row for row in layers if row.step is not None] or layers
    cells: dict[tuple[str, int], list[LayerRow]] = {}
    for row in layers:
        cells.setdefault((row.layer, row.step or 0), []).append(row)
    places = {name: place for place, name in enumerate(dict.fromkeys(row.layer for row in layers))}
    steps = 1 + max((step for _, step in cells), default=0)
    shared = os.path.commonprefix([name[: name.rfind(".") + 1] for name in places]).partition(".")
    labels = [name.removeprefix(shared[0] + shared[1] if shared[1] else "")[-_LONGEST_NAME:] for name in places]
    font, high = ImageFont.load_default(13), max(1, min(22, _TALLEST // max(1, len(places))))
    left = 2 * _MARGIN + round(max(map(font.getlength, labels), default=0))
    bottom, scale = _TOP + high * len(places), budget or max((row.error or 0 for row in layers), default=0) or 1.0
    image = Image.new("RGB", (left + 2 * (_PANEL + _MARGIN), bottom + 3 * _MARGIN), _PAPER)
    pen = ImageDraw.Draw(image)
    if not cells:
        pen.text((_MARGIN, _TOP), "No attention call was reached.", _INK, font, "lm")
        return image
    for place in range(0, len(labels), -(-_LINE // high)):
        pen.text((left - 8, _TOP + high * (place + 0.5)), labels[place], _FAINT, font, "rm")
    sparse = {"sparse: 10% computed": _blend(_SPARSEST, _DENSEST, 0.1), "50%": _blend(_SPARSEST, _DENSEST, 0.5)}
    errors = {"not measured": _NO_ERROR, "0%": _SMALL_ERROR, f"{100 * scale:.3g}%": _LARGE_ERROR}
    legends: dict[str, Mapping[str, str | Colour]] = {"What ran": {**_KINDS, **sparse}, "Error": errors}
    for panel, (title, legend) in enumerate(legends.items()):
        start, wide = left + panel * (_PANEL + _MARGIN), _PANEL / steps
        pen.text((start, _MARGIN), f"{title}, by step", _INK, ImageFont.load_default(16), "lm")
        for step in range(0, steps, -(-30 * steps // _PANEL)) if layers[0].step is not None else ():
            pen.text((start + wide * (step + 0.5), _TOP - 12), str(step + 1), _FAINT, font, "mm")
        for (name, step), rows in cells.items():
            x, y = start + wide * step, _TOP + high * places[name]
            box = x, y, x + max(0, wide - 1 - (wide > 5)), y + high - 1 - (high > 5)
            pen.rectangle(box, error_colour(rows, scale) if panel else route_colour(rows))
        x, y = start, bottom + 3 * _MARGIN // 2
        for text, colour in legend.items():
            pen.rectangle((x, y - 5, x + 10, y + 5), colour)
            pen.text((x + 14, y), text, _FAINT, font, "lm")
            x += 22 + font.getlength(text)
    return image
