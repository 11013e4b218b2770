"""Loads a diffusers pipeline from safetensors alone, running no code of the model's own."""

import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..bench.workloads import free_bytes
from ..installer import commands
from ..patcher.device import describe, version_pair
from ..patcher.errors import InputError
from . import extras, failures, placement
from .failures import PICKLES, WHAT_TO_GIVE

VARIANTS = (None, "fp16", "bf16")  # many models come with only files like model.fp16.safetensors


def _dtype_option(kind: Any, device: torch.device) -> dict[str, torch.dtype]:
    """diffusers 0.40 renamed the option and warns of the old name. Earlier releases ignore the new one."""
    import diffusers

    return {"dtype" if version_pair(diffusers.__version__) >= (0, 40) else "torch_dtype": _dtype(kind, device)}


def _dtype(kind: Any, device: torch.device) -> torch.dtype:
    described = describe(device)
    architecture = torch.cuda.get_device_properties(device).gcnArchName if described.kind == "rocm" else ""
    dtype = placement.number_format(described, architecture)
    unconditional = "prompt" not in inspect.signature(kind.__call__).parameters
    # Those pipelines hand their result straight to NumPy, which has no bfloat16.
    return torch.float16 if unconditional and dtype == torch.bfloat16 else dtype


def is_checkpoint(path: Path) -> bool:
    """Whether a .safetensors file is a whole model, and not a LoRA or one part. Reads only its header."""
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        names = file.keys()
    return any(name.startswith(("first_stage_model.", "vae.")) and "lora" not in name for name in names)


def _model_index(source: str) -> dict[str, Any]:
    from diffusers import DiffusionPipeline

    # diffusers' own default for this option makes the hub warn that it is deprecated.
    return DiffusionPipeline.load_config(source, local_dir_use_symlinks=None)


def _checked(config: dict[str, Any], source: str) -> Any:
    """The pipeline's class. diffusers would import whatever module a model_index.json names."""
    import diffusers

    libraries = {value[0] for key, value in config.items() if isinstance(value, list) and key[0] != "_" and value}
    foreign = [
        library
        for library in libraries - {None, "diffusers", "transformers"}
        if isinstance(library, str) and not hasattr(diffusers.pipelines, library)
    ]
    if Path(source).is_dir():  # a file named like a library is run in its place
        shadows = {f"{library}.py" for library in libraries}
        foreign += [
            file.name for pattern in ("*.py", "*/*.py") for file in Path(source).glob(pattern) if file.name in shadows
        ]
    name = config.get("_class_name")
    if foreign or not isinstance(name, str) or not hasattr(diffusers, name):
        raise InputError(
            f"{source} needs code that is not part of diffusers {diffusers.__version__} ({foreign or name}). "
            f"Update diffusers with `{commands.here().pip_install('-U', 'diffusers')}`, "
            "or load it yourself and call `attnswitch.patch(pipe)`."
        )
    return getattr(diffusers, name)


def _from_checkpoint(path: Path, config: str | None, device: torch.device, parts: Sequence[Path]) -> Any:
    from diffusers.loaders.single_file_utils import fetch_diffusers_config
    from safetensors.torch import load_file

    if not is_checkpoint(path):
        raise InputError(f"{path.name} has no VAE, so it is a LoRA or one part of a model. Give a full checkpoint.")
    config = config or fetch_diffusers_config(load_file(path))["pretrained_model_name_or_path"]
    # diffusers takes a part that the checkpoint lacks from the settings' folder, in any format.
    for file in Path(config).glob("*/diffusion_pytorch_model.bin"):
        if not file.with_suffix(".safetensors").exists():
            raise InputError(f"{file} is a pickle, which can run code. Give a folder without it for the settings.")
    try:
        index = _model_index(config)
    except OSError as error:
        remedy = failures.explain(config, error) if failures.is_gated(error) else "Check that you are online."
        raise InputError(
            f"{path.name} holds only weights, and its settings could not be had from {config}. "
            f"{remedy} Or give a diffusers folder of the same family with --config."
        ) from None
    kind = _checked(index, config)
    dtype = _dtype_option(kind, device)
    return kind.from_single_file(str(path), config=config, **extras.denoisers(parts, config, index, dtype), **dtype)


def _from_folder_or_hub(place: str, device: torch.device, parts: Sequence[Path]) -> Any:
    index = _model_index(place)
    kind, missing = _checked(index, place), []
    given = extras.denoisers(parts, place, index, dtype := _dtype_option(kind, device))
    needed = [name for name, part in index.items() if isinstance(part, list) and name[0] != "_" and any(part)]
    absent = [f"{name}/" for name in needed if name not in given and not any(Path(place, name).glob("*"))]
    if absent and os.path.isdir(place) and not Path(place, "config.json").exists():  # old models have no subfolders
        raise InputError(f"{place} lacks {' and '.join(absent)}, which its model_index.json lists. Download it again.")
    for variant in VARIANTS:
        try:
            return kind.from_pretrained(place, use_safetensors=True, variant=variant, **given, **dtype)
        except (OSError, ValueError) as error:
            if not failures.lacks_weights(error):
                raise
            missing.append(error.with_traceback(None))  # the traceback holds the parts that did load
    raise missing[0]


def _suit_few_steps(pipe: Any) -> None:
    """DDPM's large variance is meant for 1,000 steps. In fewer, its noise stays in the picture as static."""
    scheduler = getattr(pipe, "scheduler", None)
    if scheduler is not None and scheduler.config.get("variance_type") == "fixed_large":
        pipe.scheduler = scheduler.from_config(scheduler.config, variance_type="fixed_small")


def load_pipeline(
    source: str,
    device: torch.device,
    config: str | None = None,
    transformers: Sequence[str] = (),
    loras: Sequence[str] = (),
    low_noise_loras: Sequence[str] = (),
) -> Any:
    """`config` is a hub id or folder with a single-file checkpoint's settings; by default it is inferred."""
    parts = [extras.existing(name, "transformer", (".safetensors", ".gguf")) for name in transformers]
    strengths = extras.lora_files(loras), extras.lora_files(low_noise_loras)
    source = source.strip().strip('"')  # as Windows' "Copy as path" gives it
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() in PICKLES:
        raise InputError(f"{path.name} is a pickle, which can run code. Use the model's .safetensors version.")
    single, exists = path.suffix.lower() == ".safetensors", os.path.exists(path)
    if not source or (not exists and (single or path.is_absolute() or source.startswith((".", "~")))):
        raise InputError(f"There is no model at {source!r}. {WHAT_TO_GIVE}")
    if path.name == "model_index.json":
        path = path.parent
    elif os.path.isfile(path) and not single:
        raise InputError(f"{path.name} is not in a format that can be loaded here. {WHAT_TO_GIVE}")
    place = str(path) if exists else source
    try:
        pipe = _from_checkpoint(path, config, device, parts) if single else _from_folder_or_hub(place, device, parts)
    except (InputError, ImportError):
        raise
    except Exception as error:  # diffusers, the hub and safetensors each have their own kinds
        raise InputError(failures.explain(place, error)) from error
    _suit_few_steps(pipe)
    extras.add_loras(pipe, *strengths)
    placement.place(pipe, device, free_bytes(device) if device.type == "cuda" else None)
    return pipe
