"""Finds the modules that compute attention, by what their code calls rather than by a list of classes."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from .. import torch_private
from ..errors import InputError
from .timesteps import timestep_parameter

_ENTRY_POINT = re.compile(
    r"scaled_dot_product_attention|dispatch_attention_fn|ALL_ATTENTION_FUNCTIONS"
    r"|flash_attn_\w*func|_flash_attn_\w*forward|memory_efficient_attention|sageattn\w*"
)
_NAMED_LIKE_ATTENTION = re.compile(r"(attention|attn)(block)?\w{0,3}$", re.IGNORECASE)
# A whole one by its class, or a half by its class and the file that defines it.
_NAMED_LIKE_AUTOENCODER = re.compile(r"(VAE|Vae|Auto[Ee]ncoder)\w*$|(autoencoder|vae).*\.\w*(En|De)coder\w*$")
_DEPTH = 3


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _leads_to_attention(function: Any, depth: int = _DEPTH) -> bool:
    """Whether a function calls SDPA or an attention library, itself or through at most `depth` others."""
    if function is torch_private.sdpa:
        return True
    if isinstance(function, functools.partial):
        return _leads_to_attention(function.func, depth)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or not inspect.isfunction(function := inspect.unwrap(function)):
        return False
    if (function.__module__ or "").startswith("torch."):
        return False
    names = _names(function.__code__)
    if any(map(_ENTRY_POINT.fullmatch, (*names, function.__name__))):
        return True
    used = [function.__globals__.get(name) for name in names]
    used += [vars(module).get(name) for module in used if isinstance(module, ModuleType) for name in names]
    return depth > 0 and any(_leads_to_attention(other, depth - 1) for other in used)


@functools.lru_cache(maxsize=1024)
def _class_calls_attention(kind: type) -> bool:
    own = (base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins")))
    methods = (vars(base).values() for base in own if "forward" in vars(base))
    return any(_leads_to_attention(method) for group in methods for method in group)


def _calls_attention(module: nn.Module) -> bool:
    if hasattr(module, "processor") and hasattr(module, "set_processor"):
        return True
    held = (value for name, value in vars(module).items() if callable(value) and "forward" not in name)
    kind: type = type(module)
    return _class_calls_attention(kind) or any(map(_leads_to_attention, held))


def attention_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules to patch, by name. In each of them, every torch call costs a few microseconds more."""
    inside = [
        found
        for child_name, child in module.named_children()
        if child_name != "processor"  # IP-Adapter's is a module, and runs within its owner
        for found in attention_modules(child, f"{name}.{child_name}" if name else child_name)
    ]
    by_name = not inside and _NAMED_LIKE_ATTENTION.search(type(module).__name__)
    if (_calls_attention(module) or by_name) and type(module).forward is not nn.Module.forward:
        yield name, module
    yield from inside


def is_autoencoder(model: nn.Module) -> bool:
    """By its class, or because it encodes and decodes and no part of it takes a timestep."""
    kind = type(model)
    if _NAMED_LIKE_AUTOENCODER.search(f"{kind.__module__}.{kind.__name__}"):
        return True
    codes = all(callable(getattr(kind, name, None)) for name in ("encode", "decode"))
    return codes and not any(map(timestep_parameter, model.modules()))


def autoencoder_parts(model: nn.Module) -> set[nn.Module]:
    return {part for module in model.modules() if is_autoencoder(module) for part in module.modules()}


def models(target: Any) -> dict[str, nn.Module]:
    """Returns a pipeline's models by name, or a module itself. Text encoders run once a job, and are left out."""
    if isinstance(target, nn.Module):
        return {"": target}
    components = getattr(target, "components", None)
    if not isinstance(components, dict):
        raise InputError(f"Cannot patch a {type(target).__name__}. Pass a diffusers pipeline or a torch.nn.Module.")
    return {
        name: model
        for name, model in components.items()
        if isinstance(model, nn.Module) and not is_from_transformers(type(model))
    }


def is_from_transformers(kind: type) -> bool:
    return any(base.__module__.startswith("transformers.") for base in kind.__mro__)


def has_attention_code(module: nn.Module) -> bool:
    return any(True for _ in attention_modules(module))
