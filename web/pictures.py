"""Pictures of a lowered mask, and of a generation."""

import io
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ..measure import media
from ..patcher.call import Call
from ..patcher.masks.layout import Layout, positions
from ..patcher.masks.lowering import lower
from ..patcher.masks.rows import HIDDEN
from .markup import data_url

_CELLS = 300
_LIVE = (13, 148, 136, 255)


class MaskPicture(NamedTuple):
    url: str
    form: str
    skipped: float  # the share of all scores

    def __str__(self) -> str:
        return f"{self.form}, {self.skipped:.0%} skipped" if self.skipped else self.form


class Encoded(NamedTuple):
    """An image or a clip, as data URLs."""

    frames: list[str]  # one by one, since a browser cannot pause an animated image
    file: str  # whole, for saving
    suffix: str


def computed(call: Call, layout: Layout, item: int = 0) -> Tensor:
    """Which scores of a batch item are left after lowering, at evenly spread queries and keys."""
    rows, columns = (_spread(x.shape[2]) for x in (call.q, call.k))
    live = torch.full((len(rows), len(columns)), layout.whole)
    if layout.pattern and call.mask is not None:  # the first head's blocks, which hide just what the mask does
        mask = call.mask.expand(len(call.q), -1, call.q.shape[2], -1)[item, 0][rows][:, columns].cpu()
        live = mask if mask.dtype == torch.bool else mask > HIDDEN
    for block in layout.blocks:
        if block.items.start <= item < block.items.stop:
            queries, keys = (positions(tokens, rows.device).cpu() for tokens in (block.queries, block.keys))
            live |= torch.isin(rows, queries)[:, None] & torch.isin(columns, keys)
    ahead = columns - rows[:, None]
    before, after = call.options.window or (-1, 0 if call.options.causal else -1)
    return live & ((ahead >= -before) | (before < 0)) & ((ahead <= after) | (after < 0))


def _spread(tokens: int) -> Tensor:
    cells = min(tokens, _CELLS)
    return (2 * torch.arange(cells) + 1) * tokens // (2 * cells)


def of_mask(call: Call) -> MaskPicture:
    layout = lower(call)
    live = computed(call, layout)
    pixels = live[..., None] * torch.tensor(_LIVE, dtype=torch.uint8)  # clear where skipped, to suit any theme
    banded = call.options.window or call.options.causal
    share = float(live.float().mean()) if banded else layout.live
    return MaskPicture(png(Image.fromarray(pixels.numpy())), layout.form, 1 - share)


def of_pixels(pixels: Tensor, fps: float) -> Encoded:
    images = media.images(pixels)
    if len(images) == 1:
        return Encoded([url := png(images[0])], url, "png")
    return Encoded([_webp(fps, image) for image in images], _webp(fps, *images), "webp")


def png(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "png")
    return data_url(file.getvalue(), "image/png")


def _webp(fps: float, first: Image.Image, *rest: Image.Image) -> str:
    first.save(
        file := io.BytesIO(), "webp", save_all=bool(rest), append_images=rest, duration=round(1000 / fps), quality=90
    )
    return data_url(file.getvalue(), "image/webp")
