import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.measure.meters import with_peak_memory
from attnswitch.patcher import torch_private
from attnswitch.patcher.device import EXAMPLES
from attnswitch.patcher.execution import slices, strategies
from attnswitch.patcher.execution.available_routes import why_stock_is_unsafe
from attnswitch.patcher.masks import recent
from attnswitch.patcher.routing import tuner
from exact import assert_exact, exact, exact_varlen, tensors
from fakes import REAL, Attend, backend_as, keep, rows

SHAPE = (2, 4, 512, 1024, 32)  # large enough to be tuned
SPARSE = keep(1024, 9, 4)


def test_auto_lowers_a_sparse_mask_and_reports_the_gain(slow_stock):
    model, inputs = Attend(), tensors(*SHAPE)
    handle = attnswitch.patch(model)
    for _ in range(3):
        assert_exact(model(*inputs, SPARSE.clone()), exact(*inputs, SPARSE))
    (row,) = handle.report().calls
    assert (row.backend, row.mask, row.count, row.shape) == ("cpu", "padding", 3, list(SHAPE))
    assert row.gain > 1
    assert "padding, 1% live" in str(handle.report())


def test_an_all_true_mask_is_dropped(slow_stock):
    attnswitch.attention(*tensors(*SHAPE), keep(1024, 1024, 1024))
    assert rows(attnswitch.report()) == [("cpu", "none", 1)]


def test_small_calls_stay_on_stock_and_are_counted():
    inputs = tensors(2, 2, 8, 8, 8)
    with mock.patch.object(tuner, "tune", side_effect=AssertionError):
        for _ in range(2):
            out = attnswitch.attention(*inputs, keep(8, 5, 2))
    assert torch.equal(out, Attend()(*inputs, keep(8, 5, 2)))
    assert rows(attnswitch.report()) == [("stock", "padding", 2)]


def test_a_new_prompt_and_a_new_patch_tune_nothing(slow_stock):
    model = Attend()
    attnswitch.patch(model)
    model(*tensors(*SHAPE), SPARSE)
    handle = attnswitch.patch(model)
    with mock.patch.object(tuner, "tune", side_effect=AssertionError):
        for keys, counts in [(1024, (300, 77)), (1000, (20, 20)), (1100, (1, 2))]:
            model(*tensors(2, 4, 512, keys, 32), keep(keys, *counts))
    assert rows(handle.report()) == [("cpu", "padding", 3)]


def test_the_run_that_tunes_gives_the_same_bits_and_draws_no_random_numbers():
    inputs, state = tensors(*SHAPE), torch.get_rng_state()
    first = attnswitch.attention(*inputs, SPARSE)
    assert attnswitch.report().tuning_seconds > 0
    assert torch.equal(first, attnswitch.attention(*inputs, SPARSE))
    assert torch.equal(state, torch.get_rng_state())


def test_tuning_does_not_raise_the_peak():
    inputs = tensors(2, 16, 2048, 300, 72)
    first, second = (
        with_peak_memory(lambda: attnswitch.attention(*inputs, keep(300, 20, 9)), torch.device("cpu"))[1]
        for _ in range(2)
    )
    assert attnswitch.report().tuning_seconds > 0
    assert first <= second + 600 / 2**20  # the first call also keeps a copy of the 600-byte mask


def garbage(*arguments):
    return REAL(*arguments) * 1.01


def bad_last_row(*arguments):
    out = REAL(*arguments).clone()
    out[-1, -1, -1] = 0
    return out


def raising(*arguments):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("backend", ["auto", "flash"])
@pytest.mark.parametrize(
    "kernel,reason",
    [
        (garbage, "failed its check"),
        (bad_last_row, "failed its check"),
        (lambda *a: REAL(*a) * torch.nan, "NaN"),
        (lambda *a: REAL(*a)[:, :, :5], "size of tensor"),
        (raising, "no kernel image"),
    ],
)
def test_a_faulty_kernel_fails_once_and_is_reported(kernel, reason, backend, caplog):
    inputs, kernel = tensors(*SHAPE), mock.Mock(side_effect=kernel)
    with backend_as("flash", kernel), caplog.at_level(logging.WARNING, "attnswitch"):
        for _ in range(3):
            assert_exact(attnswitch.attention(*inputs, backend=backend), exact(*inputs))
    assert kernel.call_count == 1
    assert sum(record.levelno == logging.WARNING for record in caplog.records) <= 1
    assert reason in attnswitch.report().calls[0].refused["flash/dense"]


