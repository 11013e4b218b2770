"""Puts a call into a compiled graph as one opaque op, whose body is the uncompiled path: stock, guard and all."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..patcher import ops, torch_private
from ..patcher.hosts import sdpa
from .attention import Arguments, peeked

# By the name that a graph holds: (args, kwargs, the module's path within the compiled one) -> output.
Body = Callable[[tuple[Any, ...], dict[str, Any], str], Tensor]
_bodies: dict[str, Body] = {}
_serials = itertools.count()
_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, SymInt heads, Tensor? mask, ScalarType? precision, bool has_heads, float? scale, "
    "bool gqa, bool low_precision, str body, str path) -> Tensor"
)


def register(name: str, body: Body) -> str:
    _bodies[key := f"{name} {next(_serials)}"] = body
    return key


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None,
    precision: torch.dtype | None,
    has_heads: bool,
    scale: float | None,
    gqa: bool,
    low_precision: bool,
    body: str,
    path: str,
) -> Tensor:
    kwargs: dict[str, Any] = {"mask": mask, "attn_precision": precision, "skip_reshape": has_heads}
    kwargs |= {} if scale is None else {"scale": scale}
    kwargs |= {"enable_gqa": gqa, "low_precision_attention": low_precision}
    out = _bodies[body]((q, k, v, heads), kwargs, path).to(q.dtype).contiguous()
    return out.clone() if out.storage_offset() else out  # the compiler counts on the layout of `_allocate`


def _allocate(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any, precision: Any, has_heads: bool, *_: Any) -> Any:
    return q.new_empty(q.shape[0], q.shape[2], heads * v.shape[3]) if has_heads else q.new_empty(q.shape)


_op = torch.library.custom_op(f"{ops.SPACE}::comfyui", _run, mutates_args=(), schema=_SCHEMA, **ops.TAGS)
_op.register_fake(_allocate)
_OP = getattr(torch.ops, ops.SPACE).comfyui.default


def attend(body: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    given = Arguments(*peeked(args), **kwargs)
    q, k, v, mask = sdpa.autocast(given.q, given.k, given.v, given.mask)
    out = _OP(
        q,
        k,
        v,
        given.heads,
        mask,
        given.precision,
        given.has_heads,
        given.scale,
        given.gqa,
        given.extra.get("low_precision_attention", True),
        body,
        torch_private.traced_module_path(),
    )
    return given.heads_first(out) if given.keeps_heads else out
