"""The Sage adapter on the real kernels of version 1, in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from attnswitch.measure.capture import Capture
from attnswitch.patcher import settings
from attnswitch.patcher.patching import Handle
from attnswitch.patcher.routing.router import Router
from backends.libraries import folder_of


def capture_a_trained_models_call(path):
    from transformers import AutoModel, AutoTokenizer

    name, capture = "distilbert/distilgpt2", Capture()
    router = Router(settings.parse("stock"), lambda call, context, run: capture.add(call, context.layer) or run())
    model = AutoModel.from_pretrained(name)
    ids = AutoTokenizer.from_pretrained(name)((Path(__file__).parents[2] / "LICENSE").read_text() * 2).input_ids
    with Handle(router, {"": model}), torch.no_grad():
        model(torch.tensor([ids[:256]]))
    capture.save(path)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the Triton of older torch has no working interpreter")
def test_the_adapter_avoids_the_faults_that_the_bare_kernel_has(tmp_path):
    capture_a_trained_models_call(tmp_path / "calls.safetensors")
    here = Path(__file__).parent
    paths = os.pathsep.join(map(str, [folder_of("sageattention"), here.parent]))
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    command = [sys.executable, str(here / "sage_interpreted.py"), tmp_path / "calls.safetensors"]
    results = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    print(results)
    bare = results.pop("bare, short and ragged")
    assert bare["error"] > 0.05 and not bare["keys_intact"]
    assert all(result["keys_intact"] for result in results.values())
    assert results.pop("short and ragged")["error"] < 0.002
    for name, result in results.items():
        assert 0.002 < result["error"] < 0.03, name  # quantised, and no worse
