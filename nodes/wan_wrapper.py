"""A way in for WanVideoWrapper, whose sampler calls the transformer itself and none of ComfyUI's wrappers."""

import contextlib
from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import WrappersMP
from comfy_execution.utils import get_executing_context

from ..patcher.report import Report
from ..patcher.settings import Settings
from . import watching
from .definitions import WAN_WRAPPER
from .model import ModelPatch, with_wrappers
from .passes import Pass

_SHIFT = 5.0  # the default of the pack's sampler, which does not tell the model its own


def _alias(original: Any, **members: Any) -> Any:
    """An object that shares all of the original's state, and has these members in its class."""
    kind = getattr(original, "attnswitch_original_class", type(original))
    alias: Any = object.__new__(type(kind.__name__, (kind,), {**members, "attnswitch_original_class": kind}))
    object.__setattr__(alias, "__dict__", vars(original))
    return alias


def _percent_done(timestep: Any) -> int:
    """By the noise level, which holds across a pair of samplers where the pack's own count starts again."""
    sigma = min(float(timestep.max()) / 1000, 1.0)
    return min(round(100 * (1 - sigma / (_SHIFT - (_SHIFT - 1) * sigma))), 99)


class WanWrapperPatch(ModelPatch):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, WAN_WRAPPER)
        self._sampler: Any = self  # the prompt and node that ran it last; none yet
        self._loop = contextlib.ExitStack()
        self._report: Report | None = None
        self._two_passes = False

    def transformer(self, forward: Callable[..., Any], model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Around one forward pass."""
        if (sampler := get_executing_context()) != self._sampler:
            self._sampler, self._report, self._two_passes = sampler, None, False
            self.begin({})
            self._loop = contextlib.ExitStack()
            self._loop.enter_context(self.router.sampling())
        if self.router.settings.fast and (timestep := kwargs.get("t")) is not None:
            self.router.set_step(_percent_done(timestep), 100)
        else:
            self.run.count_step(kwargs.get("t"))
        negative = bool(kwargs.get("is_uncond"))
        this = Pass(self.run, "model", negative)
        with self.run.naming_the_node(), self.routing(this, model, whole_model=True), contextlib.ExitStack() as stack:
            if self._compiled:  # the pack's default attention is torch's, which compiled blocks show only to a mode
                stack.enter_context(watching.torch_calls(this.route_sdpa, self.run.miss))
            out = forward(model, *args, **kwargs)
        self._two_passes |= negative
        if kwargs.get("last_step") and negative == self._two_passes and self._report is None:
            self._loop.close()
            self._report = self.run.end()
        return out

    def report_on(self, samples: Any) -> str:
        """Of the latest run: the pack's sampler does not show its result to the patch."""
        if not self.run.passes:
            return super().report_on(samples)
        report = self.run.report() if self._report else self.run.end()
        if report.not_reached or not report.calls:
            report.notes.append("To route all calls, set attention_mode to sdpa or comfy on WanVideo Model Loader.")
        return str(report)


def patch_model(model: Any, settings: Settings) -> Any:
    """A clone whose transformer is an alias, so that other branches from the same loader stay stock."""
    patch, owner = WanWrapperPatch(settings), model.model
    transformer = owner._modules["diffusion_model"]
    call = type(transformer).__call__
    alias = _alias(transformer, __call__=lambda self, *args, **kwargs: patch.transformer(call, self, args, kwargs))
    clone = with_wrappers(model, {WrappersMP.OUTER_SAMPLE: patch})  # the sampler ignores it; the report finds it there
    clone.model = _alias(owner, diffusion_model=property(lambda self: alias))
    return clone
