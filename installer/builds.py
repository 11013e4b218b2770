"""Looks a machine up in the table: the build of a package that matches it, or why none does."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from . import table, torch_build
from .machine import Gpu, Machine, Torch, numbers


class NoBuild(Exception):
    """Its text is the reason, as a clause."""


@dataclass(frozen=True)
class Build:
    distribution: str
    version: str
    module: str  # what the names of its files in site-packages start with
    url: str | None = None
    index: str | None = None  # on PyTorch's package index; with no URL either, the default index
    extras: tuple[str, ...] = ()  # requirements beyond those that the wheel declares
    publisher: str | None = None  # None for the kernel's own authors
    pointless: str | None = None  # why it is installed only when asked for by name
    allowed: str | None = None  # a range such as ">=3.8", where `version` is only the likeliest

    @property
    def requirement(self) -> str:
        return self.url or self.distribution + (self.allowed or f"=={self.version}")

    def __str__(self) -> str:
        return f"{self.distribution} {self.allowed or self.version}"


def match(backend: str, machine: Machine) -> Build:
    package, torch = table.PACKAGES[backend], machine.torch
    if torch is None or not torch_build.is_usable(machine):
        raise NoBuild("it needs a working torch, 2.5 or newer")
    if not (torch.cuda or torch.rocm):
        raise NoBuild(
            f"{torch} is a CPU-only build" if machine.gpus else "it needs an NVIDIA or AMD GPU, and there is none"
        )
    if torch.rocm and not package.radeons:
        raise NoBuild("its wheels help only on NVIDIA cards")
    if machine.gpus and not torch_build.usable_gpus(machine):
        raise NoBuild(f"{torch} cannot use the {machine.gpus[0]}")
    cards = cards_for(backend, machine)
    if machine.gpus and not cards:
        needed = "RDNA3 or RDNA4" if torch.rocm else package.cards_in_words
        raise NoBuild(f"it needs {needed}, not the {torch_build.usable_gpus(machine)[0]}")
    if machine.system not in ("Linux", "Windows") or machine.architecture != "x86_64":
        raise NoBuild(f"no known build for {machine.system} on {machine.architecture}")
    if machine.python.endswith("t"):
        raise NoBuild("no known build for a free-threaded Python")
    _require_room(backend, machine)
    build = _MATCHERS[backend](machine, torch, cards)
    _require_no_clash(build, machine)
    return build


def from_wheel(location: str) -> tuple[str, Build]:
    """The backend and the build of a wheel that the user names by URL or path."""
    is_url = urlsplit(location).scheme in ("http", "https", "file")
    filename = unquote(urlsplit(location).path).rpartition("/")[2] if is_url else Path(location).name
    parts = filename.removesuffix(".whl").split("-")
    if not filename.endswith(".whl") or len(parts) not in (5, 6):
        raise ValueError(f"{filename!r} is not a wheel's name. Give a .whl file, named as it was published.")
    if not is_url and not Path(location).is_file():
        raise ValueError(f"There is no file {location}. Check the path, or give a URL.")
    name, url = parts[0].lower().replace("_", "-"), location if is_url else str(Path(location).resolve())
    for backend, package in table.PACKAGES.items():
        if name in package.distributions:
            return backend, Build(name, parts[1].partition("+")[0], name.partition("-")[0], url)
    raise ValueError(f"{name} is not an attention package that attnswitch can test. Install it with pip.")


def vet(backend: str, build: Build, machine: Machine) -> Build:
    """The user's own wheel is not looked up in the table, but it may not do known harm."""
    if not torch_build.is_usable(machine):
        raise NoBuild("it needs a working torch, 2.5 or newer")
    if flaw := known_flaw(build.distribution, build.version, machine):
        raise NoBuild(flaw)
    _require_room(backend, machine)
    _require_no_clash(build, machine)
    return build


def known_flaw(distribution: str, version: str, machine: Machine) -> str | None:
    """What is wrong with a release that imports without complaint."""
    real_mslk = machine.packages.get("mslk", "0.0.0") != "0.0.0"
    if distribution == "xformers" and numbers(version) >= (0, 0, 36) and not real_mslk:
        return f"{version} has no attention without mslk, which the default index holds only as a placeholder"
    if distribution == "sageattention" and numbers(version) < numbers(table.SAGE_VERSION)[:2]:
        return f"{version} lets padding into the softmax, so it is wrong at most key lengths"
    return None


