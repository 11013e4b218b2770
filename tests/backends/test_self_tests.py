"""Which verdicts are kept, when self-tests run, and what they exercise."""

import logging
from dataclasses import replace
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.installer import self_test_process
from attnswitch.patcher import device as devices
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.checks import self_test
from attnswitch.patcher.execution import gather
from fake_devices import card
from fakes import REAL, Attend, backend_as

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def new_process():
    self_test._uncached.clear()


@pytest.fixture
def children(monkeypatch):
    """A card with three libraries that this process has not opened. Each child's names, in place of the child."""
    described = card("RTX 4090", "flash2", "xformers", "kitchen")

    def describe(device):
        assert torch.cuda.is_initialized(), "this would start CUDA"
        return described

    def run_self_tests(names, device):
        return [{"backend": name, "speedup": None, **launcher.verdict} for name in names]

    launcher = mock.Mock(side_effect=run_self_tests, verdict={"status": "working", "detail": ""})
    monkeypatch.setattr(self_test_process, "run_self_tests", launcher)
    monkeypatch.setattr(devices, "describe", describe)
    monkeypatch.setattr(devices, "installed_libraries", lambda: described.libraries)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: launcher.opened is True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(self_test, "_uncached", {})
    return launcher


def asked(children):
    return [call.args[0] for call in children.call_args_list]


def test_patching_proves_in_one_child_says_so_and_starts_no_cuda(children, caplog):
    with caplog.at_level(logging.WARNING, "attnswitch"):
        attnswitch.patch(Attend())
    assert asked(children) == [["flash2", "xformers"]]
    assert "testing flash2, xformers" in caplog.text
    attnswitch.patch(Attend(), precision="fast")
    assert [set(names) for names in asked(children)[1:]] == [{"kitchen", "sol"}]
    children.opened = True
    assert self_test.result_of("flash2", GPU).status == "working"
    new_process()
    children.opened = False
    attnswitch.patch(Attend(), precision="fast")
    assert children.call_count == 2


def test_another_card_in_the_same_slot_is_tested_again(children, monkeypatch):
    children.opened = True
    for name in ("RTX 4090", "RTX 4090", "RTX 5090"):
        monkeypatch.setattr(devices, "describe", lambda _, name=name: card(name, "flash2"))
        self_test.result_of("flash2", GPU)
    assert children.call_count == 2


def test_patching_proves_nothing_without_a_gpu_or_for_stock(children, monkeypatch):
    attnswitch.patch(Attend(), "stock")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    attnswitch.patch(Attend())
    assert not children.called


def test_a_crash_before_the_card_was_opened_is_stored_once_it_is(children):
    children.verdict = {"status": "broken", "detail": "it ended its process with signal 11"}
    self_test.prepare(GPU)
    children.opened = True
    assert self_test.result_of("flash2", GPU).status == "broken"
    new_process()
    assert "signal 11" in self_test.result_of("flash2", GPU).detail
    assert children.call_count == 1


@pytest.mark.parametrize(
    "status,detail",
    [
        ("unknown", "its self-test could not start (exit code 1: OSError: [WinError 1455])"),
        ("unknown", "its self-test did not finish within 300 s"),
        ("broken", "it ended its process with signal 9"),
        ("broken", "it ended its process with exit code 3221225773"),
        ("broken", "it ended its process with signal 6: what(): std::bad_alloc"),
    ],
)
@pytest.mark.parametrize("opened", [False, True])
def test_the_machines_troubles_are_not_held_against_a_kernel(children, status, detail, opened):
    children.opened, children.verdict = opened, {"status": status, "detail": detail}
    self_test.prepare(GPU)
    children.opened = True
    assert self_test.result_of("flash2", GPU).status == "refused"
    assert children.call_count == 1  # not again in the middle of the job
    new_process()
    children.opened, children.verdict = opened, {"status": "working", "detail": ""}
    self_test.prepare(GPU)
    assert children.call_count == 2
    children.opened = True
    assert self_test.result_of("flash2", GPU).status == "working"


@pytest.mark.parametrize(
    "error,status",
    [
        (ImportError("DLL load failed while importing _C: The paging file is too small"), "refused"),
        (OSError(28, "No space left on device"), "refused"),
        (torch.OutOfMemoryError("CUDA"), "refused"),
        (ImportError("undefined symbol: _ZN3c10"), "broken"),
    ],
)
def test_an_error_in_the_child_is_told_from_a_shortage(error, status):
    with backend_as("flash2", REAL, load=mock.Mock(side_effect=error)):
        assert self_test.run_here("flash2", CPU).status == status


def test_the_installers_real_child_spares_a_later_job_its_self_tests(monkeypatch):
    assert [verdict["status"] for verdict in self_test_process.run_self_tests(["flash2", "cpu"], "cpu")] == [
        "broken",
        "working",
    ]
    monkeypatch.setattr(self_test_process, "run_self_tests", None)
    assert [self_test.result_of(name, CPU).status for name in ("flash2", "cpu")] == ["broken", "working"]


def gathering(q, k, v, lists, scale):
    return gather.attend(BACKENDS["chunked"], q, k, v, lists, scale)


def within_spans(length, shift=0):
    def sparse(q, k, v, scale, density, usual):
        span = torch.arange(q.shape[2]) // length
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, span[:, None] == span.roll(shift), scale=scale)

    return sparse


@pytest.mark.parametrize(
    "kernels,status",
    [
        ({"blocks": gathering}, "working"),
        ({"blocks": lambda q, k, v, lists, scale: gathering(q, k, v, lists._replace(extra=None), scale)}, "broken"),
        ({"blocks": lambda *a: gathering(*a[:3], a[3]._replace(counts=a[3].counts + 1), a[4])}, "broken"),
        ({"sparse": within_spans(2048)}, "working"),
        ({"sparse": within_spans(2048, shift=2048)}, "broken"),
    ],
)
def test_sparse_kernels_are_proved_too(kernels, status):
    with mock.patch.dict(BACKENDS, only=replace(BACKENDS["cpu"], name="only", dense=None, **kernels)):
        result = self_test.run_here("only", CPU)
    assert result.status == status, result.detail
    assert status == "working" or f"only/{next(iter(kernels))} failed its check" in result.detail
