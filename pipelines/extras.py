"""What a job adds to a pipeline: a transformer from a file of its own, LoRAs and a first picture."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..patcher.errors import InputError, first_line, is_out_of_memory
from .failures import PICKLES

_DENOISERS = ("transformer", "unet", "transformer_2")
_MOST_PIXELS = 2**26


def existing(name: str, what: str, suffixes: Sequence[str] = ()) -> Path:
    path = Path(os.path.expanduser(name.strip().strip('"')))
    if path.suffix.lower() in PICKLES:
        raise InputError(f"{path.name} is a pickle, which can run code. Use its .safetensors version.")
    if not os.path.isfile(path):
        raise InputError(f"There is no {what} at {name!r}. Give the path of its file.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path.name} cannot be loaded as a {what}. Give a {' or '.join(suffixes)} file.")
    return path


def open_image(name: str) -> Any:
    from PIL import Image, ImageOps

    path = existing(name, "picture")
    try:
        with Image.open(path, formats=("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF")) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise ValueError(f"it is {image.width} x {image.height}")
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError):
        raise InputError(
            f"{path.name} is no picture, or is damaged or over 64 megapixels. Give a PNG or JPEG."
        ) from None


def with_strength(name: str) -> tuple[str, float]:
    """From FILE or FILE:STRENGTH."""
    given = re.fullmatch(r"(.+):(-?\d*\.?\d+)", name.strip())
    return (given[1], float(given[2])) if given else (name, 1.0)


def _failed(path: Path, what: str, error: Exception) -> InputError:
    if is_out_of_memory(error):
        return InputError(f"Cannot load {path.name}: out of memory. Close other programs, or try a smaller file.")
    return InputError(f"Cannot load {path.name} as this model's {what} ({first_line(error)}). Check that it is for it.")


def _is_fp8(path: Path) -> bool:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        names = file.keys()
        if any(name.endswith(("scaled_fp8", "scale_weight", "weight_scale")) for name in names):
            raise InputError(f"{path.name} is scaled fp8, which diffusers cannot load. Use plain fp8 or GGUF.")
        return any(file.get_slice(name).get_dtype() == "F8_E4M3" for name in names)


def denoisers(
    paths: Sequence[Path], place: str, index: dict[str, Any], dtype: dict[str, torch.dtype]
) -> dict[str, Any]:
    """The components that these files replace, in the order of the steps that they run."""
    import diffusers

    parts = [part for part in _DENOISERS if index.get(part, [None])[0] == "diffusers"]
    if len(paths) > len(parts):
        raise InputError(f"{len(paths)} transformer files were given, and this model has room for {len(parts)}.")
    loaded, (compute,) = {}, dtype.values()
    for part, path in zip(parts, paths, strict=False):
        is_gguf = path.suffix.lower() == ".gguf"
        options = {"quantization_config": diffusers.GGUFQuantizationConfig(compute_dtype=compute)} if is_gguf else {}
        try:
            is_fp8, kind = not is_gguf and _is_fp8(path), getattr(diffusers, index[part][1])
            loaded[part] = kind.from_single_file(str(path), config=place, subfolder=part, **options, **dtype)
            if any(weight.is_meta for weight in loaded[part].parameters()):
                raise ValueError("it lacks some of the weights")
        except InputError:
            raise
        except Exception as error:  # diffusers, gguf and safetensors each have their own kinds
            raise _failed(path, part, error) from error
        if is_fp8:  # so that it takes the memory that its file does
            loaded[part].enable_layerwise_casting(torch.float8_e4m3fn, compute)
    return loaded


def lora_files(names: Sequence[str]) -> list[tuple[Path, float]]:
    return [(existing(name, "LoRA", [".safetensors"]), strength) for name, strength in map(with_strength, names)]


def add_loras(pipe: Any, loras: Sequence[tuple[Path, float]], low_noise: Sequence[tuple[Path, float]] = ()) -> None:
    """`low_noise` are for the second transformer, which runs Wan 2.2's last steps."""
    if low_noise and getattr(pipe, "transformer_2", None) is None:
        raise InputError("This model has no second transformer for a low-noise LoRA. Give it as an ordinary LoRA.")
    if loras and not hasattr(pipe, "load_lora_weights"):
        raise InputError(f"{type(pipe).__name__} takes no LoRA. Leave it out.")
    strengths: dict[str, float] = {}
    for files, options in ((loras, {}), (low_noise, {"load_into_transformer_2": True})):
        for path, strength in files:
            strengths[name := f"lora{len(strengths)}"] = strength
            try:
                pipe.load_lora_weights(
                    str(path.parent), weight_name=path.name, adapter_name=name, use_safetensors=True, **options
                )
                if not any(name in own for own in pipe.get_list_adapters().values()):  # diffusers only warns
                    raise ValueError("none of its weights fit")
            except Exception as error:
                raise _failed(path, "LoRA", error) from error
    if strengths:
        pipe.set_adapters(list(strengths), list(strengths.values()))
