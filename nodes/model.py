"""Routes a diffusion model's attention, through wrappers on a clone of its ModelPatcher."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ..patcher.checks.sampled import is_finite
from ..patcher.context import KeyRanges
from ..patcher.hosts.swapping import Slot
from ..patcher.report import Report
from ..patcher.routing.router import Router
from ..patcher.settings import Settings
from . import families, interception, kj_sage, watching
from .attention import HOOK
from .passes import Pass
from .runs import NodeRun
from .steps import SamplerSteps

KEY = "attnswitch"
_KINDS = (WrappersMP.OUTER_SAMPLE, WrappersMP.SAMPLER_SAMPLE, WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL)
_REMEMBERED_RUNS = 64


def _fingerprint(samples: Any) -> list[float]:
    """Survives the sampler's last move, cast to half precision and unpacking of audio from video."""
    parts = samples.unbind() if getattr(samples, "is_nested", False) else [samples]
    flat = torch.cat([part[:1].flatten() for part in parts])
    return flat[:: len(flat) // 509 + 1].half().nan_to_num().tolist()


class ModelPatch:
    """Holds no model between runs, so it keeps no weights alive."""

    def __init__(self, settings: Settings, node: str, widgets: Any = None) -> None:
        self.router, self.node = Router(settings), node
        self.widgets = widgets or {node: {}}  # of the nodes that made it, for a later node to build on
        self.run = NodeRun(self.router, node, widgets=self.widgets)
        self.steps = SamplerSteps(self.router)
        self._patches_slots: list[Slot] = []
        self._reports: deque[tuple[list[float], Report]] = deque(maxlen=_REMEMBERED_RUNS)

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        return {
            WrappersMP.OUTER_SAMPLE: self,
            WrappersMP.SAMPLER_SAMPLE: self.sample,
            WrappersMP.CALC_COND_BATCH: self.step,
            WrappersMP.APPLY_MODEL: self.forward,
        }

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Around one sampler's whole run."""
        guider = executor.class_obj
        self.begin(
            guider.model_patcher.model.diffusion_model,
            "torch_compile_kwargs" in guider.model_options,
            guider.model_patcher,
        )
        try:
            with self.run.naming_the_node():
                samples = executor(*args, **kwargs)
        except BaseException:
            self.run.end("stopped early")
            raise
        self._reports.appendleft((_fingerprint(samples), self.run.end()))
        return samples

    def begin(self, model: nn.Module, compiled: bool, patcher: Any = None) -> None:
        compiled = compiled or watching.is_compiled(model)
        self.run = NodeRun(self.router, self.node, widgets=self.widgets, model=model, compiled=compiled)
        self.steps = SamplerSteps(self.router)
        self.router.start_run()
        if self.router.settings.sparse:
            self.run.why_dense = families.sparse_training(model, patcher)

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Around the steps, once the model is loaded."""
        with self.router.sampling():
            return executor(*args, **kwargs)

    def step(self, executor: Any, model: Any, conds: Any, x: Any, sigma: Tensor, model_options: dict[str, Any]) -> Any:
        """Around the passes of one step. ControlNets run in here, before the model's own pass."""
        self.steps.follow(sigma, model_options.get("transformer_options", {}).get("sample_sigmas"), model)
        if "multigpu_clones" in model_options and any("control" in cond for side in conds for cond in side or ()):
            self.run.miss("ControlNet", "it runs in another thread when several GPUs share the work")
        with self.routing(Pass(self.run, "controlnet")):
            return executor(model, conds, x, sigma, model_options)

    def forward(
        self,
        executor: Any,
        x: Any,
        t: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Around one forward pass. Other overrides are read this late so that the order of nodes does not matter."""
        options, model = transformer_options or {}, executor.class_obj
        if not interception.is_handling():
            self.steps.follow(options.get("sigmas"), options.get("sample_sigmas"), model)
        denoiser, dense_keys = model.diffusion_model, cast(KeyRanges, ())
        if self.router.settings.sparse:
            dense_keys = families.text_and_audio(denoiser, c_crossattn, kwargs.get("minimax_payload", {}))
        if not self.run.passes:
            self._patches_slots = kj_sage.slots(denoiser)

        def run_pass() -> tuple[Tensor, set[str]]:
            this = Pass(self.run, "model", tuple(options.get("cond_or_uncond", ())), dense_keys)
            slots = itertools.chain(self._patches_slots, interception.override_slots(options.get(HOOK)))
            with self.routing(this, denoiser, slots):
                out = executor(x, t, c_concat, c_crossattn, control, this.watch_other_nodes(options), **kwargs)
            return out, this.kept_by

        return self._guarded(run_pass, x)

    def _guarded(self, run_pass: Callable[[], tuple[Tensor, set[str]]], x: Tensor) -> Tensor:
        """A call that another node keeps may free its inputs, so on NaN the whole pass is redone without that node."""
        out, kept_by = run_pass()
        if not self.run.misses or is_finite(out) or not is_finite(x):
            return out
        step = (self.router.steps.run.step or 0) + 1
        if kept_by:
            self.run.switched_off |= kept_by
            out, _ = run_pass()
        if is_finite(out):
            note = (
                f"{' or '.join(sorted(kept_by))} gave NaN at step {step}, which would have ruined the picture. That "
                "step was redone, and the rest of the run went on, without it. To save that time, bypass that node."
            )
        else:
            note = (
                f"The model gave NaN at step {step}, so the picture is ruined. "
                'If a node is named under "Not reached", bypass it and run again.'
            )
        self.router.note(note, warn=True)
        return out

    @contextlib.contextmanager
    def routing(self, this: Pass, model: nn.Module | None = None, slots: Iterable[Slot] = ()) -> Iterator[None]:
        """Routes this thread's calls. A run's first pass of `model` is also watched for attention that gets past."""
        run, first = self.run, not self.run.passes
        with contextlib.ExitStack() as stack:
            if not torch.is_grad_enabled():  # a recomputation for gradients would come too late to be intercepted
                stack.enter_context(interception.handled_by(this.route, slots))
                if (first or run.calls_torch) and not run.compiled:
                    stack.enter_context(watching.torch_calls(this.route_sdpa, run.miss))
                if first and model is not None and not run.compiled:
                    stack.enter_context(
                        watching.silent_modules(model, lambda: run.routed + run.misses, run.note_silent)
                    )
            yield
        if model is not None:
            run.passes += 1
            if first:
                run.require_calls()

    def report_on(self, samples: Any) -> tuple[str, Report | None]:
        """The text and the report of the run that made these samples, even if this model has run since."""
        if not self._reports:
            return "This model has not been sampled, so no attention call was reached. Connect it to the sampler.", None
        wanted, latest = _fingerprint(samples), self._reports[0][1]
        for mark, report in self._reports:
            if mark == wanted:
                return str(report), report
        return (
            "This latent did not come straight from a sampler that used this model.\n"
            f"The model's latest run, which may be from an earlier prompt:\n\n{latest}"
        ), latest


def with_wrappers(model: Any, wrappers: dict[str, Callable[..., Any]]) -> Any:
    """A clone that has these in place of any earlier patch's."""
    clone = model.clone()
    for kind in _KINDS:
        clone.remove_wrappers_with_key(kind, KEY)
        if kind in wrappers:
            clone.add_wrapper_with_key(kind, KEY, wrappers[kind])
    return clone


def patch_of(model: Any) -> ModelPatch | None:
    return next(iter(model.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY)), None)
