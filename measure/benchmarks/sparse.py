"""Sparse attention's speed and true error on trained models, beside comfy-kitchen's Sol."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from ...patcher.call import Call
from ...patcher.context import Context, Run
from ...patcher.device import describe
from ...patcher.errors import first_line, is_out_of_memory, must_propagate
from ...patcher.execution.stock import run_sdpa
from ...patcher.hosts.functions import attention
from ...patcher.masks.layout import NONE
from ...patcher.report import table
from ...patcher.settings import DEFAULT_SPARSE_BUDGET
from .. import peers
from ..calls import Measurement
from ..candidates import settings_to_try
from ..job import Job, compare_job
from ..loading import load_pipeline
from ..meters import paired, with_peak_memory
from . import densities, trained
from .sampler import CallReplay
from .targets import JudgedRows, Target
from .workloads import Workload, default_dtype

FIRST_STEP = "sparse, first step"
_VIDEO_LAYERS = (5, 11, 17)
_NOISE_STEPS = 8
_DRAWS = 16
Work = Callable[[], list[Tensor]]


def head_errors(outputs: Sequence[Tensor], exact: Sequence[Tensor]) -> Tensor:
    """Each head's relative error over all its rows."""
    norm = partial(torch.linalg.vector_norm, dim=(2, 3), dtype=torch.float32)
    return torch.cat([(norm(out - right) / norm(right)).flatten() for out, right in zip(outputs, exact, strict=True)])


def at_density(call: Call, density: float) -> Tensor:
    """Our own sparse route with this share of the blocks exact, whatever error that gives."""
    return replace(densities.own_route(call), density=density)(call, NONE, Context(Run())).out


class Methods:
    """Ways to compute the same calls, side by side. Each is judged on all rows against stock."""

    def __init__(self, name: str, calls: Sequence[Call]) -> None:
        self.name, self.calls, self.device = name, calls, calls[0].q.device
        self.results: dict[str, Measurement] = {}
        self.worst: dict[str, float] = {}  # the largest error of any head
        self._works: dict[str, Callable[[], object]] = {}
        self._exact = [run_sdpa(call) for call in calls]
        self.add("stock", run_sdpa)

    def add(self, label: str, attend: peers.Attend, timed: bool = True) -> Measurement:
        return self._add(label, lambda: [attend(call) for call in self.calls], timed)

    def add_patched(self, label: str, first_step: bool = False, **options: object) -> Measurement:
        """As the layers of a patched model: in a run's first step, at half the budget, or else in the next three."""
        sampler = CallReplay(self.calls, **options)
        before = [] if first_step else [sampler.first_step, sampler.next_step]
        result = self._add(label, sampler.first_step if first_step else sampler.next_step, True, before)
        if result.status == "ok":
            result.detail, result.density = sampler.latest()
        return result

    def add_peer(self, label: str, distribution: str, attend: peers.Attend, timed: bool = True) -> Measurement:
        if describe(self.device).version_of(distribution):
            return self.add(label, attend, timed)
        return self.results.setdefault(
            label, Measurement(self.name, label, "refused", f"{distribution} is not installed")
        )

    def add_sol(self, density: float) -> None:
        on_cpu = self.device.type == "cpu"
        result = self.add_peer(
            f"Sol at {density:.0%}", "comfy-kitchen", partial(peers.sol, density=density), not on_cpu
        )
        if on_cpu and result.status == "ok":
            result.detail = "its reference, which has no key order"

    def _add(self, label: str, work: Work, timed: bool, before: Sequence[Work] = ()) -> Measurement:
        result = self.results[label] = Measurement(self.name, label)
        try:
            worst = [head_errors(step(), self._exact).max() for step in before]
            first = errors = head_errors(work(), self._exact)  # this also tunes and compiles
            if timed:
                outputs, result.peak_mb = with_peak_memory(work, self.device)
                errors = head_errors(outputs, self._exact)
        except Exception as error:
            if must_propagate(error):
                raise
            result.status, result.detail = "failed", "out of memory" if is_out_of_memory(error) else first_line(error)
            return result
        result.error, self.worst[label] = float(errors.mean()), float(max([*worst, first.max(), errors.max()]))
        if timed:
            self._works[label] = work
        return result

    def time(self, seconds: float) -> list[Measurement]:
        times = paired({label: partial(partial, work) for label, work in self._works.items()}, self.device, seconds)
        for label, own in times.items():
            result = self.results[label]
            result.ms, result.spread_ms, result.speedup = own.ms, own.spread_ms, own.speedup_over(times["stock"])
        return list(self.results.values())

    def faster(self, ours: str, theirs: str, goal: float) -> list[Target]:
        """No target where the peer did not run. It is missed where ours failed, or ran no call sparse."""
        own, other = self.results[ours], self.results[theirs].speedup
        stayed_dense = own.detail and own.density is None  # half precision alone may have gained
        speed = 0.0 if stayed_dense else own.speedup or 0.0
        return [Target(self.name, f"{ours}/{theirs}", goal, speed / other)] if other else []

    def within(self, label: str, budget: float) -> Target:
        measure = f"worst head's error, in budgets of {budget:g}"
        ran_sparse = self.results[label].density is not None
        return Target.at_most(self.name, measure, 1.25, (self.worst[label] if ran_sparse else 1.0) / budget)


