from functools import partial
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.measure.benchmarks.sparse import head_errors
from attnswitch.measure.meters import with_peak_memory
from attnswitch.patcher import settings
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.backends.stages import Heads
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.context import Context, Run
from attnswitch.patcher.execution import gather
from attnswitch.patcher.execution.stock import TORCH
from attnswitch.patcher.masks.layout import NONE
from attnswitch.patcher.routing.router import Router
from attnswitch.patcher.sparse import regrouping, route
from attnswitch.patcher.sparse.torch_stages import TorchStages
from exact import assert_exact, exact, scene, tensors
from fake_devices import card
from fakes import REAL, Attend, backend_as, keep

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


@pytest.mark.parametrize("queries,keys", [(300, 257), (1000, 1024), (2049, 777)])
def test_regrouping_gives_each_token_one_place(queries, keys):
    q, k, v = (x[0] for x in tensors(1, 3, queries, keys, 8))
    q[1], k[2, 5] = 0, torch.nan
    found = regrouping.regroup(TorchStages(BACKENDS["cpu"]), Heads(q, k, v, q, 1.0), (None, None), 128, 2**28)
    for order, tokens in zip(found, (queries, keys), strict=False):
        assert torch.equal(order.tokens.sort().values, torch.arange(tokens).expand(3, -1))
        assert not (order.inliers % order.block).any()


def with_objects(inputs, head, objects, size, loudness):
    """Small scattered groups of tokens that attend to themselves."""
    generator = torch.Generator().manual_seed(objects)
    places = torch.randperm(inputs[0].shape[2], generator=generator)[: objects * size].view(objects, size)
    looks, values = torch.randn(2, objects, 1, inputs[0].shape[3], generator=generator)
    inputs[0][0, head, places] = inputs[1][0, head, places] = 1.6 * looks
    inputs[2][0, head, places] = loudness * values
    return inputs


@pytest.mark.parametrize("heads,objects,size,loudness", [(1, 8, 6, 3), (5, 8, 1, 30), (2, 40, 2, 3), (2, 1, 3, 100)])
@pytest.mark.parametrize("seed", range(2))
def test_the_budget_holds_on_small_loud_objects_in_any_head(heads, objects, size, loudness, seed):
    inputs = with_objects(scene(1, heads, 2304, 64, seed=seed), heads - 1, objects, size, loudness)
    true = errors(sparse(*inputs), exact(*inputs))
    assert true[-1] > 0 and true.max() <= min(BUDGET, 1.25 * sparse_rows()[0].error)


def test_exact_tokens_are_dense_as_queries_and_as_keys():
    q, k, v = scene(1, 2, 2400, 32)
    mask, ranges = torch.arange(2400)[None] % 50 > 0, [(0, 100), (-64, None)]
    chosen = torch.cat([torch.arange(100), torch.arange(2336, 2400)])
    found = {}
    for given in (ranges, None):
        with attnswitch.patch(model := Attend(), "cpu", "sparse", exact_tokens=given) as handle:
            found[bool(given)] = model(q, k, v, mask) - exact(q, k, v, mask)
        assert sparse_rows(handle.report())
    assert found[True][:, :, chosen].abs().max() < 1e-5 < 1e-2 < found[False][:, :, chosen].abs().max()
    with mock.patch.object(TorchStages, "score_blocks", autospec=True, side_effect=TorchStages.score_blocks) as rate:
        attnswitch.patch(model, "cpu", "sparse", exact_tokens=ranges)
        model(q, k, v)
    of_k = rate.call_args.args[3]
    assert (of_k.tokens.argsort()[:, chosen] >= of_k.inliers).all()


def steps_of(model, handle, inputs):
    for step, tensors_of_step in enumerate(inputs):
        handle.set_step(step, len(inputs))
        assert errors(model(*tensors_of_step), exact(*tensors_of_step)).max() <= handle.plan.settings["error_budget"]
    return handle.report().layers


