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

from ..patcher.hosts import stack
from ..patcher.hosts.swapping import Slot
from ..patcher.report import Report
from ..patcher.settings import Settings
from . import interception
from .attention import Attention, ComfyAttention, Exactness
from .model import ModelPatch, with_wrappers
from .names import WAN_WRAPPER
from .passes import Pass
from .steps import OWN_STEPS

# The modes that compute plain attention over all keys. The others trim keys or change the weights.
_MODES = {
    "sdpa": Exactness.EXACT,
    **dict.fromkeys(("sageattn", "sageattn_compiled", "sageattn_3"), Exactness.QUANTISED),
}


def _whole_schedule() -> Tensor | None:
    """The timesteps of both samplers of a pair. The pack's sampler keeps them, and does not pass them on."""
    for frame in stack.frames():
        if "sample_scheduler" in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            return getattr(stack.variables(frame).get("sample_scheduler"), "all_timesteps", None)
    return None


def _in_comfyuis_terms(attention: Attention, mode: str) -> Attention:
    def function(
        q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, skip_output_reshape: bool = False, **_: Any
    ) -> Tensor:
        out = attention(*(x.transpose(1, 2) for x in (q, k, v)), attention_mode=mode)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

    return interception.routed(ComfyAttention(f"{mode} from WanVideoWrapper", _MODES[mode], function), function)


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
    def __init__(self, settings: Settings, widgets: Any, compiled: bool) -> None:
        super().__init__(settings, WAN_WRAPPER, widgets)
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
        with contextlib.ExitStack() as entered:
            entered.enter_context(self.run.naming_the_node())
            entered.enter_context(self.router.sampling())
            entered.enter_context(self.routing(Pass(self.run, "model", bool(given.get("is_uncond"))), model, slots))
            return torch.compiler.disable(entered.pop_all().__exit__)

    def _follow(self, given: dict[str, Any]) -> None:
        run, schedule, step = self.router.steps.run, _whole_schedule(), given.get("current_step")
        if schedule is not None and given.get("t") is not None:
            gaps = (torch.as_tensor(schedule).cpu() - float(given["t"].max())).abs()
            run.move_to(int(gaps.argmin()), len(gaps))
        elif step is not None:  # the sampler's own steps, whose number it tells from the second on
            share = given.get("current_step_percentage")
            run.move_to(step, step + 1 if given.get("last_step") else round(step / share) if share else None)
            self.router.note(OWN_STEPS)

    def report_on(self, samples: Any) -> tuple[str, Report | None]:
        """Of the latest run: the pack's sampler does not show its result to the patch."""
        if not self.run.passes:
            return super().report_on(samples)
        report = self.run.report()
        if report.not_reached or not report.calls:
            report.notes.append("To route all calls, set attention_mode to sageattn or sdpa on WanVideo Model Loader.")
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


def patch_model(model: Any, settings: Settings, widgets: Any) -> Any:
    """A clone with a transformer object of its own, so that other branches from the same loader stay stock."""
    patch = WanWrapperPatch(settings, widgets, bool(getattr(model.model, "pipeline", {}).get("compile_args")))
    clone = with_wrappers(model, {WrappersMP.OUTER_SAMPLE: patch})  # the sampler ignores it; the report finds it there
    clone.model = owner = copy.copy(model.model)
    owner._modules = {**owner._modules, "diffusion_model": _routed_transformer(owner.diffusion_model, patch)}
    return clone
