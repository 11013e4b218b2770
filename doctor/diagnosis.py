"""What works on this machine, what does not, and what to do about it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from .. import __version__
from ..installer import remedies
from ..installer.machine import Machine, detect
from ..patcher.backends import BACKENDS
from ..patcher.backends.base import CallSpec
from ..patcher.checks import proof
from ..patcher.device import Device, describe
from ..patcher.execution.offers import chain


@dataclass
class Finding:
    backend: str
    summary: str
    status: str  # "working", "refused" or "broken"
    detail: str = ""
    remedy: str = ""
    speedup: float | None = None


def examine(device: torch.device, machine: Machine) -> Iterator[Finding]:
    """Each backend, tried for real. An installed third-party one gets a child process, so a crash is a result."""
    described = describe(device)
    for name, backend in BACKENDS.items():
        refusal = next(backend.device_refusals(described), "")
        installed = any(map(described.version_of, backend.distributions))
        if installed:  # even where it cannot run: a broken install also breaks diffusers and ComfyUI
            result = proof.prove(name, device, fresh=True)
        elif refusal:
            result = proof.Proof(name, "refused", refusal)
        elif not backend.automatic and described.kind == "cpu":
            result = proof.Proof(
                name, "refused", "on a CPU it runs only by name; not tried here, as it compiles for a minute"
            )
        else:
            result = proof.run_here(name, device)
        remedy = ""
        if backend.distributions and result.status == "broken":
            remedy = remedies.remedy(name, machine, result.detail)
        elif refusal.endswith("is not installed"):
            remedy = remedies.remedy(name, machine)
        elif result.status == "broken":
            remedy = "attnswitch checks each kernel and will go round this one. A newer torch or driver may mend it."
        if name == "triton":
            remedy = remedies.triton_advice(machine) or remedy
        yield Finding(name, backend.summary, result.status, result.detail, remedy, result.speedup)


def chains(device: Device, without: frozenset[str] = frozenset()) -> dict[str, list[str]]:
    """For common kinds of call, the backends that are timed against stock and then fallen through."""
    usual = CallSpec(torch.float32 if device.kind == "cpu" else torch.float16)
    kinds = {
        "no mask": usual,
        "padded, packed or regional": usual._replace(form="padding"),
        "bias": usual._replace(form="bias"),
        "bfloat16": usual._replace(dtype=torch.bfloat16),
        "VAE (float32, head size 512)": CallSpec(torch.float32, 512, 512),
        "training": usual._replace(form="segments", grad=True),
    }
    return {kind: [name for name in chain(device, spec) if name not in without] for kind, spec in kinds.items()}


def diagnose(device: torch.device) -> dict[str, Any]:
    """Everything that `attnswitch doctor --json` prints."""
    machine = detect()
    findings = list(examine(device, machine))
    broken = frozenset(finding.backend for finding in findings if finding.status == "broken")
    return {
        "attnswitch": __version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or torch.version.hip,
        "device": asdict(describe(device)),
        "advice": remedies.torch_advice(machine),
        "backends": [asdict(finding) for finding in findings],
        "chains": chains(describe(device), broken),
        "machine": machine.to_dict(),
    }
