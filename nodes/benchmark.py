"""The comparison, on a few real sampling steps of each setting."""

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.utils
import torch
from comfy.patcher_extension import WrappersMP

from ..bench.measure import with_peak_memory
from ..comparison.results import Comparison
from ..comparison.runner import LeftOut, Progress, compare_settings
from ..comparison.trials import Sample, Trial
from ..patcher import device as devices
from ..patcher import settings, timing
from ..patcher.backends import BACKENDS
from ..patcher.hosts.progress_bar import OnStep
from ..patcher.report import Report, table, wrapped
from ..patcher.route import DOWNCAST, STOCK
from ..patcher.settings import Settings
from . import advice, runs
from .model import ModelPatch, patch_of, with_wrappers
from .names import BENCHMARK, MODEL

OWN = "your nodes"
_WARM_UP_STEPS = 2  # a dense one and a sparse one
_GUIDE = (
    "difference is how far the latent is from stock's: 1.0e-02 is 1%. As a rough guide, up to 1.0e-03 is not "
    "visible, 1.0e-02 changes fine detail, and 1.0e-01 is another picture."
)


@dataclass
class Result:
    name: str
    seconds: float  # a step
    speedup: float
    peak_mb: float | None
    difference: float
    ran: str


@dataclass
class Outcome:
    title: str
    headline: list[str]
    results: list[Result] = field(default_factory=list)  # stock first
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        header = ("backend", "s/step", "speed", "peak MB", "difference", "calls")
        rows = [
            (r.name, f"{r.seconds:.3f}", f"{r.speedup:.2f}x", megabytes(r), difference(r), r.ran) for r in self.results
        ]
        lines = [self.title, *map(wrapped, self.headline), "", table(header, rows)]
        if self.left_out:
            lines += ["", "Not run:"]
        for reason in dict.fromkeys(self.left_out.values()):
            names = ", ".join(name for name, why in self.left_out.items() if why == reason)
            lines.append(wrapped(f"{names}: {reason}", "  "))
        return "\n".join([*lines, "", *map(wrapped, [_GUIDE, *self.notes])])


def megabytes(result: Result) -> str:
    return "unknown" if result.peak_mb is None else f"{result.peak_mb:,.1f}"


def difference(result: Result) -> str:
    return f"{result.difference:.1e}" if result.difference else "0"


def _candidates(
    backends: str, precision: str, budget: float, device: devices.Device
) -> tuple[dict[str, Settings], dict[str, str]]:
    def parsed(backend: str, precision: str) -> Settings:
        # In a list, auto is auto whatever ATTNSWITCH_BACKEND says. With fast_steps, every timed step may be sparse.
        return settings.parse([backend], precision, error_budget=budget, fast_steps=(0, None))

    asked = [name for word in backends.split(",") if word.strip() for name in settings.backend_names([word])]
    everyday = [name for name, backend in BACKENDS.items() if backend.automatic]
    candidates, left_out = {"auto": parsed("auto", "exact")}, {}
    for looser in settings.PRECISIONS[1 : settings.PRECISIONS.index(precision) + 1]:
        candidates[f"auto, {looser}"] = parsed("auto", looser)
    for name in dict.fromkeys(asked if backends.strip() else [*everyday, DOWNCAST]):
        approximate = settings.is_approximate(name)
        if name in BACKENDS and (reason := next(BACKENDS[name].device_refusals(device), "")):
            left_out[name] = reason
        elif approximate and precision == "exact":
            left_out[name] = "it is approximate, so it needs precision fast"
        elif name != STOCK:
            candidates[name] = parsed(name, precision if approximate else "exact")
    return candidates, left_out


