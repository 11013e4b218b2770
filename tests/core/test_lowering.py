import attnswitch
import pytest
import torch
import torch.nn.functional as F
from attnswitch.measure.benchmarks.workloads import frame_causal, regions, samples
from attnswitch.measure.meters import with_peak_memory
from attnswitch.patcher.call import Options, from_sdpa
from attnswitch.patcher.masks.lowering import lower
from exact import assert_exact, exact, tensors
from fakes import keep
from hypothesis import given, settings
from hypothesis import strategies as st

CPU = torch.device("cpu")
BACKENDS = ["cpu", "chunked"]


def lowered(mask, batch=2, heads=2, queries=None, keys=None):
    q, k = (torch.ones(batch, heads, n, 8) for n in (queries or mask.shape[-2], keys or mask.shape[-1]))
    return lower(from_sdpa(q, k, k, mask, Options(1.0), False)[0])


def hiding(mask, value=-torch.inf):
    return torch.where(mask, -0.0, value)


HOLES = torch.tensor([[1, 1, 0, 0, 1, 1, 1, 1] * 8, [0, 0, 0, 1] * 16], dtype=torch.bool)[:, None, None]
SHAPE = (2, 2, 64, 64, 8)
MASKS = {
    "all true": (torch.ones(1, 1, 1, 64, dtype=torch.bool), "none", 1),
    "all zero": (torch.zeros(2, 2, 64, 64), "none", 1),
    "tail padding": (keep(64, 48, 16), "padding", 0.5),
    "holes and left padding": (HOLES, "padding", 0.5),
    "-10000 copied for each head": (hiding(keep(64, 48, 16), -1e4).repeat(1, 2, 1, 1), "padding", 0.5),
    "-9984, as bf16 rounds it": (hiding(keep(64, 48, 16), -9984.0), "padding", 0.5),
    "the float minimum, in every row": (hiding(HOLES, torch.finfo().min).repeat(1, 1, 64, 1), "padding", 0.5),
    "packed": (samples(0.25, 0.5)(SHAPE, CPU), "segments", 0.375),
    "frame-causal": (frame_causal(4)(SHAPE, CPU), "segments", 0.625),
    "interleaved": ((torch.arange(64) % 4 == torch.arange(64)[:, None] % 4), "groups", 0.25),
    "regional": (regions(2, 14)(SHAPE, CPU), "groups", (36 * 36 + 2 * 14 * (14 + 2 * 18)) / 64**2),
    "0/1 floats": (keep(64, 48, 16).float(), "bias", 1),
    "-5000, a strength of one half": (hiding(keep(64, 48, 16), -5000.0), "bias", 1),
    "hidden keys and a bias": (hiding(HOLES) + torch.linspace(0, 2, 64), "bias", 0.5),
    "token-causal": (torch.ones(64, 64, dtype=torch.bool).tril(), "bias", 1),
    "heads that differ": (keep(64, 47, 16).transpose(0, 1), "bias", 1),
    "heads that differ by whole blocks": (keep(64, 48, 16).transpose(0, 1), "groups", 0.5),
    "-10000 with no key near zero": (hiding(keep(64, 48, 16), -20.0) - 9970, "bias", 1),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_lower_to_their_cheapest_form(name):
    mask, form, live = MASKS[name]
    layout = lowered(mask, queries=64)
    assert (layout.form, layout.live) == (form, pytest.approx(live))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MASKS)
