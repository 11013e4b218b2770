"""Stock as a route, and torch's own attention as a Host."""

from dataclasses import dataclass

from torch import Tensor

from .. import torch_private
from ..backends import BACKENDS
from ..call import Call
from ..context import Baseline, Context
from ..device import Device
from ..masks.layout import Layout
from ..masks.lowering import lower
from ..route import STOCK, RouteOutput
from . import strategies
from .strategies import KernelRoute


@dataclass
class StockRoute:
    baseline: Baseline
    name = family = STOCK

    @property
    def exact(self) -> bool:
        return self.baseline.exact

    def takes(self, call: Call, layout: Layout, device: Device) -> bool:
        return True

    def __call__(self, call: Call, layout: Layout, context: Context) -> RouteOutput:
        return RouteOutput(self.baseline.stock(call))


def run_sdpa(call: Call) -> Tensor:
    q, k, options = call.q, call.k, call.options
    return torch_private.sdpa(
        q,
        k,
        call.v,
        call.mask,
        dropout_p=options.dropout,
        is_causal=options.causal,
        scale=options.scale,
        enable_gqa=q.shape[1] != k.shape[1],
    )


def sdpa_kernel(call: Call) -> str | None:
    q, k, options = call.q, call.k, call.options
    if q.device.type not in ("cpu", "cuda"):
        return None
    try:
        choice = torch_private.fused_sdp_choice(
            q,
            k,
            call.v,
            call.mask,
            dropout_p=options.dropout,
            is_causal=options.causal,
            scale=options.scale,
            enable_gqa=q.shape[1] != k.shape[1],
        )
    except RuntimeError:  # the caller switched off every kernel that could serve
        return None
    return {0: "math", 1: "cpu" if q.is_cpu else "flash", 2: "efficient", 3: "cudnn"}.get(choice)


def _each_sequence(call: Call) -> Tensor:
    if not call.flops:
        return run_sdpa(call)
    return strategies.run(KernelRoute(BACKENDS["mps" if call.q.is_mps else "sdpa"], "split"), call, lower(call))


TORCH = Baseline(run_sdpa, sdpa_kernel)
# For hosts that would build all scores whatever torch could do: classic processors, and SDPA off four axes.
MATERIALISING = Baseline(run_sdpa, lambda call: "math")
# torch has no packed call that runs everywhere, so stock is what a user would write: SDPA on each sequence.
PACKED = Baseline(_each_sequence, lambda call: None)
