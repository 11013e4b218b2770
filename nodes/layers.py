"""Names the layer that is making an attention call, as the model's weights and LoRAs name it."""

import weakref
from collections import Counter
from collections.abc import Mapping

from torch import nn

from ..patcher.hosts import stack
from ..patcher.hosts.layer import numbered

_COMPILED = "_orig_mod"


def module_names(model: nn.Module) -> Mapping[nn.Module, str]:
    """It keeps no weights alive."""
    named = ((module, name.replace(f".{_COMPILED}", "")) for name, module in model.named_modules())
    return weakref.WeakKeyDictionary(named)


def block_names(model: nn.Module) -> list[str]:
    """The members of the model's lists of blocks, and what is in them."""
    names = module_names(model)
    lists = tuple(f"{name}." for module, name in names.items() if isinstance(module, nn.ModuleList))
    return [name for name in dict.fromkeys(names.values()) if name.startswith(lists)]


class Layers:
    """For one forward pass. A module's second call in it is "name#2"."""

    def __init__(self, names: Mapping[nn.Module, str], unnamed: str) -> None:
        self._names, self._unnamed, self._counts = names, unnamed, Counter[str]()

    def current(self, path: str = "") -> str:
        """`path` leads on from the innermost module that is running, where that one is compiled."""
        running = (vars(module)["_modules"].get(_COMPILED, module) for module in stack.running_modules())
        outer = next((self._names[module] for module in running if module in self._names), "")
        name = ".".join(filter(None, [outer, path])) or self._unnamed
        self._counts[name] += 1
        return numbered(name, self._counts[name])
