"""How far a clip is from stock's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..installer import commands
from ..patcher.errors import InputError

IDENTICAL = 200.0  # dB. PSNR is capped here, so that it is always a number. One float32 bit in a clip stays below.


class Quality(NamedTuple):
    psnr: float = IDENTICAL
    worst_frame_psnr: float = IDENTICAL
    ssim: float | None = None
    flicker: float | None = None  # the mean change between frames, over stock's
    contrast: float | None = None  # the standard deviation, over stock's
    largest_difference: float = 0.0  # as a share of the range
    relative_error: float = 0.0

    def worst(self, other: "Quality") -> "Quality":
        def ratio(*both: float | None) -> float | None:
            return max((value for value in both if value is not None), key=lambda value: abs(value - 1), default=None)

        return Quality(
            min(self.psnr, other.psnr),
            min(self.worst_frame_psnr, other.worst_frame_psnr),
            ratio(self.ssim, other.ssim),
            ratio(self.flicker, other.flicker),
            ratio(self.contrast, other.contrast),
            max(self.largest_difference, other.largest_difference),
            max(self.relative_error, other.relative_error),
        )


class Clip(NamedTuple):
    """What is kept to show, in 8 bits, since a clip in float32 can take a gigabyte."""

    pixels: Tensor  # [frames, height, width, 3]
    difference: Tensor | None = None  # [frames, height, width], 255 at the largest; None where identical
    largest_difference: float = 0.0


def require_ssim() -> None:
    """Before any generation, so that none is wasted."""
    try:
        import skimage.metrics  # noqa: F401
    except ImportError:
        raise InputError(f"Comparing needs scikit-image. Run: {commands.here().install_extra('compare')}") from None


def _range(stock: Tensor) -> tuple[float, float]:
    """The lowest value and the span: a picture's, or for other values such as a latent's, stock's own."""
    low, high = map(float, stock.aminmax())
    return (0.0, 1.0) if 0 <= low <= high <= 1 else (low, high - low or 1.0)


def _decibels(square: float, span: float) -> float:
    return min(10 * math.log10(span**2 / square), IDENTICAL - 1) if square else IDENTICAL


def _ssim(clip: Tensor, stock: Tensor, span: float) -> float | None:
    from skimage.metrics import structural_similarity

    if min(stock.shape[1:3]) < 7:  # its window
        return None
    frames = zip(clip.numpy(), stock.numpy(), strict=True)
    return sum(float(structural_similarity(*pair, data_range=span, channel_axis=-1)) for pair in frames) / len(clip)


def _motion(clip: Tensor) -> float:
    return sum(float((later - frame).abs().mean()) for frame, later in zip(clip, clip[1:], strict=False))


def measure(clip: Tensor, stock: Tensor, ssim: bool = True) -> Quality:
    """A frame at a time, to need little memory."""
    span, squares, largest = _range(stock)[1], [], 0.0
    for frame, theirs in zip(clip, stock, strict=True):
        gap = (frame - theirs).double().abs()
        squares.append(float(gap.square().mean()))
        largest = max(largest, float(gap.max()))
    square, motion, spread = sum(squares) / len(squares), _motion(stock), float(stock.std(correction=0))
    return Quality(
        _decibels(square, span),
        _decibels(max(squares), span),
        (_ssim(clip, stock, span) if largest else 1.0) if ssim else None,
        _motion(clip) / motion if motion else None,
        float(clip.std(correction=0)) / spread if spread else None,
        largest / span,
        math.sqrt(square * stock.numel()) / (float(stock.norm()) or 1.0),
    )


def to_show(clip: Tensor, stock: Tensor, largest_difference: float = 0.0) -> Clip:
    low, span = _range(stock)
    colours = clip[..., :3] if clip.shape[-1] >= 3 else clip[..., :1].expand(-1, -1, -1, 3)
    pixels = torch.stack([((frame - low) * (255 / span)).round().clamp(0, 255).byte() for frame in colours])
    if not largest_difference:
        return Clip(pixels)
    gaps = ((frame - theirs).abs().amax(-1) / span for frame, theirs in zip(clip, stock, strict=True))
    heat = torch.stack([(gap / largest_difference * 255).round().clamp(max=255).byte() for gap in gaps])
    return Clip(pixels, heat, largest_difference)
