"""The Triton kernel and FlexAttention on a real GPU: the interpreter's cases, and what only a GPU can run."""

import random
from importlib.util import find_spec

import pytest
import torch
from attnswitch.patcher.backends import flex
from attnswitch.patcher.backends.triton import backend as triton_backend
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.masks.layout import BIAS, NONE, Block, Layout
from exact import tensors
from triton_kernel import block_cases, kernel_cases

GPU = torch.device("cuda")
pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and torch.version.cuda and find_spec("triton"))
    or torch.cuda.get_device_capability() < (8, 0),
    reason="needs Triton and an NVIDIA GPU of sm_80 or newer",
)


def regional_prompts(text=512, image=4096):
    """Three regions of Flux's image. Each sees its third of the text and all of the image."""
    tokens = torch.arange(text + image, device=GPU)
    region = torch.where(tokens < text, tokens * 3 // text, tokens % 64 * 3 // 64)
    blocks = (Block(slice(0, 1), tokens[region == n], tokens[(region == n) | (tokens >= text)]) for n in range(3))
    return Layout("groups", tuple(blocks))


@pytest.mark.parametrize("case", kernel_cases.CASES + block_cases.CASES, ids=kernel_cases.case_name)
def test_kernel_agrees_with_fp64(case):
    check, *arguments = case
    if check in (kernel_cases.far_offsets, block_cases.far_blocks) and torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of free GPU memory")
    check(GPU, *arguments)


def test_long_block_lists_give_the_same_bits_without_a_host_sync():
    call = block_cases.draw_call(1, GPU, 128, (128, 32), 300, query_blocks=32, key_blocks=256)
    block_cases.check(*call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = (triton_backend.blocks(*call, 0.1) for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)


@pytest.mark.parametrize("layout", [NONE, Layout("padding", (Block(slice(0, 70000), slice(0, 8), slice(0, 5)),))])
def test_a_batch_above_65535_runs_in_one_launch(layout):
    kernel_cases.check(*tensors(70000, 1, 8, 8, 40, torch.bfloat16, device=GPU), layout)


@pytest.mark.parametrize("backend", [triton_backend, flex])
def test_regional_prompts_at_full_length(backend):
    q, k, v = tensors(1, 2, 4608, 4608, 128, torch.bfloat16, device=GPU)
    kernel_cases.check(q, k, v, regional_prompts(), fused=backend.fused)


def test_flex_follows_changing_lengths():
    for seed, (queries, keys) in enumerate([(300, 270), (140, 400), (257, 131), (390, 77)]):
        layout = kernel_cases.draw_layout(random.Random(seed), 2, queries, keys, GPU, spans=False, biased=True)
        q, k, v = tensors(2, 4, queries, keys, 40, torch.float16, key_heads=2, device=GPU)
        kernel_cases.check(q, k, v, layout, fused=flex.fused)


@pytest.mark.parametrize("lowered", [True, False])
def test_a_repeated_call_gives_the_same_bits_without_a_host_sync(lowered):
    q, k, v = tensors(1, 2, 1101, 1101, 80, torch.float16, device=GPU)
    layout, mask = (regional_prompts(77, 1024), None) if lowered else (BIAS, (q @ k.mT)[:, :1] > 0)
    call, first, second = Call(q, k, v, mask, Options(0.1)), torch.zeros_like(q), torch.ones_like(q)
    triton_backend.fused(call, layout, first)
    torch.cuda.set_sync_debug_mode("error")
    try:
        triton_backend.fused(call, layout, second)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)
