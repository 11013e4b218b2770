"""Switches a pipeline's backend between steps, and times its denoiser on each."""

import statistics
import time
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..patcher import settings
from ..patcher.errors import InputError
from ..patcher.hosts import discovery
from ..patcher.patching import Handle, patch, unpatch
from ..patcher.route import STOCK
from ..patcher.timing import synchronize

_RECENT_PASSES = 50


class Reading(NamedTuple):
    backend: str
    per_second: float  # passes of the denoiser
    speedup: float | None  # over stock


class Meter:
    def __init__(self, pipe: Any, backend: str) -> None:
        models = discovery.models(pipe)
        denoisers = [m for name, m in models.items() if not name or name.startswith(("unet", "transformer"))]
        if not denoisers:
            raise InputError(f"{type(pipe).__name__} has no unet or transformer. Pass its denoising model instead.")
        self.pipe, self.active = pipe, ""
        self.handle: Handle | None = None
        self.choose(backend)
        self._switch()
        self._times: dict[str, deque[float]] = {}
        self._size: tuple[int, ...] = ()
        self._device, self._start = torch.device("cpu"), 0.0
        for model in denoisers:
            model.register_forward_pre_hook(torch.compiler.disable(self._before), with_kwargs=True)
            model.register_forward_hook(torch.compiler.disable(self._after))

    def choose(self, backend: str) -> None:
        """From any thread. The generating thread makes the switch, so never in the middle of a pass."""
        settings.parse(backend)
        self.wanted = backend

    def _switch(self) -> None:
        self.active, self._warm = self.wanted, False
        unpatch(self.pipe)
        self.handle = None if self.active == STOCK else patch(self.pipe, self.active)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.wanted != self.active:
            self._switch()
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if tensors:
            latents = kwargs.get("hidden_states", tensors[0])
            self._device = latents.device
            if latents.shape != self._size:  # times at another size do not compare
                self._size, self._times, self._warm = latents.shape, {}, False
        synchronize(self._device)
        self._start = time.perf_counter()

    def _after(self, *_: Any) -> None:
        synchronize(self._device)
        if self._warm:  # the first pass tunes
            seconds = time.perf_counter() - self._start
            self._times.setdefault(self.active, deque(maxlen=_RECENT_PASSES)).append(seconds)
        self._warm = True

    def readings(self) -> list[Reading]:
        medians = {name: statistics.median(times.copy()) for name, times in self._times.copy().items() if times}
        stock = medians.get(STOCK)
        return [Reading(name, 1 / own, stock / own if stock else None) for name, own in medians.items()]
