"""What a comparison found, as figures and in words. Each line comes from the routes that ran and their times."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..patcher import verdict
from ..patcher.errors import InputError
from ..patcher.plan import Plan
from ..patcher.reasons import PYTHON, Wording, code_of, worded
from ..patcher.report import NOT_RUN, table, wrapped
from ..patcher.route import STOCK
from .quality import IDENTICAL, decibels
from .trials import Picture, Trial

GUIDE = (
    "PSNR is against stock, and above about 40 dB a difference is hard to see. "
    "SSIM, flicker and contrast are 1 where they match stock's."
)
DEFAULT_FPS, DEFAULT_SAMPLE_RATE = 16, 24_000
COLUMNS = (
    *("setting", "seconds", "speed-up", "peak MB", "PSNR", "audio", "worst frame"),
    *("SSIM", "flicker", "contrast", "sparse calls", "note"),
)
_APPROXIMATE_KEY = re.compile(r" (fast|sparse)\b")  # in a plan


@dataclass
class Comparison:
    """One job on stock attention and on each setting."""

    seeds: list[int]
    min_psnr: float | None = None
    wording: Wording = PYTHON
    stock: Trial = field(default_factory=lambda: Trial(STOCK))
    rows: list[Trial] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # the settings that gave no picture, and why
    notes: list[str] = field(default_factory=list)
    winner: Trial | None = None  # without `min_psnr`, none if no setting gained
    noise: float = 0.0  # the share by which two timings of the same work differ
    attention_share: float | None = None  # of stock's sampling, where a front end has measured it
    finished: bool = False
    title: str = ""
    captions: list[str] = field(default_factory=list)  # of a batch's items, such as their prompts
    fps: float = DEFAULT_FPS
    sample_rate: int = DEFAULT_SAMPLE_RATE

    def add(self, trial: Trial) -> None:
        trial.speedup = self.stock.seconds / max(trial.seconds, 1e-9)
        trial.caveat = self._caveat(trial)
        if trial.report and trial.settings:
            verdict.with_verdict(trial.report, trial.settings, self.wording)
            # The whole job has been timed, so the report's estimate of the saving gives way to that.
            trial.report.verdict.saving, trial.report.saved_seconds = "", self.stock.seconds - trial.seconds
        self.rows.append(trial)

    def _caveat(self, trial: Trial) -> str:
        if trial.report and not trial.report.calls:
            return "no attention call was reached"
        if trial.report and trial.on_stock and (trial.speedup * (1 + self.noise) >= 1 or not trial.error_budget):
            return "every call stayed on stock, so this is timing noise"
        if trial.speedup * (1 + self.noise) < 1:  # finding that nothing may be skipped has a real cost
            return "slower than stock"
        if trial.speedup <= 1 + self.noise:
            return "this is within the timing noise"
        if self.attention_share is not None and 1 - 1 / trial.speedup > self.attention_share + self.noise:
            return f"attention is only {self.attention_share:.0%} of the run, so some of this is timing noise"
        return ""

    @property
    def plan(self) -> Plan:
        """For `patch(plan=...)`: the winner's if `min_psnr` was given, and otherwise exact."""
        if self.min_psnr and self.winner and self.winner.plan:
            return self.winner.plan
        plans = [trial.plan for trial in self.rows if trial.plan] or [Plan()]
        plan = plans[0].merged(*plans[1:])
        plan.settings = {"backend": (plan.settings or {}).get("backend", "auto"), "precision": "exact"}
        for name, choices in plan.choices.items():
            plan.choices[name] = {key: choice for key, choice in choices.items() if not _APPROXIMATE_KEY.search(key)}
        return plan

    def plan_of(self, setting: str) -> Plan:
        """The plan of the row with this name in the table, such as "sparse at 10%"."""
        for trial in self.rows:
            if trial.label == setting and trial.plan:
                return trial.plan
        names = ", ".join(repr(trial.label) for trial in self.rows)
        raise InputError(f"No row is named {setting!r:.80}. Choose from {names}.")

    @property
    def pictures(self) -> list[Picture]:
        """The worst first: that of the winner, or else of any setting."""
        trials = [self.winner] if self.winner and not self.winner.identical else self.rows

        def lowest_psnr(picture: Picture) -> float:
            previews = (trial.previews[picture] for trial in trials if picture in trial.previews)
            return min((preview.quality.lowest_psnr for preview in previews), default=IDENTICAL)

        return sorted(self.stock.previews, key=lowest_psnr)

    @property
    def headline(self) -> list[str]:
        """What won, what its gain is from, and what to do next."""
        if not (self.finished and self.rows):
            return []
        return [line for line in (self._gain(), *self._checks(), self._next_step()) if line]

    def _gain(self) -> str:
        if (trial := self.winner) is None or trial.caveat:
            if not self.min_psnr:
                return "No setting was clearly faster than stock."
            return f"No setting that held {self.min_psnr:g} dB was clearly faster than stock, so the plan is exact."
        saved, stock = map(verdict.duration, (self.stock.seconds - trial.seconds, self.stock.seconds))
        dense = [other.speedup for other in self.rows if not other.sparse_share and not other.caveat]
        faster = [t for t in self.rows if t.credited_speedup() > trial.speedup and t.holds(self.min_psnr or 0)]
        return verdict.sentences(
            f"The winner is {trial.label}, which saved {saved} of {stock}.",
            "It is the most exact of the settings whose times are too close to tell apart." if faster else "",
            verdict.source_of_gain(trial.routes, trial.sparse),
            f"Without sparse attention, the speed-up was {max(dense):.2f}x." if trial.sparse_share and dense else "",
        )

    def _checks(self) -> list[str]:
        if (target := self.min_psnr) is None:
            return []
        lines = []
        for trial in self.rows:
            if trial.check is None:
                continue
            seed, psnr = trial.check
            result = f"was {decibels(psnr)} on seed {seed}"
            if trial.holds(target):
                lines.append(f"{trial.label} held {target:g} dB, and {result}, which was not used to choose it.")
            else:
                lines.append(f"{trial.label} held {target:g} dB, then {result}, so it was not chosen.")
        if approximate := [trial for trial in self.rows if verdict.methods(trial.routes)]:
            closest = max(approximate, key=lambda trial: trial.lowest_psnr)
            if not closest.holds(target):
                where = " in its audio" if closest.lowest_psnr == closest.audio_psnr else ""
                lines.append(
                    f"No approximate setting held {target:g} dB. The closest was {closest.label}, with "
                    f"{decibels(closest.lowest_psnr)}{where}. To allow more change, lower "
                    f"{self.wording.names['min_psnr']}."
                )
        return lines

    def _next_step(self) -> str:
        """That of the loosest setting, since each stricter one's advice has been tried."""
        trial = max(self.rows, key=lambda trial: (trial.sparse, trial.error_budget or 0))
        never_sparse = trial.sparse and not any(other.sparse_share for other in self.rows)
        # With a lowest PSNR, or several settings, the table itself shows what more error buys.
        is_alone = self.min_psnr is None and len(self.rows) == 1
        return trial.report.verdict.next_step if trial.report and (never_sparse or is_alone) else ""

    @property
    def is_a_trade(self) -> bool:
        """Whether speed against quality is worth a chart: approximate settings gave different results."""
        approximate = [trial for trial in self.rows if verdict.methods(trial.routes) and not trial.identical]
        return len({trial.psnr for trial in approximate}) > 1

    def cells(self, columns: Collection[str] = COLUMNS) -> list[dict[str, str]]:
        """The table, stock first. A column that no row has is left out."""
        rows = [_cells(trial, trial is self.winner) for trial in (self.stock, *self.rows)]
        filled = [name for name in columns if any(row[name] for row in rows)]
        return [{name: row[name] for name in filled} for row in rows]

    def table(self, columns: Collection[str] = COLUMNS) -> str:
        rows = self.cells(columns)
        return table(list(rows[0]), [list(row.values()) for row in rows])

    def remarks(self) -> list[str]:
        """On the settings that gave no picture, and on the comparison itself."""
        lines = []
        for why in dict.fromkeys(self.left_out.values()):
            labels = "; ".join(label for label, own in self.left_out.items() if own == why)
            lines.append(f"Left out: {labels}: {why.rstrip('.')}.")
        return [*lines, *(worded(note, self.wording) for note in self.notes)]

    def report_notes(self) -> list[str]:
        """What the rows' reports have noted or missed, each once."""
        lines = []
        for trial in self.rows:
            if (report := trial.report) and trial.settings:
                is_asked_for = trial.error_budget or not self.min_psnr  # else it is the search's own last resort
                lines += [report.verdict.obstacle]
                lines += [note for note in report.notes if is_asked_for or code_of(note) != "unused_backend"]
                lines += [f"{unused}." for unused in [verdict.unused_backend(report, trial.settings)] if unused]
                lines += [f"Not reached: {line}." for line in report.missed() if not line.endswith(NOT_RUN)]
        return list(dict.fromkeys(filter(None, lines)))

    def __str__(self) -> str:
        kept = []
        if self.rows and not self.min_psnr:
            example = (self.winner or self.rows[0]).label
            kept = [
                f"result.plan is exact, as no min_psnr was given. To keep a row, use `result.plan_of({example!r})`."
            ]
        notes = [GUIDE, *self.remarks(), *self.report_notes()]
        parts = ("\n".join(map(wrapped, [*self.headline, *kept])), self.table(), "\n".join(map(wrapped, notes)))
        return "\n\n".join(filter(None, parts))

    def to_dict(self) -> dict[str, Any]:
        return {
            "seeds": self.seeds,
            "min_psnr": self.min_psnr,
            "stock": {"seconds": self.stock.seconds, "peak_mb": self.stock.peak_mb},
            "rows": [trial.to_dict() for trial in self.rows],
            "winner": self.winner and self.winner.label,
            "headline": self.headline,
            "notes": [*map(str, self.remarks())],
        }

    def save(self, folder: str | os.PathLike[str], fps: float | None = None) -> Path:
        """Writes the plans, the figures, the pictures or clips, and index.html, whose path it returns.

        No file is replaced: where the folder has one of these names already, all go to a new folder inside it.
        """
        from . import page  # a front end that only shows figures need not have its libraries

        return page.save(
            self, page.unused_folder(Path(folder).expanduser(), page.NAMES), self.fps if fps is None else fps
        )


