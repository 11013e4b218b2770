"""Adds LoRAs to a pipeline. diffusers loads their low-rank pairs, and their plain differences are added here."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..patcher.errors import InputError
from ..patcher.hosts import models
from .denoisers import in_diffusers_names
from .load_errors import not_loaded

_PREFIX = re.compile(r"^(base_model\.model\.|(model\.)?diffusion_model\.|transformer\.)")
_HAS_OWNER = re.compile(r"(transformer|unet|text_encoder\w*|connectors)\.|lora_(unet|te|transformer)")
_DIFFERENCES = {"diff": "weight", "w_norm": "weight", "diff_b": "bias", "b_norm": "bias"}  # as ComfyUI applies them
_LOW_RANK = re.compile(r"\.(\w*lora|alpha$)|lora_(A|B|down|up)\b")
_KOHYA_PREFIX = "lora_unet_"
_DIFFUSERS_OWN = "lora_adapter_metadata"  # in the metadata of a file that diffusers saved, with its alphas
_PAIR = re.compile(r"(.+)\.(?:lora_A|lora_down)(\.default)?\.weight")


class Lora(NamedTuple):
    path: Path
    strength: float
    is_low_noise: bool = False  # for the second transformer, which runs Wan 2.2's last steps


class _Added(nn.Module):
    """Adds a difference to an fp8 weight each time that it is read, as its bytes cannot hold the sum."""

    difference: Tensor

    def __init__(self, difference: Tensor) -> None:
        super().__init__()
        self.register_buffer("difference", difference)

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.difference.to(weight)


def _spellings(layer: str) -> Iterator[str]:
    """A layer's possible names in its checkpoint. Kohya's files have underscores in place of the dots."""
    if not layer.startswith(_KOHYA_PREFIX):
        yield _PREFIX.sub("", layer)
        return
    yield (name := re.sub(r"_(\d+)(_|$)", r".\1.", layer.removeprefix(_KOHYA_PREFIX)).rstrip("."))
    yield from (f"{name[:place]}.{name[place + 1 :]}" for place, letter in enumerate(name) if letter == "_")


def _in_model(model: nn.Module, layer: str, member: str, value: Tensor) -> dict[str, Tensor]:
    """Where an original checkpoint's tensor goes in the model. Empty if it has no place there."""
    for name in _spellings(layer):
        with contextlib.suppress(KeyError, AttributeError, ValueError):  # some converters need a whole checkpoint
            found = in_diffusers_names(model, {f"{name}.{member}".rstrip("."): value})
            if all(isinstance(attrgetter(own)(model), Tensor) for own in found):
                return found
    return {}


def _add_to(model: nn.Module, name: str, difference: Tensor) -> bool:
    layer, _, member = name.rpartition(".")
    module = model.get_submodule(layer)
    module = getattr(module, "base_layer", module)  # an earlier LoRA has wrapped some layers
    weight = getattr(module, member)
    if weight.shape != difference.shape:
        return False
    if parametrize.is_parametrized(module, member):
        parametrize.register_parametrization(module, member, _Added(difference.to(weight.dtype)), unsafe=True)
    elif type(weight) is nn.Parameter:
        weight.data = (weight.data.float() + difference).to(weight.dtype)
    else:  # GGUF or int8
        return False
    return True


def _add_difference(model: nn.Module, key: str, value: Tensor, strength: float) -> bool:
    layer, _, kind = key.rpartition(".")
    if kind not in _DIFFERENCES:
        return False
    # A table such as Wan's modulation is no layer, and has no member.
    parts = _in_model(model, layer, _DIFFERENCES[kind], value) or _in_model(model, layer, "", value)
    return bool(parts) and all(_add_to(model, name, strength * part.float()) for name, part in parts.items())


def _pairs_by_checkpoint_names(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """For the pairs that diffusers' own converter cannot place. One with no place keeps its name."""
    for key, down in weights.items():
        if found := _PAIR.fullmatch(key):
            up = weights[key.replace("lora_A", "lora_B").replace("lora_down", "lora_up")]
            up = up * (float(weights.get(f"{found[1]}.alpha", len(down))) / len(down))
            for name, part in (_in_model(model, found[1], "weight", up) or {found[1]: up}).items():
                yield f"transformer.{name.removesuffix('.weight')}.lora_A.weight", down
                yield f"transformer.{name.removesuffix('.weight')}.lora_B.weight", part


def _in_transformer(keys: Iterable[str]) -> list[str]:
    """The transformer's layers for which these keys, in diffusers' form, have a pair."""
    layers = (found[1] for found in map(_PAIR.fullmatch, keys) if found)
    return [layer.removeprefix("transformer.") for layer in layers if layer.startswith("transformer.")]


def _converted(pipe: Any, model: nn.Module, weights: dict[str, Tensor]) -> Collection[str] | None:
    """The keys that diffusers makes of a file's, or None if it cannot load them into a transformer."""
    try:
        converted = pipe.lora_state_dict({key: value.clone() for key, value in weights.items()})  # it scales in place
    except (ValueError, KeyError):
        return None
    keys = converted[0] if isinstance(converted, tuple) else converted
    has_other_form = not any(map(_PAIR.fullmatch, weights))
    if has_other_form or hasattr(pipe, "unet") or any(key.startswith("text_encoder") for key in keys):
        return keys
    is_placed = dict(model.named_modules()).keys() & _in_transformer(keys)
    return keys if is_placed and not any(key.endswith(("alpha", "lora_down.weight")) for key in keys) else None


def _add_pairs(pipe: Any, model: Any, weights: dict[str, Tensor], lora: Lora, adapter: str) -> list[str]:
    """Returns the layers that the model lacks."""
    from safetensors import safe_open

    layers, options = dict(model.named_modules()), {"load_into_transformer_2": True} if lora.is_low_noise else {}
    if not (has_owner := any(map(_HAS_OWNER.match, weights))):
        is_own = all(_PREFIX.sub("", found[1]) in layers for found in map(_PAIR.fullmatch, weights) if found)
        owner = "transformer" if is_own and not any(key.endswith("alpha") for key in weights) else "diffusion_model"
        weights = {f"{owner}.{_PREFIX.sub('', key)}": value for key, value in weights.items()}
    if (keys := _converted(pipe, model, weights)) is None:
        keys = weights = dict(_pairs_by_checkpoint_names(model, weights))
    wanted = _in_transformer(keys)
    lacking = [name for name in wanted if name not in layers]
    if _DIFFUSERS_OWN in (safe_open(lora.path, "pt").metadata() or {}):
        load = (
            partial(pipe.load_lora_weights, **options) if has_owner else partial(model.load_lora_adapter, prefix=None)
        )
        load(lora.path.parent, weight_name=lora.path.name, adapter_name=adapter)
    elif len(lacking) < len(wanted) or not wanted:
        pipe.load_lora_weights(dict(weights), adapter_name=adapter, **options)
    return lacking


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
    listed = ", ".join(names)
    return f"These parts of {path.name} do not fit this model or its number format, and were left out: {listed}."
