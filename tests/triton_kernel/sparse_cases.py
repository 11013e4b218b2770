"""Each kernel of sparse attention against its torch version, and the whole. They run interpreted, and on a GPU."""

import attnswitch
import torch
from attnswitch.patcher.backends import BACKENDS, stages
from attnswitch.patcher.backends.stages import Heads
from attnswitch.patcher.backends.triton import backend
from attnswitch.patcher.sparse import regrouping
from attnswitch.patcher.sparse.torch_stages import TorchStages
from exact import exact, scene, tensors
from fakes import Attend

TORCH = TorchStages(BACKENDS["chunked"])


def on(device, data):
    return type(data)(*(x.to(device) if torch.is_tensor(x) else x for x in data))


def error(found, expected):
    return float((found.cpu().double() - expected.cpu()).norm() / expected.norm())


def heads_of(queries, keys, size, dtype, count=2):
    """In half precision, and the same numbers in float32 for the reference. Some tokens are outliers."""
    q, k, v = (x[0] for x in scene(1, count, max(queries, keys), size, dtype))
    q[-1, 5:45:8] *= -3
    k[-1, 7:47:8] *= -3
    inputs = q[:, :queries], k[:, :keys] + 3, v[:, :keys] * (1e6 if dtype == torch.bfloat16 else 1)
    return (Heads(*some, torch.zeros_like(some[0]), size**-0.5) for some in (inputs, [x.float() for x in inputs]))


def whitening(device):
    samples = torch.randn(3, 256, stages.FEATURES, generator=torch.Generator().manual_seed(0)) * torch.logspace(
        0, -1.5, 32
    )
    grams = samples.mT @ samples
    for roots in (TORCH.whiten(grams), backend.stages().whiten(grams.to(device)).cpu()):
        torch.testing.assert_close(roots @ grams @ roots, torch.eye(32).expand_as(grams), atol=2e-3, rtol=0)


