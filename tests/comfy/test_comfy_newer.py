"""The model tests again, and more, on a server that has the attention contract of ComfyUI 0.45."""

import json
import sys

import comfy_server
import pytest
import test_comfy_model
from comfy_graphs import node, sparse, switch, values, workflow
from test_comfy_model import (  # noqa: F401
    calls,
    test_an_override_that_computes_something_else_keeps_its_say_and_is_named,
    test_another_node_keeps_its_effect_before_and_after_the_patch,
    test_another_nodes_choice_of_kernel_becomes_stock,
    test_every_calling_convention_means_what_it_means_in_fp64,
)


@pytest.fixture(scope="module")
def comfy():
    if sys.platform == "win32":
        pytest.skip("the ComfyUI test server is set up with symbolic links and a POSIX environment")
    with comfy_server.start(packs=[comfy_server.HERE / "newer_pack"]) as server:
        yield server


def watched(comfy, name, *patches, kernel="int8", **options):
    graph = workflow(name, ("NewerLayers", {"kernel": kernel}), *patches, **options)
    graph["seen"] = node("NewerSeen", latent=["sample", 0])
    outputs = comfy.run(graph)["outputs"]
    return values(outputs["result"]), outputs["report"]["text"][0], json.loads(outputs["seen"]["text"][0])


@pytest.mark.parametrize(
    ("name", "options", "count", "form"),
    [("sd15", {}, 12, "none"), ("wan", {}, 4, "none"), ("hunyuan_video", {"live": 11}, 8, "padding")],
)
def test_patched_latents_agree_with_stock(comfy, name, options, count, form):
    test_comfy_model.test_patched_latents_agree_with_stock_and_stock_stays_stock(comfy, name, options, count, form)


@pytest.mark.parametrize("name", ["flux", "pixart"])
@pytest.mark.parametrize("backend", ["stock", "auto"])
def test_a_checkpoints_choice_of_kernel_is_stock(comfy, name, backend):
    size = {"size": 64} if name == "flux" else {}
    stock, _, _ = watched(comfy, name, **size)
    patched, text, _ = watched(comfy, name, switch(backend), **size)
    assert calls(text) == 4 and "model (int8)" in text
    assert calls(text, "stock") < 4 or patched.tobytes() == stock.tobytes()
    assert calls(text, "stock") == 4 or backend == "auto"


@pytest.mark.parametrize("ours", [switch(), sparse()], ids=["model", "sparse"])
def test_a_checkpoints_sparse_kernel_is_kept_and_no_other_is_advised(comfy, ours):
    stock, _, _ = watched(comfy, "flux", kernel="sol", size=384)
    patched, text, seen = watched(comfy, "flux", ours, kernel="sol", size=384)
    assert patched.tobytes() == stock.tobytes() and seen["sol"] == calls(text, "stock") == 4
    assert "model (comfy_kitchen_sol)" in text and "already makes attention sparse" in text and "Next" not in text


def test_a_large_call_on_cores_int8_is_quantised_a_few_heads_at_a_time(comfy):
    comfy.run(workflow("flux") | {"seen": node("NewerSeen", latent=["sample", 0])})  # forgets earlier tests' calls
    _, text, seen = watched(comfy, "flux", switch("stock"), ("NewerLargeCall", {}), steps=1, cfg=1.0)
    assert seen["heads"] == [2] * 8 and 1e-3 < seen["error"] < 0.03 and calls(text, "stock") == 1


def test_model_attention_backend_becomes_stock(comfy):
    theirs, _, _ = watched(comfy, "flux", ("NewerBackend", {}), kernel="sol", size=64)
    patched, text, _ = watched(comfy, "flux", switch(), ("NewerBackend", {}), kernel="sol", size=64)
    assert patched.tobytes() == theirs.tobytes()
    assert calls(text, "stock") == 4 and "model (int8)" in text


@pytest.mark.parametrize("before", [[], [("NewerBackend", {})]], ids=["alone", "with_backend"])
def test_beside_cores_sparse_node_every_call_is_counted_and_no_other_is_advised(comfy, before):
    theirs, _, _ = watched(comfy, "flux", *before, ("NewerSparse", {}), size=64, steps=3)
    patched, text, seen = watched(comfy, "flux", *before, ("NewerSparse", {}), switch(), size=64, steps=3)
    assert patched.tobytes() == theirs.tobytes() and (calls(text), seen["sol"]) == (6, 4)
    assert "already makes attention sparse" in text and "Next" not in text and "ypass" not in text


def test_a_race_is_against_the_checkpoints_choice(comfy):
    _, text, seen = watched(comfy, "flux", switch(), size=384)
    assert seen["int8"] >= calls(text, "stock") + 3  # once cold and at least twice timed, whichever route wins
    assert any(
        "in ComfyUI attention_int8" in path.read_text() for path in (comfy.base / "attnswitch").glob("plan*.json")
    )


def test_nothing_that_outlives_a_step_is_made_while_allocations_are_recorded(comfy):
    options = {"kernel": "none", "condition": "regions", "size": 384, "tokens": 48, "cfg": 1.0}
    stock, patched = (watched(comfy, "flux", *more, **options)[2] for more in ([], [switch("chunked")]))
    assert patched["kept_while_recording"] == stock["kept_while_recording"]


@pytest.mark.parametrize("keeps_q", [False, True])
def test_a_sparse_call_writes_to_a_q_that_is_handed_over_and_pauses_the_recording_only_for_small_tensors(
    comfy, keeps_q
):
    comfy.run(workflow("flux") | {"seen": node("NewerSeen", latent=["sample", 0])})  # forgets earlier tests' calls
    nodes = switch("cpu"), sparse(start_percent=0.0), ("NewerHandedOver", {"keeps_q": keeps_q})
    _, text, seen = watched(comfy, "flux", *nodes, kernel="none", steps=1, cfg=1.0)
    assert "cpu/sparse" in text and 0 < seen["error"] < 0.05
    assert seen["output"] == {"in_q": not keeps_q, "q_kept": True} and seen["largest_unrecorded"] <= 2**16