def _cells(trial: Trial, has_won: bool) -> dict[str, str]:
    def figure(value: float | None, form: str) -> str:
        return "" if value is None or trial.settings is None else form.format(value)

    def psnr(value: float | None) -> str:
        return "" if value is None or trial.settings is None else decibels(value)

    several_frames = any(len(preview.pixels) > 1 for preview in trial.previews.values())
    return {
        "setting": trial.label,
        "seconds": f"{trial.seconds:.2f}",
        "speed-up": figure(trial.speedup, "{:.2f}x"),
        "peak MB": "" if trial.peak_mb is None else f"{trial.peak_mb:,.{0 if trial.peak_mb >= 100 else 1}f}",
        "PSNR": psnr(trial.psnr),
        "audio": psnr(trial.audio_psnr),
        "worst frame": psnr(trial.worst_frame_psnr if several_frames and not trial.identical else None),
        "difference": figure(trial.relative_error, "{:.1e}" if trial.relative_error else "0"),
        "SSIM": figure(trial.ssim, "{:.4f}"),
        "flicker": figure(trial.flicker, "{:.3f}"),
        "contrast": figure(None if trial.identical else trial.contrast, "{:.3f}"),
        "sparse calls": figure(trial.sparse_share if trial.sparse else None, "{:.0%}"),
        "calls": trial.report.summary().rpartition(": ")[2] if trial.report else "",
        "note": "; ".join(filter(None, ["winner" if has_won else "", trial.caveat])),
    }
