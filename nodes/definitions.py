"""What ComfyUI shows of each node: inputs, outputs and tooltips."""

from typing import Any

CATEGORY = "attnswitch"
OLDEST_COMFYUI = "0.3.60"


def _backend() -> tuple[Any, ...]:
    from ..patcher.routing.offers import NAMES

    tooltip = (
        "auto times the kernels of this machine on the first step, and keeps the fastest that proves correct. "
        "A named one that is missing, or refuses a call, falls back to auto and says so."
    )
    return ["auto", *NAMES], {"default": "auto", "tooltip": tooltip}


def _precision(tooltip: str = "") -> tuple[Any, ...]:
    tooltip = tooltip or (
        "exact changes nothing but rounding. fast also allows quantised kernels such as SageAttention, "
        "in the layers where they stay within the error budget."
    )
    return ["exact", "fast"], {"default": "exact", "tooltip": tooltip}


def _advanced(kind: str, default: Any, tooltip: str, **limits: Any) -> tuple[Any, ...]:
    return kind, {"default": default, "tooltip": tooltip, "advanced": True, **limits}


def _error_budget() -> tuple[Any, ...]:
    from ..patcher.settings import DEFAULT_ERROR_BUDGET

    tooltip = "With precision fast: a layer whose relative error is above this goes back to an exact kernel."
    return _advanced("FLOAT", DEFAULT_ERROR_BUDGET, tooltip, min=0.0001, max=1.0, step=0.005, round=0.0001)


def _require_hook() -> None:
    from comfy.ldm.modules import attention

    if not hasattr(attention, "wrap_attn"):
        raise RuntimeError(
            "This ComfyUI is too old for attnswitch: it has no attention hook. "
            f"Update ComfyUI to {OLDEST_COMFYUI} or newer."
        )


class _Switch:
    """What the model and VAE nodes share."""

    CATEGORY = CATEGORY
    FUNCTION = "patch"

    @staticmethod
    def _inputs(**target: Any) -> dict[str, dict[str, Any]]:
        return {
            "required": {**target, "backend": _backend(), "precision": _precision()},
            "optional": {
                "plan": _advanced(
                    "STRING",
                    "",
                    "A saved plan to pin, so that nothing is timed: a full path, or a file name in ComfyUI's "
                    "input or output folder. AttnSwitch Report can save a model's.",
                ),
                "strict": _advanced("BOOLEAN", False, "Stop with an error where the named backend cannot run a call."),
                "error_budget": _error_budget(),
            },
        }

    @classmethod
    def IS_CHANGED(cls, plan: str | None = "", **inputs: Any) -> str:
        from . import plans

        return plans.stamp(plan or "")

    @staticmethod
    def _settings(
        backend: str = "auto", precision: str = "exact", plan: str = "", first_fast_step: int = 0, **more: Any
    ) -> Any:
        _require_hook()
        from ..patcher import settings
        from . import plans

        return settings.parse(backend, precision, plans.find(plan), fast_steps=(first_fast_step, None), **more)


class AttnSwitchModel(_Switch):
    DESCRIPTION = "Runs this model's attention on the fastest correct kernel, and skips what a mask hides."
    SEARCH_ALIASES = ["attention", "flash attention", "sage attention", "xformers", "speed up"]
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model for the sampler. Other branches from the same loader stay stock.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        inputs = cls._inputs(model=("MODEL", {"tooltip": "Any diffusion model, before or after LoRAs."}))
        tooltip = "With precision fast: the sampler's steps before this one stay exact. The first step is 0."
        inputs["optional"]["first_fast_step"] = _advanced("INT", 0, tooltip, min=0, max=10000)
        return inputs

    def patch(self, model: Any, **options: Any) -> tuple[Any]:
        settings = self._settings(**options)
        from .model import patch_model

        return (patch_model(model, settings),)


class AttnSwitchVAE(_Switch):
    DESCRIPTION = "Runs this VAE's attention on the fastest correct kernel."
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("The VAE to encode and decode with. Other branches from the same loader stay stock.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        return cls._inputs(vae=("VAE", {"tooltip": "Any VAE."}))

    def patch(self, vae: Any, **options: Any) -> tuple[Any]:
        settings = self._settings(**options)
        from .vae import patch_vae

        return (patch_vae(vae, settings),)


class AttnSwitchReport:
    DESCRIPTION = "Shows which kernel ran each kind of attention call, its gain, and why the others did not."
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
                "model": ("MODEL", {"tooltip": "The model that the sampler used, from AttnSwitch Model."}),
                "latent": ("LATENT", {"tooltip": "The sampler's output. The report is of the run that made it."}),
            },
            "optional": {
                "save_plan": _advanced(
                    "BOOLEAN", False, "Also write the model's choices to the output folder, as a plan to pin."
                )
            },
        }

    def report(self, model: Any, latent: dict[str, Any], save_plan: bool = False) -> dict[str, Any]:
        _require_hook()
        from . import plans
        from .model import patch_of

        if (patch := patch_of(model)) is None:
            text = "This model is not patched. Connect the model that comes out of AttnSwitch Model."
        else:
            text = patch.report_on(latent["samples"])
            if save_plan:
                text += f"\n\nThe plan is saved in the output folder as {plans.save(patch.router.plan)}"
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
                "precision": _precision("fast adds the quantised and downcast backends to the comparison."),
            },
            "optional": {
                "backends": _advanced(
                    "STRING", "", "Names with commas between them. Empty means all that this machine has."
                ),
                "error_budget": _error_budget(),
            },
        }

    def benchmark(self, **inputs: Any) -> dict[str, Any]:
        _require_hook()
        from . import benchmark, chart

        outcome = benchmark.run(**inputs)
        return {"ui": {"text": [str(outcome)]}, "result": (str(outcome), chart.draw(outcome))}
