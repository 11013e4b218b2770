"""Turns the nodes' widgets into settings. An error names the node and the widget to change."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..patcher import settings, typed
from ..patcher.checks import proof
from ..patcher.errors import InputError
from ..patcher.reasons import worded
from ..patcher.routing import schedule
from . import advice, layers, plans
from .names import SPARSE


@contextlib.contextmanager
def naming(node: str, widget: str) -> Iterator[None]:
    """Rewords the library's errors for someone who has nodes, not Python."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{node}, {widget}: {worded(error.args[0], advice.wording([node]))}") from None


def _layers(text: str, model: nn.Module | None) -> list[str] | None:
    asked = settings.parse("stock", exact_layers=typed.layer_patterns(text))
    if asked.exact_layers and model and (unknown := schedule.unknown_layers(asked, layers.block_names(model))):
        raise InputError(unknown)
    return list(asked.exact_layers) or None


def _tokens(text: str) -> list[tuple[int | None, int | None]] | None:
    try:
        return typed.token_ranges(text) or None
    except ValueError as error:
        raise InputError(str(error)) from None


def _share(start: float | None, end: float) -> tuple[float, float] | None:
    if start is not None and not 0 <= start <= end <= 1:
        raise InputError(
            f"it is {start:g}, and end_percent is {end:g}. "
            "Keep both between 0 and 1, with start_percent no higher than end_percent."
        )
    return None if start is None else (start, end)


def _fast_steps(first: int, last: int) -> tuple[int | None, int | None] | None:
    return (first or None, -last or None) if first or last else None


def settings_of(
    by_node: dict[str, dict[str, Any]], device: torch.device, model: nn.Module | None = None
) -> settings.Settings:
    """Checks the widgets, and tests any new kernels now, while the card is still empty.

    Of two nodes that have one widget, AttnSwitch Sparse decides, unless it leaves a box empty.
    """
    values: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for node in sorted(by_node, key=SPARSE.__eq__):
        for widget, value in by_node[node].items():
            if value or not widget.startswith("exact_"):
                values[widget], owners[widget] = value, node
    get = values.get
    readers = {
        "backend": ("backend", lambda: get("backend", "auto")),
        "error_budget": ("error_budget", lambda: get("error_budget")),
        "start_percent": ("sparse_share", lambda: _share(get("start_percent"), get("end_percent", 1.0))),
        "first_fast_step": ("fast_steps", lambda: _fast_steps(get("first_fast_step", 0), get("exact_last_steps", 0))),
        "exact_layers": ("exact_layers", lambda: _layers(get("exact_layers", ""), model)),
        "exact_tokens": ("exact_tokens", lambda: _tokens(get("exact_tokens", ""))),
        "plan": ("plan", lambda: plans.find(get("plan", ""))),
    }
    given: dict[str, Any] = {"precision": get("precision", "exact"), "strict": get("strict", False)}
    for widget, (name, read) in readers.items():
        with naming(owners.get(widget, next(iter(by_node))), widget):
            given[name] = read()
            chosen = settings.parse(**given)
    if device.type == "cuda" and given["backend"] != "stock":
        proof.prepare(device, chosen.fast, chosen.sparse)  # it says so on the console
    return chosen
