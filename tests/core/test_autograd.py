"""Whatever autograd can do with stock works patched, and `auto` keeps to the kernels that the caller allows."""

import attnswitch
import pytest
import torch
from attnswitch.patcher.routing.switches import Switches
from exact import assert_exact, exact, exact_varlen, tensors
from fakes import REAL, Attend, backend_as, keep, racing, rows
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPE = (2, 4, 512, 512, 32)  # large enough to be tuned
PADDED = keep(512, 90, 40)


def patched(*arguments, **options):
    model = Attend()
    return model, attnswitch.patch(model, *arguments, **options)


def penalty_gradients(attend, inputs, leaves):
    (gradient,) = torch.autograd.grad(attend(*inputs).square().sum(), leaves[0], create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), leaves, retain_graph=True)


def assert_close(actual, expected):
    for own, theirs in zip(actual, expected, strict=True):
        assert (own - theirs).norm() < 1e-5 * theirs.norm()


def test_the_math_kernel_is_honoured_call_by_call(slow_stock):
    (model, handle), inputs = patched(), [x.requires_grad_() for x in tensors(*SHAPE)]
    for _ in range(2):
        model(*inputs, PADDED)
        with sdpa_kernel(SDPBackend.MATH):
            own, stock = (penalty_gradients(attend, (*inputs, PADDED), inputs) for attend in (model, Attend()))
        assert all(map(torch.equal, own, stock))
    assert rows(handle.report()) == [("cpu", "padding", 2), ("stock", "padding", 2)]
    assert "math kernel" in handle.report().calls[1].reason


def test_the_math_kernel_is_honoured_however_many_scores_it_builds():
    with sdpa_kernel(SDPBackend.MATH):
        attnswitch.attention(*tensors(1, 2, 3000, 3000, 8))
    assert rows(attnswitch.report()) == [("stock", "none", 1)]


def test_a_kernel_that_is_switched_off_is_not_used_until_it_is_on_again():
    (model, handle), inputs = patched(), tensors(*SHAPE)
    with backend_as("cudnn", REAL), racing({"cudnn": 0.001, "cpu": 0.01}, others=1.0):
        for enabled in (True, False, True):
            torch.backends.cuda.enable_cudnn_sdp(enabled)
            try:
                assert_exact(model(*inputs, PADDED), exact(*inputs, PADDED))
            finally:
                torch.backends.cuda.enable_cudnn_sdp(True)
    assert rows(handle.report()) == [("cudnn", "padding", 2), ("cpu", "padding", 1)]
    assert "switched off" in handle.report().calls[1].refused["cudnn"]


@pytest.mark.parametrize(
    "switches,allowed",
    [
        (Switches(), "flash efficient cudnn flash2 sage chunked"),
        (Switches(cudnn=False), "flash efficient flash2 sage chunked"),
        (Switches(math=False), "flash efficient cudnn flash2 sage chunked"),
        (Switches(True, False, False, False), "flash chunked"),
        (Switches(False, True, False, True), "efficient chunked"),
        (Switches(False, False, True, False), "cudnn chunked"),
    ],
)
def test_which_backends_the_switches_allow(switches, allowed):
    assert " ".join(filter(switches.allow, ["flash", "efficient", "cudnn", "flash2", "sage", "chunked"])) == allowed


def test_a_named_backend_wins_over_the_switches():
    with sdpa_kernel(SDPBackend.MATH):
        attnswitch.attention(*tensors(1, 2, 8, 8, 8), backend="cpu")
    assert rows(attnswitch.report()) == [("cpu", "none", 1)]


def test_a_shortcut_to_stock_ends_with_the_switches_that_led_to_it():
    from diffusers.models.attention_processor import Attention

    model, x = Attention(16, heads=4, dim_head=32), torch.ones(2, 512, 16)
    handle = attnswitch.patch(model)
    with backend_as("flash", REAL), racing({"flash": 0.001}, others=1.0), torch.no_grad():
        with sdpa_kernel(SDPBackend.MATH):
            model(x), model(x)
        model(x)
    assert rows(handle.report()) == [("stock", "none", 2), ("flash", "none", 1)]


