"""Watches approximate kernels, layer by layer, so that precision="fast" cannot give a black image."""

from collections import Counter

import torch
from torch import Tensor

from ..call import Call
from ..execution.launch import token_major
from ..settings import Settings
from . import reference

_LARGE_FLOPS = 2e12  # beside such a call, a check is cheap enough to make often
_MOST_LAYERS = 128
_GOLDEN_RATIO = (5**0.5 - 1) / 2
COMPILED = "a compiled layer"


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._budget, self._steps = settings.error_budget, settings.fast_steps
        self._step: int | None = None
        self._calls: Counter[tuple[str, str]] = Counter()
        self._demoted: set[tuple[str, str]] = set()

    def set_step(self, step: int) -> None:
        if self._step is not None and step < self._step:
            self.forget()  # a new run starts clean, so that it repeats
        self._step = step

    def forget(self) -> None:
        self._calls.clear()
        self._demoted.clear()

    def objection(self, layer: str, kind: str) -> str:
        """Why this call must be exact, if it must."""
        first, stop = self._steps
        if self._step is not None and (self._step < first or (stop is not None and self._step >= stop)):
            return "outside the fast steps"
        return "this layer was demoted to exact" if (layer, kind) in self._demoted else ""

    def fault(self, call: Call, out: Tensor, layer: str, kind: str) -> str:
        """What is wrong with an approximate result, if anything. A fault demotes the layer."""
        turn = self._calls[layer, kind]
        self._calls[layer, kind] += 1
        interval = 8 if call.flops >= _LARGE_FLOPS else 32
        if layer in ("", COMPILED):
            # Many layers share this count, and a fixed interval would keep landing on the same ones.
            due = turn < _MOST_LAYERS or turn * _GOLDEN_RATIO % 1 < 1 / interval
        else:
            due = turn % interval == 0
        fault = ""
        if not _finite(out):
            if all(_finite(tensor) for tensor in (call.q, call.k, call.v)):
                fault = "gave NaN or infinity for finite input"
        elif due and (error := reference.spot_error(call, out, turn)) > self._budget:
            fault = f"had an error of {error:.2%}, over the budget of {self._budget:.2%}"
        if fault:
            self._demoted.add((layer, kind))
        return fault + (f" at step {self._step}" if fault and self._step is not None else "")


def _finite(tensor: Tensor) -> bool:
    """One read and no copy: the extremes carry any NaN or infinity."""
    flat = tensor.transpose(1, 2) if token_major(tensor) else tensor
    return bool(torch.stack(flat.aminmax()).isfinite().all())
