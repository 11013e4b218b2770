"""Self-tests of third-party kernels. Each runs in a child process, since it may crash. Its verdict is cached."""

import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...installer import self_test_process
from .. import cache, plan
from .. import device as devices
from ..backends import BACKENDS
from ..route import SPARSE
from .self_test_calls import SelfTestResult, is_the_machines_fault, run_here, try_device

_log = logging.getLogger("attnswitch")
_uncached: dict[
    tuple[Path, str], SelfTestResult
] = {}  # by cache file and backend, the verdicts that are not in that file


def of_stages(name: str) -> str:
    """The self-test of a backend's sparse stages. They take a while to compile, which only their users should pay."""
    return f"{name}/{SPARSE}"


def result_of(name: str, device: torch.device, fresh: bool = False) -> SelfTestResult:
    """The backend's verdict. It is worked out once for each card and set of library versions, unless `fresh`."""
    known = None if fresh else _recall(name, device)
    return known or _keep(_run_in_child([name], device, announce=not fresh)[0], device)


def prepare(device: torch.device, approximate: bool = True, sparse: bool = False) -> None:
    """Proves every installed third-party backend that has no verdict, ahead of a job that will fill the card.

    It starts no CUDA context in this process. `approximate=False` leaves out those that an exact job never runs.
    """
    unopened, described = _is_unopened(device), _described(device)
    names = [
        name
        for backend in BACKENDS.values()
        for name in ([backend.name, of_stages(backend.name)] if sparse and backend.stages else [backend.name])
        if backend.load
        and any(map(described.version_of, backend.distributions))
        and (backend.exact or approximate)
        and not (backend.too_old(described) if unopened else any(backend.device_refusals(described)))
        and _recall(name, device) is None
    ]
    for result in _run_in_child(names, device) if names else ():
        _keep(result, device)


def _is_unopened(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_initialized()


def _described(device: torch.device) -> devices.Device:
    return devices.describe_unopened(device) if _is_unopened(device) else devices.describe(device)


def _run_in_child(names: Sequence[str], device: torch.device, announce: bool = True) -> list[SelfTestResult]:
    if announce:
        _log.warning("attnswitch: testing %s. This happens once, and can take a minute.", ", ".join(names))
    return [SelfTestResult(**verdict) for verdict in self_test_process.run_self_tests(names, str(device))]


def _path(device: torch.device) -> Path:
    """By the card's index, since learning its name would start CUDA. Each entry says which card it is for."""
    return cache.path_for(
        "self-tests", (devices.describe_unopened if device.type == "cuda" else devices.describe)(device)
    )


def _entries(known: object) -> dict[str, Any]:
    return {name: entry for name, entry in known.items() if isinstance(entry, dict)} if isinstance(known, dict) else {}


def _recall(name: str, device: torch.device) -> SelfTestResult | None:
    path = _path(device)
    if (path, name) in _uncached:
        return _uncached[path, name]
    entry = _entries(cache.read(path)).get(name)
    if entry is None or not (_is_unopened(device) or entry.get("card") in ("", devices.describe(device).name)):
        return None
    hint = " (attnswitch's doctor tries it again)" if entry.get("status") == "broken" else ""
    return SelfTestResult(name, str(entry.get("status")), f"{entry.get('detail')}{hint}")


def _keep(result: SelfTestResult, device: torch.device) -> SelfTestResult:
    """Keeps a verdict for later processes if it is the kernel's own, and else for this one."""
    path, name, unopened = _path(device), result.backend, _is_unopened(device)
    if result.status == "unknown" or is_the_machines_fault(result.detail):  # such as a timeout or a full card
        result = _uncached[path, name] = result._replace(status="refused")
        return result
    earlier = _entries(cache.read(path)).get(name, {})
    if not unopened and result.status == "working" and earlier.get("status", "working") != "working":
        plan.forget(devices.describe(device))  # it was tuned without this kernel
    card = earlier.get("card", "") if unopened else devices.describe(device).name
    entry = {"card": card, "status": result.status, "detail": result.detail}
    _uncached.pop((path, name), None)
    if cache.update(path, lambda known: {**_entries(known), name: entry}):
        _uncached[path, name] = result
    return result


def main() -> None:
    """The child: `NAME[,NAME...] [DEVICE]`. Prints `started` once the device works, then a JSON line for each name."""
    names, *named_device = sys.argv[1:]
    device = torch.device(named_device[0]) if named_device else devices.local_devices()[0]
    try_device(device)
    print("\n" + self_test_process.STARTED, flush=True)
    for name in names.split(","):
        try:
            try_device(device)
        except RuntimeError:
            result = SelfTestResult(name, "unknown", "an earlier kernel's fault left the GPU unusable in that process")
        else:
            result = _keep(run_here(name, device), device)
        print("\n" + json.dumps(result._asdict()), flush=True)
