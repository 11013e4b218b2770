"""Real sampling steps on each backend, in turns within one run, so that the model loads once."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.utils
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ..bench import measure
from ..patcher import device as devices
from ..patcher import settings, timing
from ..patcher.backends import BACKENDS
from ..patcher.errors import is_out_of_memory
from ..patcher.report import Report, table, wrapped
from ..patcher.route import DOWNCAST, STOCK
from . import runs
from .model import ModelPatch, with_wrappers

_UNTIMED_STEPS = 2  # one tunes and warms up, and one measures memory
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
    results: list[Result] = field(default_factory=list)  # stock first
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        header = ("backend", "s/step", "speed", "peak MB", "difference", "calls in a step")
        rows = [
            (r.name, f"{r.seconds:.3f}", f"{r.speedup:.2f}x", megabytes(r), difference(r), r.ran) for r in self.results
        ]
        lines = [self.title, "", table(header, rows)]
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


@dataclass
class _Contender:
    name: str
    patch: ModelPatch | None  # None is stock, with nothing of ours in its way
    x: Any = None
    times: measure.Times = field(default_factory=lambda: measure.Times([]))
    peak_mb: float | None = None
    ran: str = "ComfyUI's own"


def _contenders(
    backends: str, precision: str, budget: float, device: devices.Device
) -> tuple[list[_Contender], dict[str, str]]:
    def contender(name: str, backend: str, precision: str) -> _Contender:
        # In a list, auto is auto whatever ATTNSWITCH_BACKEND says. With fast_steps, every timed step may be sparse.
        chosen = settings.parse([backend], precision, error_budget=budget, fast_steps=(0, None))
        return _Contender(name, ModelPatch(chosen, "AttnSwitch Benchmark"))

    asked = [name for word in backends.split(",") if word.strip() for name in settings.backend_names([word])]
    everyday = [name for name, backend in BACKENDS.items() if backend.automatic]
    contenders, left_out = [_Contender(STOCK, None), contender("auto", "auto", "exact")], {}
    fast = precision != "exact"
    for looser in settings.PRECISIONS[1 : settings.PRECISIONS.index(precision) + 1]:
        contenders.append(contender(f"auto, {looser}", "auto", looser))
    for name in dict.fromkeys(asked if backends.strip() else [*everyday, DOWNCAST]):
        approximate = settings.is_approximate(name)
        if name in BACKENDS and (reason := next(BACKENDS[name].device_refusals(device), "")):
            left_out[name] = reason
        elif approximate and not fast:
            left_out[name] = "it is approximate, so it needs precision fast"
        elif name != STOCK:
            contenders.append(contender(name, name, precision if approximate else "exact"))
    return contenders, left_out


class _Comparison:
    """Runs the contenders' steps in turns, inside one sampling run."""

    def __init__(self, contenders: list[_Contender], left_out: dict[str, str], steps: int) -> None:
        self.contenders, self.left_out, self._steps = contenders, left_out, steps
        self._current: ModelPatch | None = None
        self._bar = comfy.utils.ProgressBar(len(contenders) * (steps + _UNTIMED_STEPS))

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        def wrapper(kind: str, executor: Any, *args: Any, **kwargs: Any) -> Any:
            if self._current is None:
                return executor(*args, **kwargs)
            return self._current.wrappers()[kind](executor, *args, **kwargs)

        return {kind: functools.partial(wrapper, kind) for kind in (WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL)}

    def sample(self, model: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], **unused: Any) -> Tensor:
        """A ComfyUI sampler function. Each contender follows an Euler path of its own from the same noise."""

        def euler(contender: _Contender, step: int) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            self._bar.update(1)
            if contender.name in self.left_out:
                return
            self._current, start = contender.patch, contender.x if step else x
            try:
                denoised = model(start, sigmas[step] * start.new_ones(len(start)), **extra_args)
            except Exception as error:
                if contender.patch is None or not is_out_of_memory(error):
                    raise
                self.left_out[contender.name] = "it ran out of memory"
            else:
                contender.x = denoised + (start - denoised) * (sigmas[step + 1] / sigmas[step])

        def next_step(contender: _Contender) -> timing.Prepared:
            steps = itertools.count()
            return lambda: functools.partial(euler, contender, next(steps))

        for contender in self.contenders:
            euler(contender, 0)
            self._note_what_ran(contender)
            _, contender.peak_mb = measure.with_peak_memory(functools.partial(euler, contender, 0), x.device)
        works = {contender.name: next_step(contender) for contender in self.contenders}
        *_, samples = timing.in_turns(works, x.device, self._steps, self._steps)
        self.contenders = [contender for contender in self.contenders if contender.name not in self.left_out]
        for contender in self.contenders:
            contender.times = measure.Times(samples[contender.name])
        return self.contenders[0].x

    def _note_what_ran(self, contender: _Contender) -> None:
        """Leaves out a contender that would only time stock again under its own name."""
        if contender.patch is None or contender.name in self.left_out:
            return
        router = contender.patch.router
        report = router.report()
        contender.ran = report.summary().rpartition(": ")[2]
        if not report.calls:
            self.left_out[contender.name] = "no attention call reached it, so it would run just what stock runs"
        elif router.settings.backends and (reason := runs.refusal(report, contender.name)):
            self.left_out[contender.name] = reason


def _notes(report: Report) -> list[str]:
    return [*(f"Not reached: {line}." for line in report.missed()), *report.notes]


def run(
    model: Any, positive: Any, negative: Any, latent: dict[str, Any], steps: int, cfg: float, precision: str,
    backends: str = "", error_budget: float = settings.DEFAULT_ERROR_BUDGET,
) -> Outcome:  # fmt: skip
    device = devices.describe(model.load_device)
    comparison = _Comparison(*_contenders(backends, precision, error_budget, device), steps)
    patches = [each.patch for each in comparison.contenders if each.patch]  # also those that drop out
    for patch in patches:
        patch.begin(model.model_options)
    ratios = {key: value for key, value in latent.items() if key.startswith("downscale_ratio_")}
    samples = comfy.sample.fix_empty_latent_channels(model, latent["samples"], **ratios)
    noise = comfy.sample.prepare_noise(samples, 0, latent.get("batch_index"))
    sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
    comfy.sample.sample_custom(
        with_wrappers(model, comparison.wrappers()), noise, cfg, comfy.samplers.KSAMPLER(comparison.sample), sigmas,
        positive, negative, samples, noise_mask=latent.get("noise_mask"), disable_pbar=True, seed=0,
    )  # fmt: skip
    stock = comparison.contenders[0]
    results = [
        Result(
            e.name, e.times.ms / 1e3, stock.times.ms / e.times.ms, e.peak_mb,
            measure.relative_error(e.x, stock.x), e.ran,
        )
        for e in comparison.contenders
    ]  # fmt: skip
    family, shape = type(model.model.model_config).__name__, "x".join(map(str, samples.shape))
    title = f"{family}, latent {shape}, cfg {cfg:g}, median of {steps} steps on {device.name}"
    notes = (note for patch in patches for note in _notes(patch.run.report()))
    return Outcome(title, results, comparison.left_out, list(dict.fromkeys(notes)))
