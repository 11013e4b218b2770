"""fp64 attention that shares no code with the product, and inputs to give it."""

import torch


def tensors(batch, heads, queries, keys, size, dtype=torch.float32, *, key_heads=None, seed=0, device="cpu"):
    """q, k and v as models make them: [batch, heads, tokens, size] views of token-major storage."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(queries, heads), (keys, key_heads or heads), (keys, key_heads or heads)]
    return [torch.randn(batch, *shape, size, generator=generator).to(device, dtype).transpose(1, 2) for shape in shapes]


def exact(q, k, v, mask=None, *, causal=False, scale=None, window=None, softcap=0.0):
    """`causal` is aligned top-left and `window` bottom-right. A row that sees no key gives zeros."""
    q, k, v = q.double(), k.double(), v.double()
    if q.ndim > 2 and k.shape[-3] != q.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.double()
    rows, columns = scores.shape[-2:]
    ahead = torch.arange(columns, device=q.device) - torch.arange(rows, device=q.device)[:, None]
    if causal:
        scores = scores.masked_fill(ahead > 0, -torch.inf)
    if window is not None:
        left, right = (torch.inf if side < 0 else side for side in window)
        ahead = ahead - (columns - rows)
        scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
    fully_masked = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(fully_masked, 0).softmax(-1).masked_fill(fully_masked, 0) @ v


def exact_varlen(q, k, v, offsets_q, offsets_k, **options):
    """On packed [tokens, heads, size] tensors."""
    pieces = []
    for index in range(len(offsets_q) - 1):
        queries, keys = slice(*offsets_q[index : index + 2]), slice(*offsets_k[index : index + 2])
        parts = (x.transpose(0, 1) for x in (q[queries], k[keys], v[keys]))
        pieces.append(exact(*parts, **options).transpose(0, 1))
    return torch.cat(pieces)


TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_exact(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=TOLERANCE[actual.dtype], rtol=0)


def scene(batch, heads, tokens, size, dtype=torch.float32, key_heads=None, seed=0):
    """Tokens scattered over a plane, in no order, that attend to their neighbours, as in a trained model."""
    generator = torch.Generator().manual_seed(seed)
    key_heads = key_heads or heads

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    angles = torch.rand(batch, 1, tokens, 2, generator=generator) @ (5 * normal(key_heads, 2, size // 2))
    waves = torch.cat([angles.sin(), angles.cos()], 3)
    k, v = (waves * 4.5 / size**0.25 + 0.1 * normal(*waves.shape), waves.flip(3) + 0.7 * normal(*waves.shape))
    q = waves.repeat_interleave(heads // key_heads, 1) * 4.5 / size**0.25 + 0.1 * normal(batch, heads, tokens, size)
    return [x.transpose(1, 2).contiguous().to(dtype).transpose(1, 2) for x in (q, k, v)]
