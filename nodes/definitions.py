"""What ComfyUI shows of each node: inputs, outputs and tooltips."""

import dataclasses
from typing import Any

from .names import MODEL, REPORT, SPARSE, VAE, WAN_WRAPPER

CATEGORY = "attnswitch"
OLDEST_COMFYUI = "0.3.60"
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
    from ..patcher.execution.available_routes import NAMES

    tooltip = (
        "Leave this on auto: it times this machine's kernels on the first step, and keeps the fastest that passes "
        "its check. stock is what ComfyUI would use without this node. The help page explains the other names. "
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
        "folder. AttnSwitch Report saves one. At another size, the calls that it lacks are timed as usual."
    )
    return _advanced("STRING", "", tooltip)


def _require_hook() -> None:
    from comfy.ldm.modules import attention

    if not hasattr(attention, "wrap_attn"):
        raise RuntimeError(
            "This ComfyUI is too old for attnswitch: it has no attention hook. "
            f"Update ComfyUI to {OLDEST_COMFYUI} or newer."
        )


def _exact_parts() -> dict[str, Any]:
    layers = (
        "Layers that always get exact attention, without Sage too: names or patterns with commas between them, such "
        "as blocks.0.*, blocks.39.*. The heat map on AttnSwitch Report shows the names."
    )
    tokens = (
        "Tokens that sparse attention leaves dense, such as a first frame: ranges with commas between them. "
        "0:1560 is the first 1560, and -256: is the last 256."
    )
    last = (
        "This many last steps are dense, on an exact kernel or on the Sage or comfy-kitchen attention that you "
        "had already. Try 1 if a 4-step LoRA leaves grain."
    )
    return {
        "exact_layers": _advanced("STRING", "", layers),
        "exact_tokens": _advanced("STRING", "", tokens),
        "exact_last_steps": _advanced("INT", 0, last, min=0, max=10000),
    }


def _exact_steps() -> dict[str, Any]:
    tooltip = (
        "This many first steps of the sampler are dense, on an exact kernel or on the Sage or comfy-kitchen attention "
        "that you had already. Try 1 if the composition changes. Of a pair of samplers, set it for the first."
    )
    return {"exact_steps": _advanced("INT", 0, tooltip, min=0, max=10000)}


def _share_inputs() -> dict[str, Any]:
    def share(default: float, tooltip: str) -> tuple[Any, ...]:
        return "FLOAT", {"default": default, "min": 0.0, "max": 1.0, "step": 0.005, "round": 0.001, "tooltip": tooltip}

    return {
        "start_percent": share(
            0.0,
            "Steps before this point stay dense. 0.2 is 20% of the way from noise to picture, as on ComfyUI's own "
            "nodes. At 0, the steps up to there run sparse at half the error budget, since they set the composition. "
            "If that changes it, try 0.2. A pair of samplers counts as one run.",
        ),
        "end_percent": share(1.0, "Steps after this point stay dense. 1.0 is the end."),
    }


def _sparse_budget() -> tuple[Any, ...]:
    from ..patcher.settings import DEFAULT_SPARSE_BUDGET

    tooltip = f"This can change the picture. It is {_BUDGET.replace('0.05 means 5%', '0.10 means 10%')}"
    limits = {"min": 0.0001, "max": 1.0, "step": 0.005, "round": 0.0001}
    return "FLOAT", {"default": DEFAULT_SPARSE_BUDGET, "tooltip": tooltip, **limits}


def _patched(model: Any, node: str, inputs: dict[str, Any]) -> Any:
    """A clone with one patch, made from this node's widgets and those of the other kind of node before it."""
    _require_hook()
    from . import widgets
    from .model import ModelPatch, patch_of, with_wrappers

    earlier = patch_of(model)
    by_node = {**(earlier.widgets if earlier else {}), node: inputs}
    chosen = widgets.settings_of(by_node, model.load_device, model.model.diffusion_model)
    return with_wrappers(model, ModelPatch(chosen, MODEL if MODEL in by_node else node, by_node).wrappers())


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
                "strict": _advanced(
                    "BOOLEAN", False, "Stop with an error where the named backend, or a plan, lacks a call."
                ),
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
        inputs["optional"]["first_fast_step"] = _exact_steps()["exact_steps"]
        inputs["optional"] |= _exact_parts()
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
        return {
            "required": {"model": model, "error_budget": _sparse_budget(), **_share_inputs()},
            "optional": _exact_parts() | _exact_steps(),
        }

    def patch(self, model: Any, start_percent: float = 0.0, end_percent: float = 1.0, **options: Any) -> tuple[Any]:
        share = {"start_percent": start_percent, "end_percent": end_percent}
        return (_patched(model, SPARSE, {"precision": "sparse", "error_budget": None, **share, **options}),)


