"""Fetches and loads the Generate tab's model, and keeps the latest one in memory."""

import contextlib
import gc
import glob
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from ..measure.loading import VARIANTS, Parts, load_pipeline
from ..measure.user_files import with_strength
from ..patcher.errors import InputError
from .confinement import confined, models_in
from .fields import WORDING
from .tasks import Task

SMALL = "google/ddpm-cifar10-32"
SD15 = "stable-diffusion-v1-5/stable-diffusion-v1-5"
SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
_SDXL_BYTES = 11 * 2**30  # a 12 GB card
_DOWNLOAD = f"""
import contextlib, sys, diffusers
for variant in {VARIANTS}:
    with contextlib.suppress(OSError, ValueError):
        diffusers.DiffusionPipeline.download(sys.argv[1], use_safetensors=True, variant=variant)
        break
"""


def _as_pasted(name: str) -> str:
    """Without the quotes of Windows' "Copy as path", and with the address of a model's hub page as its id."""
    name = name.strip().strip('"')
    page = re.fullmatch(r"https://(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)(?:/tree/main)?/?", name)
    return page[1] if page else name


def _bytes_in(folder: Path) -> int:
    total = 0
    for file in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # renamed as it finished
            total += file.stat().st_size
    return total


def _version_on_disk(name: str) -> tuple[tuple[str, int, int], ...]:
    """The size and time of each of a local model's files. A hub id has none."""
    path = os.path.expanduser(name)
    patterns = ("", "/*", "/*/*") if name else ()  # a checkpoint, or a diffusers folder and its parts
    files = sorted(file for pattern in patterns for file in glob.glob(glob.escape(path) + pattern))
    return tuple((file, os.path.getsize(file), os.stat(file).st_mtime_ns) for file in files if os.path.isfile(file))


def download(name: str, task: Task, cache: str = HF_HUB_CACHE) -> None:
    """In a child process, as the hub's client cannot be interrupted. Loading reports whatever went wrong."""
    folder = Path(cache, "models--" + name.replace("/", "--"))
    if any(folder.glob("snapshots/**/*.safetensors")) and not any(folder.glob("blobs/*.incomplete")):
        return
    command, quiet = [sys.executable, "-c", _DOWNLOAD, name], subprocess.DEVNULL
    with subprocess.Popen(command, env={**os.environ, "HF_HUB_CACHE": cache}, stdout=quiet, stderr=quiet) as child:
        try:
            while child.poll() is None:
                task.say(f"Downloading {name}: {_bytes_in(folder / 'blobs') / 2**20:,.0f} MB so far")
                task.stop.wait(0.5)
        finally:
            child.kill()


class ModelLoader:
    """With a `root`, only models under it. Used by the job thread alone."""

    def __init__(self, device: torch.device, root: Path | None) -> None:
        self.device, self.root = device, root
        self._loaded: dict[tuple[object, ...], Any] = {}

    def suggestions(self) -> list[str]:
        """The default comes first."""
        if self.root:
            return models_in(self.root)
        if self.device.type == "cpu":
            return [SMALL, SD15, SDXL]
        roomy = self.device.type == "cuda" and torch.cuda.get_device_properties(self.device).total_memory > _SDXL_BYTES
        return [SDXL, SD15, SMALL] if roomy else [SD15, SDXL, SMALL]

    def _confined(self, source: str, parts: Parts, root: Path) -> tuple[str, Parts]:
        def loras(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(f"{confined(name, root)}:{strength:f}" for name, strength in map(with_strength, names))

        source = str(confined(source, root))
        if os.path.isfile(source) and source.lower().endswith(".safetensors") and not parts.config:
            raise InputError("A checkpoint's settings cannot be fetched here. Name a diffusers folder for them.")
        return source, parts._replace(
            config=parts.config and str(confined(parts.config, root)),
            transformers=tuple(str(confined(name, root)) for name in parts.transformers),
            loras=loras(parts.loras),
            low_noise_loras=loras(parts.low_noise_loras),
        )

    def load(self, source: str, parts: Parts, task: Task) -> tuple[Any, list[str]]:
        """The pipeline, and notes on what was left out of it."""
        shown = source = _as_pasted(source)
        parts = parts._replace(config=_as_pasted(parts.config or "") or None)
        if self.root:
            source, parts = self._confined(source, parts, self.root)
        loras = (with_strength(name)[0] for name in (*parts.loras, *parts.low_noise_loras))
        key = source, parts, *map(_version_on_disk, (source, parts.config or "", *parts.transformers, *loras))
        if key not in self._loaded:
            if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not os.path.exists(source.split("/")[0]):
                download(source, task)
            task.say(f"Loading {shown}")
            self._loaded.clear()
            gc.collect()
            try:
                self._loaded[key] = load_pipeline(source, self.device, parts, WORDING)
            except InputError as error:
                raise InputError(str(error).replace(f"{self.root}{os.sep}", "") if self.root else str(error)) from None
        return self._loaded[key]
