"""The ways in which other packs compute attention."""

import torch
import torch.nn.functional as F
from comfy.ldm.modules import attention

_sdpa = attention.attention_pytorch.__wrapped__
own_kernel = attention.attention_basic.__wrapped__


def _with_own_kernel():
    """Like KJNodes' Sage patch: a declared attention function that ComfyUI does not know, called unwrapped."""

    @attention.wrap_attn
    def attention_quantised(q, k, v, *args, **kwargs):
        return _sdpa(*(x.bfloat16().to(x.dtype) for x in (q, k, v)), *args, **kwargs)

    def override(func, *args, **kwargs):
        return attention_quantised.__wrapped__(*args, **kwargs)

    return override


def slightly_sharper(func, q, *args, **kwargs):
    return own_kernel(q * 1.01, *args, **kwargs)


def sharper_later(func, q, *args, **kwargs):
    return own_kernel(q if kwargs["transformer_options"]["sigmas"][0] > 0.99 else q * 2, *args, **kwargs)


def nan_later(func, q, *args, **kwargs):
    """A pack's own kernel, which overflows from the second step on."""
    return own_kernel(q if kwargs["transformer_options"]["sigmas"][0] > 0.99 else q * torch.inf, *args, **kwargs)


fault = ""


def _sageattn_int8_fp8_nhd(qkv, dtype):
    """It has the name and the manners of KJNodes' function: it empties its list, and centres k in place."""
    q, k, v = (qkv.pop(0).transpose(1, 2) for _ in range(3))
    k.sub_(k.mean(2, keepdim=True))
    with torch._C.DisableTorchFunction():  # a compiled kernel makes no torch call
        out = F.scaled_dot_product_attention(q.half().to(dtype), k.half().to(dtype), v)
    return out.transpose(1, 2).contiguous() * (torch.nan if fault else 1)


def sageattn_forward(self, x, freqs, transformer_options=None):
    qkv = [layer(x).unflatten(2, (self.num_heads, -1)) for layer in (self.q, self.k, self.v)]
    return self.o(_sageattn_int8_fp8_nhd(qkv, x.dtype).view(x.shape))


def _heads(x, options):
    return x.unflatten(2, (options["n_heads"], -1)).transpose(1, 2)


def without_options(q, k, v, options):
    """As IPAdapter and AnimateDiff call it."""
    return attention.attention_pytorch(q, k, v, options["n_heads"])


def on_torch(q, k, v, options):
    return F.scaled_dot_product_attention(*(_heads(x, options) for x in (q, k, v))).transpose(1, 2).flatten(2)


def by_hand(q, k, v, options):
    q, k, v = (_heads(x, options) for x in (q, k, v))
    return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)


OVERRIDES = {
    "quantised": _with_own_kernel,
    "slightly_sharper": lambda: slightly_sharper,
    "nan_later": lambda: nan_later,
    "sharper_later": lambda: sharper_later,
}
REPLACEMENTS = {function.__name__: function for function in (without_options, on_torch, by_hand)}
