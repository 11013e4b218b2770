"""Adds LoRAs to a pipeline. diffusers loads their low-rank pairs, and their plain differences are added here."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..patcher.errors import InputError
from ..patcher.hosts import models
from .denoisers import in_diffusers_names
from .load_errors import not_loaded

_PREFIX = re.compile(r"^(base_model\.model\.|(model\.)?diffusion_model\.|transformer\.)")
_HAS_OWNER = re.compile(r"(transformer|unet|text_encoder\w*|connectors)\.|lora_(unet|te|transformer)")
_DIFFERENCES = {"diff": "weight", "w_norm": "weight", "diff_b": "bias", "b_norm": "bias"}  # as ComfyUI applies them
_LOW_RANK = re.compile(r"lora|\.alpha$")
_PAIR = re.compile(r"(.+)\.(?:lora_A|lora_down)(\.default)?\.weight")


class Lora(NamedTuple):
    path: Path
    strength: float
    is_low_noise: bool = False  # for the second transformer, which runs Wan 2.2's last steps


def _in_model(model: nn.Module, name: str, value: Tensor) -> dict[str, Tensor]:
    """Where an original checkpoint's tensor of this name goes in the model. Empty if it has no place there."""
    try:
        found = in_diffusers_names(model, {_PREFIX.sub("", name): value})
        for own in found:
            getattr(model.get_submodule(own.rpartition(".")[0]), own.rpartition(".")[2])
    except (KeyError, AttributeError, ValueError):  # some converters need a whole checkpoint
        return {}
    return found


def _add_difference(model: nn.Module, key: str, value: Tensor, strength: float) -> bool:
    layer, _, kind = key.rpartition(".")
    parts = _in_model(model, f"{layer}.{_DIFFERENCES[kind]}", value) if kind in _DIFFERENCES else {}
    # An earlier LoRA has wrapped some layers.
    weights = {name.replace(".base_layer", ""): weight for name, weight in model.named_parameters()}
    # A quantised weight cannot take a sum.
    is_plain = all(type(weights.get(name)) is nn.Parameter for name in parts)
    if not (parts and is_plain) or any(weights[name].shape != part.shape for name, part in parts.items()):
        return False
    for name, part in parts.items():
        weights[name].data = (weights[name].data.float() + strength * part.float()).to(weights[name].dtype)
    return True


def _pairs_by_checkpoint_names(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """For the pairs that diffusers' own converter refuses. One with no place keeps its name."""
    for key, down in weights.items():
        if found := _PAIR.fullmatch(key):
            up = weights[key.replace("lora_A", "lora_B").replace("lora_down", "lora_up")]
            up = up * (float(weights.get(f"{found[1]}.alpha", len(down))) / len(down))
            for name, part in (_in_model(model, f"{found[1]}.weight", up) or {found[1]: up}).items():
                yield f"transformer.{name.removesuffix('.weight')}.lora_A.weight", down
                yield f"transformer.{name.removesuffix('.weight')}.lora_B.weight", part


def _add_pairs(pipe: Any, model: nn.Module, weights: dict[str, Tensor], lora: Lora, adapter: str) -> list[str]:
    """Returns the layers that the model lacks."""
    if not any(map(_HAS_OWNER.match, weights)):
        layers = dict(model.named_modules())
        is_own = all(_PREFIX.sub("", found[1]) in layers for found in map(_PAIR.fullmatch, weights) if found)
        owner = "transformer" if is_own and not any(key.endswith("alpha") for key in weights) else "diffusion_model"
        weights = {f"{owner}.{_PREFIX.sub('', key)}": value for key, value in weights.items()}
    try:
        converted = pipe.lora_state_dict({key: value.clone() for key, value in weights.items()})  # it scales in place
    except (ValueError, KeyError):
        converted = weights = dict(_pairs_by_checkpoint_names(model, weights))
    names = converted[0] if isinstance(converted, tuple) else converted
    layers = dict(model.named_modules())
    wanted = [found[1] for found in map(_PAIR.fullmatch, names) if found and found[1].startswith("transformer.")]
    lacking = [name for name in wanted if name.removeprefix("transformer.") not in layers]
    if len(lacking) < len(wanted) or not wanted:
        options = {"load_into_transformer_2": True} if lora.is_low_noise else {}
        pipe.load_lora_weights(dict(weights), adapter_name=adapter, **options)
    return [name.removeprefix("transformer.") for name in lacking]


def add_loras(pipe: Any, loras: Sequence[Lora]) -> list[str]:
    """Returns a note for each file of which something was left out."""
    from safetensors.torch import load_file

    if any(lora.is_low_noise for lora in loras) and getattr(pipe, "transformer_2", None) is None:
        raise InputError("This model has no second transformer for a low-noise LoRA. Give it as an ordinary LoRA.")
    if loras and not hasattr(pipe, "load_lora_weights"):
        raise InputError(f"{type(pipe).__name__} takes no LoRA. Leave it out.")
    notes, strengths = [], {}
    for number, lora in enumerate(loras):
        model = pipe.transformer_2 if lora.is_low_noise else getattr(pipe, "transformer", None) or pipe.unet
        try:
            weights, adapter = load_file(lora.path), f"lora{number}"
            models.note_file(model, weights, lora.path.name)
            pairs = {key: weights.pop(key) for key in list(weights) if _LOW_RANK.search(key)}
            with torch.no_grad():
                left_out = [key for key in weights if not _add_difference(model, key, weights[key], lora.strength)]
            has_differences = len(left_out) < len(weights)
            left_out += _add_pairs(pipe, model, pairs, lora, adapter=adapter) if pairs else []
            if any(adapter in own for own in pipe.get_list_adapters().values()):
                strengths[adapter] = lora.strength
            elif not has_differences:
                raise ValueError("none of its weights fit")
        except Exception as error:  # diffusers, peft and safetensors each have their own kinds
            raise not_loaded(lora.path, "LoRA", error) from error
        if left_out:
            notes.append(_left_out_note(lora.path, left_out))
    if strengths:
        pipe.set_adapters(list(strengths), list(strengths.values()))
    return notes


def _left_out_note(path: Path, keys: Sequence[str]) -> str:
    """Keys that differ only by their block's number are named once."""
    kinds: dict[str, list[str]] = {}
    for key in keys:
        kinds.setdefault(re.sub(r"\.\d+\.", ".*.", key, count=1), []).append(key)
    names = [own[0] if len(own) == 1 else f"{pattern} ({len(own)} keys)" for pattern, own in kinds.items()]
    return f"These parts of {path.name} have no place in this model, and were left out: {', '.join(names)}."
