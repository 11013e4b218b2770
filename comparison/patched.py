"""`compare`: a comparison whose settings are applied by patching a pipeline or a module."""

import contextlib
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..patcher import ops, patching, settings, timing
from ..patcher.errors import InputError
from ..patcher.hosts import discovery, progress_bar
from ..patcher.hosts.progress_bar import OnStep
from ..patcher.routing.router import Router
from ..patcher.settings import BackendArg, Settings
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
    def applied(self, chosen: Settings) -> Iterator[patching.Handle]:
        router = self._routers.get(id(chosen)) or self._routers.setdefault(id(chosen), Router(chosen))
        router.token = ops.CURRENT  # so that one compiled graph serves every setting
        router.compiled = any(other.compiled for other in self._routers.values())
        router.reset()
        with ops.current(router), patching.Handle(router, discovery.models(self.target), self.target) as handle:
            yield handle

    def __call__(self, chosen: Settings | None, seed: int, on_step: OnStep) -> Sample:
        outputs: list[Any] = []
        with (
            progress_bar.watching(self.target, on_step),
            self.applied(chosen) if chosen else contextlib.nullcontext() as handle,
        ):
            seconds = timing.seconds(lambda: outputs.append(self.job(seed)), device_of(self.target))
            return Sample(outputs[0], seconds, handle.report(), handle.plan) if handle else Sample(outputs[0], seconds)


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


def without_sparse(chosen: Settings, error_budget: float | None = None) -> dict[str, Settings]:
    """The `fast` setting to put beside a sparse one, so that a gain is credited to the right one."""
    fast = replace(chosen, sparse=False, exact_tokens=(), error_budget=error_budget or settings.DEFAULT_ERROR_BUDGET)
    return {label_of(fast): fast}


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
    if options.get("precision") is None and (options.get("plan") is None or budgets is not None or min_psnr):
        options["precision"] = "sparse"
    (base,) = labelled([backend], None, **options).values()
    left_open = base.sparse and budgets is None and options.get("error_budget") is None and base.plan is None
    searched = base if base.sparse and budgets is None and min_psnr else None
    candidates = {} if searched else labelled([backend], _DEFAULT_BUDGETS if left_open else budgets, **options)
    if base.sparse:
        no_budgets = isinstance(budgets, (list, tuple)) and not budgets
        candidates = without_sparse(base, options.get("error_budget")) | ({} if no_budgets else candidates)
    show = progress if callable(progress) else _printer() if progress else None
    with prepared(target, [base]):
        result = compare_settings(
            Patched(target, generate), candidates, seeds, min_psnr=min_psnr, search=searched, progress=show
        )
    result.title, result.fps = type(target).__name__, frame_rate(target)
    return result
