"""The lines that open a report: attention's share of the run, the time saved, and what would help next.

Each figure comes from timings on this machine. Where one is missing, its sentence is left out.
"""

import functools
import math
import operator
from collections.abc import Sequence

import torch

from . import device as devices
from .context import is_autoencoder
from .execution.offers import FEWEST_SPARSE_TOKENS
from .reasons import COMMAND_LINE as COMMAND_LINE
from .reasons import Wording, code_of
from .report import Report, Row
from .route import SPARSE, STOCK
from .settings import DEFAULT_SPARSE_BUDGET, Settings

_UNTIMED_WORK = 0.05  # the share of the work that may lack a timing
_WORTH_MORE = 0.15  # below this share of the run, no kernel would make a difference that shows
_SPARSE_TOKENS = 4096  # from here on, sparse attention is worth recommending
_DENSE_OPTIONS = {"grad", "exact_only", "causal", "window", "softcap", "dropout"}
_size_and_place = operator.attrgetter("component", "shape", "dtype", "mask")


def _work(row: Row) -> float:
    return row.count * math.prod(row.shape) * row.live


def _timed(rows: Sequence[Row]) -> bool:
    """Whether nearly all of these rows' work has a timing."""
    untimed = sum(_work(row) for row in rows if row.seconds is None)
    return any(row.seconds is not None for row in rows) and untimed <= _UNTIMED_WORK * sum(map(_work, rows))


def _stock_seconds(row: Row, rows: Sequence[Row]) -> float | None:
    """What stock takes for a call of this row: as timed in this run if it was, else by the race's ratio."""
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
        report.saved_seconds = sum(row.count * ((t or 0) - own) for (row, own), t in zip(timed, stock, strict=True))


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms" if seconds >= 1e-3 else "under 1 ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} minutes"


def _share_line(report: Report) -> str:
    if report.attention_share is not None and report.sampling_seconds:
        share = f"about {report.attention_share:.0%}" if report.attention_share >= 0.01 else "under 1%"
        return f"Attention took {share} of the sampling time, which was {_duration(report.sampling_seconds)}."
    return "" if report.attention_seconds is None else f"Attention took {_duration(report.attention_seconds)} in all."


def _saving_line(report: Report, wording: Wording) -> str:
    if all(row.backend == STOCK for row in report.calls):
        return "No time was saved: every call ran on stock, the attention that you had already."
    if report.saved_seconds is None:
        return f"The time saved is not known, as stock was not timed on these calls. {wording.measure}."
    if report.saved_seconds < 0:
        return f"That is about {_duration(-report.saved_seconds)} more than stock would have taken."
    return f"attnswitch saved about {_duration(report.saved_seconds)}, going by its timings of stock."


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


def _remedy(code: str, wording: Wording) -> str:
    """What lifts a reason, if a setting does."""
    remedies = {"asked": wording.auto, "not_in_plan": wording.no_plan, "exact_layer": wording.layers}
    return (remedies | dict.fromkeys(("exact_step", "dense_step"), wording.steps)).get(code, "")


def _why_not_sparse(rows: Sequence[Row], wording: Wording) -> str:
    if any(row.code == "no_structure" for row in rows):
        return f"No call ran sparse, as none would gain within the error budget. To allow more error, {wording.budget}."
    rows = [row for row in rows if not is_autoencoder(row.component)] or rows
    if not (long := [row for row in rows if min(row.shape[2:4]) >= FEWEST_SPARSE_TOKENS]):
        return f"No call ran sparse: that takes {FEWEST_SPARSE_TOKENS:,} tokens or more, as in a large picture."
    # Steps and layers that were kept dense are the cause only if no other call had its chance.
    row = max(
        long, key=lambda row: (row.code not in ("dense_step", "first_step", "exact_step", "exact_layer"), _work(row))
    )
    reason = row.refused.get(SPARSE, row.reason)
    why = "the backend is stock" if code_of(reason) == "asked" else reason
    remedy = _remedy(code_of(reason), wording)
    return f"No call ran sparse. For {row.size}: {why}." + (remedy and f" To allow it, {remedy}.")


def _next_step(report: Report, settings: Settings, wording: Wording) -> str:
    if settings.sparse and not any(row.sparse for row in report.calls):
        return _why_not_sparse(report.calls, wording)
    if report.attention_share is not None and report.attention_share < _WORTH_MORE:
        if (report.saved_seconds or 0) > 0:
            return "Attention now takes so little of this run that there is not much more to gain."
        return "Attention is too small a part of this run for a faster kernel to show. It grows with size and length."
    heaviest = max(report.calls, key=_work)
    device = devices.describe(torch.device(heaviest.device))
    if settings.backends and heaviest.code == "asked":
        return f"Next: the backend was chosen by name, so nothing else was timed. To take the fastest, {wording.auto}."
    if heaviest.code == "not_in_plan":
        return f"Next: the plan lacks these calls, so they stayed on stock. To have them timed, {wording.no_plan}."
    if _suits_sparse(heaviest) and not settings.sparse:
        return f"Next: try sparse attention, which suits calls this long and changes details: {wording.sparse}."
    if package := _package(device, settings.fast):
        return f"Next: {package}"
    if not settings.fast and "needs_fast" in map(code_of, heaviest.refused.values()):
        return f"Next: try the quantised kernel that is installed, which changes details: {wording.fast}."
    if any(row.code == "no_structure" for row in report.calls):
        return f"Next: some calls stayed dense to keep within the error budget. To allow more error, {wording.budget}."
    if settings.sparse and settings.error_budget < DEFAULT_SPARSE_BUDGET:
        return f"Next: this error budget is strict. For more speed and more change in details, {wording.budget}."
    return "attnswitch knows of nothing else that would speed up these calls on this machine."


def with_verdict(report: Report, settings: Settings, wording: Wording | None = None) -> Report:
    """The same report, with its totals and its opening lines filled in."""
    wording = wording or Wording()
    report.reword(wording)
    if report.calls:
        _add_totals(report)
        lines = (_share_line(report), _saving_line(report, wording), _next_step(report, settings, wording))
        report.verdict = list(filter(None, lines))
    return report
