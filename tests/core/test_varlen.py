from itertools import accumulate
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher.masks.offsets import masked_attention, packed_options
from exact import assert_exact, exact, exact_varlen, tensors
from fakes import REAL, backend_as
from hypothesis import given, settings
from hypothesis import strategies as st

BACKENDS = ["auto", "stock", "cpu", "chunked"]
REFERENCE = [0, 300, 1100, 2048]


def packed(queries, keys, heads=2, size=8, dtype=torch.float32, key_heads=None):
    return [x[0].transpose(0, 1) for x in tensors(1, heads, queries, keys, size, dtype, key_heads=key_heads)]


def test_the_reference_case_agrees_on_every_backend_in_fp16():
    inputs, offsets = packed(2048, 2048, 16, 64, torch.float16), torch.tensor(REFERENCE, dtype=torch.int32)
    expected = exact_varlen(*inputs, REFERENCE, REFERENCE)
    results = [attnswitch.varlen_attention(*inputs, offsets, offsets, backend=name, strict=True) for name in BACKENDS]
    for out in results:
        assert_exact(out, expected)
    stacked = torch.stack(results)
    assert (stacked.amax(0) - stacked.amin(0)).max() < 1e-2


LENGTHS = st.sampled_from([0, 1, 2, 5, 17, 150])
SIDE = st.sampled_from([-1, 0, 3, 40])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    lengths=st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3),
    repeats=st.integers(1, 2),
    causal=st.booleans(),
    window=st.none() | st.tuples(SIDE, SIDE),
    softcap=st.sampled_from([None, None, 1.5]),
    key_heads=st.sampled_from([1, 2, 4]),
    backend=st.sampled_from(BACKENDS),
)
def test_any_packing_matches_float64_forward_and_backward(
    lengths, repeats, causal, window, softcap, key_heads, backend
):
    cu_q, cu_k = (list(accumulate(side, initial=0)) for side in zip(*lengths * repeats, strict=True))
    inputs = [x.requires_grad_() for x in packed(cu_q[-1], cu_k[-1], 4, 8, torch.float64, key_heads)]
    out = attnswitch.varlen_attention(*inputs, cu_q, cu_k, causal, window, softcap, 0.3, backend=backend)
    band = ((window or (-1, -1))[0], 0) if causal else window
    expected = exact_varlen(*inputs, cu_q, cu_k, window=band, softcap=softcap, scale=0.3)
    assert_exact(out, expected)
    ours, theirs = (torch.autograd.grad(result.sin().sum(), inputs) for result in (out, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=0)
    assert not [why for row in attnswitch.report().calls for name, why in row.refused.items() if "/" in name]
    with torch.no_grad():
        assert_exact(
            attnswitch.varlen_attention(*inputs, cu_q, cu_k, causal, window, softcap, 0.3, backend=backend), expected
        )
        offsets = torch.tensor(cu_q), torch.tensor(cu_k)
        options = packed_options(inputs[0], 0.3, band or (-1, -1), softcap=softcap or 0)
        assert_exact(masked_attention(*inputs, offsets, longest=(-1, -1), options=options), expected)


@pytest.mark.parametrize("options,share", [({"window": (128, 128)}, 0.1), ({"causal": True}, 0.6)])
def test_hidden_work_is_skipped(options, share):
    kernel = mock.Mock(side_effect=REAL)
    with backend_as("flash", kernel):
        attnswitch.varlen_attention(*packed(4000, 4096), [0, 4000], [0, 4096], **options, backend="flash", strict=True)
    assert sum(call.args[0].shape[2] * call.args[1].shape[2] for call in kernel.call_args_list) < share * 4096**2


def test_the_fallback_skips_hidden_work_too():
    from torch.utils.flop_counter import FlopCounterMode

    inputs = packed(4096, 4096)

    def flops(**options):
        with FlopCounterMode(display=False) as counter:
            attnswitch.varlen_attention(*inputs, [0, 4096], [0, 4096], **options, backend="chunked")
        return counter.get_total_flops()

    assert flops(window=(128, 128)) < 0.15 * flops()
    assert flops(causal=True) < 0.6 * flops()


def test_dropout_follows_the_seed_and_stays_within_sequences():
    q, k, v = packed(600, 600)
    v = torch.cat([torch.zeros_like(v[:200]), torch.ones_like(v[200:])])
    results = []
    for _ in range(2):
        torch.manual_seed(3)
        results.append(attnswitch.varlen_attention(q, k, v, [0, 200, 600], [0, 200, 600], dropout_p=0.25))
    assert torch.equal(*results)
    assert not results[0][:200].any()
    assert results[0][200:].std() > 0.01
    assert results[0][200:].mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "cu_q,options,message",
    [
        ([0, 6, 4, 10], {}, "falls from 6 to 4"),
        ([0, 4, 6, 11], {}, "overruns the 10 tokens"),
        ([0, 4, 6, 9], {}, "stops short"),
        ([4, 6, 8, 10], {}, "must start at 0"),
        ([], {}, "one axis of int32"),
        ([0, 10], {}, "same number"),
        ([0.0, 4, 6, 10], {}, "one axis of int32"),
        ([0, 4, 6, 10], {"max_seqlen_q": 3}, "a sequence has 4 tokens"),
        ([0, 4, 6, 10], {"window": 5}, "keys to the left"),
        ([0, 4, 6, 10], {"softcap": -1}, "positive"),
    ],
)
def test_bad_offsets_are_never_ignored(cu_q, options, message):
    with pytest.raises(ValueError, match=message):
        attnswitch.varlen_attention(*packed(10, 10), torch.tensor(cu_q), torch.tensor([0, 4, 6, 10]), **options)


