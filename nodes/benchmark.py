"""Real sampling steps on each backend, in turns within one run, so that the model loads once."""

import functools
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.utils
import torch
from torch import Tensor

from ..bench import measure
from ..patcher import device as devices
from ..patcher import settings, timing
from ..patcher.backends import BACKENDS
from ..patcher.errors import is_out_of_memory
from ..patcher.report import table
from ..patcher.routing.offers import DOWNCAST, STOCK
from . import runs
from .model import ModelPatch, with_forward

_UNTIMED_STEPS = 2  # one tunes and warms up, and one measures memory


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
            lines.append(f"  {', '.join(n for n, why in self.left_out.items() if why == reason)}: {reason}")
        return "\n".join(lines + (["", *self.notes] if self.notes else []))


def megabytes(result: Result) -> str:
    return "unknown" if result.peak_mb is None else f"{result.peak_mb:,.1f}"


def difference(result: Result) -> str:
    return f"{result.difference:.1e}" if result.difference else "0"


@dataclass
class _Entrant:
    name: str
    patch: ModelPatch | None  # None is stock, with nothing of ours in its way
    x: Any = None
    times: measure.Times = field(default_factory=lambda: measure.Times([]))
    peak_mb: float | None = None
    ran: str = "ComfyUI's own"


def _entrants(
    backends: str, fast: bool, budget: float, device: devices.Device
) -> tuple[list[_Entrant], dict[str, str]]:
    def entrant(name: str, backend: str, precision: str) -> _Entrant:
        # In a list, auto is auto whatever ATTNSWITCH_BACKEND says.
        return _Entrant(name, ModelPatch(settings.parse([backend], precision, error_budget=budget)))

    asked = [name for word in backends.split(",") if word.strip() for name in settings.backend_names([word])]
    everyday = [name for name, backend in BACKENDS.items() if backend.automatic]
    entrants, left_out = [_Entrant(STOCK, None), entrant("auto", "auto", "exact")], {}
    if fast:
        entrants.append(entrant("auto, fast", "auto", "fast"))
    for name in dict.fromkeys(asked if backends.strip() else [*everyday, DOWNCAST]):
        approximate = settings.is_approximate(name)
        if name in BACKENDS and (reason := next(BACKENDS[name].device_refusals(device), "")):
            left_out[name] = reason
        elif approximate and not fast:
            left_out[name] = "it is approximate, so it needs precision fast"
        elif name != STOCK:
            entrants.append(entrant(name, name, "fast" if approximate else "exact"))
    return entrants, left_out


class _Race:
    def __init__(self, entrants: list[_Entrant], left_out: dict[str, str], steps: int) -> None:
        self.entrants, self.left_out = entrants, left_out
        self._current: ModelPatch | None = None
        self._turns = steps + _UNTIMED_STEPS
        self._bar = comfy.utils.ProgressBar(len(entrants) * self._turns)

    def forward(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._current is None:
            return executor(*args, **kwargs)
        return self._current.forward(executor, *args, **kwargs)

    def sample(self, model: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], **unused: Any) -> Tensor:
        """A ComfyUI sampler function. Each entrant follows an Euler path of its own from the same noise."""

        def euler(entrant: _Entrant, start: Tensor, step: int) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            self._current = entrant.patch
            denoised = model(start, sigmas[step] * start.new_ones(len(start)), **extra_args)
            entrant.x = denoised + (start - denoised) * (sigmas[step + 1] / sigmas[step])

        for turn in range(self._turns):
            step = max(0, turn - _UNTIMED_STEPS)
            for entrant in self.entrants[:: -1 if turn % 2 else 1]:  # whoever goes second finds warmer caches
                work = functools.partial(euler, entrant, entrant.x if step else x, step)
                try:
                    self._take_turn(entrant, turn, work, x.device)
                except Exception as error:
                    if entrant.patch is None or not is_out_of_memory(error):
                        raise
                    self._drop(entrant, turn, "it ran out of memory")
                self._bar.update(1)
        return self.entrants[0].x

    def _take_turn(self, entrant: _Entrant, turn: int, work: Any, device: torch.device) -> None:
        if turn >= _UNTIMED_STEPS:
            entrant.times.samples.append(timing.seconds(work, device))
        elif turn:
            _, entrant.peak_mb = measure.with_peak_memory(work, device)
        else:
            work()
            if entrant.patch:
                router = entrant.patch.router
                report = router.report()
                entrant.ran = report.summary().rpartition(": ")[2]
                if router.settings.backends and (reason := runs.refusal(report, entrant.name)):
                    self._drop(entrant, turn, reason)

    def _drop(self, entrant: _Entrant, turn: int, reason: str) -> None:
        self.entrants = [other for other in self.entrants if other is not entrant]
        self.left_out[entrant.name] = reason
        self._bar.update(self._turns - turn - 1)


def run(
    model: Any, positive: Any, negative: Any, latent: dict[str, Any], steps: int, cfg: float, precision: str,
    backends: str = "", error_budget: float = settings.DEFAULT_ERROR_BUDGET,
) -> Outcome:  # fmt: skip
    device = devices.describe(model.load_device)
    race = _Race(*_entrants(backends, precision == "fast", error_budget, device), steps)
    patches = [entrant.patch for entrant in race.entrants if entrant.patch]  # with those that will drop out
    for patch in patches:
        patch.begin(model.model_options)
    ratios = {key: value for key, value in latent.items() if key.startswith("downscale_ratio_")}
    samples = comfy.sample.fix_empty_latent_channels(model, latent["samples"], **ratios)
    noise = comfy.sample.prepare_noise(samples, 0, latent.get("batch_index"))
    sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
    comfy.sample.sample_custom(
        with_forward(model, race.forward), noise, cfg, comfy.samplers.KSAMPLER(race.sample), sigmas,
        positive, negative, samples, noise_mask=latent.get("noise_mask"), disable_pbar=True, seed=0,
    )  # fmt: skip
    stock = race.entrants[0]
    results = [
        Result(
            e.name, e.times.ms / 1e3, stock.times.ms / e.times.ms, e.peak_mb,
            measure.relative_error(e.x, stock.x), e.ran,
        )
        for e in race.entrants
    ]  # fmt: skip
    family, shape = type(model.model.model_config).__name__, "x".join(map(str, samples.shape))
    title = f"{family}, latent {shape}, cfg {cfg:g}, median of {steps} steps on {device.name}"
    notes = (note for patch in patches for note in patch.router.report().notes)
    return Outcome(title, results, race.left_out, list(dict.fromkeys(notes)))
