"""The start and end of a run: a fresh count, then one line on the console."""

import contextlib
import logging
from collections.abc import Iterator

from ..patcher.report import Report
from ..patcher.routing.offers import STOCK
from ..patcher.routing.router import Router
from ..patcher.settings import Settings

_log = logging.getLogger("attnswitch")


def refusal(report: Report, backend: str) -> str:
    """Why a backend that was asked for ran no call; empty if it ran one, or there was none."""
    if not report.calls or any(row.backend == backend for row in report.calls):
        return ""
    reasons = (why for row in report.calls for name, why in row.refused.items() if name.split("/")[0] == backend)
    return next(reasons, report.calls[0].reason)


def fallbacks(settings: Settings, report: Report) -> list[str]:
    asked = (name for name in settings.backends[:1] if name != STOCK)
    return [f"{name} was not used: {why}" for name in asked if (why := refusal(report, name))]


class Run:
    report: Report  # set when the run ends


@contextlib.contextmanager
def counted(router: Router, label: str) -> Iterator[Run]:
    router.reset()
    run, ending = Run(), ["stopped early"]
    try:
        yield run
        ending = []
    finally:
        report = run.report = router.report()
        _log.info("%s: %s", label, "; ".join([report.summary(), *fallbacks(router.settings, report), *ending]))
