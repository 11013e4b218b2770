"""Faster, smaller attention for loaded diffusion models, with the same result and a report of what ran."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .patcher.errors import AttnSwitchError, BackendUnavailable, InputError
    from .patcher.functions import attention, report, varlen_attention
    from .patcher.offsets import offsets_from_position_ids, pad, unpad
    from .patcher.patching import Handle, patch, unpatch
    from .patcher.plan import Plan
    from .patcher.report import Report

__all__ = [
    "AttnSwitchError",
    "BackendUnavailable",
    "Handle",
    "InputError",
    "Plan",
    "Report",
    "attention",
    "offsets_from_position_ids",
    "pad",
    "patch",
    "report",
    "unpad",
    "unpatch",
    "varlen_attention",
]

# Loaded at first use: `doctor` and the installer have to work where torch does not.
_HOMES = {
    "errors": ("AttnSwitchError", "BackendUnavailable", "InputError"),
    "functions": ("attention", "report", "varlen_attention"),
    "offsets": ("offsets_from_position_ids", "pad", "unpad"),
    "patching": ("Handle", "patch", "unpatch"),
    "plan": ("Plan",),
    "report": ("Report",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f".patcher.{home}", __name__), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
