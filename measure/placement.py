"""Chooses a pipeline's number format, and how much of it stays on the GPU."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from ..patcher.device import Device

Offload = Literal["none", "models", "layers"]

_WORKING_BYTES = 3 * 2**29  # the least that a step's own tensors are given
_AMD_WITH_BFLOAT16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # CDNA, and RDNA3 and later


def number_format(device: Device, amd_architecture: str = "") -> torch.dtype:
    """The half precision that suits a device, if any does."""
    if device.kind == "cpu" or 0 < device.sm < 70 or "GTX 16" in device.name:
        return torch.float32  # half precision is slow on these, or gives black images
    if device.kind == "rocm":
        return torch.bfloat16 if amd_architecture.startswith(_AMD_WITH_BFLOAT16) else torch.float16
    return torch.float16 if 0 < device.sm < 80 else torch.bfloat16


def choose_offload(sizes: Sequence[int], free: int, by_model: bool = True) -> Offload:
    """The least offloading with which models of these sizes fit in `free` bytes.

    `by_model` says whether the pipeline knows the order of its models, which moving them whole needs.
    """
    room = free - max(_WORKING_BYTES, 0.15 * free)
    if sum(sizes) <= min(room, 0.6 * free):  # decoding needs far more than a step, beside every other model
        return "none"
    if max(sizes) > room:
        return "layers"
    return "models" if by_model else "none" if sum(sizes) <= room else "layers"


def _models(pipe: Any) -> list[torch.nn.Module]:
    return [model for model in pipe.components.values() if isinstance(model, torch.nn.Module)]


def _fold_weight_norms(pipe: Any) -> None:
    """An audio VAE's weight norm runs in a hook, before offloading has brought its weights."""
    for module in (module for model in _models(pipe) for module in model.modules()):
        if hasattr(module, "weight_g"):
            torch.nn.utils.remove_weight_norm(module)


def place(pipe: Any, device: torch.device, free: int | None) -> None:
    """Puts a pipeline on a device that has `free` bytes of its own. None means that it shares the CPU's memory."""
    sizes = [sum(weight.nbytes for weight in model.parameters()) for model in _models(pipe)]
    order = getattr(pipe, "model_cpu_offload_seq", None)
    offload = "none" if free is None else choose_offload(sizes, free, bool(order))
    if offload == "layers":
        _fold_weight_norms(pipe)
    if offload == "layers" and not hasattr(pipe, "enable_sequential_cpu_offload"):  # a modular pipeline
        import accelerate

        for model in _models(pipe):
            accelerate.cpu_offload(model, device)
    elif offload == "layers":
        pipe.enable_sequential_cpu_offload(device=device)
    elif offload == "models":
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.to(device)


def is_offloaded_by_layer(pipe: Any) -> bool:
    """Whether each layer's weights travel to the device for every step. They then wait as "meta" tensors."""
    return any(weight.is_meta for model in _models(pipe) for weight in model.parameters())
