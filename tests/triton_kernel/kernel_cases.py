"""Checks of a fused kernel against fp64, shared by Triton's interpreter, real GPUs and FlexAttention."""

import random
from itertools import pairwise
from unittest import mock

import attnswitch
import torch
from attnswitch.patcher.backends.triton import backend as triton_backend
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.masks.layout import BIAS, NONE, Block, Layout, count, packed, positions
from exact import assert_exact, exact, exact_varlen, tensors

HEAD_SIZES = (8, 16, 20, 24, 40, 64, 72, 80, 96, 112, 128, 136, 160, 192, 256)
LENGTHS = (1, 2, 15, 16, 63, 64, 65, 77, 127, 128, 129, 200, 256, 300)
HALVES = (torch.float16, torch.bfloat16)
UNTOUCHED = 7.0


def guarded(tensor, filler, margin=8):
    """A copy with `filler` on both sides of every axis, and the buffer that holds it."""
    margins = (1, 1, 2, margin)
    buffer = tensor.new_full([size + 2 * side for size, side in zip(tensor.shape, margins, strict=True)], filler)
    view = buffer[tuple(slice(side, -side) for side in margins)]
    return view.copy_(tensor), buffer


def expected(call, layout):
    q, k, v, options = call.q, call.k, call.v, call.options
    settings = {"causal": options.causal, "window": options.window, "scale": options.scale}
    if layout.whole:
        return exact(q, k, v, call.mask, **settings)
    result = torch.full(q.shape, UNTOUCHED, dtype=torch.float64, device=q.device)
    for items, queries, keys, bias in layout.blocks:
        parts = q[items, :, queries], k[items, :, keys], v[items, :, keys]
        result[items, :, queries] = exact(*parts, bias, **settings)
    return result


def check(q, k, v, layout=NONE, mask=None, *, fused=triton_backend.fused, want=None, scale=None, **options):
    """The right rows get the right values, and nothing round them is written."""
    call = Call(q, k, v, mask, Options(q.shape[3] ** -0.5 if scale is None else scale, **options))
    output, buffer = guarded(torch.full_like(q, UNTOUCHED), UNTOUCHED)
    fused(call, layout, output)
    assert_exact(output, expected(call, layout) if want is None else want)
    output.fill_(UNTOUCHED)
    assert (buffer == UNTOUCHED).all()


def draw_tensors(draw, device, batch, queries, keys, size=None):
    heads, key_heads = draw.choice([(1, 1), (2, 2), (2, 1), (4, 2)])
    size, dtype, seed = size or draw.choice(HEAD_SIZES), draw.choice(HALVES), draw.randrange(2**31)
    made = tensors(batch, heads, queries, keys, size, dtype, key_heads=key_heads, seed=seed, device=device)
    return [guarded(tensor, torch.nan)[0] for tensor in made]


