"""Gives the real comfy-kitchen an int8 kernel on a CPU: the stand-in for Sage, with its faults."""

import comfy_kitchen
import sageattention


def int8_attention(q, k, v, scale=None, attn_mask=None):
    assert attn_mask is None
    return sageattention.sageattn(q, k, v, tensor_layout="HND", sm_scale=scale)


comfy_kitchen.int8_attention_is_available = lambda *_: True
comfy_kitchen.int8_attention = int8_attention
comfy_kitchen.prequantize_int8_attention = lambda *tensors, **options: (tensors, options)
comfy_kitchen.int8_attention_from_prequantized = lambda held: int8_attention(*held[0], **held[1])
