"""The kernels that order tokens. `stages.Stages` says what each computes."""

from typing import Any

import triton
import triton.language as tl

from .. import stages
from .kernel import VECTOR, store_part, unspecialised
from .packing_kernels import load_tokens

FEATURES, LANDMARKS = tl.constexpr(stages.FEATURES), tl.constexpr(stages.LANDMARKS)
FEATURE_STEP, WHITENING_STEPS = tl.constexpr(stages.FEATURE_STEP), tl.constexpr(stages.WHITENING_STEPS)
DOUBLING, LAST_BUCKET = tl.constexpr(stages.DOUBLING), tl.constexpr(stages.LAST_BUCKET)
LEAST_MEDIAN, FAR = tl.constexpr(stages.LEAST_MEDIAN), tl.constexpr(stages.FAR)
DIRECTION_TOKENS = tl.constexpr(stages.DIRECTION_TOKENS)


@triton.jit
def _norm(x: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.sqrt(tl.sum(x * x)), 1e-20)


@triton.jit
def inverse_root(gram: tl.tensor) -> tl.tensor:
    lanes = tl.arange(0, FEATURES)
    identity = tl.where(lanes[:, None] == lanes[None, :], 1.0, 0.0)
    norm = _norm(gram)
    root, inverse = gram / norm, identity
    for _ in range(WHITENING_STEPS):
        step = 1.5 * identity - 0.5 * tl.dot(inverse, root, input_precision="ieee")
        root = tl.dot(root, step, input_precision="ieee")
        inverse = tl.dot(step, inverse, input_precision="ieee")
    return inverse / tl.sqrt(norm)


@triton.jit
def whiten(grams: tl.tensor, roots: tl.tensor) -> None:
    lanes = tl.arange(0, FEATURES)
    entries = (tl.program_id(0) * FEATURES + lanes[:, None]) * FEATURES + lanes[None, :]
    tl.store(roots + entries, inverse_root(tl.load(grams + entries)))


@triton.jit
def features_of(
    points: tl.tensor, mean: tl.tensor, gain: tl.tensor, matrix: tl.tensor, head: tl.tensor, HEAD: tl.constexpr
) -> Any:
    """The normalised tokens and their features."""
    columns = tl.arange(0, points.shape[1])
    points = (points - tl.load(mean + head * HEAD + columns, columns < HEAD, 0.0)[None, :]) * tl.load(gain + head)
    entries = (head * HEAD + columns[:, None]) * FEATURES + tl.arange(0, FEATURES)[None, :]
    own = tl.load(matrix + entries, columns[:, None] < HEAD, 0.0)
    return points, tl.dot(points.to(tl.float16), own.to(tl.float16))