class AttnSwitchWanVideoWrapper(_Switch):
    DESCRIPTION = "AttnSwitch Model and AttnSwitch Sparse in one, for the models of kijai's WanVideoWrapper."
    SEARCH_ALIASES = ["wan", "kijai", "faster", "sparse attention"]
    RETURN_TYPES = ("WANVIDEOMODEL",)
    OUTPUT_TOOLTIPS = ("The model for WanVideo Sampler. Other branches from the same loader stay stock.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        model = ("WANVIDEOMODEL", {"tooltip": "From WanVideo Model Loader, with attention_mode sageattn or sdpa."})
        choices = {"backend": _backend(), "precision": _precision(), "error_budget": _sparse_budget()}
        return {
            "required": {"model": model, **choices, **_share_inputs()},
            "optional": {"plan": _plan(), **_exact_parts(), **_exact_steps()},
        }

    def patch(self, model: Any, start_percent: float = 0.0, end_percent: float = 1.0, **options: Any) -> tuple[Any]:
        _require_hook()
        from . import widgets
        from .wan_wrapper import patch_model

        by_node = {WAN_WRAPPER: {"start_percent": start_percent, "end_percent": end_percent, **options}}
        chosen = widgets.settings_of(by_node, model.load_device, model.model.diffusion_model)
        return (patch_model(model, chosen, by_node),)


class AttnSwitchVAE(_Switch):
    DESCRIPTION = "Runs this VAE's attention on the fastest correct kernel."
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("The VAE to encode and decode with. Other branches from the same loader stay stock.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        return cls._inputs(vae=("VAE", {"tooltip": "Any VAE."}))

    def patch(self, vae: Any, **options: Any) -> tuple[Any]:
        _require_hook()
        from . import widgets
        from .vae import patch_vae

        if options.get("plan") and options.get("backend", "auto") == "auto":
            options["backend"] = ["auto"]  # in a list, it does not stand for the backend of the plan's model
        chosen = widgets.settings_of({VAE: options}, vae.device)
        # A plan's steps, layers and tokens are those of its model.
        return (patch_vae(vae, dataclasses.replace(chosen, fast_steps=(0, None), exact_layers=(), exact_tokens=())),)


class AttnSwitchReport:
    DESCRIPTION = "Shows how much of the run was attention, the time saved, what to try next, and which kernels ran."
    CATEGORY = CATEGORY
    FUNCTION = "report"
    OUTPUT_NODE = True
    RETURN_TYPES = ("LATENT", "STRING", "IMAGE")
    RETURN_NAMES = ("latent", "report", "heat_map")
    OUTPUT_TOOLTIPS = ("The same latent, unchanged.", "The report as text.", "What ran in each layer and step.")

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
                    "BOOLEAN", False, "Also save this run's choices in the output folder, as a plan."
                )
            },
        }

    def report(self, model: Any, latent: dict[str, Any], save_plan: bool = False) -> dict[str, Any]:
        _require_hook()
        from . import chart, plans, widgets
        from .model import patch_of

        report = budget = None
        if (patch := patch_of(model)) is None:
            text = (
                "This model is not patched, so it ran on ComfyUI's own attention.\n"
                "Either the AttnSwitch node before it is bypassed, or this node's model does not come from it."
            )
        else:
            text, report = patch.report_on(latent["samples"])
            budget = patch.router.settings.error_budget if patch.router.settings.fast else None
            if save_plan:
                with widgets.naming(REPORT, "save_plan"):
                    name = plans.save(patch.router.plan)
                holder = MODEL if patch.node == SPARSE else patch.node
                text += (
                    "\n\nA plan pins this run's kernels. AttnSwitch VAE adds its calls as it decodes."
                    f"\nTo use it, put its name in plan on {holder}, and leave the other settings as they are."
                    f"\nThe plan is saved in the output folder as {name}"
                )
        image = chart.layers(report, budget)
        shown = chart.preview(image) if report and report.layers else []
        return {"ui": {"text": [text], "heat_map": shown}, "result": (latent, text, image)}


class AttnSwitchBenchmark:
    DESCRIPTION = "Samples your latent with each backend and error budget, compares them with stock, and picks one."
    CATEGORY = CATEGORY
    FUNCTION = "benchmark"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING", "IMAGE", "IMAGE")
    RETURN_NAMES = ("report", "chart", "pictures")
    OUTPUT_TOOLTIPS = (
        "The results as a table.",
        "The results as a chart, for Preview Image or Save Image.",
        "Each setting's picture or clip beside stock's. Without a VAE, they are latents in false colours.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        steps = "Timed steps on each setting: give your sampler's number. Two more warm it up and measure its memory."
        min_psnr = (
            "Finds the fastest setting that stays this close to stock, in dB, such as 35. 0 turns it off. "
            "With budgets empty, it searches for the budget. Connect the VAE too."
        )
        cfg = "As on your sampler. At 1 the negative prompt is skipped, which halves the work."
        return {
            "required": {
                "model": (
                    "MODEL",
                    {"tooltip": "The model as your sampler gets it. AttnSwitch nodes before it get a row."},
                ),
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
                "dense_first_step": _advanced(
                    "BOOLEAN", False, "With precision sparse: also try it with the first step dense, which is safer."
                ),
                "budgets": _advanced(
                    "STRING", "", "Several error budgets to compare in place of error_budget, such as 5%, 10%, 20%."
                ),
                "min_psnr": _advanced("FLOAT", 0.0, min_psnr, min=0.0, max=199.0, step=1.0),
                "vae": ("VAE", {"tooltip": "With it, PSNR is that of the pictures, and not of the latents."}),
                "save_plans": _advanced("BOOLEAN", False, "Also save each row's plan in the output folder."),
            },
        }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        return float("nan")  # each Run measures again

    def benchmark(self, save_plans: bool = False, **inputs: Any) -> dict[str, Any]:
        _require_hook()
        from . import benchmark, chart

        asked = {field.name for field in dataclasses.fields(benchmark.BenchmarkOptions)} & inputs.keys()
        request = benchmark.BenchmarkOptions(**{name: inputs.pop(name) for name in asked})
        result = benchmark.compare(benchmark.Sampler(**inputs), request)
        text = benchmark.text(result, save_plans)
        return {"ui": {"text": [text]}, "result": (text, chart.draw(result), chart.pictures(result))}
