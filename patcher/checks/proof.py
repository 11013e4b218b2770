"""Runs a backend against the reference. A third-party kernel does so in a child process, since it may crash."""

import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from .. import device as devices
from .. import timing
from ..backends import BACKENDS
from ..call import Call, Options
from ..errors import first_line, is_out_of_memory
from ..execution import strategies
from ..hosts.stock import run_sdpa
from ..masks.lowering import lower
from ..routing import cache, kinds, plan
from ..routing.offers import offers
from . import reference

_BOOT = "import sys; sys.path.insert(0, sys.argv.pop(1)); from patcher.checks.proof import main; main()"
_TIMEOUT = 300  # some kernels compile at their first call
_APPROXIMATE_ERROR = 0.1


class Proof(NamedTuple):
    backend: str
    status: str  # "working", "refused" (sound, but not for this device) or "broken"
    detail: str = ""
    speedup: float | None = None  # over stock, on an unmasked call


_proofs: dict[tuple[Path, str], Proof] = {}


def _samples(device: torch.device) -> Iterator[Call]:
    """An unmasked call to time, then ragged ones with padding, packed samples and a bias."""
    generator = torch.Generator().manual_seed(0)
    dtype, length = (torch.float32, 512) if device.type == "cpu" else (torch.float16, 4096)

    def call(queries: int, keys: int, size: int, mask: torch.Tensor | None) -> Call:
        shapes = ((2, tokens, 8, size) for tokens in (queries, keys, keys))
        q, k, v = (torch.randn(shape, generator=generator).to(device, dtype).transpose(1, 2) for shape in shapes)
        return Call(q, k, v, None if mask is None else mask.to(device), Options(size**-0.5))

    yield call(length, length, 64, None)
    tokens = torch.arange(333)
    yield call(301, 333, 128, torch.stack([(tokens < 40) | (tokens > 76), tokens < 290])[:, None, None])
    yield call(333, 333, 64, ((tokens < 150) == (tokens < 150)[:, None])[None, None])
    yield call(301, 333, 64, torch.randn(1, 1, 301, 333, generator=generator).to(dtype))


def run_here(name: str, device: torch.device) -> Proof:
    backend, described = BACKENDS[name], devices.describe(device)
    ran, refusals, speedup = 0, [], None
    try:
        if backend.load:
            backend.load()
        for call in _samples(device):
            layout = lower(call)
            routes, refusal = offers(backend, described, kinds.spec_of(call, layout), layout.whole, not backend.exact)
            refusals.append(refusal)
            for route in routes:
                verdict = reference.judge(call, strategies.run(route, call, layout))
                if not (verdict.exact if route.exact else verdict.error <= _APPROXIMATE_ERROR):
                    return Proof(name, "broken", f"{route.name} failed its check: {verdict}")
                ran += 1
            if routes and call.mask is None:
                works = {"own": partial(partial, strategies.run, routes[0], call, layout)}
                *_, times = timing.in_turns({**works, "stock": partial(partial, run_sdpa, call)}, device, 5, 5)
                speedup = round(min(times["stock"]) / min(times["own"]), 3)
    except Exception as error:
        return Proof(name, "refused" if is_out_of_memory(error) else "broken", first_line(error))
    return Proof(name, "working", speedup=speedup) if ran else Proof(name, "refused", refusals[0])


def run_in_child(name: str, device: torch.device) -> Proof:
    command = [sys.executable, *["-s"] * sys.flags.no_user_site, "-c", _BOOT, str(Path(__file__).parents[2])]
    try:
        child = subprocess.run(
            [*command, name, str(device)],
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        return Proof(name, "refused", f"its proof did not finish ({type(error).__name__})")
    try:
        if child.returncode == 0:
            return Proof(**json.loads(child.stdout.splitlines()[-1]))
    except (IndexError, ValueError, TypeError):
        pass
    last_words = "".join(f": {line[:300]}" for line in child.stderr.strip().splitlines()[-1:])
    return Proof(name, "broken", f"it ended its process with exit code {child.returncode}{last_words}")


def prove(name: str, device: torch.device, fresh: bool = False) -> Proof:
    """Once for each machine and set of library versions, unless `fresh`."""
    path = cache.path_for("proofs", devices.describe(device))
    if not fresh and (path, name) not in _proofs:
        match cache.read(path):
            case {**known} if known.get(name) == "working":
                _proofs[path, name] = Proof(name, "working")
            case {**known} if isinstance(known.get(name), str):
                _proofs[path, name] = Proof(name, "broken", f"{known[name]} (`attnswitch doctor` tries it again)")
    if fresh or (path, name) not in _proofs:
        _proofs[path, name] = run_in_child(name, device)
        _store(_proofs[path, name], device)
    return _proofs[path, name]


def _store(result: Proof, device: torch.device) -> None:
    if result.status == "refused":  # a full card or a timeout says nothing about the kernel
        return
    described, name = devices.describe(device), result.backend
    path = cache.path_for("proofs", described)
    before = cache.read(path)
    if result.status == "working" and isinstance(before, dict) and before.get(name, "working") != "working":
        plan.forget(described)  # its choices were made without this kernel
    entry = {name: result.detail or result.status}
    cache.update(path, lambda known: {**(known if isinstance(known, dict) else {}), **entry})


def main() -> None:
    """The child: `NAME[,NAME...] [DEVICE]`. Prints `started` once the device works, then a JSON line for each name."""
    names, *named_device = sys.argv[1:]
    device = torch.device(named_device[0]) if named_device else devices.local_devices()[0]
    _try_device(device)
    print("\nstarted", flush=True)
    for name in names.split(","):
        try:
            _try_device(device)
        except RuntimeError:
            result = Proof(name, "refused", "an earlier kernel's fault left the GPU unusable in that process")
        else:
            result = run_here(name, device)
            _store(result, device)
        print("\n" + json.dumps(result._asdict()), flush=True)


def _try_device(device: torch.device) -> None:
    """Runs what a proof needs besides the kernel, so that a fault there is never taken for the kernel's."""
    devices.describe(device)
    q = torch.ones(1, 1, 16, 64, device=device, dtype=torch.float32 if device.type == "cpu" else torch.float16)
    call = Call(q, q, q, None, Options(1.0))
    reference.judge(call, run_sdpa(call))
