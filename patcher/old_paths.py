"""Keeps the module paths of earlier releases working, for pickled models and for programs that import them."""

import importlib
import sys
from types import ModuleType
from typing import Any

_PREFIX = f"{__package__}."
_MOVED = {
    "router": "routing.router",
    "functions": "hosts.functions",
    "routes": "execution.offers",
    "layout": "masks.layout",
    "offsets": "masks.offsets",
    "proof": "checks.proof",
    "reference": "checks.reference",
    "routing.cache": "cache",
    "routing.context": "context",
    "routing.offers": "execution.offers",
    "routing.plan": "plan",
    "routing.kinds": "execution.kinds",
    "hosts.loop_timer": "hosts.progress_bar",
    "hosts.stock": "execution.stock",
}


class _Alias(ModuleType):
    """Imports its target at first use, since the installer imports this package where there is no torch."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        target = importlib.import_module(f".{_MOVED[self.__name__.removeprefix(_PREFIX)]}", __package__)
        return getattr(target, "KernelRoute" if name == "Route" else name)


def register(package: str) -> None:
    """For the old modules of this package, as it is imported."""
    for path in (_PREFIX + old for old in _MOVED):
        parent, _, name = path.rpartition(".")
        if parent == package:
            setattr(sys.modules[parent], name, sys.modules.setdefault(path, _Alias(path)))
