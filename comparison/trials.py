"""One generation, and all that is known of one setting."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..patcher.plan import Plan
from ..patcher.report import Report
from ..patcher.route import STOCK
from ..patcher.settings import Settings
from .quality import IDENTICAL, Clip, Quality


class Sample(NamedTuple):
    """One generation, as a front end made it."""

    output: Any
    seconds: float  # by the wall clock, tuning included
    report: Report | None = None  # of this generation alone
    plan: Plan | None = None
    peak_mb: float | None = None  # beyond the loaded model


def label_of(settings: Settings) -> str:
    """Such as "exact", "chunked", "sparse at 10%" or "sage, fast at 5%"."""
    budget = f"{settings.precision} at {100 * settings.error_budget:g}%" if settings.fast else ""
    return ", ".join(filter(None, [*settings.backends, budget])) or "exact"


@dataclass(eq=False)
class Trial:
    """One setting on every seed. Each figure is that of its worst seed."""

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
    clips: dict[tuple[int, int], Clip] = field(default_factory=dict)  # by seed and place in the batch
    check: tuple[int, float] | None = None  # a seed that was not used to choose it, and the PSNR there

    def __getattr__(self, name: str) -> Any:
        """The figures of `quality`, such as `psnr`."""
        if name not in Quality._fields:
            raise AttributeError(name)
        return getattr(self.quality, name)

    @property
    def identical(self) -> bool:
        return self.quality.psnr == IDENTICAL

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
    def lowest_psnr(self) -> float:
        """With the check's seed too."""
        return min(self.quality.psnr, self.check[1] if self.check else IDENTICAL)

    def keep_higher_peak(self, peak_mb: float | None) -> None:
        self.peak_mb = max(filter(None, [self.peak_mb, peak_mb]), default=peak_mb)

    def holds(self, min_psnr: float) -> bool:
        return self.lowest_psnr >= min_psnr

    def to_dict(self) -> dict[str, Any]:
        names = ("label", "error_budget", "seconds", "speedup", "peak_mb", "sparse_share", "tuning_seconds")
        return {
            "precision": self.settings.precision if self.settings else STOCK,
            **{name: getattr(self, name) for name in names},
            **self.quality._asdict(),
            "identical": self.identical,
            "caveat": str(self.caveat),
            "check": self.check and dict(zip(("seed", "psnr"), self.check, strict=True)),
            "report": self.report and self.report.to_dict(),
        }
