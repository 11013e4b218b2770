import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import attnswitch
import pytest
import torch
from families import build, output

diffusers = pytest.importorskip("diffusers", minversion="0.36", reason="context parallelism came with diffusers 0.36")


@pytest.mark.skipif(sys.platform != "linux", reason="gloo is bound to Linux's loopback interface")
@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="the ranks pose as accelerators, which needs torch 2.6")
def test_context_and_tensor_parallelism_in_two_real_processes(tmp_path):
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": str(here.parent), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, here / "ranks.py"]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "meet"], env=environment, stdout=subprocess.PIPE) for rank in "01"
    ]
    printed = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    for rank, text in enumerate(printed):
        results = json.loads(text.splitlines()[-1])
        assert all(result["error"] < 1e-5 and not result["not_reached"] for result in results.values())
        assert [results[f"{kind}_parallel auto"]["tuned"] for kind in ("context", "tensor")] == [rank == 0] * 2
        assert results["sage ulysses"]["unguarded_is_nan"] and results["sage ring"]["unguarded_is_nan"]
        # Each rank has one of the two heads, over all tokens.
        assert results["context_parallel cpu"]["calls"] == [["cpu", "padding", [2, 1, 28, 28, 16]]]
        assert ["cpu", "padding", [2, 1, 16, 12, 16]] in results["tensor_parallel cpu"]["calls"]


def test_ring_attention_is_reported_as_staying_stock():
    model, inputs = build("flux")
    for processor in model.attn_processors.values():
        processor._parallel_config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(ring_degree=2))
    handle = attnswitch.patch(model)
    # Its ring needs GPU kernels, which it calls without SDPA.
    with mock.patch("diffusers.models.transformers.transformer_flux.dispatch_attention_fn", lambda q, *_, **__: q):
        output(model, inputs)
    assert set(handle.report().not_reached.values()) == {
        "ring attention needs the log-sum-exp, so the call stays stock"
    }
