"""Sparse attention at Wan's sizes, through the public API, beside Sage and Sol."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from ...patcher.backends.triton import tiles
from ...patcher.call import Call, Options
from ...patcher.settings import DEFAULT_SPARSE_BUDGET
from .. import peers
from .sparse import FIRST_STEP, Methods, at_density
from .targets import JudgedRows
from .workloads import default_dtype

HEAD_SIZE, DENSITY = 128, 0.15
_FIXED = f"sparse at {DENSITY:.0%}"
_OTHER_TILES = {"queries": (64, 128), "warps": (4, 8), "stages": (2, 3, 4)}
_FEATURES, _DETAIL = 12, 0.35


class Wan(NamedTuple):
    name: str
    heads: int
    grid: tuple[int, int, int]  # the frames, rows and columns of tokens in a clip of 81 frames
    blocks: int
    hidden: int  # the width of its feed-forward layers
    over_sage: float  # the least speed-up at DENSITY

    @property
    def tokens(self) -> int:
        return prod(self.grid)


WAN_480P = Wan("Wan 1.3B, 480p", 12, (21, 30, 52), 30, hidden=8960, over_sage=2.0)
WAN_720P = Wan("Wan 14B, 720p", 40, (21, 45, 80), 40, hidden=13824, over_sage=2.5)


def scene(wan: Wan, device: torch.device) -> Call:
    """Made-up q, k and v in which tokens attend to those that look alike. Random ones would stay dense."""
    draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    coarse = draw(1, _FEATURES, *(size // 6 + 2 for size in wan.grid))
    looks = F.normalize(F.interpolate(coarse, wan.grid, mode="trilinear")[0].flatten(1).T)
    qkv = torch.empty(3, 1, wan.tokens, wan.heads, HEAD_SIZE, device=device, dtype=default_dtype(device))
    for head in range(wan.heads):
        shared, values = (looks @ draw(_FEATURES, HEAD_SIZE) for _ in range(2))
        for index, smooth in enumerate((shared, shared, values)):
            qkv[index, 0, :, head] = smooth + _DETAIL * draw(smooth.shape)
    q, k, v = qkv.transpose(2, 3)
    return Call(q, k, v, None, options=Options(HEAD_SIZE**-0.5))


def _with_tiles(change: dict[str, int], call: Call) -> Tensor:
    usual = tiles.for_sparse
    with mock.patch.object(tiles, "for_sparse", lambda *args, **more: usual(*args, **more)._replace(**change)):
        return at_density(call, DENSITY)


def measure(wan: Wan, name: str, device: torch.device, seconds: float) -> JudgedRows:
    """A CPU gets one head and three frames, and no target for speed."""
    on_cpu = device.type == "cpu"
    methods = Methods(name, [scene(wan._replace(heads=1, grid=(3, *wan.grid[1:])) if on_cpu else wan, device)])
    methods.add_patched("auto")
    methods.add_patched("fast", precision="fast")
    sparse = methods.add_patched("sparse", precision="sparse")
    methods.add_patched(FIRST_STEP, first_step=True, precision="sparse")
    methods.add(_FIXED, partial(at_density, density=DENSITY))
    if on_cpu:
        return JudgedRows(methods.time(seconds), [methods.within("sparse", DEFAULT_SPARSE_BUDGET)])
    methods.add_peer("Sage", "sageattention", peers.bare_sage)
    methods.add_sol(DENSITY)
    if sparse.detail.startswith("triton"):
        for field, sizes in _OTHER_TILES.items():
            for size in sizes:
                methods.add(f"{_FIXED}, {size} {field}", partial(_with_tiles, {field: size}))
    results = methods.time(seconds)
    speeds = [*methods.faster(_FIXED, "Sage", wan.over_sage), *methods.faster(_FIXED, "auto", 4.0)]
    speeds += methods.faster(FIRST_STEP, "fast", 1.0)
    return JudgedRows(results, [*speeds, methods.within("sparse", DEFAULT_SPARSE_BUDGET)])


WORKLOADS: dict[str, tuple[str, Callable[[str, torch.device, float], JudgedRows]]] = {
    name: (f"{wan.name}: {wan.tokens:,} tokens of a made-up scene, sparse beside Sage and Sol", partial(measure, wan))
    for name, wan in (("sparse-480p", WAN_480P), ("sparse-720p", WAN_720P))
}
