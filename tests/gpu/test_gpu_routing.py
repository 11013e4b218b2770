"""The router itself on a real GPU: tuning, repeatability, CUDA graphs, training and the compiler."""

import attnswitch
import pytest
import torch
from attnswitch.measure.benchmarks.workloads import regions, samples, zero_one_bias
from attnswitch.measure.meters import with_peak_memory
from exact import assert_exact, exact, exact_varlen, tensors
from fakes import Attend, keep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda", 0)
SHAPE = (2, 8, 2048, 2048, 64)
MASKS = {
    "none": lambda: None,
    "padding": lambda: keep(2048, 900, 77).to(GPU),
    "segments": lambda: samples(0.2, 0.5)(SHAPE, GPU),
    "groups": lambda: regions(3, 256)(SHAPE, GPU),
    "bias": lambda: zero_one_bias(SHAPE, GPU).half(),
}


@pytest.mark.parametrize("form", MASKS)
def test_auto_is_right_repeatable_and_rejects_no_kernel(form):
    inputs, mask, state = tensors(*SHAPE, torch.float16, device=GPU), MASKS[form](), torch.cuda.get_rng_state()
    first = attnswitch.attention(*inputs, mask)
    assert_exact(first, exact(*inputs, mask))
    assert torch.equal(first, attnswitch.attention(*inputs, mask))
    assert torch.equal(state, torch.cuda.get_rng_state())
    (row,) = attnswitch.report().calls
    assert row.mask == form
    assert not [why for why in row.refused.values() if "check" in why or "raised" in why]


@pytest.mark.parametrize("form", MASKS)
def test_the_result_is_laid_out_as_stocks(form):
    inputs, mask = [x.contiguous() for x in tensors(*SHAPE, torch.float16, device=GPU)], MASKS[form]()
    assert attnswitch.attention(*inputs, mask, backend="chunked").stride() == Attend()(*inputs, mask).stride()


def test_an_unmasked_call_makes_no_host_wait_once_tuned():
    inputs = tensors(*SHAPE, torch.float16, device=GPU)
    first = attnswitch.attention(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [attnswitch.attention(*inputs) for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first, out) for out in later)


def test_tuning_does_not_raise_the_peak():
    inputs, mask = tensors(1, 24, 16384, 16384, 128, torch.float16, device=GPU), keep(16384, 16000).to(GPU)
    exact(*tensors(1, 1, 8, 8, 8, device=GPU))  # cuBLAS takes its workspace once, as it has in any real model
    _, stock_mb = with_peak_memory(lambda: Attend()(*inputs, mask), GPU)
    _, tuning_mb = with_peak_memory(lambda: attnswitch.attention(*inputs, mask), GPU)
    assert tuning_mb < stock_mb + 32  # the check's few rows, in float64


def test_auto_trains_on_packed_sequences():
    offsets = [0, 300, 1100, 2048]
    inputs = [x[0].transpose(0, 1).requires_grad_() for x in tensors(1, 16, 2048, 2048, 64, torch.float16, device=GPU)]
    out = attnswitch.varlen_attention(*inputs, offsets, offsets)
    expected = exact_varlen(*inputs, offsets, offsets)
    assert_exact(out, expected)
    for ours, theirs in zip(*(torch.autograd.grad(x.sum(), inputs) for x in (out, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=0)


def test_a_cuda_graph_follows_a_changed_mask():
    model, inputs, mask = Attend(), tensors(*SHAPE, torch.float16, device=GPU), MASKS["padding"]()
    attnswitch.patch(model)
    model(*inputs, mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model(*inputs, mask)
    mask.copy_(keep(2048, 5, 2000))
    graph.replay()
    assert_exact(out, exact(*inputs, mask))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_is_routed(mode):
    model, inputs, mask = Attend(), tensors(*SHAPE, torch.float16, device=GPU), MASKS["padding"]()
    handle = attnswitch.patch(model)
    compiled = torch.compile(model, mode=mode, fullgraph=True)
    for _ in range(3):
        assert_exact(compiled(*inputs, mask), exact(*inputs, mask))
    assert [row.mask for row in handle.report().calls] == ["padding"]
