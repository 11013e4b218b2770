"""The lines that open a report: attention's share of the run, the time saved, and what would help next.

Each figure comes from timings on this machine. Where one is missing, its sentence is left out.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import torch

from . import device as devices
from .context import is_autoencoder
from .execution.offers import FEWEST_SPARSE_TOKENS
from .reasons import COMMAND_LINE as COMMAND_LINE
from .reasons import Reason, Wording, code_of, worded
from .report import Report, Row
from .route import SPARSE, STOCK, is_sparse
from .settings import DEFAULT_SPARSE_BUDGET, Settings, is_approximate

_UNTIMED_WORK = 0.05  # the share of the work that may lack a timing
_WORTH_MORE = 0.15  # below this share of the run, no kernel would make a difference that shows
_SPARSE_TOKENS = 4096  # from here on, sparse attention is worth recommending
_DENSE_OPTIONS = {"grad", "exact_only", "causal", "window", "softcap", "dropout"}
_HELD_BACK = ("dense_step", "first_step", "exact_step", "exact_layer")
# By the code of why a call was dense: that in a user's words, and the advice that lifts it.
_LIFTS = {
    "asked": ("stock_named", "allow_auto"),
    "not_in_plan": ("size_not_in_plan", "allow_unplanned"),
    "exact_layer": ("kept_exact", "allow_layers"),
    "exact_step": ("kept_dense", "allow_steps"),
    "dense_step": ("kept_dense", "allow_steps"),
    "no_structure": ("over_this_budget", "allow_error"),
}
_METHODS = {"sparse": "sparse attention", "quantised": "a quantised kernel", "half": "half precision"}
SAVINGS = ("all_stock", "saving_unknown", "saved", "lost")  # the codes of the line about time saved
_size_and_place = operator.attrgetter("component", "shape", "dtype", "mask")


def _work(row: Row) -> float:
    return row.count * math.prod(row.shape) * row.live


def _timed(rows: Sequence[Row]) -> bool:
    """Whether nearly all of these rows' work has a timing."""
    untimed = sum(_work(row) for row in rows if row.seconds is None)
    return any(row.seconds is not None for row in rows) and untimed <= _UNTIMED_WORK * sum(map(_work, rows))


def _stock_seconds(row: Row, rows: Sequence[Row]) -> float | None:
    """What stock takes for a call of this row: as timed in this run if it was, else by the autotuner's ratio."""
    if row.backend == STOCK:
        return row.seconds
    like = [other for other in rows if _size_and_place(other) == _size_and_place(row)]
    for other in like:
        if other.backend == STOCK and other.seconds:
            return other.seconds
    # A sparse route's gain changes with each call's density, so only a dense one's can stand for the row.
    return next((r.seconds * r.gain for r in (row, *like) if r.seconds and r.gain and not r.sparse), None)


def _add_totals(report: Report) -> None:
    """Fills in the report's totals from its rows."""
    rows = [row for row in report.calls if row.sampling_count] or report.calls  # a VAE's one call has no timing
    if not _timed(rows):
        return
    timed = [(row, row.seconds) for row in rows if row.seconds is not None]
    report.attention_seconds = sum(row.count * seconds for row, seconds in timed)
    sampling = sum(row.sampling_count * seconds for row, seconds in timed)
    if report.sampling_seconds and 0 < sampling <= report.sampling_seconds:
        report.attention_share = sampling / report.sampling_seconds
    stock = [_stock_seconds(row, rows) for row, _ in timed]
    if None not in stock:
        saved = sum(row.count * ((t or 0) - own) for (row, own), t in zip(timed, stock, strict=True))
        report.saved_seconds = saved - report.tuning_seconds


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms" if seconds >= 1e-3 else "under 1 ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} minutes"


def approximations(route: str) -> set[str]:
    """The ways in which a route such as "cpu/sparse/bfloat16" gives up exactness: "sparse", "quantised", "half"."""
    backend, *parts = route.split("/")
    half = "float16" in parts or "bfloat16" in parts
    ways = {"sparse": is_sparse(route), "quantised": is_approximate(backend), "half": half}
    return {way for way, applies in ways.items() if applies}


def methods(routes: Iterable[str]) -> str:
    """The approximations of these routes, in words. Empty if all are exact."""
    used = {way for route in routes for way in approximations(route)}
    return " and ".join(words for way, words in _METHODS.items() if way in used)


def _share_line(report: Report) -> str:
    if report.attention_share is not None and report.sampling_seconds:
        share = f"about {report.attention_share:.0%}" if report.attention_share >= 0.01 else "under 1%"
        compiling = Reason("compiling", time=duration(report.compile_seconds)) if report.compile_seconds else ""
        return Reason("share", share=share, time=duration(report.sampling_seconds), compiling=compiling)
    return "" if report.attention_seconds is None else Reason("total", time=duration(report.attention_seconds))


