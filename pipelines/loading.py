"""Loads a diffusers pipeline from safetensors alone, running no code of the model's own."""

from pathlib import Path
from typing import Any

import torch

from ..bench.workloads import free_bytes
from ..patcher.device import describe
from ..patcher.errors import InputError, first_line, is_out_of_memory

_PICKLES = (".ckpt", ".pt", ".pth", ".bin", ".pkl")
_WHAT_TO_GIVE = "Give a hub id such as google/ddpm-cifar10-32, a diffusers folder or a .safetensors checkpoint."


def _dtype(device: torch.device) -> torch.dtype:
    described = describe(device)
    if described.kind == "cpu" or 0 < described.sm < 70 or "GTX 16" in described.name:
        return torch.float32  # half precision is slow on these, or gives black images
    return torch.float16 if 0 < described.sm < 80 else torch.bfloat16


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
            "Update diffusers, or load it yourself and call attnswitch.patch(pipe)."
        )
    return getattr(diffusers, name)


def _from_checkpoint(path: Path, config: str | None, dtype: torch.dtype) -> Any:
    from diffusers import DiffusionPipeline
    from diffusers.loaders.single_file_utils import fetch_diffusers_config
    from safetensors.torch import load_file

    weights = load_file(path)
    if not any(key.startswith(("first_stage_model.", "vae.")) for key in weights):
        raise InputError(f"{path.name} has no VAE, so it is a LoRA or one part of a model. Give a full checkpoint.")
    config = config or fetch_diffusers_config(weights)["pretrained_model_name_or_path"]
    del weights
    # diffusers takes a part that the checkpoint lacks from the settings' folder, in any format.
    for file in Path(config).glob("*/diffusion_pytorch_model.bin"):
        if not file.with_suffix(".safetensors").exists():
            raise InputError(f"{file} is a pickle, which can run code. Give a folder without it for the settings.")
    try:
        index = DiffusionPipeline.load_config(config)
    except OSError:
        raise InputError(
            f"{path.name} holds only weights, and its settings could not be had from {config}. "
            "Go online, or give a diffusers folder of the same family with --config."
        ) from None
    return _checked(index, config).from_single_file(str(path), config=config, torch_dtype=dtype)


def load_pipeline(source: str, device: torch.device, config: str | None = None) -> Any:
    """`config` is a hub id or folder with a single-file checkpoint's settings; by default it is inferred."""
    from diffusers import DiffusionPipeline

    source = source.strip().strip('"')  # as Windows' "Copy as path" gives it
    path = Path(source).expanduser()
    if path.suffix.lower() in _PICKLES:
        raise InputError(f"{path.name} is a pickle, which can run code. Use the model's .safetensors version.")
    single = path.suffix.lower() == ".safetensors"
    try:
        if not source or (not path.exists() and (single or path.is_absolute() or source.startswith("."))):
            raise InputError(f"There is no model at {source!r}. {_WHAT_TO_GIVE}")
        if single:
            pipe = _from_checkpoint(path, config, _dtype(device))
        else:
            place = str(path) if path.exists() else source
            kind = _checked(DiffusionPipeline.load_config(place), place)
            pipe = kind.from_pretrained(place, torch_dtype=_dtype(device), use_safetensors=True)
    except (InputError, ImportError):
        raise
    except Exception as error:  # diffusers, the hub and safetensors each have their own kinds
        remedy = "Close other programs, or try a smaller model." if is_out_of_memory(error) else _WHAT_TO_GIVE
        raise InputError(f"Cannot load {source} ({first_line(error)}). {remedy}") from error
    models = [model for model in pipe.components.values() if isinstance(model, torch.nn.Module)]
    size = sum(weight.nbytes for model in models for weight in model.parameters())
    if device.type == "cuda" and size > 0.6 * free_bytes(device) and pipe.model_cpu_offload_seq:
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.to(device)
    return pipe
