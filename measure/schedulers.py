"""Gives a pipeline the sampler and the shift that a few-step LoRA was trained for."""

import functools
import inspect
from typing import Any

from ..patcher.errors import InputError

# By ComfyUI's names: diffusers' class for a flow model, and for any other.
NAMES = {
    "euler": ("FlowMatchEulerDiscreteScheduler", "EulerDiscreteScheduler"),
    "lcm": ("FlowMatchLCMScheduler", "LCMScheduler"),
    "unipc": ("UniPCMultistepScheduler", "UniPCMultistepScheduler"),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", "DPMSolverMultistepScheduler"),
}


def check(name: str | None, shift: float | None) -> None:
    """What can be refused before a model is loaded."""
    import diffusers

    if name and name not in NAMES and not (name.endswith("Scheduler") and hasattr(diffusers, name)):
        raise InputError(f"There is no scheduler {name!r:.60}. Give {', '.join(NAMES)}, or one of diffusers' classes.")
    if shift is not None and not 0 < shift <= 100:
        raise InputError(f"The shift is {shift}. Give a number above 0 and up to 100, such as 5.")


def _evenly_spaced(kind: Any) -> Any:
    """A FlowMatch class with the steps of ComfyUI's `simple`. Its own are shifted twice, and waste the last one."""

    @functools.wraps(kind.set_timesteps)  # pipelines read its signature
    def set_timesteps(self: Any, num_inference_steps: int | None = None, *args: Any, **named: Any) -> None:
        if num_inference_steps and named.get("sigmas") is None and named.get("timesteps") is None:
            named["sigmas"] = [1 - step / num_inference_steps for step in range(num_inference_steps)]
        kind.set_timesteps(self, num_inference_steps, *args, **named)

    return type(kind.__name__, (kind,), {"set_timesteps": set_timesteps})


def set_scheduler(pipe: Any, name: str | None, shift: float | None) -> None:
    import diffusers

    own = getattr(pipe, "scheduler", None)
    if own is None:
        return
    config, kind, changes = own.config, type(own), dict[str, Any]()
    is_flow = config.get("use_flow_sigmas") or "shift" in inspect.signature(kind.__init__).parameters
    if shift is not None and not is_flow:
        raise InputError(f"{type(pipe).__name__} is no flow model, so it has no shift. Leave it out.")
    if name and is_flow and not (config.get("use_flow_sigmas") or kind.__name__.startswith("FlowMatch")):
        if name != "euler":  # which MiniMax H3's own is
            raise InputError(f"{type(pipe).__name__} runs only on its own {kind.__name__}. Leave the scheduler out.")
    elif name:
        kind = getattr(diffusers, NAMES[name][0 if is_flow else 1] if name in NAMES else name)
    takes = inspect.signature(kind.__init__).parameters
    if is_flow and not takes.keys() & {"shift", "flow_shift"}:
        raise InputError(f"{kind.__name__} does not suit a flow model. Give one of {', '.join(NAMES)}.")
    if is_flow and (kind is not type(own) or shift is not None):
        value = shift or config.get("flow_shift" if config.get("use_flow_sigmas") else "shift")
        changes = {"shift": value, "flow_shift": value, "use_flow_sigmas": True, "prediction_type": "flow_prediction"}
    if shift is not None:
        changes["use_dynamic_shifting"] = False
    # DDPM's large variance is meant for 1,000 steps. In fewer, its noise stays in the picture as static.
    if config.get("variance_type") == "fixed_large":
        changes["variance_type"] = "fixed_small"
    if (name or shift) and kind.__name__ in ("FlowMatchEulerDiscreteScheduler", "FlowMatchLCMScheduler"):
        kind = _evenly_spaced(kind)
    if changes or kind is not type(own):
        pipe.scheduler = kind.from_config(config, **{key: value for key, value in changes.items() if key in takes})