def triton_mismatch(machine: Machine) -> str | None:
    """Says so, as a clause, if the installed Triton is not the one that this torch release was built with."""
    torch, present = machine.torch, installed("triton", machine)
    if not (torch and present and cards_for("triton", machine) and (wanted := _triton_series(torch))):
        return None
    least = min(wanted, table.KNOWN_TRITON, key=numbers) if machine.system == "Windows" else wanted
    if numbers(least) <= numbers(present.partition(" ")[2])[:2] <= numbers(wanted):
        return None
    return f"{present} does not match {torch}, whose torch.compile needs Triton {wanted}"


def missing_python_folders(machine: Machine) -> str | None:
    """Says so, as a clause, if this Python on Windows lacks a folder that Triton compiles against."""
    folders = {"include": machine.python_headers, "libs": machine.python_libs}
    missing = [name for name, is_there in folders.items() if not is_there]
    if machine.system != "Windows" or not missing:
        return None
    return (
        f"this Python lacks the {' and '.join(missing)} folder{'s' * (len(missing) > 1)} that Triton compiles against; "
        f"copy include and libs beside python.exe from a full Python {machine.python}"
    )


def _is_release(torch: Torch) -> bool:
    return bool(re.fullmatch(r"\d+\.\d+\.\d+", torch.release))


def _triton_series(torch: Torch) -> str | None:
    """The Triton that this torch was built with, such as "3.9"."""
    if named := re.search(r"=(\d+\.\d+)", torch.triton or ""):
        return named[1]
    return table.TORCH[torch.series].triton if torch.series in table.TORCH and _is_release(torch) else None


def _stable_abi_index(torch: Torch, indexes: tuple[str, ...]) -> str | None:
    """Where a wheel that serves every torch comes from. Of CUDA's version, only the major number must match."""
    same_major = [index for index in indexes if torch.cuda and index[:4] == torch.index[:4]]
    return torch.index if torch.index in indexes else max(same_major, default=None)


def _require_room(backend: str, machine: Machine) -> None:
    if backend in table.OVERLAPPING and (other := installed(table.OVERLAPPING[backend], machine)):
        raise NoBuild(f"it would overwrite files of {other}")
    if backend == "kitchen" and installed(backend, machine):
        raise NoBuild("ComfyUI pins its version, so update ComfyUI to get a newer one")


def _require_no_clash(build: Build, machine: Machine) -> None:
    """Refuse a build that could not be imported beside an installed package."""
    after = {**machine.packages, build.distribution: build.version}
    xformers, flash = after.get("xformers"), after.get("flash-attn")
    first, beyond = table.XFORMERS_WITH_FLASH3
    both = build.distribution in ("xformers", "flash-attn-3") and "flash-attn-3" in after
    if both and first <= numbers(xformers) < beyond:
        raise NoBuild(f"xformers {xformers} holds its own flash-attn 3, so the two do not import together")
    if build.distribution not in ("xformers", "flash-attn") or not (xformers and flash):
        return
    oldest, newest = table.XFORMERS_OLDEST_FLASH, table.XFORMERS_NEWEST_FLASH.get(numbers(xformers)[:3])
    if newest and not numbers(oldest) <= numbers(flash)[:3] <= numbers(newest):
        raise NoBuild(f"xformers {xformers} does not import beside flash-attn {flash}, only {oldest} to {newest}")


def cards_for(backend: str, machine: Machine) -> list[Gpu]:
    """The GPUs that both torch and this package can use."""
    package = table.PACKAGES[backend]

    def serves(gpu: Gpu) -> bool:
        if gpu.vendor == "amd":  # where nothing is known against it, its self-test decides
            return not (gpu.arch and package.radeons) or gpu.arch.startswith(package.radeons)
        return any(gpu.sm in span for span in package.cards)

    return list(filter(serves, torch_build.usable_gpus(machine)))


