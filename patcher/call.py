"""One attention call in one layout. Its meaning is that of torch's scaled_dot_product_attention."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .errors import InputError


class Options(NamedTuple):
    scale: float  # always explicit, so that padding the head dimension cannot change it
    causal: bool = False  # aligned top-left, as in torch
    # Keys seen before and after a query's own position, -1 for no limit. Aligned bottom-right, as in
    # flash-attn, so (-1, 0) is flash-attn's causal. Never set together with `causal`.
    window: tuple[int, int] | None = None
    softcap: float = 0.0
    dropout: float = 0.0
    deterministic: bool = False


@dataclass
class Call:
    q: Tensor  # [batch, heads, queries, head size]
    k: Tensor  # [batch, key heads, keys, head size]; fewer heads than q means GQA
    v: Tensor
    mask: Tensor | None  # four axes, each of size 1 or full; True keeps, floats are added
    options: Options
    # Packed sequences in a batch of one: cumulative query offsets, then key offsets.
    offsets: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    exact_only: bool = False  # the host asked for full precision
    math_gradients: bool = False  # it needs gradients, and stock would take them through a plain softmax
    by_token: bool | None = None  # whether stock stores its result token by token, where that is known
    may_overwrite_q: bool = False  # the caller has handed q over, so its memory can hold the output
    overwrote_q: bool = False  # a route has begun to do so. The call cannot be run again.

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.q, self.k, self.v) if self.mask is None else (self.q, self.k, self.v, self.mask)

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    @property
    def flops(self) -> int:
        """Of the forward pass with nothing hidden."""
        batch, heads, queries, size = self.q.shape
        return 2 * batch * heads * queries * self.k.shape[2] * (size + self.v.shape[3])

    def part(self, items: slice, heads: slice) -> "Call":
        """Some batch items and query heads. `heads` covers whole GQA groups or lies within one."""
        group = self.q.shape[1] // self.k.shape[1]
        start, stop, _ = heads.indices(self.q.shape[1])
        shared = slice(start // group, (stop - 1) // group + 1)
        mask = self.mask
        if mask is not None:
            mask = mask[items] if mask.shape[0] > 1 else mask
            mask = mask[:, heads] if mask.shape[1] > 1 else mask
        q, k, v = self.q[items, heads], self.k[items, shared], self.v[items, shared]
        return replace(self, q=q, k=k, v=v, mask=mask, may_overwrite_q=False, overwrote_q=False)

    def first_heads(self, most: int) -> slice:
        """As many of the first heads as `part` takes, up to `most`."""
        return slice(0, _head_step(most, self.q.shape[1] // self.k.shape[1]))

    def head_chunks(self, most: int) -> list[slice]:
        """All heads, in chunks of up to `most` that `part` takes."""
        return head_chunks(self.q.shape[1], most, self.q.shape[1] // self.k.shape[1])


def cdiv(count: int, size: int) -> int:
    """Division that rounds up."""
    return (count + size - 1) // size


def _head_step(wanted: int, group: int) -> int:
    if wanted >= group:
        return wanted // group * group
    return next(step for step in range(max(wanted, 1), 0, -1) if group % step == 0)


def head_chunks(heads: int, most: int, group: int = 1) -> list[slice]:
    """As few chunks as hold up to `most` heads each, and at least one. `group` heads share a key head."""
    step = _head_step(most, group)
    unit = min(step, group)
    units, number = heads // unit, cdiv(heads, step)
    return [slice(units * index // number * unit, units * (index + 1) // number * unit) for index in range(number)]


def stored(mask: Tensor) -> Tensor:
    """The mask without the axes along which it was only expanded."""
    if 0 not in mask.stride() or mask.requires_grad:
        return mask
    return mask[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in mask.stride())]


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} is a {type(tensor).__name__}. Pass a torch.Tensor.")
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise InputError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Cast them to one float dtype.")
    if not q.device == k.device == v.device:
        raise InputError(f"q, k and v are on {q.device}, {k.device} and {v.device}. Move them to one device.")


def from_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, gqa: bool
) -> tuple[Call, tuple[int, ...]]:
    """The Call that SDPA's arguments mean, and the shape that SDPA would return."""
    check_tensors(q, k, v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise _misfit(q, k, v, "q and k need the same head size, and k and v the same number of tokens")
    if not 0 <= options.dropout <= 1:
        raise InputError(f"dropout_p is {options.dropout}. Pass a probability from 0 to 1.")
    regular = q.ndim == 4 and q.shape[:2] == k.shape[:-2] == v.shape[:-2]
    lead = tuple(q.shape[:2]) if regular else _leading_axes(q, k, v, gqa)
    regular = regular or (gqa and q.ndim == k.ndim == v.ndim == 4 and len(q) == len(k) == len(v))
    shape = (*lead, q.shape[-2], v.shape[-1])
    if mask is not None:
        _check_mask(mask, q, (*lead, q.shape[-2], k.shape[-2]))
        mask = stored(mask)
    if regular:
        return Call(q, k, v, None if mask is None else mask[(None,) * (4 - mask.ndim)], options=options), shape
    *outer, heads = (1,) * (2 - len(lead)) + lead

    def four_axes(tensor: Tensor, heads: int) -> Tensor:
        return tensor.expand(*outer, heads, *tensor.shape[-2:]).flatten(0, -4)

    key_heads = max(k.shape[-3] if k.ndim > 2 else 1, v.shape[-3] if v.ndim > 2 else 1)
    if mask is not None:
        mask = mask[(None,) * (len(outer) + 3 - mask.ndim)]
        mask = mask.flatten(0, -4) if mask.shape[:-3].numel() == 1 else four_axes(mask, mask.shape[-3])
    q, k, v = four_axes(q, heads), four_axes(k, key_heads), four_axes(v, key_heads)
    return Call(q, k, v, mask, options=options, by_token=False), shape  # torch's math kernel takes these


def _misfit(q: Tensor, k: Tensor, v: Tensor, rule: str) -> InputError:
    return InputError(
        f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not fit: {rule}. "
        "The layout is [batch, heads, tokens, head size]."
    )


def _leading_axes(q: Tensor, k: Tensor, v: Tensor, gqa: bool) -> tuple[int, ...]:
    axes = [tensor.shape[:-2] for tensor in (q, k, v)]
    if gqa and min(q.ndim, k.ndim, v.ndim) > 2:
        if k.shape[-3] != v.shape[-3] or k.shape[-3] == 0 or q.shape[-3] % k.shape[-3]:
            raise _misfit(q, k, v, "k and v need one number of heads, which divides q's")
        axes = [torch.Size((*shape[:-1], q.shape[-3])) for shape in axes]
    try:
        return tuple(torch.broadcast_shapes(*axes))
    except (RuntimeError, ValueError):
        raise _misfit(q, k, v, "batch and heads must match (pass enable_gqa=True for fewer key heads)") from None


def _check_mask(mask: Tensor, q: Tensor, scores: tuple[int, ...]) -> None:
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.bool, torch.float32, q.dtype):
        kind = mask.dtype if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise InputError(f"The mask is {kind}. Pass a bool tensor (True keeps) or a {q.dtype} one to add.")
    if mask.device != q.device:
        raise InputError(f"The mask is on {mask.device} and q is on {q.device}. Move it with .to(q.device).")
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size not in (1, full) for size, full in pairs):
        raise InputError(
            f"A mask of {list(mask.shape)} does not broadcast to the scores, {list(scores)}. "
            "Reshape it to [batch or 1, heads or 1, queries or 1, keys]."
        )
