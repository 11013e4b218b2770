"""A way in for WanVideoWrapper, whose sampler calls the transformer itself and none of ComfyUI's wrappers."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from comfy_execution.progress import ProgressHandler, add_progress_handler
from comfy_execution.utils import get_executing_context
from torch import Tensor, nn

from ..patcher.reasons import Reason
from ..patcher.report import Report
from ..patcher.settings import Settings
from . import interception
from .attention import Attention, Kind, Stock
from .interception import Slot
from .model import ModelPatch, with_wrappers
from .names import WAN_WRAPPER
from .passes import Pass

_SHIFT = 5.0  # the default of the pack's sampler, which does not tell the model its own
_UNKNOWN_STEPS = 10_000  # at its first step the pack does not tell how many follow
# The modes that compute plain attention over all keys. The others trim keys or change the weights.
_MODES = {"sdpa": Kind.EXACT, **dict.fromkeys(("sageattn", "sageattn_compiled", "sageattn_3"), Kind.QUANTISED)}


def _percent_to_sigma(percent: float) -> float:
    left = 1 - percent
    return _SHIFT * left / (1 + (_SHIFT - 1) * left) + 5e-4  # the pack's timesteps may be rounded


def _in_comfyuis_terms(attention: Attention, mode: str) -> Attention:
    def function(
        q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, skip_output_reshape: bool = False, **_: Any
    ) -> Tensor:
        out = attention(*(x.transpose(1, 2) for x in (q, k, v)), attention_mode=mode)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

    return interception.routed(Stock(f"{mode} from WanVideoWrapper", _MODES[mode], function), function)


@functools.cache
def _slots(attention: Attention) -> list[Slot]:
    """Each of the pack's modules that has imported its one attention function."""
    by_mode = {mode: _in_comfyuis_terms(attention, mode) for mode in _MODES}

    def routed(q: Tensor, k: Tensor, v: Tensor, *more: Any, attention_mode: str = "sdpa", **options: Any) -> Tensor:
        if more or attention_mode not in by_mode or options.get("attn_mask") is not None:
            return attention(q, k, v, *more, attention_mode=attention_mode, **options)
        heads_first = (x.to(q.dtype).transpose(1, 2) for x in (q, k, v))
        return by_mode[attention_mode](*heads_first, q.shape[2], skip_reshape=True).unflatten(2, (q.shape[2], -1))

    holders = (m for m in list(sys.modules.values()) if getattr(m, "__dict__", {}).get("attention") is attention)
    return [Slot(module, "attention", routed) for module in holders]


class _AfterNode(ProgressHandler):
    """The last step cannot end a run: context windows repeat it, and some models sample in a loop."""

    def __init__(self, action: Callable[[], object]) -> None:
        super().__init__("attnswitch")
        self._action = action

    def finish_handler(self, *node: Any) -> None:
        self.disable()
        self._action()


class WanWrapperPatch(ModelPatch):
    def __init__(self, settings: Settings, compiled: bool) -> None:
        super().__init__(settings, WAN_WRAPPER)
        self._compiled = compiled
        self._sampler: Any = self  # the prompt and node that ran it last; none yet

    @torch.compiler.disable
    def enter_pass(self, model: nn.Module, given: dict[str, Any]) -> Callable[..., Any]:
        """Starts routing one forward pass, and gives the `__exit__` that ends it."""
        if (sampler := get_executing_context()) != self._sampler:
            self._sampler = sampler
            self.begin(model, self._compiled)
            add_progress_handler(_AfterNode(self.run.end))
        self._follow(given)
        attention = getattr(sys.modules.get(type(model).__module__), "attention", None)
        slots = _slots(attention) if callable(attention) else []
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.run.naming_the_node())
            stack.enter_context(self.router.sampling())
            stack.enter_context(self.routing(Pass(self.run, "model", bool(given.get("is_uncond"))), model, slots))
            return torch.compiler.disable(stack.pop_all().__exit__)

    def _follow(self, given: dict[str, Any]) -> None:
        if (step := given.get("current_step")) is None:
            self.steps.follow(given.get("t"), None, None)
        elif not self.router.settings.fast:
            self.router.set_step(step)
        else:
            share = given.get("current_step_percentage")
            steps = step + 1 if given.get("last_step") else round(step / share) if share else _UNKNOWN_STEPS
            self.steps.set(step, steps, float(given["t"].max()) / 1000, _percent_to_sigma)

    def report_on(self, samples: Any) -> tuple[str, Report | None]:
        """Of the latest run: the pack's sampler does not show its result to the patch."""
        if not self.run.passes:
            return super().report_on(samples)
        report = self.run.report()
        if report.not_reached or not report.calls:
            report.notes.append(Reason("wrapper_mode"))
        return str(report), report


def _routed_transformer(transformer: nn.Module, patch: WanWrapperPatch) -> nn.Module:
    """An object that shares all of the transformer's state, on which the pack's sampler sets much."""
    kind = getattr(transformer, "attnswitch_original_class", type(transformer))

    @torch.compiler.disable(recursive=False)  # the pack may compile the whole transformer
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        leave = patch.enter_pass(self, kwargs)
        try:
            out = kind.__call__(self, *args, **kwargs)
        except BaseException as error:
            leave(type(error), error, error.__traceback__)
            raise
        leave(None, None, None)
        return out

    members = {"__call__": call, "__module__": kind.__module__, "attnswitch_original_class": kind}
    twin: nn.Module = object.__new__(type(kind.__name__, (kind,), members))
    object.__setattr__(twin, "__dict__", vars(transformer))
    return twin


def patch_model(model: Any, settings: Settings) -> Any:
    """A clone with a transformer object of its own, so that other branches from the same loader stay stock."""
    patch = WanWrapperPatch(settings, bool(getattr(model.model, "pipeline", {}).get("compile_args")))
    clone = with_wrappers(model, {WrappersMP.OUTER_SAMPLE: patch})  # the sampler ignores it; the report finds it there
    clone.model = owner = copy.copy(model.model)
    owner._modules = {**owner._modules, "diffusion_model": _routed_transformer(owner.diffusion_model, patch)}
    return clone
