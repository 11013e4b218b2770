"""ComfyUI's attention functions as a host: their arguments become a Call, and the result takes their layout."""

import contextlib
import enum
import importlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from comfy.ldm.modules.attention import get_attn_precision
from torch import Tensor

from ..patcher import lasting, ownership, torch_private
from ..patcher.call import Call, Options, from_sdpa, stored
from ..patcher.context import Baseline, Context
from ..patcher.errors import InputError
from ..patcher.execution.indexing import new_output
from ..patcher.execution.stock import sdpa_kernel
from ..patcher.hosts import function_modes, sdpa
from ..patcher.reasons import Reason
from ..patcher.routing.router import Router

Attention = Callable[..., Tensor]
HOOK = "optimized_attention_override"

_EXACT = tuple(f"attention_{name}" for name in ("pytorch", "basic", "split", "sub_quad", "xformers", "flash"))
_LARGE_BYTES, _HEAD_CHUNKS = 2**26, 8  # of q


class Exactness(enum.Enum):
    EXACT = enum.auto()
    QUANTISED = enum.auto()  # each result is checked
    SPARSE = enum.auto()  # the user's choice of picture, which `auto` keeps


def exactness_of(name: str) -> Exactness | None:
    """What an attention function computes. Its name is all that ComfyUI knows of it; None if that does not tell."""
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    if words & {"sol", "sparse", "sparge", "radial"}:
        return Exactness.SPARSE
    if any(word.startswith(("sage", "quanti", "int8", "fp8", "fp4")) for word in words):
        return Exactness.QUANTISED
    return Exactness.EXACT if name in _EXACT else None


class ComfyAttention(NamedTuple):
    """What ComfyUI would have run for a call."""

    name: str
    exactness: Exactness
    function: Attention  # on tensors
    consuming: Attention | None = None  # on containers of q, k and v, which it frees before its kernel runs

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if not has_containers(args):
            return self.function(*args, **kwargs)
        if self.consuming:
            return self.consuming(*args, **kwargs)
        return self.function(args[0].take(), args[1].take(), args[2].take(), *args[3:], **kwargs)


def has_containers(args: tuple[Any, ...]) -> bool:
    return bool(args) and not isinstance(args[0], Tensor)