def _saving_line(report: Report) -> Reason:
    saved, spent = report.saved_seconds, report.tuning_seconds
    tuning = Reason("tuning_cost", time=duration(spent)) if spent else ""
    if all(row.backend == STOCK for row in report.calls):
        return Reason("all_stock", tuning=tuning)
    if saved is None:
        return Reason("saving_unknown", tuning=tuning)
    if spent and saved + spent > 0:
        tuning = Reason("tuning_included", time=duration(spent), later=duration(saved + spent))
    return Reason("lost" if saved < 0 else "saved", time=duration(abs(saved)), tuning=tuning)


def approximation_line(report: Report, settings: Settings) -> str:
    """Which approximations ran, and their error. Empty if none did."""
    rows = [row for row in report.calls if approximations(row.route)]
    errors = [row.error for row in rows if row.error is not None]
    error = Reason("largest_error", error=max(errors), percent=100 * settings.error_budget) if errors else ""
    facts = {"total": sum(row.count for row in report.calls), "error": error}
    if sparse := [row for row in rows if row.sparse]:
        calls = sum(row.count for row in sparse)
        density = sum(row.count * (row.density or 1) for row in sparse) / calls
        return Reason("ran_sparse", calls=calls, density=density, **facts)
    calls = sum(row.count for row in rows)
    return Reason("ran_approximate", calls=calls, methods=methods(row.route for row in rows), **facts) if rows else ""


@functools.cache
def _package(device: devices.Device, fast: bool) -> str:
    """The sentence that recommends a kernel package for this card, if one is worth having."""
    if device.kind != "nvidia":
        return ""
    from ..installer.suggestions import suggest_kernel  # only the installer knows what can be installed

    found = suggest_kernel(device, torch.__version__, torch.version.cuda, fast)
    return found.sentence if found else ""


def _suits_sparse(row: Row) -> bool:
    options = {word.partition("=")[0] for word in row.options.split()}
    dense = options & _DENSE_OPTIONS or row.mask == "bias" or row.dtype == "float64" or is_autoencoder(row.component)
    return min(row.shape[2:4]) >= _SPARSE_TOKENS and not dense


def why_not_sparse(calls: Sequence[Row], settings: Settings) -> Reason:
    """For a sparse run in which no call was sparse: the cause, and the remedy if a setting is one."""
    rows = [row for row in calls if not is_autoencoder(row.component)] or calls
    if not (long := [row for row in rows if min(row.shape[2:4]) >= FEWEST_SPARSE_TOKENS]):
        return Reason("none_long", tokens=FEWEST_SPARSE_TOKENS, longest=max(min(row.shape[2:4]) for row in rows))
    # Steps and layers that were kept dense are the cause only if no other call had its chance.
    row = max(long, key=lambda row: (row.code == "no_structure", row.code not in _HELD_BACK, _work(row)))
    why, remedy = row.reason if row.code == "no_structure" else row.refused.get(SPARSE, row.reason), ""
    if code_of(why) == "no_structure" and settings.exact_tokens:
        why, remedy = Reason("tokens_or_budget"), Reason("allow_tokens")
    elif code_of(why) == "no_structure" and settings.error_budget == 1:
        why = Reason("over_any_budget")
    elif code_of(why) in _LIFTS:
        why, remedy = map(Reason, _LIFTS[code_of(why)])
    return Reason("none_sparse", tokens=row.shape[2], why=why, remedy=remedy)


def next_step(report: Report, settings: Settings) -> Reason:
    if settings.sparse and not any(row.sparse for row in report.calls):
        return why_not_sparse(report.calls, settings)
    if report.attention_share is not None and report.attention_share < _WORTH_MORE:
        return Reason("little_left" if (report.saved_seconds or 0) + report.tuning_seconds > 0 else "little_attention")
    heaviest = max(report.calls, key=_work)
    plan = Reason("plan_lacks_it") if settings.plan else ""
    if heaviest.backend in settings.backends:
        return Reason("next_auto", name=heaviest.backend)
    if heaviest.code == "not_in_plan":
        return Reason("next_unplanned")
    if _suits_sparse(heaviest) and not settings.sparse:
        return Reason("next_sparse", plan=plan)
    if package := _package(devices.describe(torch.device(heaviest.device)), settings.fast):
        return Reason("next_package", sentence=package)
    if not settings.fast and "needs_fast" in map(code_of, heaviest.refused.values()):
        return Reason("next_fast", plan=plan)
    held_back = any(row.code == "no_structure" for row in report.calls) or "over_budget" in map(code_of, report.notes)
    strict = settings.sparse and settings.error_budget < DEFAULT_SPARSE_BUDGET
    return Reason(
        "next_budget" if settings.fast and settings.error_budget < 1 and (held_back or strict) else "nothing_more"
    )


def with_verdict(report: Report, settings: Settings, wording: Wording | None = None) -> Report:
    """The same report, with its totals and its opening lines filled in. The last line is the next step."""
    wording = wording or Wording()
    report.reword(wording)
    if report.calls:
        _add_totals(report)
        lines = _share_line(report), _saving_line(report), approximation_line(report, settings)
        report.verdict = [worded(line, wording) for line in (*lines, next_step(report, settings)) if line]
    return report
