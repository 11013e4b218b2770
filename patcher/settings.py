"""What a user can ask of a router, checked once."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, cast

from . import device
from .backends import BACKENDS
from .context import TokenRanges
from .errors import InputError
from .execution.available_routes import NAMES
from .plan import Plan
from .reasons import Reason
from .route import DOWNCAST
from .typed import can_hold_a_token

PRECISIONS = ("exact", "fast", "sparse")
DEFAULT_ERROR_BUDGET = 0.05  # int8 kernels give 1 to 4% on healthy layers, and far more on the others
DEFAULT_SPARSE_BUDGET = 0.10
DEFAULT_SPARSE_SHARE = (0.0, 1.0)
EARLY_SHARE = 0.2  # of the steps. They set the composition, so sparse attention gets half its budget in them.

BackendArg = str | Sequence[str] | None
PlanArg = Plan | str | os.PathLike[str] | None


@dataclass(frozen=True)
class Settings:
    backends: tuple[str, ...] = ()  # in order of preference; none means auto
    fast: bool = False
    plan: Plan | None = None
    strict: bool = False
    error_budget: float = DEFAULT_ERROR_BUDGET
    fast_steps: tuple[int, int | None] = (0, None)  # a negative stop counts from the end
    sparse: bool = False  # implies `fast`
    sparse_share: tuple[float, float] = DEFAULT_SPARSE_SHARE  # where sparse steps start and end, as shares of the run
    exact_layers: tuple[str, ...] = ()  # names or glob patterns
    exact_tokens: TokenRanges = ()

    @property
    def precision(self) -> str:
        return "sparse" if self.sparse else "fast" if self.fast else "exact"

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings that can change a result, as a plan stores them and `parse` takes them."""
        found: dict[str, Any] = {"backend": list(self.backends) or "auto", "precision": self.precision}
        if self.fast:
            found |= {"error_budget": self.error_budget, "fast_steps": list(self.fast_steps)}
        if self.sparse:
            found["sparse_share"] = list(self.sparse_share)
        lists = {"exact_layers": list(self.exact_layers), "exact_tokens": list(map(list, self.exact_tokens))}
        return found | {name: value for name, value in lists.items() if value}

    def conflicts(self) -> str:
        """How these settings differ from those that their plan was saved with, if they do."""
        if not (saved := self.plan and self.plan.settings):
            return ""
        unset: dict[str, Any] = {"exact_layers": [], "exact_tokens": []}
        saved, own = unset | saved, unset | self.arguments
        names = [name for name in own if name in saved and saved[name] != own[name]]
        then, now = (", ".join(f"{name}={values[name]!r}" for name in names) for values in (saved, own))
        return then and Reason("plan_differs", then=then, now=now)


def backend_names(backend: BackendArg) -> tuple[str, ...]:
    source = ""
    if backend is None or backend == "auto":
        backend, source = os.environ.get("ATTNSWITCH_BACKEND") or "auto", " in ATTNSWITCH_BACKEND"
    if not isinstance(backend, (str, list, tuple)) or not backend:
        raise InputError(f"backend is {backend!r}. Pass 'auto', a name or a list of names: {', '.join(NAMES)}.")
    names = [str(name).strip().lower() for name in (backend.split(",") if isinstance(backend, str) else backend)]
    for name in names:
        if name != "auto" and name not in NAMES:
            guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, NAMES, 1))
            if name in PRECISIONS:
                guess = f" That is a precision, so set precision to {name!r} instead."
            raise InputError(f"Unknown backend {name!r}{source}.{guess} Choose from auto, {', '.join(NAMES)}.")
    return tuple(names[: names.index("auto")] if "auto" in names else names)


def is_approximate(name: str) -> bool:
    return name == DOWNCAST or (name in BACKENDS and not BACKENDS[name].exact)


def _pinned(plan: PlanArg) -> Plan | None:
    if plan is None:
        return None
    if not isinstance(plan, (Plan, str, os.PathLike)):
        raise InputError(f"plan is a {type(plan).__name__}. Pass the path of a saved plan.")
    plan = plan if isinstance(plan, Plan) else Plan.load(plan)
    here = [device.describe(local).name for local in device.local_devices()]
    if plan.choices and plan.choices.keys().isdisjoint(here):
        raise InputError(
            f"The plan was made for {', '.join(plan.choices)}, and this machine has {', '.join(here)}. "
            "Leave the plan out to tune here, then save a new one."
        )
    return plan