def installed(backend: str, machine: Machine) -> str | None:
    """The package that provides a backend here, as "name version"."""
    names = (name for name in table.PACKAGES[backend].distributions if name in machine.packages)
    return next((f"{name} {machine.packages[name]}" for name in names), None)


def _triton(machine: Machine, torch: Torch, cards: list[Gpu]) -> Build:
    series, known = _triton_series(torch), table.KNOWN_TRITON
    version, allowed = f"{series or known}.*", None if series else f">={known}"
    if machine.system == "Linux":
        pinned = (torch.triton or "").partition("==")[2]
        if "+" in pinned:
            raise NoBuild(f"{torch} has a Triton of its own, so install that torch again from where it came")
        return Build("triton", pinned or version, "triton", allowed=allowed)
    if missing := missing_python_folders(machine):
        raise NoBuild(missing)
    if series and numbers(series) > numbers(known):
        major, minor = numbers(series)
        allowed = f">={known},<{major}.{minor + 1}"
    return Build("triton-windows", version, "triton", publisher="woct0rdho", allowed=allowed)


def _flash2(machine: Machine, torch: Torch, cards: list[Gpu]) -> Build:
    cp, cuda = "cp" + machine.python.replace(".", ""), torch_build.cuda_major(torch)
    glibc_note = ""
    if not _is_release(torch):
        raise NoBuild(f"no known build for {torch}: each wheel is for one release of torch")
    for row in table.FLASH2 if machine.system == "Linux" else ():
        if (
            row.cuda == cuda
            and torch.series in row.torch
            and machine.python in row.pythons
            and torch.cxx11_abi in row.abis
            and all(gpu.sm <= row.newest_card for gpu in cards)
        ):
            if numbers(machine.glibc) < numbers(row.glibc):
                glibc_note = f" with glibc {machine.glibc or 'absent'} (the authors' needs {row.glibc})"
                continue
            abi = str(torch.cxx11_abi).upper()
            url = table.FLASH2_URL.format(version=row.version, cuda=cuda, torch=torch.series, abi=abi, cp=cp)
            return Build("flash-attn", row.version, "flash_attn", url)
    for built in table.FLASH2_PREBUILT:
        if (
            built.system == machine.system
            and torch.series in built.torch
            and torch.index in built.indexes
            and machine.python in built.pythons
        ):
            version = table.FLASH2_PREBUILT_VERSION
            platform = "win_amd64" if machine.system == "Windows" else "linux_x86_64"
            url = table.FLASH2_PREBUILT_URL.format(
                tag=built.tag,
                version=version,
                index=torch.index,
                torch=torch.series,
                cp=cp,
                platform=platform,
            )
            return Build("flash-attn", version, "flash_attn", url, publisher="mjun0812")
    raise NoBuild(f"no known build for {torch} and Python {machine.python} on {machine.system}{glibc_note}")


def _flash3(machine: Machine, torch: Torch, cards: list[Gpu]) -> Build:
    if machine.system != "Linux":
        raise NoBuild("no known build for Windows")
    index = _stable_abi_index(torch, table.FLASH3_INDEXES)
    if numbers(torch.version) < table.FLASH3_LEAST_TORCH or index is None:
        raise NoBuild(f"no known build for {torch}: it needs torch 2.9 or newer, with CUDA 12 or 13")
    hopper = not cards or any(gpu.sm == 90 for gpu in cards)
    pointless = None if hopper else "its gain over flash-attn 2 comes from Hopper's instructions"
    version = table.FLASH3_VERSION
    return Build("flash-attn-3", version, "flash_attn", None, index=index, pointless=pointless)


def _flash4(machine: Machine, torch: Torch, cards: list[Gpu]) -> Build:
    extras = table.FLASH4_EXTRAS.get(torch_build.cuda_major(torch))
    if machine.system != "Linux" or extras is None:
        raise NoBuild(f"no known build for {torch} on {machine.system}")
    return Build(
        "flash-attn-4",
        table.FLASH4_VERSION,
        "flash_attn",
        extras=extras,
        pointless="it is a beta that brings its own compiler",
    )


