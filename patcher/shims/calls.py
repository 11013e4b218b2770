"""Routes the calls of the stand-ins for flash_attn, xformers and sageattention.

Inside a patched module a call belongs to that patch. Elsewhere it goes to `attnswitch exec`'s router, if there is one,
or else to a shared router with the default settings.
"""

from typing import Any

import torch
from torch import Tensor

from ..call import Call, Options
from ..hosts import functions
from ..hosts.layer import enclosing_patch
from ..reasons import Reason


def _destination() -> tuple[str, functions.Claimed | None]:
    # In a compiled graph, the patch's mode puts its own token in place of the shared one.
    return functions.stand_in_token(), None if torch.compiler.is_compiling() else enclosing_patch()


def dense(*arguments: Any, host: str = "", as_torch: bool = False) -> Tensor:
    """Runs a call that has all of SDPA's arguments, in order."""
    return functions.route_dense(*_destination(), *arguments, host, as_torch)


def packed(*arguments: Any) -> Tensor:
    """Runs a call that has all of `varlen_attention`'s arguments up to `deterministic`, in order."""
    return functions.route_packed(*_destination(), *arguments)


def guard(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> bool:
    """Counts a call that a script's own kernel has computed. False if it gave NaN, and has to be redone."""
    router, context = enclosing_patch() or functions.unclaimed(functions.stand_in_token())
    return router.guard(Call(q, k, v, None, Options(1.0)), out, context, Reason("own_kernel"), is_attention=False)
