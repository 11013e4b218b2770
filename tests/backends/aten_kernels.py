"""CPU kernels for torch's CUDA-only attention operators. Schemas and derivative formulas stay torch's own."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from .references import CARD, Reference, flash


def _flash(a):
    packing = (a.cum_seq_q, a.cum_seq_k, a.max_q, a.max_k)
    sides = (a.window_size_left, a.window_size_right)
    return flash("flash", a.query, a.key, a.value, a.scale, a.is_causal, *sides, packing, dropout=a.dropout_p)


def _flash_forward(a):
    out, lse, seed = _flash(a).forward()
    return out, lse, seed, seed.clone(), torch.empty(0)


def _flash_backward(a):
    seed = a.rng_state if hasattr(a, "rng_state") else a.philox_seed  # renamed in torch 2.7
    return tuple(_flash(a).backward(a.grad_out, a.logsumexp, seed)[:3])


def _head_major(kernel, a):
    q, k, v = (x.transpose(1, 2) for x in (a.query, a.key, a.value))
    return Reference(kernel, q, k, v, a.scale, a.attn_bias, top_left=a.is_causal, dropout=a.dropout_p)


def _head_major_forward(kernel, a):
    out, lse, seed = _head_major(kernel, a).forward()
    return out.transpose(1, 2), lse if a.compute_log_sumexp else torch.empty(0), seed, seed.clone()


def _head_major_backward(kernel, a, grad):
    *grads, bias_grad = _head_major(kernel, a).backward(grad.transpose(1, 2), a.logsumexp, a.philox_seed)
    return *(x.transpose(1, 2) for x in grads), bias_grad


def _cudnn_forward(a):
    out, lse, *state = _head_major_forward("cudnn", a)
    return torch.empty_like(a.query).copy_(out), lse, None, None, a.query.shape[2], a.key.shape[2], *state, None


def _cudnn_backward(a):
    """Before torch 2.14 a plan is found by its inputs alone, and reads dO by the strides that it was built for."""
    grad = a.grad_out if a.grad_out.stride(3) == 1 else torch.empty_like(a.out).copy_(a.grad_out)
    inputs = [(x.shape, x.stride()) for x in (a.query, a.key, a.value, a.attn_bias) if x is not None]
    if CARD.device.torch < (2, 14):
        strides = CARD.cudnn_plans.setdefault((*inputs, a.query.dtype, a.is_causal), grad.stride())
        grad = grad.as_strided(grad.shape, strides)
    return _head_major_backward("cudnn", a, grad)[:3]


def _efficient(a):
    tensors = (a.query, a.key, a.value)
    if a.cu_seqlens_q is not None:
        assert len(a.query) == 1 and not a.dropout_p
        tensors = (x[0] for x in tensors)
    return Reference(
        "efficient",
        *tensors,
        a.scale,
        a.bias,
        (a.cu_seqlens_q, a.cu_seqlens_k, a.max_seqlen_q, a.max_seqlen_k),
        top_left=a.custom_mask_type == 1,
        window=(-1, 0) if a.custom_mask_type == 2 else None,
        dropout=a.dropout_p,
    )


def _efficient_forward(a):
    out, _, seed = _efficient(a).forward()
    packed = a.cu_seqlens_q is not None
    max_q, max_k = (a.max_seqlen_q, a.max_seqlen_k) if packed else (a.query.shape[1], a.key.shape[1])
    rows = max_q + -max_q % 32 if a.compute_log_sumexp else 0
    lse = torch.zeros(len(a.cu_seqlens_q) - 1 if packed else len(out), out.shape[-2], rows)
    return out[None].clone() if packed else out, lse, seed, seed.clone(), max_q, max_k


def _efficient_backward(a):
    if a.cu_seqlens_q is None:
        return tuple(_efficient(a).backward(a.grad_out_, a.logsumexp, a.philox_seed))
    *grads, _ = _efficient(a).backward(a.grad_out_[0], a.logsumexp, a.philox_seed)
    return *(x[None] for x in grads), None


_KERNELS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_efficient_attention_forward": _efficient_forward,
    "_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_efficient_attention": lambda a: _head_major_forward("efficient", a),
    "_scaled_dot_product_efficient_attention_backward": (lambda a: _head_major_backward("efficient", a, a.grad_out_)),
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}


def _by_name(operator, kernel):
    defaults = {each.name: each.default_value for each in operator._schema.arguments}

    def run(*args, **kwargs):
        return kernel(SimpleNamespace(**defaults | dict(zip(defaults, args, strict=False)) | kwargs))

    return run


@contextmanager
def registered():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in _KERNELS.items():
            library.impl(name, _by_name(getattr(torch.ops.aten, name).default, kernel), "CPU")
        yield
