"""One sentence on what to do, for install.py, `attnswitch doctor` and the app alike. None names a user's path."""

import re

from . import builds, table, torch_build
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


def remedy(backend: str, machine: Machine, error: str | None = None) -> str:
    """For a backend that is missing, or, given its error text, installed but broken."""
    if backend not in table.PACKAGES:
        return f"{backend} comes with torch or attnswitch, so there is nothing to install."
    title = table.PACKAGES[backend].title
    state, cure = ("is not installed", None) if error is None else diagnose(error)
    if cure:
        return f"{title} {state}: {cure}."
    try:
        build = builds.match(backend, machine)
    except builds.NoBuild as reason:
        return f"{title} {state}, and install.py has none to offer: {reason}."
    trust = f" --trust {build.publisher}" if build.publisher else ""
    command = f"`{_install_command(machine)} {backend}{trust}`"
    what = f"{build}, built by {build.publisher} and not by its authors" if build.publisher else build
    caveat = f", though {build.pointless}" if build.pointless else ""
    return f"{title} {state}: run {command} to get {what}{caveat}."


def diagnose(error: str) -> tuple[str, str | None]:
    for pattern, meaning, cure in _SYMPTOMS:
        if re.search(pattern, error, re.IGNORECASE | re.DOTALL):
            return meaning, cure
    return "is installed but does not work", None


def torch_advice(machine: Machine) -> str | None:
    """None where torch can use every card."""
    fault = torch_build.fault(machine)
    if fault is None:
        if machine.gpus and not torch_build.usable_gpus(machine):
            return (
                f"{machine.torch} fits the {machine.gpus[0].name} but does not see it: "
                "check CUDA_VISIBLE_DEVICES, and reboot if the driver was just updated."
            )
        return None
    build = torch_build.best(machine)
    if isinstance(build, str):
        return f"{fault}: {build}."
    python = python_command(machine)
    words = [f"{python} -m pip install" if machine.has_pip else "uv pip install"]
    words += ["--force-reinstall"] * (machine.torch is not None)
    words += [f'"{name}"' if "=" in name else name for name in build.requirements]
    words += [f"--index-url {table.PYTORCH}/{build.index}"] * (build.index is not None)
    flag = " --replace-torch" * (machine.torch is not None)
    return f"{fault}: run `{' '.join(words)}`, or `{_install_command(machine)}{flag}`."


def _install_command(machine: Machine) -> str:
    # The portable Python is named from the top folder, so the script must be too.
    folder = "ComfyUI\\custom_nodes\\attnswitch\\" if machine.environment == "portable" else ""
    return f"{python_command(machine)} {folder}install.py"


def python_command(machine: Machine) -> str:
    # In the portable ComfyUI, a bare `python` is some other Python.
    return r"python_embeded\python.exe -s" if machine.environment == "portable" else "python"
