"""Gives a pipeline the picture size that was asked for, and explains a size that it cannot make."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..patcher.errors import InputError


class Size(NamedTuple):
    """None is the model's own."""

    width: int | None = None
    height: int | None = None
    frames: int | None = None


def parameters(pipe: Any) -> dict[str, Any]:
    """What a call of the pipeline takes, each with its default. A modular one's blocks declare them."""
    if hasattr(pipe, "default_call_parameters"):
        return pipe.default_call_parameters
    return {name: parameter.default for name, parameter in inspect.signature(pipe.__call__).parameters.items()}


def _is_bare_unet(pipe: Any) -> bool:
    """DDPM and its kin take no size: they draw their noise at the UNet's `sample_size`, in pixels."""
    return set(pipe.components) == {"unet", "scheduler"} and type(pipe.unet).__name__ == "UNet2DModel"


def _latent_scale(pipe: Any) -> int:
    return getattr(pipe, "vae_scale_factor_spatial", None) or getattr(pipe, "vae_scale_factor", 1)


def _sides(pipe: Any, size: Size) -> tuple[int | None, int | None]:
    """Width and height. A missing one is filled in, since Stable Diffusion ignores one without the other."""
    own = getattr(getattr(getattr(pipe, "unet", None), "config", None), "sample_size", None)
    if not own or not (size.width or size.height):
        return size.width, size.height
    height, width = (own, own) if isinstance(own, int) else own
    return size.width or width * _latent_scale(pipe), size.height or height * _latent_scale(pipe)


def side_multiple(pipe: Any) -> int:
    """What a side should be a multiple of, so that the model can halve it or cut it into patches."""
    if _is_bare_unet(pipe):
        return 2 ** (len(pipe.unet.config.block_out_channels) - 1)
    patch = getattr(getattr(getattr(pipe, "transformer", None), "config", None), "patch_size", None) or 1
    return math.lcm(8, _latent_scale(pipe) * (patch if isinstance(patch, int) else patch[-1]))


def advice(pipe: Any, size: Size) -> str:
    """What to ask for in place of a size that failed."""
    step = side_multiple(pipe)
    fixes = [
        f"{name} {max(step, side // step * step)} for {side}"
        for name, side in (("width", size.width), ("height", size.height))
        if side and side % step
    ]
    if fixes:
        return f"Width and height must be multiples of {step} for this model: try {' and '.join(fixes)}."
    return "Try a width, height and number of frames that the model was made for, or leave them unset."


def arguments(pipe: Any, size: Size) -> dict[str, int]:
    """The pipeline's arguments for a size. Raises for one that it is known not to take."""
    for name, value in size._asdict().items():
        if value is not None and value < 1:
            raise InputError(f"{name.title()} is {value}. Give a number above 0, or leave it out.")
    width, height = _sides(pipe, size)
    if _is_bare_unet(pipe):
        if any(side and side % side_multiple(pipe) for side in (width, height)):
            raise InputError(f"{type(pipe).__name__} cannot make {width} x {height}. {advice(pipe, size)}")
        width = height = None
    asked = {"width": width, "height": height, "num_frames": size.frames}
    given = {name: value for name, value in asked.items() if value is not None}
    for name in given:
        if name not in parameters(pipe):
            raise InputError(f"{type(pipe).__name__} takes no {name}. Leave it out.")
    return given


@contextlib.contextmanager
def applied(pipe: Any, size: Size) -> Iterator[None]:
    """Sets the size, for a while, on a pipeline that has no argument for it."""
    width, height = _sides(pipe, size)
    if not (width and _is_bare_unet(pipe)):
        yield
        return
    own = pipe.unet.config.sample_size
    pipe.unet.register_to_config(sample_size=width if width == height else (height, width))
    try:
        yield
    finally:
        pipe.unet.register_to_config(sample_size=own)


def changes(asked: Size, made: Size) -> list[str]:
    """A sentence for each part of a size that the pipeline rounded or ignored."""
    return [
        f"{name.title()} was set to {wanted}, and this model made {got} instead."
        for name, wanted, got in zip(Size._fields, asked, made, strict=True)
        if wanted not in (None, got)
    ]
