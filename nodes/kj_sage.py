"""Reaches the calls of KJNodes' three "Mem Eff Sage" patches, which replace a layer's code and call Sage's kernels."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..patcher.hosts import swapping
from ..patcher.hosts.swapping import Slot
from . import interception
from .attention import ComfyAttention, Exactness

_KERNEL = "_sageattn_int8_fp8_nhd"  # it takes [q, k, v] as [batch, tokens, heads, size], and empties that list
Kernel = Callable[[list[Tensor], torch.dtype], Tensor]


@functools.cache
def _routed(kernel: Kernel) -> Kernel:
    def as_comfyui(q: Tensor, k: Tensor, v: Tensor, heads: int, skip_output_reshape: bool = False, **_: Any) -> Tensor:
        # It takes the keys' mean off in place, and a result that fails its check is redone from them.
        out = kernel([q.transpose(1, 2), k.transpose(1, 2).clone(), v.transpose(1, 2)], q.dtype)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

    attend = interception.routed(
        ComfyAttention("sage from KJNodes", Exactness.QUANTISED, as_comfyui, as_comfyui), as_comfyui
    )

    def routed(qkv: list[Tensor], dtype: torch.dtype) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
        qkv.clear()
        out = attend(q, k, v, q.shape[1], skip_reshape=True)
        return out.unflatten(2, (q.shape[1], -1)).to(dtype).contiguous()

    return routed


def slots(model: nn.Module) -> list[Slot]:
    """Of a model to which other nodes' patches have been applied."""
    homes = {getattr(vars(module).get("forward"), "__module__", "") for module in model.modules()}
    packs = (sys.modules[home] for home in homes if _KERNEL in getattr(sys.modules.get(home), "__dict__", ()))
    return [Slot(pack, _KERNEL, _routed(swapping.original(pack, _KERNEL))) for pack in packs]
