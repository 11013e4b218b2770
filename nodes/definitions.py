"""What ComfyUI shows of each node: inputs, outputs and tooltips."""

import contextlib
from collections.abc import Iterator
from typing import Any

CATEGORY = "attnswitch"
OLDEST_COMFYUI = "0.3.60"
MODEL, SPARSE, WAN_WRAPPER = "AttnSwitch Model", "AttnSwitch Sparse", "AttnSwitch WanVideoWrapper"
_BUDGET = (
    "the most error that one attention call may have. 0.05 means 5%. Lower is safer and closer to your "
    "picture; higher can be faster. A layer that is over it runs exactly."
)
_ALIASES = [
    "faster",
    "speed up",
    "optimize",
    "accelerate",
    "attention",
    "sage",
    "sage attention",
    "flash attention",
    "xformers",
]


def _backend() -> tuple[Any, ...]:
    from ..patcher.execution.offers import NAMES

    tooltip = (
        "Leave this on auto: it times this machine's kernels on the first step, and keeps the fastest that proves "
        "correct. stock is what ComfyUI would use without this node. The help page explains the other names. "
        "A named one that is missing, or refuses a call, falls back to auto and says so."
    )
    return ["auto", *NAMES], {"default": "auto", "tooltip": tooltip}


def _precision(tooltip: str = "") -> tuple[Any, ...]:
    tooltip = tooltip or (
        "exact keeps your picture: only rounding differs. fast can change the picture's details: it allows kernels "
        "such as SageAttention. sparse can change it more: it also skips the attention that matters least, "
        "which helps most with video. Both keep to error_budget."
    )
    return ["exact", "fast", "sparse"], {"default": "exact", "tooltip": tooltip}


def _advanced(kind: str, default: Any, tooltip: str, **limits: Any) -> tuple[Any, ...]:
    return kind, {"default": default, "tooltip": tooltip, "advanced": True, **limits}


def _error_budget() -> tuple[Any, ...]:
    from ..patcher.settings import DEFAULT_ERROR_BUDGET

    tooltip = f"With precision fast or sparse: {_BUDGET}"
    return _advanced("FLOAT", DEFAULT_ERROR_BUDGET, tooltip, min=0.0001, max=1.0, step=0.005, round=0.0001)


def _plan() -> tuple[Any, ...]:
    tooltip = (
        "A saved plan to pin, so that nothing is timed: a full path, or a file name in ComfyUI's input or output "
        "folder. AttnSwitch Report saves one. A plan holds for one model and size only; at another size, calls run "
        "on stock."
    )
    return _advanced("STRING", "", tooltip)


def _require_hook() -> None:
    from comfy.ldm.modules import attention

    if not hasattr(attention, "wrap_attn"):
        raise RuntimeError(
            "This ComfyUI is too old for attnswitch: it has no attention hook. "
            f"Update ComfyUI to {OLDEST_COMFYUI} or newer."
        )


@contextlib.contextmanager
def _naming(node: str, widget: str) -> Iterator[None]:
    """Rewords the library's errors for someone who has nodes, not Python."""
    from ..patcher.errors import InputError

    try:
        yield
    except InputError as error:
        text, remedy, _ = str(error).partition("Save a new one with")
        remedy = remedy and "Save a new one with save_plan on AttnSwitch Report."
        raise InputError(f"{node}, {widget}: {text}{remedy}") from None


def _settings(
    node: str, device: Any, backend: str = "auto", precision: str = "exact", plan: str = "", strict: bool = False,
    error_budget: float | None = None, first_fast_step: int = 0, share: tuple[float, float] | None = None,
) -> Any:  # fmt: skip
    """Checks the widgets, and tests any new kernels now, while the card is still empty."""
    from ..patcher import settings
    from ..patcher.checks import proof
    from . import plans

    given: dict[str, Any] = {"precision": precision, "strict": strict, "sparse_share": share}
    for widget, name, value in (
        ("backend", "backend", backend),
        ("error_budget", "error_budget", error_budget),
        ("first_fast_step", "fast_steps", (first_fast_step, None) if first_fast_step else None),
        ("plan", "plan", plan),
    ):
        with _naming(node, widget):
            given[name] = plans.find(plan) if name == "plan" else value
            chosen = settings.parse(**given)
    if device.type == "cuda" and backend != "stock":
        proof.prepare(device, approximate=chosen.fast)  # it says so on the console
    return chosen


def _share_inputs() -> dict[str, Any]:
    def share(default: float, tooltip: str) -> tuple[Any, ...]:
        return "FLOAT", {"default": default, "min": 0.0, "max": 1.0, "step": 0.01, "tooltip": tooltip}

    return {
        "start_percent": share(
            0.2,
            "Sparse attention starts after this share of the steps. 0.2 means 20%. The first steps set the "
            "composition, so later is safer. A pair of samplers counts as one run.",
        ),
        "end_percent": share(1.0, "Sparse attention stops at this share of the steps. 1.0 is the end."),
    }


