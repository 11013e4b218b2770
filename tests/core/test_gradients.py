"""Whatever autograd can do with torch's attention, it can do with ours, as exactly and in linear work."""

from dataclasses import replace
from functools import partial
from unittest import mock

import attnswitch
import pytest
import torch
import torch.nn.functional as F
from attnswitch.patcher.backends import BACKENDS, chunked
from attnswitch.patcher.call import Options, from_sdpa
from attnswitch.patcher.checks import reference
from attnswitch.patcher.execution import strategies
from attnswitch.patcher.execution.strategies import KernelRoute
from attnswitch.patcher.masks.lowering import lower
from exact import assert_exact, exact, tensors
from fakes import REAL, keep
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

LOWEST = torch.finfo(torch.float32).min
# What the check allows a gradient on top of twice stock's error.
FLOOR = {torch.float32: 3 * 2**-19, torch.float16: 3 * 2**-10, torch.bfloat16: 3 * 2**-7}


@pytest.fixture(params=["cpu", "chunked"])
def attend(request):
    return partial(attnswitch.attention, backend=request.param, strict=True)


def leaves(inputs, dtype=None):
    return [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]


def gradients(function, inputs, *rest, dtype=None):
    inputs = leaves(inputs, dtype)
    out = function(*inputs, *rest)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()  # exact in every dtype
    return out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))


def penalty_gradients(function, inputs, *rest):
    inputs = leaves(inputs)
    out = function(*inputs, *rest)
    first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(out.sum() + sum(x.square().sum() for x in first), inputs)


def mask_of(form, queries, keys, generator):
    rows, columns = torch.arange(queries)[:, None], torch.arange(keys)
    return {
        "none": None,
        "padding": (columns % 4 != 1)[None],
        "segments": (rows < queries // 2) == (columns < keys // 3),
        "groups": (rows % 3 == columns % 3) | (columns == 0),
        "dead rows": (rows > 2) & (columns < keys // 2 + 1),
        "soft": torch.randn(queries, keys, generator=generator),
        "soft padding": torch.randn(1, keys, generator=generator).masked_fill(columns % 4 == 1, -torch.inf),
        "lowest": torch.where((columns <= rows) & (columns >= 2), 0, LOWEST),
    }[form]


FORMS = ["none", "padding", "segments", "groups", "dead rows", "soft", "soft padding", "lowest"]


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    # Each leading axis: its size, and which of q and of k and v have it in full.
    axes=st.lists(st.tuples(st.sampled_from([0, 1, 2, 2, 3, 3]), st.sampled_from(["qk", "qk", "q", "k"])), max_size=3),
    queries=st.sampled_from([0, 1, 9, 40, 40]),
    keys=st.sampled_from([0, 1, 12, 50, 50]),
    form=st.sampled_from(FORMS),
    dtype=st.sampled_from(list(FLOOR)),
    size=st.sampled_from([1, 1, 3, 6, 12]),
    backend=st.sampled_from(["auto", "cpu", "chunked"]),
    seed=st.integers(0, 99),
)
def test_gradients_at_any_rank_and_size_of_score_are_within_twice_stocks_error(
    axes, queries, keys, form, dtype, size, backend, seed
):
    generator = torch.Generator().manual_seed(seed)
    of_q, of_k = ([length if side in full else 1 for length, full in axes] for side in "qk")
    shapes = [((*of_q, queries, 16), size), ((*of_k, keys, 16), size), ((*of_k, keys, 16), 1)]
    inputs = [(torch.randn(shape, generator=generator) * factor).to(dtype) for shape, factor in shapes]
    mask = mask_of(form, queries, keys, generator)
    ours = gradients(partial(attnswitch.attention, backend=backend), inputs, mask)
    stock = gradients(F.scaled_dot_product_attention, inputs, mask)
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in stock]
    if not all(x.numel() for x in inputs):
        assert all(map(torch.equal, ours, stock))
        return
    lead = stock[0].shape[:-2]
    true = gradients(lambda *qkv: exact(*(x.expand(*lead, -1, -1) for x in qkv), mask), inputs, dtype=torch.float64)
    for part in (slice(0, 1), slice(1, 4)):
        mine, theirs, wanted = (torch.cat([x.double().flatten() for x in each[part]]) for each in (ours, stock, true))
        assert (mine - wanted).norm() <= 2 * (theirs - wanted).norm() + FLOOR[dtype] * wanted.norm()


def left_padded_causal(tokens=96):
    return mask_of("lowest", tokens, tokens, None)[None]


def test_rows_of_the_lowest_float_give_v_its_true_gradient(attend):
    inputs = [x[0] for x in tensors(1, 4, 96, 96, 16)]
    ours, true = (gradients(f, inputs, left_padded_causal()) for f in (attend, exact))
    for actual, expected in zip(ours, true, strict=True):
        assert_exact(actual, expected)


def test_the_check_sees_a_fault_that_only_torchs_fused_kernel_shares():
    call = from_sdpa(*leaves(tensors(1, 4, 96, 96, 16)), left_padded_causal(), Options(0.25), False)[0]
    call = replace(call, math_gradients=True)
    assert not reference.judge_gradients(call, REAL(*call.tensors, call.options)).exact
    assert reference.judge_gradients(
        call, strategies.run(KernelRoute(BACKENDS["cpu"], "dense"), call, lower(call))
    ).exact