def ordering(device, tokens, size, dtype):
    own, (half, full) = backend.stages(), heads_of(tokens, tokens, size, dtype)
    projection = regrouping.regroup(TORCH, full, (None, None), 128)[0].projection
    features, buckets = TORCH.project(full.q, projection)
    found = own.project(half.q.to(device), on(device, projection))
    assert error(found[0], features) < 2e-3 and (found[1].cpu().int() - buckets).abs().max() <= 1

    def sides(order, cuts):
        return cuts(order.tokens.cpu().argsort())

    buckets[0, :3] = stages.LAST_BUCKET
    order, found = TORCH.split(buckets, 32), own.split(buckets.to(device), 32)
    assert torch.equal(found.usual.cpu(), order.usual) and (order.usual < tokens - 2).all()
    assert torch.equal(*(sides(each, lambda places: places < order.usual) for each in (order, found)))
    features = features.half()
    for length in (1 << tokens.bit_length(), 1 << tokens.bit_length() - 1, 256, 64):
        found, order = (
            own.halve(features.to(device), on(device, order), length),
            TORCH.halve(features.float(), order, length),
        )
        assert torch.equal(found.tokens.cpu().sort().values, torch.arange(tokens).expand(2, -1))
        halves = [each.tokens.cpu().argsort().minimum(order.usual) // (length // 2) for each in (order, found)]
        assert (halves[0] != halves[1]).float().mean() < 0.005
        order = order._replace(tokens=order.tokens.contiguous())
    assert error(own.stray(features.to(device), on(device, order)), TORCH.stray(features.float(), order)) < 1e-4


def attending(device, queries, keys, size, dtype, rounding):
    """With no rounding allowed, the heads stay in half precision."""
    own, (half, full) = backend.stages(), heads_of(queries, keys, size, dtype)
    half, tolerance = on(device, half), 0.03 if rounding else 0.008
    (of_q, of_k, projection), _ = regrouping.regroup(TORCH, full, (None, None), 128)
    orders = [on(device, order._replace(tokens=order.tokens.contiguous())) for order in (of_q, of_k)]
    expected, rated = TORCH.rate(full, of_q, of_k, rounding), own.rate(half, *orders, rounding)
    gaps = rated.importance.cpu().float() - expected.importance  # the values' unit adds the same to all of a head's
    assert (gaps - gaps.flatten(1).median(1).values[:, None, None]).abs().mean() < 0.02
    expected = expected._replace(importance=rated.importance.cpu().float())
    levels = rated.importance.flatten(1).cpu().sort().values[:, [gaps[0].numel() * 2 // 3]]
    places = (torch.arange(64) * queries // 64).expand(2, -1).contiguous()
    counts, active = torch.zeros(2, 2, -(-queries // 128), dtype=torch.int32), torch.ones(2, 1, dtype=torch.bool)
    probed = own.probe(half, *orders, rated, levels.to(device), places.to(device))
    assert error(probed, TORCH.probe(full, of_q, of_k, expected, levels, places)) < tolerance
    TORCH.attend(full, of_q, of_k, expected, levels, active, counts[0])
    own.attend(half, *orders, rated, levels.to(device), active.to(device), listed := counts[1].to(device))
    assert torch.equal(listed.cpu(), counts[0] + bool(keys % 32))
    assert error(half.out, full.out) < tolerance < error(full.out, exact(*full[:3]))
    rows = of_q.tokens.long().gather(1, places)[..., None].expand(-1, -1, size)
    assert error(probed, half.out.cpu().gather(1, rows).double()) < 0.008

    weights = torch.randn(2, 32, size, generator=torch.Generator().manual_seed(0)) * full.out.std()
    full.out.copy_(half.out)
    half.out[1, of_q.tokens[1, -1], 0] = full.out[1, of_q.tokens[1, -1], 0] = torch.inf
    totals = own.correct(half, orders[0], on(device, projection), weights.to(device))
    assert (
        totals.isnan().tolist() == TORCH.correct(full, of_q, projection, weights).isnan().tolist() == [[False], [True]]
    )
    assert error(half.out.nan_to_num(0, 0), full.out.nan_to_num(0, 0)) < 0.008


def end_to_end(device):
    """From the public function. The second head has no structure, and goes to the dense kernel."""
    q, k, v = scene(1, 2, 2100, 32, torch.bfloat16)
    for own, noise in zip((q, k, v), tensors(1, 1, 2100, 2100, 32, torch.bfloat16), strict=True):
        own[:, 1:] = noise
    handle = attnswitch.patch(model := Attend(), "triton", "sparse", exact_tokens=[(-9, None)])
    out, expected, (row,) = model(*(x.to(device) for x in (q, k, v))), exact(q, k, v), handle.report().calls
    assert row.route == "triton/sparse" and 0.5 < row.density < 0.75
    assert 0.8 * row.error < error(out[:, 0], expected[:, 0]) < 1.25 * row.error < 0.1
    assert error(out[:, 0, -9:], expected[:, 0, -9:]) < 0.015 and error(out[:, 1], expected[:, 1]) < 0.005


def dense_int8(device, queries, keys, size, dtype):
    """The second head has a channel so loud that int8 would round all others away."""
    q, k, v = tensors(2, 2, queries, keys, size, dtype, device=device)
    q[:, 1, :, 0], k[:, 1, :, 0] = 300, 0
    out, expected = (
        attnswitch.attention(q, k + 5, v, backend="triton_int8", precision="fast", strict=True),
        exact(q, k + 5, v),
    )
    assert attnswitch.report().calls[-1].route == "triton_int8/dense"
    assert error(out[:, 1], expected[:, 1]) < 0.004 < error(out[:, 0], expected[:, 0]) < 0.02


CASES = [
    (whitening,),
    (ordering, 2300, 40, torch.float16),
    (ordering, 333, 128, torch.bfloat16),
    (attending, 500, 640, 64, torch.float16, 1.0),
    (attending, 640, 2077, 24, torch.bfloat16, 1.0),
    (attending, 385, 737, 128, torch.float16, 0.0),
    (dense_int8, 130, 300, 72, torch.bfloat16),
    (dense_int8, 128, 256, 128, torch.float16),
    (end_to_end,),
]
