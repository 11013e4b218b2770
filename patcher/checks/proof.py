"""Proofs of third-party kernels. Each runs in a child process, since it may crash, and its verdict is cached."""

import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import cache
from .. import device as devices
from ..backends import BACKENDS
from ..routing import plan
from . import child
from .samples import Proof, is_the_machines_fault, run_here, try_device

__all__ = ["Proof", "main", "prepare", "prove", "run_here"]

_log = logging.getLogger("attnswitch")
_proofs: dict[tuple[Path, str], Proof] = {}  # this process's, by cache file and backend
_early: dict[tuple[str, str], Proof] = {}  # by device and backend: made before the card could be described


def prove(name: str, device: torch.device, fresh: bool = False) -> Proof:
    """The backend's verdict. It is worked out once for each card and set of library versions, unless `fresh`."""
    known = None if fresh else _recall(name, device)
    return known or _keep(_run_in_child([name], device, announce=not fresh)[0], device)


def prepare(device: torch.device, approximate: bool = True) -> None:
    """Proves every installed third-party backend that has no verdict, ahead of a job that will fill the card.

    It starts no CUDA context in this process. `approximate=False` leaves out those that an exact job never runs.
    """
    unopened = device.type == "cuda" and not torch.cuda.is_initialized()
    described = devices.describe_unopened(device) if unopened else devices.describe(device)
    installed = [
        name
        for name, backend in BACKENDS.items()
        if backend.load
        and any(map(described.version_of, backend.distributions))
        and (backend.exact or approximate)
        and not (backend.too_old(described) if unopened else any(backend.device_refusals(described)))
    ]
    if unopened:
        tried = _entries(_tried_path(device))
        names = [name for name in installed if name not in tried and (str(device), name) not in _early]
    else:
        names = [name for name in installed if _recall(name, device) is None]
    for result in _run_in_child(names, device) if names else ():
        if not unopened:
            _keep(result, device)
            continue
        _early[str(device), result.backend] = result
        if result.status != "unknown":
            _note_tried(result, device)


def _run_in_child(names: Sequence[str], device: torch.device, announce: bool = True) -> list[Proof]:
    """A verdict's status is "unknown" where the machine got in the way."""
    if announce:
        _log.warning("attnswitch: testing %s. This happens once, and can take a minute.", ", ".join(names))
    results = [Proof(**verdict) for verdict in child.run_proofs(names, str(device))]
    return [each._replace(status="unknown") if is_the_machines_fault(each.detail) else each for each in results]


def _recall(name: str, device: torch.device) -> Proof | None:
    path = cache.path_for("proofs", devices.describe(device))
    if early := _early.pop((str(device), name), None):
        return _keep(early, device)
    if (path, name) not in _proofs and isinstance(entry := _entries(path).get(name), str):
        broken = Proof(name, "broken", f"{entry} (attnswitch's doctor tries it again)")
        _proofs[path, name] = Proof(name, "working") if entry == "working" else broken
    return _proofs.get((path, name))


def _keep(result: Proof, device: torch.device) -> Proof:
    """Keeps a verdict for this process, and for later ones if it is the kernel's own."""
    described, name = devices.describe(device), result.backend
    path = cache.path_for("proofs", described)
    result = _proofs[path, name] = result._replace(status="refused") if result.status == "unknown" else result
    if result.status != "refused":  # a full card or a timeout says nothing about the kernel
        if result.status == "working" and _entries(path).get(name, "working") != "working":
            plan.forget(described)  # its choices were made without this kernel
        _add_entry(path, name, result.detail or result.status)
        _note_tried(result, device)
    return result


def _tried_path(device: torch.device) -> Path:
    """Verdicts are filed by the card's name. This file tells a process that has not opened the card what is there."""
    return cache.path_for("tried", devices.describe_unopened(device))


def _note_tried(result: Proof, device: torch.device) -> None:
    if device.type == "cuda":
        _add_entry(_tried_path(device), result.backend, result.status)


def _entries(path: Path) -> dict[str, object]:
    known = cache.read(path)
    return known if isinstance(known, dict) else {}


def _add_entry(path: Path, name: str, text: str) -> None:
    cache.update(path, lambda known: {**(known if isinstance(known, dict) else {}), name: text})


def main() -> None:
    """The child: `NAME[,NAME...] [DEVICE]`. Prints `started` once the device works, then a JSON line for each name."""
    names, *named_device = sys.argv[1:]
    device = torch.device(named_device[0]) if named_device else devices.local_devices()[0]
    try_device(device)
    print("\n" + child.STARTED, flush=True)
    for name in names.split(","):
        try:
            try_device(device)
        except RuntimeError:
            result = Proof(name, "refused", "an earlier kernel's fault left the GPU unusable in that process")
        else:
            result = _keep(run_here(name, device), device)
        print("\n" + json.dumps(result._asdict()), flush=True)
