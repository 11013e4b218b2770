"""The comparison, on a few real sampling steps of each setting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.utils
from comfy.patcher_extension import WrappersMP

from ..measure.candidates import Candidates, comfyui_nodes, label_of, plan_file_name, settings_to_try
from ..measure.meters import measured
from ..measure.results import Comparison
from ..measure.runner import LeftOut, Progress, Runner
from ..measure.trials import Generation
from ..patcher import device as devices
from ..patcher import settings, typed
from ..patcher.backends import BACKENDS
from ..patcher.errors import InputError
from ..patcher.hosts.progress_bar import OnStep
from ..patcher.report import wrapped
from ..patcher.route import DOWNCAST, STOCK
from ..patcher.settings import Settings
from . import advice, plans
from .model import ModelPatch, patch_of, with_wrappers
from .names import BENCHMARK, MODEL
from .widgets import naming

_COLUMNS = ("setting", "seconds", "speed-up", "peak MB", "PSNR", "audio", "difference", "calls", "note")
_HELD_BACK = ("fast_steps", "sparse_share", "exact_layers", "exact_tokens")
_GUIDE = (
    "PSNR is against stock. In pictures, a difference above about 40 dB is hard to see. difference is the relative "
    "distance: in latents, up to 1.0e-03 is not visible, 1.0e-02 changes fine detail, and 1.0e-01 is another picture."
)


@dataclass
class Sampler:
    """Samples the user's latent with Euler steps. Clones share their weights, so the model loads once."""

    model: Any
    positive: Any
    negative: Any
    latent: dict[str, Any]
    steps: int
    cfg: float
    vae: Any = None

    def __post_init__(self) -> None:
        ratios = {key: value for key, value in self.latent.items() if key.startswith("downscale_ratio_")}
        self.samples = comfy.sample.fix_empty_latent_channels(self.model, self.latent["samples"], **ratios)
        self.own = patch_of(self.model)

    def _sample(self, model: Any, seed: int, steps: int, on_step: OnStep) -> Any:
        return comfy.sample.sample_custom(
            model=model,
            noise=comfy.sample.prepare_noise(self.samples, seed, self.latent.get("batch_index")),
            cfg=self.cfg,
            sampler=comfy.samplers.sampler_object("euler"),
            sigmas=comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps),
            positive=self.positive,
            negative=self.negative,
            latent_image=self.samples,
            noise_mask=self.latent.get("noise_mask"),
            callback=lambda step, *_: on_step(step + 1, steps),
            disable_pbar=True,
            seed=seed,
        )

    def _output(self, samples: Any) -> dict[str, Any]:
        """Audio stays a latent."""
        video, *audio = samples.unbind() if getattr(samples, "is_nested", False) else [samples]
        frames = video if self.vae is None else self.vae.decode(video)
        return {"frames": frames, "audio": audio[0].flatten(1, -2) if audio else None}

    def __call__(self, chosen: Settings | None, seed: int, on_step: OnStep, steps: int | None) -> Generation:
        is_own = self.own is not None and chosen is self.own.router.settings
        patch = ModelPatch(chosen, BENCHMARK, self.own.widgets if self.own and is_own else None) if chosen else None
        figures = []

        def timed(executor: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Once the model is loaded."""
            out, *own = measured(partial(executor, *args, **kwargs), self.model.load_device, watch_cpu=bool(steps))
            figures.extend(own)
            return out

        model = with_wrappers(self.model, patch.wrappers() if patch else {})
        model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, timed)
        samples, (seconds, peak) = self._sample(model, seed, steps or self.steps, on_step), figures
        report = patch.run.report() if patch else None
        if chosen and report and not (self.own and chosen.backends == self.own.router.settings.backends):
            # Stock must not be timed again under another name.
            if not report.calls:
                raise LeftOut("no attention call reached it, so it would run just what stock runs")
            if chosen.backends and (reason := report.why_unused(chosen.backends[0])):
                raise LeftOut(". ".join([reason, *report.notes[-1:]]))
        output = None if steps else self._output(samples)
        return Generation(output, seconds or 0.0, report, patch.router.plan if patch else None, peak_mb=peak)


@dataclass
class BenchmarkOptions:
    """The widgets that say which settings to try."""

    precision: str
    backends: str = ""
    error_budget: float = settings.DEFAULT_ERROR_BUDGET
    dense_first_step: bool = False
    budgets: str = ""
    min_psnr: float = 0.0

    def _budgets(self) -> list[float] | None:
        """None leaves them to the search."""
        with naming(BENCHMARK, "budgets"):
            try:
                given = typed.budgets(self.budgets, in_percent=False)
            except ValueError as error:
                raise InputError(str(error)) from None
        if self.precision == "exact" and (given or self.min_psnr):
            raise InputError(f"{BENCHMARK}, precision: exact has no error budget to vary. Set it to sparse or fast.")
        return given or (None if self.min_psnr else [self.error_budget])

    def candidates(self, device: devices.Device, own: Settings | None, left_out: dict[str, str]) -> Candidates:
        """`auto` and the named backends at each budget, beside each backend's own row. It adds to `left_out`.

        Each keeps the steps, layers and tokens that the user's `own` nodes hold back.
        """
        held_back = {name: getattr(own, name) for name in _HELD_BACK} if own else {}
        with naming(BENCHMARK, "backends"):
            words = filter(str.strip, self.backends.split(","))
            named = [name for word in words for name in settings.backend_names([word])]
        everyday = [*(name for name, backend in BACKENDS.items() if backend.automatic), DOWNCAST]
        usable = []
        for name in dict.fromkeys(named if self.backends.strip() else everyday):
            if name in BACKENDS and (reason := next(BACKENDS[name].device_refusals(device), "")):
                left_out[name] = reason
            elif settings.is_approximate(name) and self.precision == "exact":
                left_out[name] = "it is approximate, so it needs precision fast"
            elif name != STOCK:
                usable.append(name)
        found, budgets = Candidates(), self._budgets()
        for name in ("auto", *usable):  # in a list, auto is auto whatever ATTNSWITCH_BACKEND says
            is_sparse_kernel = name in BACKENDS and BACKENDS[name].sparse
            precision = self.precision if is_sparse_kernel else "fast" if settings.is_approximate(name) else "exact"
            found.add(settings.parse([name], precision, error_budget=self.error_budget, **held_back))
        if self.precision != "exact":
            searched = (name for name in usable if name in named and name != DOWNCAST)
            approximate = settings_to_try(
                [[name] for name in ("auto", *searched)],
                budgets,
                search=bool(self.min_psnr),
                dense_first_step=self.dense_first_step,
                precision=self.precision,
                **held_back,
            )
            found = Candidates(found.fixed | approximate.fixed, approximate.searched)
        return found


def compare(sampler: Sampler, request: BenchmarkOptions) -> Comparison:
    device, bar = devices.describe(sampler.model.load_device), comfy.utils.ProgressBar(1000)
    result = Comparison([0], request.min_psnr or None, advice.wording({BENCHMARK: {}}))
    family, shape = type(sampler.model.model.model_config).__name__, "x".join(map(str, sampler.samples.shape))
    result.title = f"{family}, latent {shape}, cfg {sampler.cfg:g}, {sampler.steps} steps on {device.name}"
    own = sampler.own.router.settings if sampler.own else None
    candidates = request.candidates(device, own, result.left_out)
    if own:
        candidates.fixed = {f"your nodes: {label_of(own)}": own, **candidates.fixed}

    def show(progress: Progress) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(round(1000 * progress.share))

    return Runner(sampler, result, can_shorten=True, ssim=False, progress=show).run(candidates)


def _ways_to_keep(result: Comparison, save_plans: bool) -> list[str]:
    lines = []
    for trial in result.rows:
        if trial.settings and trial.plan:
            line = f"{trial.label}: {comfyui_nodes(trial.settings)}"
            if save_plans:
                name = plans.save(trial.plan, f"attnswitch_{plan_file_name(trial.label).removesuffix('.json')}")
                line += f". To pin its kernels, also set plan on {MODEL} to {name}"
            lines.append(wrapped(line, "  "))
    return ["", "To keep a row, put this before your sampler:", *lines] if lines else []


def text(result: Comparison, save_plans: bool) -> str:
    notes = dict.fromkeys([_GUIDE, *result.remarks(), *result.report_notes()])
    opening = [result.title, *map(wrapped, result.headline), "", result.table(_COLUMNS)]
    return "\n".join([*opening, *_ways_to_keep(result, save_plans), "", *map(wrapped, notes)])
