from unittest import mock

import attnswitch
import pytest
import torch
import torch.nn.functional as F
from attnswitch.measure.benchmarks.workloads import regions
from attnswitch.measure.meters import with_peak_memory
from attnswitch.patcher.backends import chunked
from attnswitch.patcher.execution import strategies
from exact import assert_exact, exact, tensors
from fakes import keep, rows

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "chunked"])
def named(request):
    return {"backend": request.param, "strict": True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [40, 72, 512])
def test_error_is_at_most_twice_stocks(named, dtype, size):
    q, k, v = tensors(2, 2, 130, 77, size, dtype)
    mask = keep(77, 50, 9)
    expected = exact(q, k, v, mask)
    error = (attnswitch.attention(q, k, v, mask, **named) - expected).abs().max()
    assert error <= 2 * (F.scaled_dot_product_attention(q, k, v, mask) - expected).abs().max() + torch.finfo(dtype).eps


@pytest.mark.parametrize("queries,keys", [(300, 300), (20, 300), (300, 20)])
@pytest.mark.parametrize("masked", [False, True])
def test_causal_is_aligned_top_left_and_scale_is_kept(named, queries, keys, masked):
    q, k, v = tensors(2, 4, queries, keys, 8, key_heads=2)
    mask = keep(keys, 15, 9) if masked else None
    out = attnswitch.attention(q, k, v, mask, is_causal=True, scale=0.2, enable_gqa=True, **named)
    assert_exact(out, exact(q, k, v, mask, causal=True, scale=0.2))


@pytest.mark.parametrize("backend", ["auto", "chunked"])
@pytest.mark.parametrize(
    "q,k,v,mask",
    [
        ((9, 8), (7, 8), (7, 5), (9, 7)),
        ((3, 9, 8), (3, 7, 8), (3, 7, 8), (3, 1, 7)),
        ((2, 3, 9, 8), (1, 3, 7, 8), (1, 3, 7, 8), (3, 9, 7)),
        ((2, 3, 9, 8), (2, 1, 7, 8), (2, 1, 7, 8), (1, 7)),
        ((2, 4, 3, 9, 8), (2, 4, 3, 7, 8), (2, 4, 3, 7, 8), (4, 1, 1, 7)),
        ((2, 3, 0, 8), (2, 3, 7, 8), (2, 3, 7, 8), (1, 7)),
        ((2, 3, 9, 8), (2, 3, 0, 8), (2, 3, 0, 8), (1, 0)),
        ((0, 3, 9, 8), (0, 3, 7, 8), (0, 3, 7, 8), (1, 7)),
    ],
)
def test_every_shape_that_torch_takes(q, k, v, mask, backend):
    torch.manual_seed(0)
    inputs = torch.randn(q), torch.randn(k), torch.randn(v), torch.rand(mask) < 0.7
    assert_exact(attnswitch.attention(*inputs, backend=backend), F.scaled_dot_product_attention(*inputs))


def test_output_is_laid_out_like_q_so_that_callers_can_view_it(named):
    q, k, v = tensors(2, 3, 16, 16, 8)
    for mask in (None, keep(16, 9, 9), keep(16, 9, 1)):
        assert attnswitch.attention(q, k, v, mask, **named).transpose(1, 2).is_contiguous()
        assert attnswitch.attention(q.contiguous(), k, v, mask, **named).is_contiguous()


def test_the_output_never_shares_memory_with_v(named):
    q, k, v = tensors(1, 1, 1, 4, 8)
    before = v.clone()
    attnswitch.attention(q, k, v, keep(4, 1), **named).zero_()
    assert torch.equal(v, before)


def test_a_transposed_last_axis(named):
    q, k, v = (x.mT.contiguous().mT for x in tensors(1, 1, 512, 512, 64))
    assert_exact(attnswitch.attention(q, k, v, **named), exact(q, k, v))


def test_fp16_scores_do_not_overflow(named):
    _, _, v = tensors(1, 5, 64, 64, 64, torch.float16)
    q = torch.full_like(v, 100)
    assert_exact(attnswitch.attention(q, q, v, **named), exact(q, q, v))


def test_all_zero_keys_give_finite_output(named):
    q, k, v = tensors(2, 10, 128, 4, 64, torch.float16)
    assert not attnswitch.attention(q, k * 0, v * 0, **named).any()


def test_nan_that_came_in_is_not_held_against_the_kernel(named):
    q, k, v = tensors(1, 2, 16, 16, 8)
    v[0, 0, 3] = torch.nan
    out = attnswitch.attention(q, k, v, **named)
    assert out[0, 0].isnan().all()
    assert_exact(out[0, 1], exact(q, k, v)[0, 1])


