"""Routes a diffusion model's attention, through wrappers on a clone of its ModelPatcher."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ..patcher import ops
from ..patcher.report import Report
from ..patcher.routing.router import Router
from ..patcher.settings import Settings
from . import interception, steps, watching
from .attention import HOOK
from .overrides import Override
from .passes import Pass
from .runs import Run

KEY = "attnswitch"
_KINDS = (WrappersMP.OUTER_SAMPLE, WrappersMP.SAMPLER_SAMPLE, WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL)
_REMEMBERED_RUNS = 64
_UNDER_COMPILE = (
    "Under torch.compile, calls with a quantised kernel, full precision or another node's own code "
    "stay as they are, uncounted."
)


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
        self.run = Run(self.router, node, nodes=self.widgets)
        self._compiled = False
        self._place: tuple[int, int] | None = None
        self._override: Override | None = None
        self._reports: deque[tuple[list[float], Report]] = deque(maxlen=_REMEMBERED_RUNS)

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        return dict(zip(_KINDS, (self, self.sample, self.step, self.forward), strict=True))

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Around one sampler's whole run."""
        self.begin(executor.class_obj.model_options)
        try:
            with self.run.naming_the_node():
                samples = executor(*args, **kwargs)
        except BaseException:
            self.run.end("stopped early")
            raise
        self._reports.appendleft((_fingerprint(samples), self.run.end()))
        return samples

    def begin(self, model_options: dict[str, Any]) -> None:
        self.run, self._place = Run(self.router, self.node, nodes=self.widgets), None
        self._compiled = "torch_compile_kwargs" in model_options
        self.router.start_run()

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Around the steps, once the model is loaded."""
        with self.router.sampling():
            return executor(*args, **kwargs)

    def step(self, executor: Any, model: Any, conds: Any, x: Any, sigma: Tensor, model_options: dict[str, Any]) -> Any:
        """Around the passes of one step. ControlNets run in here, before the model's own pass."""
        self._set_step(model, {**model_options.get("transformer_options", {}), "sigmas": sigma})
        if "multigpu_clones" in model_options and any("control" in cond for side in conds for cond in side or ()):
            self.run.miss("ControlNet", "it runs in another thread when several GPUs share the work")
        with self.routing(Pass(self.run, "controlnet"), model.diffusion_model):
            return executor(model, conds, x, sigma, model_options)

    def forward(
        self, executor: Any, x: Any, t: Tensor, c_concat: Any = None, c_crossattn: Any = None,
        control: Any = None, transformer_options: dict[str, Any] | None = None, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """Around one forward pass. Other overrides are read this late so that the order of nodes does not matter."""
        options, model = dict(transformer_options or {}), executor.class_obj
        if not interception.is_handling():
            self._set_step(model, options)
        this = Pass(self.run, "model", tuple(options.get("cond_or_uncond", ())))
        if torch.is_grad_enabled():
            options[HOOK] = this.for_training(options.get(HOOK))
        elif (other := options.get(HOOK)) is not None:
            if (override := self._override) is None or override.function is not other:
                override = self._override = Override(other)
            options[HOOK] = this.beside(override)
        with self.routing(this, model.diffusion_model, whole_model=True):
            return executor(x, t, c_concat, c_crossattn, control, options, **kwargs)

    def _set_step(self, model: Any, options: dict[str, Any]) -> None:
        settings = self.router.settings
        if not settings.fast or (step := steps.own_step(options)) is None:
            self.run.count_step(options.get("sigmas"))
            return
        schedule = options["sample_sigmas"]
        if self._place is None and settings.sparse:
            self._place = steps.place(schedule, model.model_sampling.percent_to_sigma)
        before, total = self._place or (0, len(schedule) - 1)
        self.router.set_step(before + step, total)

    @contextlib.contextmanager
    def routing(self, this: Pass, model: nn.Module, whole_model: bool = False) -> Iterator[None]:
        """Routes this thread's calls. The run's first step is also watched for attention that gets past."""
        run, first = self.run, not self.run.passes
        with contextlib.ExitStack() as stack:
            stack.enter_context(ops.current(self.router))
            if not torch.is_grad_enabled():  # a recomputation for gradients would come too late to be intercepted
                if first and (self._compiled or watching.is_compiled(model)):
                    self._compiled = True
                    self.router.note(_UNDER_COMPILE)
                stack.enter_context(interception.handled_by(this.route))
                if (first or run.calls_torch) and not self._compiled:
                    stack.enter_context(watching.torch_calls(this.route_sdpa, run.miss))
                if first and whole_model and not self._compiled:
                    stack.enter_context(watching.silent_modules(model, lambda: run.routed + run.misses, run.miss))
            yield
        if whole_model:
            run.passes += 1
            if first:
                run.require_calls()

    def report_on(self, samples: Any) -> str:
        """Of the run that made these samples, even if this model has run in another sampler since."""
        if not self._reports:
            return "This model has not been sampled, so no attention call was reached. Connect it to the sampler."
        wanted = _fingerprint(samples)
        for mark, report in self._reports:
            if mark == wanted:
                return str(report)
        return (
            "This latent did not come straight from a sampler that used this model.\n"
            f"The model's latest run, which may be from an earlier prompt:\n\n{self._reports[0][1]}"
        )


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
