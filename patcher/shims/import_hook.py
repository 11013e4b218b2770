"""Routes flash_attn, xformers and sageattention for `attnswitch exec`, from the moment that a script imports one.

Nothing is imported before then, since a script may first choose its GPU or add to its path, and these packages start
CUDA. A package that is absent or broken gets its shim. A working one stays, with its attention functions rerouted.
"""

import functools
import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ..errors import InputError
from ..reasons import code_of
from ..routing.router import Router
from . import distribution, flash_attn, provider, sageattention, xformers

_LIBRARY = __name__.removesuffix("shims.import_hook")


class _Package(NamedTuple):
    provide: Callable[[], bool]  # puts the shim in place if the real package does not work, and says so
    modules: tuple[str, ...]  # where the real package keeps its attention functions
    functions: dict[str, Any]  # ours, by their names there
    # (the real function, ours) -> what takes the real one's place
    replacement: Callable[[Any, Any], Any] = lambda real, ours: ours


# xformers comes first, since it must not find a shim for flash_attn.
_PACKAGES = {
    "xformers": _Package(
        provide=provider.provide_xformers,
        modules=("xformers.ops", "xformers.ops.fmha"),
        functions={"memory_efficient_attention": xformers.memory_efficient_attention},
    ),
    "flash_attn": _Package(
        provide=provider.provide_flash_attn,
        modules=("flash_attn", "flash_attn.flash_attn_interface"),
        functions={name: getattr(flash_attn, name) for name in flash_attn.__all__ if name.endswith("_func")},
    ),
    "sageattention": _Package(
        provide=provider.provide_sageattention,
        modules=("sageattention", "sageattention.core"),
        functions=sageattention.FUNCTIONS,
        replacement=sageattention.with_baseline,
    ),
}


class ImportHook(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, router: Router, without: Collection[str]) -> None:
        self.shimmed: list[str] = []  # the shims that the script has imported
        self._held: dict[str, dict[str, ModuleType]] = {}  # the modules of the others
        self._router = router
        self._waiting = [name for name in _PACKAGES if name not in without]
        self._searching = threading.local()

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        if "flash_attn" in self._waiting:  # from now on it can be found
            distribution.register()
        if any(name in sys.modules for name in self._waiting):
            self._provide()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in (*self._waiting, *self._held) or getattr(self._searching, "active", False):
            return None
        self._searching.active = True
        try:
            real = importlib.util.find_spec(name)
        finally:
            self._searching.active = False
        spec = ModuleSpec(name, self, origin=real.origin if real else None, is_package=True)
        spec.submodule_search_locations = (real and real.submodule_search_locations) or []
        return spec

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]  # the import gives whatever is there afterwards
        self._provide()
        if modules := self._held.pop(module.__name__, None):
            sys.modules.update(modules)
            self.shimmed.append(module.__name__)

    def _provide(self) -> None:
        """Deals with all the packages at once, since they import one another."""
        names, self._waiting = self._waiting, []
        shimmed = []
        for name in names:
            package = _PACKAGES[name]
            if package.provide():
                shimmed.append(name)
                continue
            for home in filter(None, map(sys.modules.get, package.modules)):
                for function, ours in package.functions.items():
                    if callable(real := getattr(home, function, None)):
                        routed = package.replacement(real, ours)
                        setattr(home, function, self._rerouted(f"{name}'s {function}", real, routed))
        self._held |= {name: provider.withdraw(name) for name in shimmed}

    def _rerouted(self, label: str, real: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def reroute(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return ours(*args, **kwargs)
            # The router's backends have to get the real kernel, and so does `sageattn` when it picks one for them.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith(_LIBRARY) and caller != real.__module__:
                try:
                    return ours(*args, **kwargs)
                except (InputError, TypeError) as error:
                    if code_of(error.args[0] if error.args else "").endswith("steps_asked_for"):
                        raise
                    self._router.note(f"Some calls of {label} were left to that package, uncounted: {error}")
            return real(*args, **kwargs)

        return reroute
