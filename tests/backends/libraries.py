"""The kernel libraries' real Python layers, at pinned versions, in a cache outside the environment."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

VERSIONS = {
    "flash-attn": "2.8.3",  # its source package holds version 3's Python layer too
    "flash-attn-4": "4.0.0b43",
    "xformers": "0.0.35",
    "sageattention": "1.0.6",
    "triton": "3.2.0",  # the oldest that the kernels accept
    "comfy-kitchen": os.environ.get("TESTED_KITCHEN", "0.2.44"),
}
_PIP_OPTIONS = {
    "flash-attn": ["--no-build-isolation", "--use-pep517", "--no-cache-dir"],
    "comfy-kitchen": ["--only-binary=:all:", "--platform=any"],  # without 250 MB of compiled kernels
}
# Without these, flash-attn's setup.py downloads a release wheel or compiles for hours.
_PYTHON_ONLY = {"FLASH_ATTENTION_FORCE_BUILD": "TRUE", "FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}


def folder_of(distribution):
    if sys.platform != "linux":
        pytest.skip(f"{distribution}'s Python layer is tested on Linux only")
    version = VERSIONS[distribution]
    cache = Path(tempfile.gettempdir(), f"attnswitch-test-libraries-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    folder = cache / f"{distribution}-{version}-{sys.implementation.cache_tag}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            staging = Path(tempfile.mkdtemp(dir=cache))
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            command += [f"--target={staging}", *_PIP_OPTIONS.get(distribution, ["--only-binary=:all:"])]
            subprocess.run([*command, f"{distribution}=={version}"], env=os.environ | _PYTHON_ONLY, check=True)
            staging.rename(folder)
    return folder