@unspecialised
def project(
    x: tl.tensor,
    x_head: tl.int64,
    x_token: tl.int64,
    length: tl.int32,
    mean: tl.tensor,
    gain: tl.tensor,
    matrix: tl.tensor,
    landmarks: tl.tensor,
    offsets: tl.tensor,
    features: tl.tensor,
    buckets: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, tokens = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = tokens < length
    points = load_tokens(x + head * x_head * VECTOR, x_token, tokens, real, HEAD, WIDTH)
    points, own = features_of(points, mean, gain, matrix, head, HEAD)
    own = tl.minimum(tl.maximum(own / FEATURE_STEP, -127.0), 127.0)
    store_part(features + (head * length + tokens) * FEATURES, real, own + tl.where(own < 0, -0.5, 0.5), 0, FEATURES)
    distances, halves = tl.sum(points * points, 1), points.to(tl.float16)
    nearest = tl.full((TILE,), 1e30, tl.float32)
    for start in range(0, LANDMARKS, 32):
        some = head * LANDMARKS + start + tl.arange(0, 32)
        others = load_tokens(landmarks, HEAD // VECTOR, some, None, HEAD, WIDTH).to(tl.float16)
        gaps = tl.load(offsets + some)[None, :] - 2 * tl.dot(halves, tl.trans(others))
        nearest = tl.minimum(nearest, tl.min(gaps, 1))
    found = DOUBLING * tl.log2(tl.maximum(distances + nearest, 1e-9)) + 128
    found = tl.where(distances < 1e9, tl.minimum(tl.maximum(found, 0), LAST_BUCKET - 1), LAST_BUCKET - 1)
    tl.store(buckets + head * length + tokens, found.to(tl.uint8), real)


@triton.jit
def _running_counts(buckets: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """How many tokens lie in each bucket or below. The last bucket also counts what fills the last tile up.

    Before 3.5, Triton's histogram is wrong where several threads hold one number. So it gets a whole tile as it was
    loaded, with at least one number for each thread.
    """
    counts, lanes = tl.zeros((LAST_BUCKET + 1,), tl.int32), tl.arange(0, TILE)
    for start in range(0, length, TILE):
        own = tl.load(buckets + start + lanes, start + lanes < length, LAST_BUCKET)
        counts += tl.histogram(own.to(tl.int32), LAST_BUCKET + 1)
    return tl.cumsum(counts, 0)


@triton.jit
def _partition(
    buckets: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    length: tl.tensor,
    cut: tl.tensor,
    running: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Moves the `cut` tokens of the lowest buckets to the front, with no sort. `running` counts up to each bucket."""
    pivot = tl.sum((running < cut).to(tl.int32))
    ties = cut - tl.max(tl.where(running < cut, running, 0))  # how many of the pivot's bucket go to the front
    fronts = 0
    for start in range(0, length, TILE):
        indices = start + tl.arange(0, TILE)
        real = indices < length
        own = tl.load(buckets + indices, real, 0).to(tl.int32)
        tied = (real & (own == pivot)).to(tl.int32)
        front = (real & (own < pivot)) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties))
        before = fronts + tl.cumsum(front.to(tl.int32), 0)
        tokens = indices if source is None else tl.load(source + indices, real, 0)
        tl.store(target + tl.where(front, before - 1, cut + indices - before), tokens, real)
        fronts += tl.sum(front.to(tl.int32))
        ties -= tl.sum(tied)


@unspecialised
def split_off_outliers(
    buckets: tl.tensor, order: tl.tensor, inliers: tl.tensor, length: tl.int32, block: tl.int32, TILE: tl.constexpr
) -> None:
    head = tl.program_id(0).to(tl.int64)
    buckets += head * length
    running = _running_counts(buckets, length, TILE)
    median = tl.sum((running <= (length - 1) // 2).to(tl.int32))
    median = tl.minimum(tl.maximum(median, LEAST_MEDIAN), LAST_BUCKET - 1 - FAR)
    cut = tl.max(tl.where(tl.arange(0, LAST_BUCKET + 1) <= median + FAR, running, 0)) // block * block
    tl.store(inliers + head, cut)
    _partition(buckets, None, order + head * length, length, cut, running, TILE)


@unspecialised
def split_in_two(
    features: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    inliers: tl.tensor,
    buckets: tl.tensor,
    tokens: tl.int32,
    size: tl.int32,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """One program is one set. `buckets` is scratch space."""
    head, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * size
    features += head * tokens * FEATURES
    source += head * tokens + first
    target += head * tokens + first
    buckets += head * tokens + first
    lanes, columns = tl.arange(0, TILE), tl.arange(0, FEATURES)[None, :]
    length = tl.minimum(tl.load(inliers + head) - first, size)
    length = tl.where(length > size // 2, length, 0)  # a shorter set lies in its first half already
    for start in range(length, tl.minimum(size, tokens - first), TILE):
        stays = start + lanes < tl.minimum(size, tokens - first)
        tl.store(target + start + lanes, tl.load(source + start + lanes, stays, 0), stays)
    if length > 0:
        sampled = tl.load(source + tl.arange(0, DIRECTION_TOKENS) * length // DIRECTION_TOKENS)
        sample = tl.load(features + sampled[:, None] * FEATURES + columns).to(tl.float32)
        mean = tl.sum(sample, 0) / DIRECTION_TOKENS
        sample -= mean[None, :]
        power = tl.dot(tl.trans(sample), sample)
        power /= _norm(power)
        power = tl.dot(power, power)
        power = tl.dot(power, power)
        direction = tl.sum(tl.sum(power, 1)[:, None] * power, 0)
        direction /= _norm(direction)
        direction *= 64 * DIRECTION_TOKENS**0.5 / _norm(tl.sum(sample * direction[None, :], 1))
        middle = 128 - tl.sum(mean * direction)
        for start in range(0, length, TILE):
            real = start + lanes < length
            own = tl.load(source + start + lanes, real, 0)
            points = tl.load(features + own[:, None] * FEATURES + columns).to(tl.float32)
            along = tl.sum(points * direction[None, :], 1) + middle
            found = tl.where(along > 0, tl.minimum(along, LAST_BUCKET - 1), 0).to(tl.int32)  # NaN gives 0
            tl.store(buckets + start + lanes, found.to(tl.uint8), real)
        tl.debug_barrier()  # all threads have written their buckets
        _partition(buckets, source, target, length, size // 2, _running_counts(buckets, length, SCAN), SCAN)