def test_autocast_gives_torchs_dtype_and_float32_arithmetic(named):
    q, k, v = tensors(2, 2, 64, 64, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = attnswitch.attention(q, k, v, keep(64, 40, 9).float().log(), **named)
    assert out.dtype == torch.bfloat16
    assert_exact(out, exact(q.bfloat16(), k.bfloat16(), v.bfloat16(), keep(64, 40, 9)))


def test_auto_leaves_dropout_to_stock():
    q, k, v = tensors(2, 8, 512, 512, 32)
    results = []
    for attend in (attnswitch.attention, F.scaled_dot_product_attention):
        torch.manual_seed(1)
        results.append(attend(q, k, v, keep(512, 9, 9), 0.3))
    assert torch.equal(*results)


def test_chunked_dropout_is_unbiased_and_its_backward_uses_the_same_noise():
    q, k, v = tensors(1, 2, 600, 600, 8)
    v = torch.ones_like(v).requires_grad_()
    torch.manual_seed(0)
    with mock.patch.dict(chunked._MOST_SCORES, cpu=2**16):
        out = attnswitch.attention(q, k, v, dropout_p=0.5, backend="chunked", strict=True)
        (grad,) = torch.autograd.grad(out.square().sum() / 2, v)
    assert out.mean().item() == pytest.approx(1, abs=0.01)
    assert out.std() > 0.02
    assert grad.sum().item() == pytest.approx(out.square().sum().item(), rel=1e-5)  # as out is linear in v


def test_chunked_retries_smaller_after_running_out_of_memory():
    real, sizes = chunked._attend, []

    def cramped(parts, *rest):
        sizes.append(parts[0].shape[:3].numel() * parts[1].shape[2])
        if sizes[-1] > 20_000:
            raise torch.OutOfMemoryError("out of memory")
        return real(parts, *rest)

    q, k, v = tensors(1, 2, 256, 256, 8)
    with mock.patch.object(chunked, "_attend", cramped):
        assert_exact(attnswitch.attention(q, k, v, backend="chunked", strict=True), exact(q, k, v))
    assert max(sizes) > 20_000


def test_large_gathers_are_made_a_few_heads_at_a_time(named):
    q, k, v = tensors(1, 12, 96, 96, 8, key_heads=2)
    mask = regions(2, 16)((1, 1, 96, 96, 8), CPU)
    with (
        mock.patch.object(strategies, "WORKSPACE_BYTES", 4 * 12288 + 1),
        mock.patch.object(strategies, "_TILE_QUERIES", 16),
    ):
        assert_exact(attnswitch.attention(q, k, v, mask, enable_gqa=True, **named), exact(q, k, v, mask))


@pytest.mark.parametrize("backend,grad", [("auto", False), ("chunked", False), ("chunked", True)])
def test_memory_grows_no_more_than_linearly(backend, grad):
    def peak(tokens):
        q, k, v = (x.requires_grad_(grad) for x in tensors(1, 1, tokens, tokens, 16))
        mask = (torch.arange(tokens) % 7 > 0)[None]

        def work():
            out = attnswitch.attention(q, k, v, mask, backend=backend)
            return out.sum().backward() if grad else out

        return with_peak_memory(work, CPU)[1]

    assert peak(15_000) <= 10 * peak(1500)


def test_a_call_that_torch_would_run_in_quadratic_memory_is_taken_off_stock():
    q, k, v = (x[0] for x in tensors(1, 2, 4096, 4096, 8))
    _, peak_mb = with_peak_memory(lambda: attnswitch.attention(q, k, v), CPU)
    assert peak_mb < 16  # the scores alone are 128 MB
    assert rows(attnswitch.report()) == [("cpu", "none", 1)]


Q = torch.zeros(2, 4, 6, 8)


@pytest.mark.parametrize(
    "arguments,options,message",
    [
        ((Q, Q[..., :4], Q), {}, "same head size"),
        ((Q, Q, Q[:, :, :3]), {}, "same number of tokens"),
        ((Q, Q[:, :2], Q[:, :2]), {}, "enable_gqa=True"),
        ((Q, Q[:, :3], Q[:, :3]), {"enable_gqa": True}, "divides"),
        ((Q, Q.half(), Q), {}, "one float dtype"),
        ((Q, Q, None), {}, "v is a NoneType"),
        ((Q, Q, Q, torch.ones(2, 6) > 0), {}, "does not broadcast"),
        ((Q, Q, Q, torch.ones(6, 6, dtype=torch.long)), {}, "Pass a bool tensor"),
        ((Q, Q, Q), {"dropout_p": None}, "Pass numbers"),
        ((Q, Q, Q), {"backend": {"a": 1}}, "a list of names"),
        ((Q, Q, Q), {"dropout_p": 2}, "from 0 to 1"),
        ((Q, Q, Q), {"backend": "flahs2"}, "Did you mean 'flash2'"),
        ((Q, Q, Q), {"precision": "best"}, "Choose 'exact', 'fast'"),
    ],
)
def test_bad_input_gives_one_line_with_the_remedy(arguments, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        attnswitch.attention(*arguments, **options)
    assert "\n" not in str(caught.value)
