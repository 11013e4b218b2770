"""The lines that open a report: attention's share of the run, the time saved, and what would help next.

Each figure comes from timings on this machine. Where one is missing, its sentence is left out.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..installer import suggestions
from . import device as devices
from .context import is_autoencoder
from .execution.available_routes import FEWEST_SPARSE_TOKENS
from .reasons import PYTHON, Wording, code_of
from .report import Report, Row, Verdict
from .route import SPARSE, STOCK, is_sparse
from .settings import DEFAULT_SPARSE_BUDGET, Settings, is_approximate

_UNTIMED_WORK = 0.05  # the share of the work that may lack a timing
_WORTH_MORE = 0.15  # below this share of the run, no kernel would make a difference that shows
_SPARSE_TOKENS = 4096  # from here on, sparse attention is worth recommending
_DENSE_OPTIONS = {"grad", "exact_only", "causal", "window", "softcap", "dropout"}
_DENSE_STEPS = ("dense_step", "first_step", "exact_step")
_METHODS = {"sparse": "sparse attention", "quantised": "a quantised kernel", "half": "half precision"}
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


def source_of_gain(routes: Iterable[str], allows_sparse: bool) -> str:
    """A sentence that credits a gain to what really ran."""
    routes = list(routes)
    unused = ", not from sparse attention" if allows_sparse and not any(map(is_sparse, routes)) else ""
    return f"The gain is from {methods(routes) or 'a faster exact kernel'}{unused}."


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _share_line(report: Report) -> str:
    if report.attention_share is None or not report.sampling_seconds:
        seconds = report.attention_seconds
        return "" if seconds is None else f"Attention took {duration(seconds)} in all."
    share = f"about {report.attention_share:.0%}" if report.attention_share >= 0.01 else "under 1%"
    return sentences(
        f"Attention took {share} of the sampling time, which was {duration(report.sampling_seconds)}.",
        f"That leaves out {duration(report.compile_seconds)} of compiling." if report.compile_seconds else "",
    )


def _saving_line(report: Report, wording: Wording) -> str:
    saved, spent = report.saved_seconds, report.tuning_seconds
    tuning = f"Tuning took {duration(spent)}." if spent else ""
    if all(row.backend == STOCK for row in report.calls):
        return sentences("No time was saved: every call ran on stock, the attention that you had already.", tuning)
    if saved is None:
        unknown = f"The time saved is not known, as stock was not timed on these calls. {wording.measure}."
        return sentences(unknown, tuning)
    if spent and saved + spent > 0:
        tuning = f"That includes {duration(spent)} of tuning, without which it saves about {duration(saved + spent)}."
    if saved < 0:
        return sentences(f"That is about {duration(-saved)} more than stock would have taken.", tuning)
    return sentences(f"attnswitch saved about {duration(saved)}, going by its timings of stock.", tuning)


def _error_line(report: Report, settings: Settings) -> str:
    """Which approximations ran, and their error. Empty if none did."""
    if not (rows := [row for row in report.calls if approximations(row.route)]):
        return ""
    total = sum(row.count for row in report.calls)
    if sparse := [row for row in rows if row.sparse]:
        calls = sum(row.count for row in sparse)
        density = sum(row.count * (row.density or 1) for row in sparse) / calls
        ran = f"Sparse attention ran in {calls:,} of {total:,} calls, and computed {density:.0%} of their scores."
    else:
        ran = f"{sum(row.count for row in rows):,} of {total:,} calls used {methods(row.route for row in rows)}."
    if not (errors := [row.error for row in rows if row.error is not None]):
        return ran
    return f"{ran} The largest error in a layer was {max(errors):.1%}, of the {100 * settings.error_budget:g}% allowed."


@functools.cache
def _package(device: devices.Device, fast: bool) -> str:
    """The sentence that recommends a kernel package for this card, if one is worth having."""
    if device.kind != "nvidia":
        return ""
    found = suggestions.suggest_kernel(device, torch.__version__, torch.version.cuda, fast)
    return found.sentence if found else ""


def _suits_sparse(row: Row) -> bool:
    options = {word.partition("=")[0] for word in row.options.split()}
    dense = options & _DENSE_OPTIONS or row.mask == "bias" or row.dtype == "float64" or is_autoencoder(row.component)
    return min(row.shape[2:4]) >= _SPARSE_TOKENS and not dense


class NotSparse(NamedTuple):
    """Why no call of a sparse run was sparse."""

    sentence: str  # with the remedy, if a setting is one
    needs_larger_budget: bool = False


def _change(wording: Wording, verb: str, setting: str) -> str:
    """A setting that the user has not made comes from a plan."""
    return f"{verb} {wording.names[setting]}" if setting in wording.names else wording.no_plan


def _fewer_dense_steps(settings: Settings, wording: Wording) -> str:
    (first, stop), (start, end) = settings.fast_steps, settings.sparse_share
    limits = [
        (first > 0, "lower", "exact_steps"),
        (stop is not None and stop < 0, "lower", "exact_last_steps"),
        (stop is not None and stop >= 0, "widen", "fast_steps"),
        (start > 0, "lower", "start_percent"),
        (end < 1, "raise", "end_percent"),
    ]
    return " and ".join(dict.fromkeys(_change(wording, verb, name) for is_set, verb, name in limits if is_set))


def why_not_sparse(calls: Sequence[Row], settings: Settings, wording: Wording = PYTHON) -> NotSparse:
    rows = [row for row in calls if not is_autoencoder(row.component)] or calls
    if not (long := [row for row in rows if min(row.shape[2:4]) >= FEWEST_SPARSE_TOKENS]):
        return NotSparse(
            f"No call ran sparse: that takes {FEWEST_SPARSE_TOKENS:,} tokens or more, and the longest had "
            f"{max(min(row.shape[2:4]) for row in rows):,}. A larger picture or a longer clip has more."
        )
    # Steps and layers that were kept dense are the cause only if no other call had its chance.
    held_back = (*_DENSE_STEPS, "exact_layer")
    row = max(long, key=lambda row: (row.code == "no_structure", row.code not in held_back, _work(row)))
    cause = row.reason if row.code == "no_structure" else row.refused.get(SPARSE, row.reason)
    code, remedy, more_error = code_of(cause), "", _change(wording, "raise", "error_budget")
    if code == "trained_sparse":
        return NotSparse(f"No call ran sparse: {cause}. For its speed, use the sparse attention that it was made for.")
    if code == "asked":
        cause, remedy = "the backend is stock", wording.auto
    elif code == "exact_layer":
        cause, remedy = "every layer was kept exact", _change(wording, "name fewer layers in", "exact_layers")
    elif code in _DENSE_STEPS:
        cause, remedy = "every step was kept dense", _fewer_dense_steps(settings, wording)
    elif code == "no_structure" and settings.exact_tokens:
        cause = "the exact tokens and the error budget let too little be skipped to gain"
        remedy = f"{_change(wording, 'name fewer tokens in', 'exact_tokens')}, or {more_error}"
    elif code == "no_structure" and settings.error_budget < 1:
        cause, remedy = "the error budget lets too little be skipped to gain", more_error
    elif code == "no_structure":
        cause = "no error budget would skip enough to gain"
    found = f"No call ran sparse. In the calls of {row.shape[2]:,} tokens, {cause}."
    return NotSparse(f"{found} To allow it, {remedy}." if remedy else found, more_error in remedy)


def next_step(report: Report, settings: Settings, wording: Wording) -> str:
    """What would help most. tests/core/test_verdict.py follows each piece of advice."""
    if settings.sparse and not any(row.sparse for row in report.calls):
        return why_not_sparse(report.calls, settings, wording).sentence
    if report.attention_share is not None and report.attention_share < _WORTH_MORE:
        if (report.saved_seconds or 0) + report.tuning_seconds > 0:
            return "Attention now takes so little of this run that there is not much more to gain."
        return "Attention is too small a part of this run for a faster kernel to show. It grows with size and length."
    heaviest = max(report.calls, key=_work)
    if heaviest.backend in settings.backends:
        named = f"the backend is set to {heaviest.backend}, so nothing else was timed"
        return f"Next: {named}. To take the fastest, {wording.auto}."
    if _suits_sparse(heaviest) and not settings.sparse:
        return f"Next: try sparse attention, which suits calls this long and changes details: {wording.sparse}."
    if package := _package(devices.describe(torch.device(heaviest.device)), settings.fast):
        return f"Next: {package}"
    if not settings.fast and "needs_fast" in map(code_of, heaviest.refused.values()):
        return f"Next: try the quantised kernel that is installed, which changes details: {wording.fast}."
    held_back = any(row.code == "no_structure" for row in report.calls) or "over_budget" in map(code_of, report.notes)
    is_strict = settings.sparse and settings.error_budget < DEFAULT_SPARSE_BUDGET
    if settings.fast and settings.error_budget < 1 and (held_back or is_strict):
        more_error = _change(wording, "raise", "error_budget")
        return f"Next: the error budget held some calls back. For more speed and more change, {more_error}."
    return "attnswitch knows of nothing else that would speed up these calls on this machine."


def unused_backend(report: Report, settings: Settings) -> str:
    """A sentence, if the first backend that was asked for ran no call."""
    name = settings.backends[0] if settings.backends else STOCK
    return f"{name} was not used: {why}" if name != STOCK and (why := report.why_unused(name)) else ""


def with_verdict(report: Report, settings: Settings, wording: Wording = PYTHON) -> Report:
    """The same report in a front end's words, with its totals and its opening lines filled in."""
    report.reword(wording)
    if report.calls:
        _add_totals(report)
        report.verdict = Verdict(
            share=_share_line(report),
            saving=_saving_line(report, wording),
            error=_error_line(report, settings),
            next_step=next_step(report, settings, wording),
        )
    return report
