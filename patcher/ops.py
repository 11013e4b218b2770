"""Routing as custom ops, which compilers treat as opaque: no graph break, and no mask baked in."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import settings, torch_private
from .call import Call, Options, from_sdpa
from .context import Baseline, Context
from .execution.indexing import new_output, token_major
from .execution.stock import PACKED, TORCH
from .masks.offsets import masked_attention, packed_call, packed_options
from .routing import switches
from .routing.router import ROUTERS, Router

# A token for hosts whose compiled graphs outlive a patch: ComfyUI's compile node drops the guards on its options.
CURRENT = "current"
# By name, the hosts whose own attention is not SDPA. A graph names one after its token, as in "token@sage".
BASELINES: dict[str, Baseline] = {}

# The code can be loaded twice, as a node pack and as a package, and each copy has its own routers.
SPACE = next(
    space
    for space in (f"attnswitch{number or ''}" for number in itertools.count())
    if not hasattr(getattr(torch.ops, space), "dense")
)
_SPARE = Router(settings.Settings())  # for a graph that has outlived its router, such as a saved one
# Routing reads masks and keeps index tables, so mode="reduce-overhead" has to leave it out of its CUDA graphs.
TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}

is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


class _Thread(threading.local):
    router: Router | None = None


_thread = _Thread()


@contextlib.contextmanager
def current(router: Router) -> Iterator[None]:
    """Makes graphs that hold the CURRENT token use this router, in this thread."""
    outer, _thread.router = _thread.router, router
    try:
        yield
    finally:
        _thread.router = outer


def _router(token: str) -> Router:
    return (_thread.router if token == CURRENT else ROUTERS.get(token)) or _SPARE


def baseline_of(call: Call, name: str) -> Baseline:
    """Quantised kernels have no backward pass, so SDPA is the stock of any call that needs gradients."""
    return BASELINES[name] if name in BASELINES and not call.needs_grad else TORCH


_layers = {("", ""): 0}  # the number of each component and layer name
_layer_names = [("", "")]


def layer_number(component: str, name: str) -> Tensor:
    """Names a layer to an op. As a tensor it is an input of the graph, so one graph serves every block."""
    if (component, name) not in _layers:
        _layer_names.append((component, name))
        _layers[component, name] = _layer_names.index((component, name))
    with torch.inference_mode(False):
        return torch.tensor(_layers[component, name], device="cpu")


def _context(router: Router, layer: Tensor | None) -> Context:
    number = 0 if layer is None else int(layer)
    return router.context(*_layer_names[number if number < len(_layer_names) else 0])


@torch_private.at_trace_time
def stays_in_graph(token: str, training: bool, unusual: bool) -> bool:
    router = _router(token)
    router.compiled = True
    if unusual:
        router.note(
            "Compiled calls with dropout, a learned bias, unusual tensors or another interceptor stay on stock, "
            "uncounted."
        )
    elif training and not router.settings.backends:
        router.note("Compiled calls that need gradients stay on stock, uncounted, unless a backend is named.")
    elif switches.Switches(*switches.read()).narrowed and not router.settings.backends:
        router.note("Compiled calls for which the caller chose torch's kernel stay on stock, uncounted.")
    else:
        return False
    return True


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    gqa: bool,
    token: str,
    by_token: bool,
    layer: Tensor | None = None,
) -> Tensor:
    options = Options(q.shape[3] ** -0.5 if scale is None else scale, causal)
    token, _, baseline = token.partition("@")
    router = _router(token)
    call, _ = from_sdpa(q, k, v, mask, options=options, gqa=gqa)
    call.by_token = by_token  # as the compiler was told
    return router.attend(call, baseline_of(call, baseline), _context(router, layer))


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    longest: list[int],
    scale: float | None,
    window: list[int],
    softcap: float,
    deterministic: bool,
    token: str,
    by_token: bool,
    layer: Tensor | None = None,
) -> Tensor:
    options = packed_options(q, scale, window, softcap=softcap, deterministic=deterministic)
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        return masked_attention(q, k, v, (cu_q, cu_k), longest=longest, options=options)
    call = packed_call(q, k, v, (cu_q, cu_k), longest=longest, options=options)
    router = _router(token)
    return router.attend(call, PACKED, _context(router, layer))[0].transpose(0, 1)


def _define(name: str, arguments: str, run: Callable[..., Tensor], allocate: Callable[..., Tensor]) -> Any:
    """An op on (q, k, v, *rest, by_token, layer), and its backward op, which runs the forward pass again."""
    signature = (
        f"Tensor q, Tensor k, Tensor v, {arguments}, bool by_token, Tensor? layer=None"  # saved graphs lack the last
    )
    by_token = signature.count(",") - 1

    def forward(*inputs: Any) -> Tensor:
        # The compiler counts on new storage, laid out as `allocate` told it.
        out = run(*inputs)
        dense = (out.transpose(1, 2) if inputs[by_token] else out).is_contiguous() and not out.storage_offset()
        fresh = out.untyped_storage().data_ptr() != inputs[2].untyped_storage().data_ptr()
        return out if dense and fresh else allocate(*inputs).copy_(out)

    def backward(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        with torch_private.with_autograd(), torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
            found = torch.autograd.grad(run(*leaves, *inputs[3:]), leaves, grad)
        return tuple(gradient.clone(memory_format=torch.contiguous_format) for gradient in found)

    op = torch.library.custom_op(
        f"{SPACE}::{name}", forward, mutates_args=(), schema=f"({signature}) -> Tensor", **TAGS
    )
    back = torch.library.custom_op(
        f"{SPACE}::{name}_backward",
        backward,
        mutates_args=(),
        schema=f"(Tensor grad, {signature}) -> (Tensor, Tensor, Tensor)",
        **TAGS,
    )
    op.register_fake(allocate)
    back.register_fake(lambda grad, *inputs: tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:3]))

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]

    def gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        return (*back(grad, *inputs), *[None] * (len(ctx.needs_input_grad) - 3))

    op.register_autograd(gradients, setup_context=save)
    return getattr(getattr(torch.ops, SPACE), name).default


def _dense_output(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return new_output(q, v.shape[3], rest[5])


def _varlen_output(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


DENSE = _define("dense", "Tensor? mask, bool causal, float? scale, bool gqa, str token", _dense, _dense_output)
VARLEN = _define(
    "varlen",
    "Tensor cu_q, Tensor cu_k, SymInt[] longest, float? scale, int[] window, float softcap, bool deterministic, "
    "str token",
    _varlen,
    _varlen_output,
)


def dense(q: Tensor, k: Tensor, v: Tensor, *rest: Any, layer: Tensor | None = None) -> Tensor:
    return DENSE(q, k, v, *rest, bool(token_major(q)), layer)
