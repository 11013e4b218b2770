"""torch's tiled CPU kernel, called directly so that it can never turn into the math kernel."""

import torch
from torch import Tensor

from ..call import Options, stored
from ..torch_private import cpu_flash_attention, operator_changes
from .base import FLOATS, Backend

_OPERATOR = "_scaled_dot_product_flash_attention_for_cpu", "query key value dropout_p is_causal", "attn_mask scale"


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    if bias is not None:
        bias = stored(bias)
        if bias.dtype == torch.bool:
            bias = torch.full_like(bias, -torch.inf, dtype=q.dtype).masked_fill_(bias, 0)
        bias = (bias.double() if q.dtype == torch.float64 else bias).expand(-1, -1, -1, k.shape[2])
        bias = bias if bias.stride(3) == 1 else bias.contiguous()
    return cpu_flash_attention(q, k, v, 0.0, options.causal, attn_mask=bias, scale=options.scale)[0]


BACKEND = Backend(
    "cpu",
    "torch's tiled CPU kernel",
    devices=("cpu",),
    dtypes=FLOATS,
    features=frozenset({"bias", "any_bias", "causal", "biased_causal", "grad", "fully_masked_rows"}),
    dense=_dense,
    limits=lambda device, spec: operator_changes(*_OPERATOR),
)
