"""Reads whatever a generation returns as clips of [frames, height, width, channels]. A picture is one frame."""

from typing import Any

import numpy
import torch
from PIL import Image
from torch import Tensor

from ..patcher.errors import InputError

_PICTURE_CHANNELS = (1, 3, 4)


def clips_of(output: Any) -> list[Tensor]:
    """Copies, in float32 on the CPU. 8-bit values are scaled to run from 0 to 1."""
    for name in ("frames", "videos", "images", "sample"):  # of diffusers' outputs, each of which is a batch
        batch = output.get(name) if isinstance(output, dict) else getattr(output, name, None)
        if batch is not None:
            return [clip for item in batch for clip in clips_of(item[None] if _is_latent_clip(item) else item)]
    if isinstance(output, tuple) and output and not all(isinstance(item, Image.Image) for item in output):
        return clips_of(output[0])  # return_dict=False
    if isinstance(output, (list, tuple)) and output:
        clips = [clip for item in output for clip in clips_of(item)]
        are_frames = all(clip.shape == (1, *clips[0].shape[1:]) for clip in clips)
        return [torch.cat(clips)] if are_frames else clips
    if isinstance(output, Image.Image):
        output = numpy.array(output.convert("RGB"))
    if isinstance(output, numpy.ndarray) and output.dtype.kind in "fiu":
        output = torch.from_numpy(numpy.array(output))
    if not isinstance(output, Tensor) or not output.numel():
        raise InputError(
            f"The job returned {output!r:.80}, which has no picture. "
            "Return a pipeline's output, pictures, frames or a tensor."
        )
    values = output.detach().to("cpu", torch.float32, copy=True)
    return list(_batch(values.div_(255) if output.dtype == torch.uint8 else values))


def _is_latent_clip(item: Any) -> bool:
    """Whether one item of a batch is [channels, frames, height, width]."""
    return isinstance(item, Tensor) and item.ndim == 4 and item.shape[-1] not in _PICTURE_CHANNELS


def _batch(values: Tensor) -> Tensor:
    """As [items, frames, height, width, channels]."""
    if values.ndim > 5:
        values = values.flatten(0, -5)
    if values.ndim < 3:
        return torch.atleast_2d(values)[None, None, ..., None]
    if values.shape[-1] not in _PICTURE_CHANNELS:
        # diffusers' decoded video has frames before channels. Latents, and most other code's video, have them after.
        decoded = values.ndim == 5 and values.shape[2] == 3 and values.min() >= 0 and values.max() <= 1
        values = values.movedim(1 if values.ndim == 5 and not decoded else -3, -1)
    return values[(None,) * (5 - values.ndim)]
