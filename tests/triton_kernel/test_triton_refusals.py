import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.backends.triton.backend import BACKEND
from attnswitch.patcher.device import EXAMPLES

CARD = replace(EXAMPLES["RTX 4090 (Ada), Windows"], libraries=(("triton-windows", "3.7.1"),))


@pytest.mark.parametrize(
    ("spec", "reasons"),
    [
        (CallSpec(bias=True, head_dim=40, value_dim=40), []),
        (CallSpec(window=True, form="segments"), []),
        (CallSpec(grad=True), ["it has no backward pass"]),
        (CallSpec(softcap=True, dropout=True), ["it has no softcap", "it has no dropout"]),
        (CallSpec(bias=True, causal=True), ["it takes a mask or is_causal, not both"]),
        (CallSpec(bias=True, window=True), ["it takes a mask or a sliding window, not both"]),
        (CallSpec(value_dim=32), ["it needs the same head size in q and v"]),
        (CallSpec(head_dim=512, value_dim=512), ["head size 512 is above its limit of 256"]),
        (CallSpec(torch.float32), ["it takes float16, bfloat16, not float32"]),
    ],
)
def test_it_refuses_what_the_kernel_would_ignore(spec, reasons):
    assert BACKEND.refusals(CARD, spec) == reasons


def test_listing_the_backend_does_not_import_triton():
    code = "import sys, attnswitch.patcher.backends.triton.backend; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
