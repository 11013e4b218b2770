"""One sentence on what to do, for install.py, `attnswitch doctor` and the app alike."""

import re
from contextlib import suppress

from . import builds, table, torch_build
from .commands import Commands, here
from .machine import Machine

# A pattern in the error, what it means, and the cure where a matching build would not be one.
# Source: flash-attention #1644, #1762 and #1783; the triton-windows README; the xformers wheels.
_SYMPTOMS: tuple[tuple[str, str, str | None], ...] = (
    (r"out of ?memory", "ran out of GPU memory", "close other programs that use the GPU and try again"),
    (r"GLIBC(XX)?_[\d.]+'? not found", "was built for a newer Linux than this one", None),
    (r"undefined symbol", "was built for another torch version or C++ ABI", None),
    (r"libc10\w*\.so|libtorch\w*\.so", "was imported before torch, or beside a CPU-only torch", None),
    (r"libcudart\.so|cudart64", "was built for another CUDA version", None),
    (
        r"DLL load failed.*libtriton",
        "cannot load its compiler",
        "install Microsoft's current Visual C++ Redistributable",
    ),
    (
        r"DLL load failed.*cuda_utils|Python\.h|python3\d*\.lib",
        "cannot compile its launcher",
        "add this Python's headers (python3-dev on Linux; the include and libs folders on Windows)",
    ),
    (r"find (a )?C compiler", "cannot compile its launcher", "install gcc, or name a C compiler in CC"),
    (r"DLL load failed", "does not load, most likely as it was built for another torch or CUDA", None),
    (r"no kernel image", "holds no code for this GPU", None),
    (r"mslk|no attribute 'memory_efficient_attention'", "has no attention without the real mslk", None),
    (r"Requires Flash-Attention version", "rejects the installed version of flash-attn", None),
)


KITCHEN_IS_OFF = "ComfyUI turns comfy-kitchen's CUDA backend off on a torch below cu130, whatever the GPU"


def remedy(backend: str, machine: Machine, error: str | None = None, commands: Commands | None = None) -> str:
    """For a backend that is missing, or, given its error text, installed but broken."""
    backend = "kitchen" if backend == "sol" else backend  # one package holds both
    if backend not in table.PACKAGES:
        return f"{backend} comes with torch or attnswitch, so there is nothing to install."
    title = table.PACKAGES[backend].title
    state, cure = ("is not installed", None) if error is None else diagnose(error)
    if cure:
        return f"{title} {state}: {cure}."
    commands, present = commands or here(), builds.installed(backend, machine)
    try:
        build = builds.match(backend, machine)
    except builds.NoBuild as reason:
        if error is None or not present:
            return f"{title} {state}, and the installer has no build of it: {reason}."
        return f"{title} {state}: {_without_a_build(present, str(reason), machine, commands)}."
    command = f"`{kernel_command(backend, build, machine, commands)}`"
    what = f"{build}, built by {build.publisher} and not by its authors" if build.publisher else build
    caveat = f", though {build.pointless}" if build.pointless else ""
    return f"{title} {state}: run {command} to get {what}{caveat}."


def _without_a_build(present: str, reason: str, machine: Machine, commands: Commands) -> str:
    """What to do about a broken package that the installer cannot replace."""
    name, _, version = present.partition(" ")
    if name != "comfy-kitchen":
        removal = commands.pip_uninstall(name)
        return f"run `{removal}` to remove it, as it can break other programs too. Nothing can take its place: {reason}"
    if lacking := builds.kitchen_lacks(machine):
        return f"get {lacking}"
    again = commands.pip_install("--force-reinstall", "--no-deps", f"{name}=={version}")
    return f"run `{again}` to install the version that ComfyUI pins afresh, or update ComfyUI"


def kernel_command(backend: str, build: builds.Build, machine: Machine, commands: Commands) -> str:
    """The command that gets this build: the installer's, or pip's where this copy of attnswitch has no installer."""
    if command := commands.install(backend, *(["--trust", build.publisher] if build.publisher else [])):
        return command
    requirements = [build.requirement, *build.extras]
    if backend == "sage" and not builds.installed("triton", machine):
        requirements.append(builds.match("triton", machine).requirement)
    again = ["--force-reinstall", "--no-deps"] if builds.installed(backend, machine) else []
    return commands.pip_install(*again, *requirements, *table.index_options(build.index))


def package_advice(backend: str, machine: Machine, commands: Commands | None = None) -> str | None:
    """What to change about an installed package, even if it passes its self-test."""
    advise = {"triton": triton_advice, "kitchen": kitchen_advice}.get(backend)
    return advise(machine, commands) if advise else None


def kitchen_advice(machine: Machine, commands: Commands | None = None) -> str | None:
    if not torch_build.kitchen_is_off(machine):
        return None
    build = torch_build.for_kitchen(machine)
    cure = build if isinstance(build, str) else f"run `{_torch_command(build, machine, commands, '--fast')}`"
    return f"{KITCHEN_IS_OFF}, so its sparse kernel cannot run there: {cure}."


def triton_advice(machine: Machine, commands: Commands | None = None) -> str | None:
    if not (builds.installed("triton", machine) and builds.cards_for("triton", machine)):
        return None
    faults = [builds.triton_mismatch(machine), builds.missing_python_folders(machine)]
    if faults[0]:
        with suppress(builds.NoBuild):
            build = builds.match("triton", machine)
            return f"{faults[0]}: run `{kernel_command('triton', build, machine, commands or here())}`."
    return ", and ".join(filter(None, faults)) + "." if any(faults) else None


def diagnose(error: str) -> tuple[str, str | None]:
    for pattern, meaning, cure in _SYMPTOMS:
        if re.search(pattern, error, re.IGNORECASE | re.DOTALL):
            return meaning, cure
    return "is installed but does not work", None


def torch_advice(machine: Machine, commands: Commands | None = None) -> str | None:
    """None where torch can use every card."""
    fault = torch_build.fault(machine)
    if fault is None:
        if machine.gpus and not torch_build.usable_gpus(machine):
            cure = "check CUDA_VISIBLE_DEVICES, and reboot if the driver was just updated"
            if machine.torch and machine.torch.rocm:
                cure = "check HIP_VISIBLE_DEVICES, and install AMD's current driver"
            return f"{machine.torch} fits the {machine.gpus[0].name} but does not see it: {cure}."
        return None
    build = torch_build.best(machine)
    if isinstance(build, str):
        return f"{fault}: {build}."
    return f"{fault}: run `{_torch_command(build, machine, commands)}`."


def _torch_command(build: torch_build.TorchBuild, machine: Machine, commands: Commands | None, *flags: str) -> str:
    commands, arguments = commands or here(), [*build.requirements, *table.index_options(build.index)]
    if machine.torch is None:
        return commands.install(*flags) or commands.pip_install(*arguments)
    return commands.install(*flags, "--replace-torch") or commands.pip_install("--force-reinstall", *arguments)
