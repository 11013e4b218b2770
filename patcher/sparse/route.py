"""Sparse attention as a route."""

import math
from dataclasses import dataclass

import torch

from ..backends.base import Backend, CallSpec
from ..call import Call
from ..context import Context
from ..device import Device
from ..execution.offers import has_long_block, sparse_offers
from ..execution.stock import run_sdpa
from ..execution.strategies import KernelRoute
from ..masks.layout import Layout
from ..route import SPARSE, Result
from . import run


@dataclass(frozen=True)
class SparseRoute:
    backend: Backend
    cast: torch.dtype | None
    budget: float
    densest: float = 1.0  # a head that needs a higher density is left to the next route
    exact = False

    @property
    def name(self) -> str:
        return KernelRoute(self.backend, SPARSE, self.cast).name

    @property
    def family(self) -> str:
        return self.backend.name

    def takes(self, call: Call, layout: Layout, device: Device) -> bool:
        return has_long_block(layout)

    def __call__(self, call: Call, layout: Layout, context: Context) -> Result:
        result = run.run(
            KernelRoute(self.backend, SPARSE, self.cast), call, layout, run_sdpa, self.budget, self.densest
        )
        heads = call.q.shape[:2].numel()
        if result.out is None:
            return Result(call.q, [math.inf] * heads, [1.0] * heads)
        return Result(result.out, [result.error] * heads, [result.density] * heads)


def offers(backend: Backend, device: Device, spec: CallSpec, budget: float) -> tuple[list[SparseRoute], str]:
    """The backend's sparse route for such a call, or why it has none."""
    routes, refusal = sparse_offers(backend, device, spec)
    return [SparseRoute(backend, route.cast, budget) for route in routes], refusal
