from functools import partial
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.bench.measure import with_peak_memory
from attnswitch.bench.sparse import consecutive_blocks, head_errors
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.execution import gather
from attnswitch.patcher.execution.offers import sparse_offers
from attnswitch.patcher.sparse import methods, outliers, regrouping
from exact import assert_exact, exact, scene, tensors
from fakes import REAL, Attend, backend_as, keep
from standins import card

BUDGET = 0.10
sparse = partial(attnswitch.attention, backend="cpu", precision="sparse")


def errors(out, expected):
    return head_errors([out.float()], [expected.float()])


def sparse_rows(report=None):
    return [row for row in (report or attnswitch.report()).calls if "/sparse" in row.route]


@pytest.mark.parametrize(
    "batch,heads,key_heads,tokens,size,dtype",
    [
        (1, 2, 2, 4096, 64, torch.float32),
        (2, 1, 1, 2049, 40, torch.float16),
        (1, 4, 2, 2333, 72, torch.bfloat16),
        (1, 1, 1, 3071, 10, torch.float32),
        (1, 1, 1, 2500, 256, torch.float32),
    ],
)
def test_every_head_is_within_the_budget_and_the_same_bits_come_again(batch, heads, key_heads, tokens, size, dtype):
    inputs, state = scene(batch, heads, tokens, size, dtype, key_heads), torch.get_rng_state()
    copies = [x.clone() for x in inputs]
    out = sparse(*inputs, enable_gqa=True)
    true = errors(out, exact(*inputs))
    (row,) = sparse_rows()
    assert 0.01 < true.max() <= BUDGET
    assert row.error == pytest.approx(true.max(), rel=0.25)
    assert row.density < 0.45
    assert (out.dtype, out.stride()[2]) == (dtype, inputs[0].stride()[2])
    assert torch.equal(out, sparse(*inputs, enable_gqa=True))
    assert all(map(torch.equal, inputs, copies)) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("tokens", [16400, 30001])
def test_the_larger_blocks_of_long_sequences_keep_to_the_budget(tokens):
    q, k, v = scene(1, 1, tokens, 16)
    out = sparse(q, k, v, error_budget=0.003)  # the lowest density would meet the default
    assert errors(out[:, :, ::29], exact(q[:, :, ::29], k, v)).max() <= 0.003
    assert sparse_rows()[0].density < 0.3


def test_a_smaller_budget_buys_a_smaller_error_with_a_higher_density():
    inputs = scene(1, 2, 4096, 32)
    found = [errors(sparse(*inputs, error_budget=budget), exact(*inputs)).max() for budget in (0.1, 0.02, 0.01)]
    assert found[0] <= 0.1 and found[1] <= 0.02 and found[2] <= 0.01
    densities = [row.density for row in sparse_rows()]
    assert densities[0] < densities[1] < densities[2] < 1


def test_regrouping_beats_consecutive_blocks_of_the_same_density():
    inputs = scene(1, 2, 4096, 32)
    ours, call = errors(sparse(*inputs), exact(*inputs)), Call(*inputs, None, Options(32**-0.5))
    for pooled in (False, True):
        assert (3 * ours < errors(consecutive_blocks(call, sparse_rows()[0].density, pooled), exact(*inputs))).all()
        assert_exact(consecutive_blocks(call, 1.0, pooled), exact(*inputs))


@pytest.mark.parametrize("tokens", [1, 31, 32, 33, 100, 257, 1000])
def test_regrouping_gives_each_token_one_place(tokens):
    points = torch.randn(3, 2 * tokens, 8, generator=torch.Generator().manual_seed(tokens))
    points[2] = 0
    chosen = torch.arange(tokens) * 2
    assert torch.equal(regrouping.order(points, chosen, 32).sort().values, chosen.expand(3, -1))


def test_a_head_without_structure_runs_dense_beside_the_others():
    inputs = scene(1, 4, 2304, 32, key_heads=2)
    inputs[0][:, 1], inputs[1][:, 0], inputs[2][:, 0] = (x[:, 0] for x in tensors(1, 1, 2304, 2304, 32))
    inputs[0][:, 0] = inputs[0][:, 1].flip(1)
    found = errors(sparse(*inputs, enable_gqa=True), exact(*inputs))
    assert (found[:2] < 1e-5).all() and (found[2:] > 1e-2).all() and (found[2:] <= BUDGET).all()


@pytest.mark.parametrize("count,first,spread", [(7, True, 1.0), (160, False, 1.0), (300, True, 0.1), (77, False, 0.01)])
def test_text_tokens_get_the_budget_as_a_group(count, first, spread):
    generator = torch.Generator().manual_seed(1)
    centre, noise = (
        torch.randn(3, 1, 2, 1, 32, generator=generator),
        torch.randn(3, 1, 2, count, 32, generator=generator),
    )
    pairs = zip(centre + spread * noise, scene(1, 2, 3000, 32), strict=True)
    inputs = [torch.cat(pair if first else pair[::-1], 2) for pair in pairs]
    text = slice(0, count) if first else slice(3000, None)
    out, expected = sparse(*inputs), exact(*inputs)
    assert sparse_rows()[0].density < 0.5
    assert errors(out[:, :, text], expected[:, :, text]).max() <= BUDGET
    assert errors(out, expected).max() <= BUDGET
    assert set(range(3000 + count)[text]) <= set(outliers.find(inputs[0][0]).outliers.tolist())


