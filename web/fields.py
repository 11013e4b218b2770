"""Inputs that more than one tab has, and the checks of what was typed into them."""

import math
import re
from typing import Any

import gradio as gr
import torch

from ..measure.job import MOST_STEPS
from ..patcher import typed
from ..patcher.backends import BACKENDS
from ..patcher.device import describe
from ..patcher.errors import InputError
from ..patcher.reasons import Wording
from ..patcher.route import DOWNCAST, STOCK
from ..patcher.settings import PRECISIONS, parse
from .tasks import QUIET

WORDING = Wording(
    names={
        "error_budget": "the error budget",
        "exact_steps": "Dense first steps",
        "exact_last_steps": "Dense last steps",
        "exact_layers": "Exact layers",
        "exact_tokens": "Dense tokens",
        "min_psnr": "the lowest PSNR",
        "image": "the field First frame",
        "config": "the field Checkpoint's settings",
        "transformer": "the field Transformer file",
        "lora": "the field LoRAs",
    },
    sparse="set Precision to Sparse",
    fast="set Precision to Fast",
    auto="compare stock with auto",
    no_plan="",  # the app pins none
    measure="The table has the speed-up of the whole run",
)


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


_HINTS = {
    "fast": "Fast allows quantised kernels and half precision. A layer over the budget stays exact.",
    "sparse": "Sparse also skips the scores that matter least, as far as the budget allows. It pays at large sizes.",
}
_SEVERAL_BUDGETS = (
    "Type several budgets, such as 5, 10, 20, to plot speed against quality. "
    "Or type only a lowest PSNR, such as 35, to find the fastest setting that holds it."
)


def text(label: str, placeholder: str = "") -> Any:
    return gr.Textbox(label=label, placeholder=placeholder, max_lines=1, min_width=120)


def precision(for_a_job: bool = False) -> dict[str, Any]:
    """A whole job has more to choose than one call."""
    choice = gr.Radio([(name.title(), name) for name in PRECISIONS], value="exact", label="Precision")
    with gr.Column(visible=False) as details:
        hint = gr.Markdown(elem_classes="hint")
        with gr.Row():
            fields = {"precision": choice, "budget": text("Error budget, %")}
            if for_a_job:
                fields["min_psnr"] = text("Lowest PSNR, dB")
            else:
                fields["steps"] = gr.Number(20, label="Steps in a run", min_width=120)
            fields["exact_steps"] = text("Dense first steps", "0")
            fields["exact_last_steps"] = text("Dense last steps", "0")
            if for_a_job:
                fields["exact_layers"] = text("Exact layers", "such as blocks.0.*")
                fields["exact_tokens"] = text("Dense tokens", "such as 0:1560")
        if for_a_job:
            fields["dense_first_step"] = gr.Checkbox(label="Also try Sparse with a dense first step")

    def show(name: str) -> tuple[Any, ...]:
        words = f"{_HINTS.get(name, '')} {_SEVERAL_BUDGETS if for_a_job else ''}"
        return gr.update(visible=name != "exact"), words, gr.update(placeholder=f"{100 * default_budget(name):g}")

    choice.change(show, choice, [details, hint, fields["budget"]], **QUIET)
    return fields


def default_budget(precision: str) -> float:
    return parse(STOCK, precision).error_budget


def _typed_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def decimal(value: str | None, label: str) -> float | None:
    """None for an empty field."""
    given = (value or "").strip()
    if given and not math.isfinite(_typed_number(given.replace(",", "."))):
        raise InputError(f"{label} is {given[:40]}. Give a number, or leave it empty.")
    return float(given.replace(",", ".")) if given else None


def budgets(form: dict[str, Any]) -> list[float]:
    """The error budgets that were typed into the fields of `precision`. Exact precision has none."""
    try:
        return [] if form["precision"] == "exact" else typed.budgets(form["budget"] or "")
    except ValueError as error:
        raise InputError(str(error)) from None


def options(form: dict[str, Any]) -> dict[str, Any]:
    """`patch`'s options but for the budget, from the fields of `precision`."""
    found = {"precision": form["precision"]}
    if form["precision"] == "exact":
        return found
    for name in ("exact_steps", "exact_last_steps"):
        if given := (form[name] or "").strip():
            count = int(given) if re.fullmatch(r"\d{1,9}", given) else given
            found[name] = whole(count, WORDING.names[name], 0, MOST_STEPS)
    found["exact_layers"] = typed.layer_patterns(form.get("exact_layers") or "")
    try:
        return found | {"exact_tokens": typed.token_ranges(form.get("exact_tokens") or "")}
    except ValueError as error:
        raise InputError(str(error)) from None
