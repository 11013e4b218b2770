"""What a comparison found, as figures and in words. Each line comes from the routes that ran and their times."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..patcher import verdict
from ..patcher.plan import Plan
from ..patcher.reasons import PYTHON, Reason, Wording, code_of, worded
from ..patcher.report import table, wrapped
from ..patcher.route import STOCK
from .trials import Trial

GUIDE = (
    "PSNR is against stock, and above about 40 dB a difference is hard to see. "
    "SSIM and flicker are 1 where they match stock's."
)
DEFAULT_FPS = 16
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
    winner: Trial | None = None  # with `min_psnr`
    noise: float = 0.0  # the share by which two timings of the same work differ
    attention_share: float | None = None  # of stock's sampling, where a front end has measured it
    finished: bool = False
    title: str = ""
    captions: list[str] = field(default_factory=list)  # of a batch's items, such as their prompts
    fps: float = DEFAULT_FPS

    def add(self, trial: Trial) -> None:
        trial.speedup = self.stock.seconds / max(trial.seconds, 1e-9)
        trial.caveat = self._caveat(trial)
        if trial.report and trial.settings:
            # The comparison has timed the whole job, so the report's estimate of the saving gives way to that.
            verdict.with_verdict(trial.report, trial.settings, self.wording)
            trial.report.verdict = [line for line in trial.report.verdict if code_of(line) not in verdict.SAVINGS]
            trial.report.saved_seconds = self.stock.seconds - trial.seconds
        self.rows.append(trial)

    def _caveat(self, trial: Trial) -> str:
        if trial.report and not trial.report.calls:
            return Reason("unreached")
        if trial.report and trial.on_stock and (trial.speedup * (1 + self.noise) >= 1 or not trial.error_budget):
            return Reason("noise_on_stock")
        if trial.speedup * (1 + self.noise) < 1:  # finding that nothing may be skipped has a real cost
            return Reason("slower_than_stock")
        if trial.speedup <= 1 + self.noise:
            return Reason("noise")
        if self.attention_share is not None and 1 - 1 / trial.speedup > self.attention_share + self.noise:
            return Reason("beyond_attention", share=self.attention_share)
        return ""

    @property
    def plan(self) -> Plan:
        """For `patch(plan=...)`: the fastest setting that held `min_psnr`. Otherwise exact."""
        if self.winner and self.winner.plan:
            return self.winner.plan
        plans = [trial.plan for trial in self.rows if trial.plan] or [Plan()]
        plan = plans[0].merged(*plans[1:])
        plan.settings = {"backend": (plan.settings or {}).get("backend", "auto"), "precision": "exact"}
        for name, choices in plan.choices.items():
            plan.choices[name] = {key: choice for key, choice in choices.items() if not _APPROXIMATE_KEY.search(key)}
        return plan

    @property
    def shown(self) -> Trial | None:
        """The setting that the headline is about: the winner, or else the fastest that clearly gained."""
        gains = [trial for trial in self.rows if not trial.caveat and self.min_psnr is None]
        return self.winner or max(gains, key=lambda trial: trial.speedup, default=None)

    @property
    def headline(self) -> list[str]:
        """What won, what its gain is from, and what to do next."""
        if not (self.finished and self.rows):
            return []
        return [worded(line, self.wording) for line in (self._gain(), *self._choice(), self._next_step()) if line]

    def _gain(self) -> str:
        if (trial := self.shown) is None:
            return Reason("no_clear_gain")
        picture = Reason("same_picture") if trial.identical else Reason("picture", psnr=trial.psnr)
        if trial.caveat:
            return Reason("winner_no_gain", label=trial.label, picture=picture)
        methods = verdict.methods(trial.routes) or Reason("exact_kernel")
        dense = [other.speedup for other in self.rows if not other.sparse_share and not other.caveat]
        if trial.sparse and not trial.sparse_share:
            source = Reason("gain_not_sparse", methods=methods)
        elif trial.sparse_share and dense:
            source = Reason("gain_beside_fast", methods=methods, speedup=max(dense))
        else:
            source = Reason("gain_from", methods=methods)
        saved, stock = map(verdict.duration, (self.stock.seconds - trial.seconds, self.stock.seconds))
        facts = {"speedup": trial.speedup, "saved": saved, "stock": stock}
        return Reason("gained", label=trial.label, source=source, picture=picture, **facts)

    def _choice(self) -> list[str]:
        if (target := self.min_psnr) is None:
            return []
        lines: list[str] = [
            Reason("held" if t.holds(target) else "failed_check", label=t.label, target=target, seed=seed, psnr=psnr)
            for t in self.rows
            for seed, psnr in filter(None, [t.check])
        ]
        approximate = [trial for trial in self.rows if trial.error_budget]
        if approximate and not any(trial.holds(target) for trial in approximate):
            closest = max(approximate, key=lambda trial: trial.lowest_psnr)
            repeats = "not_repeatable" not in map(code_of, self.notes)
            remedy = Reason("allow_change", label=closest.label, psnr=closest.lowest_psnr) if repeats else ""
            lines.append(Reason("none_held", target=target, remedy=remedy))
        return lines

    def _next_step(self) -> str:
        """That of the loosest setting, since each stricter one's advice has been tried."""
        trial = max(self.rows, key=lambda trial: (trial.sparse, trial.error_budget or 0))
        if not (trial.report and trial.report.verdict):
            return ""
        line = trial.report.verdict[-1]
        if trial.sparse and not trial.sparse_share:
            return "" if any(other.sparse_share for other in self.rows) else line
        # With a floor on quality, or several settings, the table itself shows what more error buys.
        return line if self.min_psnr is None and len(self.rows) == 1 else ""

    @property
    def is_a_trade(self) -> bool:
        """Whether speed against quality is worth a chart: approximate settings gave different results."""
        approximate = [trial for trial in self.rows if verdict.methods(trial.routes) and not trial.identical]
        return len({trial.psnr for trial in approximate}) > 1

    def cells(self) -> list[dict[str, str]]:
        """The table, stock first. A column that no row has is left out."""
        rows = [_cells(trial) for trial in (self.stock, *self.rows)]
        return [{name: text for name, text in row.items() if any(other[name] for other in rows)} for row in rows]

    def table(self) -> str:
        rows = self.cells()
        return table(list(rows[0]), [list(row.values()) for row in rows])

    def remarks(self) -> list[str]:
        left_out = [f"{label} was left out: {why}." for label, why in self.left_out.items()]
        return [*left_out, *(worded(note, self.wording) for note in self.notes)]

    def __str__(self) -> str:
        of_rows = dict.fromkeys(note for trial in self.rows if trial.report for note in trial.report.notes)
        parts = [*map(wrapped, self.headline)], [self.table()], [*map(wrapped, [GUIDE, *self.remarks(), *of_rows])]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def to_dict(self) -> dict[str, Any]:
        return {
            "seeds": self.seeds,
            "min_psnr": self.min_psnr,
            "stock": {"seconds": self.stock.seconds, "peak_mb": self.stock.peak_mb},
            "rows": [trial.to_dict() for trial in self.rows],
            "winner": self.winner and self.winner.label,
            "headline": [*map(str, self.headline)],
            "notes": [*map(str, self.remarks())],
        }

    def save(self, folder: str | os.PathLike[str], fps: float | None = None) -> Path:
        """Writes plan.json, the figures, the pictures or clips, and index.html, whose path it returns."""
        from .saving import save  # a front end that only shows figures need not have its libraries

        return save(self, Path(folder), self.fps if fps is None else fps)


def _cells(trial: Trial) -> dict[str, str]:
    def figure(value: float | None, form: str) -> str:
        return "" if value is None or trial.settings is None else form.format(value)

    several_frames = any(len(clip.pixels) > 1 for clip in trial.clips.values())
    return {
        "setting": trial.label,
        "seconds": f"{trial.seconds:.2f}",
        "speed-up": figure(trial.speedup, "{:.2f}x"),
        "peak MB": "" if trial.peak_mb is None else f"{trial.peak_mb:,.0f}",
        "PSNR": figure(trial.psnr, "identical" if trial.identical else "{:.1f} dB"),
        "worst frame": figure(trial.worst_frame_psnr if several_frames and not trial.identical else None, "{:.1f} dB"),
        "SSIM": figure(trial.ssim, "{:.4f}"),
        "flicker": figure(trial.flicker, "{:.3f}"),
        "contrast": figure(None if trial.identical else trial.contrast, "{:.3f}"),
        "sparse calls": figure(trial.sparse_share if trial.sparse else None, "{:.0%}"),
        "note": trial.caveat,
    }
