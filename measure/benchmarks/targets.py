"""The targets, judged from one run's results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...patcher.backends import BACKENDS
from ...patcher.masks.lowering import lower
from ..calls import Measurement
from .workloads import Case


@dataclass
class Target:
    workload: str
    ratio: str  # what is measured; "a/b" is a's speed over b's
    least: float
    measured: float
    most: float | None = None

    @classmethod
    def at_most(cls, workload: str, measure: str, most: float, measured: float) -> "Target":
        return cls(workload, measure, 0.0, measured, most)

    @property
    def met(self) -> bool:
        return self.measured >= self.least and (self.most is None or self.measured <= self.most)

    @property
    def goal(self) -> str:
        return f"at least {self.least:.3g}" if self.most is None else f"at most {self.most:.4g}"


class JudgedRows(NamedTuple):
    """Of a workload that judges itself."""

    results: list[Measurement]
    targets: list[Target]
    counts: Mapping[str, list[dict[str, Any]]] = {}  # further tables, by their key in the JSON
    shown: str = ""  # the same as a table


def _ratio(ours: Measurement, theirs: Measurement) -> float:
    """Through the baseline that both were paired with."""
    if ours.speedup and theirs.speedup:
        return ours.speedup / theirs.speedup
    return (ours.of_floor or 1) / (theirs.of_floor or 1)


def judge(case: Case, results: Sequence[Measurement]) -> Iterator[Target]:
    ran = {result.backend: result for result in results if result.status == "ok"}
    auto, layout = ran.get("auto"), lower(case.call)
    if case.call.q.is_cpu:
        if auto and auto.speedup and (case.goal or layout.whole):
            yield Target(case.name, "auto/stock", case.goal or 0.97, auto.speedup)
        if auto and auto.of_floor and not layout.whole and not case.backward:
            yield Target(case.name, "auto/floor", 1 / (1.1 if case.call.offsets else 1.15), auto.of_floor)
        return
    kernels = sorted((r for name, r in ran.items() if name in BACKENDS or name == "stock"), key=lambda r: r.ms or 0)
    ran.update(zip(["best other"], (r for r in kernels if r.backend != "triton"), strict=False))
    ran.update(zip(["fastest"], kernels, strict=False))
    for ratio, least in {**case.gpu_goals, **({"auto/fastest": 0.98} if layout.whole else {})}.items():
        ours, theirs = ratio.split("/")
        if ours in ran and theirs in ran:
            yield Target(case.name, ratio, least, _ratio(ran[ours], ran[theirs]))
