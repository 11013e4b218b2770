"""torch's own choice of kernel on lowered calls, for devices whose kernels cannot be named."""

from dataclasses import replace

from torch import Tensor

from .. import torch_private
from ..call import Options, stored
from .base import CUDA_GRID, FLOATS, Backend


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    bias = None if bias is None else stored(bias)
    return torch_private.sdpa(q, k, v, bias, dropout_p=options.dropout, is_causal=options.causal, scale=options.scale)


BACKEND = Backend(
    "sdpa",
    "torch's own choice of kernel, after lowering",
    devices=("rocm", "xpu"),
    dtypes=FLOATS,
    features=frozenset({"bias", "causal", "dropout", "grad", "bias_grad", "value_dim"}),
    dense=_dense,
    head_multiple=8,
    max_grid=CUDA_GRID,
)

MPS = replace(
    BACKEND,
    name="mps",
    summary="torch's MPS kernels, in pieces that Metal can address",
    devices=("mps",),
    features=BACKEND.features - {"dropout"},
    head_multiple=1,
    max_scores=2**28,  # 1 GB of float32 scores; an array above 4 GB ends the process
)
