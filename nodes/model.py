"""Routes a diffusion model's attention, through wrappers on a clone of its ModelPatcher."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ..patcher import ops
from ..patcher.report import Report
from ..patcher.routing.router import Router
from ..patcher.settings import Settings
from . import rebinding, runs
from .attention import HOOK, Attention, attend

_KEY = "attnswitch"
_REMEMBERED_RUNS = 64
_BLOCK_KEYS = ("block_type", "block", "block_index")


class _Pass:
    """One forward pass. Another node's override keeps its say, and what that passes on is routed."""

    def __init__(self, router: Router, options: dict[str, Any]) -> None:
        self.router, self.other = router, options.get(HOOK)
        self.branch = tuple(options.get("cond_or_uncond", ()))
        self.calls = 0
        self.places: dict[tuple[Any, ...], int] = {}

    def override(self, stock: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        if self.other is None:
            return self.route(stock, *args, **kwargs)
        routed = functools.partial(self.route, stock)
        if torch.compiler.is_compiling():
            return self.other(routed, *args, **kwargs)
        before = self.calls
        out = self.other(functools.update_wrapper(routed, stock), *args, **kwargs)
        if self.calls == before:
            self.router.note(
                "Another node's attention override ran some calls itself, uncounted. "
                "Bypass that node to let attnswitch choose for them."
            )
        return out

    def route(self, stock: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return attend(None, None, stock, *args, **kwargs)
        self.calls += 1
        # Only the error budget tells layers apart.
        layer = self._layer(kwargs.get("transformer_options") or {}) if self.router.settings.fast else ""
        return attend(self.router, self.router.context("model", layer, self.branch), stock, *args, **kwargs)

    def _layer(self, options: dict[str, Any]) -> str:
        """The block, where the model tells it, and the call's place there: the same at every step."""
        block = tuple(map(options.get, _BLOCK_KEYS))
        place = self.places[block] = self.places.get(block, 0) + 1
        return _layer_name(block, place)


@functools.lru_cache(maxsize=4096)
def _layer_name(block: tuple[Any, ...], place: int) -> str:
    kind, stage, index = block
    words = [*(stage if isinstance(stage, tuple) else [stage]), kind, None if index is None else f"block {index}"]
    return " ".join([*(str(word) for word in words if word is not None), f"attention {place}"])


def _step(options: dict[str, Any]) -> int | None:
    schedule, now = options.get("sample_sigmas"), options.get("sigmas")
    if schedule is None or now is None:
        return None
    return int((schedule[1:] >= float(now.max()) * (1 - 1e-5)).sum())


def _fingerprint(samples: Any) -> list[float]:
    """Survives the sampler's last move, cast to half precision and unpacking of audio from video."""
    parts = samples.unbind() if getattr(samples, "is_nested", False) else [samples]
    flat = torch.cat([part[:1].flatten() for part in parts])
    return flat[:: len(flat) // 509 + 1].half().nan_to_num().tolist()


class ModelPatch:
    """Holds no model between runs, so it keeps no weights alive."""

    def __init__(self, settings: Settings) -> None:
        self.router = Router(settings)
        self._swaps: dict[nn.Module, list[rebinding.Swap]] = {}  # several GPUs have a copy of the model each
        self._compiled = False
        self._reports: deque[tuple[list[float], Report]] = deque(maxlen=_REMEMBERED_RUNS)

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Around one sampler's whole run."""
        self.begin(executor.class_obj.model_options)
        try:
            with runs.counted(self.router, "attnswitch") as run:
                samples = executor(*args, **kwargs)
        finally:
            self._swaps.clear()
        self._reports.appendleft((_fingerprint(samples), run.report))
        return samples

    def begin(self, model_options: dict[str, Any]) -> None:
        # The compile node would take a graph that it traced before this patch for one traced with it.
        # Copies of the attention methods tell the two apart.
        self._compiled = "torch_compile_kwargs" in model_options

    def forward(
        self, executor: Any, x: Any, t: Tensor, c_concat: Any = None, c_crossattn: Any = None,
        control: Any = None, transformer_options: dict[str, Any] | None = None, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """Around one forward pass. The hook is set this late so that the order of nodes does not matter."""
        options, router, model = transformer_options or {}, self.router, executor.class_obj
        if router.settings.fast and (step := _step(options)) is not None:
            router.set_step(step, len(options["sample_sigmas"]) - 1)
        if any(map(options.get("patches_replace", {}).get, ("attn1", "attn2"))):
            router.note("Another node has replaced the attention of some blocks. Those are not counted.")
        if model not in self._swaps:
            self._swaps[model] = rebinding.swaps(model.diffusion_model, every=self._compiled)
        this = _Pass(router, options)
        # Gradient checkpointing would recompute after the swaps are undone, and so on another route.
        with ops.current(router), rebinding.swapped([] if torch.is_grad_enabled() else self._swaps[model], this.route):
            return executor(x, t, c_concat, c_crossattn, control, {**options, HOOK: this.override}, **kwargs)

    def _text(self, report: Report) -> str:
        notes = [*(f"{line}." for line in runs.fallbacks(self.router.settings, report)), *report.notes]
        if not report.calls and not notes:
            notes.append("Either no step ran, or this model has attention of its own, which stays stock.")
        return str(dataclasses.replace(report, notes=notes))

    def report_on(self, samples: Any) -> str:
        """Of the run that made these samples, even if this model has run in another sampler since."""
        if not self._reports:
            return "This model has not been sampled, so no attention call was reached. Connect it to the sampler."
        wanted = _fingerprint(samples)
        for mark, report in self._reports:
            if mark == wanted:
                return self._text(report)
        return (
            "This latent did not come straight from a sampler that used this model. "
            f"The model's latest run, which may be from an earlier prompt:\n\n{self._text(self._reports[0][1])}"
        )


def _wrapped(model: Any, wrappers: dict[str, Callable[..., Any]]) -> Any:
    clone = model.clone()
    for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.APPLY_MODEL):
        clone.remove_wrappers_with_key(kind, _KEY)  # the later of two nodes decides
        if kind in wrappers:
            clone.add_wrapper_with_key(kind, _KEY, wrappers[kind])
    return clone


def patch_model(model: Any, settings: Settings) -> Any:
    patch = ModelPatch(settings)
    return _wrapped(model, {WrappersMP.OUTER_SAMPLE: patch, WrappersMP.APPLY_MODEL: patch.forward})


def with_forward(model: Any, forward: Callable[..., Any]) -> Any:
    """A clone that has this around each forward pass, in place of any patch."""
    return _wrapped(model, {WrappersMP.APPLY_MODEL: forward})


def patch_of(model: Any) -> ModelPatch | None:
    return next(iter(model.get_wrappers(WrappersMP.OUTER_SAMPLE, _KEY)), None)
