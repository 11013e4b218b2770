"""Which settings a comparison tries, what each is called, which one wins, and how a user keeps one."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ..patcher import settings
from ..patcher.errors import InputError
from ..patcher.settings import DEFAULT_SPARSE_SHARE, BackendArg, Settings
from ..patcher.verdict import approximations

T = TypeVar("T")
MOST_BUDGETS = 8


@dataclass
class Candidates:
    fixed: dict[str, Settings] = field(default_factory=dict)  # by label
    searched: list[Settings] = field(default_factory=list)  # sparse ones, whose error budget is to be found

    def add(self, chosen: Settings) -> None:
        self.fixed[label_of(chosen)] = chosen

    def every(self) -> list[Settings]:
        return [*self.fixed.values(), *self.searched]


def settings_to_try(
    backends: Sequence[BackendArg] = ("auto",),
    budgets: Iterable[float] | None = None,
    *,
    search: bool = False,
    dense_first_step: bool = False,
    **options: Any,
) -> Candidates:
    """Each backend at each error budget, or at the one in `options`, which are `patch`'s.

    With `search` and no budgets, the budget of each sparse setting is left to be found. Beside sparse settings at
    several or unknown budgets stands `fast`, so that a gain is credited to the right one.
    """
    candidates, typed = Candidates(), _checked_budgets(budgets)
    for backend in backends:
        base = settings.parse(backend, **options)
        if len(set(typed)) > 1 and not base.fast:
            raise InputError("Exact precision has no error budget to vary. Choose fast or sparse precision.")
        if base.sparse and (budgets is not None or search):
            budget = options.get("error_budget") or settings.DEFAULT_ERROR_BUDGET
            candidates.add(replace(base, sparse=False, exact_tokens=(), error_budget=budget))
        variants = [base]
        if dense_first_step and base.sparse and not base.fast_steps[0]:
            variants.append(replace(base, fast_steps=(1, base.fast_steps[1])))
        for variant in variants:
            if base.sparse and search and budgets is None:
                candidates.searched.append(variant)
            elif budgets is None or not (typed or base.sparse):
                candidates.add(variant)
            for budget in typed:
                candidates.add(replace(variant, error_budget=budget))
    return candidates


def _checked_budgets(budgets: Iterable[float] | None) -> list[float]:
    if budgets is None:
        return []
    if isinstance(budgets, str) or not isinstance(budgets, Iterable):
        raise InputError(f"budgets is {budgets!r:.60}. Pass a list of relative errors, like [0.05, 0.1, 0.2].")
    given = list(itertools.islice(budgets, MOST_BUDGETS + 1))
    if len(given) > MOST_BUDGETS:
        raise InputError(f"Too many error budgets were given. Give up to {MOST_BUDGETS}.")
    return [settings.parse("stock", "fast", error_budget=budget).error_budget for budget in given]


def exact_form(chosen: Settings) -> Settings:
    return Settings(chosen.backends, plan=chosen.plan, strict=chosen.strict, exact_layers=chosen.exact_layers)


def label_of(chosen: Settings) -> str:
    """Such as "exact", "chunked", "sage, fast at 5%" or "sparse at 10%, first step dense"."""
    parts = list(chosen.backends)
    if chosen.fast:
        parts.append(f"{chosen.precision} at {100 * chosen.error_budget:g}%")
    if chosen.sparse and (first := chosen.fast_steps[0]):
        parts.append("first step dense" if first == 1 else f"first {first} steps dense")
    return ", ".join(parts) or "exact"


def plan_file_name(label: str) -> str:
    return f"plan-{re.sub(r'[^a-z0-9._]+', '-', label.lower()).strip('-')}.json"


def inexactness(routes: Iterable[str]) -> int:
    """0 if these routes are all exact, 2 if one is sparse, and else 1."""
    ways = {way for route in routes for way in approximations(route)}
    return 2 if "sparse" in ways else min(1, len(ways))


def most_exact_of_fastest(rows: Sequence[T], speed: Callable[[T], float], error: Callable[[T], Any], noise: float) -> T:
    """The winner in every front end: the row of the least `error` among those within `noise` of the fastest."""
    fastest = max(map(speed, rows))
    near = [row for row in rows if speed(row) * (1 + noise) >= fastest]
    return min(near, key=lambda row: (error(row), -speed(row)))


def _controls(chosen: Settings) -> dict[str, Any]:
    """`patch`'s arguments that differ from their defaults."""
    (first, stop), backends = chosen.fast_steps, list(chosen.backends)
    found: dict[str, Any] = {"backend": backends[0] if len(backends) == 1 else backends}
    if chosen.fast:
        found |= {"precision": chosen.precision, "error_budget": chosen.error_budget}
        by_count = stop is None or stop < 0
        found |= {"exact_steps": first, "exact_last_steps": -(stop or 0)} if by_count else {"fast_steps": (first, stop)}
    found |= {"exact_layers": list(chosen.exact_layers), "exact_tokens": list(chosen.exact_tokens)}
    return {name: value for name, value in found.items() if value}


def python_line(chosen: Settings) -> str:
    """The call that applies these settings."""
    arguments = [f"{name}={value!r}" for name, value in _controls(chosen).items()]
    return f"attnswitch.patch({', '.join(['pipe', *arguments])})"


def comfyui_nodes(chosen: Settings) -> str:
    """The nodes, and their widgets, that apply these settings."""
    widgets = _controls(chosen)
    if "exact_layers" in widgets:
        widgets["exact_layers"] = f'"{", ".join(chosen.exact_layers)}"'
    if "exact_tokens" in widgets:
        ranges = (":".join("" if end is None else str(end) for end in pair) for pair in chosen.exact_tokens)
        widgets["exact_tokens"] = f'"{", ".join(ranges)}"'
    if chosen.sparse:
        del widgets["precision"]
        nodes = {"Model": {"backend": widgets.pop("backend")}} if "backend" in widgets else {}
        shares = zip(("start_percent", "end_percent"), chosen.sparse_share, DEFAULT_SPARSE_SHARE, strict=True)
        nodes["Sparse"] = widgets | {name: share for name, share, default in shares if share != default}
    else:
        nodes = {"Model": {name.replace("exact_steps", "first_fast_step"): value for name, value in widgets.items()}}
    parts = []
    for node, own in nodes.items():
        values = ", ".join(f"{name} {value}" for name, value in own.items())
        parts.append(f"the AttnSwitch {node} node with {values}" if values else f"the AttnSwitch {node} node")
    return ", and ".join(parts)