def test_a_layer_that_fails_in_one_step_is_sparse_in_the_next_and_noise_is_not_tried_twice():
    handle = attnswitch.patch(model := Attend(), "cpu", "sparse", error_budget=0.1, fast_steps=(0, None))
    noise, picture = tensors(1, 1, 2048, 2048, 64), scene(1, 1, 2048, 64)
    with mock.patch.object(route.chunk_attention, "regroup", wraps=regrouping.regroup) as tried:
        rows = steps_of(model, handle, [noise, picture, noise, noise, picture])
    assert [row.route == "cpu/sparse" for row in rows] == [False, True, False, False, True]
    assert tried.call_count == 4


def test_the_density_follows_the_error_from_step_to_step():
    handle = attnswitch.patch(model := Attend(), "cpu", "sparse", error_budget=0.015, fast_steps=(0, None))
    q, k, v = scene(1, 1, 4096, 32)
    easy, hard = (q, k, v + 3), (q, k, v)
    with mock.patch.object(TorchStages, "probe", autospec=True, side_effect=TorchStages.probe) as probe:
        densities = [row.density or 1 for row in steps_of(model, handle, [easy] * 4 + [hard] * 2 + [easy] * 4)]
    assert densities[5] > 1.3 * densities[3] and densities[9] == pytest.approx(densities[3], rel=0.1)
    assert probe.call_count <= 4  # in the first step, and after one that missed


