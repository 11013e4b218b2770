"""Sparse attention on a real GPU: each kernel, then the whole at Wan's sizes."""

import pytest
import torch
from attnswitch.measure.benchmarks import wan
from attnswitch.measure.benchmarks.sampler import CallReplay
from attnswitch.measure.benchmarks.sparse import head_errors
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.device import describe
from attnswitch.patcher.execution.stock import run_sdpa
from attnswitch.patcher.sparse.route import routes_for
from triton_kernel import kernel_cases, sparse_cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("case", sparse_cases.CASES, ids=kernel_cases.case_name)
def test_kernel_agrees_with_its_torch_version(case):
    if refusals := BACKENDS["triton"].refusals(describe(GPU), CallSpec(strategy="sparse")):
        pytest.skip(refusals[0])
    case[0](GPU, *case[1:])


@pytest.mark.parametrize("size", [wan.WAN_480P, wan.WAN_720P._replace(heads=4)], ids=lambda size: size.name)
@pytest.mark.parametrize("backend", ["auto", "triton", "sol"])
def test_sparse_attention_keeps_its_budget_at_wans_sizes_and_repeats(size, backend):
    if (
        backend != "auto"
        and not routes_for(BACKENDS[backend], describe(GPU), CallSpec(torch.float16, 128, 128), 0.1)[0]
    ):
        pytest.skip(f"{backend} has no sparse route here")
    call = wan.scene(size, GPU)
    sampler, expected = CallReplay([call], backend=backend, precision="sparse"), [run_sdpa(call)]
    first = sampler.first_step()
    assert head_errors(first, expected).max() <= 0.0625 and head_errors(sampler.next_step(), expected).max() <= 0.125
    routes, density = sampler.latest()
    assert density is not None, f"it stayed dense, on {routes}"
    assert backend == "auto" or routes.startswith(f"{backend}/sparse")
    assert torch.equal(sampler.first_step()[0], first[0])
