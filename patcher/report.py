"""What ran, how fast, and why the others did not."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .reasons import Wording, code_of, worded
from .route import SPARSE, is_sparse

_WIDTH = 120
NOT_RUN = "it has not run"
_OPTIONAL = ("part", "density", "error")  # columns that show only where a row has them


@dataclass
class Row:
    """One kind of call on one route. Shape and live share are those of the latest such call."""

    backend: str
    mask: str
    count: int
    route: str
    shape: list[int]  # batch, heads, queries, keys, head size
    dtype: str
    device: str
    options: str
    live: float = 1.0
    gain: float | None = None  # stock's time over this route's, when it was tuned
    reason: str = ""
    refused: dict[str, str] = field(default_factory=dict)
    component: str = ""  # the pipeline's model, such as "transformer" or "vae"
    density: float | None = None  # of a sparse route: the mean share of live scores that it computed
    error: float | None = None  # of an approximate route: the largest measured in any head
    seconds: float | None = None  # a call, from a timed sample of them
    sampling_count: int = 0  # the calls that were made within a sampling loop

    @property
    def sparse(self) -> bool:
        return is_sparse(self.route)

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def code(self) -> str:
        """Of its reason: see reasons.py."""
        return code_of(self.reason)


@dataclass
class LayerRow:
    """One layer's calls on one route in one step."""

    layer: str
    step: int | None  # from 0
    route: str
    density: float | None  # the mean, on a sparse route
    error: float | None  # the largest, on an approximate route
    count: int


def wrapped(text: str, indent: str = "") -> str:
    """The text in lines that fit a console. A `command` stays in one piece, so that it can be copied."""
    glued = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", "\0"), text)
    wrapper = textwrap.TextWrapper(_WIDTH, indent, indent + "  ", break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(glued).replace("\0", " ")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(line[column]) for line in (header, *rows)) for column in range(len(header))]
    lines = (header, ["-" * width for width in widths], *rows)
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@dataclass
class Verdict:
    """The sentences that open a report, in this order. One that does not apply is empty."""

    obstacle: str = ""  # what kept attnswitch from doing its work at all
    share: str = ""  # of attention in the run's time
    saving: str = ""
    error: str = ""  # what was approximated, and how far
    coverage: str = ""  # what these figures leave out
    next_step: str = ""

    def lines(self) -> list[str]:
        return [line for line in vars(self).values() if line]


@dataclass
class Report:
    calls: list[Row]
    notes: list[str] = field(default_factory=list)
    not_reached: dict[str, str] = field(default_factory=dict)  # by module name
    tuning_seconds: float = 0.0
    # Each of these four is None where it could not be measured.
    attention_seconds: float | None = None
    sampling_seconds: float | None = None  # of the sampling loops, without tuning or compiling
    attention_share: float | None = None  # of that time
    saved_seconds: float | None = None  # against stock, less tuning
    verdict: Verdict = field(default_factory=Verdict)  # the same in words, and what would help next
    layers: list[LayerRow] = field(default_factory=list)
    compile_seconds: float = 0.0  # that torch.compile took within the sampling loops

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = asdict(self) | {"verdict": self.verdict.lines()}
        for entry, row in zip(data["calls"], self.calls, strict=True):
            entry["reason_code"] = row.code
        return json.loads(json.dumps(data))  # reasons become plain text

    def reword(self, wording: Wording) -> None:
        """Puts every reason in a front end's words."""
        self.notes = [worded(note, wording) for note in self.notes]
        for row in self.calls:
            row.reason = worded(row.reason, wording)
            row.refused = {name: worded(why, wording) for name, why in row.refused.items()}

    def summary(self) -> str:
        """Counts the calls on each backend, in one line."""
        counts: Counter[str] = Counter()
        for row in self.calls:
            mask = "" if row.mask == "none" else f" ({row.mask})"
            counts[f"{'sparse on' if row.sparse else 'on'} {row.backend}{mask}"] += row.count
        if not counts:
            return "no attention call was reached"
        parts = ", ".join(f"{count} {label}" for label, count in counts.most_common())
        return f"{counts.total()} attention {'call' if counts.total() == 1 else 'calls'}: {parts}"

    def __str__(self) -> str:
        lines = [*map(wrapped, opening), ""] if (opening := self.verdict.lines()) else []
        tuning = f"; tuning took {self.tuning_seconds:.2f} s" if self.tuning_seconds else ""
        lines.append(wrapped(self.summary() + tuning))
        if self.calls:
            cells = [_cells(row) for row in self.calls]
            header = [name for name in cells[0] if name not in _OPTIONAL or any(row[name] for row in cells)]
            lines += ["", table(header, [[row[name] for name in header] for row in cells])]
        for heading, items in (("Not used:", self._refusals()), ("Not reached:", self.missed())):
            if items:
                lines += ["", heading, *(wrapped(item, "  ") for item in items)]
        return "\n".join(lines + (["", *map(wrapped, self.notes)] if self.notes else []))

    def why_unused(self, backend: str) -> str:
        """Why a backend ran no call; empty if it ran one, or there was none."""
        if not self.calls or any(row.backend == backend for row in self.calls):
            return ""
        reasons = (why for row in self.calls for name, why in row.refused.items() if name.split("/")[0] == backend)
        return next(reasons, self.calls[0].reason)

    def missed(self) -> list[str]:
        """A line for each reason why some attention was not reached."""
        lines = []
        for reason in dict.fromkeys(self.not_reached.values()):
            names = [name for name, why in self.not_reached.items() if why == reason]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"{', '.join(names[:3])}{more}: {reason}")
        return lines

    def _refusals(self) -> list[str]:
        """A line for each reason. It gives the calls' sizes, unless it rules a backend out for the whole run."""
        by_reason: dict[str, dict[str, None]] = {}
        used = {SPARSE, *(name for row in self.calls for name in (row.route, row.backend))}
        for row in self.calls:
            for name, reason in row.refused.items():
                where = f" for {row.size}" if name in used or "/" in name else ""
                by_reason.setdefault(reason, {})[name + where] = None
        return [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]


def _cells(row: Row) -> dict[str, str]:
    return {
        "part": row.component,
        "calls": str(row.count),
        "batch x heads x queries x keys x size": " ".join(filter(None, [row.size, row.options])),
        "dtype": row.dtype,
        "mask": row.mask if row.live == 1 else f"{row.mask}, {row.live:.0%} live",
        "route": row.route,
        "gain": "" if row.gain is None else f"{row.gain:.2f}x",
        "density": "" if row.density is None else f"{row.density:.0%}",
        "error": "" if row.error is None else f"{row.error:.2%}",
        "why": row.reason,
    }
