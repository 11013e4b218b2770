"""One run of a patched model or VAE: a fresh count, what it missed, then its report and console lines."""

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator

from torch import nn

from ..patcher.errors import BackendUnavailable
from ..patcher.masks.lowering import forget_masks
from ..patcher.reasons import code_of, worded
from ..patcher.report import Report
from ..patcher.routing import schedule
from ..patcher.routing.router import Router
from ..patcher.verdict import next_step, unused_backend
from . import advice, layers

_log = logging.getLogger("attnswitch")


class NodeRun:
    def __init__(
        self,
        router: Router,
        node: str,
        label: str = "attnswitch",
        *,
        widgets: advice.Widgets | None = None,
        model: nn.Module | None = None,
        compiled: bool = False,
    ) -> None:
        """`widgets` made the model's patch, and `node` is the one that has the backend widget."""
        self.router, self.node, self.label, self.compiled = router, node, label, compiled
        self._widgets, self._wording = widgets, advice.wording(widgets or {node: {}})
        self.why_dense: str | None = None  # for a model that was trained for a sparse pattern of its own
        self._replacements: dict[str, None] = {}  # other nodes' functions in place of attention layers' own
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
        self.miss(other, f"this node computes attention itself, so {self._kept[other]:,} of the calls stayed with it")

    def note_silent(self, layer: str, replacement: str) -> None:
        """For an attention layer that ran, and made no call that was met."""
        self.miss(layer, "another node replaced its code" if replacement else "it has a kernel of its own")
        self._replacements |= {replacement: None} if replacement else {}

    def report(self) -> Report:
        settings, wording = self.router.settings, self._wording
        report = self.router.report(wording)
        report.not_reached.update(self._missed)
        notes = [note for note in report.notes if code_of(note) != "plan_differs"]  # that one is in Python's words
        report.notes = [*(f"{line}." for line in self._warnings(report)), *notes]
        if unused := schedule.unknown_layers(settings, dict.fromkeys(row.layer for row in report.layers)):
            report.notes.append(unused)
        if self.compiled:
            report.notes.append("Under torch.compile, attention that another node computes itself is not counted.")
        if self._replacements:
            report.verdict.obstacle = (
                f"Another node has replaced this model's attention ({', '.join(self._replacements)}), so those layers "
                "get neither sparse attention nor the guard. Remove that node to have them."
            )
        if report.calls and self._missed:  # the share of the rest is no ground for advice
            report.verdict.coverage = "These figures leave out the attention that was not reached."
            report.verdict.next_step = next_step(dataclasses.replace(report, attention_share=None), settings, wording)
        if report.calls and self.other_sparse:
            report.verdict.next_step = (
                "The checkpoint or another node already makes attention sparse, and that is kept."
            )
        return report

    def _warnings(self, report: Report) -> list[str]:
        """Where the run was not what the widgets asked for. A plan's settings are a model's, not a VAE's."""
        repeat = advice.to_repeat_plan(self.router.settings, self._widgets) if self._widgets else ""
        return list(filter(None, [repeat, unused_backend(report, self.router.settings)]))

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
        tuned = [note for note in report.notes if code_of(note) == "plan_lacks"]
        parts = [report.summary(), *self._warnings(report), *tuned, *missed, *remarks]
        verdict = report.verdict.lines() if report.sampling_seconds else []
        _log.info("%s: %s", self.label, "\n  ".join(["; ".join(parts), *verdict]))
        return report

    @contextlib.contextmanager
    def naming_the_node(self) -> Iterator[None]:
        """ComfyUI shows an error on the sampler, though the widgets to change are on our node."""
        try:
            yield
        except BackendUnavailable as error:
            text = worded(error.args[0], self._wording)
            raise BackendUnavailable(f"{self.node}, backend: {text}") from None
