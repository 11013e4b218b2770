"""What a call at Wan's sizes costs a GPU, counted with none. Each time is an estimate, good to about 30%."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ...patcher import settings
from ...patcher.backends import BACKENDS
from ...patcher.backends.stages import FEATURES, LANDMARKS, SCORING_QUERIES
from ...patcher.call import Call, Options
from ...patcher.context import Baseline
from ...patcher.execution import strategies
from ...patcher.execution.stock import TORCH
from ...patcher.execution.strategies import WORKSPACE_BYTES, KernelRoute
from ...patcher.masks.layout import NONE
from ...patcher.report import table
from ...patcher.routing.router import Router
from .densities import DEFAULT, EQUAL_ERROR, RECORDED, StepDensity
from .targets import JudgedRows, Target
from .tracing import Launch, Trace, fake_rtx_4090, tracing
from .wan import HEAD_SIZE, WAN_480P, WAN_720P, Wan

CORE_NODE = "core node"
_LIMITS = {WAN_480P: (149, 3e9), WAN_720P: (452, 22e9)}  # launches, and bytes outside the attention kernel
_CLIP_TARGETS = {
    (WAN_720P, DEFAULT): 1.6,
    (WAN_720P, EQUAL_ERROR): 1.72,
    (WAN_480P, DEFAULT): 1.38,
}  # on the first card
_HOST_LAUNCH, _SHORTEST_KERNEL = 10e-6, 3e-6  # seconds
# A pass is one read or write of q. A block's norms, rotation, casts and residuals take the first number of them.
_BLOCK_PASSES, _SAGE_PASSES, _CORE_NODE_PASSES = 50, 6, 8
_CORE_NODE_DENSITY = 0.22  # at its defaults, with its pooled part
_TEXT_TOKENS = 512
_NOTHING = StepDensity(0.0, 0.0, 0.0)
_WORKSPACE_MB = WORKSPACE_BYTES / 2**20


class CardRates(NamedTuple):
    """Bytes a second, then FLOP/s."""

    name: str
    bandwidth: float
    linear: float  # in fp8 where the card has it
    half: float  # other 16-bit products
    sage: float
    ours: float  # with both products in int8
    sol: float


CARDS = (
    CardRates("RTX 4090", 0.9e12, 300e12, 160e12, sage=480e12, ours=420e12, sol=430e12),
    CardRates("RTX 5090", 1.6e12, 400e12, 210e12, sage=590e12, ours=530e12, sol=530e12),
    CardRates("RTX 3090", 0.83e12, 68e12, 65e12, sage=135e12, ours=168e12, sol=185e12),
)


def _call(wan: Wan, hands_over: bool = False) -> Call:
    shape = 1, wan.tokens, wan.heads, HEAD_SIZE
    q, k, v = (torch.empty(shape, dtype=torch.bfloat16, device="meta").transpose(1, 2) for _ in "qkv")
    return Call(q, k, v, None, options=Options(HEAD_SIZE**-0.5), may_overwrite_q=hands_over)


def _scores(launch: Launch, tokens: int) -> float:
    """How many scores a launch computes outside the listed blocks. One that meets no value counts half."""
    shapes = launch.shapes
    match launch.name:
        case "probe":
            return shapes["indices"].numel() * tokens
        case "attend_rows":
            return shapes["rows"].numel() * tokens
        case "weigh":
            return shapes["centres"][:2].numel() * tokens / 2
        case "score":
            return shapes["importance"].numel() * SCORING_QUERIES
        case "project":
            return shapes["buckets"].numel() * (LANDMARKS + FEATURES) / 2
        case "pack":  # the rotation
            return shapes["k"][:2].numel() * HEAD_SIZE / 2
        case "attend":
            return shapes["q"][:2].numel() * HEAD_SIZE / 2 * launch.options["INT8"]
    return shapes["q"][:3].numel() * shapes["k"][2] if "attention" in launch.name else 0


def _seconds(launches: Iterable[Launch], tokens: int, card: CardRates, step: StepDensity = _NOTHING) -> float:
    """The host queues each launch, and the card runs it once it is free. After a wait, the queue is empty."""
    queued = busy_until = 0.0
    for launch in launches:
        queued = (max(queued, busy_until) if launch.after_wait else queued) + _HOST_LAUNCH
        own = 4 * HEAD_SIZE * _scores(launch, tokens) / card.half
        if launch.name == "attend":  # no head of the trained models needs float16
            scores = launch.shapes["q"][:2].numel() * tokens * (step.density - step.redone) * launch.options["INT8"]
            own += 4 * HEAD_SIZE * scores / card.ours
        elif launch.name == "attend_rows" and "counts" in launch.shapes:  # it reads only heads with rows to redo
            own += launch.bytes * step.redone_heads / card.bandwidth
        else:
            own += launch.bytes / card.bandwidth
        busy_until = max(busy_until, queued) + max(own, _SHORTEST_KERNEL)
    return busy_until


def _pass_seconds(wan: Wan, card: CardRates) -> float:
    return _call(wan).q.nbytes / card.bandwidth


def _sage_seconds(wan: Wan, card: CardRates) -> float:
    return _call(wan).flops / card.sage + _SAGE_PASSES * _pass_seconds(wan, card)


def _rest_seconds(wan: Wan, card: CardRates) -> float:
    """Of one transformer block: all but its self-attention."""
    width = wan.heads * HEAD_SIZE
    linear, cross = 2 * wan.tokens * width * (6 * width + 2 * wan.hidden), 4 * wan.tokens * _TEXT_TOKENS * width
    return linear / card.linear + cross / card.half + _BLOCK_PASSES * _pass_seconds(wan, card)


def _counts(wan: Wan, trace: Trace, step: StepDensity = _NOTHING) -> dict[str, Any]:
    return {
        "model": wan.name,
        "tokens": wan.tokens,
        "launches": len(trace.launches),
        "waits": trace.waits,
        "bytes": sum(launch.bytes for launch in trace.launches if launch.name != "attend"),
        "workspace": trace.peak - _call(wan).q.nbytes,
        "estimate": {
            card.name: {
                "ms": 1e3 * _seconds(trace.launches, wan.tokens, card, step),
                "sage_ms": 1e3 * _sage_seconds(wan, card),
                "linear_ms": 1e3 * _rest_seconds(wan, card),
            }
            for card in CARDS
        },
    }


def _traced_steps(router: Router, baseline: Baseline, call: Call, redone: Sequence[float]) -> Iterator[Trace]:
    """A layer's call in each step of a run, with these shares of its rows redone."""
    for step, share in enumerate(redone):
        router.set_step(step, len(redone))
        with tracing(last_column=share * call.q.shape[2]) as trace:
            router.attend(replace(call), baseline, router.context("transformer", "attention"))
        yield trace


