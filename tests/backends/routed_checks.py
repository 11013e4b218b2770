"""Checks of one backend through the public functions, for stand-ins and for real GPUs alike."""

import attnswitch
import pytest
import torch
from attnswitch.patcher import device as devices
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.call import Options, from_sdpa
from attnswitch.patcher.errors import BackendUnavailable
from attnswitch.patcher.execution import call_keys, strategies
from attnswitch.patcher.execution.available_routes import chain, routes_for
from attnswitch.patcher.masks.lowering import lower
from exact import exact, exact_varlen, tensors

from .adapter_checks import ADAPTERS, SCALE, assert_near, compare

QUERIES, KEYS = 96, 640  # enough keys that a quantised kernel gets the lowered blocks


def attend(name, q, k, v, mask=None, **options):
    precision = "exact" if ADAPTERS[name].exact else "fast"
    return attnswitch.attention(q, k, v, mask, backend=name, precision=precision, strict=True, **options)


def check_call(name, inputs, mask=None, *, grad=False, causal=False, scale=None):
    gqa = inputs[0].shape[1] != inputs[1].shape[1]
    compare(
        lambda *qkv: attend(name, *qkv, mask, is_causal=causal, scale=scale, enable_gqa=gqa),
        lambda *qkv: exact(*qkv, mask, causal=causal, scale=scale),
        inputs,
        grad=grad,
        is_exact=ADAPTERS[name].exact,
    )