def test_a_kernel_that_goes_wrong_only_at_full_length_is_caught():
    def short_only(q, *rest):
        return garbage(q, *rest) if q.shape[2] > 600 else REAL(q, *rest)

    with backend_as("flash", short_only):
        for queries in (560, 640):
            inputs = tensors(1, 2, queries, 64, 8)
            assert_exact(attnswitch.attention(*inputs, backend="flash"), exact(*inputs))
    assert [row[0] for row in rows(attnswitch.report())] == ["flash", "stock"]


def test_a_kernel_with_wrong_gradients_is_not_used_for_training():
    def right_value_only(q, k, v, *rest):
        return REAL(q, k.detach() + 2 * (k - k.detach()), v, *rest)

    inputs = [x.requires_grad_() for x in tensors(1, 2, 32, 32, 8)]
    with backend_as("flash", right_value_only):
        out = attnswitch.attention(*inputs, backend="flash")
    assert_exact(*(torch.autograd.grad(result.square().sum(), inputs[1])[0] for result in (out, exact(*inputs))))
    assert "gradients" in attnswitch.report().calls[0].refused["flash/dense"]


@pytest.mark.parametrize("room,route,heads", [(2, "flash", [8, 2, 2, 2, 2]), (1, "flash", None), (0, "chunked", None)])
def test_short_of_memory_the_fast_kernel_gets_a_few_heads_at_a_time_and_is_forgiven(room, route, heads):
    inputs, tried = tensors(2, 8, 32, 32, 8, key_heads=4), []

    def cramped(q, *rest):
        tried.append(q.shape[1])
        if q.shape[1] > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return REAL(q, *rest)

    with backend_as("flash", cramped):
        out = attnswitch.attention(*inputs, keep(32, 20, 20), enable_gqa=True, backend="flash")
        assert_exact(out, exact(*inputs, keep(32, 20, 20)))
        assert out.stride() == Attend()(*inputs, enable_gqa=True).stride() and heads in (None, tried)
        (row,) = (report := attnswitch.report(reset=True)).calls
        assert (row.backend, row.count) == (route, 1)
        assert "a few heads at a time" in report.notes[0] if room else row.reason == "flash/split ran out of memory"
        room = 8
        attnswitch.attention(*inputs, keep(32, 20, 20), enable_gqa=True, backend="flash")
    assert rows(attnswitch.report()) == [("flash", "padding", 1)]


class InterruptProcessingException(Exception):
    """As older ComfyUI defines it."""


@pytest.mark.parametrize("backend", ["auto", "flash"])
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), InterruptProcessingException(), RuntimeError("an illegal memory access")]
)
def test_interrupts_and_a_lost_context_are_raised(error, backend):
    with backend_as("flash", mock.Mock(side_effect=error)), pytest.raises(type(error)):
        attnswitch.attention(*tensors(*SHAPE), backend=backend)


def test_named_backends_are_tried_in_order_and_fall_down_the_chain():
    inputs = tensors(2, 2, 8, 8, 8)
    attnswitch.attention(*inputs, keep(8, 5, 2), backend=["flash2", "chunked", "cpu"])
    attnswitch.attention(*inputs, backend="flash2")
    report = attnswitch.report()
    assert rows(report) == [("chunked", "padding", 1), ("stock", "none", 1)]
    assert all("NVIDIA" in row.refused["flash2"] for row in report.calls)
    with pytest.raises(attnswitch.BackendUnavailable, match="flash2: it needs an NVIDIA"):
        attnswitch.attention(*inputs, backend="flash2", strict=True)


def test_the_environment_sets_the_default_backend(monkeypatch):
    monkeypatch.setenv("ATTNSWITCH_BACKEND", "chunked")
    attnswitch.attention(*tensors(1, 1, 4, 4, 8))
    assert rows(attnswitch.report()) == [("chunked", "none", 1)]
    monkeypatch.setenv("ATTNSWITCH_BACKEND", "sdp")
    with pytest.raises(ValueError, match="'sdp' in ATTNSWITCH_BACKEND"):
        attnswitch.patch(Attend())


