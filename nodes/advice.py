"""What to do next, in the names of nodes and widgets."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..patcher.reasons import Wording
from ..patcher.settings import Settings
from .names import BENCHMARK, MODEL, REPORT, SPARSE, WAN_WRAPPER

Widgets = Mapping[str, Mapping[str, Any]]  # their values, by node

# For each setting that keeps something dense or exact: its widgets, and the value at which they do not.
_LIMITS: dict[str, tuple[tuple[str, ...], Any]] = {
    "exact_steps": (("exact_steps", "first_fast_step"), 0),
    "exact_last_steps": (("exact_last_steps",), 0),
    "exact_layers": (("exact_layers",), ""),
    "exact_tokens": (("exact_tokens",), ""),
    "start_percent": (("start_percent",), 0),
    "end_percent": (("end_percent",), 1),
}


def _widgets_in_use(widgets: Widgets) -> dict[str, str]:
    found = {}
    for setting, (names, unset) in _LIMITS.items():
        used = [f"{name} on {node}" for node in widgets for name in names if widgets[node].get(name, unset) != unset]
        if used:
            found[setting] = " and ".join(used)
    return found


def wording(widgets: Widgets) -> Wording:
    """For a patch that these nodes made."""
    node = SPARSE if SPARSE in widgets else next(iter(widgets))
    owner = MODEL if MODEL in widgets else node
    is_wrapper = WAN_WRAPPER in widgets  # no other node takes its model
    return Wording(
        names={"error_budget": f"error_budget on {node}", "min_psnr": "min_psnr", **_widgets_in_use(widgets)},
        sparse=f"set precision to sparse on {node}" if node in (WAN_WRAPPER, BENCHMARK) else f"add {SPARSE}",
        fast=f"set precision to fast on {node}",
        auto=f"set backend to auto on {owner}",
        no_plan=f"clear the plan box on {owner}",
        measure=f"Bypass {WAN_WRAPPER} to compare" if is_wrapper else f"{BENCHMARK} measures it",
        decode=f"connect your VAE to {BENCHMARK}",
        save_plan=f"save_plan on {REPORT}",
    )


def _changes_to_repeat(settings: Settings, saved: dict[str, Any], widgets: Widgets) -> Iterator[str]:
    own, in_use = {"error_budget": settings.error_budget, **settings.arguments}, _widgets_in_use(widgets)
    node = next(name for name in widgets if name != SPARSE)
    stays_sparse = SPARSE in widgets and saved.get("precision") == "sparse"
    if SPARSE in widgets and not stays_sparse:
        yield f"bypass {SPARSE}"
        own |= {"precision": widgets[node].get("precision"), "error_budget": widgets[node].get("error_budget")}
    differ = {name for name, value in saved.items() if value != own.get(name)}
    if "backend" in differ:  # auto stands for the plan's
        yield f"set backend to auto on {node}"
    if "precision" in differ:
        yield f"set precision to {saved['precision']} on {node}"
    if "error_budget" in differ:
        yield f"set error_budget to {saved['error_budget']:g} on {SPARSE if stays_sparse else node}"
    if "sparse_share" in differ and (stays_sparse or node == WAN_WRAPPER):
        start, end = saved["sparse_share"]
        yield f"set start_percent to {start:g} and end_percent to {end:g} on {SPARSE if stays_sparse else node}"
    # Left at 0 or empty, these stand for the plan's values.
    for name in ("exact_steps", "exact_last_steps"):
        if "fast_steps" in differ and name in in_use:
            yield f"set {in_use[name]} to 0"
    for name in ("exact_layers", "exact_tokens"):
        if saved.get(name, []) != own.get(name, []) and name in in_use:
            yield f"clear {in_use[name]}"


def to_repeat_plan(settings: Settings, widgets: Widgets) -> str:
    """Which widgets differ from the run in which the pinned plan was saved. Empty if none does."""
    if not settings.conflicts() or settings.plan is None or settings.plan.settings is None:
        return ""
    saved = {name: value for name, value in settings.plan.settings.items() if value is not None}
    changes = ", ".join(_changes_to_repeat(settings, saved, widgets))
    differs = "The plan was saved with other settings, so the result may differ"
    return f"{differs}. To repeat that run, {changes}" if changes else differs