def test_lowered_masks_keep_their_meaning_and_gradients(name, backend):
    inputs = [x.double().requires_grad_() for x in tensors(*SHAPE)]
    mask = MASKS[name][0]
    mask = mask.double() if mask.is_floating_point() else mask
    out, expected = attnswitch.attention(*inputs, mask, backend=backend, strict=True), exact(*inputs, mask)
    torch.testing.assert_close(out, expected, atol=1e-10, rtol=0)
    weights = torch.linspace(-1, 1, out.numel(), dtype=torch.float64).view(out.shape)
    grads = (torch.autograd.grad(result, inputs, weights) for result in (out, expected))
    torch.testing.assert_close(*grads, atol=1e-10, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("value", [None, -torch.inf, torch.finfo().min, -1e4])
@pytest.mark.parametrize("live", [0, 16])
def test_rows_with_no_live_key_give_what_torch_gives(value, backend, live):
    q, k, v = tensors(2, 2, 32, 32, 8)
    mask = torch.zeros(32, 32, dtype=torch.bool)
    mask[:live, :live] = True
    mask = mask if value is None else hiding(mask, value)
    out = attnswitch.attention(q, k, v, mask, backend=backend, strict=True)
    # Beside -10000, float32 scores are rounded to 1e-3, in torch too.
    torch.testing.assert_close(
        out, F.scaled_dot_product_attention(q, k, v, mask), rtol=0, atol=1e-3 if value == -1e4 else 1e-5
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_key_at_minus_10000_keeps_its_weight_where_its_score_makes_up_for_it(backend):
    q, k, v = tensors(1, 1, 8, 16, 8, torch.float64)
    k[:, :, 15] = 2e4 * q[:, :, 0]
    mask = hiding(keep(16, 12), -1e4).double()
    expected = exact(q, k, v, mask)
    assert torch.allclose(expected[0, 0, 0], v[0, 0, 15])
    torch.testing.assert_close(attnswitch.attention(q, k, v, mask, backend=backend), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_mask_changed_in_place_is_lowered_again(mode, rows):
    q, k, v = tensors(2, 2, 40, 24, 8)
    with mode():
        mask = keep(24, 20, 5).repeat(1, 1, rows, 1)
        for place in [(0, 0, -1, 3), (1, 0, 0, 23), (0, 0, -1, 3)]:
            attnswitch.attention(q, k, v, mask, backend="cpu")
            mask.data[place] = ~mask[place]
            assert_exact(attnswitch.attention(q, k, v, mask, backend="cpu"), exact(q, k, v, mask))


def test_a_layout_made_under_inference_mode_serves_training():
    q, k, v = tensors(*SHAPE)
    mask = MASKS["interleaved"][0].roll(1, 0)
    with torch.inference_mode():
        attnswitch.attention(q, k, v, mask, backend="cpu")
    out = attnswitch.attention(q, k.requires_grad_(), v, mask, backend="cpu", strict=True)
    assert_exact(torch.autograd.grad(out.sum(), k)[0], torch.autograd.grad(exact(q, k, v, mask).sum(), k)[0])


def test_a_broadcast_mask_is_read_at_its_stored_size():
    q = torch.empty(1).expand(2, 24, 100_000, 8)
    call = from_sdpa(q, q, q, keep(100_000, 900, 70).expand(2, 24, 100_000, 100_000), Options(1.0), False)[0]
    layout, peak_mb = with_peak_memory(lambda: lower(call), CPU)
    assert layout.form == "padding"
    assert peak_mb < 10


def test_a_mask_that_needs_a_gradient_gets_one():
    q, k, v = tensors(1, 2, 16, 16, 8)
    bias = torch.zeros(1, 1, 16, 16, requires_grad=True)
    out = attnswitch.attention(q, k, v, bias, backend=["cpu", "chunked"], strict=True)
    assert_exact(*(torch.autograd.grad(result.square().sum(), bias)[0] for result in (out, exact(q, k, v, bias))))
    assert [(row.backend, row.mask) for row in attnswitch.report().calls] == [("chunked", "bias")]


@st.composite
def calls(draw):
    """Masks built from a few distinct rows, in every dtype and broadcast shape."""
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries, keys = draw(st.sampled_from([1, 2, 7, 24, 200])), draw(st.sampled_from([1, 3, 8, 21]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    shape = [draw(st.sampled_from([1, full])) for full in (batch, key_heads * group, queries, keys)]
    patterns = torch.rand(draw(st.integers(1, 4)), shape[3], generator=generator) < draw(st.sampled_from([0.2, 0.8]))
    if draw(st.booleans()):
        patterns = patterns.sort(descending=True).values
    which = torch.randint(len(patterns), (shape[0], 1, shape[2]), generator=generator)
    mask = patterns[which.sort().values if draw(st.booleans()) else which].repeat(1, shape[1], 1, 1)
    if (value := draw(st.sampled_from([None, -torch.inf, torch.finfo().min, -3.0]))) is not None:
        mask = hiding(mask, value) + draw(st.sampled_from([0, 1])) * torch.rand(shape[3], generator=generator)
    if draw(st.booleans()):
        mask = mask.mT.contiguous().mT
    inputs = tensors(batch, key_heads * group, queries, keys, 8, key_heads=key_heads)
    return [x.contiguous() for x in inputs] if draw(st.booleans()) else inputs, mask


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(calls(), st.sampled_from(BACKENDS))
def test_any_mask_gives_the_float64_result(call, backend):
    inputs, mask = call
    out = attnswitch.attention(*inputs, mask, enable_gqa=True, backend=backend, strict=True)
    assert_exact(out, exact(*inputs, mask))


def test_rows_of_the_float_minimum_give_the_true_gradient():
    q, k, v = tensors(1, 2, 32, 32, 8)
    mask = hiding((torch.arange(32) < 9) & (torch.arange(32)[:, None] < 9), torch.finfo().min)
    out = attnswitch.attention(q, k, v.requires_grad_(), mask, backend="cpu", strict=True)
    assert_exact(*(torch.autograd.grad(result.sum(), v)[0] for result in (out, exact(q, k, v, mask))))
