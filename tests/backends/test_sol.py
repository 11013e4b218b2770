"""The Sol-Attn adapter on comfy-kitchen's real Python layer, with its CPU reference for the compiled kernel."""

import inspect
import os
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.backends.sol import BACKEND
from attnswitch.patcher.checks import self_test
from attnswitch.patcher.execution.available_routes import routes_for
from exact import exact, scene, tensors
from fake_devices import card, fake_device
from fakes import Attend

H100 = card("H100", "kitchen")


@pytest.fixture
def launches():
    """What reached the kernel. The library's own operator runs before it."""
    with fake_device(H100), ExitStack() as stack:
        kitchen, seen = BACKEND.load(), []

        def kernel(*inputs, **options):
            seen.append(options)
            return kitchen.backends.eager.sol_attn(*inputs, **options)

        def is_available(*arguments):
            inspect.signature(real).bind(*arguments)
            return arguments[1:] in ((), (64,))

        real = kitchen.sol_attn_is_available
        stack.enter_context(mock.patch.object(kitchen.registry, "get_implementation", lambda *_, **__: kernel))
        stack.enter_context(mock.patch.object(kitchen, "sol_attn_is_available", is_available))
        yield seen


def error(out, expected):
    return float((out.double() - expected).norm() / expected.norm())


def test_it_keeps_the_budget_and_the_exact_tokens_on_scattered_tokens(launches):
    inputs, text = scene(1, 1, 2304, 128, torch.float16), slice(-70, None)
    handle = attnswitch.patch(model := Attend(), "sol", "sparse", exact_tokens=[(-70, None)])
    out, expected, (row,) = model(*inputs), exact(*inputs), handle.report().calls
    assert row.route == "sol/sparse" and error(out, expected) < 1.1 * row.error < 0.11
    assert error(out[:, :, text], expected[:, :, text]) < 2e-3
    as_they_lie = BACKEND.sparse(*inputs, 128**-0.5, launches[-1]["topk_ratio"], (2304, 2304))
    assert error(as_they_lie, expected) > 3 * error(out, expected)


def test_it_passes_its_own_self_test(launches):
    assert self_test.run_here("sol", torch.device("cpu"))[1:3] == ("working", "")
    assert launches


@pytest.mark.parametrize("density", [0.0, 1.0])
def test_any_density_is_a_share_of_blocks_and_never_the_threshold(launches, density):
    BACKEND.sparse(*tensors(1, 1, 500, 500, 128, torch.float16), 0.125, density, (448, 448))
    assert 0 < launches[0]["topk_ratio"] < 1


@pytest.mark.parametrize("strides", ["head-major", "transposed", "misaligned"])
def test_any_strides_give_dense_attention_where_every_block_is_a_neighbour(launches, strides):
    arrange = {
        "head-major": torch.Tensor.contiguous,
        "transposed": lambda x: x.mT.contiguous().mT,
        "misaligned": lambda x: torch.nn.functional.pad(x, (3, 0))[..., 3:],
    }[strides]
    q, k, v = map(arrange, tensors(2, 4, 100, 100, 128, torch.float16))
    assert error(BACKEND.sparse(q, k, v, 0.17, 0.5, (64, 64)), exact(q, k, v, scale=0.17)) < 1e-3


def test_more_keys_than_queries_run_within_the_budget(launches):
    q, k, v = scene(1, 2, 4096, 128, torch.float16)
    with attnswitch.patch(model := Attend(), "sol", "sparse", strict=True) as handle:
        out = model(q[:, :, -2304:], k, v)
    assert [row.route for row in handle.report().calls] == ["sol/sparse"]
    assert 1e-3 < error(out, exact(q[:, :, -2304:], k, v)) < 0.125
    assert (launches[0]["sink_q"][1], launches[0]["sink_blocks"][1]) == (36, 64)


def test_it_works_on_the_oldest_version_that_comfyui_pins():
    """In a process of its own, since two versions cannot both register their operators."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "keeps_the_budget"]
    subprocess.run(command, env=os.environ | {"TESTED_KITCHEN": "0.2.39"}, check=True)


def test_a_build_without_the_kernel_says_so_before_the_library_falls_back(launches):
    with pytest.raises(RuntimeError, match="no Sol-Attn kernel for this GPU at head size 96"):
        BACKEND.sparse(*tensors(1, 1, 256, 256, 96, torch.float16), 0.1, 0.5, (256, 256))
    assert not launches


@pytest.mark.parametrize(
    ("device", "spec", "words"),
    [
        (card("Volta", "kitchen"), {}, "needs sm_75"),
        (card("H100"), {}, "comfy-kitchen is not installed"),
        (card("H100", versions={"comfy-kitchen": "0.2.29"}), {}, "too old"),
        (card("H100", versions={"comfy-kitchen": "0.2.41"}), {}, "needs head size 128"),
        (H100, {"dtype": torch.float32}, "not float32"),
        (H100, {"head_dim": 40, "value_dim": 40}, "head sizes 64, 96, 128, 256, not 40"),
        (H100, {"keys": 512}, "no more queries than keys"),
        (H100, {"bias": True}, "no mask"),
        (H100, {"causal": True}, "no causal mode"),
        (H100, {"grad": True}, "no backward pass"),
        (H100, {"exact_only": True}, "full precision"),
    ],
)
def test_refusal(device, spec, words):
    (reason,) = BACKEND.refusals(device, CallSpec(**spec))
    assert words in reason


@pytest.mark.parametrize("machine", ["Turing", "RTX 4090 (Ada), Windows", "RTX 5090", "ROCm"])
def test_it_takes_self_attention_but_fast_mode_never_turns_sparse(machine):
    device = card(machine, "kitchen")
    assert BACKEND.refusals(device, CallSpec()) == []
    for fast in (False, True):
        assert routes_for(BACKEND, device, CallSpec(), True, fast) == (
            [],
            'it is sparse, so pass precision="sparse" to allow it',
        )