def draw_keys(draw, keys, device, spans):
    start = draw.randrange(keys // 3 + 1)
    span = slice(start, draw.choice([keys, draw.randint(start + 1, keys)]))
    if spans or draw.random() < 0.3:
        return span
    scattered = draw.sample(range(keys), draw.randint(1, keys // 2 + 1))
    run = range(span.start, span.stop) if draw.random() < 0.6 else ()
    return torch.tensor(sorted({*scattered, *run}), device=device)


def draw_layout(draw, batch, queries, keys, device, *, spans, biased):
    """Items and queries are cut at random, and each part gets its own keys or none."""
    blocks, fully_masked = [], []
    for items in pairwise(sorted({0, draw.randint(0, batch), batch})):
        shuffled = not spans and draw.random() < 0.7
        order = draw.sample(range(queries), queries)
        for start, stop in pairwise(sorted({0, queries, *(draw.randrange(queries) for _ in range(2))})):
            own = torch.tensor(sorted(order[start:stop]), device=device) if shuffled else slice(start, stop)
            if blocks and draw.random() < 0.2:
                fully_masked.append(Block(slice(*items), own, slice(0, 0)))
                continue
            seen, bias = draw_keys(draw, keys, device, spans), None
            if biased and (not blocks or draw.random() < 0.7):
                bias = torch.tensor([[[[draw.gauss(0, 2) for _ in range(count(seen))]]]], device=device)
            blocks.append(Block(slice(*items), own, seen, bias))
    return Layout("groups", tuple(blocks), tuple(fully_masked))


def draw_band(draw):
    sides = (-1, 0, 1, 17, 64, 130, 2**40)
    return {"causal": True} if draw.random() < 0.3 else {"window": (draw.choice(sides), draw.choice(sides))}


def head_size(device, size):
    check(*draw_tensors(random.Random(size), device, 1, 70, 150, size))


def random_layout(device, seed):
    draw = random.Random(seed)
    batch, queries, keys = draw.randint(1, 3), draw.choice(LENGTHS), draw.choice(LENGTHS)
    layout = draw_layout(draw, batch, queries, keys, device, spans=seed % 3 == 0, biased=seed % 2 == 0)
    q, k, v = draw_tensors(draw, device, batch, queries, keys)
    hidden = torch.ones(batch, keys, dtype=torch.bool, device=device)
    for block in layout.blocks:
        hidden[block.items, positions(block.keys, device)] = False
    for tensor in (k, v):
        tensor.masked_fill_(hidden[:, None, :, None], torch.nan)  # reading a hidden key would show
    check(q, k, v, layout)


def random_band(device, seed):
    draw = random.Random(seed)
    queries, keys = draw.choice((*LENGTHS, 400)), draw.choice((*LENGTHS, 400))
    layout = draw_layout(draw, 1, queries, keys, device, spans=seed % 4 == 1, biased=False) if seed % 2 else NONE
    check(*draw_tensors(draw, device, 1, queries, keys), layout, **draw_band(draw))


def packed_window(device, window):
    layout = packed((0, 1, 1, 140, 145, 420), (0, 90, 95, 300, 300, 500))
    check(*tensors(1, 1, 420, 500, 40, torch.float16, device=device), layout, window=window)


def random_bias(device, seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    queries, keys = draw.choice(LENGTHS), draw.choice(LENGTHS)
    q, k, v = draw_tensors(draw, device, 2, queries, keys)
    shape = [size if draw.random() < 0.7 else 1 for size in (*q.shape[:3], keys)]
    keep = torch.rand(shape, generator=generator) < 0.8
    keep[..., draw.randrange(keys) :][..., :130] = False
    keep[:, :, draw.randrange(queries) :][:, :, :3] = False
    mask = keep
    if seed % 3:
        values = torch.randn(shape, generator=generator).masked_fill(~keep, -torch.inf)
        mask = values.to(q.dtype if seed % 3 == 1 else torch.float32)
    mask = guarded(mask.to(device), torch.nan, margin=16)[0]
    if draw.random() < 0.2:
        mask = mask.mT.contiguous().mT
    check(q, k, v, BIAS, mask.expand(*q.shape[:3], keys) if draw.random() < 0.3 else mask)


def hidden_tiles(device, hidden):
    """Keys under a hidden tile are NaN, so the result is right only if the tile was skipped."""
    keys = 64 * 35 + 5  # more tiles than are listed in one step
    q, k, v = tensors(1, 1, 20, keys, 16, torch.float16, device=device)
    keep = torch.ones(1, 1, 20, keys, dtype=torch.bool, device=device)
    keep[..., 64 : 64 * 31] = keep[..., 64 * 34 :] = False
    want = exact(q, k, v, keep)
    for tensor in (k, v):
        tensor.masked_fill_(~keep[:, :, 0, :, None], torch.nan)
    mask = keep if hidden is False else torch.zeros_like(keep, dtype=q.dtype).masked_fill(~keep, hidden)
    check(q, k, v, BIAS, mask, want=want)


def score_above_a_finite_mask(device):
    """-10000 hides no key whose score is higher still, so its tile must not be skipped."""
    q, k, v = tensors(1, 1, 4, 128, 16, torch.float16, device=device)
    q[..., 0], k[..., 100, 0] = 250, 250
    mask = torch.zeros(1, 1, 4, 128, dtype=q.dtype, device=device)
    mask[..., 64:] = -10000
    check(q, k, v, BIAS, mask, want=v[:, :, [100] * 4].double())


def lowest_finite_rows(device, dtype, mask_dtype):
    q, k, v = tensors(1, 2, 70, 150, 40, dtype, device=device)
    mask = torch.zeros(1, 1, 70, 150, dtype=mask_dtype, device=device)
    mask[..., 64:] = mask[:, :, 3] = mask[:, :, 64:] = torch.finfo(mask_dtype).min
    mask[:, :, 5] = -torch.inf
    want = torch.nn.functional.scaled_dot_product_attention(*(x.cpu().float() for x in (q, k, v, mask)))
    assert want[:, :, 3].abs().max() > 0.05 and not want[:, :, 5].any()
    check(q, k, v, BIAS, mask, want=want.to(device))


def nan_in_a_hidden_tile(device):
    q, k, v = tensors(1, 1, 4, 128, 16, torch.float16, device=device)
    mask = torch.zeros(1, 1, 4, 128, device=device)
    mask[..., 64:] = -torch.inf
    mask[0, 0, 2, 100] = torch.nan
    output = torch.empty_like(q)
    triton_backend.fused(Call(q, k, v, mask, Options(0.25)), BIAS, output)
    assert output.isnan().any(-1).flatten().tolist() == [False, False, True, False]


def any_scale(device, scale):
    check(*tensors(1, 1, 9, 77, 16, torch.float16, device=device), scale=scale)


STRIDES = {
    "contiguous": lambda x: x.contiguous(),
    "token-major": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: guarded(x, torch.nan, margin=3)[0],
    "expanded": lambda x: x[:1].expand_as(x),
}


def any_strides(device, name):
    q, k, v = map(STRIDES[name], tensors(2, 2, 33, 77, 40, torch.float16, device=device))
    check(q, k, v)
    layout = Layout("padding", (Block(slice(1, 2), slice(0, 33), slice(0, 70)),))
    call, output = Call(q, k, v, None, Options(0.2)), STRIDES["transposed"](torch.full_like(q, UNTOUCHED))
    triton_backend.fused(call, layout, output)
    assert_exact(output, expected(call, layout))


def far_offsets(device, axis):
    """Every tensor reaches past 2**31 elements along one axis. The storage between is never touched."""
    shape = (3, 3, 80, 16)
    strides = [3 * 80 * 16, 80 * 16, 16, 1]
    strides[axis] = 2**25 if axis == 2 else 2**30 + 2**20
    storage = torch.empty((shape[axis] - 1) * strides[axis] + 2**18, dtype=torch.float16, device=device)
    q, k, v, output = (storage.as_strided(shape, strides, slot * 2**14) for slot in range(4))
    for view, tensor in zip((q, k, v), tensors(3, 3, 80, 80, 16, torch.float16), strict=True):
        view.copy_(tensor)
    bias_strides = [3 * 80 * 80, 80 * 80, 80, 1]
    bias_strides[axis] = strides[axis]
    bias = storage.as_strided((3, 3, 80, 80), bias_strides, 2**16).copy_(q @ k.mT / 8)
    odd = torch.arange(1, 80, 2, device=device)
    for layout, mask in (
        (NONE, None),
        (BIAS, bias),
        (Layout("groups", (Block(slice(0, 3), odd, odd),)), None),
    ):
        call = Call(q, k, v, mask, Options(0.25))
        triton_backend.fused(call, layout, output.fill_(UNTOUCHED))
        assert_exact(output, expected(call, layout))


def late_items(device):
    blocks = (Block(slice(65534, 65538), slice(0, 2), slice(1, 3)),)
    check(*tensors(65538, 1, 2, 3, 8, torch.float16, device=device), Layout("padding", blocks))


def launches():
    launcher = triton_backend.load()
    return mock.patch.object(launcher, "attend", wraps=launcher.attend)


def lowered_mask(device, form):
    """From the public function, through real lowering."""
    q, k, v = tensors(2, 2, 200, 200, 40, torch.float16, device=device)
    tokens = torch.arange(200, device=device)
    kept = (tokens < torch.tensor([[90], [170]], device=device)) & (tokens // 10 != 1)
    mask = {
        "padding": kept[:, None, None],
        "biased padding": tokens.sin().masked_fill(~kept, -torch.inf)[:, None, None].half(),
        "segments": tokens[:, None] // 70 == tokens // 70,
        "groups": tokens[:, None] % 3 == tokens % 3,
        "dead rows": (tokens[:, None] < 150) & (tokens < 150),
        "bias": (tokens[:, None] - tokens).abs().mul(-0.05).half(),
    }[form]
    with launches() as attend:
        output = attnswitch.attention(q, k, v, mask, backend="triton", strict=True)
    assert_exact(output, exact(q, k, v, mask))
    assert attend.call_args.args[1].whole == (form == "bias")


def causal_varlen(device):
    q, k, v = (x[0].transpose(0, 1) for x in tensors(1, 4, 300, 350, 40, torch.float16, key_heads=2, device=device))
    offsets = (0, 1, 140, 145, 300), (0, 90, 230, 230, 350)
    with launches() as attend:
        output = attnswitch.varlen_attention(
            q, k, v, *map(torch.tensor, offsets), causal=True, backend="triton", strict=True
        )
    assert_exact(output, exact_varlen(q, k, v, *offsets, window=(-1, 0)))
    assert attend.call_args.args[1].form == "segments"


LOWERED = ("padding", "biased padding", "segments", "groups", "dead rows", "bias")


def huge_scores(device, power, mask):
    """Each row's best key must win outright. A fused multiply-add once kept the maximum from cancelling itself."""
    q, k, v = tensors(1, 2, 130, 200, 64, torch.bfloat16, device=device)
    layout, bias = (BIAS, torch.ones(1, 1, 130, 200, dtype=mask, device=device)) if mask else (NONE, None)
    check(q * 2.0 ** (power // 2), k * 2.0 ** (power // 2), v, layout, bias)


CASES = [
    *((huge_scores, power, mask) for power in (28, 40) for mask in (None, torch.bool, torch.bfloat16)),
    *((head_size, size) for size in HEAD_SIZES),
    *((random_layout, seed) for seed in range(18)),
    *((random_band, seed) for seed in range(24)),
    *((packed_window, window) for window in ((-1, 0), (70, 3))),
    *((random_bias, seed) for seed in range(18)),
    *((hidden_tiles, hidden) for hidden in (False, -torch.inf)),
    (score_above_a_finite_mask,),
    *((lowest_finite_rows, dtype, mask) for dtype in HALVES for mask in (dtype, torch.float32)),
    (nan_in_a_hidden_tile,),
    *((any_scale, scale) for scale in (0.0, -0.3, 2.0)),
    *((any_strides, name) for name in STRIDES),
    *((far_offsets, axis) for axis in range(3)),
    (late_items,),
    *((lowered_mask, form) for form in LOWERED),
    (causal_varlen,),
]


def case_name(case):
    return "-".join([case[0].__name__, *map(str, case[1:])])