def _share(node: str, start: float, end: float) -> tuple[float, float]:
    from ..patcher.errors import InputError

    if not 0 <= start <= end <= 1:
        raise InputError(
            f"{node}, start_percent: it is {start:g}, and end_percent is {end:g}. "
            "Keep both between 0 and 1, with start_percent no higher than end_percent."
        )
    return start, end


def _sparse_budget() -> tuple[Any, ...]:
    from ..patcher.settings import DEFAULT_SPARSE_BUDGET

    tooltip = f"This can change the picture. It is {_BUDGET.replace('0.05 means 5%', '0.10 means 10%')}"
    limits = {"min": 0.0001, "max": 1.0, "step": 0.01, "round": 0.0001}
    return "FLOAT", {"default": DEFAULT_SPARSE_BUDGET, "tooltip": tooltip, **limits}


def _patched(model: Any, node: str, widgets: dict[str, Any]) -> Any:
    """A clone with one patch, made from this node's widgets and those of the other kind of node before it."""
    _require_hook()
    from .model import ModelPatch, patch_of, with_wrappers

    earlier = patch_of(model)
    by_node = {**(earlier.widgets if earlier else {}), node: widgets}
    owner = MODEL if MODEL in by_node else node
    chosen = _settings(owner, model.load_device, **by_node.get(MODEL, {}) | by_node.get(SPARSE, {}))
    return with_wrappers(model, ModelPatch(chosen, owner, by_node).wrappers())


class _Switch:
    """What the nodes that take a backend and a plan share."""

    CATEGORY = CATEGORY
    FUNCTION = "patch"

    @staticmethod
    def _inputs(**target: Any) -> dict[str, dict[str, Any]]:
        return {
            "required": {**target, "backend": _backend(), "precision": _precision()},
            "optional": {
                "plan": _plan(),
                "strict": _advanced("BOOLEAN", False, "Stop with an error where the named backend cannot run a call."),
                "error_budget": _error_budget(),
            },
        }

    @classmethod
    def IS_CHANGED(cls, plan: str | None = "", **inputs: Any) -> str:
        from . import plans

        return plans.stamp(plan or "")


class AttnSwitchModel(_Switch):
    DESCRIPTION = (
        "Makes sampling faster: runs this model's attention on the fastest correct kernel, such as Flash or Sage."
    )
    SEARCH_ALIASES = _ALIASES
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model for the sampler. Other branches from the same loader stay stock.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        inputs = cls._inputs(model=("MODEL", {"tooltip": "Any diffusion model, before or after LoRAs."}))
        tooltip = "With precision fast: the sampler's steps before this one stay exact. The first step is 0."
        inputs["optional"]["first_fast_step"] = _advanced("INT", 0, tooltip, min=0, max=10000)
        return inputs

    def patch(self, model: Any, **options: Any) -> tuple[Any]:
        return (_patched(model, MODEL, options),)


class AttnSwitchSparse:
    DESCRIPTION = (
        "Makes video and large pictures faster by skipping the attention that matters least. It can change details."
    )
    SEARCH_ALIASES = ["sparse attention", "faster", "speed up", "video", "wan"]
    CATEGORY = CATEGORY
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = AttnSwitchModel.OUTPUT_TOOLTIPS

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        model = ("MODEL", {"tooltip": "Any diffusion model, with or without AttnSwitch Model."})
        return {"required": {"model": model, "error_budget": _sparse_budget(), **_share_inputs()}}

    def patch(
        self, model: Any, error_budget: float | None = None, start_percent: float = 0.2, end_percent: float = 1.0
    ) -> tuple[Any]:
        share = _share(SPARSE, start_percent, end_percent)
        return (_patched(model, SPARSE, {"precision": "sparse", "error_budget": error_budget, "share": share}),)


