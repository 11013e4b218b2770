"""The kernels that compute a few rows exactly, fit a correction to them, and apply it."""

from typing import Any

import triton
import triton.language as tl

from .. import stages
from .kernel import VECTOR, fold_tile, load_part, store_part, unspecialised
from .packing_kernels import load_tokens
from .regrouping_kernels import FEATURES, features_of, inverse_root

FEATURE_LIMIT, RIDGE = tl.constexpr(stages.FEATURE_LIMIT), tl.constexpr(stages.RIDGE)
LEAST_VARIANCE, SAMPLED_ROWS = tl.constexpr(stages.LEAST_VARIANCE), tl.constexpr(stages.SAMPLED_ROWS)
LOWEST_CUTOFF, CUTOFFS = tl.constexpr(stages.LOWEST_CUTOFF), tl.constexpr(stages.CUTOFFS)
CUTOFFS_IN_A_DOUBLING, ROW_BUDGETS = tl.constexpr(stages.CUTOFFS_IN_A_DOUBLING), tl.constexpr(stages.ROW_BUDGETS)
STRETCH, NEARBY_ROWS = tl.constexpr(stages.STRETCH), tl.constexpr(stages.NEARBY_ROWS)
SHORT_BUDGETS, LONG_BUDGETS = tl.constexpr(stages.SHORT_BUDGETS), tl.constexpr(stages.LONG_BUDGETS)
FITTED_ROWS, JOINED_ROWS = tl.constexpr(32), tl.constexpr(16)


