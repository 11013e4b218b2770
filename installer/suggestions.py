"""What is worth installing for a described card. Quick: no child process, no torch, no network."""

import dataclasses
from typing import NamedTuple, Protocol

from . import builds, commands, plan, remedies, table
from .machine import Gpu, Machine, Torch, numbers, this_python

NEW_PYTHON, NEW_DRIVER, NEW_GLIBC = "3.12", "580", "2.35"  # assumed of a machine that is being set up


class DescribedDevice(Protocol):
    """The part of the library's `Device` that matters here."""

    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def sm(self) -> int: ...
    @property
    def arch(self) -> str: ...
    @property
    def system(self) -> str: ...
    @property
    def libraries(self) -> tuple[tuple[str, str], ...]: ...


class Suggestion(NamedTuple):
    backend: str
    command: str
    sentence: str  # the gain and the command, for a report


class Setup(NamedTuple):
    machine: Machine  # as it is after the steps
    steps: list[plan.Step]  # those that install something, torch first
    command: str | None  # without the quantised kernels, which --fast adds


def suggest_kernel(
    card: DescribedDevice, torch_version: str, cuda: str | None, fast: bool = False
) -> Suggestion | None:
    """The one package most worth adding to this Python for the card, or None.

    `torch_version` and `cuda` are `torch.__version__` and `torch.version.cuda`. With `fast`, a quantised kernel
    comes first.
    """
    if not (gpus := _gpus(card)):
        return None
    rocm = torch_version.partition("+rocm")[2] or None
    torch = Torch(torch_version, cuda, rocm, cxx11_abi=numbers(torch_version) >= (2, 7), sees_gpu=True)
    machine = dataclasses.replace(
        this_python(),
        system=card.system,
        gpus=gpus,
        torch=torch,
        packages=dict(card.libraries),
    )
    # Each gain, and the backends that bring it, best first. On Linux, torch has flash attention 2 of its own.
    gains: list[tuple[tuple[str, ...], str]] = []
    if fast:
        gains.append((("kitchen", "sage"), 'a quantised kernel for precision="fast"'))
    if card.sm == 90:
        gains.append((("flash3", "xformers"), "a kernel written for Hopper"))
    if card.system == "Windows":
        gains.append((("flash2", "xformers"), "flash attention, which torch lacks on Windows"))
    gains.append((("triton",), "attnswitch's own kernel for masks"))
    for backends, gain in gains:
        # xformers brings a gain only in some versions, so having it settles nothing.
        if any(builds.installed(backend, machine) for backend in backends if backend != "xformers"):
            continue
        for backend in backends:
            try:
                build = builds.match(backend, machine)
            except builds.NoBuild:
                continue
            if not build.pointless and not builds.installed(backend, machine):
                command = remedies.kernel_command(backend, build, machine, commands.here())
                by = f" (built by {build.publisher}, not by its authors)" if build.publisher else ""
                return Suggestion(
                    backend, command, f"{table.PACKAGES[backend].title}{by} adds {gain}. Run `{command}`."
                )
    return None


def new_setup(card: DescribedDevice) -> Setup:
    """The installer's plan for a machine that has this card, a current driver and no torch yet."""
    machine = Machine(
        card.system,
        "aarch64" if card.system == "Darwin" else "x86_64",
        NEW_PYTHON,
        NEW_GLIBC if card.system == "Linux" else None,
        driver=NEW_DRIVER if card.kind == "nvidia" else None,
        gpus=_gpus(card),
    )
    steps = _worth_installing(machine)
    for step in steps:
        machine = plan.after(machine, step)
    there = commands.elsewhere(card.system, machine.environment, True)
    return Setup(machine, steps, there.install(*_flags(steps)))


def what_to_install(machine: Machine) -> str:
    """A sentence on the kernels that this machine could still gain. Empty while torch itself needs mending."""
    if remedies.torch_advice(machine):
        return ""
    if not (steps := _worth_installing(machine)):
        return "There is nothing to install. Where a package is missing, its row says why."
    command = commands.here().install(*_flags(steps))
    how = f"Run `{command}`." if command else "Each one's row gives its command."
    return f"Worth installing: {'; '.join(step.reason for step in steps)}. {how}"


def _worth_installing(machine: Machine) -> list[plan.Step]:
    steps = plan.steps(machine, plan.Request(fast=True, trust=table.PUBLISHERS))
    return [step for step in steps if step.action == "install"]


def _flags(steps: list[plan.Step]) -> list[str]:
    """What install.py needs to take all these steps."""
    fast = ["--fast"] if any(step.name in table.FAST for step in steps) else []
    publishers = sorted({step.build.publisher for step in steps if step.build and step.build.publisher})
    return fast + [word for publisher in publishers for word in ("--trust", publisher)]


def _gpus(card: DescribedDevice) -> tuple[Gpu, ...]:
    if card.kind == "rocm":
        return (Gpu(card.name, "amd", arch=card.arch),)
    return (Gpu(card.name, sm=card.sm),) if card.kind == "nvidia" else ()
