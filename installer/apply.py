"""Carries out a plan: install, self-test, and keep or roll back."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import NamedTuple

from . import builds, child, distributions, package_manager, plan, remedies, table, torch_build, transaction
from .ledger import Ledger
from .machine import Machine, detect, watched_packages
from .package_manager import HeldInTheWay, InstallError, Sources
from .plan import Request, Step
from .self_tests import run_on_cards

# What a build of torch brings with it, each at a version of its own choosing.
_TORCH_PARTS = ("torch", "functorch", "nvidia", "cuda", "triton", "pytorch", "rocm", "_rocm", "amd")
_IMPORT_SECONDS = 300
_COMPILER = "torch._inductor.compile_fx"  # it imports any Triton that is there, and a wrong one takes diffusers with it
_TOGETHER = "together"  # in the ledger, beside the backends


class StepResult(NamedTuple):
    name: str
    status: str  # "installed", "kept", "skipped", "advice", "broken", "rolled back" or "failed"
    detail: str


class Rejected(InstallError):
    """The wheel itself is at fault, so fetching it again would not help."""


def without_acting(step: Step) -> StepResult:
    return StepResult(step.name, {"keep": "kept", "skip": "skipped", "advise": "advice"}[step.action], step.reason)


@dataclass
class Installer:
    machine: Machine
    request: Request
    sources: Sources
    ledger: Ledger

    def run(self) -> Iterator[StepResult]:
        """Each step is planned from what the earlier ones really left."""
        step = plan.torch_step(self.machine, self.request)
        yield self._install_torch(step) if step.action == "install" else without_acting(step)
        sound = []
        for backend in filter(self.request.covers, table.PACKAGES):
            step = plan.package_step(backend, self.machine, self.request)
            act = {"install": self._install, "check": self._check}.get(step.action, without_acting)
            yield (outcome := act(step))
            self.machine = dataclasses.replace(self.machine, packages=watched_packages())
            if step.action in ("install", "check") and outcome.status in ("installed", "kept"):
                sound.append(backend)
            if step.advice and outcome.status == "kept":
                yield StepResult(backend, "advice", step.advice.rstrip("."))
        yield from self._check_together(sound)

    def _check_together(self, backends: list[str]) -> Iterator[StepResult]:
        """Packages that each work alone may still fail in one process, which is how a model meets them."""
        state = _digest(*map(self._state, backends))
        if len(backends) < 2 or self._recall(self.ledger.proven, _TOGETHER, state):
            return
        verdicts = run_on_cards(backends, self.machine)
        for place, (backend, verdict) in enumerate(verdicts.items()):
            if verdict.status == "broken":
                earlier = ", ".join(str(builds.installed(name, self.machine)) for name in backends[:place])
                clash = f" works alone, but not after {earlier}, so uninstall one of them" if earlier else ""
                yield StepResult(
                    backend, "broken", f"{builds.installed(backend, self.machine)}{clash}: {verdict.detail}"
                )
        if not any(verdict.status in ("broken", "unknown") for verdict in verdicts.values()):
            self.ledger.proven[_TOGETHER] = [state, "they work in one process"]
            self.ledger.save()

    def _check(self, step: Step) -> StepResult:
        if step.name in self.request.named:  # its files may have been damaged since
            self.ledger.proven.pop(step.name, None)
        if earlier := self._recall(self.ledger.proven, step.name, self._state(step.name)):
            return StepResult(step.name, "kept", f"{step.reason}: {earlier}")
        verdict = run_on_cards([step.name], self.machine)[step.name]
        build, cure = step.build, remedies.diagnose(verdict.detail)[1]
        # The default index holds one build of a version, which mends only damaged files: worth a try when asked for.
        futile = build and self._has_the_only(build) and step.name not in self.request.named
        if verdict.status in ("broken", "refused") and build and not cure and not futile:
            reason = f"{build}, in place of {step.reason}, which does not work here"
            return self._install(dataclasses.replace(step, reason=reason))
        if verdict.status != "broken":
            if not cure and verdict.status != "unknown":  # a full card or a timeout says nothing about the package
                self.ledger.proven[step.name] = [self._state(step.name), verdict.detail]
                self.ledger.save()
            return StepResult(step.name, "kept", f"{step.reason}: {verdict.detail}")
        advice = remedies.remedy(step.name, self.machine, verdict.detail).rstrip(".")
        return StepResult(step.name, "broken", f"{step.reason}: {verdict.detail}. {advice}")

    def _install(self, step: Step) -> StepResult:
        backend, build = step.name, step.build
        assert build
        arguments = self.sources.arguments(step.requirements, step.index)
        source = _digest(arguments, _content(build.url))
        others = self._neighbours(backend, build)
        attempt = _digest(source, *map(self._state, [backend, *others]))
        if earlier := self._recall(self.ledger.proven, backend, self._state(backend), source):
            return StepResult(backend, "kept", f"{build}: {earlier}")
        if backend not in self.request.named and (earlier := self._recall(self.ledger.rejected, backend, attempt)):
            return StepResult(backend, "skipped", f"{build} failed before ({earlier}); name it to try again")
        replacing = [name for name in table.PACKAGES[backend].distributions if name in self.machine.packages]
        try:
            known_conflicts = package_manager.conflicts()
            compiler_loaded = backend == "triton" and not _import_fault(_COMPILER)
            sound = [name for name, before in run_on_cards(others, self.machine).items() if before.status != "broken"]
            with transaction.change(self.ledger, build.distribution, build.version, replacing, prefixes=[build.module]):
                package_manager.install_alone(arguments)
                self._add_missing_dependencies(build)
                if conflicts := package_manager.conflicts() - known_conflicts:
                    raise Rejected(min(conflicts))
                if compiler_loaded and (fault := _import_fault(_COMPILER)):
                    raise Rejected(f"torch's compiler does not import beside it ({fault})")
                verdicts = run_on_cards([backend, *sound], self.machine)
                verdict = verdicts.pop(backend)
                if verdict.status == "unknown":
                    raise InstallError(verdict.detail)
                if verdict.status in ("broken", "refused"):
                    raise Rejected(verdict.detail)
                for other, after in verdicts.items():
                    if after.status == "broken":
                        raise Rejected(f"it breaks {builds.installed(other, self.machine)}: {after.detail}")
        except InstallError as error:
            cure = remedies.diagnose(str(error))[1]
            if isinstance(error, Rejected) and not cure:
                self.ledger.rejected[backend] = [attempt, str(error)]
                self.ledger.save()
            status = "rolled back" if isinstance(error, Rejected) else "failed"
            hint = f"; {cure}, then run again" if cure else ""
            return StepResult(backend, status, f"{step.reason}: {error}{hint}. The environment is as it was")
        self.ledger.proven[backend] = [self._state(backend), verdict.detail, source]
        self.ledger.save()
        return StepResult(backend, "installed", f"{step.reason}: {verdict.detail}")

    def _neighbours(self, backend: str, build: builds.Build) -> list[str]:
        """The other installed backends that can run here, or that import this package if it is there."""
        return [
            name
            for name in table.PACKAGES
            if name != backend
            and builds.installed(name, self.machine)
            and (builds.cards_for(name, self.machine) or build.distribution in table.LEANS_ON.get(name, ()))
        ]

    def _add_missing_dependencies(self, build: builds.Build) -> None:
        present = distributions.installed()
        if build.distribution not in present:
            raise InstallError("pip put it outside this environment; unset pip's target, prefix or user option")
        declared = present[build.distribution].requirements()
        missing = [*(line for line in declared if distributions.name_of(line) not in present), *build.extras]
        if missing:
            transaction.expect(self.ledger, missing)
            package_manager.install_holding_the_rest(missing)

    def _install_torch(self, step: Step, outdated: frozenset[str] = frozenset()) -> StepResult:
        """`outdated` are installed packages that this torch needs in another version, such as an old setuptools."""
        present = distributions.installed()
        parts = {name: found for name, found in present.items() if name.startswith(_TORCH_PARTS)}
        names = [distributions.name_of(line) for line in step.requirements]
        replacing = distributions.with_dependencies(names, parts) | outdated
        try:
            known_conflicts = package_manager.conflicts()
            with transaction.change(
                self.ledger, "torch", step.torch_version, replacing, prefixes=[*_TORCH_PARTS, *outdated]
            ):
                requirements = [*step.requirements, *sorted(outdated)]
                package_manager.install_holding_the_rest(self.sources.arguments(requirements, step.index))
                after = detect()
                if fault := _still_wrong(after):
                    raise Rejected(fault)
                for companion in names[1:]:
                    if fault := _import_fault(companion):
                        raise Rejected(f"{companion} does not import beside it ({fault})")
        except InstallError as error:
            if isinstance(error, HeldInTheWay) and not error.names <= outdated:
                return self._install_torch(step, outdated | error.names)
            status = "rolled back" if isinstance(error, Rejected) else "failed"
            return StepResult("torch", status, f"{step.reason}: {error}. The environment is as it was")
        self.machine = after
        stranded = sorted(package_manager.conflicts() - known_conflicts)
        moved = [f"{name} is {distributions.installed()[name].version}" for name in sorted(outdated)]
        changes = "; ".join([*moved, *stranded])
        return StepResult("torch", "installed", f"{step.reason}. Now {changes}" if changes else step.reason)

    def _has_the_only(self, build: builds.Build) -> bool:
        version = self.machine.packages.get(build.distribution, "")
        return not (build.url or build.index) and fnmatch(version, build.version)

    def _state(self, backend: str) -> str:
        """All that a self-test depends on."""
        present, machine = distributions.installed(), self.machine
        names = {*table.PACKAGES[backend].distributions, *table.LEANS_ON.get(backend, ())} & present.keys()
        return _digest(machine.torch, machine.driver, machine.gpus, [present[n].fingerprint for n in sorted(names)])

    @staticmethod
    def _recall(notes: dict[str, list[str]], backend: str, state: str, *source: str) -> str | None:
        noted_state, words, *noted_source = notes.get(backend, ["", ""])
        return words if noted_state == state and (not source or noted_source == [*source]) else None


def uninstall(ledger: Ledger, dry_run: bool) -> Iterator[StepResult]:
    present, leaving = distributions.installed(), transaction.removable(ledger)
    for name in sorted(ledger.added.keys() & present.keys()):
        package = f"{name} {present[name].version}"
        if name not in leaving:
            changed = present[name].fingerprint != ledger.added[name]
            yield StepResult(name, "kept", f"{package} {'was changed since' if changed else 'is needed by another'}")
            continue
        detail = package + (", for the version that it replaced" if name in ledger.replaced else "")
        if not dry_run:
            transaction.remove(ledger, name)
        yield StepResult(name, "remove" if dry_run else "removed", detail)


def _still_wrong(machine: Machine) -> str | None:
    """With cards that no one build serves, reaching one of them is success."""
    if torch_build.is_usable(machine) and torch_build.usable_gpus(machine):
        return None
    return torch_build.fault(machine)


def _import_fault(module: str) -> str | None:
    done = child.run([*child.PYTHON, "-c", f"import {module}"], _IMPORT_SECONDS)
    return child.crash(done) if done.returncode else None


def _content(location: str | None) -> tuple[int, int] | None:
    """Tells a local wheel from its own rebuild."""
    if location and os.path.isfile(location):
        return os.stat(location).st_size, os.stat(location).st_mtime_ns
    return None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