def test_a_compiled_call_keeps_the_callers_kernel():
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return attnswitch.attention(q, k, v)

    graphs = []
    torch.compile(attend, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(
        *tensors(1, 2, 8, 8, 8)
    )
    assert "scaled_dot_product_attention" in graphs[0].code


@pytest.mark.parametrize("case", ["three axes", "learned bias", "narrow v", "one tensor", "inference mask"])
def test_double_backward_works_wherever_stock_runs_the_math_kernel(case, slow_stock):
    q, k, v = (x.requires_grad_() for x in tensors(*SHAPE))
    leaves, mask = [q, k, v], PADDED
    if case == "learned bias":
        leaves.append(mask := torch.linspace(0, 9, 512 * 512).sin().view(512, 512).requires_grad_())
    if case == "one tensor":
        leaves, k, v = [q], q * 0.1, q
    if case == "inference mask":
        with torch.inference_mode():
            mask = PADDED.clone()
    if case in ("three axes", "one tensor", "inference mask"):
        q, k, v, mask = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), mask[0]
    inputs = q, k, v[..., :16] if case == "narrow v" else v, mask
    model, handle = patched()
    (first,), (stock,) = (
        torch.autograd.grad(f(*inputs).mul_(2).sum(), leaves[-1], retain_graph=True) for f in (model, Attend())
    )
    assert_close([first], [stock])
    assert_close(penalty_gradients(model, inputs, leaves), penalty_gradients(Attend(), inputs, leaves))
    assert {row.backend for row in handle.report().calls} == {
        "chunked" if case in ("learned bias", "narrow v") else "cpu"
    }


@pytest.mark.parametrize("backend", ["auto", "cpu", "chunked"])
def test_forward_mode_derivatives_are_stocks(backend, slow_stock):
    q, k, v = (x[0] for x in tensors(2, 8, 512, 512, 32))  # on three axes, stock is math
    model, handle = patched(backend)
    model(q, k, v, PADDED[0])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q, v)
        own, stock = (forward_ad.unpack_dual(attend(dual, k, v, PADDED[0])).tangent for attend in (model, Attend()))
    assert torch.equal(own, stock)
    assert [(row.backend == "stock", row.count) for row in handle.report().calls] == [(False, 1)]


@torch.no_grad()
def test_a_tangent_on_v_alone_keeps_a_classic_processor_on_stock():
    from diffusers.models.attention_processor import Attention, AttnProcessor

    model, x = Attention(16, heads=2, dim_head=8, processor=AttnProcessor()), tensors(1, 2, 8, 8, 16)[0][0]
    with forward_ad.dual_level():
        model.to_v.register_forward_hook(lambda module, inputs, v: forward_ad.make_dual(v, v.sin()))
        stock = forward_ad.unpack_dual(model(x)).tangent
        handle = attnswitch.patch(model, "cpu")
        assert torch.equal(forward_ad.unpack_dual(model(x)).tangent, stock)
    assert [row.reason for row in handle.report().calls] == ["only stock has forward-mode derivatives"]


def test_packed_sequences_have_forward_mode_derivatives():
    q, k, v = (x[0].transpose(0, 1) for x in tensors(1, 2, 12, 12, 8))
    offsets = [0, 5, 12]
    with sdpa_kernel(SDPBackend.MATH), forward_ad.dual_level():
        dual = forward_ad.make_dual(q.contiguous(), v.contiguous())
        own = forward_ad.unpack_dual(attnswitch.varlen_attention(dual, k, v, offsets, offsets)).tangent
        assert_exact(own, forward_ad.unpack_dual(exact_varlen(dual, k, v, offsets, offsets)).tangent)


@pytest.mark.parametrize("backend,precision", [("cpu", "exact"), ("sage", "fast")])
def test_checks_run_where_no_kernel_that_is_on_takes_their_rows(backend, precision):
    q, k, v = tensors(2, 2, 64, 512, 32)
    k = k + 50 * (precision == "exact")  # rounding then passes the floor, so the check asks for stock's error
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), backend_as("sage", REAL, exact=False):
        attnswitch.attention(q, k, v, PADDED, backend=backend, precision=precision)
    assert rows(attnswitch.report()) == [(backend, "padding", 1)]
