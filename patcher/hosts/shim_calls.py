"""Routes the calls of the shims for flash_attn, xformers and sageattention.

Inside a patched module a call belongs to that patch. Elsewhere it goes to `attnswitch exec`'s router, if there is one,
or else to a shared router with the default settings.
"""

from typing import Any

import torch
from torch import Tensor

from ..call import Call, Options
from ..masks.offsets import Offsets
from ..reasons import Reason
from . import functions
from .layer import enclosing_patch


def _destination() -> dict[str, Any]:
    # In a compiled graph, the patch's mode puts its own token in place of the shared one.
    claimed = None if torch.compiler.is_compiling() else enclosing_patch()
    return {"token": functions.shim_token(), "claimed": claimed}


def dense(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """`options` are `route_dense`'s."""
    return functions.route_dense(q, k, v, attn_mask, **_destination(), **options)


def packed(q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Offsets, Offsets], **options: Any) -> Tensor:
    """`options` are `route_packed`'s."""
    return functions.route_packed(q, k, v, offsets, **_destination(), **options)


def guard(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> bool:
    """Counts a call that a script's own kernel has computed. False if it is impossible, and has to be redone."""
    router, context = enclosing_patch() or functions.unclaimed(functions.shim_token())
    return router.guard(Call(q, k, v, None, options=Options(1.0)), out, context, Reason("own_kernel"), is_plain=False)
