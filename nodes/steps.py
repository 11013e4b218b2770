"""Which step a sampler is on, and where that lies in the whole way from noise to picture."""

from typing import Any

from torch import Tensor

from ..patcher.routing.router import Router
from ..patcher.settings import EARLY_SHARE

OWN_STEPS = "This sampler runs a part of the way from noise to picture, and steps are counted within it."
_FULL_NOISE = 0.97  # of the model's highest noise level. Some schedules start a little below it.


class SamplerSteps:
    """Tells the router each step of one ComfyUI sampler. One of a pair knows only its own steps, so those count."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._latest_sigma: Tensor | None = None
        self._schedule: list[float] = []

    def follow(self, sigma: Tensor | None, schedule: Tensor | None, model: Any) -> None:
        """At each pass. Those of one step share one sigma tensor."""
        if sigma is None or schedule is None or sigma is self._latest_sigma:
            return
        self._latest_sigma = sigma
        run, now, sampling = self._router.steps.run, float(sigma.max()), model.model_sampling
        if not self._schedule:
            self._begin(schedule.tolist(), float(sampling.sigma_max))
        step = sum(later >= now * (1 - 1e-5) for later in self._schedule[1:-1])
        run.move_to(step, len(self._schedule) - 1)
        # start_percent and end_percent stand for two noise levels, as in ComfyUI's own sparse node.
        highest, lowest = (float(sampling.percent_to_sigma(share)) for share in self._router.settings.sparse_share)
        now *= 1 - 1e-6  # a step that lies right on a level must not hang on float32's rounding
        run.in_sparse_share = lowest < now <= highest
        run.is_early = now > float(sampling.percent_to_sigma(EARLY_SHARE))

    def _begin(self, schedule: list[float], highest_sigma: float) -> None:
        self._schedule, settings = schedule, self._router.settings
        is_continued = self._router.steps.run.is_continued = schedule[-1] > 0
        if settings.fast and (is_continued or schedule[0] < _FULL_NOISE * highest_sigma):
            self._router.note(OWN_STEPS)
        if is_continued and (settings.fast_steps[1] or 0) < 0:
            self._router.note("It leaves noise for another sampler, so none of its steps counts among the last.")