def _sparse_steps(wan: Wan, steps: Sequence[StepDensity], hands_over: bool) -> list[Trace]:
    with fake_rtx_4090():
        router = Router(settings.parse("triton", "sparse"))
        traces = list(_traced_steps(router, TORCH, _call(wan, hands_over), [step.redone for step in steps]))
    if (routes := {row.route for row in router.report().calls}) != {"triton/sparse"}:
        raise RuntimeError(f"The call took {routes}, so nothing was counted of sparse attention.")
    return traces


def _shown(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        counts = {name: str(row[name]) for name in ("model", "launches", "waits")}
        sizes = {"GB moved": f"{row['bytes'] / 1e9:.1f}", "workspace MB": f"{row['workspace'] / 2**20:.0f}"}
        times = {
            f"{card}, estimated ms": f"{own['ms']:.1f}; Sage {own['sage_ms']:.0f}"
            for card, own in row["estimate"].items()
        }
        return counts | sizes | times

    return table([*cells(rows[0])], [[*cells(row).values()] for row in rows])


def _clip_rows(wan: Wan) -> Iterator[dict[str, Any]]:
    """The sampling of a clip in four steps with no guidance, as ComfyUI calls it, beside the same on Sage."""
    traces = {setting: _sparse_steps(wan, steps, hands_over=True) for setting, steps in RECORDED.items()}
    for card in CARDS:
        calls = {
            setting: fmean(
                _seconds(trace.launches, wan.tokens, card, step)
                for trace, step in zip(traces[setting], steps, strict=True)
            )
            for setting, steps in RECORDED.items()
        }
        calls[CORE_NODE] = _CORE_NODE_DENSITY * _call(wan).flops / card.sol + _CORE_NODE_PASSES * _pass_seconds(
            wan, card
        )
        rest = _rest_seconds(wan, card)
        for setting, seconds in calls.items():
            over_sage = (rest + _sage_seconds(wan, card)) / (rest + seconds)
            yield {"model": wan.name, "card": card.name, "setting": setting, "over_sage": over_sage}


def _shown_clips(clips: list[dict[str, Any]]) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for clip in clips:
        rows.setdefault((clip["model"], clip["card"]), []).append(f"{clip['over_sage']:.2f}x")
    header = ["a 4-step clip over Sage, estimated", "card", *RECORDED, CORE_NODE]
    return table(header, [[*names, *figures] for names, figures in rows.items()])


def sparse(name: str, device: torch.device, seconds: float) -> JudgedRows:
    rows, clips, targets, steps = [], [], [], RECORDED[DEFAULT]
    for wan, (most_launches, most_bytes) in _LIMITS.items():
        first, *_, last = _sparse_steps(wan, steps, hands_over=False)
        first_in_q, *_, last_in_q = _sparse_steps(wan, steps, hands_over=True)
        call = _call(wan)
        with fake_rtx_4090(), tracing() as dense:
            strategies.run(KernelRoute(BACKENDS["triton_int8"], "dense"), call, NONE)
        row = _counts(wan, last, steps[-1])
        row.update(first_launches=len(first.launches), int8_workspace=_counts(wan, dense)["workspace"])
        row.update(launches_in_q=len(last_in_q.launches), peak_in_q=max(first_in_q.peak, last_in_q.peak))
        limits = (
            ("launches", most_launches, row["launches"]),
            ("launches with the output in q", most_launches, row["launches_in_q"]),
            ("launches in a first call", 2 * most_launches, row["first_launches"]),
            ("host waits", 1, max(trace.waits for trace in (first, last, first_in_q, last_in_q))),
            ("GB outside the attention kernel", most_bytes / 1e9, row["bytes"] / 1e9),
            ("workspace, MB", _WORKSPACE_MB, max(_counts(wan, first)["workspace"], row["workspace"]) / 2**20),
            ("MB beyond the inputs with the output in q", _WORKSPACE_MB, row["peak_in_q"] / 2**20),
            ("dense int8 workspace, MB", _WORKSPACE_MB, row["int8_workspace"] / 2**20),
        )
        targets += [Target.at_most(f"{name}, {wan.name}", *limit) for limit in limits]
        for clip in _clip_rows(wan):
            if clip["card"] == CARDS[0].name and (least := _CLIP_TARGETS.get((wan, clip["setting"]))):
                measure = f"clip/Sage on a 4090, {clip['setting']}, estimated"
                targets.append(Target(f"{name}, {wan.name}", measure, least, clip["over_sage"]))
            clips.append(clip)
        rows.append(row)
    return JudgedRows([], targets, {"sparse_cost": rows, "clip": clips}, f"{_shown(rows)}\n\n{_shown_clips(clips)}")


def guard(name: str, device: torch.device, seconds: float) -> JudgedRows:
    """What checking a quantised stock adds to its call."""
    rows, targets = [], []
    baseline = Baseline(lambda call: torch.empty_like(call.q), lambda call: None, "sage", exact=False)
    for wan, precision in product(_LIMITS, ("exact", "fast")):
        with fake_rtx_4090():
            _, trace = _traced_steps(Router(settings.parse("stock", precision)), baseline, _call(wan), [0.0, 0.0])
        row = _counts(wan, trace)
        row["model"] += f", {precision}"
        at_most, times = partial(Target.at_most, f"{name}, {row['model']}"), row["estimate"][CARDS[0].name]
        share = times["ms"] / (times["sage_ms"] + times["linear_ms"])
        targets += [at_most("host waits", 1, trace.waits), at_most("% of a step on a 4090, estimated", 2, 100 * share)]
        rows.append(row)
    return JudgedRows([], targets, {"guard_cost": rows}, _shown(rows))


WORKLOADS = {
    "sparse-cost": ("What sparse attention costs a GPU, in a call and in a whole clip, counted without one", sparse),
    "guard-cost": ("What the guard adds to a call on Sage, counted without a GPU", guard),
}
