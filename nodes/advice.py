"""What to do next, in the names of nodes and widgets."""

from collections.abc import Collection

from ..patcher.reasons import Wording
from ..patcher.settings import Settings
from .names import MODEL, REPORT, SPARSE, WAN_WRAPPER


def wording(nodes: Collection[str]) -> Wording:
    """For the verdict of a patch that these nodes made."""
    if WAN_WRAPPER in nodes:  # no other node takes its model
        sparse, measure = "set precision to sparse", f"Bypass {WAN_WRAPPER} to compare"
    else:
        sparse, measure = f"add {SPARSE}", "AttnSwitch Benchmark measures it"
    node = SPARSE if SPARSE in nodes else next(iter(nodes))
    owner = MODEL if MODEL in nodes else node
    return Wording(
        sparse, f"set precision to fast on {node}", f"raise error_budget on {node}", measure,
        auto=f"set backend to auto on {owner}", no_plan=f"clear the plan box on {owner}",
        steps=f"lower start_percent on {node}", layers=f"name fewer exact_layers on {node}", tell_step="",
        save_plan=f"save_plan on {REPORT}",
    )  # fmt: skip


def to_repeat_plan(settings: Settings, nodes: Collection[str]) -> str:
    """Which widgets differ from the run in which the pinned plan was saved. Empty if none does."""
    if not settings.conflicts() or settings.plan is None or settings.plan.settings is None:
        return ""
    saved = {name: value for name, value in settings.plan.settings.items() if value is not None}
    own = {"error_budget": settings.error_budget, **settings.arguments}
    stays_sparse = SPARSE in nodes and saved.get("precision") == "sparse"
    node = next(name for name in nodes if name != SPARSE)
    actions = [f"bypass {SPARSE}"] if SPARSE in nodes and not stays_sparse else []
    for name, value in saved.items():
        if value == own.get(name) and (stays_sparse or SPARSE not in nodes or name in ("backend", "fast_steps")):
            continue
        if name == "backend":  # auto stands for the plan's
            actions.append(f"set backend to auto on {node}")
        elif name == "precision":
            actions.append(f"set precision to {value} on {node}")
        elif name == "error_budget":
            actions.append(f"set error_budget to {value:g} on {SPARSE if stays_sparse else node}")
        elif name == "fast_steps" and settings.fast_steps not in ((0, None), tuple(value)):  # 0 stands for the plan's
            actions.append(f"set first_fast_step to {value[0] if value[1] is None else 0} on {node}")
        elif name == "sparse_share" and (stays_sparse or node == WAN_WRAPPER):
            where = SPARSE if stays_sparse else node
            actions.append(f"set start_percent to {value[0]:g} and end_percent to {value[1]:g} on {where}")
    return f"The plan was saved with other settings, so the result may differ. To repeat that run, {', '.join(actions)}"
