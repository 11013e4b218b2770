"""What a call at Wan's sizes costs a GPU, counted with none. Each time is an estimate, good to about 40%."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from ..patcher import settings
from ..patcher.backends import BACKENDS
from ..patcher.call import Call, Options
from ..patcher.context import Host
from ..patcher.execution import strategies
from ..patcher.execution.stock import TORCH
from ..patcher.execution.strategies import WORKSPACE_BYTES, KernelRoute
from ..patcher.masks.layout import NONE
from ..patcher.report import table
from ..patcher.routing.router import Router
from .targets import Outcome, Target
from .tracing import Launch, Trace, posing_as_a_card, tracing
from .wan import DENSITY, HEAD_SIZE, WAN_480P, WAN_720P, Wan

_LIMITS = {WAN_480P: (150, 3e9), WAN_720P: (500, 22e9)}  # launches, and bytes outside the attention kernel
_HOST_LAUNCH, _SHORTEST_KERNEL = 10e-6, 3e-6  # seconds


class Card(NamedTuple):
    """Bytes a second, then FLOP/s of attention kernels. Ours is put at an eighth under Sage 1's, also in Triton."""

    name: str
    bandwidth: float
    flash: float
    sage: float
    ours: float


CARDS = (Card("RTX 4090", 0.9e12, 160e12, 480e12, 290e12), Card("H100", 2.4e12, 640e12, 850e12, 460e12))


def _call(wan: Wan) -> Call:
    q, k, v = torch.empty(3, 1, wan.tokens, wan.heads, HEAD_SIZE, dtype=torch.bfloat16, device="meta").transpose(2, 3)
    return Call(q, k, v, None, Options(HEAD_SIZE**-0.5))


def _scores(launch: Launch, tokens: int) -> float:
    """How many scores a launch computes. One that is not multiplied with a value counts half."""
    shapes = launch.shapes
    match launch.name:
        case "attend":  # no head is taken to need half precision
            return shapes["q"][:2].numel() * tokens * (DENSITY + 1 / 32) * launch.options["INT8"]
        case "probe":
            return shapes["places"].numel() * tokens
        case "weigh":
            return shapes["centres"][:2].numel() * tokens / 2
        case "rate":
            return shapes["importance"].numel() * 32
        case "project":
            return shapes["buckets"].numel() * 80
    return shapes["q"][:3].numel() * shapes["k"][2] if "attention" in launch.name else 0


def _seconds(launches: Iterable[Launch], tokens: int, card: Card) -> float:
    """The host queues each launch, and the card runs it once it is free."""
    host = busy_until = 0.0
    for launch in launches:
        flops, host = 4 * HEAD_SIZE * _scores(launch, tokens), host + _HOST_LAUNCH
        if launch.name == "attend":
            own = flops / card.ours
        else:
            own = launch.bytes / card.bandwidth + flops / min(card.flash, card.ours)
        busy_until = max(busy_until, host) + max(own, _SHORTEST_KERNEL)
    return busy_until


def _counts(wan: Wan, trace: Trace) -> dict[str, Any]:
    return {
        "model": wan.name,
        "tokens": wan.tokens,
        "launches": len(trace.launches),
        "waits": trace.waits,
        "bytes": sum(launch.bytes for launch in trace.launches if launch.name != "attend"),
        "workspace": trace.peak - _call(wan).q.nbytes,
        "estimate": {card.name: _estimate(wan, trace, card) for card in CARDS},
    }


def _traced_steps(router: Router, host: Host, call: Call) -> Iterator[Trace]:
    """A layer's call in two steps of a run."""
    for step in (1, 2):
        router.set_step(step, 4)
        with tracing() as trace:
            router.attend(call, host, router.context("transformer", "attention"))
        yield trace


def _shown(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        counts = {name: str(row[name]) for name in ("model", "launches", "waits")}
        sizes = {"GB moved": f"{row['bytes'] / 1e9:.1f}", "workspace MB": f"{row['workspace'] / 2**20:.0f}"}
        times = (
            (f"{card}, estimated ms", f"{own['ms']:.1f}; Sage {own['sage_ms']:.0f}")
            for card, own in row["estimate"].items()
        )
        return counts | sizes | dict(times)

    return table([*cells(rows[0])], [[*cells(row).values()] for row in rows])


def _estimate(wan: Wan, trace: Trace, card: Card) -> dict[str, float]:
    """Also for Sage's call, and for the linear layers of one transformer block at flash attention's rate."""
    width = wan.heads * HEAD_SIZE
    linear = 2 * wan.tokens * width * (6 * width + 2 * wan.hidden)
    return {
        "ms": 1e3 * _seconds(trace.launches, wan.tokens, card),
        "sage_ms": 1e3 * _call(wan).flops / card.sage,
        "linear_ms": 1e3 * linear / card.flash,
    }


def sparse(name: str, device: torch.device, seconds: float) -> Outcome:
    rows, targets = [], []
    for wan, (most_launches, most_bytes) in _LIMITS.items():
        call = _call(wan)
        with posing_as_a_card():
            router = Router(settings.parse("triton", "sparse"))
            first, row = (_counts(wan, trace) for trace in _traced_steps(router, TORCH, call))
            with tracing() as dense:
                strategies.run(KernelRoute(BACKENDS["triton_int8"], "dense"), call, NONE)
        if (routes := {each.route for each in router.report().calls}) != {"triton/sparse"}:
            raise RuntimeError(f"The call took {routes}, so nothing was counted of sparse attention.")
        row.update(first_launches=first["launches"], int8_workspace=_counts(wan, dense)["workspace"])
        label, times = f"{name}, {wan.name}", row["estimate"][CARDS[0].name]
        limits = (
            ("launches", most_launches, row["launches"]),
            ("launches in a first call", 2 * most_launches, first["launches"]),
            ("host waits", 1, max(first["waits"], row["waits"])),
            ("GB outside the attention kernel", most_bytes / 1e9, row["bytes"] / 1e9),
            ("workspace, MB", WORKSPACE_BYTES / 2**20, max(first["workspace"], row["workspace"]) / 2**20),
            ("dense int8 workspace, MB", WORKSPACE_BYTES / 2**20, row["int8_workspace"] / 2**20),
        )
        targets += [Target.at_most(label, *limit) for limit in limits]
        targets.append(Target(label, "ours/Sage on a 4090, estimated", wan.over_sage, times["sage_ms"] / times["ms"]))
        rows.append(row)
    return Outcome([], targets, rows, _shown(rows))


def guard(name: str, device: torch.device, seconds: float) -> Outcome:
    """What checking a quantised stock adds to its call."""
    rows, targets = [], []
    host = Host(lambda call: torch.empty_like(call.q), lambda call: None, "sage", exact=False)
    for wan, precision in product(_LIMITS, ("exact", "fast")):
        with posing_as_a_card():
            _, trace = _traced_steps(Router(settings.parse("stock", precision)), host, _call(wan))
        row = _counts(wan, trace)
        row["model"] += f", {precision}"
        at_most, times = partial(Target.at_most, f"{name}, {row['model']}"), row["estimate"][CARDS[0].name]
        share = times["ms"] / (times["sage_ms"] + times["linear_ms"])
        targets += [at_most("host waits", 1, trace.waits), at_most("% of a step on a 4090, estimated", 2, 100 * share)]
        rows.append(row)
    return Outcome([], targets, rows, _shown(rows))


WORKLOADS = {
    "sparse-cost": (f"What a sparse call at {DENSITY:.0%} density costs a GPU, counted without one", sparse),
    "guard-cost": ("What the guard adds to a call on Sage, counted without a GPU", guard),
}
