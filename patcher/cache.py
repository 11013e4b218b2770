"""The user's cache folder. Whatever is wrong with it, a job goes on without it."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import __version__
from .backends import BACKENDS
from .device import Device
from .files import write_json


def folder() -> Path:
    if chosen := os.environ.get("ATTNSWITCH_CACHE"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "attnswitch"


def environment(device: Device) -> dict[str, str]:
    """Besides the hardware, what a timing or a self-test depends on."""
    facts = {"attnswitch": __version__, "backends": ",".join(BACKENDS)}
    facts |= {"torch": str(torch.__version__), "system": device.system}
    if device.kind == "cpu":
        return {**facts, "threads": str(torch.get_num_threads()), **dict(device.libraries)}
    return {**facts, "cudnn": str(device.cudnn), **dict(device.libraries)}


def path_for(kind: str, device: Device) -> Path:
    digest = hashlib.sha256(json.dumps([device.name, environment(device)]).encode()).hexdigest()
    return folder() / f"{kind}-{digest[:16]}.json"


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def update(path: Path, change: Callable[[Any], Any]) -> str:
    """Replace the file's JSON by `change` of it, under a lock. Returns why that failed, if it did."""
    from filelock import FileLock

    trouble = "The cache cannot be written ({}), so each process tunes anew. Set ATTNSWITCH_CACHE to a folder."
    if str(path).startswith("~"):
        return trouble.format(f"there is no home folder for {path.parts[0]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=2):
            write_json(path, change(read(path)))
    except (OSError, NotImplementedError) as error:
        return trouble.format(getattr(error, "strerror", None) or type(error).__name__)
    return ""
