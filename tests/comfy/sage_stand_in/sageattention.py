"""Stands in for SageAttention, which needs a GPU. It rounds q and k, and has whatever fault a test gives it."""

import torch

fault = "none"
_sdpa = torch.nn.functional.scaled_dot_product_attention


@torch.compiler.disable
def sageattn(q, k, v, tensor_layout="HND", sm_scale=None, **_):
    if tensor_layout == "NHD":
        return sageattn(*(x.transpose(1, 2) for x in (q, k, v)), sm_scale=sm_scale).transpose(1, 2)
    if fault == "half_the_keys":
        k, v = k[:, :, ::2], v[:, :, ::2]
    with torch._C.DisableTorchFunction():  # a compiled kernel makes no torch call
        out = _sdpa(q.bfloat16().to(q.dtype), k.bfloat16().to(q.dtype), v, scale=sm_scale)
    return out.index_fill(2, torch.tensor([3]), torch.nan) if fault == "nan" else out