def regional(tokens):
    region = torch.cat([torch.arange(100) // 50, torch.arange(tokens - 100) // 30 % 2])
    image = torch.arange(tokens) >= 100
    return (region[:, None] == region) | (image[:, None] & image)


@pytest.mark.parametrize(
    "batch,mask,form",
    [
        (2, keep(2400, 2200, 900), "padding"),
        (2, keep(2400, 2400, 0), "padding"),
        (1, (torch.arange(2400) % 9 > 0)[None], "padding"),
        (1, regional(4300), "groups"),
    ],
)
def test_it_works_on_top_of_lowering_and_never_reads_hidden_keys(batch, mask, form):
    q, k, v = scene(batch, 1, mask.shape[-1], 16)
    expected = exact(q, k, v, mask)
    hidden = ~mask.expand(batch, 1, -1, -1).any(2)[..., None]
    out = sparse(q, k.masked_fill(hidden, torch.nan), v.masked_fill(hidden, torch.nan), mask)
    assert [row.mask for row in sparse_rows()] == [form]
    assert (out - expected).norm() <= BUDGET * expected.norm()
    if batch > 1:
        assert_exact(out[1], expected[1])


@pytest.mark.parametrize(
    "change", [{"precision": "fast"}, {"is_causal": True}, {"attn_mask": torch.arange(2048.0)[None].sin()}]
)
def test_fast_mode_biases_and_causal_calls_stay_dense(change):
    inputs = scene(1, 1, 2048, 16)
    assert_exact(sparse(*inputs, **change), exact(*inputs, change.get("attn_mask"), causal="is_causal" in change))
    assert not sparse_rows()


def test_training_stays_dense_and_the_report_says_why():
    q, k, v = scene(1, 1, 2048, 16)
    assert_exact(sparse(q.requires_grad_(), k, v), exact(q, k, v))
    assert "gradients" in attnswitch.report().calls[0].refused["sparse"]


@pytest.mark.parametrize("spoil", [lambda x: x * torch.nan, lambda x: x * 0, lambda x: x * 1e4])
@pytest.mark.parametrize("which", range(3))
def test_degenerate_input_gives_what_stock_gives(spoil, which):
    inputs = scene(1, 1, 2048, 16)
    inputs[which] = spoil(inputs[which])
    out, expected = sparse(*inputs), Attend()(*inputs)
    assert torch.equal(out.isnan(), expected.isnan())
    assert (out - expected).nan_to_num().norm() <= 1.5 * BUDGET * expected.nan_to_num().norm()
    assert not any("raised" in why for row in attnswitch.report().calls for why in row.refused.values())


@pytest.mark.parametrize(
    "fault", [lambda out: out.index_fill(1, torch.tensor([5]), torch.nan), lambda out: out.flip(1)]
)
def test_a_faulty_block_kernel_never_reaches_the_picture(fault):
    inputs = scene(1, 1, 2048, 16)
    with backend_as("triton", REAL, blocks=lambda *arguments: fault(gather.attend(BACKENDS["cpu"], *arguments))):
        assert_exact(sparse(*inputs, backend="triton"), exact(*inputs))


def test_a_kernel_that_picks_its_own_blocks_is_held_to_the_budget():
    inputs, asked = scene(1, 2, 2048, 16), []
    inputs[2][:, 1, 0, 0] = 7  # marks the harder head

    def kernel(q, k, v, scale, density):
        asked.append((q.shape[1], density))
        hardness = torch.where(v[:, :, :1, :1] == 7, 0.02, 0.004)
        return (exact(q, k, v, scale=scale) * (1 + hardness / density)).float()

    with backend_as("sol", None, sparse=kernel, exact=False):
        found = errors(sparse(*inputs, backend="sol", strict=True), exact(*inputs))
    assert asked == [(2, 0.08), (1, 0.3)]
    assert found.tolist() == pytest.approx([0.05, 0.0667], rel=0.02)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older compilers cannot trace a patch")
def test_it_runs_under_torch_compile():
    model, inputs = Attend(), scene(1, 1, 2048, 16)
    handle = attnswitch.patch(model, "cpu", "sparse")
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(*inputs), model(*inputs))
    assert [row.count for row in sparse_rows(handle.report())] == [2]


def test_memory_does_not_grow_with_the_heads():
    def beyond_the_output(heads):
        inputs = [x.expand(-1, heads, -1, -1) for x in scene(1, 1, 2048, 64)]
        out, peak = with_peak_memory(lambda: sparse(*inputs), torch.device("cpu"))
        return peak - out.nbytes / 2**20

    with mock.patch.object(methods, "bytes_at_once", lambda _: 2**22):
        assert beyond_the_output(12) < 1.2 * beyond_the_output(4) < 64


@pytest.mark.parametrize(
    "device,dtype,expected",
    [
        (card("GTX 1080"), torch.bfloat16, "efficient/sparse/float32 chunked/sparse"),
        (
            card("RTX 4090 (Ada), Windows", "sage", "kitchen"),
            torch.float16,
            "sol/sparse efficient/sparse triton/sparse chunked/sparse",
        ),
        (card("Radeon"), torch.float16, "sdpa/sparse chunked/sparse"),
        (card("Apple"), torch.float16, "mps/sparse chunked/sparse"),
    ],
)
def test_every_device_has_a_sparse_route(device, dtype, expected):
    routes = [route for backend in BACKENDS.values() for route in sparse_offers(backend, device, CallSpec(dtype))[0]]
    assert sorted(route.name for route in routes) == sorted(expected.split())
