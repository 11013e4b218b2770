"""How far a clip and its audio are from stock's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..installer import commands
from ..patcher.errors import InputError
from .outputs import Output

IDENTICAL = 200.0  # dB. PSNR is capped here, so that it is always a number. One float32 bit in a clip stays below.


class Quality(NamedTuple):
    psnr: float = IDENTICAL
    worst_frame_psnr: float = IDENTICAL
    ssim: float | None = None
    flicker: float | None = None  # the mean change between frames, over stock's
    contrast: float | None = None  # the standard deviation, over stock's
    largest_difference: float = 0.0  # as a share of the range
    relative_error: float = 0.0
    audio_psnr: float | None = None  # against the loudest sample of stock's

    @property
    def lowest_psnr(self) -> float:
        return self.psnr if self.audio_psnr is None else min(self.psnr, self.audio_psnr)

    def worst(self, other: "Quality") -> "Quality":
        def ratio(*both: float | None) -> float | None:
            return max((value for value in both if value is not None), key=lambda value: abs(value - 1), default=None)

        return Quality(
            psnr=min(self.psnr, other.psnr),
            worst_frame_psnr=min(self.worst_frame_psnr, other.worst_frame_psnr),
            ssim=ratio(self.ssim, other.ssim),
            flicker=ratio(self.flicker, other.flicker),
            contrast=ratio(self.contrast, other.contrast),
            largest_difference=max(self.largest_difference, other.largest_difference),
            relative_error=max(self.relative_error, other.relative_error),
            audio_psnr=min((each.audio_psnr for each in (self, other) if each.audio_psnr is not None), default=None),
        )


class Preview(NamedTuple):
    """What is kept of an output to show it, in 8 bits, since a clip in float32 can take a gigabyte."""

    pixels: Tensor  # [frames, height, width, 3]
    difference: Tensor | None  # [frames, height, width], 255 at the largest; None where identical
    audio: Tensor | None
    quality: Quality


def decibels(psnr: float) -> str:
    return "identical" if psnr == IDENTICAL else f"{psnr:.1f} dB"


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


def _psnr(square: float, span: float) -> float:
    return min(10 * math.log10(span**2 / square), IDENTICAL - 1) if square else IDENTICAL


def _ssim(clip: Tensor, stock: Tensor, span: float) -> float | None:
    from skimage.metrics import structural_similarity

    if min(stock.shape[1:3]) < 7:  # its window
        return None
    frames = zip(clip.numpy(), stock.numpy(), strict=True)
    return sum(float(structural_similarity(*pair, data_range=span, channel_axis=-1)) for pair in frames) / len(clip)


def _motion(clip: Tensor) -> float:
    return sum(float((later - frame).abs().mean()) for frame, later in zip(clip, clip[1:], strict=False))


def measure(output: Output, stock: Output, ssim: bool = True) -> Quality:
    audio_psnr = None
    if output.audio is not None and stock.audio is not None:
        square = float((output.audio.double() - stock.audio).square().mean())
        audio_psnr = _psnr(square, float(stock.audio.abs().max()) or 1.0)
    if output.clip is None or stock.clip is None:
        return Quality(psnr=IDENTICAL if audio_psnr is None else audio_psnr, audio_psnr=audio_psnr)
    return _of_clip(output.clip, stock.clip, ssim)._replace(audio_psnr=audio_psnr)


def _of_clip(clip: Tensor, stock: Tensor, ssim: bool) -> Quality:
    """A frame at a time, to need little memory."""
    span, squares, largest = _range(stock)[1], [], 0.0
    for frame, theirs in zip(clip, stock, strict=True):
        gap = (frame - theirs).double().abs()
        squares.append(float(gap.square().mean()))
        largest = max(largest, float(gap.max()))
    square, motion, spread = sum(squares) / len(squares), _motion(stock), float(stock.std(correction=0))
    return Quality(
        psnr=_psnr(square, span),
        worst_frame_psnr=_psnr(max(squares), span),
        ssim=(_ssim(clip, stock, span) if largest else 1.0) if ssim else None,
        flicker=_motion(clip) / motion if motion else None,
        contrast=float(clip.std(correction=0)) / spread if spread else None,
        largest_difference=largest / span,
        relative_error=math.sqrt(square * stock.numel()) / (float(stock.norm()) or 1.0),
    )


def _picture_of(output: Output) -> Tensor:
    """Audio alone is drawn as its loudness along time."""
    if output.clip is not None:
        return output.clip
    assert output.audio is not None
    loudness = torch.nn.functional.adaptive_max_pool1d(output.audio.abs().mean(0)[None], 512)
    return (torch.linspace(-1, 1, 128).abs()[:, None] <= loudness).float()[None, ..., None]


def preview(output: Output, stock: Output, quality: Quality) -> Preview:
    clip, theirs, largest = _picture_of(output), _picture_of(stock), quality.largest_difference
    low, span = _range(theirs)
    colours = clip[..., :3] if clip.shape[-1] >= 3 else clip[..., :1].expand(-1, -1, -1, 3)
    pixels = torch.stack([((frame - low) * (255 / span)).round().clamp(0, 255).byte() for frame in colours])
    gaps = ((frame - other).abs().amax(-1) / span for frame, other in zip(clip, theirs, strict=True))
    heat = torch.stack([(gap / largest * 255).round().clamp(max=255).byte() for gap in gaps]) if largest else None
    return Preview(pixels, heat, None if stock.is_latent() else output.audio, quality)
