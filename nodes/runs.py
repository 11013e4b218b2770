"""One run of a patched model or VAE: a fresh count, what it missed, then its report and console lines."""

import contextlib
import dataclasses
import logging
from collections.abc import Collection, Iterator

from ..patcher.errors import BackendUnavailable
from ..patcher.reasons import code_of, worded
from ..patcher.report import Report
from ..patcher.route import STOCK
from ..patcher.routing.router import Router
from ..patcher.settings import Settings
from ..patcher.verdict import with_verdict
from . import advice

_log = logging.getLogger("attnswitch")


def refusal(report: Report, backend: str) -> str:
    """Why a backend that was asked for ran no call; empty if it ran one, or there was none."""
    if not report.calls or any(row.backend == backend for row in report.calls):
        return ""
    reasons = (why for row in report.calls for name, why in row.refused.items() if name.split("/")[0] == backend)
    return next(reasons, report.calls[0].reason)


def _fallbacks(settings: Settings, report: Report) -> list[str]:
    asked = (name for name in settings.backends[:1] if name != STOCK)
    lines = [f"{name} was not used: {why}" for name in asked if (why := refusal(report, name))]
    if unplanned := sum(row.count for row in report.calls if row.code == "not_in_plan"):
        lines.append(
            f"The plan lacks {unplanned} of the calls, which ran on stock. A plan holds only the models and sizes "
            "that it was saved with: clear the plan box, or save a new one"
        )
    return lines


class Run:
    def __init__(self, router: Router, node: str, label: str = "attnswitch", nodes: Collection[str] = ()) -> None:
        """`nodes` made the model's patch, and `node` is the one that has the backend widget."""
        self.router, self.node, self.label, self._nodes = router, node, label, nodes
        self.other_sparse = False  # whether the checkpoint or another node has sparse attention of its own
        self.routed = self.misses = 0  # calls
        self.passes = 0
        self.calls_torch = False  # whether the model was seen to call torch's attention directly
        self._missed: dict[str, str] = {}
        self._sigma: object = None
        self._step = -1
        router.reset()

    def count_step(self, sigma: object) -> None:
        """A step's passes share one sigma tensor. Reading it would make the host wait, so steps are only counted."""
        if sigma is None or sigma is not self._sigma:
            self._sigma, self._step = sigma, self._step + 1
        self.router.set_step(self._step)

    def miss(self, name: str, reason: str) -> None:
        self.misses += 1
        self._missed[name] = reason

    def report(self) -> Report:
        settings, wording = self.router.settings, advice.wording(self._nodes or [self.node])
        report = self.router.report(wording)
        report.not_reached.update(self._missed)
        notes = [note for note in report.notes if code_of(note) != "plan_differs"]  # that one is in Python's words
        report.notes = [*(f"{line}." for line in self._warnings(report)), *notes]
        if report.verdict and self._missed and report.attention_share is not None:
            report.verdict[0] += " That leaves out what was not reached."
            shareless = dataclasses.replace(report, sampling_seconds=None, attention_share=None)
            report.verdict[-1] = with_verdict(shareless, settings, wording).verdict[-1]
        if report.verdict and self.other_sparse:
            report.verdict[-1] = "The checkpoint or another node already makes attention sparse, and that is kept."
        return report

    def _warnings(self, report: Report) -> list[str]:
        """Where the run was not what the widgets asked for. A plan's settings are a model's, not a VAE's."""
        repeat = advice.to_repeat_plan(self.router.settings, self._nodes) if self._nodes else ""
        return [*filter(None, [repeat]), *_fallbacks(self.router.settings, report)]

    def require_calls(self) -> None:
        """With `strict`, a named backend must have had calls to run."""
        settings = self.router.settings
        if settings.strict and settings.backends and not (report := self.router.report()).calls:
            report.not_reached.update(self._missed)
            why = "; ".join(report.missed()) or "the model has attention of its own"
            raise BackendUnavailable(f"No call reached {settings.backends[0]} ({why}). Turn strict off to run anyway.")

    def end(self, *remarks: str) -> Report:
        """Writes the console lines."""
        report = self.report()
        missed = [f"not reached: {line}" for line in report.missed()]
        parts = [report.summary(), *self._warnings(report), *missed, *remarks]
        verdict = report.verdict if report.sampling_seconds else []
        _log.info("%s: %s", self.label, "\n  ".join(["; ".join(parts), *verdict]))
        return report

    @contextlib.contextmanager
    def naming_the_node(self) -> Iterator[None]:
        """ComfyUI shows an error on the sampler, though the widgets to change are on our node."""
        try:
            yield
        except BackendUnavailable as error:
            if str(error).startswith(self.node):
                raise
            text = worded(error.args[0], advice.wording(self._nodes or [self.node]))
            raise BackendUnavailable(f"{self.node}, backend: {text}") from None
