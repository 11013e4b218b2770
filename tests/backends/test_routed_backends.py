"""Each adapter from the public functions down, with the CPU posing as a card."""

from contextlib import nullcontext

import attnswitch
import pytest
import torch
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.checks.checker import Checker
from attnswitch.patcher.context import Baseline, Context, Run
from attnswitch.patcher.errors import BackendUnavailable
from attnswitch.patcher.execution.stock import StockRoute
from attnswitch.patcher.masks.layout import NONE
from attnswitch.patcher.routing import tuner
from backends import routed_checks as checks
from backends.adapter_checks import ADAPTERS, assert_near
from exact import exact, tensors
from fake_devices import card, fake_device
from fakes import keep


def hopper(name):
    return card("H100", name)


def assert_ran(name, launches):
    assert {launch.kernel for launch in launches} == {"efficient" if name == "xformers" else name}


@pytest.mark.parametrize(("name", "form", "grad"), checks.form_cases(ADAPTERS, hopper))
def test_every_form_of_mask(name, form, grad):
    with fake_device(hopper(name)) as launches:
        checks.check_form(name, form, grad, "cpu")
    assert_ran(name, launches)
    if form != "padding":  # which may keep a trimmed mask, to run in one launch
        assert launches[-1].biased == (form == "bias")


@pytest.mark.parametrize(("name", "option", "grad"), checks.varlen_cases(ADAPTERS, hopper))
def test_packed_sequences(name, option, grad):
    with fake_device(hopper(name)) as launches:
        checks.check_varlen(name, option, grad, "cpu")
    assert_ran(name, launches)


@pytest.mark.parametrize(("name", "check"), checks.fault_cases(ADAPTERS, hopper))
def test_known_faults(name, check):
    with fake_device(hopper(name)) as launches:
        check(name, "cpu")
    assert_ran(name, launches)


@pytest.mark.parametrize("machine", ["Pascal", "Turing"])
@pytest.mark.parametrize("name", ["efficient", "xformers"])
def test_bfloat16_on_an_old_card_runs_in_float32(machine, name):
    inputs = tensors(2, 2, checks.QUERIES, checks.KEYS, 40, torch.bfloat16)
    with fake_device(card(machine, name)) as launches:
        checks.check_call(name, inputs, checks.mask_of("padding", "cpu"), grad=True)
    assert {launch.dtype for launch in launches} == {torch.float32}


@pytest.mark.parametrize("machine", ["Pascal", "Turing", "RTX 4090 (Ada), Windows"])
def test_packed_sequences_need_no_flash_kernel(machine):
    with fake_device(card(machine)) as launches:
        checks.check_varlen("efficient", "plain", True, "cpu")
    assert_ran("efficient", launches)


@pytest.mark.parametrize("name", ["xformers", "flash3"])
def test_a_card_too_new_is_refused_before_any_launch(name):
    with (
        fake_device(card("RTX 5090", name)) as launches,
        pytest.raises(BackendUnavailable, match="after sm_90"),
    ):
        checks.attend(name, *tensors(1, 2, 64, 64, 64, torch.float16))
    assert not launches


@pytest.mark.parametrize("name", ["sage", "kitchen"])
def test_the_report_names_a_quantised_kernel_only_where_it_was_launched(name):
    inputs = tensors(1, 2, 64, 512, 64, torch.float16)
    with fake_device(card("RTX 4090", name)) as launches:
        for live, launched in ((40, False), (320, True), (40, False)):
            launches.clear()
            checks.attend(name, *inputs, keep(512, live))
            (row,) = attnswitch.report(reset=True).calls
            assert (row.backend == name) == (name in {launch.kernel for launch in launches}) == launched
            assert launched or row.reason == f"{name} takes no block of this call"


def test_timing_stock_leaves_no_cudnn_plan_for_the_models_own_backward_pass():
    def stock(call):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(*call.tensors, None, True, scale=0.1)[0]

    inputs = [x.requires_grad_() for x in tensors(2, 2, 24, 32, 64, torch.float16)]
    call, upstream = Call(*inputs, None, Options(0.1)), tensors(2, 2, 24, 24, 64, torch.float16, seed=1)[0].contiguous()
    hopper = card("H100", torch=(2, 13))
    with fake_device(hopper):
        tuner.tune(call, NONE, [StockRoute(Baseline(stock, lambda _: "cudnn"))], hopper, Checker(None), Context(Run()))
        found = torch.autograd.grad(stock(call), inputs, upstream)
    for actual, wanted in zip(found, torch.autograd.grad(exact(*inputs, scale=0.1), inputs, upstream), strict=True):
        assert_near(actual, wanted)


def test_the_large_gpu_checks_hold_at_a_small_size():
    with fake_device(card("H100")) as launches:
        checks.check_long_fused_qkv("efficient", "cpu", heads=3, tokens=700)
        checks.check_padded_video("cpu", heads=2, tokens=700, measuring=nullcontext())
    assert launches
