"""diffusers' own dispatch to Sage, with only the kernel replaced."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import attnswitch
import pytest
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models import attention_dispatch
from fakes import racing
from families import build, output


@pytest.fixture
def faults(monkeypatch):
    """What the kernel's result is multiplied by."""
    factor = [1.01]

    def sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse):
        assert tensor_layout == "NHD"
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
        return torch.einsum("bhqk,bkhd->bqhd", F.softmax(scores, -1), v) * factor[0]

    monkeypatch.setattr(attention_dispatch, "sageattn", sageattn)
    monkeypatch.setattr(attention_dispatch, "_CAN_USE_SAGE_ATTN", True)
    torch.compiler.reset()
    with racing({"stock": 1.0}, others=2.0):
        yield factor


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 16}
    return WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=3, **sizes)


@torch.no_grad()
def step(model):
    generator = torch.Generator().manual_seed(0)
    latent, text = torch.randn(1, 4, 2, 8, 8, generator=generator), torch.randn(1, 5, 16, generator=generator)
    return model(latent, torch.tensor([900]), text).sample


@pytest.mark.parametrize("how", ["set", "context", "compiled"])
def test_sage_keeps_its_bits_until_it_fails(faults, how):
    model = wan()
    native = step(model)
    if how != "context":
        model.set_attention_backend("sage")
    before = model.blocks[0].attn1.processor._attention_backend
    with attention_dispatch.attention_backend("sage") if how == "context" else contextlib.nullcontext():
        healthy = step(model)
        handle = attnswitch.patch(model)
        if how == "compiled":
            model.compile_repeated_blocks(backend="eager", fullgraph=True)
        assert torch.equal(step(model), healthy) and not torch.equal(healthy, native)
        faults[0] = torch.nan
        torch.testing.assert_close(step(model), native)
        assert "NaN or infinity for finite input in blocks.2.attn1" in str(handle.report().notes)
        faults[0] = 1.2
        handle = attnswitch.patch(model, precision="fast")
        torch.testing.assert_close(step(model), native)
        assert "over the budget" in str(handle.report().notes) and not handle.report().not_reached
    assert model.blocks[0].attn1.processor._attention_backend is before


def test_layer_skipping_which_sage_gets_past_stays_without_effect_and_sage_guarded(faults):
    model, inputs = build("qwen_image")
    del inputs["encoder_hidden_states_mask"]
    native = output(model, inputs)
    model.set_attention_backend("sage")
    healthy = output(model, inputs)
    apply_layer_skip(model, LayerSkipConfig([0], skip_attention=False, skip_ff=False, skip_attention_scores=True))
    assert torch.equal(output(model, inputs), healthy)
    attnswitch.patch(model)
    assert torch.equal(output(model, inputs), healthy)
    faults[0] = torch.nan
    torch.testing.assert_close(output(model, inputs), native)


def test_every_thread_is_guarded(faults):
    native = step(model := wan())
    model.set_attention_backend("sage")
    attnswitch.patch(model)
    faults[0] = torch.nan
    with ThreadPoolExecutor(4) as pool:
        for out in pool.map(step, [model] * 40):
            torch.testing.assert_close(out, native)
    assert model.blocks[0].attn1.processor._attention_backend == "sage"
