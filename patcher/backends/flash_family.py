"""What the flash kernels share: token-major layout, and masks that are aligned bottom-right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..call import Options
from ..device import Device
from .base import CallSpec, Packing, needs_grad

# Version 2's packed backward pads each sequence by 128 rows, and until March 2025 indexed that in 32 bits.
WORKSPACE_LIMIT = 2**31

# (q, k, v, packing, options) -> output, all [batch, tokens, heads, size]. A packing drops the batch axis.
Launch = Callable[[Tensor, Tensor, Tensor, Packing | None, Options], Tensor]


@dataclass(frozen=True)
class FlashKernels:
    """A backend's two kernels, made from one launch function. That function never gets `options.causal`."""

    launch: Launch

    def dense(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if options.causal:
            out = self._top_left_causal(q, k, v, options._replace(causal=False))
        elif options.window and q.shape[1] > k.shape[1]:
            out = self._as_packed(q, k, v, options)
        else:
            out = self.launch(q, k, v, None, options)
        return out.transpose(1, 2)

    def varlen(self, q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: Options) -> Tensor:
        sequences = len(packing.lengths_q)
        workspace = (len(q) + 128 * sequences) * q.shape[1] * (q.shape[2] + -q.shape[2] % 64)
        if workspace >= WORKSPACE_LIMIT and sequences > 1 and needs_grad(q, k, v):
            halves = (slice(0, sequences // 2), slice(sequences // 2, sequences))
            return torch.cat([self.varlen(*_sequences(q, k, v, packing, chosen=half), options) for half in halves])
        if options.window:
            # Version 2 caps a window's right side at the key count, though it counts from a query.
            packing = packing._replace(max_k=max(packing.max_q, packing.max_k))
        return self.launch(q, k, v, packing, options)

    def _top_left_causal(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """Both alignments agree on a square. Keys past it are never seen, and queries past it see all."""
        side = min(q.shape[1], k.shape[1])
        square = self.launch(q[:, :side], k[:, :side], v[:, :side], None, options._replace(window=(-1, 0)))
        if side == q.shape[1]:
            return square
        return torch.cat([square, self.launch(q[:, side:], k, v, None, options)], dim=1)

    def _as_packed(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        batch, queries, keys = len(q), q.shape[1], k.shape[1]
        steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        packing = Packing(steps * queries, steps * keys, (queries,) * batch, (keys,) * batch, max_q=queries, max_k=keys)
        out = self.varlen(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), packing, options=options)
        return out.unflatten(0, (batch, queries))


def _sequences(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, chosen: slice
) -> tuple[Tensor, Tensor, Tensor, Packing]:
    lengths_q, lengths_k = packing.lengths_q[chosen], packing.lengths_k[chosen]
    start_q, start_k = sum(packing.lengths_q[: chosen.start]), sum(packing.lengths_k[: chosen.start])
    edges = slice(chosen.start, chosen.stop + 1)
    cu_q, cu_k = packing.cu_q[edges] - start_q, packing.cu_k[edges] - start_k
    return (
        q.narrow(0, start_q, sum(lengths_q)),
        k.narrow(0, start_k, sum(lengths_k)),
        v.narrow(0, start_k, sum(lengths_k)),
        Packing(cu_q, cu_k, lengths_q, lengths_k, max_q=max(lengths_q), max_k=max(lengths_k)),
    )


def call_library(
    library: Any, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: Options, **extra: Any
) -> Tensor:
    """flash-attn 2, 3 and 4 agree on these names, but neither on their order nor on what they return."""
    causal = options.window == (-1, 0)
    arguments: dict[str, Any] = {
        "softmax_scale": options.scale,
        "causal": causal,
        "softcap": options.softcap,
        "deterministic": options.deterministic or torch.are_deterministic_algorithms_enabled(),
    }
    if options.window and not causal:
        arguments["window_size"] = options.window
    if packing is None:
        result = library.flash_attn_func(q, k, v, **arguments | extra)
    else:
        result = library.flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_q=packing.cu_q,
            cu_seqlens_k=packing.cu_k,
            max_seqlen_q=packing.max_q,
            max_seqlen_k=packing.max_k,
            **arguments | extra,
        )
    return result[0] if isinstance(result, tuple) else result


def version_2_limits(device: Device, spec: CallSpec) -> Iterator[str]:
    """For flash-attn 2 and torch's copy of it."""
    small_shared_memory = 80 < device.sm < 90 or device.sm >= 120
    if spec.grad and small_shared_memory and spec.head_dim > 192:
        if spec.head_dim <= 224:
            yield f"it has no backward pass for head sizes from 193 to 224 on sm_{device.sm}"
        elif spec.dropout:
            yield f"it has no backward pass with dropout for head sizes above 192 on sm_{device.sm}"
