"""Inputs that more than one tab has, and the checks of what was typed into them."""

import math
import re
from typing import Any

import gradio as gr
import torch

from ..bench.generation import MOST_STEPS
from ..patcher.backends import BACKENDS
from ..patcher.device import describe
from ..patcher.errors import InputError
from ..patcher.route import DOWNCAST, STOCK
from ..patcher.settings import PRECISIONS, parse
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


_HINTS = {
    "fast": "Fast allows quantised kernels and half precision. A layer over the budget stays exact.",
    "sparse": "Sparse also skips the scores that matter least, as far as the budget allows. It pays at large sizes.",
}


def precision(several_budgets: bool = False) -> dict[str, Any]:
    choice = gr.Radio([(name.title(), name) for name in PRECISIONS], value="exact", label="Precision")
    with gr.Column(visible=False) as details:
        hint = gr.Markdown(elem_classes="hint")
        with gr.Row():
            budget = gr.Textbox(label="Error budget, %", max_lines=1, min_width=120)
            exact_steps = gr.Textbox(label="Dense first steps", max_lines=1, min_width=120)
            fields = {"precision": choice, "budget": budget, "exact_steps": exact_steps}
            if several_budgets:
                fields["min_psnr"] = gr.Textbox(label="Lowest PSNR, dB", max_lines=1, min_width=120)
            else:
                fields["steps"] = gr.Number(20, label="Steps in a run", min_width=120)

    def show(name: str) -> tuple[Any, ...]:
        plot = " Type several budgets, such as 5, 10, 20, to plot speed against quality."
        plot += " Or type only a lowest PSNR, such as 35, to find the fastest setting that holds it."
        return (
            gr.update(visible=name != "exact"),
            _HINTS.get(name, "") + plot * several_budgets,
            gr.update(placeholder=f"{100 * default_budget(name):g}"),
            gr.update(placeholder="0"),
        )

    choice.change(show, choice, [details, hint, budget, exact_steps], **QUIET)
    return fields


def default_budget(precision: str) -> float:
    return parse(STOCK, precision).error_budget


def _typed_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def decimal(text: str | None, label: str) -> float | None:
    """None for an empty field."""
    typed = (text or "").strip()
    if typed and not math.isfinite(_typed_number(typed.replace(",", "."))):
        raise InputError(f"{label} is {typed[:40]}. Give a number, or leave it empty.")
    return float(typed.replace(",", ".")) if typed else None


def budgets(form: dict[str, Any]) -> list[float]:
    """The error budgets, from the fields of `precision`. Exact precision has none."""
    if form["precision"] == "exact":
        return []
    typed = re.sub(r"(?<![\d.,])(\d+),(\d)(?![\d.]|,\d)", r"\1.\2", form["budget"] or "")  # 7,5 is one number
    percents = [_typed_number(word) for word in re.findall(r"[^\s,;%]+", typed)]
    if not all(0 < percent <= 100 for percent in percents):
        raise InputError("The error budget is a percentage. Give a number above 0 and up to 100, such as 5 or 7.5.")
    return [percent / 100 for percent in percents] or [default_budget(form["precision"])]


def routing(form: dict[str, Any]) -> dict[str, Any]:
    """`patch`'s options but for the budget, from the fields of `precision`."""
    typed = (form["exact_steps"] or "").strip()
    if form["precision"] == "exact" or not typed:
        return {"precision": form["precision"]}
    first = whole(int(typed) if re.fullmatch(r"\d{1,9}", typed) else typed, "Dense first steps", 0, MOST_STEPS)
    return {"precision": form["precision"], "fast_steps": (first, None)}
