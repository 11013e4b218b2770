"""Each adapter against fp64, through its library's real Python interface."""

import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from attnswitch.patcher.backends import flash_family
from attnswitch.patcher.call import Options
from backends.adapter_checks import ADAPTERS, Case, assert_near, cases_for, check_dropout, check_kernel
from exact import exact, tensors
from standins import card, posing_as

FLASH_FAMILY = ["flash", "flash2", "flash3", "flash4"]


@pytest.mark.parametrize(
    ("name", "case", "grad"), [each for name in ADAPTERS for each in cases_for(name, card("H100", name))]
)
def test_kernel_agrees_with_fp64(name, case, grad):
    with posing_as(card("H100", name)) as launches:
        check_kernel(name, case, grad, "cpu")
    if ADAPTERS[name].exact:
        assert {launch.kernel for launch in launches} == {"efficient" if name == "xformers" else name}
        assert launches[-1].backward == grad


@pytest.mark.parametrize("name", [name for name, backend in ADAPTERS.items() if "dropout" in backend.features])
def test_dropout_reaches_both_passes(name):
    with posing_as(card("H100", name)), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        check_dropout(name, "cpu")


@pytest.mark.parametrize("name", FLASH_FAMILY)
def test_any_window_on_any_lengths(name):
    rng = random.Random(0)
    with posing_as(card("H100", name)):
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
    with posing_as(card("H100", name)) as launches:
        ADAPTERS[name].dense(q, k, v, None, Options(1.0, deterministic=by_option)).sum().backward()
    assert launches[-1].backward and launches[-1].deterministic == (by_option or by_torch)


@pytest.mark.parametrize(("grad", "tokens"), [(False, [109]), (True, [75, 34])])
def test_many_packed_sequences_are_split_for_the_backward_workspace(grad, tokens, monkeypatch):
    monkeypatch.setattr(flash_family, "WORKSPACE_LIMIT", 4 * 128 * 4 * 64)
    with posing_as(card("H100")) as launches:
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
    with posing_as(card("RTX 4090", name)) as launches:
        check_kernel(name, Case(8, keys), False, "cpu")
    assert bool(launches) == quantised


@pytest.mark.parametrize(("version", "quantised"), [("2.0.1", False), ("2.2.0+cu128torch2.9.1", True)])
def test_sage_2_gets_the_callers_keys_and_no_argument_that_it_would_swallow(version, quantised):
    """Version 2 is on no package index, so this has only its signature."""
    q, k, v = tensors(1, 2, 8, 300, 64, torch.float16)
    given_keys = []

    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **swallowed):
        assert tensor_layout == "HND" and not swallowed
        given_keys.append(k)
        return exact(q, k, v, causal=is_causal, scale=sm_scale).to(q.dtype)

    with posing_as(card("RTX 4090", "sage", versions={"sageattention": version})):
        sys.modules["sageattention"] = SimpleNamespace(sageattn=sageattn)
        out = ADAPTERS["sage"].dense(q, k, v, None, Options(0.3))
    assert_near(out, exact(q, k, v, scale=0.3))
    assert [given is k for given in given_keys] == [True] * quantised


def test_an_old_comfy_kitchen_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", SimpleNamespace())
    with pytest.raises(ImportError, match=r"Install 0\.2\.44"):
        ADAPTERS["kitchen"].load()


def test_stand_ins_leave_nothing_behind():
    q, k, v = tensors(1, 1, 4, 4, 8, torch.float16)
    with posing_as(card("H100", "flash2")):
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
