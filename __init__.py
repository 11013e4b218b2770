"""Faster, smaller attention for loaded diffusion models, with the same result and a report of what ran."""

import importlib
from typing import TYPE_CHECKING, Any

from .patcher import __version__ as __version__

if TYPE_CHECKING:
    from .measure.compare import compare
    from .measure.results import Comparison
    from .patcher.errors import AttnSwitchError, BackendUnavailable, InputError
    from .patcher.hosts.functions import attention, report, varlen_attention
    from .patcher.hosts.transformers import register_transformers
    from .patcher.masks.offsets import offsets_from_position_ids, pad, unpad
    from .patcher.patching import Handle, patch, unpatch
    from .patcher.plan import Plan
    from .patcher.report import Report
    from .patcher.routing.router import retune
    from .patcher.shims.provider import provide_flash_attn, provide_sageattention, provide_xformers

__all__ = [
    "AttnSwitchError",
    "BackendUnavailable",
    "Comparison",
    "Handle",
    "InputError",
    "Plan",
    "Report",
    "attention",
    "compare",
    "offsets_from_position_ids",
    "pad",
    "patch",
    "provide_flash_attn",
    "provide_sageattention",
    "provide_xformers",
    "register_transformers",
    "report",
    "retune",
    "unpad",
    "unpatch",
    "varlen_attention",
]

# Loaded at first use: `doctor` and the installer have to work where torch does not.
_HOMES = {
    "measure.compare": ("compare",),
    "measure.results": ("Comparison",),
    "patcher.shims.provider": ("provide_flash_attn", "provide_sageattention", "provide_xformers"),
    "patcher.hosts.transformers": ("register_transformers",),
    "patcher.errors": ("AttnSwitchError", "BackendUnavailable", "InputError"),
    "patcher.hosts.functions": ("attention", "report", "varlen_attention"),
    "patcher.masks.offsets": ("offsets_from_position_ids", "pad", "unpad"),
    "patcher.patching": ("Handle", "patch", "unpatch"),
    "patcher.plan": ("Plan",),
    "patcher.routing.router": ("retune",),
    "patcher.report": ("Report",),
}


def __getattr__(name: str) -> Any:
    if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"):  # ComfyUI asks for these
        return getattr(importlib.import_module(".nodes", __name__), name)
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
