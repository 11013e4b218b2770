"""Every installed backend against fp64 on a real GPU. It needs only torch and pytest."""

from contextlib import contextmanager

import pytest
import torch
from attnswitch.patcher.checks import self_test
from attnswitch.patcher.device import describe
from backends import adapter_checks, routed_checks
from backends.adapter_checks import ADAPTERS
from exact import exact, tensors

if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

GPU = torch.device("cuda", 0)
CARD = describe(GPU)
INSTALLED = [name for name, backend in ADAPTERS.items() if not any(backend.device_refusals(CARD))]
# flash-attn 4 compiles for several seconds for each new set of options, so it gets a few of them.
QUICK = [name for name in INSTALLED if name != "flash4"]
FLASH4_CASES = ("flash4-plain", "flash4-plain-grad", "flash4-packed", "flash4-packed window")


def here(_name):
    return CARD


def offering(**spec):
    return [name for name in INSTALLED if routed_checks.available(name, CARD, **spec)]


def need_gigabytes(count):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(GPU)[0] < count * 1e9:
        pytest.skip(f"needs {count} GB of free GPU memory")


@pytest.mark.parametrize("name", [name for name in offering() if ADAPTERS[name].load])
def test_an_installed_library_passes_its_self_test(name):
    result = self_test.result_of(name, GPU)
    assert result.status == "working", result.detail


@pytest.mark.parametrize(
    ("name", "case", "grad"),
    [
        each
        for name in INSTALLED
        for each in adapter_checks.cases_for(name, CARD)
        if name in QUICK or each.id in FLASH4_CASES
    ],
)
def test_kernel_agrees_with_fp64(name, case, grad):
    adapter_checks.check_kernel(name, case, grad, GPU)


@pytest.mark.parametrize("name", offering(dropout=True, grad=True))
def test_dropout_reaches_both_passes(name):
    torch.manual_seed(0)
    adapter_checks.check_dropout(name, GPU)


@pytest.mark.parametrize(("name", "form", "grad"), routed_checks.form_cases(QUICK, here))
def test_every_form_of_mask(name, form, grad):
    routed_checks.check_form(name, form, grad, GPU)


@pytest.mark.parametrize(("name", "option", "grad"), routed_checks.varlen_cases(QUICK, here))
def test_packed_sequences(name, option, grad):
    routed_checks.check_varlen(name, option, grad, GPU)


@pytest.mark.parametrize(("name", "check"), routed_checks.fault_cases(QUICK, here))
def test_known_faults(name, check):
    need_gigabytes(5)
    check(name, GPU)


@pytest.mark.parametrize("name", offering(grad=True))
def test_gradients_that_arrive_in_either_layout(name):
    inputs = [x.requires_grad_() for x in tensors(2, 4, 256, 256, 64, torch.float16, device=GPU)]
    upstream = tensors(2, 4, 256, 256, 64, torch.float16, seed=1, device=GPU)[0]
    expected = torch.autograd.grad(exact(*inputs), inputs, upstream.double())
    for given in (upstream.contiguous(), upstream):
        found = torch.autograd.grad(routed_checks.attend(name, *inputs), inputs, given)
        for actual, wanted in zip(found, expected, strict=True):
            adapter_checks.assert_near(actual, wanted)


@pytest.mark.parametrize("name", [name for name in offering() if name in QUICK])
def test_a_side_stream_gives_the_same_result(name):
    inputs, side = tensors(1, 8, 8192, 8192, 64, torch.float16, device=GPU), torch.cuda.Stream()
    expected = routed_checks.attend(name, *inputs)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        busy = torch.ones(8192, 8192, device=GPU)
        one = (busy @ busy)[0, 0] / 8192  # so that the inputs are not yet written when the launch is queued
        out = routed_checks.attend(name, *(x * one for x in inputs))
    side.synchronize()
    adapter_checks.assert_near(out, expected.double())


@pytest.mark.parametrize("name", offering(keys=4))
def test_temporal_attention_beyond_the_launch_grid(name):
    need_gigabytes(16)
    routed_checks.check_call(name, tensors(65536, 8, 4, 4, 64, torch.float16, device=GPU))


@pytest.mark.parametrize("name", offering(dtype=torch.bfloat16, exact_only=True))
def test_a_fused_qkv_buffer_beyond_32_bit_offsets(name):
    need_gigabytes(12)
    routed_checks.check_long_fused_qkv(name, GPU, heads=56, tokens=99_866)


def test_hunyuan_video_at_720p_needs_under_3_gb_beyond_its_inputs():
    @contextmanager
    def bounded():
        torch.cuda.reset_peak_memory_stats(GPU)
        inputs = torch.cuda.memory_allocated(GPU)
        yield
        assert torch.cuda.max_memory_allocated(GPU) - inputs < 3e9

    need_gigabytes(7)
    routed_checks.check_padded_video(GPU, heads=24, tokens=118_800 + 256, measuring=bounded())
