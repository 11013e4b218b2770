"""What a self-test runs: sample calls on each of a backend's kernels, against the reference."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import device as devices
from .. import timing
from ..backends import BACKENDS
from ..backends.base import Backend, CallSpec
from ..call import Call, Options
from ..context import Context, Run
from ..errors import first_line, is_out_of_memory
from ..execution import call_keys, strategies
from ..execution.available_routes import routes_for
from ..execution.stock import run_sdpa
from ..masks.block_lists import BlockLists, ExtraKeys
from ..masks.layout import NONE
from ..masks.lowering import lower
from ..route import SPARSE, is_sparse
from ..sparse.route import SparseRoute
from . import reference

_APPROXIMATE_ERROR = 0.1
# Words of an error or a crash that tell of the machine's state, and not of the kernel.
_MACHINE_FAULTS = (
    "MemoryError",
    "bad_alloc",
    "Cannot allocate memory",
    "failed to map segment",
    "paging file",
    "WinError 1455",  # the same, in any language
    "No space left",
    "Too many open files",
    "with signal 9",  # Linux ran out of memory
    "with signal 2",
    "with signal 15",
    f"exit code {0xC0000017}",  # Windows: no memory,
    f"exit code {0xC000012D}",  # its commit limit,
    f"exit code {0xC000013A}",  # and Ctrl+C
)


class SelfTestResult(NamedTuple):
    backend: str
    status: str  # "working", "refused" (not for this device, or it could not be tried) or "broken"
    detail: str = ""
    speedup: float | None = None  # over stock, on an unmasked call


class _TestCall(NamedTuple):
    name: str
    call: Call  # what the result must mean
    run: Callable[[], Tensor]
    exact: bool


def is_the_machines_fault(detail: str) -> bool:
    return is_out_of_memory(RuntimeError(detail)) or any(words in detail for words in _MACHINE_FAULTS)


def try_device(device: torch.device) -> None:
    """Runs what a self-test needs besides the kernel, so that a fault there is never taken for the kernel's."""
    devices.describe(device)
    q = torch.ones(1, 1, 16, 64, device=device, dtype=_dtype(device))
    call = Call(q, q, q, None, options=Options(1.0))
    reference.judge(call, run_sdpa(call))


def run_here(name: str, device: torch.device) -> SelfTestResult:
    """Proves a backend in this process."""
    backend, ran, speedup = BACKENDS[name.partition("/")[0]], False, None
    refusals: list[str] = []
    try:
        if backend.load:
            backend.load()
        for test in _test_calls(backend, device, refusals, is_sparse(name)):
            verdict = reference.judge(test.call, test.run())
            if not (verdict.exact if test.exact else verdict.error <= _APPROXIMATE_ERROR):
                return SelfTestResult(name, "broken", f"{test.name} failed its check: {verdict}")
            if not ran and test.call.mask is None:
                speedup = _speedup(test)
            ran = True
    except Exception as error:
        passing = is_the_machines_fault(f"{type(error).__name__}: {error}")
        return SelfTestResult(name, "refused" if passing else "broken", first_line(error))
    return SelfTestResult(name, "working", speedup=speedup) if ran else SelfTestResult(name, "refused", refusals[0])


def _speedup(test: _TestCall) -> float:
    works: dict[str, timing.Prepared] = {"own": lambda: test.run, "stock": lambda: partial(run_sdpa, test.call)}
    *_, times = timing.in_turns(works, test.call.q.device, 5, 5)
    return round(min(times["stock"]) / min(times["own"]), 3)


def _dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.float16


def _test_calls(backend: Backend, device: torch.device, refusals: list[str], stages: bool) -> Iterator[_TestCall]:
    """Every route for the sample calls and the sparse kernels, or else the stages. `refusals` says why not."""
    described = devices.describe(device)
    for call in _calls(device) if (backend.dense or backend.varlen or backend.fused) and not stages else ():
        layout = lower(call)
        routes, refusal = routes_for(
            backend, described, call_keys.spec_of(call, layout), layout.whole, fast=not backend.exact
        )
        refusals.append(refusal)
        for route in routes:
            yield _TestCall(route.name, call, partial(strategies.run, route, call, layout), route.exact)
    dtype = _dtype(device) if _dtype(device) in backend.dtypes else backend.dtypes[0]
    for strategy, make in (("blocks", _block_call), ("sparse", _sparse_call)):
        if strategy == SPARSE if stages else getattr(backend, strategy):
            reasons = backend.refusals(described, CallSpec(dtype, 128, 128, 16384, keys=16384, strategy=strategy))
            refusals += reasons
            if not reasons:
                yield make(backend, device, dtype)