def parse(
    backend: BackendArg = "auto",
    precision: str | None = None,
    plan: PlanArg = None,
    strict: bool = False,
    *,
    error_budget: float | None = None,
    fast_steps: tuple[int | None, int | None] | None = None,
    exact_steps: int | None = None,
    exact_last_steps: int | None = None,
    sparse_share: tuple[float, float] | None = None,
    exact_layers: str | Sequence[str] | None = None,
    exact_tokens: Sequence[tuple[int | None, int | None]] | None = None,
) -> Settings:
    """Checks `patch`'s arguments. None, and the backend "auto", stand for the plan's value or else the default."""
    pinned = _pinned(plan)
    saved = _saved_settings(pinned)
    # A plan's budget and steps hold for its own precision.
    values = saved.arguments if saved and precision in (None, saved.precision) else {}
    values.pop("backend", None)
    if exact_steps is not None or exact_last_steps is not None:
        if fast_steps is not None:
            raise InputError("fast_steps says the same as exact_steps and exact_last_steps. Pass one or the other.")
        first, stop = values.get("fast_steps", (None, None))
        first = first if exact_steps is None else _count(exact_steps, "exact_steps")
        stop = stop if exact_last_steps is None else -_count(exact_last_steps, "exact_last_steps") or None
        values["fast_steps"] = first, stop
    if exact_steps is not None or (fast_steps is not None and _steps(fast_steps)[0] is not None):
        values.pop("sparse_share", None)  # a first step replaces the plan's share
    given = {
        "precision": precision,
        "error_budget": error_budget,
        "fast_steps": fast_steps,
        "sparse_share": sparse_share,
        "exact_layers": exact_layers,
        "exact_tokens": exact_tokens,
    }
    values |= {name: value for name, value in given.items() if value is not None}
    backends = saved.backends if saved and backend in (None, "auto") else backend_names(backend)
    return replace(_checked(backends, **values), plan=pinned, strict=strict)


def _saved_settings(plan: Plan | None) -> Settings | None:
    if plan is None or not plan.settings:
        return None
    try:
        stored = dict(plan.settings)
        names = stored.pop("backend")
        return _checked(() if names == "auto" else backend_names(names), **stored)
    except (InputError, KeyError, TypeError) as error:
        raise InputError(f"The plan's settings cannot be used. {error} Save a new plan, or leave it out.") from None


def _checked(
    backends: tuple[str, ...],
    *,
    precision: Any = "exact",
    error_budget: Any = None,
    fast_steps: Any = None,
    sparse_share: Any = None,
    exact_layers: Any = (),
    exact_tokens: Any = (),
) -> Settings:
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision!r}. Choose 'exact', 'fast' or 'sparse'.")
    first, stop = _steps((None, None) if fast_steps is None else fast_steps)
    if error_budget is None:
        error_budget = DEFAULT_SPARSE_BUDGET if precision == "sparse" else DEFAULT_ERROR_BUDGET
    if isinstance(error_budget, bool) or not (isinstance(error_budget, Real) and 0 < cast(float, error_budget) <= 1):
        raise InputError(f"error_budget is {error_budget!r}. Pass a relative error above 0 and up to 1, like 0.05.")
    return Settings(
        backends=backends,
        fast=precision != "exact",
        sparse=precision == "sparse",
        error_budget=float(error_budget),
        fast_steps=(first or 0, stop),
        sparse_share=_share(DEFAULT_SPARSE_SHARE if sparse_share is None else sparse_share),
        exact_layers=_layers(exact_layers),
        exact_tokens=_tokens(exact_tokens),
    )


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise InputError(f"{name} is {value!r:.60}. Pass a number of steps from 0 up.")
    return int(value)


def _share(value: Any) -> tuple[float, float]:
    match value:
        case (int() | float() as start, int() | float() as end) if 0 <= start <= end <= 1:
            return start, end
    raise InputError(f"sparse_share is {value!r}. Pass two rising shares from 0 to 1, like (0.2, 1).")


def _steps(value: Any) -> tuple[int | None, int | None]:
    match value:
        case (int() | None as first, int() | None as stop) if (first or 0) >= 0 and (
            stop is None or stop not in range(first or 0)
        ):
            return first, stop
    raise InputError(
        f"fast_steps is {value!r}. Pass (first step, step to stop at or None), like (2, None). "
        "A negative stop counts from the end, so (1, -1) leaves out the first step and the last."
    )


def _layers(value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"exact_layers is {value!r:.200}. Pass layers' names or patterns, like ['blocks.0.*'].")
    return tuple(name.strip() for name in names)


def _tokens(value: Any) -> TokenRanges:
    def is_range(pair: Any) -> bool:
        match pair:
            case (int() | None as start, int() | None as stop):
                return can_hold_a_token(start, stop)
        return False

    if not isinstance(value, (list, tuple)) or not all(map(is_range, value)):
        raise InputError(
            f"exact_tokens is {value!r:.200}. Pass a list of (start, stop) that each hold a token, read as Python "
            "slices, like [(0, 1560), (-256, None)]."
        )
    return tuple(map(tuple, value))
