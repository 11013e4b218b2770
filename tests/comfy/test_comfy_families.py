"""MiniMax H3, LTX-2 and Qwen-Image editing on ComfyUI's own classes, and models with a sparse pattern of their own."""

import pytest
from comfy_graphs import node, run, sparse, switch, workflow


def structured(comfy, name, **options):
    nodes = switch("cpu"), sparse(start_percent=0.0), ("TinyStructure", {})
    done = run(comfy, workflow(name, *nodes, cfg=1.0, **options))
    assert "2 sparse on cpu" in done.text, done.text
    return done.state["calls"][-1]


def test_h3_is_sparse_where_references_are_most_of_the_tokens_and_its_text_and_audio_are_dense(comfy):
    tokens, exact_at_the_start, exact_share = structured(comfy, "h3", condition="references", size=384, tokens=40)
    audio = tokens - 40 - 16 * 144
    assert exact_at_the_start >= 40 and 0 < audio < 100 and (40 + audio) / tokens <= exact_share < 0.26


def test_qwen_images_editing_is_sparse_and_its_text_is_dense(comfy):
    tokens, exact_at_the_start, exact_share = structured(
        comfy, "qwen_image", condition="references", size=512, tokens=400
    )
    assert tokens == 400 + 2 * 1024 and exact_at_the_start >= 400 and exact_share < 0.4


def test_ltx2_is_sparse_only_among_its_videos_own_tokens(comfy):
    assert structured(comfy, "ltx2", size=1024)[0] == 2048


@pytest.mark.parametrize(
    ("checkpoint", "lora", "evidence"),
    [
        ("tiny_gated", "slapstick", "it has to_gate_compress layers"),
        ("tiny_wan", "turbo_SLA_4step", "going by the name turbo_SLA_4step.safetensors"),
        ("tiny_wan", "slapstick", None),
    ],
)
def test_a_model_that_was_trained_for_a_sparse_pattern_is_left_alone(comfy, checkpoint, lora, evidence):
    loader = "LoraLoaderModelOnly", {"lora_name": f"{lora}.safetensors", "strength_model": 1.0}
    graph = workflow("wan", switch("cpu"), sparse(start_percent=0.0), loader, ("TinyClusters", {}), cfg=1.0)
    graph["load"] = node("UNETLoader", unet_name=f"{checkpoint}.safetensors", weight_dtype="default")
    text = " ".join(run(comfy, graph).text.split())
    assert ("sparse on cpu" in text) == (evidence is None)
    assert (
        evidence is None
        or f"No call ran sparse: the model was trained for a sparse pattern of its own ({evidence})" in text
    )
