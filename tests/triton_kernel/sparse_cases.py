"""Each kernel of sparse attention against its torch version, and the whole. They run emulated, and on a GPU."""

import attnswitch
import torch
from attnswitch.patcher.backends import BACKENDS, stages
from attnswitch.patcher.backends.stages import Correction, Heads, RowStats
from attnswitch.patcher.backends.triton import backend
from attnswitch.patcher.sparse import chunk_attention, regrouping, sampling
from attnswitch.patcher.sparse.thresholds import Goal, History
from attnswitch.patcher.sparse.torch_stages import TorchStages
from exact import exact, scene, tensors
from fakes import Attend

TORCH = TorchStages(BACKENDS["chunked"])
WORKSPACE = 2**28


def on(device, data):
    if isinstance(data, tuple):
        return type(data)(*(on(device, field) for field in data))
    return data.to(device, copy=True, memory_format=torch.contiguous_format) if torch.is_tensor(data) else data


def error(found, expected):
    return float((found.cpu().double() - expected.cpu()).norm() / expected.norm())


def heads_of(queries, keys, size, dtype, count=2):
    """In half precision, and the same numbers in float32 for the reference. Some tokens are outliers."""
    q, k, v = (x[0] for x in scene(1, count, max(queries, keys), size, dtype))
    q[-1, 5:45:8] *= -3
    k[-1, 7:47:8] *= -3
    inputs = q[:, :queries], k[:, :keys] + 3, v[:, :keys] * (1e6 if dtype == torch.bfloat16 else 1)
    return (Heads(*some, torch.zeros_like(some[0]), size**-0.5) for some in (inputs, [x.float() for x in inputs]))


def regrouped(heads):
    return regrouping.regroup(TORCH, heads, (None, None), 128, WORKSPACE)


def whitening(device):
    samples = torch.randn(3, 256, stages.FEATURES, generator=torch.Generator().manual_seed(0))
    samples *= torch.logspace(0, -1.5, 32)
    grams = samples.mT @ samples
    for roots in (TORCH.whiten(grams), backend.stages().whiten(grams.to(device)).cpu()):
        torch.testing.assert_close(roots @ grams @ roots, torch.eye(32).expand_as(grams), atol=2e-3, rtol=0)