class _Sampler:
    """Samples the user's latent with Euler steps. Clones share their weights, so the model loads once."""

    def __init__(
        self, model: Any, conditioning: tuple[Any, Any], latent: dict[str, Any], steps: int, cfg: float
    ) -> None:
        ratios = {key: value for key, value in latent.items() if key.startswith("downscale_ratio_")}
        self.samples = comfy.sample.fix_empty_latent_channels(model, latent["samples"], **ratios)
        self.model, self.conditioning, self.latent, self.steps, self.cfg = model, conditioning, latent, steps, cfg
        self.own = patch_of(model)

    def _sample(self, patch: ModelPatch | None, steps: int, on_step: OnStep, watch_memory: bool) -> Sample:
        device, measured = self.model.load_device, []

        def timed(executor: Any, *args: Any, **kwargs: Any) -> Any:
            """Once the model is loaded."""
            start, work = time.perf_counter(), functools.partial(executor, *args, **kwargs)
            out, peak = with_peak_memory(work, device) if watch_memory else (work(), None)
            timing.synchronize(device)
            measured.append((time.perf_counter() - start, peak))
            return out

        model = with_wrappers(self.model, patch.wrappers() if patch else {})
        model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, timed)
        sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
        out = comfy.sample.sample_custom(
            model, comfy.sample.prepare_noise(self.samples, 0, self.latent.get("batch_index")), self.cfg,
            comfy.samplers.sampler_object("euler"), sigmas, *self.conditioning, self.samples,
            noise_mask=self.latent.get("noise_mask"), callback=lambda step, *_: on_step(step + 1, steps),
            disable_pbar=True, seed=0,
        )  # fmt: skip
        ((seconds, peak),), values = measured, torch.cat([part.flatten() for part in out.unbind()])
        return Sample(values, seconds, patch.run.report() if patch else None, None, peak)

    def __call__(self, chosen: Settings | None, seed: int, on_step: OnStep) -> Sample:
        """A warm-up tunes and measures memory, and then the steps are timed."""
        is_own = self.own is not None and chosen is self.own.router.settings
        patch = ModelPatch(chosen, BENCHMARK, self.own.widgets if self.own and is_own else None) if chosen else None
        warm = self._sample(patch, _WARM_UP_STEPS, lambda *_: on_step(0, self.steps), watch_memory=True)
        if chosen and warm.report and not is_own:  # it must not time stock again under another name
            if not warm.report.calls:
                raise LeftOut("no attention call reached it, so it would run just what stock runs")
            if chosen.backends and (reason := runs.refusal(warm.report, chosen.backends[0])):
                raise LeftOut(". ".join([reason, *warm.report.notes[-1:]]))
        return self._sample(patch, self.steps, on_step, watch_memory=False)._replace(peak_mb=warm.peak_mb)


def _notes(report: Report) -> list[str]:
    return [*(f"Not reached: {line}." for line in report.missed()), *report.notes]


def _results(comparison: Comparison, steps: int) -> Iterator[Result]:
    def ran(trial: Trial) -> str:
        return trial.report.summary().rpartition(": ")[2] if trial.report else "ComfyUI's own"

    for trial in (comparison.stock, *comparison.rows):
        yield Result(trial.label, trial.seconds / steps, trial.speedup, trial.peak_mb, trial.relative_error, ran(trial))


def run(
    model: Any, positive: Any, negative: Any, latent: dict[str, Any], steps: int, cfg: float, precision: str,
    backends: str = "", error_budget: float = settings.DEFAULT_ERROR_BUDGET,
) -> Outcome:  # fmt: skip
    device, sampler = devices.describe(model.load_device), _Sampler(model, (positive, negative), latent, steps, cfg)
    candidates, left_out = _candidates(backends, precision, error_budget, device)
    if sampler.own:
        candidates = {OWN: sampler.own.router.settings, **candidates}
    bar = comfy.utils.ProgressBar(1000)

    def show(progress: Progress) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(round(1000 * progress.share))

    wording = advice.wording(sampler.own.widgets if sampler.own else [MODEL])
    comparison = compare_settings(sampler, candidates, warm_up=lambda: None, progress=show, wording=wording, ssim=False)
    family, shape = type(model.model.model_config).__name__, "x".join(map(str, sampler.samples.shape))
    notes = [note for trial in comparison.rows if trial.report for note in _notes(trial.report)]
    caveats = (f"{t.label}, {t.speedup:.2f}x: {t.caveat}." for t in comparison.rows if t.caveat and t.speedup >= 1.05)
    return Outcome(
        f"{family}, latent {shape}, cfg {cfg:g}, {steps} steps on {device.name}",
        comparison.headline,
        [*_results(comparison, steps)],
        left_out | comparison.left_out,
        list(dict.fromkeys([*caveats, *comparison.notes, *notes])),
    )