def test_what_a_layer_remembers_outlasts_inference_mode_and_another_grouping_of_its_heads():
    handle, inputs = attnswitch.patch(model := Attend(), "cpu", "sparse", fast_steps=(0, None)), scene(1, 3, 2200, 16)
    with_a_gap = (torch.arange(2200) // 50 != 1)[None]  # its keys are copied, a head at a time
    with mock.patch.object(route.strategies, "WORKSPACE_BYTES", 1):
        for step, (mask, inference) in enumerate([(with_a_gap, True), (None, True), (None, False)]):
            handle.set_step(step)
            with torch.inference_mode(inference):
                model(*inputs, mask)
    assert [row.route for row in handle.report().layers] == ["cpu/sparse"] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_default_dtype_changes_nothing(dtype):
    inputs = scene(1, 1, 2051 + dtype.itemsize, 16)  # a length of its own, for which nothing is cached
    try:
        torch.set_default_dtype(dtype)
        out = sparse(*inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(out, sparse(*inputs)) and sparse_rows()[0].count == 2


def test_a_head_without_structure_runs_dense_beside_the_others():
    inputs = scene(1, 4, 2304, 32, key_heads=2)
    inputs[0][:, 1], inputs[1][:, 0], inputs[2][:, 0] = (x[:, 0] for x in tensors(1, 1, 2304, 2304, 32))
    inputs[0][:, 0] = inputs[0][:, 1].flip(1)
    found = errors(sparse(*inputs, enable_gqa=True), exact(*inputs))
    assert (found[:2] < 1e-5).all() and (found[2:] > 1e-2).all() and (found[2:] <= BUDGET).all()


@pytest.mark.parametrize(
    "count,first,spread", [(7, True, 1.0), (160, False, 1.0), (300, True, 0.1), (77, False, 0.01), (560, True, 1)]
)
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


def with_stretches(picture, other, length, starts):
    """`other`'s tokens in runs of `length`, each before a start among the picture's. Also flags which are its."""
    tokens = picture[0].shape[2]
    order = torch.cat([torch.arange(tokens), torch.tensor(starts).repeat_interleave(length) - 0.5]).argsort(stable=True)
    return [torch.cat(pair, 2)[:, :, order] for pair in zip(picture, other, strict=True)], order >= tokens


STRETCHES = [
    (700, [0]),
    (200, [1000]),
    (1200, [2304]),
    (350, [500, 1500]),
    (70, range(0, 2304, 256)),
    (30, range(0, 2304, 128)),
]


@pytest.mark.parametrize("length,starts", STRETCHES)
@pytest.mark.parametrize("kind", ["text", "loud references"])
def test_each_stretch_of_another_kind_keeps_the_budget_and_so_does_the_picture_beside_it(kind, length, starts):
    count = length * len(starts)
    other = tensors(1, 2, count, count, 64, seed=length) if kind == "text" else scene(1, 2, count, 64, seed=length)
    other[2] = other[2] * (1 if kind == "text" else 8)
    inputs, is_other = with_stretches(scene(1, 2, 2304, 64), other, length, list(starts))
    out, expected = sparse(*inputs), exact(*inputs)
    assert sparse_rows()
    for rows in (*is_other.nonzero().view(-1, length), ~is_other):
        assert errors(out[:, :, rows], expected[:, :, rows]).max() <= 1.25 * BUDGET


@pytest.mark.parametrize("seed", [9, 11, 12])
@pytest.mark.parametrize("tokens,length,loudness", [(2304, 77, 0.3), (2304, 77, 1), (2304, 200, 0.1), (6000, 700, 0.1)])
def test_a_few_risky_rows_do_not_spoil_a_short_or_quiet_stretch(tokens, length, loudness, seed):
    other = scene(1, 2, length, 64, seed=seed)
    other[2] = other[2] * loudness
    inputs, is_other = with_stretches(scene(1, 2, tokens, 64, seed=3), other, length, [500])
    assert errors(sparse(*inputs)[:, :, is_other], exact(*inputs)[:, :, is_other]).max() <= BUDGET
    assert sparse_rows()


def test_a_stretch_that_misses_the_budget_is_made_dense():
    inputs, bad = scene(1, 1, 8192, 16), slice(4000, 4512)
    attend = TorchStages.attend

    def spoiling(stages, heads, *given, **named):
        counts = attend(stages, heads, *given, **named)
        noise = torch.randn(512, 16, generator=torch.Generator().manual_seed(0))
        heads.out[0, bad] += 0.3 * heads.out[0, bad].std() * noise
        return counts

    with mock.patch.object(TorchStages, "attend", spoiling):
        out = sparse(*inputs)
    assert errors(out[:, :, bad], exact(*inputs)[:, :, bad]) <= BUDGET and sparse_rows()[0].density < 0.3


def handed_over(inputs, **options):
    router = Router(settings.parse("cpu", "sparse", **options))
    call = Call(*(x.clone() for x in inputs), None, Options(inputs[0].shape[3] ** -0.5), may_overwrite_q=True)
    return router.attend(call, TORCH, router.context()), call, router.report()


def test_a_single_loud_token_never_gets_another_ones_value():
    for seed in range(10):
        inputs = with_objects(scene(1, 1, 2304, 64, seed=seed), 0, 8, 1, 30)
        assert errors(sparse(*inputs), exact(*inputs)).max() <= BUDGET


def test_a_q_that_is_handed_over_holds_the_same_output_with_heads_that_miss():
    inputs = scene(2, 3, 2100, 32)
    for own, noise in zip(inputs, tensors(1, 1, 2100, 2100, 32), strict=True):
        own[1:, 1:2] = noise
    out, call, report = handed_over(inputs)
    assert out.data_ptr() == call.q.data_ptr() and torch.equal(out, sparse(*inputs)) and sparse_rows(report)
    assert_exact(out[1, 1], exact(*inputs)[1, 1])


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
@pytest.mark.parametrize("stage", ["project", "score_blocks", "attend", "fit"])
def test_a_failure_before_q_is_overwritten_falls_back(stage, error):
    inputs = scene(1, 2, 2100, 32)
    with mock.patch.object(TorchStages, stage, side_effect=error):
        assert_exact(handed_over(inputs)[0], exact(*inputs))


def test_a_call_whose_q_was_overwritten_is_never_run_again():
    inputs = scene(1, 2, 2100, 32)
    for own, noise in zip(inputs, tensors(1, 1, 2100, 2100, 32), strict=True):
        own[:, 1:] = noise
    expected, finish = exact(*inputs), route.chunk_attention.finish
    # The kernel for the head that misses turns out to be wrong, once the other head's q is gone.
    with backend_as("cpu", lambda q, k, v, bias, options: REAL(q, k, v, bias, options) * (176 if bias is None else 1)):
        out, _, _ = handed_over(inputs)
    assert errors(out, expected).max() <= BUDGET

    def failing(*given, **named):
        finish(*given, **named)
        raise torch.OutOfMemoryError

    with mock.patch.object(route.chunk_attention, "finish", failing), pytest.raises(torch.OutOfMemoryError):
        handed_over(inputs)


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
    "fault", [lambda out: out.index_fill(2, torch.tensor([5]), torch.nan), lambda out: out.flip(2)]
)
def test_a_faulty_kernel_never_reaches_the_picture(fault):
    inputs = scene(1, 1, 2048, 16)
    with backend_as("sol", None, sparse=lambda q, k, v, *_: fault(exact(q, k, v).float()), exact=False):
        assert_exact(sparse(*inputs, backend="sol"), exact(*inputs))


def test_a_kernel_that_picks_its_own_blocks_gets_heads_of_like_density_together_and_remembers_them():
    inputs, asked = scene(1, 3, 2048, 16), []
    inputs[2][:, 1, :, 0] = 7  # marks the harder head

    def kernel(q, k, v, scale, density, usual):
        asked.append((q.shape[1], density))
        right = exact(q, k, v, scale=scale).float()
        noise = torch.randn(right.shape, generator=torch.Generator().manual_seed(0)) * right.std((2, 3), keepdim=True)
        return right + noise * torch.where(v[:, :, :1, :1] == 7, 0.008, 0.004) / (density + 0.05) ** 1.67

    with backend_as("sol", None, sparse=kernel, exact=False):
        handle = attnswitch.patch(model := Attend(), "sol", "sparse", error_budget=0.1, fast_steps=(0, None))
        with mock.patch.object(route, "_CPU_BYTES", 2**32):
            rows = steps_of(model, handle, [inputs] * 3)
    (easy_heads, easy), (hard_heads, hard) = asked[-2:]
    assert asked[0][0] == 3 and (easy_heads, hard_heads) == (2, 1) and hard > 1.3 * easy
    assert all(row.route == "sol/sparse" and row.density < 0.3 for row in rows)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older compilers cannot trace a patch")
def test_it_runs_under_torch_compile():
    model, inputs = Attend(), scene(1, 1, 2048, 16)
    handle = attnswitch.patch(model, "cpu", "sparse")
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(*inputs), model(*inputs))
    assert [row.count for row in sparse_rows(handle.report())] == [2]


def test_a_very_long_head_stays_within_the_workspace():
    inputs = scene(1, 1, 119000, 128)
    with mock.patch.object(
        gather, "on_kernel", lambda backend, q, *_, **__: torch.ones_like(q)
    ):  # it would take minutes
        own, call = route.SparseRoute(BACKENDS["cpu"], None, BUDGET, density=0.15), Call(*inputs, None, Options(0.1))
        result, peak = with_peak_memory(lambda: own(call, NONE, Context(Run())), torch.device("cpu"))
    assert 100 < peak - result.out.nbytes / 2**20 < 256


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
        (card("9070", versions={"triton-windows": "3.7.1"}), torch.float16, "triton/sparse sdpa/sparse chunked/sparse"),
        (card("Apple"), torch.float16, "mps/sparse chunked/sparse"),
    ],
)
def test_every_device_has_a_sparse_route(device, dtype, expected):
    routes = [
        own for backend in BACKENDS.values() for own in route.routes_for(backend, device, CallSpec(dtype), 0.1)[0]
    ]
    assert sorted(own.name for own in routes) == sorted(expected.split())
