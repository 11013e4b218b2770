"""Checks of the block-list kernel against fp64, shared by Triton's interpreter and real GPUs."""

import random
from unittest import mock

import attnswitch
import torch
from attnswitch.patcher.backends.triton.backend import BACKEND
from attnswitch.patcher.masks.block_lists import BlockLists, ExtraKeys
from exact import assert_exact, exact, tensors

from .kernel_cases import HALVES, HEAD_SIZES

BLOCKS = ((128, 32), (256, 32), (64, 64), (16, 16), (128, 128), (48, 24), (130, 100), (5, 33))


def draw_call(seed, device, size, block, extra, heads=2, query_blocks=3, key_blocks=7, dtype=None):
    """q, k, v and lists in no order, in which the first query block sees no block and the second sees all."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(heads, *shape, generator=generator).to(device)

    lengths = (query_blocks * block[0], key_blocks * block[1], key_blocks * block[1], extra or 0, extra or 0)
    q, k, v, extra_k, extra_v = (normal(length, size).to(dtype or HALVES[seed % 2]) for length in lengths)
    counts = torch.randint(key_blocks + 1, (heads, query_blocks), generator=generator).to(device, torch.int32)
    counts[0, 0], counts[0, 1] = 0, key_blocks
    bias = normal(query_blocks, extra or 0) * 2
    bias[bias < -1] = bias[-1, -1] = bias[0, 0, : (extra or 0) // (1 + seed % 2)] = -torch.inf
    extras = None if extra is None else ExtraKeys(extra_k, extra_v, bias)
    return q, k, v, BlockLists(*block, normal(query_blocks, key_blocks).argsort().int(), counts, extras)


def expected(q, k, v, lists, scale):
    bias = torch.full((*lists.counts.shape, k.shape[1] // lists.key_block), -torch.inf, device=q.device)
    for head, counts in enumerate(lists.counts.tolist()):
        for row, count in enumerate(counts):
            bias[head, row, lists.blocks[head, row, :count]] = 0
    bias = bias.repeat_interleave(lists.key_block, 2)
    if lists.extra:
        k, v = torch.cat([k, lists.extra.k], 1), torch.cat([v, lists.extra.v], 1)
        bias = torch.cat([bias, lists.extra.bias], 2)
    return exact(q, k, v, bias.repeat_interleave(lists.query_block, 1), scale=scale)


def check(q, k, v, lists, scale=None):
    scale = q.shape[2] ** -0.5 if scale is None else scale
    out = BACKEND.blocks(q, k, v, lists, scale)
    assert out.is_contiguous() and out.dtype == q.dtype
    assert_exact(out, expected(q, k, v, lists, scale))


def lists_at_head_size(device, size):
    check(*draw_call(size // 8, device, size, (128, 32), 70, heads=1, key_blocks=5))


def random_lists(device, seed):
    draw = random.Random(seed)
    extra = draw.choice([None, 0, 1, 31, 64, 150])
    check(*draw_call(seed, device, draw.choice(HEAD_SIZES[:11]), BLOCKS[seed % len(BLOCKS)], extra))


def lists_at_any_scale(device, scale):
    check(*draw_call(0, device, 16, (16, 32), 9), scale)


def unlisted_blocks_are_not_read(device, key_block):
    """They hold NaN. An odd count leaves part of a tile over, and the entries past the count name them."""
    q, k, v, lists = draw_call(0, device, 16, (16, key_block), None)
    order = torch.tensor([5, 1, 3, 0, 2, 4, 6], dtype=torch.int32, device=device)
    lists = lists._replace(blocks=order.expand_as(lists.blocks), counts=lists.counts.clamp(max=3))
    want = expected(q, k, v, lists, 0.25)
    for tensor in (k, v):
        tensor.unflatten(1, (7, -1))[:, ::2] = torch.nan
    assert_exact(BACKEND.blocks(q, k, v, lists, 0.25), want)


def only_extra_keys(device):
    check(*draw_call(1, device, 16, (16, 32), 20, key_blocks=0))


def far_blocks(device):
    """Blocks past 2**31 elements. The storage before them is never touched."""
    q, k, _, lists = draw_call(0, device, 16, (16, 32), None, heads=1, key_blocks=3)
    far = torch.empty(1, 2**27 + 96, 16, dtype=k.dtype, device=device)
    far[:, 2**27 :] = k
    out = BACKEND.blocks(q, far, far, lists._replace(blocks=lists.blocks + 2**22), 0.25)
    assert_exact(out, expected(q, k, k, lists, 0.25))


def block_mask(seed, shape, block, share):
    """A bool mask of this shape that keeps about `share` of its blocks."""
    counts = [-(-tokens // size) for tokens, size in zip(shape[2:], block, strict=True)]
    kept = torch.rand(*shape[:2], *counts, generator=torch.Generator().manual_seed(seed)) < share
    return kept.repeat_interleave(block[0], 2).repeat_interleave(block[1], 3)[..., : shape[2], : shape[3]].contiguous()


def draw_masked_call(seed, dtype, device):
    """q, k, v and a mask with a pattern for each head, ragged last blocks and, where it can have them, dead rows."""
    draw = random.Random(seed)
    block = draw.choice([(16, 16), (32, 16), (17, 40), (64, 32)])
    queries, keys = (size * draw.randint(3, 4) + draw.choice([0, 1, size - 1]) for size in block)
    batch, (heads, key_heads) = draw.randint(1, 2), draw.choice([(2, 2), (2, 1), (4, 2)])
    mask = block_mask(seed, (draw.choice([1, batch]), heads, queries, keys), block, 0.4)
    hidden = draw.choice([None, None, -torch.inf, -10000.0, torch.finfo(dtype).min])
    mask[:, 0, : block[0]] = False
    if hidden not in (None, -torch.inf):
        mask[..., : block[1]] |= ~mask.any(-1, keepdim=True)
    if hidden is not None:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, hidden)
    inputs = tensors(batch, heads, queries, keys, draw.choice([8, 20]), dtype, key_heads=key_heads, device=device)
    return *inputs, mask.to(device)


def block_sparse_mask(device, seed):
    """From the public function, through real lowering."""
    q, k, v, mask = draw_masked_call(seed, HALVES[seed % 2], device)
    launcher = BACKEND.load()
    with mock.patch.object(launcher, "attend_blocks", wraps=launcher.attend_blocks) as attend:
        out = attnswitch.attention(q, k, v, mask, enable_gqa=True, backend="triton", strict=True)
    assert_exact(out, exact(q, k, v, mask))
    assert attend.called


def lists_with_huge_scores(device):
    q, k, v, lists = draw_call(1, device, 128, (128, 32), None)
    check(q * 2.0**16, k * 2.0**16, v, lists)


CASES = [
    (lists_with_huge_scores,),
    *((block_sparse_mask, seed) for seed in range(6)),
    *((lists_at_head_size, size) for size in HEAD_SIZES),
    *((random_lists, seed) for seed in range(24)),
    *((lists_at_any_scale, scale) for scale in (0.0, -0.3, 2.0)),
    *((unlisted_blocks_are_not_read, key_block) for key_block in (32, 40, 64)),
    (only_extra_keys,),
    (far_blocks,),
]
