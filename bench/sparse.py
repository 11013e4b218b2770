"""Sparse attention's speed and true error, beside the usual methods at the same speed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ..patcher import timing
from ..patcher.backends import BACKENDS
from ..patcher.call import Call
from ..patcher.device import describe
from ..patcher.errors import BackendUnavailable
from ..patcher.execution.kinds import spec_of
from ..patcher.execution.offers import sparse_offers
from ..patcher.execution.stock import run_sdpa
from ..patcher.execution.strategies import KernelRoute
from ..patcher.hosts.functions import attention, report
from ..patcher.masks.block_lists import BlockLists, ExtraKeys
from ..patcher.masks.layout import NONE
from ..patcher.settings import DEFAULT_SPARSE_BUDGET
from ..patcher.sparse import run
from ..pipelines.loading import load_pipeline
from . import generation, trained
from .calls import Result
from .measure import Times, paired, with_peak_memory
from .targets import Outcome, Target
from .workloads import Workload, default_dtype

_QUERY_BLOCK, _KEY_BLOCK = 128, 64  # of the usual methods
_VIDEO_DENSITY = 0.15
_LEARNING_CALLS, _NOISE_CALLS = 24, 128


def _timed(works: Mapping[str, Callable[[], object]], device: torch.device, seconds: float) -> dict[str, Times]:
    return paired({name: partial(partial, work) for name, work in works.items()}, device, seconds)


def _result(name: str, label: str, times: dict[str, Times], detail: str = "", error: float | None = None) -> Result:
    own = times[label]
    return Result(name, label, "ok", detail, own.ms, own.spread_ms, own.speedup_over(times["stock"]), error=error)


def head_errors(outputs: Sequence[Tensor], exact: Sequence[Tensor]) -> Tensor:
    """Each head's relative error over all its rows."""
    norm = partial(torch.linalg.vector_norm, dim=(2, 3), dtype=torch.float32)
    return torch.cat([(norm(out - right) / norm(right)).flatten() for out, right in zip(outputs, exact, strict=True)])


def _block_route(call: Call) -> KernelRoute:
    """The sparse route on block lists that this device is likeliest to pick."""
    backends = sorted((b for b in BACKENDS.values() if b.automatic and not b.sparse), key=lambda b: not b.blocks)
    for backend in backends:
        for route in sparse_offers(backend, describe(call.q.device), spec_of(call, NONE))[0]:
            return route
    raise BackendUnavailable("No backend here runs block lists.")


def consecutive_blocks(call: Call, density: float, pooled: bool) -> Tensor:
    """The usual methods: tokens stay in order, and the key blocks that score lowest are dropped or pooled."""
    q, k, v, queries = call.q[0], call.k[0], call.v[0], call.q.shape[2]
    whole = k.shape[1] // _KEY_BLOCK * _KEY_BLOCK
    q = torch.cat([q, q[:, queries - (-queries % _QUERY_BLOCK) :]], 1)
    means = [x[:, :whole].unflatten(1, (-1, _KEY_BLOCK)).mean(2) for x in (k, v)]
    scores = q.unflatten(1, (-1, _QUERY_BLOCK)).mean(2) @ means[0].mT
    best = scores.topk(max(1, round(density * scores.shape[2]))).indices
    bias = scores.new_zeros(*scores.shape[:2], k.shape[1] - whole, dtype=torch.float32)
    extra = ExtraKeys(k[:, whole:], v[:, whole:], bias)
    if pooled:
        mass = torch.full_like(scores, _KEY_BLOCK, dtype=torch.float32).log_().scatter_(2, best, -torch.inf)
        extra = ExtraKeys(
            torch.cat([means[0], extra.k], 1), torch.cat([means[1], extra.v], 1), torch.cat([mass, bias], 2)
        )
    counts = torch.full_like(best[..., 0], best.shape[2]).int()
    lists = BlockLists(_QUERY_BLOCK, _KEY_BLOCK, best.int(), counts, extra if extra.k.shape[1] else None)
    k, v = k[:, :whole].contiguous(), v[:, :whole].contiguous()
    return run.block_kernel(_block_route(call))(q, k, v, lists, call.options.scale)[None, :, :queries]


def _density_at_equal_speed(call: Call, pooled: bool, seconds: float) -> float:
    works = {str(density): partial(consecutive_blocks, call, density, pooled) for density in (0.1, 0.3)}
    low, high = (times.ms / 1e3 for times in _timed(works, call.q.device, 0).values())
    return min(1.0, max(0.01, 0.1 + 0.2 * (seconds - low) / max(high - low, 1e-9)))


