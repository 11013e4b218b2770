"""diffusers' classic and sliced processors, which build all scores and then multiply them by v.

`get_attention_scores` gives them weights that are not yet computed. Multiplied by v, they become one routed
call. Used in any other way, as by a processor that stores or edits attention maps, they are computed as ever. So are
weights that need gradients: autograd reads a tensor without asking it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.base import needs_grad
from ..call import Options, from_sdpa
from ..errors import InputError
from ..execution.stock import MATERIALISING
from ..torch_private import make_wrapper_subclass, tree_map_only

_PRODUCTS = (torch.bmm, torch.matmul, Tensor.bmm, Tensor.matmul, Tensor.__matmul__)


class PendingWeights(Tensor):
    compute: Callable[[], Tensor]
    attend: Callable[[Tensor], Tensor]
    computed: Tensor | None

    @staticmethod
    def __new__(cls, q: Tensor, keys: int, compute: Any, attend: Any) -> "PendingWeights":
        self = make_wrapper_subclass(cls, (*q.shape[:2], keys), dtype=q.dtype, device=q.device)
        self.compute, self.attend, self.computed = compute, attend, None
        return self

    def value(self) -> Tensor:
        if self.computed is None:
            self.computed = self.compute()
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weights, v = args if func in _PRODUCTS and len(args) == 2 and not kwargs else (None, None)
        if isinstance(weights, cls) and weights.computed is None and type(v) is Tensor and v.ndim == 3:
            return weights.attend(v)
        args, kwargs = tree_map_only(cls, cls.value, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def in_these_modes(compute: Callable[[], Tensor], device_type: str) -> Callable[[], Tensor]:
    """Whenever it runs, autograd and autocast are as they are now."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casting = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)

    def later() -> Tensor:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), torch.autocast(device_type, *casting):
            return compute()

    return later


def as_it_is_now(module: nn.Module) -> nn.Module:
    """A shallow copy. `copy.copy` would give it a patch of its own."""
    snapshot = object.__new__(type(module))
    vars(snapshot).update(vars(module))
    return snapshot


def pending_weights(
    route: Callable[..., Tensor],
    compute: Callable[[], Tensor],
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    """q and k are [batch * heads, tokens, size], which is one batch item with many heads, unless masks differ."""

    def attend(v: Tensor) -> Tensor:
        if needs_grad(v):  # fused kernels give wrong gradients for rows with no live key
            return torch.bmm(compute(), v)
        axis = 0 if mask is None else 1
        bias = None if mask is None else mask.unsqueeze(1)
        try:
            call, _ = from_sdpa(
                q.unsqueeze(axis), k.unsqueeze(axis), v.unsqueeze(axis), bias, options=Options(scale), gqa=False
            )
        except InputError:
            return torch.bmm(compute(), v)

        baseline = MATERIALISING._replace(name="classic", original=lambda: torch.bmm(compute(), v).unsqueeze(axis))
        return route(call, baseline).squeeze(axis)

    return PendingWeights(q, k.shape[1], compute, attend)
