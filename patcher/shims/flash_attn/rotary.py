"""flash-attn's rotary embedding, which is `flash_attn.layers.rotary` in the shim."""

import torch
from torch import Tensor

from ...errors import InputError, Unsupported


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first channels of x, [batch, tokens, heads, size], by cos and sin, [positions, channels / 2]."""
    if cu_seqlens is not None or isinstance(seqlen_offsets, Tensor):
        raise Unsupported("attnswitch's flash_attn shim cannot honour cu_seqlens or a tensor of offsets here.")
    stop, channels = seqlen_offsets + x.shape[1], 2 * cos.shape[-1]
    if x.ndim != 4 or cos.ndim != 2 or len(cos) < stop or channels > x.shape[3]:
        raise InputError(
            f"x {list(x.shape)} and cos {list(cos.shape)} do not fit. "
            "Pass [batch, tokens, heads, head size], and a row for each token of at most half the head size."
        )
    precise = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[seqlen_offsets:stop, None].to(precise) for table in (cos, sin))
    axis = -1 if interleaved else -2  # pairs are neighbours, or half the channels apart
    first, second = x[..., :channels].unflatten(3, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(3)
    out = x if inplace else x.clone()
    out[..., :channels] = turned
    return out


apply_rotary_emb_func = apply_rotary_emb
