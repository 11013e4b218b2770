"""The model tests again, and more, on a server that has the attention contract of ComfyUI 0.45."""

import json
import sys

import comfy_server
import pytest
from comfy_graphs import node, switch, values, workflow
from test_comfy_model import (  # noqa: F401
    calls,
    test_an_override_that_computes_something_else_keeps_its_say_and_is_named,
    test_another_node_keeps_its_effect_before_and_after_the_patch,
    test_another_nodes_choice_of_kernel_becomes_stock,
    test_every_calling_convention_means_what_it_means_in_fp64,
    test_patched_latents_agree_with_stock_and_stock_stays_stock,
)


@pytest.fixture(scope="module")
def comfy():
    if sys.platform == "win32":
        pytest.skip("the ComfyUI test server is set up with symbolic links and a POSIX environment")
    with comfy_server.start(packs=[comfy_server.HERE / "newer_pack"]) as server:
        yield server


def watched(comfy, name, *patches, int8=True, **options):
    graph = workflow(name, ("NewerLayers", {"int8": int8}), *patches, **options)
    graph["seen"] = node("NewerSeen", latent=["sample", 0])
    outputs = comfy.run(graph)["outputs"]
    return values(outputs["result"]), outputs["report"]["text"][0], json.loads(outputs["seen"]["text"][0])


@pytest.mark.parametrize("name", ["flux", "pixart"])
@pytest.mark.parametrize("backend", ["stock", "auto"])
def test_a_checkpoints_choice_of_kernel_is_stock_and_frees_its_inputs_early(comfy, name, backend):
    size = {"size": 64} if name == "flux" else {}
    stock, _, _ = watched(comfy, name, **size)
    patched, text, seen = watched(comfy, name, switch(backend), **size)
    assert seen["freed"] == [True] * calls(text, "stock") and calls(text) == 4 and "model (int8)" in text
    assert calls(text, "stock") < 4 or patched.tobytes() == stock.tobytes()
    assert calls(text, "stock") == 4 or backend == "auto"


def test_a_race_is_against_the_checkpoints_choice(comfy):
    _, _, seen = watched(comfy, "flux", switch(), size=384)
    assert seen["int8"] > len(seen["freed"])
    assert any(
        "in ComfyUI attention_int8" in path.read_text() for path in (comfy.base / "attnswitch").glob("plan*.json")
    )


def test_nothing_that_outlives_a_step_is_made_while_allocations_are_recorded(comfy):
    options = {"int8": False, "condition": "regions", "size": 384, "tokens": 48, "cfg": 1.0}
    stock, patched = (watched(comfy, "flux", *more, **options)[2] for more in ([], [switch("chunked")]))
    assert patched["kept_while_recording"] == stock["kept_while_recording"]
