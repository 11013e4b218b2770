"""`attn_implementation="attnswitch"` for transformers' models."""

from typing import Any

from torch import Tensor, nn

from .. import torch_private
from ..device import version_pair
from ..errors import Unsupported
from . import function_modes
from .functions import attention, varlen_attention

NAME = "attnswitch"


class _Reroute(function_modes.OwnMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_private.sdpa:
            return function_modes.after_others(attention, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if options.get("s_aux") is not None:
        raise Unsupported("attnswitch has no attention sinks. Load this model with attn_implementation='eager'.")
    starts_q, starts_k = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if starts_q is None or starts_k is None:
        with _Reroute():  # its own function, so that every model's conventions stay as for "sdpa"
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise Unsupported("attnswitch cannot add a position bias to packed sequences. Pass a padded batch.")
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    side = (options.get("sliding_window") or 0) - 1
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    out = varlen_attention(
        q,
        k,
        v,
        starts_q,
        cu_seqlens_k=starts_k,
        causal=causal,
        window=(side, side),
        softcap=options.get("softcap"),
        scale=options.get("scaling"),
        max_seqlen_q=options.get("max_length_q"),
        max_seqlen_k=options.get("max_length_k"),
        dropout_p=options.get("dropout", 0.0),
    )
    return out.unflatten(0, (len(query), -1)).contiguous(), None


def register_transformers() -> None:
    """Let transformers' models be loaded with `attn_implementation="attnswitch"`."""
    import transformers

    if version_pair(transformers.__version__) < (5, 0):  # its models bypass the interface, or drop the packing
        raise Unsupported(f"This needs transformers 5, and {transformers.__version__} is installed. Update it.")
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(NAME, _forward)
    AttentionMaskInterface.register(NAME, sdpa_mask)  # without one, transformers passes no mask at all
