"""diffusers' Sage backends as a quantised stock.

Their kernels are no torch calls, so a patch cannot see them. While a patched module runs, its processor is set to the
native backend, and the router gets the user's backend as the host's own attention. Ring attention needs Sage's
log-sum-exp, and another torch function mode would take the native call for its own. There Sage runs, and each of its
results is checked.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ops, torch_private
from ..call import Call, Options
from ..context import Baseline, Context
from ..execution.log_sum_exp import dense_log_sum_exp
from ..execution.stock import run_sdpa
from ..reasons import Reason
from ..routing.router import Router
from . import function_modes, swapping

_DISPATCH = "diffusers.models.attention_dispatch"
_RING_STEPS = ("_sage_attention_forward_op", "_sage_attention_hub_forward_op")

Claim = Callable[[], tuple[Router, Context] | None]


def run_guarded(processor: Any, forward: Callable[[str], Any], claim: Claim) -> Any:
    """Runs `forward`, with the name in `ops.BASELINES` of the processor's Sage backend, or with "" if it has none.

    `claim` gives the router of a call that is being made.
    """
    dispatch, compiling = sys.modules.get(_DISPATCH), torch.compiler.is_compiling()
    if dispatch is None or not hasattr(processor, "_attention_backend"):
        return forward("")
    own = processor._attention_backend if compiling else swapping.original(processor, "_attention_backend")
    backend = own or dispatch._AttentionBackendRegistry._active_backend
    if "sage" not in (name := getattr(backend, "value", backend)):
        return forward("")
    if is_ring(processor) or function_modes.others_are_active():
        if compiling:  # the check reads the result, which no graph can
            return torch.compiler.disable(run_guarded)(processor, forward, claim)
        with swapping.swapped(_guarding_slots(dispatch, dispatch.AttentionBackendName(name), claim)):
            return forward("")
    if not compiling:
        with swapping.swapped([swapping.Slot(processor, "_attention_backend", dispatch.AttentionBackendName.NATIVE)]):
            return forward(_register(name))
    processor._attention_backend = dispatch.AttentionBackendName.NATIVE
    try:
        return forward(_register(name))
    finally:
        processor._attention_backend = own


def is_ring(processor: Any) -> bool:
    parallel = getattr(getattr(processor, "_parallel_config", None), "context_parallel_config", None)
    return (getattr(parallel, "ring_degree", None) or 1) > 1


@torch_private.at_trace_time
def _register(name: str) -> str:
    if name not in ops.BASELINES:
        ops.BASELINES[name] = Baseline(partial(_dispatch, name), lambda call: None, name, exact=False)
    return name


def _dispatch(backend: str, call: Call) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (call.q, call.k, call.v))
    dispatch, options = sys.modules[_DISPATCH].dispatch_attention_fn, call.options
    return dispatch(q, k, v, call.mask, is_causal=options.causal, scale=options.scale, backend=backend).transpose(1, 2)


def _guarding_slots(dispatch: Any, backend: Any, claim: Claim) -> Iterator[swapping.Slot]:
    for step in _RING_STEPS:
        if hasattr(dispatch, step):
            yield swapping.Slot(dispatch, step, partial(_ring_step, swapping.original(dispatch, step), claim))
    registry = dispatch._AttentionBackendRegistry
    functions = swapping.original(registry, "_backends")
    yield swapping.Slot(registry, "_backends", functions | {backend: partial(_whole_call, functions[backend], claim)})


def _whole_call(real: Callable[..., Any], claim: Claim, **given: Any) -> Any:
    """A call that stays on its own rank, as Wan's cross-attention does even in a ring."""
    out = real(**given)
    if given.get("_parallel_config") is not None or (claimed := claim()) is None:
        return out
    call = _call_of(
        given["query"], given["key"], given["value"], given.get("scale"), causal=given.get("is_causal", False)
    )
    with torch_private.without_torch_function():
        is_right = claimed[0].guard(call, out.transpose(1, 2), claimed[1], Reason("kept_kernel"))
        return out if is_right else run_sdpa(call).transpose(1, 2)


def _call_of(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool) -> Call:
    options = Options(q.shape[3] ** -0.5 if scale is None else scale, causal)
    return Call(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, options=options)


def _ring_step(
    real: Callable[..., Any], claim: Claim, ctx: Any, q: Tensor, k: Tensor, v: Tensor, *more: Any, **named: Any
) -> Any:
    """One rank's queries against one rank's keys. A result that fails is redone here, so no other rank need know."""
    result = real(ctx, q, k, v, *more, **named)
    if (claimed := claim()) is None:
        return result
    (router, context), (_, _, causal, scale, _, wants_sums) = claimed, more[:6]
    call = _call_of(q, k, v, scale, causal=causal)
    with torch_private.without_torch_function():
        if router.guard(call, (result[0] if wants_sums else result).transpose(1, 2), context, Reason("ring")):
            return result
        out = run_sdpa(call).transpose(1, 2)
        return (
            (out, dense_log_sum_exp(q, k, scale, causal, window=(-1, -1), softcap=0.0).transpose(1, 2))
            if wants_sums
            else out
        )
