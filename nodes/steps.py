"""Which step a sampler is on, and where that lies in the whole way from noise to picture."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..patcher.routing.router import Router
from ..patcher.settings import EARLY_SHARE

PercentToSigma = Callable[[float], float]
_BISECTIONS = 14


def _percent(sigma: float, percent_to_sigma: PercentToSigma) -> float:
    """ComfyUI's measure of progress: 0 is pure noise, and 1 the finished picture."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if percent_to_sigma(middle) > sigma else (low, middle)
    return (low + high) / 2


def _around(schedule: list[float], percent_to_sigma: PercentToSigma) -> tuple[int, int]:
    """The steps before this sampler's first and after its last, if all were as long as its own.

    The second sampler of a pair, or one with denoise below 1, joins part of the way along.
    """
    start, end = (_percent(schedule[index], percent_to_sigma) for index in (0, -1))
    if end <= start:  # it adds noise, or stands still
        return 0, 0
    before, after = (round((len(schedule) - 1) * share / (end - start)) for share in (start, 1 - end))
    return before, after


class Steps:
    """Tells the router each step of one sampler's run."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._latest: object = None
        self._count = -1
        self._schedule: list[float] = []
        self._before = self._after = 0

    def follow(self, sigma: Tensor | None, schedule: Tensor | None, model: Any) -> None:
        """At each pass of a ComfyUI sampler. Those of one step share one sigma tensor."""
        if sigma is not None and sigma is self._latest:
            return
        self._latest, self._count, settings = sigma, self._count + 1, self._router.settings
        if not settings.fast or sigma is None or schedule is None:  # reading it would make the host wait
            self._router.set_step(self._count)
            return
        now, percent_to_sigma = float(sigma.max()), model.model_sampling.percent_to_sigma
        if not self._schedule:
            self._schedule = schedule.tolist()
            before, self._after = _around(self._schedule, percent_to_sigma)
            self._before = before if settings.sparse else 0
        step = sum(later >= now * (1 - 1e-5) for later in self._schedule[1:])
        self.set(self._before + step, self._before + len(self._schedule) - 1 + self._after, now, percent_to_sigma)

    def set(self, step: int, steps: int | None, sigma: float, percent_to_sigma: PercentToSigma) -> None:
        """start_percent and end_percent stand for two noise levels, as in ComfyUI's own sparse node."""
        self._router.set_step(step, steps)
        highest, lowest = (float(percent_to_sigma(share)) for share in self._router.settings.sparse_share)
        # A step that lies right on a level must not hang on float32's rounding.
        run, sigma = self._router.steps.run, sigma * (1 - 1e-6)
        run.in_sparse_share, run.is_early = lowest < sigma <= highest, sigma > float(percent_to_sigma(EARLY_SHARE))