def _sparse_beside_stock(name: str, calls: Sequence[Call]) -> Methods:
    methods = Methods(name, calls)
    methods.add_patched("sparse", precision="sparse")
    methods.add_patched(FIRST_STEP, first_step=True, precision="sparse")
    return methods


def _judged(methods: Methods, goal: float, seconds: float) -> JudgedRows:
    results = methods.time(seconds)
    speeds = [*methods.faster("sparse", "stock", goal), *methods.faster(FIRST_STEP, "stock", 1.0)]
    return JudgedRows(results, [*speeds, methods.within("sparse", DEFAULT_SPARSE_BUDGET)])


def _dinov2(
    frames: int, layers: Sequence[int], goal: float, name: str, device: torch.device, seconds: float
) -> JudgedRows:
    calls = trained.calls(frames, layers, device, default_dtype(device))
    return _judged(_sparse_beside_stock(name, calls), goal, seconds)


def _vjepa2(name: str, device: torch.device, seconds: float) -> JudgedRows:
    methods = _sparse_beside_stock(name, trained.video_calls(_VIDEO_LAYERS, device, default_dtype(device)))
    strict = methods.add_patched("sparse, budget 0.05", precision="sparse", error_budget=0.05)
    fixed = methods.add("sparse at 10%", partial(at_density, density=0.1), timed=False)
    methods.add_sol(0.1)
    methods.add_sol(0.2)
    results, targets, *_ = _judged(methods, 2.2, seconds)
    density = Target.at_most(name, "density at the default budget", 0.165, methods.results["sparse"].density or 1.0)
    mean = Target.at_most(
        name, "mean error with 10% of blocks exact", 0.11, 1.0 if fixed.error is None else fixed.error
    )
    return JudgedRows(results, [*targets, methods.within(strict.backend, 0.05), mean, density])


def _clip_steps(name: str, device: torch.device, seconds: float) -> JudgedRows:
    """The densities on which `sparse-cost` rests, and a check that those it has on record still hold."""
    calls, targets, rows = trained.video_calls(_VIDEO_LAYERS, device, default_dtype(device)), [], []
    for setting, budget in densities.BUDGETS.items():
        steps, errors = zip(*densities.measure(calls, budget), strict=True)
        rows += [
            {"setting": setting, "budget": budget, "error": error, **step._asdict()}
            for step, error in zip(steps, errors, strict=True)
        ]
        recorded = fmean(step.density for step in densities.RECORDED[setting])
        measured = fmean(step.density for step in steps)
        targets.append(Target.at_most(name, f"density at {setting}, over that on record", 1.05, measured / recorded))
        if setting == densities.EQUAL_ERROR:
            targets.append(
                Target.at_most(name, "mean error at equal error", densities.CORE_NODE_ERROR, fmean(errors[1:]))
            )
    shown = table(list(rows[0]), [[f"{x:.4f}" if isinstance(x, float) else x for x in row.values()] for row in rows])
    return JudgedRows([], targets, {"sparse_steps": rows}, shown)


