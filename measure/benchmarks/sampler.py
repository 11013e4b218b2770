"""Attention calls as the layers of a patched model in a sampling loop, so that each layer has a past."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...patcher.call import Call
from ...patcher.patching import patch


class _Attention(nn.Module):
    def forward(self, call: Call) -> Tensor:
        return F.scaled_dot_product_attention(call.q, call.k, call.v, scale=call.options.scale)


class CallReplay:
    """`options` are `patch`'s."""

    def __init__(self, calls: Sequence[Call], **options: Any) -> None:
        self._calls, self._layers, self._step = calls, nn.ModuleList(_Attention() for _ in calls), -1
        self._handle = patch(self._layers, **options)

    def first_step(self) -> list[Tensor]:
        """Begins a run, in which nothing is known of any layer. The report begins afresh too."""
        self._handle.reset()
        self._step = -1
        return self.next_step()

    @torch.no_grad()
    def next_step(self) -> list[Tensor]:
        self._step += 1
        self._handle.set_step(self._step)
        return [layer(call) for layer, call in zip(self._layers, self._calls, strict=True)]

    def latest(self) -> tuple[str, float | None]:
        """The routes of the latest step, with those of the earlier ones after the first.

        If any was sparse, also their mean density, with dense calls as 1.
        """
        rows = [row for row in self._handle.report().layers if row.step or not self._step]
        routes = ", ".join(dict.fromkeys(row.route for row in rows))
        densities = [row.density for row in rows]
        return routes, sum(each or 1.0 for each in densities) / len(rows) if any(densities) else None
