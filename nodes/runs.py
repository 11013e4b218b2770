"""The start and end of a run: a fresh count, then one line on the console."""

import contextlib
import logging
from collections.abc import Iterator

from ..patcher.report import Report
from ..patcher.router import Router
from ..patcher.routes import STOCK

_log = logging.getLogger("attnswitch")


def refusal(report: Report, backend: str) -> str:
    """Why a backend that was asked for ran no call; empty if it ran one, or there was none."""
    if not report.calls or any(row.backend == backend for row in report.calls):
        return ""
    reasons = (why for row in report.calls for name, why in row.refused.items() if name.split("/")[0] == backend)
    return next(reasons, report.calls[0].reason)


def fallbacks(router: Router) -> list[str]:
    report = router.report()
    asked = (name for name in router.settings.backends[:1] if name != STOCK)
    return [f"{name} was not used: {why}" for name in asked if (why := refusal(report, name))]


@contextlib.contextmanager
def counted(router: Router, label: str) -> Iterator[None]:
    router.reset()
    ending = ["stopped early"]
    try:
        yield
        ending = []
    finally:
        _log.info("%s: %s", label, "; ".join([router.report().summary(), *fallbacks(router), *ending]))
