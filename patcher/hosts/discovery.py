"""Finds the modules that compute attention, by what their code calls rather than by a list of classes."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from ..errors import InputError

_SDPA = scaled_dot_product_attention.__name__
_NAMED_LIKE_ATTENTION = re.compile(r"(attention|attn)(block)?\w{0,3}$", re.IGNORECASE)
_DEPTH = 3


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _leads_to_sdpa(function: Any, depth: int = _DEPTH) -> bool:
    if function is scaled_dot_product_attention:
        return True
    if isinstance(function, functools.partial):
        return _leads_to_sdpa(function.func, depth)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or not inspect.isfunction(function := inspect.unwrap(function)):
        return False
    if (function.__module__ or "").startswith("torch."):
        return False
    names = _names(function.__code__)
    if _SDPA in names or names & {"dispatch_attention_fn", "ALL_ATTENTION_FUNCTIONS"}:
        return True
    used = [function.__globals__.get(name) for name in names]
    used += [vars(module).get(name) for module in used if isinstance(module, ModuleType) for name in names]
    return depth > 0 and any(_leads_to_sdpa(other, depth - 1) for other in used)


@functools.lru_cache(maxsize=1024)
def _class_calls_sdpa(kind: type) -> bool:
    own = (base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins")))
    methods = (vars(base).values() for base in own if "forward" in vars(base))
    return any(_leads_to_sdpa(method) for group in methods for method in group)


def _calls_sdpa(module: nn.Module) -> bool:
    if hasattr(module, "processor") and hasattr(module, "set_processor"):
        return True
    held = (value for name, value in vars(module).items() if callable(value) and "forward" not in name)
    kind: type = type(module)
    return _class_calls_sdpa(kind) or any(map(_leads_to_sdpa, held))


def attention_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Only these are watched, since every torch call inside a watched module costs a few microseconds."""
    inside = [
        found
        for child_name, child in module.named_children()
        if child_name != "processor"  # IP-Adapter's is a module, and runs within its owner
        for found in attention_modules(child, f"{name}.{child_name}" if name else child_name)
    ]
    by_name = not inside and _NAMED_LIKE_ATTENTION.search(type(module).__name__)
    if (_calls_sdpa(module) or by_name) and type(module).forward is not nn.Module.forward:
        yield name, module
    yield from inside


def models(target: Any) -> dict[str, nn.Module]:
    """A module itself, or a pipeline's own models. Text encoders run once a job, and are left alone."""
    if isinstance(target, nn.Module):
        return {"": target}
    components = getattr(target, "components", None)
    if not isinstance(components, dict):
        raise InputError(f"Cannot patch a {type(target).__name__}. Pass a diffusers pipeline or a torch.nn.Module.")
    return {
        name: model
        for name, model in components.items()
        if isinstance(model, nn.Module)
        and not any(base.__module__.startswith("transformers.") for base in type(model).__mro__)
    }