def _draws(name: str, device: torch.device, seconds: float) -> JudgedRows:
    """A few rows can hold most of a head's error, and noise far below any rounding changes which are sampled."""
    calls, targets = trained.video_calls(_VIDEO_LAYERS, device, default_dtype(device)), []
    exact, generator = [run_sdpa(call) for call in calls], torch.Generator(device).manual_seed(0)

    def with_noise(tensor: Tensor) -> Tensor:
        return tensor + 1e-5 * torch.randn(tensor.shape, generator=generator, device=device, dtype=tensor.dtype)

    for budget in (0.05, DEFAULT_SPARSE_BUDGET):
        worst = 0.0
        for _ in range(_DRAWS):
            noisy = [replace(call, q=with_noise(call.q), k=with_noise(call.k), v=with_noise(call.v)) for call in calls]
            backend = densities.own_route(calls[0]).family
            outputs = [
                attention(c.q, c.k, c.v, backend=backend, precision="sparse", error_budget=budget) for c in noisy
            ]
            worst = max(worst, float(head_errors(outputs, exact).max()))
        targets.append(Target.at_most(name, f"worst head's error, in budgets of {budget:g}", 1.25, worst / budget))
    return JudgedRows([], targets)


def _noise(name: str, device: torch.device, seconds: float) -> JudgedRows:
    """Whole runs are timed, since a median of single calls would leave out those that try again."""
    call = Workload("", (1, 12, 32760, 32760, 128), (1, 2, 8192, 8192, 64)).case(name, device).call
    sampler = CallReplay([call], precision="sparse")
    sampler.first_step()

    def run(first: Callable[[], object], later: Callable[[], object]) -> None:
        for step in (first, *[later] * (_NOISE_STEPS - 1)):
            step()

    stock = partial(run_sdpa, call)
    runs = {"stock": partial(run, stock, stock), "sparse": partial(run, sampler.first_step, sampler.next_step)}
    times = paired({label: partial(partial, work) for label, work in runs.items()}, device, seconds)
    results = [
        Measurement(name, label, ms=own.ms, spread_ms=own.spread_ms, speedup=own.speedup_over(times["stock"]))
        for label, own in times.items()
    ]
    return JudgedRows(results, [Target(name, "sparse/stock", 0.95, results[1].speedup or 0)])


def _whole_run(name: str, device: torch.device, seconds: float) -> JudgedRows:
    pipe, job = load_pipeline("google/ddpm-cifar10-32", device)[0], Job(steps=10, width=192, height=192)
    result = compare_job(pipe, job, settings_to_try(precision="sparse"))
    stock, (sparse,) = result.stock, result.rows
    psnr, contrast = sparse.psnr, sparse.contrast or 1.0
    detail = f"PSNR {psnr:.1f} dB, contrast {contrast:.3f}"
    return JudgedRows(
        [
            Measurement(name, "stock", ms=1e3 * stock.seconds, spread_ms=0.0, speedup=1.0),
            Measurement(name, "sparse", "ok", detail, ms=1e3 * sparse.seconds, spread_ms=0.0, speedup=sparse.speedup),
        ],
        [
            Target(name, "sparse/stock", 1.45, sparse.speedup if sparse.sparse_share else 0.0),
            Target(name, "PSNR", 53, psnr),
            Target(name, "1 - change in contrast", 0.98, 1 - abs(contrast - 1)),
        ],
    )


# They need a download or take minutes, so they run only when named.
WORKLOADS: dict[str, tuple[str, Callable[[str, torch.device, float], JudgedRows]]] = {
    "sparse-photo": ("dinov2's 12 calls on a photograph, 8,031 tokens", partial(_dinov2, 1, range(12), 2.2)),
    "sparse-frames": ("Three of dinov2's calls on four frames, 32,124 tokens", partial(_dinov2, 4, (2, 6, 10), 4.4)),
    "sparse-video": ("Three of V-JEPA 2's calls on a clip, 8,192 tokens", _vjepa2),
    "sparse-steps": ("The same calls in a run of four steps: the densities that sparse-cost takes", _clip_steps),
    "sparse-draws": (f"The same calls' worst head, over {_DRAWS} draws of faint noise", _draws),
    "sparse-noise": ("A run of 8 steps on random tensors, which have no structure", _noise),
    "sparse-ddpm": ("ddpm-cifar10-32 at 192x192, 10 steps, the whole run", _whole_run),
}
