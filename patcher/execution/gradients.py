"""Gives a fused kernel the gradients of torch's math kernel, for calls that stock would run on that.

The math kernel can be differentiated twice, and it keeps its softmax. A fused backward pass can't be
differentiated, and rebuilds the softmax from a log-sum-exp, whose rounding grows with the scores. In a row of
`finfo.min` nothing is left of it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..masks.layout import Layout

# Up to this bound on the scores, by the dtype's bytes, a fused backward pass stays within the check's rounding floor.
_LARGEST_SCORE = {2: 512, 4: 64, 8: 64}


def like_math(call: Call, layout: Layout, fused: Callable[[Call], Tensor], plain: Callable[[Call], Tensor]) -> Tensor:
    """The result of `fused`. Its backward pass turns to `plain` under `create_graph` and for large scores."""
    mask = call.mask if layout.whole else None
    return _Fallback.apply(fused(call), call.q, call.k, call.v, mask, call, layout, plain)


def _has_large_scores(call: Call, layout: Layout) -> bool:
    longest_q, longest_k = (torch.linalg.vector_norm(x, dim=-1).amax().float() for x in (call.q, call.k))
    bound = longest_q * longest_k * abs(call.options.scale)
    biases = [call.mask] if layout.whole else [block.bias for block in layout.blocks]
    tops = [bias.amax(-1).flatten() for bias in biases if bias is not None and bias.is_floating_point()]
    if tops:
        bound = bound + torch.cat(tops).nan_to_num(neginf=0).abs().amax()
    return bool(bound > _LARGEST_SCORE[call.q.itemsize])


class _Fallback(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        call: Call,
        layout: Layout,
        plain: Callable[[Call], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, mask)
        ctx.options, ctx.layout, ctx.plain = call.options, layout, plain
        return out.clone()  # the kernel saved `out`, and the math kernel's result may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask = saved = ctx.saved_tensors
        twice = torch.is_grad_enabled()
        if not twice and not _has_large_scores(Call(q, k, v, mask, options=ctx.options), ctx.layout):
            return grad, *[None] * 7
        with torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
            # Views, since q, k and v may be one tensor, and each must get only its own share.
            inputs: list[Any] = [x if x is None else x.view_as(x) for x in saved]
            q, k, v, mask = inputs
            out = ctx.plain(Call(q, k, v, mask, options=ctx.options))
        wanted = ctx.needs_input_grad[1:5]
        learned = [x for x, want in zip(inputs, wanted, strict=True) if want]
        found = iter(torch.autograd.grad(out, learned, grad, create_graph=twice))
        return None, *(next(found) if want else None for want in wanted), None, None, None
