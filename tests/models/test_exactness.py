"""A default patch gives stock's result, whatever came before and whatever else is going on."""

import copy
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import attnswitch
import attnswitch.flash_compat
import pytest
import torch
from attnswitch.patcher.execution import call_keys
from attnswitch.patcher.hosts import discovery
from attnswitch.patcher.masks import recent
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.attention_processor import Attention, AttnProcessor
from exact import assert_exact, exact, tensors
from fakes import Attend, keep, racing
from families import build, distance, output
from torch.utils.checkpoint import checkpoint

KEYS = 48


@pytest.fixture(autouse=True)
def routes_win_where_much_is_hidden():
    def seconds(name, probe):
        if name == "stock":
            return 100.0
        return (
            120.0 if probe.mask is None else 120 * float((probe.mask.float() > (probe.mask.min() + 0.5)).float().mean())
        )

    with mock.patch.object(call_keys, "is_small", return_value=False), racing(seconds):
        yield


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Attend(), Attend()

    def forward(self, q, k, v, mask, timestep, reentrant=None):
        for layer in (self.first, self.second):
            q = layer(q, k, v, mask) if reentrant is None else checkpoint(layer, q, k, v, mask, use_reentrant=reentrant)
        return q


def random_mask(draw, buffer):
    """Some live in a buffer that NumPy refills, of which torch knows nothing."""
    kind = draw.choice(["none", "padding", "refilled", "refilled", "regions", "additive"])
    padding = keep(KEYS, *(draw.choice([2, 5, KEYS - 1, KEYS]) for _ in range(2)))
    if kind == "refilled":
        buffer.numpy()[:] = padding.numpy()
        return buffer
    regions = torch.arange(32)[:, None] % 3 == (torch.arange(KEYS) + draw.randrange(3)) % 3
    return {"padding": padding, "regions": regions, "additive": torch.where(padding, 0.0, -1e4)}.get(kind)


def random_calls(model, handle, seed):
    draw, buffer, timesteps = random.Random(seed), keep(KEYS, 1, 1), torch.tensor([900, 500, 100])
    for call in range(14):
        if draw.random() < 0.2:
            draw.choice([handle.reset, lambda: handle.set_step(draw.randrange(3), 3)])()
        trains, mask = draw.random() < 0.5, random_mask(draw, buffer)
        q, k, v = (x.requires_grad_(trains) for x in tensors(2, 2, 32, KEYS, 8, seed=call))
        reentrant = draw.choice([None, False, True]) if trains else None
        with torch.enable_grad() if trains else draw.choice([torch.no_grad, torch.inference_mode])():
            out = model(q, k, v, mask, timesteps[draw.choice([0, 0, 1, 2])], reentrant)
        expected = exact(exact(q, k, v, mask), k, v, mask)
        assert_exact(out, expected)
        if trains:
            out.sin().sum().backward()
            for x, gradient in zip((q, k, v), torch.autograd.grad(expected.sin().sum(), (q, k, v)), strict=True):
                torch.testing.assert_close(x.grad, gradient, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_random_calls_masks_timesteps_threads_and_gradients_give_stocks_result(seed):
    handle, threads = attnswitch.patch(model := Denoiser()), 1 + seed % 3
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda thread: random_calls(model, handle, 10 * seed + thread), range(threads)))
    assert any(choice.route != "stock" for choices in handle.plan.choices.values() for choice in choices.values())


@pytest.mark.parametrize(
    ("family", "argument"), [("qwen_image", "encoder_hidden_states_mask"), ("pixart", "encoder_attention_mask")]
)
def test_checkpointing_with_a_long_prompt_and_then_a_short_one_gives_stocks_gradients(family, argument):
    stock, inputs = build(family)
    stock.train().enable_gradient_checkpointing()
    attnswitch.patch(patched := copy.deepcopy(stock))
    tokens = inputs[argument].shape[1]
    for timestep, live in ((900, tokens - 1), (500, 1), (100, tokens - 1)):
        mask = (torch.arange(tokens) < live).to(inputs[argument].dtype).repeat(2, 1)
        batch = inputs | {argument: mask, "timestep": torch.full_like(inputs["timestep"], timestep)}
        gradients = []
        for model in (stock, patched):
            model.zero_grad()
            torch.manual_seed(0)
            model(**batch).sample.square().mean().backward()
            gradients.append(torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]))
        assert distance(*gradients) < 1e-4


