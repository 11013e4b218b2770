"""Whether the torch in place can use the cards, and which build could."""

import re
from dataclasses import dataclass

from . import table
from .machine import Gpu, Machine, Torch, numbers

LEAST_TORCH = (2, 5)
_ONGOING = ("cu130", "cpu", None)  # the kinds of build that go on past the table


@dataclass(frozen=True)
class TorchBuild:
    requirements: tuple[str, ...]
    index: str | None  # on PyTorch's package index, or table.AMD_INDEX; None is the default index
    version: str  # that the requirements most likely give


def has_code_for(torch: Torch, gpu: Gpu) -> bool:
    if gpu.vendor != "nvidia":
        return bool(torch.rocm)
    if not torch.cuda:
        return False
    if not gpu.sm or not torch.architectures:
        return True  # nothing says otherwise
    for kind, digits in re.findall(r"(sm|compute)_(\d{2,3})", " ".join(torch.architectures)):
        # Machine code for X.y runs on X.z from z = y up; PTX is compiled for any later card.
        if int(digits) <= gpu.sm and (kind == "compute" or int(digits) // 10 == gpu.sm // 10):
            return True
    return False


def least_driver(machine: Machine, cuda_major: int) -> str:
    return table.LEAST_DRIVER.get(cuda_major, ("0", "0"))[machine.system == "Windows"]


def driver_runs(machine: Machine, cuda_major: int) -> bool:
    return machine.driver is None or numbers(machine.driver) >= numbers(least_driver(machine, cuda_major))


def cuda_major(torch: Torch) -> int:
    return (*numbers(torch.cuda), 0)[0]


def usable_gpus(machine: Machine) -> list[Gpu]:
    torch = machine.torch
    return [gpu for gpu in machine.gpus if torch and torch.sees_gpu and has_code_for(torch, gpu)]


def is_usable(machine: Machine) -> bool:
    """Whether attnswitch can run at all, if only on the CPU."""
    torch = machine.torch
    return torch is not None and not torch.error and numbers(torch.version) >= LEAST_TORCH


def fault(machine: Machine) -> str | None:
    """What is wrong with torch, where another build of it might help."""
    torch = machine.torch
    if torch is None:
        return "torch is not installed"
    if torch.error:
        return f"{torch} does not import ({torch.error})"
    if numbers(torch.version) < LEAST_TORCH:
        return f"{torch} is older than the 2.5 that attnswitch needs"
    cards = _cards_to_serve(machine)
    if cards and not (torch.cuda if cards[0].vendor == "nvidia" else torch.rocm):
        kind = {"cp": "CPU-only", "cu": "CUDA", "ro": "ROCm"}[torch.index[:2]]
        return f"{torch} is a {kind} build and cannot use the {cards[0].name}"
    for gpu in cards:
        if not has_code_for(torch, gpu):
            return f"{torch} has no code for the {gpu}"
    if cards and torch.cuda and not torch.sees_gpu and not driver_runs(machine, cuda_major(torch)):
        return f"{torch} needs driver {least_driver(machine, cuda_major(torch))}, not {machine.driver}"
    return None


def best(machine: Machine) -> TorchBuild | str:
    """The build to install, or why there is none. The card decides first, the driver second."""
    cards = _cards_to_serve(machine)
    if not cards:
        if machine.driver:
            return "an NVIDIA driver is loaded but nvidia-smi lists no card, so repair the driver first"
        return _build(machine, "cpu" if machine.system == "Linux" else None)
    if machine.architecture != "x86_64" or machine.system not in ("Linux", "Windows"):
        return f"no build is known for {machine.system} on {machine.architecture}, so see pytorch.org"
    if cards[0].vendor == "amd" and machine.system == "Windows":
        return _from_amd(machine, cards)
    if cards[0].vendor == "amd":
        known = _series_on(machine, table.ROCM_INDEX)
        return _build(machine, table.ROCM_INDEX) if known else _no_build_for_python(machine)

    def serving(gpus: list[Gpu]) -> list[str]:
        # A driver too old to report a card's capability is older than every card that cu118 lacks.
        return [
            index
            for index, served in table.CUDA_INDEXES.items()
            if all(gpu.sm in served if gpu.sm else index == "cu118" for gpu in gpus)
        ]

    if not all(gpu.sm for gpu in cards) and driver_runs(machine, 12):
        return "nvidia-smi does not give the card's compute capability, so see pytorch.org"
    indexes = serving(cards)
    if not indexes:
        newest = max(cards, key=lambda gpu: gpu.sm)
        if not (indexes := serving([newest])):
            return f"no known build has code for the {newest}"
        if is_usable(machine) and newest in usable_gpus(machine):
            return "no build serves all of these cards, so give the older one an environment of its own"
    if not (indexes := [index for index in indexes if _series_on(machine, index)]):
        return _no_build_for_python(machine)
    runnable = [index for index in indexes if driver_runs(machine, int(index[2:4]))]
    if not runnable:
        return f"update the NVIDIA driver to {least_driver(machine, int(indexes[-1][2:4]))} or newer first"

    def newest_series(index: str) -> tuple[int, ...]:
        return numbers(_series_on(machine, index)[-1])

    # Keep the user's torch version where it has a fitting build: their other packages were built for it.
    series = table.TORCH.get(machine.torch.series) if machine.torch else None
    same_version = [index for index in runnable if series and index in series.indexes]
    return _build(machine, same_version[0] if same_version else max(runnable, key=newest_series))


def kitchen_is_off(machine: Machine) -> bool:
    """Whether ComfyUI would turn off the installed comfy-kitchen's CUDA backend, for a card that could run it."""
    fits = any(gpu.sm in table.CUDA_INDEXES[table.KITCHEN_COMFYUI_INDEX] for gpu in usable_gpus(machine))
    return bool(machine.torch and fits and "comfy-kitchen" in machine.packages and cuda_major(machine.torch) < 13)


def for_kitchen(machine: Machine) -> TorchBuild | str:
    """The build on which ComfyUI leaves comfy-kitchen's CUDA backend on, or what stands in its way."""
    index = table.KITCHEN_COMFYUI_INDEX
    if older := [gpu for gpu in _cards_to_serve(machine) if gpu.sm not in table.CUDA_INDEXES[index]]:
        return f"{index} has no code for the {older[0]}, so give that card an environment of its own"
    if not driver_runs(machine, 13):
        return f"update the NVIDIA driver to {least_driver(machine, 13)} or newer first"
    return _build(machine, index)


def _from_amd(machine: Machine, cards: list[Gpu]) -> TorchBuild | str:
    served = [gpu for gpu in cards if gpu.arch or re.search(table.OTHER_RADEONS, gpu.name, re.I)]
    if not served:
        return f"AMD has no torch for the {cards[0]} on Windows"
    if machine.python not in table.AMD_PYTHONS:
        return f"AMD's torch needs Python {table.AMD_PYTHONS[0]} to {table.AMD_PYTHONS[-1]}, so use one of those"
    targets = sorted({gpu.arch for gpu in served}) if all(gpu.arch for gpu in served) else ["all"]
    extras = f"[{','.join(f'device-{target}' for target in targets)}]"
    requirements = tuple(
        f"{name}{'' if name == 'torchaudio' else extras}=={version}+rocm{table.AMD_ROCM}"
        for name, version in table.AMD_TORCH.items()
        if name == "torch" or name in machine.packages
    )
    return TorchBuild(requirements, table.AMD_INDEX, table.AMD_TORCH["torch"])


def _cards_to_serve(machine: Machine) -> list[Gpu]:
    # An AMD part beside an NVIDIA card is usually the processor's own graphics.
    return [gpu for gpu in machine.gpus if gpu.vendor == "nvidia"] or list(machine.gpus)


def _series_on(machine: Machine, index: str | None) -> list[str]:
    """The torch series that have a wheel on this index for the machine's Python, oldest first."""
    on_index = [name for name, series in table.TORCH.items() if index in (*series.indexes, "cpu", None)]
    fitting = [name for name in on_index if numbers(machine.python) <= numbers(table.TORCH[name].newest_python)]
    return fitting or (on_index[-1:] if index in _ONGOING else [])  # a later torch will serve a later Python


def _no_build_for_python(machine: Machine) -> str:
    return f"no build for this card has a wheel for Python {machine.python}, so use an older Python"


def _build(machine: Machine, index: str | None) -> TorchBuild:
    torch, known = machine.torch, _series_on(machine, index)
    keep = torch is not None and torch.series in known and re.fullmatch(r"\d+\.\d+\.\d+", torch.release)
    version = torch.release if torch and keep else table.TORCH[known[-1]].newest
    wanted, last = f"=={version}", table.TORCH[known[-1]]
    if index in _ONGOING:  # past the table, pip finds the nearest release that there is
        if torch and numbers(torch.series) > numbers(known[-1]):
            version = ".".join(map(str, numbers(torch.version)[:3]))
            wanted = f">={last.newest},<={version}"
        elif numbers(machine.python) > numbers(last.newest_python):
            wanted = f">={version}"
        index = table.LATER_CUDA_INDEX if index == "cu130" and wanted.startswith(">") else index
    pins = {"torchaudio": f"torchaudio=={version}"} if numbers(version) < table.TORCHAUDIO_STABLE else {}
    companions = (pins.get(name, name) for name in table.TORCH_COMPANIONS if name in machine.packages)
    return TorchBuild((f"torch{wanted}", *companions), index, version)
