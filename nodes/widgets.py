"""Turns the nodes' widgets into settings. An error names the node and the widget to change."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..patcher import settings, typed
from ..patcher.checks import self_test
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
        raise InputError(f"{node}, {widget}: {worded(error.args[0], advice.wording({node: {}}))}") from None


def _layers(text: str, model: nn.Module | None) -> list[str] | None:
    asked = settings.parse("stock", exact_layers=typed.layer_patterns(text))
    if asked.exact_layers and model and (unknown := schedule.unknown_layers(asked, layers.block_names(model))):
        raise InputError(unknown)
    return list(dict.fromkeys(asked.exact_layers)) or None


def _tokens(text: str) -> list[tuple[int | None, int | None]] | None:
    try:
        return typed.token_ranges(text) or None
    except ValueError as error:
        raise InputError(str(error)) from None


def _share(start: float, end: float) -> tuple[float, float]:
    if not 0 <= start <= end <= 1:
        raise InputError(
            f"it is {start:g}, and end_percent is {end:g}. "
            "Keep both between 0 and 1, with start_percent no higher than end_percent."
        )
    return start, end


def _combined(widget: str, values: list[Any]) -> Any:
    """What one node keeps exact or dense, another cannot take away. Of any other widget, the last decides."""
    if widget in ("exact_layers", "exact_tokens"):
        return ",".join(values)
    return max(values) if widget in ("exact_steps", "exact_last_steps") else values[-1]


def settings_of(by_node: advice.Widgets, device: torch.device, model: nn.Module | None = None) -> settings.Settings:
    """Checks the widgets, and tests any new kernels now, while the card is still empty."""
    values: dict[str, list[Any]] = {}
    given: dict[str, Any] = {}
    for node in sorted(by_node, key=SPARSE.__eq__):
        for widget, value in by_node[node].items():
            name = "exact_steps" if widget == "first_fast_step" else widget
            values.setdefault(name, []).append(value)
            with naming(node, widget):
                given |= _arguments(name, _combined(name, values[name]), by_node[node], model)
                chosen = settings.parse(**given)
    if device.type == "cuda" and given.get("backend") != "stock":
        self_test.prepare(device, chosen.fast, chosen.sparse)  # it says so on the console
    return chosen


def _arguments(name: str, value: Any, widgets: Mapping[str, Any], model: nn.Module | None) -> dict[str, Any]:
    """`parse`'s for one widget. One that is empty or 0 leaves the value to the plan."""
    match name:
        case "start_percent" | "end_percent":
            return {"sparse_share": _share(widgets["start_percent"], widgets["end_percent"])}
        case "exact_steps" | "exact_last_steps":
            return {name: value or None}
        case "exact_layers":
            return {name: _layers(value, model)}
        case "exact_tokens":
            return {name: _tokens(value)}
        case "plan":
            return {name: plans.find(value)}
    return {name: value}