def _xformers(machine: Machine, torch: Torch, cards: list[Gpu]) -> Build:
    index: str | None = torch.index
    row = table.XFORMERS.get(torch.release)
    if numbers(torch.version) >= table.XFORMERS_STABLE_LEAST_TORCH:
        row, index = table.XFORMERS_STABLE, _stable_abi_index(torch, table.XFORMERS_STABLE.indexes)
    if row is None or index not in row.indexes or (torch.rocm and machine.system == "Windows"):
        raise NoBuild(f"no known build for {torch}")
    if machine.system == "Windows" and torch.index in table.XFORMERS_LINUX_ONLY:
        raise NoBuild(f"{row.version} has no Windows build for {torch.index}")
    if row.newest_python and numbers(machine.python) > numbers(row.newest_python):
        raise NoBuild(f"{row.version}, the build for {torch}, stops at Python {row.newest_python}")
    sms = [gpu.sm for gpu in cards if gpu.sm]
    if row.ends_blackwell and any(sm >= 100 for sm in sms):
        raise NoBuild(f"{row.version}, the build for {torch}, ends the process on Blackwell cards")
    if sms and max(sms) < row.oldest_card:
        raise NoBuild(f"{row.version} dropped the {cards[0]}, where it would only call torch's own kernel")
    # torch has flash 2 of its own on Linux, and none on Windows.
    fills_gap = row.bundled_flash and machine.system == "Windows" and any(80 <= sm <= 90 for sm in sms)
    gains = fills_gap or (row.bundled_flash == 3 and 90 in sms)
    pointless = None if gains else "it would gain nothing here, as it only calls kernels that torch has"
    return Build("xformers", row.version, "xformers", None, index=index, pointless=pointless)


def _sage(machine: Machine, torch: Torch, cards: list[Gpu]) -> Build:
    if machine.system == "Linux":
        raise NoBuild(
            "2.2 has no Linux wheel, so build it from thu-ml/SageAttention; "
            "the default index has only 1.0.6, which is wrong at most key lengths"
        )
    if any(card.sm in (100, 121) for card in cards):
        raise NoBuild("the Windows builds lack sm_100 and sm_121, so build it from thu-ml/SageAttention")
    index = table.SAGE_INDEXES.get(torch_build.cuda_major(torch))
    if index is None or numbers(torch.version) < table.SAGE_LEAST_TORCH:
        raise NoBuild(f"no known build for {torch}: it needs torch 2.9.1 or newer, with CUDA 12 or 13")
    if not installed("triton", machine):
        try:
            _triton(machine, torch, cards)
        except NoBuild as reason:
            raise NoBuild(f"it needs Triton, and {reason}") from None
    url = table.SAGE_URL.format(index=index, torch="2.9.1" if numbers(torch.version) < (2, 10) else "2.10.0andhigher")
    return Build("sageattention", table.SAGE_VERSION, "sageattention", url, publisher="woct0rdho")


def kitchen_lacks(machine: Machine) -> str | None:
    """What comfy-kitchen's kernels need that this machine does not have."""
    if machine.torch and machine.torch.rocm:
        return "a torch for ROCm 7 or newer" if numbers(machine.torch.rocm) < table.KITCHEN_LEAST_ROCM else None
    too_old = machine.driver and numbers(machine.driver) < table.KITCHEN_LEAST_DRIVER
    return f"driver 580 or newer, not {machine.driver}" if too_old else None


def _kitchen(machine: Machine, torch: Torch, cards: list[Gpu]) -> Build:
    if lacking := kitchen_lacks(machine):
        raise NoBuild(f"its kernel needs {lacking}")
    if machine.system == "Linux" and numbers(machine.glibc) < table.KITCHEN_LEAST_GLIBC:
        raise NoBuild("its kernel needs glibc 2.27 or newer")
    return Build("comfy-kitchen", table.KITCHEN_VERSION, "comfy_kitchen")


_MATCHERS: dict[str, Callable[[Machine, Torch, list[Gpu]], Build]] = {
    "triton": _triton,
    "flash2": _flash2,
    "flash3": _flash3,
    "flash4": _flash4,
    "xformers": _xformers,
    "sage": _sage,
    "kitchen": _kitchen,
}