def test_a_batched_layout_with_offsets_is_refused():
    with pytest.raises(ValueError, match="packed layout"):
        attnswitch.varlen_attention(*tensors(2, 2, 5, 5, 8), [0, 5, 10], [0, 5, 10])


def test_unpad_and_pad_handle_holes_and_left_padding():
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0] * 6])
    q, k, v = tensors(3, 2, 6, 6, 8)
    (pq, places, offsets, longest), (pk, *_), (pv, *_) = (attnswitch.unpad(x.transpose(1, 2), mask) for x in (q, k, v))
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 4, 7, 7], torch.int32, 4)
    out = attnswitch.pad(attnswitch.varlen_attention(pq, pk, pv, offsets, offsets), places, 3, 6)
    assert_exact(out, exact(q, k, v, mask.bool()[:, None, None]).transpose(1, 2) * mask[..., None, None])


def test_offsets_from_packed_position_ids():
    offsets, longest = attnswitch.offsets_from_position_ids(torch.tensor([[0, 1, 2, 0, 0, 1], [2, 3, 4, 5, 2, 3]]))
    assert (offsets.tolist(), longest) == ([0, 3, 4, 6, 10, 12], 4)


def test_a_batch_with_nothing_to_attend_to_spoils_no_later_call():
    inputs = [x.requires_grad_() for x in packed(5, 4)]
    assert not attnswitch.varlen_attention(*inputs, [0, 5, 5], [0, 0, 4]).any()
    assert_exact(
        attnswitch.varlen_attention(*inputs, [0, 2, 5], [0, 2, 4]), exact_varlen(*inputs, [0, 2, 5], [0, 2, 4])
    )


def test_offsets_that_were_rewritten_behind_torchs_back_are_read_again():
    inputs, offsets = packed(10, 10), torch.tensor([0, 4, 10])
    for cut in (4, 6):
        offsets.numpy()[1] = cut  # as a collective call does
        out = attnswitch.varlen_attention(*inputs, offsets, offsets, max_seqlen_q=6, max_seqlen_k=6)
        assert_exact(out, exact_varlen(*inputs, [0, cut, 10], [0, cut, 10]))


def test_falling_offsets_are_refused_under_a_transform_too():
    (q, k, v), offsets = packed(10, 10), torch.tensor([0, 7, 4, 10])
    with pytest.raises(attnswitch.InputError, match="cu_seqlens_q"):
        torch.func.grad(lambda q: attnswitch.varlen_attention(q, k, v, offsets, offsets).sum())(q)


def test_offsets_for_different_numbers_of_sequences_are_refused_under_a_transform():
    q, offsets = torch.randn(10, 2, 8), (torch.tensor([0, 5, 10]), torch.tensor([0, 3, 6, 10]))
    with pytest.raises(attnswitch.InputError, match="has 2 sequences"):
        torch.func.grad(lambda q: attnswitch.varlen_attention(q, q, q, *offsets).sum())(q)
