"""A description of a device. What a backend accepts depends on this, never on the device itself."""

import functools
import importlib.metadata
import os
import platform
from dataclasses import dataclass
from typing import Any

import torch
from packaging.version import Version

from .errors import InputError

# Distributions whose version can change which kernel is right or fastest.
KERNEL_DISTRIBUTIONS = (
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "xformers",
    "mslk",
    "triton",
    "triton-windows",
    "triton-rocm",
    "pytorch-triton-rocm",
    "sageattention",
    "comfy-kitchen",
)


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu", "nvidia", "rocm", "mps", or another torch device type
    name: str
    sm: int = 0  # NVIDIA only: ROCm reports a capability too, and it means something else
    system: str = "Linux"  # as platform.system() spells it
    torch: tuple[int, int] = (2, 13)
    cudnn: int = 0  # as torch.backends.cudnn.version() gives it
    torch_flash: bool = False  # whether this torch build holds the flash kernel
    libraries: tuple[tuple[str, str], ...] = ()  # installed KERNEL_DISTRIBUTIONS and their versions
    arch: str = ""  # ROCm only, such as "gfx1201"

    def version_of(self, distribution: str) -> str | None:
        return dict(self.libraries).get(distribution)


def aotriton_advice(device: Device) -> str:
    """What to tell the user if torch's fused attention on this AMD card needs a variable that is unset."""
    # From AOTriton's isArchExperimentallySupported, in the release that each torch comes with.
    some = {"gfx1100": device.torch == (2, 9), "gfx1151": device.torch < (2, 13), "gfx1201": device.torch == (2, 7)}
    experimental = some.get(device.arch, device.arch.startswith(("gfx110", "gfx115", "gfx1200")))
    variable = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
    if experimental and os.environ.get(variable) != "1":
        return (
            f"torch's attention is slow and takes much memory on the {device.name} unless {variable}=1 is set. "
            "Set it before Python starts, as ComfyUI does for itself."
        )
    return ""


def version_pair(text: str) -> tuple[int, int]:
    version = Version(text)
    return version.major, version.minor


@functools.cache
def installed_libraries() -> tuple[tuple[str, str], ...]:
    found = []
    for name in KERNEL_DISTRIBUTIONS:
        try:
            found.append((name, importlib.metadata.version(name)))
        except importlib.metadata.PackageNotFoundError:
            continue
    return tuple(found)


@functools.cache
def _cudnn_version() -> int:
    """0 where torch has no cuDNN, or found one that it was not built for."""
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError as error:
        # It also objects to any visible card below sm_75, which does not concern the others. It objects only once.
        return (torch.backends.cudnn.version() or 0) if "SM <" in str(error) else 0


def _software() -> dict[str, Any]:
    return {"system": platform.system(), "torch": version_pair(torch.__version__), "libraries": installed_libraries()}


def describe_unopened(device: torch.device) -> Device:
    """What is known of a CUDA device without starting CUDA: the software, and its index in place of its name."""
    return Device("rocm" if torch.version.hip else "nvidia", f"cuda:{device.index or 0}", **_software())


@functools.cache
def describe(device: torch.device) -> Device:
    common = _software()
    if device.type == "cpu":
        return Device("cpu", f"CPU {platform.machine()} {torch.backends.cpu.get_cpu_capability()}", **common)
    if device.type != "cuda":
        return Device(device.type, f"{device.type.upper()} {platform.machine()}", **common)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device("rocm", card.name, arch=card.gcnArchName.partition(":")[0], **common)
    return Device(
        "nvidia",
        card.name,
        sm=card.major * 10 + card.minor,
        cudnn=_cudnn_version(),
        torch_flash=torch.backends.cuda.is_flash_attention_available(),
        **common,
    )


def local_devices() -> list[torch.device]:
    """This machine's devices, the one that a job would use first."""
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        devices.append(torch.device("mps"))
    devices += [torch.device("xpu", index) for index in range(torch.xpu.device_count())]
    return [*devices, torch.device("cpu")]


def choose_device(name: str | None) -> torch.device:
    here = local_devices()
    for device in here:
        if name is None or name.lower() in (str(device), device.type):
            return device
    raise InputError(f"There is no device {name!r} here. Choose from {', '.join(map(str, here))}.")


def _card(name: str, sm: int, system: str = "Linux") -> Device:
    return Device("nvidia", name, sm, system, cudnn=91900, torch_flash=system == "Linux")


# Machines to ask "what would run there?" about, each with a stock torch and no extra wheel.
EXAMPLES = {
    "GTX 1080 (Pascal)": _card("GTX 1080", 61),
    "V100 (Volta)": _card("V100", 70),
    "RTX 2080, T4 (Turing)": _card("T4", 75),
    "A100 (Ampere)": _card("A100", 80),
    "RTX 3090 (Ampere)": _card("RTX 3090", 86),
    "RTX 3090 (Ampere), Windows": _card("RTX 3090", 86, "Windows"),
    "RTX 4090 (Ada)": _card("RTX 4090", 89),
    "RTX 4090 (Ada), Windows": _card("RTX 4090", 89, "Windows"),
    "H100 (Hopper)": _card("H100", 90),
    "B200 (Blackwell)": _card("B200", 100),
    "RTX 5090 (Blackwell)": _card("RTX 5090", 120),
    "RTX 5090 (Blackwell), Windows": _card("RTX 5090", 120, "Windows"),
    "Radeon RX 7900 XTX (ROCm)": Device("rocm", "Radeon RX 7900 XTX", arch="gfx1100"),
    "Radeon RX 9070 XT (ROCm), Windows": Device("rocm", "Radeon RX 9070 XT", system="Windows", arch="gfx1201"),
    "Apple silicon (MPS)": Device("mps", "MPS arm64", system="Darwin"),
    "CPU": Device("cpu", "CPU"),
}
