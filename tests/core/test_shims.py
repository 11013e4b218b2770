import re
from pathlib import Path

import attnswitch
import pytest
import torch
import torch.nn.functional as F
from attnswitch.patcher.shims import xformers
from attnswitch.patcher.shims.flash_attn import flash_attn_func, flash_attn_varlen_func
from attnswitch.patcher.shims.sageattention import sageattn, sageattn_varlen
from attnswitch.patcher.shims.xformers import memory_efficient_attention
from exact import assert_exact, exact, exact_varlen, tensors
from fakes import Attend, keep, rows

INPUTS = tensors(2, 4, 6, 9, 8)
BY_TOKEN = [x.transpose(1, 2) for x in INPUTS]
BIAS = torch.randn(2, 4, 6, 9, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "bias,meaning",
    [
        (None, {}),
        (BIAS, {"mask": BIAS}),
        (BIAS.flatten(0, 1), {"mask": BIAS}),
        (xformers.LowerTriangularMask(), {"causal": True}),
    ],
)
def test_xformers_with_three_four_and_five_axes(bias, meaning):
    expected = exact(*INPUTS, scale=0.5, **meaning)
    out = memory_efficient_attention(*BY_TOKEN, bias, scale=0.5, op=None)
    assert out.is_contiguous()
    assert_exact(out, expected.transpose(1, 2))
    grouped = memory_efficient_attention(*(x.unflatten(2, (2, 2)) for x in BY_TOKEN), bias, scale=0.5)
    assert_exact(grouped, expected.transpose(1, 2).unflatten(2, (2, 2)))
    bias = bias.flatten(0, -3) if torch.is_tensor(bias) else bias
    assert_exact(memory_efficient_attention(*(x.flatten(0, 1) for x in INPUTS), bias, 0, 0.5), expected.flatten(0, 1))


def test_xformers_block_diagonal_masks():
    q, k, v = (x[:1] for x in BY_TOKEN)
    mask = xformers.BlockDiagonalMask.from_seqlens([3, 3], [7, 2])
    assert_exact(memory_efficient_attention(q, k, v, mask)[0], exact_varlen(q[0], k[0], v[0], [0, 3, 6], [0, 7, 9]))
    causal = xformers.BlockDiagonalMask.from_seqlens([7, 2]).make_causal()
    expected = exact_varlen(k[0], k[0], v[0], [0, 7, 9], [0, 7, 9], causal=True)
    assert_exact(memory_efficient_attention(k, k, v, causal)[0], expected)
    with pytest.raises(NotImplementedError, match="as many keys as queries"):
        memory_efficient_attention(q, k, v, mask.make_causal())
    with pytest.raises(ValueError, match="batch of 1"):
        memory_efficient_attention(*BY_TOKEN, mask)
    with pytest.raises(NotImplementedError, match="has no AttentionBias"):
        memory_efficient_attention(q, k, v, xformers.AttentionBias())


def test_sageattn_in_both_layouts_and_in_the_place_of_sdpa():
    assert_exact(sageattn(*INPUTS, sm_scale=0.5, smooth_k=False), exact(*INPUTS, scale=0.5))
    out, sums = sageattn(*BY_TOKEN, tensor_layout="NHD", return_lse=True)
    assert_exact(out, exact(*INPUTS).transpose(1, 2))
    assert_exact(sums, (INPUTS[0].double() @ INPUTS[1].double().mT / 8**0.5).logsumexp(3))
    assert_exact(sageattn(*INPUTS, attn_mask=BIAS, dropout_p=0.0, scale=0.5), exact(*INPUTS, BIAS, scale=0.5))
    q, k, v = (x[0] for x in BY_TOKEN)
    packed = sageattn_varlen(q, k, v, torch.tensor([0, 3, 6]), torch.tensor([0, 7, 9]), 3, 7)
    assert_exact(packed, exact_varlen(q, k, v, [0, 3, 6], [0, 7, 9]))
    with pytest.raises(NotImplementedError, match="window"):
        sageattn(*INPUTS, window=3)
    with pytest.raises(ValueError, match="tensor_layout"):
        sageattn(*INPUTS, "BHLD")


class Block(torch.nn.Module):
    def forward(self, x, offsets):
        x = flash_attn_func(x, x, x)
        x = memory_efficient_attention(x, x, x)
        x = sageattn(x, x, x, "NHD").flatten(0, 1)
        return flash_attn_varlen_func(x, x, x, offsets, offsets, 6, 6)


OFFSETS = torch.tensor([0, 6, 12])


@pytest.mark.parametrize("compiled", [False, True][: 1 + (torch.__version__ >= "2.8")])
def test_a_stand_ins_calls_belong_to_the_patch_around_them(compiled):
    model = Block()
    stock = model(BY_TOKEN[0], OFFSETS)
    assert sum(row.count for row in attnswitch.report(reset=True).calls) == 4
    handle = attnswitch.patch(model, "chunked")
    run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    assert_exact(run(BY_TOKEN[0], OFFSETS), stock)
    assert rows(handle.report()) == [("chunked", "none", 3), ("chunked", "segments", 1)]
    assert not handle.report().not_reached
    assert not attnswitch.report().calls


def test_a_stand_in_keeps_the_patchs_strictness_and_each_call_has_its_own_layer_name():
    model = torch.nn.ModuleDict({"block": Block()})
    attnswitch.patch(model, "flash2", strict=True)
    with pytest.raises(attnswitch.BackendUnavailable):
        model.block(BY_TOKEN[0], OFFSETS)
    handle, layers = attnswitch.patch(model), []
    handle.router.observer = lambda call, context, run: layers.append(context.layer) or run()
    for _ in range(2):
        model.block(BY_TOKEN[0], OFFSETS)
    assert layers == ["block", "block#2", "block#3", "block#4"] * 2


def ignores_masks(q, k, v, *args, **kwargs):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


@pytest.mark.parametrize("backend", ["auto", "stock", "cpu", "chunked"])
def test_attention_stays_right_after_another_package_replaces_sdpa(backend, monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", ignores_masks)
    mask = keep(9, 4, 7)
    assert_exact(attnswitch.attention(*INPUTS, mask, backend=backend, strict=True), exact(*INPUTS, mask))


def test_a_patched_model_goes_on_working_under_a_replacement_and_says_so(monkeypatch):
    original, mask, model = F.scaled_dot_product_attention, keep(9, 4, 7), Attend()

    def dense_calls_only(q, k, v, mask=None):
        return ignores_masks(q, k, v) if mask is None else original(q, k, v, mask)

    handle = attnswitch.patch(model, "chunked")
    assert not handle.report().notes
    monkeypatch.setattr(F, "scaled_dot_product_attention", dense_calls_only)
    assert torch.equal(model(*INPUTS), ignores_masks(*INPUTS))
    assert_exact(model(*INPUTS, mask), exact(*INPUTS, mask))
    assert rows(handle.report()) == [("chunked", "padding", 1)]
    (note,) = handle.report().notes
    assert "replaced by test_shims.dense_calls_only" in note


def test_no_source_file_computes_with_the_replaceable_name():
    for path in Path(attnswitch.__file__).with_name("patcher").rglob("*.py"):
        assert not re.search(r"(?<!def )scaled_dot_product_attention\(|import .*scaled_dot", path.read_text()), path
