"""`compare`: a comparison whose settings are applied by patching a pipeline or a module."""

import contextlib
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..patcher import ops, patching, settings, timing
from ..patcher.errors import InputError
from ..patcher.hosts import discovery, progress_bar
from ..patcher.hosts.progress_bar import OnStep
from ..patcher.routing.router import Observer, Router
from ..patcher.settings import BackendArg, Settings
from .memory import with_peak_memory
from .results import DEFAULT_FPS, Comparison
from .runner import Progress, compare_settings
from .trials import Sample, label_of

MOST_BUDGETS = 8
_DEFAULT_BUDGETS = (0.05, 0.1, 0.2)
_FPS = {"Wan": 16, "CogVideoX": 8, "Mochi": 30, "Hunyuan|SkyReels|LTX|Kandinsky5": 24, "AnimateDiff|Latte": 8}


class Patched:
    """Runs a job on stock attention, or with the target patched. It is left with no patch in between."""

    def __init__(self, target: Any, job: Callable[[int], Any]) -> None:
        self.target, self.job = target, job
        self._routers: dict[int, Router] = {}  # by their settings' id; each keeps its choices from seed to seed

    @contextlib.contextmanager
    def applied(self, chosen: Settings, observer: Observer | None = None) -> Iterator[patching.Handle]:
        router = self._routers.get(id(chosen)) or self._routers.setdefault(id(chosen), Router(chosen))
        router.token = ops.CURRENT  # so that one compiled graph serves every setting
        router.compiled = any(other.compiled for other in self._routers.values())
        router.reset()
        router.observer, pipeline = observer, None if observer else self.target  # an observer tells the steps itself
        with ops.current(router), patching.Handle(router, discovery.models(self.target), pipeline) as handle:
            yield handle

    def __call__(self, chosen: Settings | None, seed: int, on_step: OnStep) -> Sample:
        outputs: list[Any] = []
        device = device_of(self.target)
        timed = partial(timing.seconds, lambda: outputs.append(self.job(seed)), device)
        with (
            progress_bar.on_steps(self.target, on_step),
            self.applied(chosen) if chosen else contextlib.nullcontext() as handle,
        ):
            # A CPU's memory cannot be watched without slowing it.
            seconds, peak = (timed(), None) if device.type == "cpu" else with_peak_memory(timed, device)
            sample = Sample(outputs[0], seconds, peak_mb=peak)
            return sample._replace(report=handle.report(), plan=handle.plan) if handle else sample


def device_of(target: Any) -> torch.device:
    if (device := getattr(target, "_execution_device", None)) is not None:
        return device
    weights = (weight for model in discovery.models(target).values() for weight in model.parameters())
    return next((weight.device for weight in weights if not (weight.is_cpu or weight.is_meta)), torch.device("cpu"))


def frame_rate(target: Any) -> float:
    """A video pipeline's own: the default of its argument, or else what its family was trained on."""
    parameters = inspect.signature(target.__call__).parameters if callable(target) else {}
    for name in ("frame_rate", "fps"):
        if name in parameters and isinstance(parameters[name].default, (int, float)):
            return parameters[name].default
    if getattr(getattr(target, "config", None), "expand_timesteps", False):  # Wan 2.2's 5B model
        return 24
    if getattr(getattr(getattr(target, "transformer", None), "config", None), "ofs_embed_dim", None) is not None:
        return 16
    return next((fps for family, fps in _FPS.items() if re.match(family, type(target).__name__)), DEFAULT_FPS)


def labelled(backends: Sequence[BackendArg], budgets: Iterable[float] | None, **options: Any) -> dict[str, Settings]:
    """Each backend at each error budget, or at the one in `options`, which are `patch`'s."""
    if budgets is not None and (isinstance(budgets, str) or not isinstance(budgets, Iterable)):
        raise InputError(f"budgets is {budgets!r:.60}. Pass a list of relative errors, like [0.05, 0.1, 0.2].")
    given = [] if budgets is None else list(itertools.islice(budgets, MOST_BUDGETS + 1))
    if len(given) > MOST_BUDGETS:
        raise InputError(f"Too many error budgets were given. Give up to {MOST_BUDGETS}.")
    each = [options | {"error_budget": budget} for budget in given] or [options]
    found = [settings.parse(backend, **own) for backend in backends for own in each]
    if len(set(given)) > 1 and not found[0].fast:
        raise InputError("Exact precision has no error budget to vary. Choose fast or sparse precision.")
    return {label_of(chosen): chosen for chosen in found}


def to_choose_from(
    backends: Sequence[BackendArg], budgets: Iterable[float] | None, **options: Any
) -> tuple[dict[str, Settings], Settings | None]:
    """The settings to run, and with no budgets, the sparse one whose budget is to be searched for.

    `fast` stands beside the sparse ones, so that a gain is credited to the right one.
    """
    options["precision"] = options.get("precision") or "sparse"
    base, *_ = every = [*labelled(backends, None, **options).values()]
    if not base.sparse:
        return labelled(backends, budgets, **options), None
    budget = options.get("error_budget") or settings.DEFAULT_ERROR_BUDGET
    fast = (replace(chosen, sparse=False, exact_tokens=(), error_budget=budget) for chosen in every)
    sparse = (
        {}
        if budgets is None or (isinstance(budgets, Sized) and not len(budgets))
        else labelled(backends, budgets, **options)
    )
    return {label_of(chosen): chosen for chosen in fast} | sparse, base if budgets is None else None


@contextlib.contextmanager
def prepared(target: Any, candidates: Iterable[Settings]) -> Iterator[None]:
    """Refuses settings that do not suit the target, and takes its own patch off until the end."""
    for chosen in candidates:
        patching.prepare(target, chosen)
    with patching.suspended(target):
        yield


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
    progress: bool | Callable[[Progress], None] = True,
    **options: Any,
) -> Comparison:
    """Run `generate(seed)` on stock attention, on `fast` precision and on sparse attention at each of `budgets`.

    `target` is what `patch` takes, and `backend` and `options` are `patch`'s too. It is left as it was found.
    `generate` returns a pipeline's output, pictures, frames or a tensor. With `min_psnr`, in dB, `result.plan` is
    the fastest setting that held it, and with no `budgets` that setting is searched for.
    """
    if not callable(generate):
        raise InputError("generate is not a function. Pass one that takes a seed and returns the result.")
    if unknown := sorted(options.keys() - inspect.signature(patching.patch).parameters.keys()):
        raise InputError(f"compare has no option {unknown[0]!r}. It takes its own and those of `attnswitch.patch`.")
    if options.get("plan") is not None and budgets is None and not min_psnr:
        options["precision"] = options.get("precision") or settings.parse(plan=options["plan"]).precision
    candidates, searched = to_choose_from([backend], budgets, **options)
    if searched and not min_psnr:
        left_open = options.get("error_budget") is None and searched.plan is None
        candidates, searched = to_choose_from(
            [backend], _DEFAULT_BUDGETS if left_open else [searched.error_budget], **options
        )
    show = progress if callable(progress) else _printer() if progress else None
    with prepared(target, [*candidates.values(), *filter(None, [searched])]):
        result = compare_settings(
            Patched(target, generate), candidates, seeds, min_psnr=min_psnr, search=searched, progress=show
        )
    result.title, result.fps = type(target).__name__, frame_rate(target)
    return result
