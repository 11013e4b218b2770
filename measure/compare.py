"""`compare`: a comparison whose settings are applied by patching a pipeline or a module."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..patcher import ops, patching, settings
from ..patcher.errors import InputError
from ..patcher.hosts import discovery, progress_bar
from ..patcher.hosts.progress_bar import OnStep
from ..patcher.routing.router import Observer, Router
from ..patcher.settings import BackendArg, Settings
from .candidates import Candidates, settings_to_try
from .meters import measured
from .results import DEFAULT_FPS, DEFAULT_SAMPLE_RATE, Comparison
from .runner import Progress, Runner
from .trials import Generation

_DEFAULT_BUDGETS = (0.05, 0.1, 0.2)
_FPS = {"Wan": 16, "CogVideoX": 8, "Mochi": 30, "Hunyuan|SkyReels|LTX|Kandinsky5": 24, "AnimateDiff|Latte": 8}


class Patched:
    """Runs work on stock attention, or with the target patched. It is left with no patch in between."""

    def __init__(self, target: Any, hide_bar: bool = False) -> None:
        self.target, self._hide_bar = target, hide_bar
        self._routers: list[Router] = []  # each keeps its choices from seed to seed

    @contextlib.contextmanager
    def _applied(self, chosen: Settings, observer: Observer | None) -> Iterator[patching.Handle]:
        if (router := next((router for router in self._routers if router.settings is chosen), None)) is None:
            self._routers.append(router := Router(chosen))
        router.token = ops.CURRENT  # so that one compiled graph serves every setting
        router.compiled, router.observer = any(other.compiled for other in self._routers), observer
        router.reset()
        with ops.current(router), patching.Handle(router, discovery.models(self.target), self.target) as handle:
            yield handle

    def run(
        self,
        work: Callable[[], Any],
        chosen: Settings | None,
        on_step: OnStep,
        *,
        watch_cpu: bool = False,
        observer: Observer | None = None,
    ) -> Generation:
        with (
            progress_bar.on_steps(self.target, on_step, self._hide_bar),
            self._applied(chosen, observer) if chosen else contextlib.nullcontext() as handle,
        ):
            output, seconds, peak = measured(work, device_of(self.target), watch_cpu)
            report, plan = (handle.report(), handle.plan) if handle else (None, None)
            return Generation(output, seconds, report, plan, peak_mb=peak)


def device_of(target: Any) -> torch.device:
    if (device := getattr(target, "_execution_device", None)) is not None:
        return device
    weights = (weight for model in discovery.models(target).values() for weight in model.parameters())
    return next((weight.device for weight in weights if not (weight.is_cpu or weight.is_meta)), torch.device("cpu"))


def frame_rate(target: Any) -> float:
    """A video pipeline's own: the default of its argument, or else what its family was trained on."""
    if isinstance(fps := getattr(target, "fps", None), (int, float)):
        return fps
    parameters = inspect.signature(target.__call__).parameters if callable(target) else {}
    for name in ("frame_rate", "fps"):
        if name in parameters and isinstance(parameters[name].default, (int, float)):
            return parameters[name].default
    if getattr(getattr(target, "config", None), "expand_timesteps", False):  # Wan 2.2's 5B model
        return 24
    if getattr(getattr(getattr(target, "transformer", None), "config", None), "ofs_embed_dim", None) is not None:
        return 16
    return next((fps for family, fps in _FPS.items() if re.match(family, type(target).__name__)), DEFAULT_FPS)


def sample_rate(target: Any) -> int:
    """Of the audio that a pipeline makes, from the last of its models that says."""
    for name in ("vocoder", "audio_vae", "vae"):
        config = getattr(getattr(target, name, None), "config", None)
        if rate := getattr(config, "output_sampling_rate", None) or getattr(config, "sampling_rate", None):
            return rate
    return DEFAULT_SAMPLE_RATE


@contextlib.contextmanager
def prepared(target: Any, candidates: Candidates) -> Iterator[None]:
    """Refuses settings that do not suit the target, and takes its own patch off until the end."""
    for chosen in candidates.every():
        patching.prepare(target, chosen)
    with patching.suspended(target):
        yield


def _silent(progress: Progress) -> None:
    pass


def _printer() -> Callable[[Progress], None]:
    shown = -1

    def show(progress: Progress) -> None:
        nonlocal shown
        if progress.done != shown:
            shown = progress.done
            print(progress, file=sys.stderr, flush=True)

    return show


def compare(
    target: Any,
    generate: Callable[[int], Any],
    budgets: Sequence[float] | None = None,
    seeds: Sequence[int] = (0,),
    min_psnr: float | None = None,
    *,
    backend: BackendArg = "auto",
    dense_first_step: bool = False,
    progress: bool | Callable[[Progress], None] = True,
    **options: Any,
) -> Comparison:
    """Run `generate(seed)` on stock attention, on `fast` precision and on sparse attention at each of `budgets`.

    `target` is what `patch` takes, and `backend` and `options` are `patch`'s too. It is left as it was found.
    `generate` returns a pipeline's output, pictures, frames or a tensor, with audio if it makes any. With `min_psnr`,
    in dB, `result.plan` is the winner among the settings that held it, and with no `budgets` one is searched for.
    `dense_first_step` also tries each sparse setting with its first step dense.
    """
    if not callable(generate):
        raise InputError("generate is not a function. Pass one that takes a seed and returns the result.")
    if unknown := sorted(options.keys() - inspect.signature(patching.patch).parameters.keys()):
        raise InputError(f"compare has no option {unknown[0]!r}. It takes its own and those of `attnswitch.patch`.")
    repeats_plan = options.get("plan") is not None and budgets is None and not min_psnr
    if not options.get("precision"):
        options["precision"] = settings.parse(plan=options["plan"]).precision if repeats_plan else "sparse"
    if budgets is None and not min_psnr and (base := settings.parse(backend, **options)).sparse:
        budgets = [base.error_budget] if repeats_plan or options.get("error_budget") else _DEFAULT_BUDGETS
    candidates = settings_to_try(
        [backend], budgets, search=bool(min_psnr), dense_first_step=dense_first_step, **options
    )
    patched = Patched(target)

    def run(chosen: Settings | None, seed: int, on_step: OnStep, steps: int | None) -> Generation:
        return patched.run(lambda: generate(seed), chosen, on_step)

    result = Comparison(seeds, min_psnr, title=type(target).__name__)  # type: ignore[arg-type]
    result.fps, result.sample_rate = frame_rate(target), sample_rate(target)
    runner = Runner(run, result, progress=progress if callable(progress) else _printer() if progress else _silent)
    with prepared(target, candidates):
        return runner.run(candidates)
