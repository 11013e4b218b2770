"""Tells the fast mode's guard which denoising step a diffusers pipeline is on."""

import weakref
from typing import Any

import torch
from torch import nn

from ..router import Router


class StepClock:
    """A forward pre-hook for the denoiser."""

    def __init__(self, pipeline: Any, router: Router) -> None:
        self._pipeline = weakref.ref(pipeline)
        self.router = router

    def __reduce__(self) -> tuple[Any, ...]:
        return StepClock, (self.router, self.router)  # a copy has no pipeline, and so tells nothing

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        scheduler: Any = getattr(self._pipeline(), "scheduler", None)
        if hasattr(scheduler, "step_index"):
            first = getattr(scheduler, "begin_index", None) or 0  # image-to-image starts part of the way in
            self.router.guard.set_step(0 if scheduler.step_index is None else scheduler.step_index - first)
        elif scheduler is not None and (timestep := kwargs.get("timestep", args[1] if args[1:] else None)) is not None:
            now = float(torch.as_tensor(timestep).flatten()[0])
            self.router.guard.set_step(int((scheduler.timesteps > now).sum()))


def attach(pipeline: Any, models: dict[str, nn.Module], router: Router) -> None:
    for name, model in models.items():
        if name.startswith(("unet", "transformer")):
            model.register_forward_pre_hook(StepClock(pipeline, router), with_kwargs=True)


def detach(model: nn.Module, router: Router | None = None) -> None:
    """By search, since a copied model has the hook but not its handle."""
    for key, hook in list(model._forward_pre_hooks.items()):
        if isinstance(hook, StepClock) and router in (None, hook.router):
            del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]