def _calls(device: torch.device) -> Iterator[Call]:
    """An unmasked call to time, then ragged ones with padding, packed samples and a bias."""
    generator = torch.Generator().manual_seed(0)
    dtype, length = _dtype(device), 512 if device.type == "cpu" else 4096

    def call(queries: int, keys: int, size: int, mask: Tensor | None) -> Call:
        shapes = ((2, tokens, 8, size) for tokens in (queries, keys, keys))
        q, k, v = (torch.randn(shape, generator=generator).to(device, dtype).transpose(1, 2) for shape in shapes)
        return Call(q, k, v, None if mask is None else mask.to(device), options=Options(size**-0.5))

    yield call(length, length, 64, None)
    tokens = torch.arange(333)
    yield call(301, 333, 128, torch.stack([(tokens < 40) | (tokens > 76), tokens < 290])[:, None, None])
    yield call(333, 333, 64, ((tokens < 150) == (tokens < 150)[:, None])[None, None])
    yield call(301, 333, 64, torch.randn(1, 1, 301, 333, generator=generator).to(dtype))


def _block_call(backend: Backend, device: torch.device, dtype: torch.dtype) -> _TestCall:
    """Lists of unequal lengths with extra keys, and the bias that means the same."""
    kernel, generator = backend.blocks, torch.Generator().manual_seed(0)
    assert kernel is not None
    heads, tokens, extras, query_block, key_block = 3, 512, 24, 128, 64
    lengths = (tokens, tokens, tokens, extras, extras)
    q, k, v, extra_k, extra_v = (torch.randn(heads, n, 128, generator=generator).to(device, dtype) for n in lengths)
    blocks = torch.rand(heads, tokens // query_block, tokens // key_block, generator=generator).argsort(-1).to(device)
    counts = torch.randint(1, blocks.shape[2], blocks.shape[:2], generator=generator).to(device)
    extra_bias = torch.randint(3, (*counts.shape, extras), generator=generator).to(device, torch.float32)
    lists = BlockLists(
        query_block, key_block, blocks.int(), counts.int(), extra=ExtraKeys(extra_k, extra_v, extra_bias)
    )
    listed = (blocks.argsort(-1) < counts[..., None]).repeat_interleave(key_block, 2)
    bias = torch.cat([listed.float().log(), extra_bias], 2).repeat_interleave(query_block, 1)
    all_k, all_v = torch.cat([k, extra_k], 1), torch.cat([v, extra_v], 1)
    call = Call(q[None], all_k[None], all_v[None], bias[None].to(dtype), options=Options(128**-0.5))
    return _TestCall(f"{backend.name}/blocks", call, lambda: kernel(q, k, v, lists, 128**-0.5)[None], backend.exact)


def _sparse_call(backend: Backend, device: torch.device, dtype: torch.dtype) -> _TestCall:
    """Clusters of tokens that attend to themselves, so that any sound choice of half the scores loses little."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(1, 16, 2, 128, generator=generator).repeat_interleave(256, 1)
    q, k, v = (
        (centres + torch.randn(centres.shape, generator=generator) / 2).to(device, dtype).transpose(1, 2) for _ in "qkv"
    )
    call = Call(q, k, v, None, options=Options(128**-0.5))
    if backend.sparse:
        return _TestCall(
            f"{backend.name}/sparse", call, partial(backend.sparse, q, k, v, 128**-0.5, 0.5, (3968, 3968)), False
        )
    route = SparseRoute(backend, None, _APPROXIMATE_ERROR / 2)
    return _TestCall(route.name, call, lambda: route(call, NONE, Context(Run())).out, False)
