"""`attention` and `varlen_attention`, for code that makes its own attention calls."""

import os

import torch
from torch import Tensor

from .. import ops, settings, torch_private
from ..call import check_tensors
from ..context import Context
from ..errors import InputError
from ..execution.stock import PACKED
from ..masks.offsets import Offsets, check_packed, masked_attention, packed_call, packed_options
from ..report import Report
from ..routing.router import ROUTERS, Router
from ..settings import BackendArg
from . import sdpa

Claimed = tuple[Router, Context]
_routers: dict[tuple[object, ...], Router] = {}
script_router: Router | None = None  # set by `attnswitch exec`


def _environment() -> tuple[str | None, str | None]:
    return os.environ.get("ATTNSWITCH_BACKEND"), os.environ.get("ATTNSWITCH_CACHE")


@torch_private.at_trace_time
def router_token(
    backend: BackendArg = "auto", precision: str = "exact", strict: bool = False, error_budget: float | None = None
) -> str:
    """The token of the shared router with these settings, which is made at first use."""
    key = (_environment(), repr(backend), precision, strict, error_budget)
    if key not in _routers:
        asked = settings.parse(backend, precision, strict=strict, error_budget=error_budget)
        _routers[key] = Router(asked, owner="functions")
    return _routers[key].token


@torch_private.at_trace_time
def shim_token() -> str:
    """The token of the router for shims' calls outside any patch: `attnswitch exec`'s, or else a shared one."""
    if script_router is not None:
        return script_router.token
    if (key := (_environment(), "shims")) not in _routers:
        _routers[key] = Router(settings.parse())
    return _routers[key].token


def report(reset: bool = False) -> Report:
    """Reports what ran through `attention`, `varlen_attention` and what is built on them, in this process."""
    routers = [router for key, router in list(_routers.items()) if key[0] == _environment()]
    parts = [router.report() for router in routers]
    for router in routers if reset else ():
        router.reset()
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    calls, layers = [row for part in parts for row in part.calls], [row for part in parts for row in part.layers]
    return Report(calls, notes, {}, sum(part.tuning_seconds for part in parts), layers=layers)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    backend: BackendArg = "auto",
    precision: str = "exact",
    strict: bool = False,
    error_budget: float | None = None,
) -> Tensor:
    """Computes torch's scaled_dot_product_attention on [batch, heads, tokens, head size], by the fastest route."""
    token = router_token(backend, precision, strict, error_budget)
    return route_dense(
        q, k, v, attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa, token=token
    )


def route_dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    token: str,
    claimed: Claimed | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    baseline: str = "",
    as_torch: bool = False,
) -> Tensor:
    """Runs a call for the patch that has claimed it, or else on the router that `token` names."""
    if torch.compiler.is_compiling():
        return sdpa.in_graph(
            token,
            q,
            k,
            v,
            attn_mask=attn_mask,
            dropout_p=dropout_p,
            is_causal=is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
            baseline=baseline,
        )
    if not all(isinstance(tensor, Tensor) for tensor in (q, k, v)):
        check_tensors(q, k, v)
    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        raise InputError(f"attn_mask is a {type(attn_mask).__name__}. Pass a torch.Tensor or None.")
    if not isinstance(dropout_p, (int, float)) or isinstance(scale, str):
        raise InputError(f"dropout_p is {dropout_p!r} and scale is {scale!r}. Pass numbers; scale may be None.")
    arguments = (q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    router, context = claimed or unclaimed(token)
    if sdpa.unreadable(q, k, v, attn_mask):
        return sdpa.route(router, context, *arguments)
    with torch_private.without_torch_function():  # a patched module around this call must not route it again
        return sdpa.route(router, context, *arguments, baseline=baseline, as_torch=as_torch)


def unclaimed(token: str) -> Claimed:
    return ROUTERS[token], ROUTERS[token].context()


def _window(window: tuple[int | None, int | None] | None, causal: bool) -> list[int]:
    if window is None:
        window = (-1, -1)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise InputError(f"window is {window!r}. Pass (keys to the left, keys to the right), -1 for no limit.")
    left, right = (-1 if side is None or side < 0 else int(side) for side in window)
    return [left, 0 if causal else right]


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    backend: BackendArg = "auto",
    precision: str = "exact",
    strict: bool = False,
    error_budget: float | None = None,
) -> Tensor:
    """Computes attention within each sequence of packed [tokens, heads, head size] tensors.

    `causal` and `window=(left, right)` are aligned bottom-right, as in flash-attn 2.1 and later. A query
    that sees no key gets zeros. k and v may have fewer heads than q.
    """
    return route_packed(
        q,
        k,
        v,
        (cu_seqlens_q, cu_seqlens_k),
        token=router_token(backend, precision, strict, error_budget),
        causal=causal,
        window=window,
        softcap=softcap,
        scale=scale,
        max_seqlens=(max_seqlen_q, max_seqlen_k),
        dropout_p=dropout_p,
        deterministic=deterministic,
    )


def route_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Offsets, Offsets],
    *,
    token: str,
    claimed: Claimed | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    max_seqlens: tuple[int | None, int | None] = (None, None),
    dropout_p: float = 0.0,
    deterministic: bool = False,
) -> Tensor:
    """Runs a packed call for the patch that has claimed it, or else on the router that `token` names."""
    if not 0 <= dropout_p <= 1:
        raise InputError(f"dropout_p is {dropout_p}. Pass a probability from 0 to 1.")
    if softcap is not None and not softcap >= 0:
        raise InputError(f"softcap is {softcap}. Pass a positive number, or None.")
    if isinstance(q, Tensor):
        q, k, v = sdpa.autocast(q, k, v)
    check_packed(q, k, v)
    longest = [-1 if length is None else int(length) for length in max_seqlens]
    options = packed_options(
        q, scale, _window(window, causal), softcap=float(softcap or 0), dropout=dropout_p, deterministic=deterministic
    )
    compiling = torch.compiler.is_compiling()
    transformed = not compiling and (torch_private.is_functorch_active() or torch_private.in_forward_ad())
    if compiling or transformed or sdpa.unreadable(q, k, v):
        if dropout_p or transformed:
            return masked_attention(q, k, v, offsets, longest=longest, options=options)
        cu_q, cu_k = torch.as_tensor(offsets[0]), torch.as_tensor(offsets[1])
        how = scale, list(options.window or (-1, -1)), options.softcap, deterministic
        return ops.VARLEN(q, k, v, cu_q, cu_k, longest, *how, token, False, None)
    router, context = claimed or unclaimed(token)
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        router.note("Packed calls in a CUDA graph ran as masked stock calls, uncounted.")
        return masked_attention(q, k, v, offsets, longest=longest, options=options)
    with torch_private.without_torch_function():
        call = packed_call(q, k, v, offsets, longest=longest, options=options)
        return router.attend(call, PACKED, context)[0].transpose(0, 1)
