"""Measures one attention call on every backend, beside naive attention, stock SDPA and the floor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..patcher import settings
from ..patcher.backends import BACKENDS
from ..patcher.call import Call
from ..patcher.checks import reference, sampled
from ..patcher.device import describe
from ..patcher.errors import BackendUnavailable, first_line, is_out_of_memory, must_propagate
from ..patcher.execution import call_keys
from ..patcher.execution.available_routes import has_long_block, routes_for, why_never_sparse
from ..patcher.execution.stock import run_sdpa
from ..patcher.hosts.functions import attention, report, varlen_attention
from ..patcher.masks.lowering import lower
from ..patcher.reasons import Reason
from ..patcher.route import DOWNCAST, STOCK
from ..patcher.sparse import route as sparse
from . import peers
from .benchmarks.workloads import Case
from .meters import Prepared, Tick, no_tick, paired, with_peak_memory


@dataclass
class Measurement:
    workload: str
    backend: str  # a backend, "auto", or a peer such as "stock", "naive" or "floor"
    status: str = "ok"  # or "refused", or "failed"
    detail: str = ""  # the route that ran, or why none did
    ms: float | None = None
    spread_ms: float | None = None
    speedup: float | None = None  # over stock, timed in turns with it
    stock_ms: float | None = None  # in those turns
    of_floor: float | None = None  # the floor's time over this one's
    tflops: float | None = None  # counting live scores only
    peak_mb: float | None = None  # beyond the inputs, the output included
    error: float | None = None  # relative to float64, on sampled rows
    density: float | None = None  # of a sparse route: the share of live scores that it computed


def _routed(backend: str, case: Case, offsets: Tensor | None, longest: int, call: Call) -> Tensor:
    options, precision = call.options, case.precision
    if offsets is None:
        gqa = call.q.shape[1] != call.k.shape[1]
        return attention(
            call.q,
            call.k,
            call.v,
            call.mask,
            dropout_p=0.0,
            is_causal=options.causal,
            scale=options.scale,
            enable_gqa=gqa,
            backend=backend,
            precision=precision,
            strict=True,
            error_budget=case.error_budget,
        )
    q, k, v = (x[0].transpose(0, 1) for x in (call.q, call.k, call.v))
    out = varlen_attention(
        q,
        k,
        v,
        offsets,
        cu_seqlens_k=offsets,
        window=options.window,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        backend=backend,
        precision=precision,
        strict=True,
        error_budget=case.error_budget,
    )
    return out.transpose(0, 1)[None]


class _Bench:
    def __init__(self, case: Case, seconds: float, tick: Tick) -> None:
        q, k, v = (x.detach().requires_grad_(case.backward) for x in (case.call.q, case.call.k, case.call.v))
        self.case, self.seconds, self.tick = case, seconds, tick
        self.call = call = replace(case.call, q=q, k=k, v=v)
        self.device, self.layout = q.device, lower(call)
        self.is_finite = sampled.has_finite_input(call, self.layout)
        self.baselines: dict[str, Prepared] = {}
        starts = call.offsets[0] if call.offsets else ()
        self.offsets = torch.tensor(starts, dtype=torch.int32, device=self.device) if starts else None
        self.longest = int(self.offsets.diff().max()) if self.offsets is not None else 0

    def prepared(self, attend: peers.Attend, call: Call) -> Prepared:
        def prepare() -> Callable[[], Tensor]:
            # Models rebuild their mask for each call, so no cache may count on its identity.
            fresh = call if call.mask is None else replace(call, mask=call.mask.clone())
            return lambda: self.finish([attend(fresh)], [fresh])

        return prepare

    def finish(self, outputs: list[Tensor], calls: list[Call]) -> Tensor:
        if self.case.backward:
            inputs = [tensor for call in calls for tensor in (call.q, call.k, call.v)]
            torch.autograd.grad(outputs, inputs, [out.detach() for out in outputs])
        return outputs[0].detach()

    def routed(self, backend: str) -> peers.Attend:
        return partial(_routed, backend, self.case, self.offsets, self.longest)

    def refusal(self, name: str) -> str:
        if name not in BACKENDS:
            return ""
        backend, device, spec = BACKENDS[name], describe(self.device), call_keys.spec_of(self.call, self.layout)
        if self.case.precision == "sparse":
            routes, why = sparse.routes_for(backend, device, spec, settings.DEFAULT_SPARSE_BUDGET)
            if routes or backend.sparse:
                return why
        return routes_for(backend, device, spec, self.layout.whole, fast=self.case.precision != "exact")[1]

    def measure(self, name: str, work: Prepared, whole: bool = True) -> Measurement:
        result = Measurement(self.case.name, name)
        try:
            self.tick()
            work()()  # tunes, compiles and warms up
            report(reset=True)
            out, result.peak_mb = with_peak_memory(work(), self.device)
            rows = report().calls
            result.detail = ", ".join(dict.fromkeys(row.route for row in rows))
            result.density = max((row.density for row in rows if row.density is not None), default=None)
            if whole and isinstance(out, Tensor):
                result.error = min(reference.judge(self.call, out).error, 1e30) if self.is_finite else None
            del out
            # The floor joins only where a target hangs on it, as each rival makes the round longer.
            baselines = self.baselines if name == "auto" else dict(list(self.baselines.items())[:1])
            times = paired(
                {**baselines, name: work}, self.device, self.seconds * (3 if name == "auto" else 1), self.tick
            )
        except Exception as error:
            if must_propagate(error):
                raise
            if isinstance(error, BackendUnavailable):  # its remedy is for callers who chose `strict`
                facts = getattr(error.args[0], "facts", {})
                status = "failed" if facts.get("has_failed") else "refused"
                return Measurement(self.case.name, name, status, facts.get("reasons", str(error)))
            return Measurement(
                self.case.name,
                name,
                "failed",
                "out of memory" if is_out_of_memory(error) else first_line(error),
            )
        own = times[name]
        result.ms, result.spread_ms = own.ms, own.spread_ms
        if STOCK in times:
            result.speedup, result.stock_ms = own.speedup_over(times[STOCK]), times[STOCK].ms
        result.of_floor = own.speedup_over(times["floor"]) if "floor" in times else None
        result.tflops = self.live_flops() * (3.5 if self.case.backward else 1) / own.ms / 1e9
        return result

    def live_flops(self) -> float:
        window = self.call.options.window
        band = min(1, (sum(window) + 1) / self.longest) if window else 0.5 if self.call.options.causal else 1
        return self.call.flops * self.layout.live * band

    def baseline(self, name: str, work: Prepared, whole: bool = True) -> Measurement:
        result = self.measure(name, work, whole)
        if result.status == "ok":
            self.baselines[name] = work
        return result

    def results(self, backends: Sequence[str], with_peers: bool) -> Iterator[Measurement]:
        call, name, kind = self.call, self.case.name, self.device.type
        affordable = call.offsets is None or peers.scores(call) <= peers.MOST_MASKED_SCORES.get(kind, 2**35)
        if affordable:
            masked = peers.with_mask(call)
            yield self.baseline(STOCK, self.prepared(run_sdpa, masked))
        else:
            yield Measurement(name, STOCK, "refused", "as a masked call it would take too long")
        pieces = [] if call.options.window else peers.floor_calls(call, self.layout)
        if pieces and (call.mask is not None or call.offsets):
            yield self.baseline("floor", lambda: lambda: self.finish(peers.bare_floor(pieces), pieces), whole=False)
        for backend in backends:
            if refusal := self.refusal(backend):
                yield Measurement(name, backend, "refused", refusal)
            elif backend != STOCK:
                yield self.measure(backend, self.prepared(self.routed(backend), call))
        if not with_peers:
            return
        if affordable and peers.scores(call) <= peers.MOST_NAIVE_SCORES.get(kind, 2**31):
            yield self.measure("naive", self.prepared(peers.naive, masked))
        else:
            yield Measurement(
                name,
                "naive",
                "refused",
                f"its scores would take {peers.scores(call) * call.q.itemsize / 2**30:.1f} GB",
            )
        if kind != "cpu" and pieces and call.mask is not None:
            best = self.routed("auto")
            yield self.measure("routed floor", lambda: lambda: self.finish([*map(best, pieces)], pieces), whole=False)
        for peer, attend in peers.hand_written(call, self.layout, self.case.precision).items():
            yield self.measure(peer, self.prepared(attend, call))


def notes_on(case: Case, is_random: bool) -> list[str]:
    """What keeps a call from showing what was asked for."""
    layout = lower(case.call)
    if not sampled.has_finite_input(case.call, layout):
        return [
            "This call holds NaN or infinity, so no error can be measured. The model overflowed before it. "
            "Capture it again in bfloat16 or float32."
        ]
    if case.precision != "sparse":
        return []
    if why_not := why_never_sparse(call_keys.spec_of(case.call, layout)):
        return [f"Sparse attention cannot run this call: {why_not}."]
    if not has_long_block(layout):
        return [f"Sparse attention cannot run this call: {Reason('no_long_block')}."]
    return (
        ["These tensors are random, so sparse attention finds little to skip. Measure a capture."] if is_random else []
    )


def default_backends(device: torch.device, precision: str = "exact") -> list[str]:
    """`auto`, and every backend made for this kind of device. On a CPU, none that has to compile."""
    kind, fast = describe(device).kind, precision != "exact"
    names = [
        name
        for name, backend in BACKENDS.items()
        if (not backend.devices or kind in backend.devices)
        and (backend.exact or fast)
        and (precision == "sparse" or not backend.sparse)
        and not (backend.compiles and kind == "cpu")
    ]
    return ["auto", *names, DOWNCAST] if fast else ["auto", *names]


def measure_case(
    case: Case,
    backends: Sequence[str] = (),
    *,
    seconds: float = 0.5,
    with_peers: bool = True,
    tick: Tick = no_tick,
) -> Iterator[Measurement]:
    """One Result at a time: stock, the floor, `backends`, then the other peers. Each takes about `seconds`."""
    for name in backends:
        settings.backend_names(name)
    yield from _Bench(case, seconds, tick).results(
        backends or default_backends(case.call.q.device, case.precision), with_peers
    )
