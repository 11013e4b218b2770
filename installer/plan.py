"""What to do about torch and each package: a pure function of the machine and the user's request."""

import dataclasses
from dataclasses import dataclass, field

from . import builds, remedies, table, torch_build
from .builds import Build, NoBuild
from .commands import Commands
from .machine import Machine, Torch, numbers


@dataclass(frozen=True)
class Request:
    backends: tuple[str, ...] = ()  # asked for by name: just these, even where they would gain nothing
    wheels: dict[str, Build] = field(default_factory=dict)  # the user's own, by backend
    fast: bool = False
    trust: tuple[str, ...] = ()
    replace_torch: bool = False

    @property
    def named(self) -> set[str]:
        return {*self.backends, *self.wheels}

    def wants(self, backend: str) -> bool:
        """Whether the flags allow it: a quantised kernel needs --fast, or its name."""
        return self.fast or backend in self.named or backend not in table.FAST

    def covers(self, backend: str) -> bool:
        if not self.named:
            return True
        for_sage = backend == "triton" and "sage" in self.backends
        return backend in self.named or for_sage or (self.fast and backend in table.FAST)


@dataclass(frozen=True)
class Step:
    name: str  # a backend, or "torch"
    action: str  # "install", "check" (test what is there), "keep", "skip" or "advise"
    reason: str
    build: Build | None = None  # under "check", what takes its place if it is broken
    requirements: tuple[str, ...] = ()  # as pip takes them
    index: str | None = None
    advice: str | None = None  # under "check", what to change even if the self-test passes
    torch_version: str = ""  # of a torch to install


def steps(machine: Machine, request: Request, commands: Commands | None = None) -> list[Step]:
    """The whole plan, supposing that each step succeeds. Advice is written with `commands`, or for this Python."""
    found = [torch_step(machine, request, commands)]
    for backend in filter(request.covers, table.PACKAGES):
        machine = after(machine, found[-1])
        found.append(package_step(backend, machine, request, commands))
    return found


def after(machine: Machine, step: Step) -> Machine:
    """The machine as it will be once the step has succeeded."""
    if step.action != "install":
        return machine
    if step.build is None:
        return _with_torch(machine, step)
    version = step.build.version.removesuffix(".*")
    return dataclasses.replace(machine, packages={**machine.packages, step.build.distribution: version})


def torch_step(machine: Machine, request: Request, commands: Commands | None = None) -> Step:
    advice, fault = remedies.torch_advice(machine, commands), torch_build.fault(machine)
    if advice is None and request.replace_torch and request.wants("kitchen") and torch_build.kitchen_is_off(machine):
        build, fault = torch_build.for_kitchen(machine), remedies.KITCHEN_IS_OFF
        advice = f"{fault}: {build}"
    elif advice is None:
        return Step("torch", "keep", str(machine.torch))
    else:
        build = torch_build.best(machine)
    if fault is None or isinstance(build, str) or (machine.torch and not request.replace_torch):
        return Step("torch", "advise", advice.rstrip("."))
    reason = f"{' '.join(build.requirements)} from the {build.index or 'default'} index, as {fault}"
    return Step(
        "torch",
        "install",
        reason,
        None,
        requirements=build.requirements,
        index=build.index,
        torch_version=build.version,
    )


def package_step(backend: str, machine: Machine, request: Request, commands: Commands | None = None) -> Step:
    present = builds.installed(backend, machine)
    distribution, _, version = (present or "").partition(" ")
    flaw = builds.known_flaw(distribution, version, machine)
    advice = remedies.package_advice(backend, machine, commands)
    if backend == "triton" and backend in request.named:  # it may be there on purpose, so only when asked for
        flaw = builds.triton_mismatch(machine)
    try:
        build = _permitted_build(backend, machine, request, bool(present))
    except NoBuild as why_not:
        if not present or backend in request.wheels:
            return Step(backend, "skip", str(why_not))
        if flaw:
            return Step(backend, "advise", f"{flaw}, and there is none to put in its place: {why_not}")
        runnable = builds.cards_for(backend, machine) or backend in request.named
        if runnable and request.wants(backend) and torch_build.is_usable(machine):
            return Step(backend, "check", present, advice=advice)
        return Step(backend, "keep", present)
    requirements = (build.requirement,)
    if present and not flaw and backend not in request.wheels:
        return Step(backend, "check", present, build, requirements=requirements, index=build.index, advice=advice)
    reason = str(build) + (f", built by {build.publisher}" if build.publisher else "")
    reason += f", in place of {present}" if present else ""
    return Step(backend, "install", reason, build, requirements=requirements, index=build.index)


def _permitted_build(backend: str, machine: Machine, request: Request, present: bool) -> Build:
    if backend in request.wheels:
        return builds.vet(backend, request.wheels[backend], machine)
    build, named = builds.match(backend, machine), backend in request.named
    if not machine.gpus and not named:
        raise NoBuild(f"there is no GPU here; name {backend} to install {build} all the same")
    if build.pointless and not named and not present:
        raise NoBuild(f"{build.pointless}; name {backend} to install {build} all the same")
    flags = [] if request.wants(backend) else ["--fast"]
    if build.publisher not in (None, *request.trust):
        flags.append(f"--trust {build.publisher}")
    if flags:
        traits = ["is quantised"] if backend in table.FAST else []
        if build.publisher:
            traits.append(f"is built by {build.publisher}, not by its authors")
        raise NoBuild(f"{build} matches, but {' and '.join(traits)}; add {' '.join(flags)} to install it")
    if backend == "sage" and not builds.installed("triton", machine):
        raise NoBuild("it needs Triton, which is not installed")
    return build


def _with_torch(machine: Machine, step: Step) -> Machine:
    version, index = step.torch_version, step.index or "cpu"
    cuda = f"{index[2:4]}.{index[4:]}" if index.startswith("cu") else None
    rocm = index.removeprefix("rocm") if index.startswith("rocm") else None
    if index == table.AMD_INDEX:
        version, rocm = f"{version}+rocm{table.AMD_ROCM}", table.AMD_ROCM
    served = tuple(f"sm_{sm}" for sm in table.CUDA_INDEXES.get(index, ()))
    new_abi = numbers(version) >= (2, 7) or (version, index) == ("2.6.0", "cu126")
    torch = Torch(version, cuda, rocm, new_abi, architectures=served, sees_gpu=bool(cuda or rocm))
    triton = table.TORCH[torch.series].triton if torch.series in table.TORCH else table.KNOWN_TRITON
    bundled = {"triton": triton} if (cuda or rocm) and machine.system == "Linux" else {}
    return dataclasses.replace(machine, torch=torch, packages={**machine.packages, **bundled})
