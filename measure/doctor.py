"""What works on this machine, what does not, and what to do about it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from .. import __version__
from ..installer import remedies, suggestions
from ..installer.machine import Machine, detect
from ..patcher.backends import BACKENDS
from ..patcher.backends.base import CallSpec
from ..patcher.checks import self_test
from ..patcher.device import Device, aotriton_advice, describe
from ..patcher.execution.available_routes import chain
from ..patcher.sparse import route as sparse

_ANY_BUDGET = 0.1  # it changes what a sparse route does, and not whether there is one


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
            result = self_test.result_of(name, device, fresh=True)
            if backend.stages and result.status != "broken" and not refusal:
                sparse_result = self_test.result_of(self_test.of_stages(name), device, fresh=True)
                result = result if result.status == sparse_result.status else sparse_result
        elif refusal:
            result = self_test.SelfTestResult(name, "refused", refusal)
        elif backend.compiles and described.kind == "cpu":
            result = self_test.SelfTestResult(
                name, "refused", "on a CPU it runs only by name; not tried here, as it compiles for a minute"
            )
        else:
            result = self_test.run_here(name, device)
        remedy = ""
        if backend.distributions and result.status == "broken":
            remedy = remedies.remedy(name, machine, result.detail)
        elif refusal.endswith("is not installed"):
            remedy = remedies.remedy(name, machine)
        elif result.status == "broken":
            remedy = "attnswitch checks each kernel and will go round this one. A newer torch or driver may mend it."
        elif installed and backend.too_old(described) and "comfy-kitchen" in backend.distributions:
            remedy = "Update ComfyUI, which pins comfy-kitchen's version."
        if name == "triton":
            remedy = remedies.triton_advice(machine) or remedy
        yield Finding(name, backend.summary, result.status, result.detail, remedy=remedy, speedup=result.speedup)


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


def sparse_backends(device: Device, without: frozenset[str] = frozenset()) -> list[str]:
    """The backends that can run a video model's self-attention sparsely on this device."""
    spec = CallSpec(torch.float32 if device.kind == "cpu" else torch.float16, 128, 128, 32768, keys=32768)
    usable = [name for name, backend in BACKENDS.items() if backend.automatic and name not in without]
    return [name for name in usable if sparse.routes_for(BACKENDS[name], device, spec, _ANY_BUDGET)[0]]


def on_sparse(device: Device, without: frozenset[str] = frozenset()) -> str:
    """A sentence on whether sparse attention works on this device."""
    names = sparse_backends(device, without)
    if kernels := [name for name in names if BACKENDS[name].sparse or BACKENDS[name].stages]:
        return f"Sparse attention works, with a kernel made for it: {', '.join(kernels)}."
    if not names:
        return "Sparse attention does not work, because no backend can run it on this device."
    caveat = (
        "" if device.kind == "cpu" else " That gains less on a GPU than a kernel made for it, and may gain nothing."
    )
    return f"Sparse attention works by gathering blocks for a dense kernel.{caveat}"


def summary(device: Device, machine: Machine, findings: Sequence[Finding]) -> list[str]:
    """What a user needs of the findings, as a few sentences."""
    broken = [finding.backend for finding in findings if finding.status == "broken"]
    failing = frozenset(finding.backend for finding in findings if finding.status != "working")
    to_mend = f"Broken: {', '.join(broken)}. Each one's row says what to do." if broken else ""
    to_add = suggestions.what_to_install(machine)
    notes = [to_mend, aotriton_advice(device), on_sparse(device, failing), remedies.kitchen_advice(machine), to_add]
    return [note for note in notes if note]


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
        "summary": summary(describe(device), machine, findings),
        "backends": [asdict(finding) for finding in findings],
        "chains": chains(describe(device), broken),
        "machine": machine.to_dict(),
    }
