"""Attention in plain torch, a tile of scores at a time. It runs anywhere, forward and backward."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..call import Options, stored
from ..errors import is_out_of_memory
from .base import FLOATS, Backend, narrowed, needs_grad

T = TypeVar("T")
_MOST_SCORES = {"cpu": 2**21}  # in a tile; a GPU needs more to stay busy
_FEWEST_SCORES = 2**12
_BAND_ROWS = 256  # short tiles are what lets causal and windowed calls skip work


class _Tile(NamedTuple):
    items: slice
    heads: slice
    queries: slice
    keys: slice
    band: tuple[int, int] | None  # the lowest and highest diagonal of the tile that is seen

    def cut(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> list[Tensor]:
        parts = [narrowed(q, self.items, self.heads, self.queries)]
        parts += [narrowed(tensor, self.items, self.heads, self.keys) for tensor in (k, v)]
        if bias is not None:
            axes = zip(self[:4], bias.shape, strict=True)
            parts.append(narrowed(bias, *(part if size > 1 else slice(None) for part, size in axes)))
        return parts


def _tiles(q: Tensor, keys: int, options: Options, scores: int) -> Iterator[_Tile]:
    batch, heads, queries, size = q.shape
    window = (-1, 0) if options.causal else options.window
    shift = 0 if options.causal else keys - queries
    left, right = (queries + keys if side < 0 else side for side in window or (-1, -1))
    rows = max(1, min(queries, scores // keys, _BAND_ROWS if window else queries))
    planes = max(1, scores // (max(rows, size) * max(keys, size)))  # k and v are upcast too
    items = max(1, planes // heads)
    for item in range(0, batch, items):
        for head in range(0, heads, planes):
            for start in range(0, queries, rows):
                stop = min(queries, start + rows)
                visible = slice(max(0, start + shift - left), min(keys, stop + shift + right))
                diagonal = start + shift - visible.start
                band = (diagonal - left, diagonal + right) if window else None
                if visible.stop > visible.start:
                    yield _Tile(
                        slice(item, item + items), slice(head, head + planes), slice(start, stop), visible, band=band
                    )


def _wide(q: Tensor) -> torch.dtype:
    """TF32 keeps ten bits of each factor: enough beside half precision, too few for an exact float32."""
    matmul = torch.backends.cuda.matmul
    if q.is_cuda and q.dtype == torch.float32:
        tf32 = matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32
        return torch.float64 if tf32 else torch.float32
    return torch.promote_types(q.dtype, torch.float32)


def _attend(parts: list[Tensor], tile: _Tile, options: Options, noise: torch.Generator | None) -> Tensor:
    wide = _wide(parts[0])
    q, k, v = (part.to(wide) for part in parts[:3])
    scores = (q * options.scale) @ k.mT
    if options.softcap:
        scores = scores.div_(options.softcap).tanh_() * options.softcap
    for bias in parts[3:]:
        scores = scores.masked_fill_(~bias, -torch.inf) if bias.dtype == torch.bool else scores.add_(bias)
    if tile.band:
        seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(tile.band[0]).tril(tile.band[1])
        scores.masked_fill_(~seen, -torch.inf)
    fully_masked = None
    if tile.band or len(parts) > 3:
        fully_masked = scores.detach().amax(-1, keepdim=True).isneginf()
        scores.masked_fill_(fully_masked, 0)
    weights = scores.softmax(-1)
    if noise is not None:
        kept = torch.rand(weights.shape, generator=noise, device=q.device) >= options.dropout
        weights = weights * kept / (1 - options.dropout or 1)
    return weights @ v if fully_masked is None else (weights @ v).masked_fill(fully_masked, 0)


def _shrinking(work: Callable[[int], T], scores: int) -> tuple[T, int]:
    while True:
        try:
            return work(scores), scores
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or scores <= _FEWEST_SCORES:
                raise
        scores //= 4


def _noise(seed: int | None, device: torch.device) -> torch.Generator | None:
    return None if seed is None else torch.Generator(device).manual_seed(seed)


def _zeros(tensor: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Laid out like `tensor`. Made from `grad`, so that batched gradients get a batch of them."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return grad.new_empty_strided(tensor.shape, strides, dtype=dtype).zero_()


class _Chunked(torch.autograd.Function):
    """Keeps no scores for the backward pass, which computes each tile again and can itself be differentiated."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        # Dropout is the caller's own request for the global generator.
        ctx.seed = int(torch.randint(2**62, (), device="cpu")) if options.dropout else None
        ctx.options = options
        ctx.save_for_backward(q, k, v, bias)
        batch, heads, queries, _ = q.shape
        # Not a transposed view, which autograd would not let the caller change in place.
        size = v.shape[3]
        strides = (queries * heads * size, size, heads * size, 1)
        out = q.new_empty_strided((batch, heads, queries, size), strides).zero_()

        def fill(scores: int) -> None:
            noise = _noise(ctx.seed, q.device)
            for tile in _tiles(q, k.shape[2], options, scores):
                out[tile[:3]] = _attend(tile.cut(q, k, v, bias), tile, options, noise)

        _, ctx.scores = _shrinking(fill, _MOST_SCORES.get(q.device.type, 2**25))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = q, k, v, bias = ctx.saved_tensors
        wide, twice = _wide(q), torch.is_grad_enabled()
        learned = 4 if ctx.needs_input_grad[3] else 3

        def accumulate(scores: int) -> list[Any]:
            totals: list[Any] = [_zeros(tensor, grad, wide) for tensor in inputs[:learned]]
            totals += [None] * (4 - learned)
            noise = _noise(ctx.seed, q.device)
            for tile in _tiles(q, k.shape[2], ctx.options, scores):
                # Always new tensors: q, k and v may be one, and each must get only its own share.
                parts = [part.view_as(part) if twice else part.detach() for part in tile.cut(q, k, v, bias)]
                parts[:learned] = [part.to(wide).requires_grad_() for part in parts[:learned]]
                with torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
                    out = _attend(parts, tile, ctx.options, noise)
                upstream = narrowed(grad, *tile[:3]).to(wide)
                shares = torch.autograd.grad(out, parts[:learned], upstream, create_graph=twice)
                for total, share in zip(tile.cut(*totals), shares, strict=True):
                    total += share
            return totals

        # Dropout's noise is drawn tile by tile, so its tiles cannot change.
        totals = accumulate(ctx.scores) if ctx.options.dropout else _shrinking(accumulate, ctx.scores)[0]
        return (*totals, None)


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    bias = None if bias is None else stored(bias)
    if bias is not None and bias.dtype == torch.bool and needs_grad(q, k, v):
        bias = bias.clone()  # torch saves a converted copy, so callers go on to change theirs
    return _Chunked.apply(q, k, v, bias, options)


BACKEND = Backend(
    "chunked",
    "plain torch in bounded memory",
    devices=None,
    dtypes=FLOATS,
    features=frozenset(
        {"bias", "any_bias", "bias_grad", "fully_masked_rows", "causal", "biased_causal", "window", "softcap"}
        | {"dropout", "grad", "value_dim"}
    ),
    dense=_dense,
)
