"""One run of a patched model or VAE: a fresh count, what it missed, then its report and console lines."""

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

from ..patcher.errors import BackendUnavailable
from ..patcher.masks.lowering import forget_masks
from ..patcher.reasons import Reason, code_of, worded
from ..patcher.report import Report
from ..patcher.route import STOCK
from ..patcher.routing import schedule
from ..patcher.routing.router import Router
from ..patcher.settings import Settings
from ..patcher.verdict import with_verdict
from . import advice, layers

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
    def __init__(
        self, router: Router, node: str, label: str = "attnswitch", nodes: Collection[str] = (),
        model: nn.Module | None = None, compiled: bool = False,
    ) -> None:  # fmt: skip
        """`nodes` made the model's patch, and `node` is the one that has the backend widget."""
        self.router, self.node, self.label, self._nodes, self.compiled = router, node, label, nodes, compiled
        self.module_names = {} if model is None else layers.module_names(model)
        self.other_sparse = False  # whether the checkpoint or another node has sparse attention of its own
        self.routed = self.misses = 0  # calls
        self.passes = 0
        self.calls_torch = False  # whether the model was seen to call torch's attention directly
        self._missed: dict[str, str] = {}
        self._kept = Counter[str]()
        self.switched_off: set[str] = set()  # other nodes whose attention gave NaN
        router.reset()

    def miss(self, name: str, reason: str) -> None:
        self.misses += 1
        self._missed[name] = reason

    def keep_with(self, other: str) -> None:
        """Counts a call that another node's code has computed."""
        self._kept[other] += 1
        self.miss(other, Reason("kept_by_node", calls=self._kept[other]))

    def report(self) -> Report:
        settings, wording = self.router.settings, advice.wording(self._nodes or [self.node])
        report = self.router.report(wording)
        report.not_reached.update(self._missed)
        notes = [note for note in report.notes if code_of(note) != "plan_differs"]  # that one is in Python's words
        report.notes = [*(f"{line}." for line in self._warnings(report)), *notes]
        if unused := schedule.unknown_layers(settings, dict.fromkeys(row.layer for row in report.layers)):
            report.notes.append(Reason("unused_layers", **unused.facts))
        if self.compiled:
            report.notes.append(Reason("under_compile"))
        if report.verdict and self._missed:  # the share of the rest is no ground for advice
            shareless = dataclasses.replace(report, sampling_seconds=None, attention_share=None)
            report.verdict[-1:] = [Reason("partly_reached"), with_verdict(shareless, settings, wording).verdict[-1]]
        if report.verdict and self.other_sparse:
            report.verdict[-1] = Reason("other_sparse")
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
        forget_masks()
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
            text = worded(error.args[0], advice.wording(self._nodes or [self.node]))
            raise BackendUnavailable(f"{self.node}, backend: {text}") from None