class AttnSwitchWanVideoWrapper(_Switch):
    DESCRIPTION = "AttnSwitch Model and AttnSwitch Sparse in one, for the models of kijai's WanVideoWrapper."
    SEARCH_ALIASES = ["wan", "kijai", "faster", "sparse attention"]
    RETURN_TYPES = ("WANVIDEOMODEL",)
    OUTPUT_TOOLTIPS = ("The model for WanVideo Sampler. Other branches from the same loader stay stock.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        model = ("WANVIDEOMODEL", {"tooltip": "From WanVideo Model Loader, with attention_mode sdpa or comfy."})
        choices = {"backend": _backend(), "precision": _precision(), "error_budget": _sparse_budget()}
        return {"required": {"model": model, **choices, **_share_inputs()}, "optional": {"plan": _plan()}}

    def patch(self, model: Any, start_percent: float = 0.2, end_percent: float = 1.0, **options: Any) -> tuple[Any]:
        _require_hook()
        from .wan_wrapper import patch_model

        share = _share(WAN_WRAPPER, start_percent, end_percent)
        return (patch_model(model, _settings(WAN_WRAPPER, model.load_device, share=share, **options)),)


class AttnSwitchVAE(_Switch):
    DESCRIPTION = "Runs this VAE's attention on the fastest correct kernel."
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("The VAE to encode and decode with. Other branches from the same loader stay stock.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        return cls._inputs(vae=("VAE", {"tooltip": "Any VAE."}))

    def patch(self, vae: Any, **options: Any) -> tuple[Any]:
        _require_hook()
        from .vae import patch_vae

        if options.get("plan") and options.get("backend", "auto") == "auto":
            options["backend"] = ["auto"]  # in a list, it does not stand for the backend of the plan's model
        return (patch_vae(vae, _settings("AttnSwitch VAE", vae.device, **options)),)


class AttnSwitchReport:
    DESCRIPTION = "Shows how much of the run was attention, the time saved, what to try next, and which kernels ran."
    CATEGORY = CATEGORY
    FUNCTION = "report"
    OUTPUT_NODE = True
    RETURN_TYPES = ("LATENT", "STRING")
    RETURN_NAMES = ("latent", "report")
    OUTPUT_TOOLTIPS = ("The same latent, unchanged.", "The report as text.")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        return {
            "required": {
                "model": (
                    "MODEL,WANVIDEOMODEL",
                    {"tooltip": "The model that the sampler used, from an AttnSwitch node."},
                ),
                "latent": ("LATENT", {"tooltip": "The sampler's output. The report is of the run that made it."}),
            },
            "optional": {
                "save_plan": _advanced(
                    "BOOLEAN", False, "Also save this run's choices in the output folder, as a plan for this size."
                )
            },
        }

    def report(self, model: Any, latent: dict[str, Any], save_plan: bool = False) -> dict[str, Any]:
        _require_hook()
        from . import plans
        from .model import patch_of

        if (patch := patch_of(model)) is None:
            text = (
                "This model is not patched, so it ran on ComfyUI's own attention.\n"
                "Either the AttnSwitch node before it is bypassed, or this node's model does not come from it."
            )
        else:
            text = patch.report_on(latent["samples"])
            if save_plan:
                with _naming("AttnSwitch Report", "save_plan"):
                    name = plans.save(patch.router.plan)
                holder = MODEL if patch.node == SPARSE else patch.node
                text += (
                    "\n\nA plan holds for this model and size only. AttnSwitch VAE adds its calls as it decodes."
                    f"\nTo use it, put its name in plan on {holder}, and leave the other settings as they are."
                    f"\nThe plan is saved in the output folder as {name}"
                )
        return {"ui": {"text": [text]}, "result": (latent, text)}


class AttnSwitchBenchmark:
    DESCRIPTION = "Runs a few real steps on each backend, and compares time, memory and result with stock."
    CATEGORY = CATEGORY
    FUNCTION = "benchmark"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING", "IMAGE")
    RETURN_NAMES = ("report", "chart")
    OUTPUT_TOOLTIPS = ("The results as a table.", "The results as a chart, for Preview Image or Save Image.")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        steps = "Timed steps on each backend. Two more steps on each warm it up and measure its memory."
        cfg = "As on your sampler. At 1 the negative prompt is skipped, which halves the work."
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "The model as your sampler gets it, patched or not."}),
                "positive": ("CONDITIONING", {"tooltip": "Your sampler's positive conditioning."}),
                "negative": ("CONDITIONING", {"tooltip": "Your sampler's negative conditioning."}),
                "latent": ("LATENT", {"tooltip": "Your sampler's input latent. Its size decides the results."}),
                "steps": ("INT", {"default": 3, "min": 2, "max": 50, "tooltip": steps}),
                "cfg": ("FLOAT", {"default": 4.0, "min": 0.0, "max": 100.0, "step": 0.1, "tooltip": cfg}),
                "precision": _precision("fast adds kernels that can change the picture. sparse adds sparse attention."),
            },
            "optional": {
                "backends": _advanced(
                    "STRING", "", "Names with commas between them. Empty means all that this machine has."
                ),
                "error_budget": _error_budget(),
            },
        }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        return float("nan")  # each Run measures again

    def benchmark(self, **inputs: Any) -> dict[str, Any]:
        _require_hook()
        from . import benchmark, chart

        with _naming("AttnSwitch Benchmark", "backends"):
            outcome = benchmark.run(**inputs)
        return {"ui": {"text": [str(outcome)]}, "result": (str(outcome), chart.draw(outcome))}
