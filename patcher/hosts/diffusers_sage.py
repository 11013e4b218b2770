"""diffusers' Sage backends as a quantised stock.

Their kernels are no torch calls, so a patch cannot see them. While a patched module runs, its processor is set to the
native backend, and the router gets the user's backend as the host's own attention.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .. import ops, torch_private
from ..call import Call
from ..context import Host

_DISPATCH = "diffusers.models.attention_dispatch"


def run_guarded(processor: Any, forward: Callable[[str], Any]) -> Any:
    """Runs `forward`, with the name in `ops.HOSTS` of the processor's Sage backend, or with "" if it has none."""
    dispatch, own = sys.modules.get(_DISPATCH), getattr(processor, "_attention_backend", "")
    if dispatch is None or own == "" or getattr(processor, "_parallel_config", None) is not None:
        return forward("")
    backend = own or dispatch._AttentionBackendRegistry._active_backend
    if "sage" not in (name := getattr(backend, "value", backend)):
        return forward("")
    processor._attention_backend = dispatch.AttentionBackendName.NATIVE
    try:
        return forward(_register(name))
    finally:
        processor._attention_backend = own


@torch_private.at_trace_time
def _register(name: str) -> str:
    if name not in ops.HOSTS:
        ops.HOSTS[name] = Host(partial(_dispatch, name), lambda call: None, name, exact=False)
    return name


def _dispatch(backend: str, call: Call) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (call.q, call.k, call.v))
    dispatch, options = sys.modules[_DISPATCH].dispatch_attention_fn, call.options
    return dispatch(q, k, v, call.mask, is_causal=options.causal, scale=options.scale, backend=backend).transpose(1, 2)