@pytest.mark.parametrize("backend", ["auto", "cpu", "chunked"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_layer_whose_scores_diffusers_skips_stays_skipped(backend, patch_first):
    (stock, inputs), (patched, _) = build("qwen_image"), build("qwen_image")
    plain = output(stock, inputs)
    skip = LayerSkipConfig([0], "transformer_blocks", skip_attention=False, skip_ff=False, skip_attention_scores=True)
    steps = [lambda: apply_layer_skip(patched, skip), lambda: attnswitch.patch(patched, backend)]
    for step in reversed(steps) if patch_first else steps:
        step()
    apply_layer_skip(stock, skip)
    assert (
        distance(output(patched, inputs), output(stock, inputs)) < 1e-5 < 1e-2 < distance(output(stock, inputs), plain)
    )


@pytest.mark.parametrize("habit", ["no_grad", "edits k"])
def test_a_classic_processors_weights_are_those_of_the_moment_at_which_it_asked(habit):
    class Processor(AttnProcessor):
        def __call__(self, attn, x, **_):
            q, k, v = (attn.head_to_batch_dim(layer(x)) for layer in (attn.to_q, attn.to_k, attn.to_v))
            with torch.no_grad():
                weights = attn.get_attention_scores(q, k)
                if habit == "edits k":
                    k.zero_()
            return torch.bmm(weights, v)

    stock, x = Attention(16, heads=2, dim_head=8, processor=Processor()), torch.randn(1, 24, 16)
    attnswitch.patch(patched := copy.deepcopy(stock), "cpu")
    outputs = [model(x) for model in (stock, patched)]
    sum(outputs).sum().backward()
    assert_exact(*outputs)
    assert_exact(patched.to_v.weight.grad, stock.to_v.weight.grad)
    assert patched.to_q.weight.grad is None


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda context, weights: (weights * 255).round() / 255)
    backward = staticmethod(lambda context, gradient: gradient)


def with_a_passing_scale(attn, q, k, v):
    attn.scale *= 2
    weights = attn.get_attention_scores(q, k)
    attn.scale /= 2
    return torch.bmm(weights, v)


def with_a_late_hook(attn, q, k, v):
    out = torch.bmm(weights := attn.get_attention_scores(q, k), v)
    if weights.requires_grad:
        weights.register_hook(torch.zeros_like)
    return out


def through_a_function(attn, q, k, v):
    return torch.bmm(Rounded.apply(attn.get_attention_scores(q, k)), v)


def through_a_checkpoint(attn, q, k, v):
    return torch.utils.checkpoint.checkpoint(torch.bmm, attn.get_attention_scores(q, k), v, use_reentrant=True)


@pytest.mark.parametrize("use", [with_a_passing_scale, with_a_late_hook, through_a_function, through_a_checkpoint])
def test_any_use_of_a_classic_processors_weights_gives_stocks_result_and_gradients(use):
    def processor(attn, x, **_):
        return use(attn, *(attn.head_to_batch_dim(layer(x)) for layer in (attn.to_q, attn.to_k, attn.to_v)))

    stock, x = Attention(16, heads=2, dim_head=8, processor=processor), torch.randn(1, 24, 16)
    attnswitch.patch(patched := copy.deepcopy(stock))
    with torch.no_grad():
        assert_exact(patched(x), stock(x))
    (stock(x) + patched(x)).square().sum().backward()
    assert torch.equal(patched.to_q.weight.grad, stock.to_q.weight.grad)


@torch.no_grad()
def test_a_class_with_scores_of_its_own_keeps_them():
    class Halved(Attention):
        def get_attention_scores(self, *inputs):
            return super().get_attention_scores(*inputs) / 2

    model, x = Halved(16, heads=2, dim_head=8, processor=AttnProcessor()), torch.randn(1, 24, 16)
    stock = model(x)
    attnswitch.patch(model, "cpu")
    assert torch.equal(model(x), stock)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_backward_pass_asks_for_no_step(reentrant):
    class Model(torch.nn.Sequential):
        def forward(self, timestep, *inputs):
            return torch.utils.checkpoint.checkpoint(self[0], *inputs, use_reentrant=reentrant)

    attnswitch.patch(model := Model(Attend()), "cpu", "fast", exact_steps=1)
    q, k, v = (x.requires_grad_() for x in tensors(1, 2, 16, 16, 8))
    model(torch.tensor([500.0]), q, k, v).sum().backward()
    assert_exact(q.grad, torch.autograd.grad(exact(q, k, v).sum(), q)[0])


def test_a_denoiser_is_not_taken_for_a_vae_by_the_name_of_its_file():
    model = type("DiT", (torch.nn.Sequential,), {"__module__": "train_dit_vavae"})(Attend())
    assert not discovery.autoencoder_parts(model) and discovery.autoencoder_parts(build("vae")[0])


def test_no_copy_of_a_mask_outlives_the_patch_and_a_report_does_not_scan_the_heap():
    with attnswitch.patch(model := Attend(), "cpu") as handle:
        model(*tensors(2, 2, 32, KEYS, 8), keep(KEYS, 5, 2))
        with mock.patch.multiple(gc, get_objects=None, get_referrers=None):
            assert handle.report().calls and recent._masks
    assert not recent._masks


def test_compare_takes_a_model_that_calls_a_shim():
    class Flash(torch.nn.Module):
        def forward(self, *inputs):
            return attnswitch.flash_compat.flash_attn_func(*inputs)

    model = Flash()
    result = attnswitch.compare(model, lambda seed: model(*tensors(1, 16, 2, 2, 8, seed=seed)), [0.1], progress=False)
    assert [sum(row.count for row in trial.report.calls) for trial in result.rows] == [1, 1]
