"""Which routes can run a described call on a described device. Nothing here touches a tensor."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..backends import BACKENDS
from ..backends.base import CUDA_GRID, Backend, CallSpec
from ..device import Device
from ..masks.layout import Block, Layout, count
from ..reasons import Reason
from ..route import DOWNCAST, STOCK, Route
from .strategies import KernelRoute

LAST_RESORT = "chunked"
FEWEST_SPARSE_TOKENS = 2048  # below that, finding the blocks costs more than it saves
NAMES = (STOCK, *BACKENDS, DOWNCAST)

_MPS_SCORE_LIMIT = 2**30
_TOLERATED_SCORES = 2**24  # 64 MB in float32


def _strategies(backend: Backend, device: Device, spec: CallSpec, whole: bool) -> Iterator[CallSpec]:
    if spec.block_sparse and backend.exact and not (spec.grad or spec.dropout or spec.softcap or spec.window):
        if backend.blocks:
            yield spec._replace(strategy="blocks", bias=False)
        if backend.dense:
            yield spec._replace(strategy="gather")
    if backend.fused:
        yield spec._replace(strategy="fused")
    if backend.varlen and not whole and not spec.bias:
        yield spec._replace(strategy="varlen")
    if backend.dense and whole:
        yield spec._replace(strategy="dense")
    elif backend.dense:
        tiled = spec.window and "window" not in backend.features and "bias" in backend.features
        yield spec._replace(strategy="split", window=False, bias=True) if tiled else spec._replace(strategy="split")
        # On a GPU one launch over a few wasted keys can beat several exact ones.
        if spec.form == "padding" and device.kind != "cpu" and backend.name != LAST_RESORT:
            yield spec._replace(strategy="trim", bias=True)


def casts(backend: Backend, device: Device, dtype: torch.dtype, fast: bool) -> list[torch.dtype | None]:
    if backend.name == LAST_RESORT or not backend.exact:
        return [None]
    if device.kind == "nvidia" and device.sm < {torch.bfloat16: 80, torch.float16: 70}.get(dtype, 0):
        return [None, torch.float32]
    return [None, torch.float16, torch.bfloat16] if fast and dtype == torch.float32 else [None]


def routes_for(
    backend: Backend, device: Device, spec: CallSpec, whole: bool, fast: bool = False
) -> tuple[list[KernelRoute], str]:
    """The backend's routes for such a call, and if it has no route in the call's own precision, why."""
    if backend.sparse and not backend.dense:
        return [], next(backend.device_refusals(device), Reason("needs_sparse"))
    if not backend.exact and not fast:
        return [], next(backend.device_refusals(device), Reason("needs_fast"))
    fast = fast and not (spec.grad or spec.exact_only or spec.dropout or spec.softcap)
    routes, objections = [], []
    for cast in casts(backend, device, spec.dtype, fast):
        for variant in _strategies(backend, device, spec._replace(dtype=cast or spec.dtype), whole):
            if reasons := backend.refusals(device, variant):
                objections.append(reasons)
            else:
                routes.append(KernelRoute(backend, variant.strategy, cast))
    if any(route.family == backend.name for route in routes):
        return routes, ""
    return routes, "; ".join(objections[0] if objections else ["it has no kernel for this form of mask"])


def why_never_sparse(spec: CallSpec) -> str:
    """Why no backend can make such a call sparse, if none can."""
    if min(spec.queries, spec.keys) < FEWEST_SPARSE_TOKENS:
        return Reason("too_short", tokens=FEWEST_SPARSE_TOKENS)
    if spec.grad or spec.exact_only or spec.dtype == torch.float64:
        return Reason("needs_exact")
    if spec.bias or spec.causal or spec.window or spec.softcap or spec.dropout:
        return Reason("positional")
    return ""


def is_long(block: Block) -> bool:
    return min(count(block.queries), count(block.keys)) >= FEWEST_SPARSE_TOKENS


def has_long_block(layout: Layout) -> bool:
    """Whether the mask of a call that is long enough for sparse attention leaves a block that is."""
    return layout.whole or layout.derived("long", lambda: any(map(is_long, layout.blocks)))


def chain(device: Device, spec: CallSpec, fast: bool = False) -> list[str]:
    """The backends that `auto` can use for such a call, in the order that it falls through them."""
    whole = spec.form in ("none", "bias")
    spec = spec._replace(bias=spec.bias or spec.form == "bias")
    routes = [r for b in BACKENDS.values() if b.automatic for r in routes_for(b, device, spec, whole, fast=fast)[0]]
    return list(dict.fromkeys(route.family for route in routes))


def with_small_launches(route: Any) -> Route:
    """The route with each launch kept small, for a kernel that builds all the scores that it is given."""
    return replace(route, backend=replace(route.backend, max_scores=_TOLERATED_SCORES))


def why_stock_is_unsafe(device: Device, sizes: tuple[int, int, int, int], masked: bool, kernel: str | None) -> str:
    """Why the host's own call must not run these (batch, heads, queries, keys), if it must not."""
    batch, heads, queries, keys = sizes
    scores = batch * heads * queries * keys
    if device.kind in ("nvidia", "rocm") and max(batch, heads) > CUDA_GRID:
        return f"its kernels cannot launch more than {CUDA_GRID} batch items or heads"
    if device.kind == "nvidia" and masked and queries * keys > 2**32 and device.torch < (2, 13):
        return "before torch 2.13 it is silently wrong with a mask of over 2^32 scores"
    if device.kind == "mps" and scores >= _MPS_SCORE_LIMIT:
        return "MPS corrupts score matrices of this size"
    if kernel == "math" and scores > _TOLERATED_SCORES:
        return "it would build the whole score matrix"
    return ""
