"""Finds the files that a user names, and opens a first picture."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..patcher.errors import InputError
from .load_errors import PICKLES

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
