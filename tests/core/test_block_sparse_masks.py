"""Masks that keep or hide whole blocks, lowered to block lists."""

import json
import re
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.measure.meters import with_peak_memory
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.call import Options, from_sdpa
from attnswitch.patcher.execution import block_sparse, call_keys
from attnswitch.patcher.execution.strategies import KernelRoute
from attnswitch.patcher.masks.lowering import lower
from exact import assert_exact, exact, tensors
from fakes import Attend
from triton_kernel.block_cases import block_mask, draw_masked_call


def call_of(q, k, v, mask):
    return from_sdpa(q, k, v, mask, Options(1.0), True)[0]


def routes():
    return [(row.route, row.mask) for row in attnswitch.report().calls]


@pytest.mark.parametrize("backend", ["cpu", "chunked"])
@pytest.mark.parametrize("seed", range(40))
def test_any_block_sparse_mask_gives_the_float64_result(seed, backend):
    dtype = (torch.float32, torch.float64, torch.bfloat16)[seed % 3]
    q, k, v, mask = draw_masked_call(seed, dtype, "cpu")
    # One head at a time for odd seeds, as for a call that fills the workspace.
    with mock.patch.object(block_sparse, "_COPY_BYTES", 1 if seed % 2 else 2**27):
        out = attnswitch.attention(q, k, v, mask, enable_gqa=True, backend=backend, strict=True)
    assert_exact(out, exact(q, k, v, mask))
    assert routes() == [(f"{backend}/gather", "groups")]
    kept = mask if mask.dtype == torch.bool else mask == 0
    assert lower(call_of(q, k, v, mask)).live == pytest.approx(kept.double().mean().item())


@pytest.mark.parametrize(("query_blocks", "as_lists"), [(64, False), (65, True)])
def test_lists_take_over_where_groups_end(query_blocks, as_lists):
    mask = block_mask(0, (1, 1, query_blocks * 16, 1024), (16, 32), 0.25)
    layout = lower(call_of(*tensors(1, 2, query_blocks * 16, 1024, 8), mask))
    assert (layout.form, len(layout.blocks)) == ("groups", 0 if as_lists else 64)
    assert not as_lists or layout.pattern[:2] == (16, 32)


@pytest.mark.parametrize("flaw", ["one key", "one bias", "NaN", "a row of the minimum", "small blocks"])
def test_a_mask_that_is_nearly_block_sparse_stays_a_bias(flaw):
    q, k, v = tensors(1, 2, 96, 96, 8)
    mask = torch.where(block_mask(0, (1, 2, 96, 96), (8, 8) if flaw == "small blocks" else (16, 16), 0.5), 0, -1e30)
    mask[..., :16] = 0
    if flaw == "a row of the minimum":
        mask[0, 1, 32:48] = -1e30
    elif flaw != "small blocks":
        mask[0, 1, 32:48, 5] = {"one key": -1e30, "one bias": 0.5, "NaN": torch.nan}[flaw]
    assert lower(call_of(q, k, v, mask)).form == "bias"


def test_training_runs_the_mask_whole_and_gets_the_true_gradients():
    *inputs, mask = draw_masked_call(1, torch.float64, "cpu")
    inputs = [tensor.requires_grad_() for tensor in inputs]
    out = attnswitch.attention(*inputs, mask, enable_gqa=True, backend="cpu", strict=True)
    grads = (torch.autograd.grad(result.square().sum(), inputs) for result in (out, exact(*inputs, mask)))
    torch.testing.assert_close(*grads, atol=1e-10, rtol=0)
    assert routes() == [("cpu/dense", "groups")]


@pytest.mark.parametrize("first_head_sees_all", [False, True])
def test_auto_races_the_lists_against_stock(first_head_sees_all, tmp_path):
    q, k, v = tensors(1, 3, 2000, 2000, 64)
    mask = block_mask(0, (1, 3, 2000, 2000), (64, 64), 0.1)
    mask[:, 0] |= first_head_sees_all
    with attnswitch.patch(module := Attend()) as handle:
        assert_exact(module(q, k, v, mask), exact(q, k, v, mask))
        assert [row.mask for row in handle.report().calls] == ["groups"]
        handle.save_plan(tmp_path / "plan.json")
    (timed,) = re.findall(r'"seconds": (\{.*?\})', (tmp_path / "plan.json").read_text(), re.DOTALL)
    assert {"stock", "cpu/gather"} <= set(json.loads(timed))


def test_a_timing_is_shared_only_by_like_blocks_and_like_shares():
    def key(seed, block, share):
        call = call_of(*tensors(1, 2, 1024, 1024, 8), block_mask(seed, (1, 2, 1024, 1024), block, share))
        return call_keys.key_of(call, lower(call), call_keys.spec_of(call, lower(call)))

    assert key(0, (32, 16), 0.25) == key(1, (32, 16), 0.27) == "float32 1x2x1024x1024x8 masked groups~32x16 live=0.25"
    assert len({key(0, (32, 16), 0.25), key(0, (32, 16), 0.5), key(0, (64, 16), 0.25)}) == 3


def test_copies_keep_to_the_workspace():
    """Whole copies of q, k and v would take 384 MB."""
    q = torch.ones(1, 1, 1, 128).expand(64, 4, 1024, 128)
    mask = torch.zeros(1, 4, 1024, 1024, dtype=torch.bool)
    for head in range(4):
        mask[0, head, 64 * head : 64 * head + 64, :16] = True
    layout = lower(call := call_of(q, q, q, mask))
    route = KernelRoute(BACKENDS["cpu"], "gather")
    out, peak_mb = with_peak_memory(lambda: block_sparse.run(route, call, layout.pattern), q.device)
    assert peak_mb - out.nbytes / 2**20 < 256
    assert_exact(out[-1, :, ::64, 0], torch.eye(4, 16))
