from unittest import mock

import attnswitch
import pytest
import torch
import torch.nn.functional as F
from attnswitch.patcher.execution import call_keys
from fakes import REAL, backend_as, racing
from families import FAMILIES, build, distance, output, text_mask
from torch.overrides import TorchFunctionMode


class EveryCall(TorchFunctionMode):
    """Counts the whole model's SDPA calls, and can spoil them."""

    def __init__(self, spoil=None):
        self.count, self.spoil = 0, spoil

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.count += 1
            kwargs = kwargs | (self.spoil or {})
        return func(*args, **kwargs)


@pytest.mark.parametrize("name", FAMILIES)
def test_patched_matches_stock_and_every_call_is_reached(name):
    model, inputs = build(name)
    with EveryCall() as calls:
        stock = output(model, inputs)
    forms = FAMILIES[name][1]
    for spoil in [{"scale": 1e-6}] + [{"attn_mask": None}] * (forms != {"none"}):
        with EveryCall(spoil):
            assert distance(output(model, inputs), stock) > 1e-3, "a wrong attention would not show"
    for backend in ("cpu", "chunked", "auto"):
        with attnswitch.patch(model, backend, strict=True) as handle:
            for _ in range(2):
                out = output(model, inputs)
                assert torch.equal(out, stock) if backend == "auto" else distance(out, stock) < 2e-5
        report = handle.report()
        assert sum(row.count for row in report.calls) == 2 * calls.count
        assert {row.mask for row in report.calls} == forms
        assert {row.backend for row in report.calls} == {"stock" if backend == "auto" else backend}
        assert bool(report.not_reached) == (name == "sana")


@pytest.mark.parametrize("name", FAMILIES)
def test_auto_routes_every_family_and_matches_stock(name):
    """Every call counts as large, and stock loses each race to a kernel that torch would not pick itself."""
    model, inputs = build(name)
    with EveryCall() as calls:
        stock = output(model, inputs)
    with (
        mock.patch.object(call_keys, "is_small", return_value=False),
        backend_as("flash", REAL),
        racing({"flash": 0.1}, others=1.0),
        attnswitch.patch(model) as handle,
    ):
        first, second = output(model, inputs), output(model, inputs)
    assert torch.equal(first, second) and distance(first, stock) < 2e-5
    report = handle.report()
    assert {(row.backend, row.reason) for row in report.calls} == {("flash", "fastest")}
    assert sum(row.count for row in report.calls) == 2 * calls.count
    assert {row.mask for row in report.calls} == FAMILIES[name][1]


LARGE = {
    "pixart": lambda: {"hidden_states": torch.randn(2, 4, 64, 64), **long_text("encoder_attention_mask", 512)},
    "sd15": lambda: {"sample": torch.randn(2, 4, 48, 48), **long_text("encoder_attention_mask", 512)},
    "qwen_image": lambda: long_text("encoder_hidden_states_mask", 768),
    "hunyuan_video": lambda: long_text("encoder_attention_mask", 768),
    "ltx_video": lambda: {
        "hidden_states": torch.randn(2, 1024, 128), "height": 16, "width": 32,
        **long_text("encoder_attention_mask", 512),
    },
}  # fmt: skip


def long_text(mask_name, slots):
    return {"encoder_hidden_states": torch.randn(2, slots, 24), mask_name: text_mask(90, 30, slots=slots)}


@pytest.mark.parametrize("name", LARGE)
def test_at_sizes_that_auto_routes_padded_text_is_skipped(name, slow_stock):
    model, inputs = build(name)
    inputs |= LARGE[name]()
    stock = output(model, inputs)
    with attnswitch.patch(model) as handle:
        assert distance(output(model, inputs), stock) < 2e-5
    routed = [row for row in handle.report().calls if row.mask == "padding" and row.route == "cpu/split"]
    assert routed and all(row.reason == "fastest" and row.live < 0.2 for row in routed)


def test_attention_that_bypasses_sdpa_is_reported():
    model, inputs = build("sana")
    handle = attnswitch.patch(model)
    output(model, inputs)
    assert list(handle.report().not_reached) == ["transformer_blocks.0.attn1", "transformer_blocks.1.attn1"]
    assert "SanaLinearAttnProcessor2_0" in str(handle.report())
