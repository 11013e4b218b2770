"""MiniMax H3, LTX-2 and Qwen-Image editing on diffusers' own classes, and models with a sparse pattern of their own."""

import attnswitch
import diffusers
import pytest
import tiny_pipelines
import torch
from exact import exact, scene
from families import build, output, randomise
from PIL import Image


def structured(target, **options):
    """Patches the target, and gives its long calls the structure that trained weights would. Yields what each did."""
    handle, seen = attnswitch.patch(target, "cpu", "sparse", **options), []

    def observe(call, context, run):
        (batch, heads, queries, size), keys = call.q.shape, call.k.shape[2]
        if min(queries, keys) < 2048:
            return run()
        q, call.k, call.v = scene(batch, heads, keys, size)
        call.q = q[:, :, -queries:]
        out = run()
        is_exact = (out - exact(call.q, call.k, call.v, call.mask)).abs().amax((0, 1, 3)) < 2e-5
        seen.append((context, is_exact))
        return out

    handle.router.observer = observe
    return handle, seen


@pytest.mark.parametrize("picture", [None, Image.new("RGB", (256, 224), "red")], ids=["text", "picture"])
def test_h3_is_sparse_in_its_true_steps_with_text_and_audio_dense(picture):
    pipe, passes = tiny_pipelines.h3(), []
    pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: passes.append(kwargs), with_kwargs=True)
    handle, seen = structured(pipe)
    sizes = {"width": 256, "height": 224, "num_frames": 124}
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipe.vae, "decode", lambda *_, **__: (torch.zeros(1, 3, 1, 8, 8),))  # it takes the longest
        pipe(prompt="a fox", image=picture, num_inference_steps=5, **sizes)
    assert [(context.step, context.steps) for context, _ in seen] == [(n, len(passes)) for n in range(len(passes))]
    is_video = passes[0]["token_tags"] == 0
    assert all(is_exact[~is_video].all() and is_exact[is_video].float().mean() < 0.3 for _, is_exact in seen)
    assert sum(row.count for row in handle.report().calls if row.sparse) == len(passes) > 3


def test_qwen_images_editing_is_sparse_with_its_text_dense():
    model, inputs = build("qwen_image")
    _, seen = structured(model)
    text = {
        "encoder_hidden_states": torch.ones(1, 500, 24),
        "encoder_hidden_states_mask": torch.arange(500)[None] < 450,
    }
    pictures = {"hidden_states": torch.ones(1, 2048, 64), "img_shapes": [[(1, 32, 32), (1, 32, 32)]]}
    output(model, text | pictures | {"timestep": inputs["timestep"][:1]})
    assert seen and all(is_exact[:500].all() and is_exact[500:].float().mean() < 0.3 for _, is_exact in seen)


@pytest.mark.skipif(not hasattr(diffusers, "QwenImage21Transformer2DModel"), reason="this diffusers lacks it")
def test_qwen_image_21_is_sparse_beyond_its_prefix_whose_text_is_dense():
    sizes = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 1, "axes_dims_rope": (4, 6, 6)}
    model = randomise(diffusers.QwenImage21Transformer2DModel(**sizes, context_in_dim=8))
    _, seen = structured(model)
    slots = torch.tensor([False] * 10 + [True] * 64 + [False] * 20 + [True] * 576)[None]
    given = {"hidden_states": torch.ones(1, 256 + 2304, 64), "encoder_hidden_states": torch.ones(1, 94, 8)}
    output(model, given | {"timestep": torch.ones(1), "img_shapes": [[(1, 16, 16), (1, 48, 48)]], "img_mask": slots})
    ((context, is_exact),) = seen
    assert context.dense_keys == ((0, 10), (266, 286)) and len(is_exact) == 2304 and is_exact.float().mean() < 0.3


def test_ltx2_is_sparse_only_among_its_videos_own_tokens():
    model, inputs = build("ltx2")
    handle, _ = structured(model)
    output(model, inputs | {"hidden_states": torch.ones(2, 2048, 128), "height": 32, "width": 32})
    assert {row.layer.rpartition(".")[2] for row in handle.report().layers if row.density} == {"attn1"}


@pytest.mark.parametrize("sign", ["layer", "name"])
def test_a_model_that_was_trained_for_a_sparse_pattern_is_left_alone(sign):
    model, inputs = build("ltx2")
    if sign == "layer":
        model.transformer_blocks[0].attn1.to_gate_compress = torch.nn.Identity()
    else:
        model.register_to_config(_name_or_path="models/FastH3-8step/transformer")
    handle, seen = structured(model)
    output(model, inputs | {"hidden_states": torch.ones(2, 2048, 128), "height": 32, "width": 32})
    assert all(is_exact.all() for _, is_exact in seen)
    assert "was trained for a sparse pattern of its own" in handle.report().verdict.next_step
