import attnswitch
import pytest
import torch
import torch.nn.functional as F
from families import FAMILIES, build, distance, output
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


def test_attention_that_bypasses_sdpa_is_reported():
    model, inputs = build("sana")
    handle = attnswitch.patch(model)
    output(model, inputs)
    assert list(handle.report().not_reached) == ["transformer_blocks.0.attn1", "transformer_blocks.1.attn1"]
    assert "SanaLinearAttnProcessor2_0" in str(handle.report())