def test_stock_is_avoided_where_it_is_known_to_go_wrong():
    card, mac = EXAMPLES["H100 (Hopper)"], EXAMPLES["Apple silicon (MPS)"]
    assert why_stock_is_unsafe(card, (65536, 8, 4, 4), False, None)
    assert why_stock_is_unsafe(replace(card, torch=(2, 12)), (1, 1, 70000, 70000), True, None)
    assert why_stock_is_unsafe(mac, (2, 8, 11600, 11600), False, None)
    assert not why_stock_is_unsafe(card, (1, 1, 70000, 70000), True, "efficient")


def test_a_limit_on_scores_is_kept_by_splitting():
    sizes = []

    def counting(q, k, *rest):
        sizes.append(q.shape[:3].numel() * k.shape[2])
        return REAL(q, k, *rest)

    inputs = tensors(3, 2, 200, 100, 8)
    bias = torch.linspace(0, 3, 200 * 100).sin().view(200, 100)
    with backend_as("mps", counting, max_scores=5000):
        for mask, causal in [(None, False), (bias, False), (None, True)]:
            out = attnswitch.attention(*inputs, mask, is_causal=causal, backend="mps", strict=True)
            assert_exact(out, exact(*inputs, mask, causal=causal))
    assert max(sizes) <= 5000


