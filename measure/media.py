"""Writes a clip as a picture or a video, and its audio as a sound file."""

import io
import tempfile
import wave
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..patcher import files
from ..patcher.errors import InputError
from .quality import Preview

SUFFIXES = (".mp4", ".webp", ".gif", ".png", ".jpg", ".jpeg")


def images(pixels: Tensor) -> list[Image.Image]:
    return [Image.fromarray(frame.numpy()) for frame in pixels]


def heat(preview: Preview) -> Tensor | None:
    """Its difference from stock: black where they agree, then red and yellow, and white at the largest."""
    if preview.difference is None:
        return None
    colours = (torch.arange(256)[:, None] * 3 - torch.tensor([0, 255, 510])).clamp(0, 255).byte()
    return torch.stack([colours[frame.long()] for frame in preview.difference])


def wav(audio: Tensor, sample_rate: int) -> bytes:
    """From [channels, samples], in 16 bits."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((len(audio), 2, sample_rate, 0, "NONE", ""))
        writer.writeframes((audio.T.clamp(-1, 1) * 32767).round().short().contiguous().numpy().tobytes())
    return file.getvalue()


def _write_mp4(pixels: Tensor, path: Path, fps: float, sound: Path | None) -> None:
    from imageio_ffmpeg import write_frames

    writer = write_frames(
        str(path),
        (pixels.shape[2], pixels.shape[1]),
        fps=fps,
        quality=None,
        macro_block_size=1,
        # Players need even sides. The quality is high enough not to be taken for a difference.
        output_params=["-crf", "12", "-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-f", "mp4"],
        audio_path=sound and str(sound),
        audio_codec=sound and "aac",
    )
    writer.send(None)
    for frame in pixels:
        writer.send(frame.contiguous().numpy())
    writer.close()


def write(pixels: Tensor, path: Path, fps: float, sound: bytes | None = None) -> Path:
    """In the format that the path's suffix names. Only mp4 holds the `sound`, a WAV file."""
    suffix = path.suffix.lower()
    try:
        with files.replacing(path) as draft:
            if suffix == ".mp4":
                with tempfile.TemporaryDirectory() as scratch:
                    (track := Path(scratch, "sound.wav")).write_bytes(sound or b"")
                    _write_mp4(pixels, draft, fps, track if sound else None)
            else:
                first, *rest = images(pixels)
                animation = {"save_all": True, "append_images": rest, "duration": round(1000 / fps)} if rest else {}
                first.save(draft, Image.registered_extensions()[suffix], lossless=True, **animation)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from None
    return path
