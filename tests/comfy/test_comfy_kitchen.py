"""A server that was started with --use-ck-attention. That needs COMFY_TEST_SOURCE to name ComfyUI 0.33 or newer."""

import os

import comfy_server
import numpy
import pytest
from comfy_graphs import difference, sparse, switch
from test_comfy_model import calls
from test_comfy_sage import wan

FLAG = "--use-ck-attention"


@pytest.fixture(scope="module")
def comfy():
    if FLAG not in (comfy_server.install()[0] / "comfy" / "cli_args.py").read_text():
        pytest.skip(f"this ComfyUI has no {FLAG}")
    path = os.pathsep.join(str(comfy_server.HERE / name) for name in ("kitchen_stand_in", "sage_stand_in"))
    with comfy_server.start([FLAG], path=path) as server:
        yield server


def test_a_nan_is_redone_and_a_healthy_call_keeps_its_bits(comfy):
    healthy = wan(comfy, "none")
    assert wan(comfy, "none", switch()).values.tobytes() == healthy.values.tobytes()
    assert numpy.isnan(wan(comfy, "nan").values).any()
    guarded = wan(comfy, "nan", switch())
    assert difference(guarded.values, healthy.values) < 0.01 and "NaN or infinity" in " ".join(guarded.text.split())


def test_it_is_held_to_the_budget(comfy):
    guarded = wan(comfy, "half_the_keys", switch("stock", "fast"))
    assert calls(guarded.text, "stock") == 0 and "over the budget of 5.00%" in guarded.text


def test_sparse_attention_runs_beside_it(comfy):
    assert "sparse on cpu" in wan(comfy, "none", switch("cpu"), sparse(1.0), size=448, steps=3, cfg=1.0).text
