"""SageAttention's functions, on any card and system. They are as exact as the router that runs them."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import ops, torch_private
from ..call import Call
from ..context import Baseline
from ..errors import InputError, Unsupported
from ..execution.log_sum_exp import dense_log_sum_exp
from ..hosts import shim_calls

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
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    return_lse: bool = False,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
    baseline: str = "",
    **options: Any,
) -> Any:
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
    out = shim_calls.dense(
        q,
        k,
        v,
        attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=q.shape[1] != k.shape[1],
        baseline=baseline,
    )
    out = (out.transpose(1, 2) if tensor_layout == "NHD" else out).contiguous()
    if not return_lse:
        return out
    return out, dense_log_sum_exp(q.transpose(1, 2), k.transpose(1, 2), scale, is_causal, window=(-1, -1), softcap=0.0)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **options: Any,
) -> Tensor:
    """Attention within each sequence of packed [tokens, heads, head size] tensors."""
    _refuse_unknown(options)
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return shim_calls.packed(q, k, v, offsets, causal=is_causal, scale=sm_scale, max_seqlens=longest).contiguous()


def with_baseline(real: Callable[..., Any], shim: Callable[..., Any]) -> Callable[..., Any]:
    """What takes the place of a function of a SageAttention that works. That function stays the kernel to beat."""

    def dense(q: Tensor, k: Tensor, v: Tensor, *args: Any, **named: Any) -> Any:
        given = dict(zip(("tensor_layout", "is_causal", "sm_scale"), args, strict=False)) | named
        if len(args) > 3 or not _means_the_same(given, head_size=q.shape[-1]):
            return checked(q, k, v, *args, **named)
        options = tuple((name, given[name]) for name in sorted(given) if name in _KERNEL_OPTIONS)
        return shim(q, k, v, **given, baseline=_baseline(real, given.get("tensor_layout", "HND"), options))

    def checked(q: Tensor, k: Tensor, v: Tensor, *args: Any, **named: Any) -> Any:
        """For the calls that cannot be a route. They run as the script made them, and are redone if they fail."""
        result = real(q, k, v, *args, **named)
        out = result[0] if isinstance(result, tuple) else result
        heads_first = q.ndim == 4 and (args[0] if args else named.get("tensor_layout", "HND")) == "HND"
        tensors = (x if heads_first else x[(None,) * (4 - x.ndim)].transpose(1, 2) for x in (q, k, v, out))
        if shim_calls.guard(*tensors):
            return result
        known = {name: value for name, value in named.items() if name in inspect.signature(shim).parameters}
        return shim(q, k, v, *args[: 3 if shim is sageattn else None], **known)

    return dense if shim is sageattn else checked


def _means_the_same(given: dict[str, Any], head_size: int) -> bool:
    """Whether Sage and the shim read these arguments alike. Sage ignores SDPA's keywords, and may have new ones."""
    routed = {"tensor_layout", "is_causal", "sm_scale", "enable_gqa", "scale", *_KERNEL_OPTIONS}
    unset = {"attn_mask": (None,), "dropout_p": (0,), "return_lse": (False,)}
    if (scale := given.get("scale")) is not None and abs(scale * scale * head_size - 1) > 1e-6:
        return False
    return all(
        name in routed or (not isinstance(value, Tensor) and value in unset.get(name, ()))
        for name, value in given.items()
    )


@torch_private.at_trace_time
def _baseline(real: Callable[..., Any], layout: str, options: tuple[tuple[str, Any], ...]) -> str:
    """Its name in `ops.BASELINES`."""

    def run(call: Call) -> Tensor:
        # Version 1 takes the keys' mean off in place, and a race runs it many times.
        tensors = (x.transpose(1, 2) if layout == "NHD" else x for x in (call.q, call.k.clone(), call.v))
        out = real(
            *tensors, tensor_layout=layout, is_causal=call.options.causal, sm_scale=call.options.scale, **dict(options)
        )
        return out.transpose(1, 2) if layout == "NHD" else out

    name = " ".join([real.__name__, layout, *(f"{name}={value}" for name, value in options)])
    ops.BASELINES.setdefault(name, Baseline(run, lambda call: None, name, exact=False))
    return name


FUNCTIONS = {"sageattn": sageattn, "sageattn_varlen": sageattn_varlen, **dict.fromkeys(_KERNEL_NAMES, sageattn)}
