"""Makes `import flash_attn`, `xformers` or `sageattention` give a shim where the real package does not work.

None gets a distribution of the package's name, so transformers and diffusers still see that it is absent.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import logging
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import torch

from ..errors import first_line
from . import distribution, flash_attn, sageattention, xformers
from .flash_attn import rotary

_MASKS = (
    "AttentionBias",
    "BlockDiagonalCausalMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "LowerTriangularMask",
)
_KERNEL_CHOICES = ("MemoryEfficientAttentionCutlassOp", "MemoryEfficientAttentionFlashAttentionOp")


def provide_flash_attn() -> bool:
    """Let `import flash_attn` give attnswitch's shim, unless the real one works. Returns whether it does."""
    if found := _working("flash_attn", "flash_attn_func"):
        return found is flash_attn.flash_attn_func
    # flash-attn 4 alone makes a package with no functions, and its flash_attn.cute has to stay importable.
    present = sys.modules.get("flash_attn")
    folders = [] if hasattr(present, "flash_attn_func") else list(getattr(present, "__path__", ()))
    with contextlib.suppress(Exception):  # once it finds a flash_attn, xformers demands the compiled part too
        importlib.import_module("xformers.ops")
    if not folders:
        withdraw("flash_attn")
    _register("flash_attn", {**_members(flash_attn, flash_attn.__all__), "__version__": "2.8.3"}, folders)
    for name in ("bert_padding", "flash_attn_interface"):
        sys.modules[f"flash_attn.{name}"] = getattr(flash_attn, name)
    _register("flash_attn.layers", {})
    _register("flash_attn.layers.rotary", _members(rotary, ("apply_rotary_emb", "apply_rotary_emb_func")))
    distribution.register()
    return True


def provide_xformers() -> bool:
    """Let `import xformers.ops` give attnswitch's shim, unless the real one works. Returns whether it does."""
    if found := _working("xformers.ops", "memory_efficient_attention"):
        return found is xformers.memory_efficient_attention
    withdraw("xformers")
    attention = _members(xformers, (*_MASKS, "memory_efficient_attention")) | dict.fromkeys(_KERNEL_CHOICES)
    _register("xformers", {"__version__": "0.0.35"})
    _register("xformers.ops", {**attention, "unbind": torch.unbind})
    _register("xformers.ops.fmha", attention)
    _register("xformers.ops.fmha.attn_bias", _members(xformers, _MASKS))
    return True


def provide_sageattention() -> bool:
    """Let `import sageattention` give attnswitch's shim, unless the real one works. Returns whether it does."""
    if found := _working("sageattention", "sageattn"):
        return found is sageattention.sageattn
    withdraw("sageattention")
    _register("sageattention", sageattention.FUNCTIONS)
    _register("sageattention.core", sageattention.FUNCTIONS)
    return True


def _working(module: str, name: str) -> object | None:
    """The module's function of that name, if it imports and has one. Some node packs leave dummies that hold None."""
    package = module.partition(".")[0]
    try:
        function = getattr(importlib.import_module(module), name, None)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == package):
            logging.getLogger("attnswitch").warning(
                "attnswitch: %s is installed but broken (%s), so a shim takes its place.", package, first_line(error)
            )
        return None
    return function if callable(function) else None


def _members(module: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def withdraw(package: str) -> dict[str, ModuleType]:
    """Takes a package's modules out of sys.modules, and returns them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


def _register(name: str, members: Mapping[str, Any], folders: Iterable[str] = ()) -> None:
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = list(folders)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
