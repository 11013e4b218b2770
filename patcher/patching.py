"""`patch` and `unpatch`."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from . import settings
from .checks import self_test
from .context import is_autoencoder
from .errors import InputError
from .hosts import diffusers_sage, discovery, progress_bar, sdpa, steps
from .hosts.layer import Layer, layer_of
from .masks.lowering import forget_masks
from .plan import Plan
from .report import NOT_RUN, Report
from .route import STOCK
from .routing.router import Router
from .routing.schedule import unknown_layers
from .settings import BackendArg, PlanArg


class Handle:
    """A patch that is in place. As a context manager, it takes the patch off at the end."""

    def __init__(self, router: Router, models: dict[str, nn.Module], pipeline: Any = None) -> None:
        self.router = router
        self._models, self._pipeline = models, pipeline
        progress_bar.attach(pipeline, router)
        self._steps = steps.follow(router)
        self._steps.has_other_models = not (pipeline is None or isinstance(pipeline, nn.Module))
        self._layers: list[tuple[Layer, nn.Module]] = []
        for component, path, module in _attention_layers(models):
            if layer_of(module) is None:  # a shared module is found once for each owner
                self._layers.append((Layer(path, module, router, component), module))

    def report(self) -> Report:
        """What ran, on which backend and why, and what was not reached."""
        report = self.router.report()
        report.notes += self._steps.notes() + sdpa.replacement_notes()
        # A model that ran has parts that a job does not need, such as a VAE's encoder.
        used = {layer.component for layer, _ in self._layers if layer.ran}
        for layer, module in self._layers:
            if layer.ran and not layer.reached:
                report.not_reached[layer.name] = _why_not_reached(module)
            elif layer.component not in used and not self.router.compiled:
                report.not_reached[layer.name] = NOT_RUN
        if replaced := {layer.component or "the model": None for layer, _ in self._layers if layer.replaced}:
            report.notes.append(
                f"A later patch has replaced this one on {', '.join(replaced)}. Use that patch's handle for its calls."
            )
        if self._steps.has_other_models and any(layer.router for layer, _ in self._layers):
            report.not_reached |= self._added_models()
        return report

    def _added_models(self) -> dict[str, str]:
        """Names the pipeline's models that have no patch."""
        return {
            name: "it joined the pipeline after the patch; patch again to reach it"
            for name, model in discovery.models(self._pipeline).items()
            if not _layers_of(model) and discovery.has_attention_code(model)
        }

    def reset(self) -> None:
        """Count from zero again."""
        self.router.reset()
        self._steps.reset()

    def set_step(self, step: int, steps: int | None = None) -> None:
        """Say where a sampling loop of your own is: at `step`, from 0, of `steps`. Most loops need not."""
        self.router.set_step(step, steps)

    @property
    def plan(self) -> Plan:
        """The choices made so far."""
        return self.router.plan

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and the choices made so far, to pin with `patch(..., plan=path)`."""
        self.plan.save(path)

    def remove(self) -> None:
        """Take the patch off."""
        for layer, module in self._layers:
            layer.remove(module)
        if self._pipeline is not None:
            progress_bar.detach(self._pipeline, self.router)
        forget_masks()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _attention_layers(models: dict[str, nn.Module]) -> Iterator[tuple[str, str, nn.Module]]:
    """Yields the modules to patch, each after its component and its name."""
    for name, model in models.items():
        found = list(discovery.attention_modules(model, name))
        if not found and not name:  # nothing in its code says attention, so all of it is watched
            found = [("", model)]
        in_vae = set() if is_autoencoder(name) else discovery.autoencoder_parts(model)
        for path, module in found:
            yield "vae" if module in in_vae else name, path or type(module).__name__, module


def _why_not_reached(module: nn.Module) -> str:
    processor = getattr(module, "processor", None)
    if diffusers_sage.is_ring(processor):
        return "ring attention needs the log-sum-exp, so the call stays stock"
    if not discovery.has_attention_code(module):
        return "no attention was found in it"
    return f"{type(module if processor is None else processor).__name__} has attention of its own, which stays stock"


def patch(
    target: Any,
    backend: BackendArg = "auto",
    precision: str | None = None,
    plan: PlanArg = None,
    strict: bool = False,
    *,
    error_budget: float | None = None,
    fast_steps: tuple[int | None, int | None] | None = None,
    exact_steps: int | None = None,
    exact_last_steps: int | None = None,
    exact_layers: str | Sequence[str] | None = None,
    exact_tokens: Sequence[tuple[int | None, int | None]] | None = None,
) -> Handle:
    """Route the attention of a diffusers pipeline or any torch.nn.Module. An earlier patch is replaced.

    `backend` is "auto", a name, or names in order of preference; one that refuses a call falls down the
    chain unless `strict`. `plan` is a saved plan to pin, which also gives each argument that is left out.
    `precision` is "exact" by default. `"fast"` allows approximate kernels, in layers whose relative error is
    within `error_budget`. The first `exact_steps` and the last `exact_last_steps` steps stay dense. `fast_steps` says
    the same as a slice: `(1, -1)` leaves out one step at each end.
    `precision="sparse"` also skips the scores that matter least, at half the budget in the first fifth of the steps.
    Layers that match the names or glob patterns in `exact_layers` stay exact. The (start, stop) ranges in
    `exact_tokens` stay dense, as queries and as keys.
    """
    chosen = settings.parse(
        backend,
        precision,
        plan,
        strict,
        error_budget=error_budget,
        fast_steps=fast_steps,
        exact_steps=exact_steps,
        exact_last_steps=exact_last_steps,
        exact_layers=exact_layers,
        exact_tokens=exact_tokens,
    )
    prepare(target, chosen)
    for layer, _ in _layers_of(target):
        layer.replaced = True
    unpatch(target)
    return Handle(Router(chosen), discovery.models(target), target)


def prepare(target: Any, chosen: settings.Settings) -> None:
    """Refuses settings that do not suit the target, and starts the self-tests of the kernels that they need."""
    models = discovery.models(target)
    if chosen.exact_layers and (reason := unknown_layers(chosen, [name for _, name, _ in _attention_layers(models)])):
        raise InputError(reason)
    if torch.cuda.device_count() and chosen.backends[:1] != (STOCK,):
        self_test.prepare(_likely_gpu(models.values()), chosen.fast, chosen.sparse)


def _likely_gpu(models: Iterable[nn.Module]) -> torch.device:
    """The GPU that holds the models, or else the one that they would be moved to."""
    held = (weight.device for model in models for weight in model.parameters() if weight.is_cuda)
    return next(held, None) or torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def _layers_of(target: Any) -> list[tuple[Layer, nn.Module]]:
    modules = (module for model in discovery.models(target).values() for module in model.modules())
    return [(layer, module) for module in modules if (layer := layer_of(module))]


def unpatch(target: Any) -> None:
    """Take any patch off a pipeline or module. Safe to call on one that has none."""
    for layer, module in _layers_of(target):
        layer.remove(module)
    progress_bar.detach(target)
    forget_masks()


@contextlib.contextmanager
def suspended(target: Any) -> Iterator[None]:
    """Takes any patch off for a while. Its handle goes on working afterwards."""
    held = [(layer, module, layer.router) for layer, module in _layers_of(target)]
    hooks = [(owner, vars(owner).get("progress_bar")) for owner in progress_bar.owners(target)]
    unpatch(target)
    try:
        yield
    finally:
        for layer, module, router in held:
            if router is not None:
                Layer.__init__(layer, layer.name, module, router, layer.component)
        for owner, hook in hooks:
            if hook is not None:
                owner.progress_bar = hook
