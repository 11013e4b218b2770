"""Each adapter against fp64, through its library's real Python interface."""

import random
import subprocess
import sys
from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from attnswitch.measure.meters import with_peak_memory
from attnswitch.patcher import device as devices
from attnswitch.patcher.backends import flash_family
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.call import Options
from attnswitch.patcher.execution.launch import dense
from backends.adapter_checks import ADAPTERS, Case, assert_near, cases_for, check_dropout, check_kernel
from backends.references import CARD, Stream
from exact import exact, tensors
from fake_devices import card, fake_device

FLASH_FAMILY = ["flash", "flash2", "flash3", "flash4"]


@pytest.mark.parametrize(
    ("name", "case", "grad"), [each for name in ADAPTERS for each in cases_for(name, card("H100", name))]
)
def test_kernel_agrees_with_fp64(name, case, grad):
    with fake_device(card("H100", name)) as launches:
        check_kernel(name, case, grad, "cpu")
    if ADAPTERS[name].exact:
        assert {launch.kernel for launch in launches} == {"efficient" if name == "xformers" else name}
        assert launches[-1].backward == grad


@pytest.mark.parametrize("name", [name for name, backend in ADAPTERS.items() if "dropout" in backend.features])
def test_dropout_reaches_both_passes(name):
    with fake_device(card("H100", name)), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        check_dropout(name, "cpu")


@pytest.mark.parametrize("name", FLASH_FAMILY)
def test_any_window_on_any_lengths(name):
    rng = random.Random(0)
    with fake_device(card("H100", name)):
        for _ in range(40):
            queries, keys = (tuple(rng.randint(1, 12) for _ in range(3)) for _ in "qk")
            window = tuple(rng.choice([-1, 0, rng.randint(1, 14)]) for _ in "lr")
            check_kernel(name, Case(queries, keys, size=8, window=window), False, "cpu")
            check_kernel(name, Case(queries[0], keys[0], size=8, window=window), False, "cpu")
            check_kernel(name, Case(queries[0], keys[0], size=8, causal=True), False, "cpu")


@pytest.mark.parametrize("name", ["flash2", "flash3", "flash4"])
@pytest.mark.parametrize(("by_option", "by_torch"), [(False, False), (True, False), (False, True)])
def test_a_deterministic_backward_pass_is_asked_for(name, by_option, by_torch, monkeypatch):
    q, k, v = (x.requires_grad_() for x in tensors(1, 2, 8, 8, 16, torch.float16))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: by_torch)
    with fake_device(card("H100", name)) as launches:
        ADAPTERS[name].dense(q, k, v, None, Options(1.0, deterministic=by_option)).sum().backward()
    assert launches[-1].backward and launches[-1].deterministic == (by_option or by_torch)


@pytest.mark.parametrize(("grad", "tokens"), [(False, [109]), (True, [75, 34])])
def test_many_packed_sequences_are_split_for_the_backward_workspace(grad, tokens, monkeypatch):
    monkeypatch.setattr(flash_family, "WORKSPACE_LIMIT", 4 * 128 * 4 * 64)
    with fake_device(card("H100")) as launches:
        check_kernel("flash", Case((5, 70, 1, 33), (40, 9, 17, 33)), grad, "cpu")
    assert [launch.shape[0] for launch in launches if not launch.backward] == tokens


@pytest.mark.parametrize(
    ("name", "keys", "quantised"),
    [
        ("sage", 4, False),
        ("sage", 256, True),
        ("sage", 257, False),
        ("sage", 4097, True),
        ("kitchen", 255, False),
        ("kitchen", 257, True),
    ],
)
def test_blocks_that_a_quantised_kernel_would_get_wrong_run_exactly(name, keys, quantised):
    with fake_device(card("RTX 4090", name)) as launches:
        check_kernel(name, Case(8, keys), False, "cpu")
    assert bool(launches) == quantised


def install_sage_2():
    """Version 2 is on no package index, so this has only its signature. Returns the keys and stream of each call."""
    calls = []

    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **swallowed):
        assert not swallowed
        calls.append((k, CARD.stream))
        CARD.launches.append("sage")
        axes = (1, 2) if tensor_layout == "NHD" else (1, 1)
        out = exact(*(x.transpose(*axes) for x in (q, k, v)), causal=is_causal, scale=sm_scale)
        return out.to(q.dtype).transpose(*axes).contiguous()

    sys.modules["sageattention"] = SimpleNamespace(sageattn=sageattn)
    return calls


@pytest.mark.parametrize(("version", "quantised"), [("2.0.1", False), ("2.2.0+cu128torch2.9.1", True)])
def test_sage_2_gets_the_callers_keys_and_no_argument_that_it_would_swallow(version, quantised):
    q, k, v = tensors(1, 2, 8, 300, 64, torch.float16)
    with fake_device(card("RTX 4090", "sage", versions={"sageattention": version})):
        calls = install_sage_2()
        out = ADAPTERS["sage"].dense(q, k, v, None, Options(0.3))
    assert_near(out, exact(q, k, v, scale=0.3))
    assert [given.data_ptr() for given, _ in calls] == [k.data_ptr()] * quantised


