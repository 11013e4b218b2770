import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from attnswitch.patcher.backends.base import Traits
from attnswitch.patcher.backends.triton.backend import BACKEND
from attnswitch.patcher.device import EXAMPLES

CARD = replace(EXAMPLES["RTX 4090 (Ada), Windows"], libraries=(("triton-windows", "3.7.1"),))


@pytest.mark.parametrize(
    ("traits", "reasons"),
    [
        (Traits(bias=True, head_dim=40, value_dim=40), []),
        (Traits(window=True, form="segments"), []),
        (Traits(grad=True), ["it has no backward pass"]),
        (Traits(softcap=True, dropout=True), ["it has no softcap", "it has no dropout"]),
        (Traits(bias=True, causal=True), ["it takes a mask or is_causal, not both"]),
        (Traits(bias=True, window=True), ["it takes a mask or a sliding window, not both"]),
        (Traits(value_dim=32), ["it needs the same head size in q and v"]),
        (Traits(head_dim=512, value_dim=512), ["head size 512 is above its limit of 256"]),
        (Traits(torch.float32), ["it takes float16, bfloat16, not float32"]),
    ],
)
def test_it_refuses_what_the_kernel_would_ignore(traits, reasons):
    assert BACKEND.refusals(CARD, traits) == reasons


def test_listing_the_backend_does_not_import_triton():
    code = "import sys, attnswitch.patcher.backends.triton.backend; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
