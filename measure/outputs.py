"""Reads whatever a generation returns: pictures, clips or latents, and their audio."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
import torch
from PIL import Image
from torch import Tensor

from ..patcher.errors import InputError

_PICTURE_CHANNELS = (1, 3, 4)
# The members of diffusers' outputs and of ComfyUI's, each of which is a batch.
_PICTURE_NAMES = ("frames", "videos", "video", "images", "image", "sample", "samples", "latents")
_AUDIO_NAMES = ("audio", "audios", "sound", "waveform", "wav", "audio_latents")


class Output(NamedTuple):
    """One item of a batch, copied to the CPU in float32. It has a clip, audio or both."""

    clip: Tensor | None  # [frames, height, width, channels]. A picture is one frame.
    audio: Tensor | None = None  # [channels, samples]

    def shapes(self) -> list[torch.Size | None]:
        return [None if part is None else part.shape for part in self]

    def is_finite(self) -> bool:
        return all(part is None or part.isfinite().all() for part in self)

    def is_latent(self) -> bool:
        """A picture's values start at 0, or with three channels at about -1."""
        if self.clip is None:
            return False
        channels = self.clip.shape[-1]
        return channels not in _PICTURE_CHANNELS or float(self.clip.min()) < (0 if channels == 4 else -1.5)


def read_outputs(output: Any) -> list[Output]:
    audio = _audio_of(output)
    if audio and _member(output, _PICTURE_NAMES) is None and not isinstance(output, (tuple, list)):
        for name, member in output.items() if isinstance(output, dict) else ():
            if name not in _AUDIO_NAMES and _is_array(member) and member.ndim > 2:
                raise InputError(f"The job returned {name!r} beside its audio. If that is the picture, name it frames.")
        return [Output(None, track) for track in audio]
    clips = clips_of(output)
    if audio and len(audio) != len(clips):  # it cannot be shared out, so each clip is held to all of it
        audio = [torch.cat([track.flatten() for track in audio])[None]] * len(clips)
    return [Output(clip, audio[item] if audio else None) for item, clip in enumerate(clips)]


def sample_rate_of(output: Any) -> int | None:
    names = "sampling_rate", "sample_rate", "audio_sample_rate"
    return _member(output, names) or _member(_member(output, _AUDIO_NAMES), names)


def _member(output: Any, names: Iterable[str]) -> Any:
    members = (output.get(name) if isinstance(output, dict) else getattr(output, name, None) for name in names)
    return next((member for member in members if member is not None and not callable(member)), None)


def _audio_of(output: Any) -> list[Tensor]:
    """A tuple is `return_dict=False`. After its pictures it may also have flags or a frame rate."""
    return _tracks(output[1:] if isinstance(output, tuple) else _member(output, _AUDIO_NAMES))


def _tracks(batch: Any) -> list[Tensor]:
    if isinstance(batch, dict):
        return _audio_of(batch)
    if isinstance(batch, tuple):  # such as a sample rate and a wave
        return [track for member in batch for track in _tracks(member)]
    if isinstance(batch, list):
        return [_values(track).view(-1, track.shape[-1]) for track in batch if _is_array(track)]
    if not _is_array(batch):
        return []
    values = _values(batch)
    return [track.view(-1, track.shape[-1]) for track in (values if values.ndim > 2 else [values])]


def _is_array(value: Any) -> bool:
    is_numbers = isinstance(value, Tensor) or (isinstance(value, numpy.ndarray) and value.dtype.kind in "fiu")
    return is_numbers and value.ndim > 0 and 0 not in value.shape


def _values(array: Any) -> Tensor:
    tensor = array.detach() if isinstance(array, Tensor) else torch.from_numpy(numpy.array(array))
    values = tensor.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    return values.div_(255) if tensor.dtype == torch.uint8 else values


def clips_of(output: Any) -> list[Tensor]:
    """8-bit values are scaled to run from 0 to 1."""
    if (batch := _member(output, _PICTURE_NAMES)) is not None:
        return [clip for item in batch for clip in clips_of(item[None] if _is_latent_clip(item) else item)]
    if isinstance(output, tuple) and output and not all(isinstance(item, Image.Image) for item in output):
        return clips_of(output[0])  # return_dict=False
    if isinstance(output, (list, tuple)) and output:
        clips = [clip for item in output for clip in clips_of(item)]
        are_frames = all(clip.shape == (1, *clips[0].shape[1:]) for clip in clips)
        return [torch.cat(clips)] if are_frames else clips
    if isinstance(output, Image.Image):
        output = numpy.array(output.convert("RGB"))
    if not _is_array(output):
        raise InputError(
            f"The job returned {output!r:.80}, which has no picture. "
            "Return a pipeline's output, pictures, frames or a tensor."
        )
    return list(_batch(_values(output)))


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
