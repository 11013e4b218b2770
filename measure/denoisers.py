"""Loads a transformer from a file of its own: plain, fp8 with or without scales, GGUF, or one of ComfyUI's formats."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..installer import commands
from ..patcher.errors import InputError
from ..patcher.hosts import models

PARTS = ("transformer", "unet", "transformer_2")  # in the order of the steps that they run
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_IN_CHECKPOINT = "model.diffusion_model."
_SCALES = ("weight_scale", "scale_weight")
_BESIDE_WEIGHTS = (*_SCALES, "input_scale", "scale_input", "comfy_quant", "scaled_fp8")


class _Widen(nn.Module):
    """Gives an fp8 weight in the model's format each time that it is read, so that it takes half the memory."""

    scale: Tensor | None

    def __init__(self, stored: torch.dtype, computed: torch.dtype, scale: Tensor | None) -> None:
        super().__init__()
        self.stored, self.computed = stored, computed
        self.register_buffer("scale", scale)

    def forward(self, bits: Tensor) -> Tensor:
        weight = bits.view(self.stored).to(self.computed)
        return weight if self.scale is None else weight.mul_(self.scale.to(weight.device))


def formats_in(path: Path) -> set[str]:
    """The narrow formats of a .safetensors file's weights, such as "fp8" or "int8". Reads little of it."""
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        names = list(file.keys())
        layers = json.loads((file.metadata() or {}).get("_quantization_metadata", "{}")).get("layers", {})
        markers = [json.loads(bytes(file.get_tensor(n).tolist())) for n in names if n.endswith(".comfy_quant")]
        stored = {file.get_slice(name).get_dtype() for name in names if name.endswith(".weight")}
    declared = {marker["format"] for marker in (*layers.values(), *markers)}
    by_dtype = {"F8_E4M3": "fp8", "F8_E5M2": "fp8", "I8": "int8", "U8": "4-bit"}
    found = {re.sub(r"^float8.*", "fp8", name).removesuffix("_tensorwise") for name in declared}
    return found or {by_dtype[dtype] for dtype in stored if dtype in by_dtype}


def in_diffusers_names(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames, splits and reorders by rows, as diffusers does with an original checkpoint of this model."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if type(model).__name__ not in SINGLE_FILE_LOADABLE_CLASSES:
        return weights
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    return convert(checkpoint=dict(weights), config=model.config)


def _read(path: Path) -> dict[str, Tensor]:
    """The denoiser's tensors, also of a file that holds a VAE and text encoders too."""
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        names = list(file.keys())
        prefix = _IN_CHECKPOINT if any(name.startswith(_IN_CHECKPOINT) for name in names) else ""
        return {name: file.get_tensor(name) for name in names if name.startswith(prefix)}


def _row_scales(name: str, tensors: dict[str, Tensor]) -> Tensor:
    """In the weight's shape but with no memory, so that it can be renamed and split as the weight is."""
    weight, layer = tensors[name], name.removesuffix(".weight")
    scale = next((tensors[key] for end in _SCALES if (key := f"{layer}.{end}") in tensors), torch.ones(()))
    if weight.ndim == 0:
        return scale.float()
    if scale.numel() not in (1, len(weight)):
        raise ValueError(f"{layer} has a scale for each block of its weights")
    return scale.float().reshape(-1, *[1] * (weight.ndim - 1)).expand(weight.shape)


def _from_fp8(kind: Any, path: Path, config: dict[str, Any], dtype: torch.dtype) -> nn.Module:
    """diffusers' own ways widen the whole file first, or need comfy-kitchen and half precision."""
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = kind.from_config(config)
    tensors = _read(path)
    names = [name for name in tensors if not name.endswith(_BESIDE_WEIGHTS)]
    prefix = "" if kind.__name__.startswith("UNet") else r"^(model\.)?diffusion_model\."
    weights = {re.sub(prefix, "", name): tensors[name] for name in names}
    scales = {re.sub(prefix, "", name): _row_scales(name, tensors) for name in names}
    # Wan's two namings share some names, for other layers, so only a whole checkpoint shows which one it has.
    if not model.state_dict().keys() <= weights.keys():
        weights, scales = in_diffusers_names(model, weights), in_diffusers_names(model, scales)
    lists = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    for name in weights.keys() & model.state_dict().keys():
        (layer, _, member), weight, scale = name.rpartition("."), weights[name], scales[name]
        module = model.get_submodule(layer)
        own_dtype = torch.float32 if set(name.split(".")) & set(kind._keep_in_fp32_modules or ()) else dtype
        if weight.shape != getattr(module, member).shape:
            raise ValueError(f"{name} has another size")
        if weight.dtype in _FP8 and isinstance(module, nn.Linear) and member == "weight" and name.startswith(lists):
            # As bytes, so that nothing takes fp8 for the model's format.
            module.weight = nn.Parameter(weight.view(torch.uint8), requires_grad=False)
            widen = _Widen(weight.dtype, own_dtype, None if (scale[:, 0] == 1).all() else scale[:, :1].clone())
            parametrize.register_parametrization(module, "weight", widen, unsafe=True)
        else:
            value = (weight.float() * scale).to(own_dtype) if weight.is_floating_point() else weight
            module.load_state_dict({member: value}, strict=False, assign=True)
    return model.eval()


def _comfy_quantisation(path: Path, formats: set[str], dtype: torch.dtype) -> dict[str, Any]:
    import diffusers

    is_able = hasattr(diffusers, "ComfyQuantizationConfig") and diffusers.utils.is_comfy_kitchen_available()
    if not is_able:
        install = commands.here().pip_install("-U", "diffusers>=0.44", "comfy-kitchen")
        raise InputError(
            f"{path.name} is {' and '.join(sorted(formats - {'fp8'}))}, which needs comfy-kitchen and diffusers 0.44. "
            f"Run `{install}`, or take the same model's fp8_scaled, bf16 or GGUF file."
        )
    half = torch.bfloat16 if dtype == torch.float32 else dtype  # it has no other
    return {"quantization_config": diffusers.ComfyQuantizationConfig(half), "dtype": half}


def load_denoiser(kind: Any, path: Path, place: str, part: str, dtype_option: dict[str, torch.dtype]) -> nn.Module:
    """`place` is the folder or hub id whose `part` has the model's settings."""
    import diffusers
    from safetensors import safe_open

    (dtype,), options = dtype_option.values(), dict[str, Any](dtype_option)
    formats = set() if path.suffix.lower() == ".gguf" else formats_in(path)
    if formats == {"fp8"}:
        model = _from_fp8(kind, path, kind.load_config(place, subfolder=part), dtype)
    else:
        if path.suffix.lower() == ".gguf":
            options["quantization_config"] = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
        elif formats:
            options = _comfy_quantisation(path, formats, dtype)
        model = kind.from_single_file(str(path), config=place, subfolder=part, **options)
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("it lacks some of the weights")
    models.note_file(model, () if path.suffix.lower() == ".gguf" else safe_open(path, "pt").keys(), path.name)
    return model
