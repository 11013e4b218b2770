"""The kernels as compiled for an RTX 4090, run in the PTX emulator. It shows what the interpreter cannot."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from attnswitch.patcher import device
from attnswitch.patcher.checks import self_test
from backends.libraries import folder_of

pytest.importorskip("triton", reason="Triton is not installed")

from ptx_emulator import emulated
from triton_kernel import block_cases, kernel_cases, sparse_cases

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator is built with g++")
MASKED = [
    *(case for case in kernel_cases.CASES if case[0] is kernel_cases.huge_scores),
    (kernel_cases.random_layout, 0),
    (kernel_cases.random_band, 0),
    (kernel_cases.hidden_tiles, -torch.inf),
    (block_cases.lists_with_huge_scores,),
    (block_cases.lists_at_head_size, 128),
]


def emulate(case, backwards=False):
    check, *arguments = case
    card = device.Device("nvidia", "emulator", 89, libraries=device.installed_libraries())
    with (
        mock.patch.object(device, "describe", lambda _: card),
        mock.patch.object(self_test, "result_of", lambda name, _: self_test.SelfTestResult(name, "working")),
        emulated(89, backwards) as launches,
    ):
        check(torch.device("cpu"), *arguments)
    return launches


@pytest.mark.parametrize("case", [*sparse_cases.CASES, *MASKED], ids=kernel_cases.case_name)
def test_compiled_kernel_agrees_with_its_reference(case):
    assert emulate(case)


def test_the_whole_chain_passes_with_its_warps_and_programs_in_reverse_order():
    launches = emulate((sparse_cases.end_to_end, 128), backwards=True)
    products = {name for launch in launches if launch.name == "attend" for name in launch.opcodes if "mma" in name}
    assert any("s8.s8" in name for name in products)


def test_every_kernel_compiles_and_is_right_on_the_oldest_triton():
    """In a process of its own, which finds that version first."""
    chosen = "agrees and (end_to_end or 128-torch or huge_scores-40 or hidden_tiles or lists_at)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    path = os.pathsep.join(filter(None, [str(folder_of("triton")), os.environ.get("PYTHONPATH")]))
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