def test_ordinary_scores_keep_the_fused_backward_pass():
    inputs = [x[0] for x in tensors(1, 4, 96, 96, 64)]
    with mock.patch.object(chunked, "_attend", side_effect=AssertionError):
        gradients(partial(attnswitch.attention, backend="cpu", strict=True), inputs, keep(96, 50)[0])


@pytest.mark.parametrize("form", FORMS)
def test_a_gradient_penalty_works_where_it_does_on_stock(attend, form):
    inputs = [x[0] for x in tensors(1, 3, 30, 36, 8, torch.float64)]
    mask = mask_of(form, 30, 36, torch.Generator().manual_seed(0))
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    torch.testing.assert_close(
        penalty_gradients(attend, inputs, mask), penalty_gradients(exact, inputs, mask), atol=1e-9, rtol=0
    )


def test_a_gradient_penalty_on_one_tensor_that_is_q_k_and_v(attend):
    inputs = [tensors(1, 3, 30, 30, 8, torch.float64)[0][0]]
    ours, true = (penalty_gradients(lambda x, f=f: f(x, x, x, keep(30, 20)[0]), inputs) for f in (attend, exact))
    torch.testing.assert_close(ours, true, atol=1e-9, rtol=0)


@pytest.mark.parametrize("bias_shape", [(1, 2, 40, 50), (2, 1, 1, 50)])
def test_a_gradient_penalty_reaches_a_learned_bias(bias_shape):
    bias = torch.randn(bias_shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inputs = [*tensors(2, 2, 40, 50, 8, torch.float64), bias]
    with mock.patch.dict(chunked._MOST_SCORES, cpu=700):
        ours = penalty_gradients(partial(attnswitch.attention, backend="chunked", strict=True), inputs)
    torch.testing.assert_close(ours, penalty_gradients(exact, inputs), atol=1e-9, rtol=0)


def test_chunked_differentiates_its_dropout_twice():
    def dropping(*inputs):
        torch.manual_seed(0)
        return attnswitch.attention(*inputs, dropout_p=0.3, backend="chunked", strict=True)

    assert torch.autograd.gradgradcheck(dropping, leaves(tensors(1, 1, 4, 5, 3, torch.float64)), fast_mode=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_and_batched_gradients(attend):
    q, k, v = (x[0] for x in tensors(1, 2, 6, 9, 4, torch.float64))
    mask = mask_of("groups", 6, 9, None)

    def derivatives(function):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(q, q.cos()), k, v, mask)).tangent
        return tangent, torch.autograd.functional.jacobian(lambda *x: function(*x, mask), (q, k, v), vectorize=True)

    torch.testing.assert_close(derivatives(attend), derivatives(exact), atol=1e-12, rtol=0)


@pytest.mark.parametrize("form", ["none", "padding", "groups", "soft"])
def test_the_output_may_be_changed_in_place_where_stocks_may(attend, form):
    inputs, mask = [x[0] for x in tensors(1, 2, 20, 24, 8)], mask_of(form, 20, 24, torch.Generator().manual_seed(0))
    ours, true = (gradients(lambda *x, f=f: f(*x, mask).mul_(2), inputs) for f in (attend, exact))
    for actual, expected in zip(ours, true, strict=True):
        assert_exact(actual, expected)


@pytest.mark.parametrize("rank,dtype", [(4, torch.bool), (3, torch.bool), (3, torch.float32)])
@pytest.mark.parametrize("made_in_inference", [False, True])
def test_the_callers_mask_is_not_kept_where_stock_does_not_keep_it(attend, rank, dtype, made_in_inference):
    inputs = leaves(x if rank == 4 else x[0] for x in tensors(1, 2, 20, 24, 8))
    with torch.inference_mode(made_in_inference):
        mask = (torch.rand(20, 24, generator=torch.Generator().manual_seed(0)) < 0.7).to(dtype)
    true = torch.autograd.grad(exact(*inputs, mask.clone()).sin().sum(), inputs)
    out = attend(*inputs, mask)
    with torch.inference_mode(made_in_inference):
        mask.zero_()
    for actual, expected in zip(torch.autograd.grad(out.sin().sum(), inputs), true, strict=True):
        assert_exact(actual, expected)


@pytest.mark.parametrize("learned", [0, 1, 2])
def test_a_few_heads_at_a_time_with_any_one_input_learned(attend, learned):
    inputs, mask = (
        tensors(2, 6, 30, 36, 8, key_heads=2),
        mask_of("groups", 30, 36, None) & (torch.arange(30) > 3)[:, None],
    )
    inputs[learned].requires_grad_()
    with mock.patch.object(strategies, "WORKSPACE_BYTES", 9000):
        ours = torch.autograd.grad(attend(*inputs, mask, enable_gqa=True).sin().sum(), inputs[learned])
    assert_exact(ours[0], torch.autograd.grad(exact(*inputs, mask).sin().sum(), inputs[learned])[0])
