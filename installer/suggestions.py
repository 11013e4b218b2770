"""What is worth installing for a described card. Quick: no child process, no torch, no network."""

import dataclasses
from typing import NamedTuple, Protocol

from . import builds, commands, plan, remedies, table
from .machine import Gpu, Machine, Torch, numbers, this_python

NEW_PYTHON, NEW_DRIVER, NEW_GLIBC = "3.12", "580", "2.35"  # assumed of a machine that is being set up


class Card(Protocol):
    """The part of the library's `Device` that matters here."""

    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def sm(self) -> int: ...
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


def suggest_kernel(card: Card, torch_version: str, cuda: str | None, fast: bool = False) -> Suggestion | None:
    """The one package most worth adding to this Python for the card, or None.

    `torch_version` and `cuda` are `torch.__version__` and `torch.version.cuda`. With `fast`, a quantised kernel
    comes first.
    """
    if card.kind != "nvidia":
        return None
    torch = Torch(torch_version, cuda, cxx11_abi=numbers(torch_version) >= (2, 7), sees_gpu=True)
    machine = dataclasses.replace(
        this_python(),
        system=card.system,
        gpus=(Gpu(card.name, sm=card.sm),),
        torch=torch,
        packages=dict(card.libraries),
    )
    # Each gain, and the backends that bring it, best first. On Linux, torch has flash attention 2 of its own.
    gains: list[tuple[tuple[str, ...], str]] = []
    gains += [(("kitchen", "sage"), 'a quantised kernel for precision="fast"')] * fast
    gains += [(("flash3", "xformers"), "a kernel written for Hopper")] * (card.sm == 90)
    gains += [(("flash2", "xformers"), "flash attention, which torch lacks on Windows")] * (card.system == "Windows")
    gains += [(("triton",), "attnswitch's own kernel for masks")]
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


def new_setup(card: Card) -> Setup:
    """The installer's plan for a machine that has this card, a current driver and no torch yet."""
    vendor = {"nvidia": "nvidia", "rocm": "amd"}.get(card.kind)
    machine = Machine(
        card.system,
        "aarch64" if card.system == "Darwin" else "x86_64",
        NEW_PYTHON,
        NEW_GLIBC if card.system == "Linux" else None,
        driver=NEW_DRIVER if vendor == "nvidia" else None,
        gpus=(Gpu(card.name, vendor, card.sm),) if vendor else (),
    )
    steps = [s for s in plan.steps(machine, plan.Request(fast=True, trust=table.PUBLISHERS)) if s.action == "install"]
    for step in steps:
        machine = plan.after(machine, step)
    publishers = sorted({step.build.publisher for step in steps if step.build and step.build.publisher})
    flags = [word for publisher in publishers for word in ("--trust", publisher)]
    return Setup(machine, steps, commands.elsewhere(card.system, machine.environment, True).install(*flags))
