"""The check: a few rows of a result against the same rows worked out in float64."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call, Options
from ..execution.launch import additive
from ..execution.rows import any_kernel
from ..torch_private import unrecorded

_ROWS = 16
_KEYS_AT_ONCE = 4096  # bounds the float64 copy of k and v
# Allowed on top of twice stock's error: one rounding in half precision, a short sum's worth in the others.
_FLOOR = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 2**-19, torch.float64: 2**-40}

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, Options], Tensor]


class Accuracy(NamedTuple):
    error: float  # relative L2; infinite where the result is not finite but should be
    allowed: float
    conclusive: bool = True  # not where the right answer is all zeros or NaN, as in a warm-up

    @property
    def exact(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        if self.error == torch.inf:
            return "it gave NaN or infinity for finite input"
        return f"its error is {self.error:.1e}, and {self.allowed:.1e} is allowed"


def _indices(call: Call) -> tuple[list[tuple[int, int]], list[int]]:
    """(item, head) pairs and query rows, the last of each among them: overflows strike there first."""
    batch, heads, queries, _ = call.q.shape
    planes = sorted({(0, 0), (batch // 2, heads // 2), (batch - 1, heads - 1)})
    return planes, sorted({(queries - 1) * step // (_ROWS - 1) for step in range(_ROWS)})


def visible_keys(call: Call, rows: Tensor) -> Tensor | None:
    """Which keys the offsets, the window and the causal flag let each of these rows see."""
    options, keys = call.options, call.k.shape[2]
    if call.offsets is None and options.window is None and not options.causal:
        return None
    starts = torch.tensor(call.offsets or ((0, call.q.shape[2]), (0, keys)), device="cpu")
    starts_q, starts_k = starts.to(rows.device, non_blocking=rows.is_cuda)
    rows, columns = rows[:, None], torch.arange(keys, device=rows.device)
    sequences = torch.searchsorted(starts_q, rows.contiguous(), right=True)
    own = rows if options.causal else rows + starts_k[sequences] - starts_q[sequences]
    left, right = (
        keys + call.q.shape[2] if side < 0 else side
        for side in ((-1, 0) if options.causal else options.window or (-1, -1))
    )
    in_sequence = (columns >= starts_k[sequences - 1]) & (columns < starts_k[sequences])
    return in_sequence & (columns >= own - left) & (columns <= own + right)


def _sampled(call: Call, attend: Attend, options: Options) -> Tensor:
    planes, rows = _indices(call)
    visible = visible_keys(call, torch.tensor(rows, device=call.q.device))
    group = call.q.shape[1] // call.k.shape[1]
    results = []
    for item, head in planes:
        bias = None if visible is None else additive(visible, call.q.dtype)
        if call.mask is not None:
            mask = call.mask.detach().expand(*call.q.shape[:3], call.k.shape[2])[item, head, rows]
            mask = additive(mask, call.q.dtype) if mask.dtype == torch.bool else mask
            bias = mask if bias is None else mask + bias
        k, v = call.k[item, head // group], call.v[item, head // group]
        results.append(attend(call.q[item, head, rows], k, v, bias, options))
    return torch.stack(results)


def _exact(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    return _plain(
        q, k, v, bias, options=options, wide=torch.float64 if q.device.type in ("cpu", "cuda") else torch.float32
    )


def _math(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """As torch's math kernel rounds. SDPA would give these few rows to a fused kernel, and share its faults."""
    return _plain(q, k, v, bias, options=options, wide=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)


def _plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options, wide: torch.dtype) -> Tensor:
    q = q.to(wide) * options.scale
    scores = torch.cat([q @ part.to(wide).T for part in k.split(_KEYS_AT_ONCE)], 1)
    if options.softcap:
        scores = options.softcap * (scores / options.softcap).tanh()
    scores = scores if bias is None else scores + bias
    fully_masked = scores.detach().amax(1, keepdim=True).isneginf()
    weights = scores.masked_fill(fully_masked, 0).softmax(1).masked_fill(fully_masked, 0).split(_KEYS_AT_ONCE, 1)
    return torch.stack([w @ part.to(wide) for w, part in zip(weights, v.split(_KEYS_AT_ONCE), strict=True)]).sum(0)


def _stock(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    bias = None if bias is None else additive(bias, q.dtype)
    q, k, v = (tensor.contiguous()[None, None] for tensor in (q, k, v))
    return any_kernel(q, k, v, bias, scale=options.scale)[0, 0]


def without_nan(call: Call) -> Call:
    """For a finite result whose reference is NaN. That comes from hidden keys, which the route did not read."""
    return replace(call, k=call.k.nan_to_num(0, 0, 0), v=call.v.nan_to_num(0, 0, 0))


def _rows_of(call: Call, out: Tensor) -> Tensor:
    planes, rows = _indices(call)
    return torch.stack([out[item, head, rows] for item, head in planes])


def _distance(actual: Tensor, expected: Tensor) -> float:
    """NaN that came in with the input is not the kernel's fault, so only finite expectations count."""
    known = expected.isfinite()
    gap = torch.where(known, actual.to(expected.dtype) - expected, 0).norm()
    error = gap / torch.where(known, expected, 0).norm().clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf))


def _verdict(call: Call, result: Tensor, measure: Callable[[Tensor], Tensor], floor: float, stock: Attend) -> Accuracy:
    expected = measure(_sampled(call, _exact, call.options))
    error = _distance(measure(result), expected)
    if error <= floor:
        return Accuracy(error, floor, bool(expected.nan_to_num(0, 0, 0).any()))
    if call.options.softcap:  # stock has none, so it is judged without
        expected = measure(_sampled(call, _exact, call.options._replace(softcap=0.0)))
    stocks = _distance(measure(_sampled(call, stock, call.options)), expected)
    return Accuracy(error, floor + (2 * stocks if stocks < torch.inf else 0))


def judge(call: Call, out: Tensor) -> Accuracy:
    """Exact means no further from float64 than twice stock attention is, plus a rounding floor."""
    if out.shape != (*call.q.shape[:3], call.v.shape[3]):
        raise RuntimeError(f"the kernel returned a tensor of shape {list(out.shape)}")
    with torch.no_grad(), unrecorded():
        rows, floor = _rows_of(call, out), _FLOOR[call.q.dtype]
        verdict = _verdict(call, rows, lambda rows: rows, floor, stock=_stock)
        if not verdict.conclusive and rows.isfinite().all() and rows.any():
            verdict = _verdict(without_nan(call), rows, lambda rows: rows, floor, stock=_stock)
        return verdict


def judge_gradients(call: Call, out: Tensor) -> Accuracy:
    """The gradients that the sampled rows alone send to q, k and v, which must be leaves."""

    def gradients(rows: Tensor) -> Tensor:
        weights = torch.arange(rows.numel(), device=rows.device).view(rows.shape).sin().to(out.dtype)
        found = torch.autograd.grad(rows, (call.q, call.k, call.v), weights.to(rows.dtype))
        return torch.cat([gradient.flatten() for gradient in found]).to(torch.promote_types(out.dtype, torch.float32))

    stock = _math if call.math_gradients else _stock
    # The backward pass rounds twice more: the stored output, and the gradient of the scores.
    return _verdict(call, _rows_of(call, out), gradients, 3 * _FLOOR[call.q.dtype], stock=stock)