def peeked(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments with tensors in place of containers."""
    return (args[0].peek(), args[1].peek(), args[2].peek(), *args[3:]) if has_containers(args) else args


def sharing_the_recording() -> contextlib.AbstractContextManager[object]:
    """Newer ComfyUI replays a step's allocations, and has to be paused for those that outlive the step."""
    return lasting.recording_paused_by(getattr(_prefetch, "pause_malloc_graph", contextlib.nullcontext))


try:
    _prefetch: Any = importlib.import_module("comfy.model_prefetch")
except ImportError:
    _prefetch = None


def _only_math(call: Call) -> str | None:
    return "math" if sdpa_kernel(call) == "math" else None


def unknown_kernel(call: Call) -> None:
    return None


def _baseline(run: Callable[[Call], Tensor], name: str, q: Tensor) -> Baseline:
    if name != "attention_pytorch":
        return Baseline(run, unknown_kernel, f"ComfyUI {name}")
    # On CUDA, ComfyUI tries torch's kernels in an order of its own.
    return Baseline(run, _only_math, "ComfyUI attention_pytorch") if q.is_cuda else Baseline(run, sdpa_kernel)


class Arguments:
    """Those of one of ComfyUI's attention functions, whose parameters' names and order these are."""

    owns_q = False  # the model has handed q over

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: Any = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **extra: Any,
    ) -> None:
        self.q, self.k, self.v, self.heads, self.mask = q, k, v, heads, mask
        self.precision, self.has_heads, self.keeps_heads = attn_precision, skip_reshape, skip_output_reshape
        self.extra, self.gqa, self.scale = extra, bool(extra.get("enable_gqa")), extra.get("scale")
        self.wants_float32 = get_attn_precision(attn_precision, q.dtype) == torch.float32
        self.exact_only = self.wants_float32 or not extra.get("low_precision_attention", True)

    def as_sdpa(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        q, k, v, mask = self.q, self.k, self.v, self.mask
        if not self.has_heads:
            batch, size = q.shape[0], q.shape[-1] // self.heads
            q, k, v = (
                x.reshape(batch, -1, x.shape[-1] // size if self.gqa else self.heads, size).transpose(1, 2)
                for x in (q, k, v)
            )
        # A mask's first axis is the batch in ComfyUI, where torch would read heads.
        return q, k, v, mask[:, None] if mask is not None and mask.ndim == 3 else mask

    def call(self) -> Call:
        q, k, v, mask = sdpa.autocast(*self.as_sdpa())
        options = Options(q.shape[-1] ** -0.5 if self.scale is None else float(self.scale))
        call, _ = from_sdpa(q, k, v, mask, options=options, gqa=self.gqa)
        call.exact_only, call.may_overwrite_q = self.exact_only, self.owns_q
        return call

    def heads_first(self, out: Tensor) -> Tensor:
        return out if out.ndim == 4 else out.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def laid_out(self, out: Tensor) -> Tensor:
        return out if self.keeps_heads else out.transpose(1, 2).flatten(2)


def _cast(call: Call, dtype: torch.dtype) -> Call:
    if call.q.dtype == dtype:
        return call
    mask = call.mask if call.mask is None or call.mask.dtype == torch.bool else stored(call.mask).to(dtype)
    return Call(
        call.q.to(dtype), call.k.to(dtype), call.v.to(dtype), mask, options=call.options, exact_only=call.exact_only
    )


def _by_heads(run: Callable[[Call], Tensor], call: Call) -> Tensor:
    """A quantised copy of a few heads takes less memory than ComfyUI saves by freeing q, k and v early."""
    out = new_output(call.q, call.v.shape[3], True)
    for heads in call.head_chunks(call.q.shape[1] // _HEAD_CHUNKS):
        out[:, heads] = run(call.part(slice(None), heads))
    return out


def attend(
    router: Router, context: Context, stock: ComfyAttention, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Computes a call that ComfyUI made to `stock`, on the route that the router picks."""
    if stock.exactness is Exactness.SPARSE and not router.settings.backends:
        # Tuning runs on slices, on which such a kernel would turn dense and seem slow.
        with contextlib.suppress(InputError):
            router.count_stock(Arguments(*peeked(args), **kwargs).call(), context, Reason("own_sparse"))
        return stock.run(args, kwargs)
    owns_q = False
    if has_containers(args):  # a result that fails its check is redone from q, k and v, so stock must not free them
        may_reuse = router.settings.sparse and not torch.is_grad_enabled() and not sdpa.unreadable(*peeked(args)[:3])
        # Detached, each is a tensor that nobody else has, so a model that kept its own shows as a user of the memory.
        args = (*(each.take().detach() if may_reuse else each.take() for each in args[:3]), *args[3:])
        owns_q = may_reuse and ownership.may_overwrite_q(*args[:3])
    given = Arguments(*args, **kwargs)
    given.owns_q = owns_q
    return _route(router, context, stock, given, as_called=lambda: stock.function(*args, **kwargs))


def _route(
    router: Router, context: Context, stock: ComfyAttention, given: Arguments, as_called: Callable[[], Tensor]
) -> Tensor:
    q, mask = given.q, given.mask
    is_intercepted = stock.exactness is Exactness.EXACT and function_modes.others_are_active()
    if reason := "another node intercepts torch's" if is_intercepted else sdpa.unreadable(q, given.k, given.v, mask):
        router.note(f"Some calls stayed on stock, uncounted: {reason}.")
        return as_called()
    key = (
        stock,
        context.component,
        given.heads,
        q.shape,
        given.k.shape,
        given.v.shape,
        q.dtype,
        q.device,
        given.scale,
        given.gqa,
        given.exact_only,
        given.wants_float32,
        None if mask is None else (mask.shape, mask.dtype),
        torch.is_grad_enabled(),
        torch_private.is_any_autocast_enabled(),
    )
    if (unrouted := router.run_unrouted(key, context, as_called)) is not None:
        return unrouted
    try:
        call = given.call()
    except InputError as error:  # the model gets ComfyUI's own answer, or its own error
        router.note(f"Some calls stayed on stock, uncounted. {error}")
        return as_called()
    seen: list[Any] = []
    dtype = call.q.dtype
    upcast = given.wants_float32 and dtype.itemsize < 4

    def run(part: Call) -> Tensor:
        part = _cast(part, dtype)
        return stock.function(
            part.q,
            part.k,
            part.v,
            part.q.shape[1],
            mask=part.mask,
            attn_precision=given.precision,
            skip_reshape=True,
            skip_output_reshape=True,
            **given.extra,
        )

    def original() -> Tensor:
        if stock.consuming and stock.exactness is Exactness.QUANTISED and q.numel() * q.element_size() >= _LARGE_BYTES:
            return _by_heads(run, call)
        return given.heads_first(as_called())

    baseline = _baseline(run, f"{stock.name} from {dtype}" if upcast else stock.name, q)
    baseline = baseline._replace(original=original, exact=stock.exactness is Exactness.EXACT)
    with sharing_the_recording():
        out = router.attend(_cast(call, torch.float32) if upcast else call, baseline, context._replace(signatures=seen))
    router.remember_calls(key, seen)
    return given.laid_out(out.to(dtype) if upcast else out)