def compare(name: str, calls: list[Call], goal: float, seconds: float) -> Outcome:
    """All of `calls` as one piece of work, on stock and sparse at the default budget."""
    device, budget = calls[0].q.device, DEFAULT_SPARSE_BUDGET

    def each(attend: Callable[[Call], Tensor]) -> Callable[[], list[Tensor]]:
        return lambda: [attend(call) for call in calls]

    sparse = each(lambda call: attention(call.q, call.k, call.v, scale=call.options.scale, precision="sparse"))
    exact = each(run_sdpa)()
    sparse()  # tunes, and learns which calls have no structure
    report(reset=True)
    errors = head_errors(sparse(), exact)
    rows = report().calls
    works = {"stock": each(run_sdpa), "sparse": sparse}
    details = {"sparse": ", ".join(f"{r.route}{f' at {r.density:.0%}' if r.density else ''}" for r in rows)}
    mean_errors = {"sparse": float(errors.mean())}
    for label, pooled in (("dropped blocks", False), ("pooled consecutive blocks", True)):
        density = _density_at_equal_speed(calls[0], pooled, timing.seconds(sparse, device) / len(calls))
        works[label] = each(partial(consecutive_blocks, density=density, pooled=pooled))
        details[label], mean_errors[label] = f"at {density:.0%}", float(head_errors(works[label](), exact).mean())
    times = _timed(works, device, seconds)
    results = [_result(name, label, times, details.get(label, ""), mean_errors.get(label)) for label in works]
    first = calls[0]
    results[1].peak_mb = with_peak_memory(lambda: attention(first.q, first.k, first.v, precision="sparse"), device)[1]
    targets = [
        Target(name, "sparse/stock", goal, results[1].speedup or 0),
        Target(name, "share of heads within budget", 0.9, float((errors <= budget).float().mean())),
        Target(name, "1.5 budgets/worst head's error", 1.0, min(99.0, float(1.5 * budget / errors.max()))),
    ]
    return Outcome(results, targets)


def _dinov2(
    frames: int, layers: Sequence[int], goal: float, name: str, device: torch.device, seconds: float
) -> Outcome:
    return compare(name, trained.calls(frames, layers, device, default_dtype(device)), goal, seconds)


def _noise(name: str, device: torch.device, seconds: float) -> Outcome:
    call = Workload("", (1, 12, 32760, 32760, 128), (1, 2, 8192, 8192, 64)).case(name, device).call
    sparse = partial(attention, call.q, call.k, call.v, precision="sparse")
    for _ in range(_LEARNING_CALLS):
        sparse()
    works = {"stock": lambda: partial(run_sdpa, call), "sparse": lambda: sparse}
    *_, samples = timing.in_turns(works, device, _NOISE_CALLS, _NOISE_CALLS)
    # Totals, since a median would leave out the few calls that try again.
    stock, ours = (1e3 * sum(samples[label]) / _NOISE_CALLS for label in works)
    results = [
        Result(name, label, ms=ms, spread_ms=Times(samples[label]).spread_ms, speedup=stock / ms)
        for label, ms in zip(works, (stock, ours), strict=True)
    ]
    return Outcome(results, [Target(name, "sparse/stock", 0.95, stock / ours)])


def _whole_run(name: str, device: torch.device, seconds: float) -> Outcome:
    pipe, job = load_pipeline("google/ddpm-cifar10-32", device), generation.Job(steps=10, width=192, height=192)
    stock, sparse = generation.compare(pipe, job, precision="sparse")
    psnr, contrast = sparse.psnr or 99.0, sparse.contrast or 1.0
    detail = f"PSNR {psnr:.1f} dB, contrast {contrast:.3f}"
    return Outcome(
        [
            Result(name, "stock", ms=1e3 * stock.seconds, spread_ms=0.0, speedup=1.0),
            Result(name, "sparse", "ok", detail, 1e3 * sparse.seconds, 0.0, sparse.speedup),
        ],
        [
            Target(name, "sparse/stock", 1.35, sparse.speedup),
            Target(name, "PSNR", 45, psnr),
            Target(name, "1 - change in contrast", 0.98, 1 - abs(contrast - 1)),
        ],
    )


# They need a download or take minutes, so they run only when named.
WORKLOADS: dict[str, tuple[str, Callable[[str, torch.device, float], Outcome]]] = {
    "sparse-photo": ("dinov2's 12 calls on a photograph, 8,031 tokens", partial(_dinov2, 1, range(12), 2.2)),
    "sparse-frames": ("Three of dinov2's calls on four frames, 32,124 tokens", partial(_dinov2, 4, (2, 6, 10), 4.0)),
    "sparse-noise": ("Sparse attention on random tensors, which have no structure", _noise),
    "sparse-ddpm": ("ddpm-cifar10-32 at 192x192, 10 steps, the whole run", _whole_run),
}
