"""What a patch adds to each call, measured on calls so small that little else is left."""

from collections.abc import Callable
from functools import partial

import torch

from ...patcher import torch_private
from ...patcher.backends.base import CallSpec
from ...patcher.device import describe
from ...patcher.execution.available_routes import chain
from ...patcher.hosts.functions import attention
from ...patcher.patching import patch
from ..calls import Measurement
from ..meters import paired
from .targets import JudgedRows, Target
from .workloads import default_dtype

_CALLS = 200
_MOST_MICROSECONDS = {"Attention, on stock": 30, "attention(), routed": 60}


@torch.no_grad()
def measure(name: str, device: torch.device, seconds: float) -> JudgedRows:
    from diffusers.models.attention_processor import Attention

    dtype = default_dtype(device)
    backend = chain(describe(device), CallSpec(dtype))[0]
    q, tokens = torch.ones(1, 2, 8, 64, device=device, dtype=dtype), torch.ones(1, 8, 16, device=device, dtype=dtype)
    bare, on_stock, routed = (Attention(16, heads=2).to(device, dtype) for _ in range(3))
    patch(on_stock, ["auto"])
    patch(routed, backend)
    pairs: dict[str, tuple[Callable[[], object], ...]] = {
        "Attention, on stock": (partial(on_stock, tokens), partial(bare, tokens)),
        "attention(), routed": (partial(attention, q, q, q, backend=backend), partial(torch_private.sdpa, q, q, q)),
        "Attention, routed": (partial(routed, tokens), partial(bare, tokens)),
    }

    def repeated(work: Callable[[], object]) -> Callable[[], object]:
        work()
        return lambda: [work() for _ in range(_CALLS)]

    outcome = JudgedRows([], [])
    for label, (ours, theirs) in pairs.items():
        own, stock = paired(
            {label: partial(repeated, ours), "stock": partial(repeated, theirs)}, device, seconds
        ).values()
        added = max(0.1, 1e3 * (own.ms - stock.ms) / _CALLS)
        times = own.ms / _CALLS, own.spread_ms / _CALLS, own.speedup_over(stock)
        outcome.results.append(Measurement(name, label, "ok", f"adds {added:.0f} microseconds", *times))
        if most := _MOST_MICROSECONDS.get(label):
            outcome.targets.append(Target.at_most(name, f"microseconds added: {label}", most, added))
    return outcome
