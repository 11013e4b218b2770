"""Writes a clip as a picture or a video."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..patcher import files
from ..patcher.errors import InputError
from .quality import Clip

SUFFIXES = (".mp4", ".webp", ".gif", ".png", ".jpg", ".jpeg")


def images(pixels: Tensor) -> list[Image.Image]:
    return [Image.fromarray(frame.numpy()) for frame in pixels]


def heat(clip: Clip) -> Tensor | None:
    """Its difference from stock: black where they agree, then red and yellow, and white at the largest."""
    if clip.difference is None:
        return None
    colours = (torch.arange(256)[:, None] * 3 - torch.tensor([0, 255, 510])).clamp(0, 255).byte()
    return torch.stack([colours[frame.long()] for frame in clip.difference])


def _write_mp4(pixels: Tensor, path: Path, fps: float) -> None:
    from imageio_ffmpeg import write_frames

    # Players need even sides. The quality is high enough not to be taken for a difference.
    options = ["-crf", "12", "-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-f", "mp4"]
    size = pixels.shape[2], pixels.shape[1]
    writer = write_frames(str(path), size, fps=fps, quality=None, macro_block_size=1, output_params=options)
    writer.send(None)
    for frame in pixels:
        writer.send(frame.contiguous().numpy())
    writer.close()


def write(pixels: Tensor, path: Path, fps: float) -> Path:
    """In the format that the path's suffix names."""
    suffix = path.suffix.lower()
    try:
        with files.replacing(path) as draft:
            if suffix == ".mp4":
                _write_mp4(pixels, Path(draft), fps)
            else:
                first, *rest = images(pixels)
                animation = {"save_all": True, "append_images": rest, "duration": round(1000 / fps)} if rest else {}
                first.save(draft, Image.registered_extensions()[suffix], lossless=True, **animation)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from None
    return path
