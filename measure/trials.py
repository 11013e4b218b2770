"""One generation, and all that is known of one setting."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..patcher.plan import Plan
from ..patcher.report import Report
from ..patcher.route import STOCK
from ..patcher.settings import Settings
from .candidates import inexactness
from .quality import IDENTICAL, Preview, Quality, decibels

Picture = tuple[int, int]  # its seed, and its place in the batch


class Generation(NamedTuple):
    """One run of the job, as a front end made it."""

    output: Any
    seconds: float  # by the wall clock, tuning included
    report: Report | None = None  # of this generation alone
    plan: Plan | None = None
    peak_mb: float | None = None  # beyond the loaded model


@dataclass(eq=False)
class Trial:
    """One setting on every seed. Each figure is that of its worst picture."""

    label: str
    settings: Settings | None = None  # None is stock
    seconds: float = 0.0  # of a generation, without tuning; for stock, the median
    speedup: float = 1.0
    caveat: str = ""  # why the speed-up is no gain, if it is none
    peak_mb: float | None = None
    quality: Quality = field(default_factory=Quality)
    sparse_share: float = 0.0  # of the calls
    tuning_seconds: float = 0.0
    report: Report | None = None  # of the seed with the lowest PSNR
    plan: Plan | None = None
    previews: dict[Picture, Preview] = field(default_factory=dict)
    check: tuple[int, float] | None = None  # a seed that was not used to choose it, and the PSNR there

    def __getattr__(self, name: str) -> Any:
        """The figures of `quality`, such as `psnr`."""
        if name not in Quality._fields:
            raise AttributeError(name)
        return getattr(self.quality, name)

    @property
    def identical(self) -> bool:
        return self.quality.lowest_psnr == IDENTICAL

    @property
    def routes(self) -> set[str]:
        return {row.route for row in self.report.calls} if self.report else set()

    @property
    def on_stock(self) -> bool:
        return self.routes <= {STOCK}

    @property
    def sparse(self) -> bool:
        """Whether sparse attention was allowed, whatever ran."""
        return self.settings is not None and self.settings.sparse

    @property
    def error_budget(self) -> float | None:
        return self.settings.error_budget if self.settings and self.settings.fast else None

    @property
    def worst_picture(self) -> Picture:
        return min(self.previews, key=lambda picture: self.previews[picture].quality.lowest_psnr)

    @property
    def lowest_psnr(self) -> float:
        """Of picture and audio, on the check's seed too."""
        return min(self.quality.lowest_psnr, self.check[1] if self.check else IDENTICAL)

    def caption(self, picture: Picture) -> str:
        """That picture's own figures, and whether they are those in the table."""
        if self.settings is None:
            return ""
        own = self.previews[picture].quality
        parts = [decibels(own.psnr), "" if own.audio_psnr is None else f"audio {decibels(own.audio_psnr)}"]
        if len(self.previews) > 1 and picture == self.worst_picture and not self.identical:
            parts.append("this setting's worst")
        return ", ".join(filter(None, parts))

    def holds(self, min_psnr: float) -> bool:
        return self.lowest_psnr >= min_psnr

    def credited_speedup(self) -> float:
        return min(self.speedup, 1.0) if self.caveat else self.speedup

    def looseness(self) -> tuple[float, ...]:
        """Orders settings from the most exact: by what ran, and then by what was allowed. Stock comes first."""
        if self.settings is None:
            return (-1,)
        allowed = self.sparse, self.error_budget or 0, -self.settings.fast_steps[0]
        return inexactness(self.routes), *allowed, len(self.settings.backends)

    def to_dict(self) -> dict[str, Any]:
        names = ("label", "error_budget", "seconds", "speedup", "peak_mb", "sparse_share", "tuning_seconds", "caveat")
        return {
            "precision": self.settings.precision if self.settings else STOCK,
            **{name: getattr(self, name) for name in names},
            **self.quality._asdict(),
            "identical": self.identical,
            "check": self.check and dict(zip(("seed", "psnr"), self.check, strict=True)),
            "report": self.report and self.report.to_dict(),
        }
