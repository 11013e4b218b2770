"""Lets pickled models of earlier releases open: they name three modules that have moved since."""

import importlib
import sys
from types import ModuleType
from typing import Any

_MOVED = {"router": "routing.router", "routing.plan": "plan", "hosts.loop_timer": "hosts.progress_bar"}


class _MovedModule(ModuleType):
    """Imports its target at first use, since the installer imports this package where there is no torch."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        target = _MOVED[self.__name__.removeprefix(f"{__package__}.")]
        return getattr(importlib.import_module(f".{target}", __package__), name)


def register_moved_modules() -> None:
    for old in _MOVED:
        sys.modules.setdefault(f"{__package__}.{old}", _MovedModule(f"{__package__}.{old}"))
