"""Shares torch's SDPA with other torch function modes, such as the one with which diffusers skips attention scores."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from .. import torch_private


class OwnMode(TorchFunctionMode):
    """One of attnswitch's."""


class _Innermost(OwnMode):
    def __init__(self, route: Callable[..., Any]) -> None:
        self.route = route

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.route if func is torch_private.sdpa else func)(*args, **(kwargs or {}))


def others_are_active() -> bool:
    """The mode that sets a default device does not count."""
    harmless = (OwnMode, torch_private.DeviceMode)
    return any(not isinstance(mode, harmless) for mode in torch_private.function_modes())


def after_others(route: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """From a mode's handler: lets the modes around it see an SDPA call, and routes what they pass on."""
    if not others_are_active():
        return route(*args, **kwargs)
    with torch_private.beneath_function_modes(_Innermost(route)):
        return torch_private.sdpa(*args, **kwargs)