@unspecialised
def attend_rows(
    q: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int64,
    k: tl.tensor,
    k_head: tl.int64,
    k_token: tl.int64,
    v: tl.tensor,
    v_head: tl.int64,
    v_token: tl.int64,
    rows: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    sampled: tl.int32,
    keys: tl.int32,
    scale: tl.float32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """One program is a tile of rows against a split of the keys. It reads q, k and v as the caller gave them."""
    head, first = tl.program_id(2).to(tl.int64), tl.program_id(0) * TILE_Q
    if first < (sampled if counts is None else tl.load(counts + head)):
        indices = first + tl.arange(0, TILE_Q)
        tokens = tl.load(rows + head * sampled + tl.minimum(indices, sampled - 1))
        some_q = load_part(q + (head * q_head + tokens * q_token) * VECTOR, None, 0, WIDTH, HEAD)
        peak, total = tl.full((TILE_Q,), -float("inf"), tl.float32), tl.zeros((TILE_Q,), tl.float32)
        out = tl.zeros((TILE_Q, WIDTH), tl.float32)
        for start in range(tl.program_id(1) * TILE_K, keys, tl.num_programs(1) * TILE_K):
            columns = start + tl.arange(0, TILE_K)
            own = tl.minimum(columns, keys - 1).to(tl.int64)
            padding = tl.where(columns < keys, 0.0, -float("inf"))[None, :]
            peak, total, out, _ = fold_tile(
                peak,
                total,
                out,
                0.0,
                some_q,
                0.0,
                k + (head * k_head + own * k_token) * VECTOR,
                v + (head * v_head + own * v_token) * VECTOR,
                None,
                None,
                padding,
                scale,
                HEAD,
                WIDTH,
                0,
                True,
            )
        entries = (tl.program_id(1) * tl.num_programs(2) + head) * sampled + indices
        store_part(parts + entries * HEAD, indices < sampled, out / total[:, None], 0, HEAD)
        tl.store(log_sums + entries, peak + tl.log(total), indices < sampled)


@unspecialised
def join_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    shares: tl.tensor,
    indices: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    out_head: tl.int64,
    out_token: tl.int64,
    pooled: tl.tensor,
    sampled: tl.int32,
    splits: tl.int32,
    queries: tl.int32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Joins the results of splits of the keys. A probe's go to their own tokens, with their pooled shares."""
    head, rows = tl.program_id(1).to(tl.int64), tl.program_id(0) * JOINED_ROWS + tl.arange(0, JOINED_ROWS)
    real = rows < sampled
    peak, total = tl.full((JOINED_ROWS,), -float("inf"), tl.float32), tl.zeros((JOINED_ROWS,), tl.float32)
    result, share = tl.zeros((JOINED_ROWS, WIDTH), tl.float32), total
    for split in range(splits):
        entries = (split * tl.num_programs(1) + head) * sampled + rows
        own = tl.load(log_sums + entries, real, 0.0)
        new_peak = tl.maximum(peak, own)
        decay, weight = tl.exp(peak - new_peak), tl.exp(own - new_peak)
        result = (
            result * decay[:, None] + load_tokens(parts, HEAD // VECTOR, entries, real, HEAD, WIDTH) * weight[:, None]
        )
        peak, total = new_peak, total * decay + weight
        if shares is not None:
            share = share * decay + tl.load(shares + entries, real, 0.0) * weight
    if shares is not None:
        rows = tl.load(order + head * queries + tl.load(indices + head * sampled + rows, real, 0))
        tl.store(pooled + head * tl.cdiv(queries, STRETCH) * STRETCH + rows, share / total, real)
    store_part(out + (head * out_head + rows.to(tl.int64) * out_token) * VECTOR, real, result / total[:, None], 0, HEAD)


@triton.jit
def _regressors(
    q: tl.tensor, mean: tl.tensor, gain: tl.tensor, matrix: tl.tensor, head: tl.tensor, HEAD: tl.constexpr
) -> tl.tensor:
    _, features = features_of(q, mean, gain, matrix, head, HEAD)
    features = tl.minimum(tl.maximum(features, -FEATURE_LIMIT), FEATURE_LIMIT)
    return tl.where(tl.arange(0, FEATURES)[None, :] == FEATURES - 1, 1.0, features)


@triton.jit
def _weighted_rows(
    q: tl.tensor,
    q_token: tl.tensor,
    out: tl.tensor,
    out_token: tl.tensor,
    mean: tl.tensor,
    gain: tl.tensor,
    matrix: tl.tensor,
    pooled: tl.tensor,
    levels: tl.tensor,
    rows: tl.tensor,
    stands_for: tl.tensor,
    exact: tl.tensor,
    head: tl.tensor,
    entries: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Any:
    """Some sampled rows' regressors and relative errors, weighted by the other rows that they stand for."""
    tokens, weights = tl.load(rows + entries), tl.sqrt(tl.maximum(tl.load(stands_for + entries) - 1, 0.0))
    design = _regressors(load_tokens(q, q_token, tokens, None, HEAD, WIDTH), mean, gain, matrix, head, HEAD)
    design *= (weights * tl.load(pooled + tokens))[:, None]
    errors = load_tokens(exact, HEAD // VECTOR, entries, None, HEAD, WIDTH) - load_tokens(
        out, out_token, tokens, None, HEAD, WIDTH
    )
    return design, errors * (weights / (tl.load(levels + tokens) + 1e-18))[:, None]


@unspecialised
def fit(
    q: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int64,
    out: tl.tensor,
    out_head: tl.int64,
    out_token: tl.int64,
    mean: tl.tensor,
    gain: tl.tensor,
    matrix: tl.tensor,
    pooled: tl.tensor,
    risks: tl.tensor,
    levels: tl.tensor,
    rows: tl.tensor,
    stands_for: tl.tensor,
    exact: tl.tensor,
    highest_cutoff: tl.float32,
    weights: tl.tensor,
    errors: tl.tensor,
    estimate: tl.tensor,
    inliers: tl.tensor,
    queries: tl.int32,
    budget: tl.float32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program is one head."""
    head, lanes, tile = tl.program_id(0).to(tl.int64), tl.arange(0, FEATURES), tl.arange(0, FITTED_ROWS)
    first = head * tl.cdiv(queries, STRETCH) * STRETCH
    q = q + head * q_head * VECTOR
    out = out + head * out_head * VECTOR
    pooled = pooled + first
    risks = risks + first
    levels = levels + first
    gram, moments = tl.zeros((FEATURES, FEATURES), tl.float32), tl.zeros((FEATURES, WIDTH), tl.float32)
    for start in range(0, SAMPLED_ROWS, FITTED_ROWS):  # in full precision: Triton 3.2 gets these products wrong in TF32
        design, gaps = _weighted_rows(
            q,
            q_token,
            out,
            out_token,
            mean,
            gain,
            matrix,
            pooled,
            levels,
            rows,
            stands_for,
            exact,
            head,
            head * SAMPLED_ROWS + start + tile,
            HEAD,
            WIDTH,
        )
        gram = tl.dot(tl.trans(design), design, gram, input_precision="ieee")
        moments = tl.dot(tl.trans(design), gaps, moments, input_precision="ieee")
    on_diagonal = lanes[:, None] == lanes[None, :]
    ridge = (tl.sum(tl.where(on_diagonal, gram, 0.0)) / FEATURES + queries * LEAST_VARIANCE) * (RIDGE / SAMPLED_ROWS)
    root = inverse_root(gram + tl.where(on_diagonal, ridge, 0.0))
    solution = tl.dot(tl.dot(root, root, input_precision="ieee"), moments, input_precision="ieee")
    store_part(weights + (head * FEATURES + lanes) * HEAD, lanes >= 0, solution, 0, HEAD)

    choices = tl.arange(0, CUTOFFS)
    cutoffs = tl.where(choices < CUTOFFS - 1, LOWEST_CUTOFF * tl.exp2(choices / CUTOFFS_IN_A_DOUBLING), float("inf"))
    sums, power = tl.zeros((CUTOFFS,), tl.float32), 0.0
    squared_sums, loud_sums, squared_loud_sums = sums, sums, sums
    typical = (
        tl.sum(tl.load(levels + tl.load(rows + head * SAMPLED_ROWS + tile * (SAMPLED_ROWS // FITTED_ROWS)))) + 1e-18
    )
    for start in range(0, SAMPLED_ROWS, FITTED_ROWS):
        entries = head * SAMPLED_ROWS + start + tile
        design, gaps = _weighted_rows(
            q,
            q_token,
            out,
            out_token,
            mean,
            gain,
            matrix,
            pooled,
            levels,
            rows,
            stands_for,
            exact,
            head,
            entries,
            HEAD,
            WIDTH,
        )
        gaps -= tl.dot(design, solution, input_precision="ieee")
        whitened = tl.dot(design, root, input_precision="ieee")
        without_itself = 1 - tl.sum(whitened * whitened, 1)
        left = tl.sum(gaps * gaps, 1) / (without_itself * without_itself)
        tl.store(errors + entries, left)
        tokens = tl.load(rows + entries)
        loudness = (tl.load(levels + tokens) + 1e-18) / typical
        loudness *= loudness
        power += tl.sum(loudness * tl.load(stands_for + entries))
        kept = left[None, :] * (tl.load(risks + tokens)[None, :] <= cutoffs[:, None]).to(tl.float32)
        loud = kept * loudness[None, :]
        sums, squared_sums = sums + tl.sum(kept, 1), squared_sums + tl.sum(kept * kept, 1)
        loud_sums, squared_loud_sums = loud_sums + tl.sum(loud, 1), squared_loud_sums + tl.sum(loud * loud, 1)
    of_rows = tl.sqrt((sums + tl.sqrt(squared_sums)) / tl.maximum(tl.load(inliers + head), 1)) / ROW_BUDGETS
    found = tl.maximum(tl.sqrt((loud_sums + tl.sqrt(squared_loud_sums)) / power), of_rows) + of_rows * 0  # keeps NaN
    chosen = choices == tl.maximum(tl.sum((found <= budget).to(tl.int32)) - 1, 0)
    tl.store(estimate + head * 3, tl.sum(tl.where(choices == CUTOFFS - 1, found, 0.0)))
    tl.store(estimate + head * 3 + 1, tl.sum(tl.where(chosen, found, 0.0)))
    tl.store(estimate + head * 3 + 2, tl.minimum(tl.sum(tl.where(chosen, cutoffs, 0.0)), highest_cutoff))


@triton.jit
def _stretch_misses(
    risk: tl.tensor,
    risks: tl.tensor,
    rows: tl.tensor,
    stands_for: tl.tensor,
    errors: tl.tensor,
    cutoff: tl.tensor,
    budget: tl.tensor,
) -> tl.tensor:
    """For this program's stretch, whose rows' risks add up to `risk`."""
    every, middle = tl.arange(0, SAMPLED_ROWS), tl.program_id(0) * STRETCH + STRETCH // 2
    nearest = tl.sum((tl.load(rows + every) < middle).to(tl.int32))
    nearby = nearest - NEARBY_ROWS + tl.arange(0, 2 * NEARBY_ROWS)
    real = (nearby >= 0) & (nearby < SAMPLED_ROWS)
    counts, own_risks = tl.load(stands_for + nearby, real, 0.0), tl.load(risks + tl.load(rows + nearby, real, 0))
    own = tl.where(own_risks <= cutoff, tl.load(errors + nearby, real, 0.0), 0.0)
    error = tl.sum(own) - tl.sqrt(tl.sum(own * own))
    their_risk = tl.sum(tl.where(own_risks <= cutoff, own_risks * tl.maximum(counts - 1, 0.0), 0.0))
    short, long = SHORT_BUDGETS * budget, LONG_BUDGETS * budget
    return (error * risk > their_risk * STRETCH * short * short) | (error > tl.sum(counts) * long * long)


@unspecialised
def correct(
    q: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int64,
    out: tl.tensor,
    out_head: tl.int64,
    out_token: tl.int64,
    target: tl.tensor,
    target_head: tl.int64,
    target_token: tl.int64,
    mean: tl.tensor,
    gain: tl.tensor,
    matrix: tl.tensor,
    pooled: tl.tensor,
    risks: tl.tensor,
    levels: tl.tensor,
    rows: tl.tensor,
    stands_for: tl.tensor,
    highest_cutoff: tl.float32,
    weights: tl.tensor,
    errors: tl.tensor,
    estimate: tl.tensor,
    norm_limit: tl.tensor,
    redo: tl.tensor,
    queries: tl.int32,
    budget: tl.float32,
    largest: tl.float32,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program is one stretch. `largest` is the largest number that `target` holds."""
    head, tokens = tl.program_id(1).to(tl.int64), tl.program_id(0) * STRETCH + tl.arange(0, STRETCH)
    real, flagged = tokens < queries, tokens < 0
    if tl.load(estimate + head * 3 + 1) <= budget:
        first = head * tl.num_programs(0) * STRETCH
        entry = head * SAMPLED_ROWS
        cutoff = tl.load(estimate + head * 3 + 2)
        shares, own_risks = tl.load(pooled + first + tokens), tl.load(risks + first + tokens)
        risk = tl.sum(tl.where((shares > 0) & (own_risks <= cutoff), own_risks, 0.0))
        misses = _stretch_misses(risk, risks + first, rows + entry, stands_for + entry, errors + entry, cutoff, budget)
        result = load_tokens(out + head * out_head * VECTOR, out_token, tokens, real, HEAD, WIDTH)
        is_wild = ~(tl.sqrt(tl.sum(result * result, 1)) <= tl.load(norm_limit + head))
        own_levels = tl.load(levels + first + tokens)
        logs, is_real = tl.log(tl.where(own_levels > 0, own_levels, 1.0)), own_levels > 0
        loudness = own_levels / tl.exp(tl.sum(logs) / tl.maximum(tl.sum(is_real.to(tl.float32)), 1.0))
        stands_out = own_risks * loudness * loudness > highest_cutoff
        flagged = (shares > 0) & ((own_risks > cutoff) | misses | stands_out) | is_wild
        some_q = load_tokens(q + head * q_head * VECTOR, q_token, tokens, real, HEAD, WIDTH)
        solution = load_tokens(weights, HEAD // VECTOR, head * FEATURES + tl.arange(0, FEATURES), None, HEAD, WIDTH)
        change = tl.dot(_regressors(some_q, mean, gain, matrix, head, HEAD), solution)
        gains = shares * own_levels
        result += tl.where((gains > 0)[:, None], change * gains[:, None], 0.0)
        result = tl.minimum(tl.maximum(result, -largest), largest)
        store_part(
            target + (head * target_head + tokens.to(tl.int64) * target_token) * VECTOR,
            real & ~flagged,
            result,
            0,
            HEAD,
        )
    tl.store(redo + head * queries + tokens, flagged, real)
