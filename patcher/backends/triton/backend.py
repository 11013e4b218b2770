"""Our own Triton kernels: a lowered mask, a bias or block lists in one launch, with no gathered copies."""

from collections.abc import Iterator
from types import ModuleType

from torch import Tensor

from ...call import Call
from ...device import Device
from ...masks.block_lists import BlockLists
from ...masks.layout import Layout
from ..base import HALF, Backend, CallSpec


def load() -> ModuleType:
    from . import launch as triton_launch

    return triton_launch


def fused(call: Call, layout: Layout, output: Tensor) -> None:
    load().attend(call, layout, output)


def blocks(q: Tensor, k: Tensor, v: Tensor, lists: BlockLists, scale: float) -> Tensor:
    return load().attend_blocks(q, k, v, lists, scale)


def limits(device: Device, spec: CallSpec) -> Iterator[str]:
    if spec.bias and spec.window:
        yield "it takes a mask or a sliding window, not both"


BACKEND = Backend(
    name="triton",
    summary="attnswitch's own Triton kernel, which runs a lowered mask in one launch",
    devices=("nvidia",),
    dtypes=HALF,
    features=frozenset({"bias", "any_bias", "dead_rows", "causal", "window", "gqa"}),
    fused=fused,
    blocks=blocks,
    min_sm=80,
    max_head_dim=256,
    distributions=("triton", "triton-windows"),
    load=load,
    limits=limits,
)
