import copy
from functools import partial
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher import torch_private
from attnswitch.patcher.execution import call_keys
from attnswitch.patcher.routing import tuner
from exact import assert_exact, exact, tensors
from fakes import REAL, Attend, backend_as, keep
from families import build, distance, output
from peft import LoraConfig
from torch.utils.checkpoint import checkpoint


@pytest.fixture
def nothing_is_small():
    """So that tiny models are tuned like real ones."""
    with mock.patch.object(call_keys, "is_small", lambda *_: False):
        yield


def train(model, inputs, autocast, steps=6):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses, gradients = torch.optim.SGD(weights, 0.05), [], []
    for _ in range(steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = (model(**inputs).sample.float() - inputs["hidden_states"].float()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None]))
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), gradients[0]


@pytest.mark.parametrize("backend", ["auto", "cpu", "chunked"])
def test_a_lora_trains_as_on_stock_and_loads_into_an_unpatched_model(backend, nothing_is_small, tmp_path):
    base, inputs = build("hunyuan_video")
    base.bfloat16().requires_grad_(False)
    half = {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
    stock = copy.deepcopy(base)
    stock.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v"]))
    for weight in stock.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    stock.train().enable_gradient_checkpointing()
    patched, wide = copy.deepcopy(stock), copy.deepcopy(stock).float()
    with attnswitch.patch(patched, backend, strict=True) as handle:
        losses, gradient = train(patched, half, autocast=True)
    stock_losses, stock_gradient = train(stock, half, autocast=True)
    _, true_gradient = train(wide, {n: x.float() if x.is_floating_point() else x for n, x in half.items()}, False, 1)

    assert losses[-1] < losses[0]
    torch.testing.assert_close(losses, stock_losses, rtol=2**-8, atol=0)
    assert distance(gradient, true_gradient) < 2 * distance(stock_gradient, true_gradient)
    assert ("padding", "grad") in {(row.mask, row.options) for row in handle.report().calls}

    patched.save_lora_adapter(tmp_path)
    untrained = output(base, half)
    base.load_lora_adapter(tmp_path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    trained = output(patched.bfloat16().eval(), half)
    assert torch.equal(output(base, half), trained)
    assert not torch.equal(untrained, trained)


def test_float32_gradients_match_stock_closely():
    stock, inputs = build("hunyuan_video")
    stock.enable_gradient_checkpointing()
    patched = copy.deepcopy(stock)
    attnswitch.patch(patched, "cpu", strict=True)
    assert distance(train(patched, inputs, False, 1)[1], train(stock, inputs, False, 1)[1]) < 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", ["auto", ["flash", "chunked"]])
def test_a_recomputed_forward_takes_the_first_ones_route(reentrant, backend):
    model, mask = Attend(), keep(1024, 9, 4)
    inputs = [x.requires_grad_() for x in tensors(2, 4, 512, 1024, 32)]
    handle = attnswitch.patch(model, backend)
    with backend_as("flash", REAL, features=frozenset()):  # forward only, so a pass without gradients would take it
        checkpoint(lambda *a: model(*a).sin(), *inputs, mask, use_reentrant=reentrant).sum().backward()
    (row,) = handle.report().calls
    assert (row.count, row.options) == (2, "grad")
    assert row.backend != "flash"
    assert_exact(inputs[0].grad, torch.autograd.grad(exact(*inputs, mask).sin().sum(), inputs[0])[0])


@pytest.mark.parametrize("old_torch", [False, True])
def test_a_module_that_checkpoints_its_own_attention_call_still_trains(old_torch, monkeypatch):
    class Inside(torch.nn.Module):
        def forward(self, *inputs):
            return checkpoint(torch.nn.functional.scaled_dot_product_attention, *inputs, use_reentrant=False)

    if old_torch:
        monkeypatch.setattr(torch_private, "can_see_checkpoints", False)
        monkeypatch.setattr(torch_private, "saved_tensor_hooks", lambda _: None)
    model, inputs = Inside(), [x.requires_grad_() for x in tensors(2, 2, 8, 8, 8)]
    handle = attnswitch.patch(model, "chunked")
    model(*inputs, keep(8, 5, 2)).sum().backward()
    assert_exact(inputs[2].grad, torch.autograd.grad(exact(*inputs, keep(8, 5, 2)).sum(), inputs[2])[0])
    assert "stays on stock" in str(handle.report())


def test_training_routes_are_timed_with_their_backward_pass_and_leave_no_gradient():
    inputs = [x.requires_grad_() for x in tensors(2, 4, 512, 1024, 32)]
    backward_passes = []

    def watched(*arguments):
        out = REAL(*arguments)
        if out.requires_grad:
            out.register_hook(backward_passes.append)
        return out

    with backend_as("flash", watched), mock.patch.object(tuner, "tune", wraps=tuner.tune) as tune:
        attnswitch.attention(*inputs)
    assert tune.call_count == 1
    assert len(backward_passes) >= 3  # the check, and at least two timed rounds
    assert all(x.grad is None for x in inputs)


def test_deterministic_mode_reaches_the_backends():
    def limits(device, spec):
        return ["its backward pass is not deterministic"] * spec.deterministic

    attend = partial(attnswitch.attention, *tensors(1, 1, 8, 8, 8), backend="flash", strict=True)
    with backend_as("flash", REAL, limits=limits):
        attend()
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(attnswitch.BackendUnavailable, match="not deterministic"):
                attend()
            inputs, mask = tensors(2, 2, 16, 16, 8), torch.arange(16) % 3 == torch.arange(16)[:, None] % 3
            assert_exact(attnswitch.attention(*inputs, mask, backend="cpu", strict=True), exact(*inputs, mask))
        finally:
            torch.use_deterministic_algorithms(False)


def test_ltx2_gets_a_route_for_each_call_with_offload_a_step_cache_and_8_bit_weights():
    from diffusers.hooks import PyramidAttentionBroadcastConfig, apply_group_offloading

    def steps(backend):
        model, inputs = build("ltx2")
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        apply_group_offloading(model, torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)
        handle = attnswitch.patch(model, backend, strict=True) if backend else None
        cache = PyramidAttentionBroadcastConfig(
            spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500
        )
        model.enable_cache(cache)
        with model.cache_context("cond"):
            return torch.cat(
                [output(model, {**inputs, "hidden_states": inputs["hidden_states"] * n}) for n in (1, 2)]
            ), handle

    patched, handle = steps("cpu")
    assert distance(patched, steps(None)[0]) < 1e-5
    calls = {(*row.shape[2:4], row.mask): row.count for row in handle.report().calls}
    video, audio, text = 32, 7, 12
    assert set(calls) == {
        (video, video, "none"), (audio, audio, "none"), (video, audio, "none"), (audio, video, "none"),
        (video, text, "padding"), (audio, text, "padding"),
    }  # fmt: skip
    assert calls[video, video, "none"] == 3  # the second step came from the cache


def test_selective_checkpointing_sees_nothing_of_tuning_or_checks():
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    saving = partial(
        create_selective_checkpoint_contexts, [torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
    )
    inputs, mask = [x.requires_grad_() for x in tensors(2, 4, 512, 1024, 32)], keep(1024, 11, 4)
    checkpoint(
        lambda *a: attnswitch.attention(*a).sin(), *inputs, mask, use_reentrant=False, context_fn=saving
    ).sum().backward()
    assert_exact(inputs[0].grad, torch.autograd.grad(exact(*inputs, mask).sin().sum(), inputs[0])[0])
    assert not [why for why in attnswitch.report().calls[0].refused.values() if "check" in why or "raised" in why]
