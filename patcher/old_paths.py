"""Keeps the module paths of release 0.1.0 working, for pickled models and for programs that import them."""

import importlib
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "router": "routing.router",
    "plan": "routing.plan",
    "cache": "routing.cache",
    "routes": "routing.offers",
    "layout": "masks.layout",
    "offsets": "masks.offsets",
    "proof": "checks.proof",
    "reference": "checks.reference",
}


class _Alias(ModuleType):
    """Imports its target at first use, since the installer imports this package where there is no torch."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f".{_MOVED[self.__name__.rpartition('.')[2]]}", __package__), name)


def register() -> None:
    for old in _MOVED:
        name = f"{__package__}.{old}"
        setattr(sys.modules[__package__], old, sys.modules.setdefault(name, _Alias(name)))
