"""A server that was started with Sage on, as most video users' is."""

import re
import sys

import comfy_server
import numpy
import pytest
from comfy_graphs import difference, node, run, sparse, switch, workflow
from test_comfy_model import COMPILE, calls


@pytest.fixture(scope="module")
def comfy():
    if sys.platform == "win32":
        pytest.skip("the ComfyUI test server is set up with symbolic links and a POSIX environment")
    with comfy_server.start(["--use-sage-attention"], path=comfy_server.HERE / "sage_stand_in") as server:
        yield server


def wan(comfy, fault, *patches, **options):
    return run(comfy, workflow("wan", ("TinySage", {"fault": fault}), *patches, **options))


@pytest.mark.parametrize("more", [[], [COMPILE]], ids=["eager", "compiled"])
def test_a_nan_from_sage_is_redone_and_named_and_a_healthy_call_keeps_its_bits(comfy, more):
    healthy = wan(comfy, "none", *more)
    assert wan(comfy, "none", switch(), *more).values.tobytes() == healthy.values.tobytes()
    assert numpy.isnan(wan(comfy, "nan", *more).values).any()
    guarded = wan(comfy, "nan", switch(), *more)
    assert difference(guarded.values, healthy.values) < 0.01
    assert "NaN or infinity for finite input at step 2 in blocks.0.self_attn" in " ".join(guarded.text.split())


def test_sage_is_held_to_the_budget(comfy):
    healthy, faulty = wan(comfy, "none"), wan(comfy, "half_the_keys")
    guarded = wan(comfy, "half_the_keys", switch("stock", "fast"))
    assert difference(guarded.values, healthy.values) < 0.01 < difference(faulty.values, healthy.values)
    assert calls(guarded.text, "stock") == 0 and "over the budget of 5.00%" in guarded.text


def test_sparse_attention_reaches_a_compiled_model(comfy):
    nodes = switch("cpu"), sparse(1.0)
    eager, compiled = (wan(comfy, "none", *nodes, *more, size=448, steps=3, cfg=1.0) for more in ([], [COMPILE]))
    assert "2 sparse on cpu" in eager.text and "2 sparse on cpu" in compiled.text
    assert re.search(r"Sparse attention ran in 2 of 6 calls.*largest error", " ".join(compiled.text.split()))


def test_the_calls_of_kjnodes_mem_eff_sage_are_routed_and_guarded(comfy):
    def patched(fault, *nodes, **options):
        return run(comfy, workflow("wan", ("TinyMemEffSage", {"fault": fault}), *nodes, **options))

    healthy, kept = patched(""), patched("", switch("stock"))
    assert (
        kept.values.tobytes() == healthy.values.tobytes() and calls(kept.text) == 4 and "Not reached" not in kept.text
    )
    assert numpy.isnan(patched("nan").values).any()
    assert difference(patched("nan", switch()).values, healthy.values) < 0.01
    assert "2 sparse on cpu" in patched("", switch("cpu"), sparse(1.0, 0.0), size=448, cfg=1.0).text


def test_exact_layers_leave_sage_too(comfy):
    text = wan(comfy, "none", switch(exact_layers="blocks.0.self_attn")).text
    assert (calls(text, "stock"), calls(text)) == (2, 4)


@pytest.mark.parametrize("fault", ["none", "nan"])
def test_wan_video_wrapper_keeps_its_sage_under_guard_in_every_window(comfy, fault):
    def sampled(model, fault):
        graph = {
            "load": node("TinyWrapperModel"),
            "switch": node("AttnSwitchWanVideoWrapper", model=["load", 0], **switch()[1], **sparse()[1]),
            "sample": node("TinyWrapperSampler", model=[model, 0], steps=3, nonce=0, windows=2, sage=fault),
            "report": node("AttnSwitchReport", model=[model, 0], latent=["sample", 0]),
            "result": node("TinyResult", value=["report", 0]),
        }
        return run(comfy, graph)

    stock, guarded = sampled("load", "none"), sampled("switch", fault)
    assert (calls(guarded.text), calls(guarded.text, "stock")) == (12, 12 * (fault == "none"))
    assert (difference(guarded.values, stock.values) > 0) == (fault == "nan") and numpy.isfinite(guarded.values).all()
