"""FlexAttention, really compiled for this CPU. Each variant takes a C++ compile, so there are few."""

import random
import shutil
from dataclasses import replace

import attnswitch
import pytest
import torch
from attnswitch.patcher.backends import flex
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.device import EXAMPLES, describe
from attnswitch.patcher.masks.layout import Block, Layout
from exact import assert_exact, exact, tensors
from triton_kernel.kernel_cases import check, draw_layout

CPU = torch.device("cpu")
REFUSALS = flex.BACKEND.refusals(describe(CPU), CallSpec()) or ([] if shutil.which("g++") else ["g++ is missing"])
compiles = pytest.mark.skipif(bool(REFUSALS), reason=f"FlexAttention cannot run here: {REFUSALS}")


@compiles
def test_layouts_agree_with_fp64_and_later_ones_cause_no_compile():
    for seed in range(12):
        layout = draw_layout(random.Random(seed), 2, 300, 270, CPU, spans=seed % 2, biased=True)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            check(*tensors(2, 4, 300, 270, 40, key_heads=2, seed=seed), layout, fused=flex.fused)


@compiles
@pytest.mark.parametrize("boolean", [True, False])
def test_a_broadcast_bias_with_a_dead_row_agrees_with_fp64(boolean):
    bias = torch.randn(2, 1, 150, 77, generator=torch.Generator().manual_seed(0))
    bias[:, :, 5] = -torch.inf
    q, k, v = tensors(2, 2, 150, 77, 40)
    mask = bias > 0 if boolean else bias
    assert_exact(attnswitch.attention(q, k, v, mask, backend="flex", strict=True), exact(q, k, v, mask))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the flex backend needs torch 2.7")
def test_hidden_tiles_are_left_out_and_full_ones_skip_the_mask():
    blocks = (
        Block(slice(0, 1), slice(0, 128), slice(0, 200)),
        Block(slice(0, 1), slice(128, 256), slice(256, 384)),
    )
    mask = flex._masking(Layout("segments", blocks), 1, 256, 384, CPU).block_mask
    assert mask.to_dense()[0, 0].tolist() == [[1, 1, 0], [0, 0, 1]]
    assert mask.kv_num_blocks.flatten().tolist() == [1, 0]
    assert mask.full_kv_indices[..., 0].flatten().tolist() == [0, 2]


def test_it_says_why_it_cannot_run():
    card = EXAMPLES["RTX 4090 (Ada), Windows"]
    assert flex.BACKEND.refusals(card, CallSpec()) == ["triton is not installed"]
    card = replace(card, libraries=(("triton-windows", "3.7.1"),))
    assert flex.BACKEND.refusals(card, CallSpec(bias=True)) == []
    assert flex.BACKEND.refusals(card, CallSpec(grad=True)) == ["it has no backward pass"]
    assert flex.BACKEND.refusals(replace(card, torch=(2, 5)), CallSpec()) == ["it needs torch 2.7 or newer"]
