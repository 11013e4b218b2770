"""cuDNN's fused attention, which torch ships but picks unasked only on data-centre cards."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .. import device as devices
from ..call import Options
from ..device import Device
from ..torch_private import operator_changes
from .base import CUDA_GRID, HALF, INT32_MAX, Backend, CallSpec, needs_grad

_OPERATOR = "_scaled_dot_product_cudnn_attention", "query key value attn_bias", "compute_log_sumexp is_causal scale"


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    if k.shape[2] == 1:
        # cuDNN refuses a single key. Two copies of it give the same result, and no bias can change that.
        k, v, bias = k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1), None
    training = needs_grad(q, k, v)
    # Before 2.14 torch keeps cuDNN's backward plan by the sizes and strides of q, k, v and the bias, though the plan
    # also fixes the strides of the output's gradient. So ours get a plan of their own, and always one layout.
    shares_plans = training and devices.describe(q.device).torch < (2, 14)
    out = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        q,
        with_own_strides(k) if shares_plans else k,
        v,
        bias,
        compute_log_sumexp=training,
        is_causal=options.causal,
        scale=options.scale,
    )[0]
    if shares_plans:
        out.register_hook(partial(_with_strides, out.stride()))
    return out


def with_own_strides(tensor: Tensor) -> Tensor:
    """A copy with a gap after each batch item, which no model's own call has."""
    _, heads, tokens, size = tensor.shape
    return _with_strides((heads * tokens * size + 64, size, heads * size, 1), tensor)


def _with_strides(strides: tuple[int, ...], tensor: Tensor) -> Tensor:
    if tensor is None or tensor.stride() == strides:  # autograd passes None for a gradient that is not needed
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _limits(device: Device, spec: CallSpec) -> Iterator[str]:
    yield from operator_changes(*_OPERATOR)
    if device.cudnn < 90000:
        yield "it needs cuDNN 9 or newer, in the version that torch was built for"
    if spec.deterministic:
        yield "it is not deterministic"
    if spec.head_dim > 128:
        if not (device.sm // 10 in (9, 10) and device.cudnn > 92200):
            yield "head sizes above 128 need sm_90 or sm_10x, and a cuDNN newer than 9.22"
        elif spec.grad and spec.head_dim != 256:
            yield "it has no backward pass for head sizes from 129 to 255"


# No "dropout": cuDNN would round the probability to sixteenths.
BACKEND = Backend(
    "cudnn",
    "cuDNN's kernel, through torch",
    devices=("nvidia",),
    dtypes=HALF,
    features=frozenset({"bias", "causal", "grad"}),
    dense=_dense,
    min_sm=80,
    max_sm=121,
    max_head_dim=256,
    head_multiple=8,
    max_grid=CUDA_GRID,
    max_offset=INT32_MAX,
    replans=True,
    limits=_limits,
)