def ordering(device, tokens, size, dtype):
    own, (half, full) = backend.stages(), heads_of(tokens, tokens, size, dtype)
    projection = regrouped(full).projection
    features, buckets = TORCH.project(full.q, projection)
    found = own.project(half.q.to(device), on(device, projection))
    features = (features / stages.FEATURE_STEP).clamp(-127, 127)
    assert (found[0].cpu() - features).abs().max() < 0.7 and (found[1].cpu().int() - buckets).abs().max() <= 1

    buckets[0, :3] = stages.LAST_BUCKET
    order, found = TORCH.split_off_outliers(buckets, 32), own.split_off_outliers(buckets.to(device), 32)
    assert torch.equal(found.inliers.cpu(), order.inliers) and (order.inliers < tokens - 2).all()
    assert torch.equal(*(each.tokens.cpu().argsort() < order.inliers for each in (order, found)))
    features = features.round().to(torch.int8)
    for length in (1 << tokens.bit_length(), 1 << tokens.bit_length() - 1, 256, 64):
        found = own.split_in_two(features.to(device), on(device, order), length)
        order = TORCH.split_in_two(features.float(), order, length)
        assert torch.equal(found.tokens.cpu().sort().values, torch.arange(tokens).expand(2, -1))
        halves = [each.tokens.cpu().argsort().minimum(order.inliers) // (length // 2) for each in (order, found)]
        assert (halves[0] != halves[1]).float().mean() < 0.005


def attending(device, queries, keys, size, dtype, rounding):
    """With no rounding allowed, the keys stay in half precision."""
    own, (half, full) = backend.stages(), heads_of(queries, keys, size, dtype)
    half, tolerance, (of_q, of_k, _) = on(device, half), 0.03 if rounding else 0.008, regrouped(full)
    expected = TORCH.score_blocks(full, of_q, of_k, rounding)
    blocks = own.score_blocks(half, on(device, of_q), on(device, of_k), rounding)
    assert blocks.packed.table.in_half.tolist() == [not rounding] * 2
    assert error(blocks.distances, expected.distances) < 1e-4 and error(blocks.norm_limit, expected.norm_limit) < 1e-4
    assert (blocks.importance.cpu() - expected.importance).abs().mean() < 0.02
    expected = expected._replace(importance=blocks.importance.cpu().float())
    thresholds = expected.importance[:, 0].sort().values[:, [keys // 48]]

    indices = (torch.arange(128) * queries // 128).repeat(2, 1)
    rows = torch.arange(2)[:, None], of_q.tokens.long().gather(1, indices)
    stats, right = sampling.new_stats(half.q), sampling.new_stats(full.q)
    own.probe(half, blocks, thresholds.to(device), indices.to(device), stats)
    TORCH.probe(full, expected, thresholds, indices, right)
    probed, probed_shares = half.out.cpu()[rows], stats.pooled.cpu()[rows]
    assert error(probed, full.out[rows]) < tolerance

    active = torch.ones(2, 1, dtype=torch.bool)
    counts = own.attend(half, blocks, thresholds.to(device), active.to(device), stats)
    assert torch.equal(counts.cpu(), TORCH.attend(full, expected, thresholds, active, right) + bool(keys % 32))
    assert error(half.out, full.out) < tolerance < error(full.out, exact(*full[:3]))
    assert (
        error(probed, half.out.cpu()[rows].double()) < 0.008 and error(probed_shares, stats.pooled.cpu()[rows]) < 1e-3
    )
    shares, risks = true_stats(full, expected, thresholds, right.levels[:, :queries])
    assert error(stats.levels, right.levels) < tolerance and not any(each[:, queries:].any() for each in stats)
    assert error(stats.pooled[:, :queries], shares) < tolerance and error(stats.risks[:, :queries], risks) < tolerance


def true_stats(heads, blocks, thresholds, levels):
    """Each row's pooled share and risk. The torch stages only estimate the exact blocks' weight, and this does not."""
    shares, risks = torch.empty_like(levels), torch.empty_like(levels)
    for head, tables in enumerate(blocks.packed):
        tokens, whole = blocks.of_q.tokens[head].long(), len(tables.spreads)
        q, block_of = heads.q[head, tokens].double() * heads.scale, torch.arange(len(tokens)) // 128
        k = heads.k[head, blocks.of_k.tokens[head].long()].double()
        is_pooled = (blocks.importance[head] <= thresholds[head])[block_of]
        is_pooled[int(blocks.of_q.inliers[head]) :] = is_pooled[:, int(blocks.of_k.inliers[head]) // 32 :] = False
        pooled = q @ k[: 32 * whole].unflatten(0, (whole, 32)).mean(1).T + tables.mass[block_of]
        scores = q @ k.T
        scores[:, : 32 * whole].masked_fill_(is_pooled.repeat_interleave(32, 1), -torch.inf)
        weights = torch.cat([pooled.masked_fill(~is_pooled, -torch.inf), scores], 1).softmax(1)[:, :whole].float()
        shares[head, tokens] = weights.sum(1)
        risks[head, tokens] = ((weights * tables.spreads).norm(dim=1) / levels[head, tokens]).sqrt() * blocks.distances[
            head
        ]
    return shares, risks


def exact_rows(device, keys, size, dtype):
    half, full = heads_of(300, keys, size, dtype)
    rows, counts = torch.arange(300).view(2, 150), torch.tensor([[150], [3]])
    expected = exact(*full[:3])[torch.arange(2)[:, None], rows]
    assert error(backend.stages().attend_rows(on(device, half), rows.to(device)), expected) < 0.004
    found = backend.stages().attend_rows(on(device, half), rows.to(device), counts.to(device))
    assert error(found[0], expected[0]) < 0.004 and error(found[1, :3], expected[1, :3]) < 0.004


def correcting(device, size, dtype):
    """The heads: one within the budget, with a bad stretch; one that needs its risky rows redone; one far over it."""
    own, (half, full), generator = (
        backend.stages(),
        heads_of(1500, 1500, size, dtype, 3),
        torch.Generator().manual_seed(0),
    )
    order, right, stats = regrouped(full), exact(*full[:3]).float(), sampling.new_stats(full.q)
    risks = torch.rand(3, 1500, generator=generator) + 0.5
    risks[1, ::4] *= 2
    noise = torch.tensor([[0.02], [0.0], [0.5]]).repeat(1, 1500)
    noise[0, 640:832], noise[1, ::4] = 0.2, 0.3
    levels = right.norm(dim=2)
    half.out.copy_(right + (noise * levels / size**0.5)[..., None] * torch.randn(right.shape, generator=generator))
    full.out.copy_(half.out)
    for each, values in zip(stats, (torch.rand(3, 1500, generator=generator), risks, levels), strict=True):
        each.zero_()[:, :1500] = values
    sample = sampling.after_attending(TORCH, full, stats)
    fit = TORCH.fit(full, order, stats, sample, 0.1)
    found = own.fit(
        on(device, half), on(device, order), RowStats(*torch.stack(stats).to(device)), on(device, sample), 0.1
    )
    assert error(found.weights, fit.weights) < 0.01 and error(found.errors, fit.errors) < 0.01
    torch.testing.assert_close(found.estimate.cpu(), fit.estimate, rtol=0.01, atol=0)
    assert (fit.estimate[:, :2] > 0.1).tolist() == [[False, False], [True, False], [True, True]]

    wild = next(row for row in range(1, 1500, 4) if row not in sample.rows[1] and row not in sample.rows[0])
    half.out[0, wild, 0] = full.out[0, wild, 0] = torch.nan
    half.out[1, wild] = full.out[1, wild] = 30 * right[1, wild]
    stats.levels[0, loud := 100] *= 10
    correction = Correction(order.projection, stats, sample, fit, 1.05 * full.v.norm(dim=2).amax(1, keepdim=True))
    redo, expected, half = torch.ones(2, 3, 1500, dtype=torch.bool, device=device), full.q.clone(), on(device, half)
    TORCH.correct(full, correction, 0.1, expected, flags := torch.ones(3, 1500, dtype=torch.bool))
    own.correct(half, on(device, correction), 0.1, half.q, redo[0])
    assert torch.equal(redo[0].cpu(), flags) and error(half.q, expected) < 0.004
    assert flags[:2, wild].all() and flags[0, 704:768].all() and not flags[0, 1024:].any() and not flags[2].any()
    assert flags[0, loud] and not flags[0, loud + 2]
    assert torch.equal(half.q.cpu().float()[flags], full.q[flags]) and torch.equal(half.q[2].cpu().float(), full.q[2])


def in_q(device):
    """With the output in q's memory, the bits are the same, and a head that misses keeps its q."""
    (half, _), outcomes = heads_of(2100, 2048, 32, torch.float16), []
    half.q[1], half.k[1], half.v[1] = (
        x[0, 0, :n] for x, n in zip(tensors(1, 1, 2100, 2100, 32), (2100, 2048, 2048), strict=True)
    )
    apart, shared = on(device, half), on(device, half)
    for heads in (apart, shared._replace(out=shared.q)):
        outcomes.append(
            chunk_attention.run(
                chunk_attention.HeadChunk(backend.stages(), heads, (None, None), Goal(0.1, 0.5), History(), 1)
            )
        )
    assert outcomes[0][0] == outcomes[1][0] and outcomes[1][1].error == torch.inf
    assert torch.equal(shared.q[0], apart.out[0]) and torch.equal(shared.q[1], apart.q[1])


def end_to_end(device, size):
    """From the public function. The second head has no structure, and goes to the dense kernel."""
    q, k, v = scene(1, 2, 2100, size, torch.bfloat16)
    for own, noise in zip((q, k, v), tensors(1, 1, 2100, 2100, size, torch.bfloat16), strict=True):
        own[:, 1:] = noise
    handle = attnswitch.patch(model := Attend(), "triton", "sparse", exact_tokens=[(-9, None)])
    out, expected, (row,) = model(*(x.to(device) for x in (q, k, v))), exact(q, k, v), handle.report().calls
    assert row.route == "triton/sparse" and 0.5 < row.density < 0.75
    assert 0.8 * row.error < error(out[:, 0], expected[:, 0]) < 1.25 * row.error < 0.125
    assert error(out[:, 0], expected[:, 0]) < 0.1
    assert error(out[:, 0, -9:], expected[:, 0, -9:]) < 0.015 and error(out[:, 1], expected[:, 1]) < 0.005


def dense_int8(device, queries, keys, size, dtype):
    """The second head has a channel so loud that plain int8 would round all others away, and a loud value."""
    q, k, v = tensors(2, 2, queries, keys, size, dtype, device=device)
    q[:, 1, :, 0], k[:, 1, :, 0], v[:, 1, :, 1], v[:, 1, 5, 2] = 300, 0, 40, 50
    out = attnswitch.attention(q, k + 5, v, backend="triton_int8", precision="fast", strict=True)
    expected = exact(q, k + 5, v)
    assert attnswitch.report().calls[-1].route == "triton_int8/dense"
    assert 0.004 < error(out[:, 0], expected[:, 0]) < 0.02 and error(out[:, 1, :, 2:], expected[:, 1, :, 2:]) < 0.03


def sharp_heads_stay_in_half(device):
    """Scores so large that rounding them to int8 picks other keys."""
    q, k, v = tensors(1, 2, 128, 512, 64, torch.float16, device=device)
    q[:, 1] *= 30
    out, expected = attnswitch.attention(q, k, v, backend="triton_int8", precision="fast", strict=True), exact(q, k, v)
    assert attnswitch.report().calls[-1].route == "triton_int8/dense" and error(out[:, 1], expected[:, 1]) < 0.01


CASES = [
    (whitening,),
    (ordering, 2300, 40, torch.float16),
    (ordering, 333, 128, torch.bfloat16),
    (attending, 500, 640, 128, torch.bfloat16, 1.0),
    (attending, 640, 2077, 24, torch.bfloat16, 1.0),
    (attending, 385, 737, 128, torch.bfloat16, 0.0),
    (exact_rows, 2077, 128, torch.bfloat16),
    (correcting, 128, torch.bfloat16),
    (correcting, 40, torch.float16),
    (dense_int8, 130, 300, 72, torch.bfloat16),
    (dense_int8, 128, 256, 128, torch.float16),
    (sharp_heads_stay_in_half,),
    (in_q,),
    (end_to_end, 128),
]