def test_sage_2_runs_on_the_default_stream_in_order_with_the_callers():
    inputs, side = tensors(1, 2, 8, 320, 64, torch.float16), Stream(7)
    with (
        fake_device(card("RTX 4090", "sage", versions={"sageattention": "2.2.0"})),
        mock.patch.object(torch.Tensor, "record_stream") as record_stream,
    ):
        calls, default = install_sage_2(), torch.cuda.default_stream()
        with torch.cuda.stream(side):
            ADAPTERS["sage"].dense(*inputs, None, Options(0.3))
        ADAPTERS["sage"].dense(*inputs, None, Options(0.3))
    assert [stream for _, stream in calls] == [default, default]
    assert (default.waits, side.waits) == ([(side, 0)], [(default, 1)])  # before the first launch, and after it
    record_stream.assert_called_once_with(side)


@pytest.mark.parametrize("by_token", [False, True])
def test_sage_writes_its_output_in_qs_layout(by_token):
    q, k, v = (x if by_token else x.contiguous() for x in tensors(2, 2, 8, 256, 64, torch.float16))
    with fake_device(card("RTX 4090", "sage")):
        out = ADAPTERS["sage"].dense(q, k, v, None, Options(0.3))
    assert out.stride() == q.stride()
    assert_near(out, exact(q, k, v, scale=0.3))


def test_a_biased_launch_holds_one_output():
    q, k, v = tensors(1, 8, 512, 8, 64, torch.float16)
    backend = replace(ADAPTERS["efficient"], dense=lambda q, *_: torch.ones_like(q))
    mask = (torch.arange(512) > 0)[None, None, :, None].expand(1, 1, 512, 8)
    out, peak_mb = with_peak_memory(lambda: dense(backend, q, k, v, mask, Options(1.0)), q.device)
    assert peak_mb < 1.1 * out.nbytes / 2**20
    assert not out[:, :, 0].any() and out[:, :, 1:].all()


@pytest.mark.parametrize("order", list(permutations(["ours by head", "ours by token", "stock's by head"])), ids=str)
def test_cudnns_backward_plan_never_meets_a_gradient_of_another_layout(order):
    inputs = [x.requires_grad_() for x in tensors(2, 4, 24, 32, 64, torch.float16)]
    upstream = tensors(2, 4, 24, 24, 64, torch.float16, seed=1)[0]
    expected = torch.autograd.grad(exact(*inputs, scale=0.1), inputs, upstream.double())
    with fake_device(card("RTX 4090", torch=(2, 13))):
        for caller in order:
            if caller.startswith("ours"):
                out = ADAPTERS["cudnn"].dense(*inputs, None, Options(0.1))
            else:
                out = torch.ops.aten._scaled_dot_product_cudnn_attention(*inputs, None, True, scale=0.1)[0]
            found = torch.autograd.grad(out, inputs, upstream.contiguous() if caller.endswith("head") else upstream)
            for actual, wanted in zip(found, expected, strict=True):
                assert_near(actual, wanted)


@pytest.mark.parametrize(
    ("objection", "version"),
    [
        ("cuDNN version 91900 is not compatible with devices with SM < 7.5.", 91900),
        ("cuDNN version incompatibility: PyTorch was compiled  against (9, 19, 0)", 0),
    ],
)
def test_a_card_is_described_though_torch_objects_to_its_cudnn(objection, version, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", mock.Mock(side_effect=[RuntimeError(objection), 91900]))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="4090", major=8, minor=9))
    monkeypatch.setattr(devices, "_cudnn_version", devices._cudnn_version.__wrapped__)
    described = devices.describe.__wrapped__(torch.device("cuda", 0))
    assert (described.sm, described.cudnn) == (89, version)
    assert bool(ADAPTERS["cudnn"].refusals(described, CallSpec())) == (not version)


def test_stand_ins_leave_nothing_behind():
    q, k, v = tensors(1, 1, 4, 4, 8, torch.float16)
    with fake_device(card("H100", "flash2")):
        assert "flash_attn" in sys.modules
    assert "flash_attn_2_cuda" not in sys.modules
    with pytest.raises(NotImplementedError):
        ADAPTERS["flash"].dense(q, k, v, None, Options(1.0))


def test_listing_the_backends_imports_no_kernel_library(tmp_path):
    for name in ("flash_attn", "flash_attn_interface", "xformers", "sageattention", "comfy_kitchen"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported ' + __name__)")
    script = "from attnswitch.patcher.backends import BACKENDS; print(*BACKENDS)"
    child = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert set(ADAPTERS) <= set(child.stdout.split()), child.stderr
