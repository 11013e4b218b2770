"""SageAttention's functions, on any card and system. They are as exact as the router that runs them."""

from typing import Any

from torch import Tensor

from ..flash_compat.log_sum_exp import dense_log_sum_exp
from ..patcher.errors import InputError, Unsupported
from ..patcher.hosts import libraries

# These tune the quantisation, and do not change what is asked for.
_KERNEL_OPTIONS = {"smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend"}
# SageAttention 2's kernels, which some programs call by name.
_KERNEL_NAMES = (
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
)


def _refuse_unknown(options: dict[str, Any]) -> None:
    if unknown := sorted(name for name in options if name not in _KERNEL_OPTIONS):
        raise Unsupported(f"attnswitch's sageattention shim cannot honour {', '.join(unknown)}. Leave it out.")


def sageattn(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False, sm_scale: float | None = None,
    *, return_lse: bool = False, attn_mask: Tensor | None = None, dropout_p: float = 0.0, scale: float | None = None,
    enable_gqa: bool = False, **options: Any,
) -> Any:  # fmt: skip
    """Attention in the layout "HND" or "NHD". Programs put it in SDPA's place, so it honours SDPA's keywords too."""
    _refuse_unknown(options)
    if tensor_layout not in ("HND", "NHD") or not q.ndim == k.ndim == v.ndim == 4:
        raise InputError(
            f"tensor_layout is {tensor_layout!r:.40} and q is {list(q.shape)}. Pass 'HND' with "
            "[batch, heads, tokens, head size], or 'NHD' with [batch, tokens, heads, head size]."
        )
    if tensor_layout == "NHD":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if return_lse and (attn_mask is not None or (is_causal and q.shape[2] != k.shape[2])):
        raise Unsupported("attnswitch's sageattention shim cannot honour return_lse with this mask.")
    scale = scale if sm_scale is None else sm_scale
    out = libraries.dense(q, k, v, attn_mask, dropout_p, is_causal, scale, q.shape[1] != k.shape[1])
    out = (out.transpose(1, 2) if tensor_layout == "NHD" else out).contiguous()
    if not return_lse:
        return out
    return out, dense_log_sum_exp(q.transpose(1, 2), k.transpose(1, 2), scale, is_causal, (-1, -1), 0.0)


def sageattn_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    is_causal: bool = False, sm_scale: float | None = None, smooth_k: bool = True, **options: Any,
) -> Tensor:  # fmt: skip
    """Attention within each sequence of packed [tokens, heads, head size] tensors."""
    _refuse_unknown(options)
    return libraries.packed(
        q, k, v, cu_seqlens_q, cu_seqlens_k, is_causal, None, None, sm_scale, max_seqlen_q, max_seqlen_k, 0.0, False
    ).contiguous()


FUNCTIONS = {"sageattn": sageattn, "sageattn_varlen": sageattn_varlen, **dict.fromkeys(_KERNEL_NAMES, sageattn)}
