"""A random call in one of ComfyUI's conventions, and its error against fp64."""

import random

import torch
from comfy.ldm.modules import attention


def error_of(seed, options):
    pick, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    batch, heads, size, group = pick([1, 2, 3]), pick([2, 4]), pick([8, 40]), pick([1, 1, 2])
    queries, keys = pick([(5, 9), (33, 33), (2, 70), (640, 700)])
    q = torch.randn(batch, heads, queries, size, generator=generator)
    k, v = torch.randn(2, batch, heads // group, keys, size, generator=generator)
    extra = {"enable_gqa": True} if group > 1 else {}
    extra.update(pick([{}, {"scale": 0.3}, {"attn_precision": torch.float32}, {"a_future_option": 1}]))

    shapes = [(queries, keys), (batch, 1, keys), (batch, queries, keys), (1, heads, queries, keys)]
    mask, bias = None, 0.0
    if shape := pick([None, (batch, 1, 1, keys), *shapes]):
        keep = torch.rand(shape, generator=generator) < 0.5
        keep[..., 0] = True
        hidden = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
        mask = pick([keep, hidden, torch.randn(shape, generator=generator)])
        bias = (hidden if mask is keep else mask).double()
        bias = bias[:, None] if bias.ndim == 3 else bias
    full_k, full_v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    expected = (q.double() @ full_k.mT * extra.get("scale", size**-0.5) + bias).softmax(-1) @ full_v

    has_heads, keeps_heads = pick([True, False]), pick([True, False])
    tensors = [x if has_heads else x.transpose(1, 2).flatten(2) for x in (q, k, v)]
    args, named = pick([((heads, mask), {}), ((), {"heads": heads, "mask": mask})])
    extra.update(named, skip_reshape=has_heads, skip_output_reshape=keeps_heads, transformer_options=options)
    out = attention.optimized_attention(*tensors, *args, **extra)
    expected = expected if keeps_heads else expected.transpose(1, 2).flatten(2)
    assert out.shape == expected.shape, f"seed {seed}: {out.shape} for {expected.shape}"
    return float((out - expected).abs().max())