def test_importing_and_patching_change_no_global():
    script = """
import sys, attnswitch
assert "torch" not in sys.modules
import torch
def state():
    cuda = torch.backends.cuda
    return (torch.nn.functional.scaled_dot_product_attention, cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(),
            torch.get_rng_state().tolist(), torch._C._len_torch_function_stack(), torch.cuda.is_initialized())
before = state()
attnswitch.patch(torch.nn.Identity())
attnswitch.attention(*torch.ones(3, 2, 4, 1024, 32), torch.arange(1024)[None] < 9)
assert state() == before
assert not {"diffusers", "gradio", "triton", "comfy", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_running_out_of_memory_while_timing_is_no_error_and_is_not_cached(cache):
    inputs, calls = tensors(*SHAPE), iter(range(99))

    def cramped(*arguments):
        if next(calls):
            raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
        return REAL(*arguments)

    with backend_as("flash", cramped):
        assert_exact(attnswitch.attention(*inputs), exact(*inputs))
    assert not list(cache.glob("plan*"))


def test_a_warm_up_on_zeros_does_not_count_as_the_check():
    q, k, v = tensors(1, 2, 16, 16, 8)
    with backend_as("flash", garbage):
        attnswitch.attention(q, k, v * 0, backend="flash")
        assert_exact(attnswitch.attention(q, k, v, backend="flash"), exact(q, k, v))


def test_stock_by_name_is_stock_even_where_it_builds_the_scores():
    attnswitch.attention(*(x[0] for x in tensors(1, 2, 3000, 3000, 8)), backend="stock", strict=True)
    assert rows(attnswitch.report()) == [("stock", "none", 1)]


def test_varlen_gathers_stay_bounded_when_blocks_share_keys():
    gathered = []

    def varlen(q, k, v, packing, options):
        gathered.append(len(k))
        return exact_varlen(q, k, v, packing.cu_q.tolist(), packing.cu_k.tolist()).float()

    inputs, mask = tensors(1, 2, 128, 128, 8), torch.arange(128)[:, None] // 2 >= torch.arange(128) // 2
    with backend_as("flash", None, varlen=varlen):
        assert_exact(attnswitch.attention(*inputs, mask, backend="flash", strict=True), exact(*inputs, mask))
    assert sum(gathered) == 64 * 65
    assert max(gathered) <= 4 * 128


def test_two_threads_that_meet_one_failing_kernel_both_get_their_result():
    inputs, both = tensors(1, 2, 8, 8, 8), threading.Barrier(2, timeout=60)

    def failing(*arguments):
        both.wait()
        raise RuntimeError("no kernel image is available")

    model, kernel = Attend(), mock.Mock(side_effect=REAL)
    with backend_as("flash", kernel), ThreadPoolExecutor(2) as pool:
        attnswitch.patch(model, "flash")
        model(*inputs)
        kernel.side_effect = failing
        for result in [pool.submit(model, *inputs) for _ in range(2)]:
            assert_exact(result.result(), exact(*inputs))
    assert kernel.call_count == 3


@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_a_route_that_raises_keeps_its_traceback_and_is_tried_again_within_the_hour(backend, caplog):
    inputs = tensors(*SHAPE)
    with mock.patch.object(strategies, "_heads_at_once", lambda *_: None), caplog.at_level("DEBUG", "attnswitch"):
        handle = attnswitch.patch(model := Attend(), backend)
        assert_exact(model(*inputs, SPARSE), exact(*inputs, SPARSE))
    assert "it raised TypeError" in handle.report().calls[0].refused["cpu/split"]
    assert "Traceback" in caplog.text and "strategies.py" in caplog.text
    assert all(c.expires < time.time() + 3601 for choices in handle.plan.choices.values() for c in choices.values())


def test_stock_takes_part_where_its_fused_kernel_shares_key_heads():
    inputs = tensors(1, 8, 1500, 1500, 8, key_heads=2)  # too many scores for the math kernel
    out = attnswitch.attention(*inputs, enable_gqa=True)
    assert torch.equal(out, Attend()(*inputs, enable_gqa=True))
    (row,) = attnswitch.report().calls
    assert (row.route, row.reason) == ("stock", "it already runs the cpu kernel")


@pytest.mark.parametrize("workspace", [2**28, 2**17])
@pytest.mark.parametrize("rank", [3, 4, 5])
def test_the_result_can_be_viewed_as_the_math_kernels_can(rank, workspace, slow_stock):
    q, k, v = tensors(*SHAPE)
    inputs = {3: (q[0], k[0], v[0]), 4: (q, k[:1], v[:1]), 5: (q[None], k[None], v[None])}[rank]
    with mock.patch.object(strategies, "WORKSPACE_BYTES", workspace):
        out, stock = attnswitch.attention(*inputs, SPARSE[0, 0]), Attend()(*inputs, SPARSE[0, 0])
    assert rows(attnswitch.report()) == [("cpu", "padding", 1)]
    assert_exact(out.view(-1), stock.view(-1))


@pytest.mark.parametrize("workspace", [2**28, 2**17])
@pytest.mark.parametrize("mask", [None, SPARSE])
def test_the_result_can_be_viewed_as_the_efficient_kernels_can(mask, workspace):
    inputs = [x.contiguous() for x in tensors(*SHAPE)]
    halves = [x.to("meta", torch.float16) for x in inputs]
    stock = torch.ops.aten._scaled_dot_product_efficient_attention(*halves, None, False)[0]
    with (
        mock.patch.object(torch_private, "fused_sdp_choice", return_value=2),
        mock.patch.object(strategies, "WORKSPACE_BYTES", workspace),
    ):
        out = attnswitch.attention(*inputs, mask, backend="cpu")
    assert out.stride() == stock.stride() != inputs[0].stride()
    assert_exact(out, exact(*inputs, mask))


@pytest.mark.parametrize("backend", ["auto", "stock", "cpu"])
def test_running_out_of_memory_while_reading_a_mask_costs_only_that_calls_gain(backend, slow_stock):
    inputs = tensors(*SHAPE)
    with mock.patch.object(recent.Lookup, "find", side_effect=torch.OutOfMemoryError()):
        assert_exact(attnswitch.attention(*inputs, SPARSE, backend=backend), exact(*inputs, SPARSE))
    attnswitch.attention(*inputs, SPARSE, backend=backend)
    assert "reading a mask" in attnswitch.report().notes[0]
    assert backend == "stock" or [row.mask for row in attnswitch.report().calls] == ["bias", "padding"]


def test_running_out_of_memory_while_cutting_a_slice_leaves_the_call_to_stock(cache):
    inputs = tensors(*SHAPE)
    with mock.patch.object(slices, "cut", side_effect=torch.OutOfMemoryError()):
        assert torch.equal(attnswitch.attention(*inputs, SPARSE), Attend()(*inputs, SPARSE))
    assert "memory ran out" in attnswitch.report().notes[0]
    assert not list(cache.glob("plan*"))


@pytest.mark.parametrize("factor,backend", [(1, "flash"), (1.5, "cpu")])
def test_nan_in_padded_keys_does_not_turn_the_check_off(factor, backend):
    q, k, v = tensors(2, 2, 16, 1024, 8)
    padded = [x.masked_fill(~SPARSE.mT, torch.nan) for x in (k, v)]
    with backend_as("flash", lambda *arguments: REAL(*arguments) * factor):
        out = attnswitch.attention(q, *padded, SPARSE, backend=["flash", "cpu"])
    assert_exact(out, exact(q, k, v, SPARSE))
    assert rows(attnswitch.report()) == [(backend, "padding", 1)]
