"""Gives each call a key. Calls with the same key are alike enough to share one timing."""

import math
from typing import Any

import torch

from .. import torch_private
from ..backends.base import CallSpec, dtype_name
from ..call import Call
from ..device import Device
from ..masks.layout import Layout


def slowness(device: Device, dtype: torch.dtype) -> int:
    """Roughly how many times longer the same call takes than on recent tensor cores."""
    if device.kind == "cpu":
        return 1000
    return 1 if dtype.itemsize == 2 and (device.sm >= 80 or device.kind == "rocm") else 10


def is_training(call: Call) -> bool:
    """Whether gradients will be asked of this call.

    Reentrant checkpointing runs its first pass without gradients, inside an autograd.Function. That pass counts
    too, so that the recomputed one takes the same route.
    """
    return call.needs_grad or not (torch_private.is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def is_small(call: Call, device: Device) -> bool:
    """Under about a millisecond on a CPU, or 30 microseconds on a GPU: routing would cost what it gains."""
    return call.flops < (1e8 if device.kind == "cpu" else 6e9 / slowness(device, call.q.dtype))


def spec_of(call: Call, layout: Layout) -> CallSpec:
    options = call.options
    return CallSpec(
        dtype=call.q.dtype,
        head_dim=call.q.shape[3],
        value_dim=call.v.shape[3],
        queries=call.q.shape[2],
        keys=call.k.shape[2],
        form=layout.form,
        bias=layout.form == "bias" or layout.pattern is not None,
        block_sparse=layout.pattern is not None,
        causal=options.causal,
        window=options.window is not None,
        softcap=bool(options.softcap),
        dropout=bool(options.dropout),
        grad=is_training(call),
        bias_grad=call.needs_grad and call.mask is not None and call.mask.requires_grad,
        deterministic=options.deterministic or torch.are_deterministic_algorithms_enabled(),
        exact_only=call.exact_only,
    )


def _bucket(size: float, smallest: int = 1) -> int:
    """The nearest power of two. Models favour those, so a few prompt tokens more or less stay inside."""
    return 2 ** round(math.log2(max(size, smallest)))


def shape_class(layout: Layout) -> tuple[str, bool, Any]:
    """What of a layout can change the best route. A padded batch has more or fewer blocks by chance."""
    if pattern := layout.pattern:  # the share of live scores counts here, in steps of about 1.4
        share = math.sqrt(_bucket(max(layout.live, 2**-8) ** -2))
        return layout.form, True, f"{_bucket(pattern.query_block)}x{_bucket(pattern.key_block)} live={1 / share:.2g}"
    blocks = 0 if layout.whole or layout.form == "padding" else 8 ** (len(layout.blocks).bit_length() // 4)
    return layout.form, layout.whole, blocks


def option_words(call: Call, spec: CallSpec) -> str:
    flags = ("causal", "softcap", "dropout", "grad", "bias_grad", "deterministic", "exact_only")
    words = [flag for flag in flags if getattr(spec, flag)]
    if call.options.window:
        words.append("window=" + ",".join(str(side if side < 1 else _bucket(side)) for side in call.options.window))
    if call.k.shape[1] != call.q.shape[1]:
        words.append(f"gqa={call.q.shape[1] // call.k.shape[1]}")
    if spec.value_dim != spec.head_dim:
        words.append(f"value={spec.value_dim}")
    return " ".join(words)


def key_of(call: Call, layout: Layout, spec: CallSpec) -> str:
    """The call's key. Plans store this text, so a change here needs a new plan version and a migration."""
    batch, heads, queries, size = call.q.shape
    form, _, blocks = shape_class(layout)
    source = "offsets" if call.offsets else "unmasked" if call.mask is None else "masked"
    words = [
        dtype_name(spec.dtype),
        f"{_bucket(batch)}x{_bucket(heads)}x{_bucket(queries, 256)}x{_bucket(spec.keys, 512)}x{size}",
        source,
        f"{form}~{blocks}" if blocks else form,
        option_words(call, spec),
    ]
    return " ".join(filter(None, words))
