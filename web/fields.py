"""Inputs that more than one tab has, and the checks of what was typed into them."""

from typing import Any

import gradio as gr
import torch

from ..bench.generation import MOST_STEPS
from ..patcher.backends import BACKENDS
from ..patcher.device import describe
from ..patcher.errors import InputError
from ..patcher.routing.offers import DOWNCAST
from ..patcher.settings import DEFAULT_ERROR_BUDGET
from .jobs import QUIET


def number(label: str, value: int | None, **options: Any) -> Any:
    """Without limits: Gradio would report them in a toast that names no field."""
    return gr.Number(value, label=label, min_width=84, **options)


def whole(value: Any, label: str, least: int, most: int) -> int:
    if not isinstance(value, (int, float)) or not least <= value <= most or value % 1:
        given = "empty" if value is None else value
        raise InputError(f"{label} is {given}. Give a whole number from {least:,} to {most:,}.")
    return int(value)


def usable_backends(device: torch.device) -> list[str]:
    usable = [name for name, backend in BACKENDS.items() if not any(backend.device_refusals(describe(device)))]
    return ["auto", *usable, DOWNCAST]


def precision(run_length: bool = False) -> dict[str, Any]:
    fields = {"precision": gr.Radio([("Exact", "exact"), ("Fast", "fast")], value="exact", label="Precision")}
    with gr.Column(visible=False) as details:
        gr.Markdown(
            "Fast allows quantised kernels and half precision. A layer over the budget stays exact.",
            elem_classes="hint",
        )
        with gr.Row():
            fields["budget"] = gr.Number(100 * DEFAULT_ERROR_BUDGET, label="Error budget, %", step=0.5, min_width=120)
            fields["exact_steps"] = gr.Number(0, label="Exact first steps", min_width=120)
            if run_length:
                fields["steps"] = gr.Number(20, label="Steps in a run", min_width=120)
    choice = fields["precision"]
    choice.change(lambda value: gr.update(visible=value == "fast"), choice, details, **QUIET)
    return fields


def routing(form: dict[str, Any]) -> dict[str, Any]:
    """`patch`'s options, from the fields of `precision`."""
    if form["precision"] != "fast":
        return {"precision": "exact"}
    if not 0 < (form["budget"] or 0) <= 100:
        raise InputError("The error budget is a percentage. Give a number above 0 and up to 100, such as 5.")
    first = whole(form["exact_steps"], "Exact first steps", 0, MOST_STEPS)
    return {"precision": "fast", "error_budget": form["budget"] / 100, "fast_steps": (first, None)}