def mask_of(form, device):
    rows, keys = torch.arange(QUERIES, device=device)[:, None], torch.arange(KEYS, device=device)
    if form == "none":
        return (keys >= 0).view(1, 1, 1, KEYS)
    if form == "padding":  # at the tail of one item, and on the left and in the middle of the other
        return torch.stack([keys < 320, (keys >= 64) & (keys // 64 != 4)]).view(2, 1, 1, KEYS)
    if form == "segments":
        return (rows < 40) == (keys < 256)
    if form == "groups":
        return (keys // 128 == rows % 3) | (keys >= 384)
    return torch.randn(2, 1, QUERIES, KEYS, generator=torch.Generator().manual_seed(3)).to(device, torch.float16)


def available(name, description, **spec):
    return name in chain(description, CallSpec(**spec), fast=not ADAPTERS[name].exact)


def form_cases(names, description_of):
    return [
        (name, form, grad)
        for name in names
        for form in ("none", "padding", "segments", "groups", "bias")
        for grad in (False, True)
        if available(name, description_of(name), form=form, grad=grad)
    ]


def check_form(name, form, grad, device):
    inputs = tensors(2, 2, QUERIES, KEYS, 64, torch.float16, device=device)
    backend, mask = ADAPTERS[name], mask_of(form, device)

    def call(*qkv):
        return from_sdpa(*qkv, mask, Options(SCALE), False)[0]

    # The router takes one of a backend's routes, and another card could make it take another.
    layout = lower(call(*inputs))
    assert layout.form == form
    spec = call_keys.spec_of(call(*inputs), layout)._replace(grad=grad)
    for route in routes_for(backend, devices.describe(inputs[0].device), spec, layout.whole, True)[0]:
        compare(
            lambda *qkv, route=route: strategies.run(route, call(*qkv), layout),
            lambda *qkv: exact(*qkv, mask, scale=SCALE),
            inputs,
            grad=grad,
            is_exact=backend.exact,
        )
    check_call(name, inputs, mask, grad=grad, scale=SCALE)


# Each with the spec that a backend must accept.
VARLEN_OPTIONS = {
    "plain": ({}, {}),
    "causal": ({"causal": True}, {"window": True}),
    "window": ({"window": (280, 12)}, {"window": True}),
    "softcap": ({"softcap": 1.5}, {"softcap": True}),
}


def varlen_cases(names, description_of):
    return [
        (name, option, grad)
        for name in names
        for option, (_, spec) in VARLEN_OPTIONS.items()
        for grad in (False, True)
        if available(name, description_of(name), form="segments", grad=grad, **spec)
    ]


def check_varlen(name, option, grad, device):
    """Unequal sides, a sequence with no queries, one with no keys, one with a single key, and GQA."""
    offsets_q, offsets_k = [0, 30, 30, 100, 105, 112, 150], [0, 320, 330, 350, 350, 351, 607]
    options = VARLEN_OPTIONS[option][0]
    meaning = {"window": (-1, 0)} if option == "causal" else options
    cu_q, cu_k = (torch.tensor(offsets, dtype=torch.int32, device=device) for offsets in (offsets_q, offsets_k))
    choice = {"backend": name, "strict": True, "precision": "exact" if ADAPTERS[name].exact else "fast"}
    compare(
        lambda *qkv: attnswitch.varlen_attention(*qkv, cu_q, cu_k, scale=SCALE, **options, **choice),
        lambda *qkv: exact_varlen(*qkv, offsets_q, offsets_k, scale=SCALE, **meaning),
        [x[0].transpose(0, 1) for x in tensors(1, 4, 150, 607, 64, torch.float16, key_heads=2, device=device)],
        grad=grad,
        is_exact=ADAPTERS[name].exact,
    )


def _unaligned_bias(name, device):
    inputs = tensors(1, 2, 350, 700, 64, torch.float16, device=device)
    bias = torch.randn(350, 700, generator=torch.Generator().manual_seed(4)).to(device, torch.float16)
    check_call(name, inputs, bias)
    check_call(name, inputs, bias.float())  # a cast would undo any padding


def _hidden_and_biased_keys(name, device):
    """Lowering drops the hidden keys, and a kernel without a bias must not take what is left."""
    inputs = tensors(2, 2, 33, 400, 64, torch.float16, device=device)
    bias = torch.randn(2, 1, 1, 400, generator=torch.Generator().manual_seed(7)).to(inputs[0])
    bias[0, ..., 301:] = bias[1, ..., :99] = -torch.inf
    if "bias" in ADAPTERS[name].features:
        check_call(name, inputs, bias)
    else:
        with pytest.raises(BackendUnavailable, match="no mask or bias"):
            attend(name, *inputs, bias)
        check_call(name, inputs, torch.arange(400, device=device) < 320)


def _rows_that_see_nothing(name, device):
    inputs = tensors(1, 2, 64, 320, 64, torch.float16, device=device)
    quarter = torch.zeros(64, 320, dtype=torch.bool, device=device)
    quarter[:32, :160] = True
    scattered = quarter & (torch.rand(64, 320, generator=torch.Generator().manual_seed(5)) > 0.5).to(device)
    for mask in (quarter, scattered):
        check_call(name, inputs, mask, grad=ADAPTERS[name].exact)


def _odd_head_size(size):
    return lambda name, device: check_call(name, tensors(1, 2, 33, 320, size, torch.float16, device=device))


def _strided_last_axis(name, device):
    inputs = tensors(1, 1, 512, 512, 64, torch.float16, device=device)
    check_call(name, [x.mT.contiguous().mT for x in inputs])


def _misaligned_start(name, device):
    check_call(name, [x[..., 3:67] for x in tensors(1, 2, 33, 320, 72, torch.float16, device=device)])


def _scores_beyond_float16(name, device):
    q, k, v = tensors(1, 5, 64, 64, 64, torch.float16, device=device)
    check_call(name, [q.fill_(100), k.fill_(100), v])


def _causal_off_the_square(name, device):
    for queries, keys in ((20, 70), (70, 20)):
        inputs = tensors(2, 4, queries, keys, 64, torch.float16, key_heads=2, device=device)
        check_call(name, inputs, causal=True, grad=True)


def _batch_beyond_the_grid(name, device):
    inputs = tensors(65537, 1, 2, 3, 8, torch.float16, device=device)
    check_call(name, inputs)
    if "bias" in ADAPTERS[name].features:
        bias = torch.randn(65537, 1, 2, 3, generator=torch.Generator().manual_seed(6))
        check_call(name, inputs, bias.to(inputs[0]))


def _heads_beyond_the_grid(name, device):
    check_call(name, tensors(1, 65537, 2, 3, 8, torch.float16, device=device))


def _offsets_beyond_32_bits(name, device):
    """Views of a 4 GB buffer, of which a CPU touches a few pages."""
    buffer = torch.empty(2**31 + 2**24, dtype=torch.float16, device=device)
    views = [
        buffer.as_strided(x.shape, (0, 64, 2**31 // 256, 1), index * 128).copy_(x)
        for index, x in enumerate(tensors(1, 2, 257, 257, 64, torch.float16, device=device))
    ]
    assert_near(attend(name, *views), exact(*views))


# Each with the spec that a backend must accept.
FAULTS = {
    "unaligned bias": (_unaligned_bias, {"form": "bias"}),
    "hidden and biased keys": (_hidden_and_biased_keys, {"form": "padding"}),
    "rows that see nothing": (_rows_that_see_nothing, {"form": "bias"}),
    **{
        f"head size {size}": (_odd_head_size(size), {"head_dim": size, "value_dim": size})
        for size in (20, 40, 72, 160, 384, 512)
    },
    "strided last axis": (_strided_last_axis, {}),
    "misaligned start": (_misaligned_start, {}),
    "scores beyond float16": (_scores_beyond_float16, {"keys": 64}),
    "causal off the square": (_causal_off_the_square, {"causal": True, "grad": True}),
    "batch beyond the grid": (_batch_beyond_the_grid, {"keys": 3}),
    "heads beyond the grid": (_heads_beyond_the_grid, {"keys": 3}),
    "offsets beyond 32 bits": (_offsets_beyond_32_bits, {"exact_only": True}),
}


def fault_cases(names, description_of):
    return [
        pytest.param(name, check, id=f"{name}-{label}")
        for name in names
        for label, (check, spec) in FAULTS.items()
        if available(name, description_of(name), **spec)
    ]


def _check_sampled_rows(out, q, k, v, mask=None):
    """The last rows and heads are the first to go wrong."""
    rows = [0, q.shape[2] // 2, q.shape[2] - 2, q.shape[2] - 1]
    for head in (0, q.shape[1] - 1):
        wanted = exact(q[0, head, rows], k[0, head], v[0, head], mask)
        # Outputs shrink as keys grow in number, so an absolute bound would pass anything.
        assert (out[0, head, rows] - wanted).norm() <= 0.02 * wanted.norm()


def _fused_qkv(heads, tokens, device):
    generator = torch.Generator(device).manual_seed(0)
    fused = torch.randn(1, tokens, 3, heads, 128, dtype=torch.bfloat16, device=device, generator=generator)
    return fused.permute(2, 0, 3, 1, 4).unbind()


def check_long_fused_qkv(name, device, heads, tokens):
    q, k, v = _fused_qkv(heads, tokens, device)
    q = q[:, :, -256:]  # the keys carry the large offsets, and few queries keep it quick
    _check_sampled_rows(attend(name, q, k, v), q, k, v)


def check_padded_video(device, heads, tokens, measuring):
    """One call with `auto`, tuning included, inside the context manager `measuring`."""
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in _fused_qkv(heads, tokens, device))
    keep = torch.arange(tokens, device=device) < tokens - 219
    v[:, :, ~keep] = 1000  # so that one padding key would show
    with measuring:
        out = attnswitch.attention(q, k, v, keep.view(1, 1, 1, -1))
    _check_sampled_rows(out, q, k, v, keep)
