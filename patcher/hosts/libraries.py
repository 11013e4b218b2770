"""Routes the calls of the stand-ins for flash_attn, xformers and sageattention.

Inside a patched module a call belongs to that patch. Elsewhere it goes to `attnswitch exec`'s router, if there is one,
or else to a shared router with the default settings.
"""

from typing import Any

import torch
from torch import Tensor

from ..context import Context
from . import functions
from .layer import enclosing_patch


def _destination() -> tuple[str, Context | None]:
    # In a compiled graph, the patch's mode puts its own token in place of the shared one.
    if not torch.compiler.is_compiling() and (claimed := enclosing_patch()):
        return claimed[0].token, claimed[1]
    return functions.stand_in_token(), None


def dense(*arguments: Any) -> Tensor:
    """Runs a call that has all of SDPA's arguments, in order."""
    return functions.route_dense(*_destination(), *arguments)


def packed(*arguments: Any) -> Tensor:
    """Runs a call that has all of `varlen_attention`'s arguments up to `deterministic`, in order."""
    return functions.route_packed(*_destination(), *arguments)
