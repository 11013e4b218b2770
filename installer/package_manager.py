"""pip or uv, acting on this interpreter. Both bring the user's own configuration and proxies."""

import importlib.util
import logging
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import child, commands, distributions, table
from .machine import numbers


class InstallError(Exception):
    """Its text is the cause, as a clause."""


class HeldInTheWay(InstallError):
    """Installed packages would have to change their versions."""

    def __init__(self, versions: dict[str, str]) -> None:
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        super().__init__(f"it needs another version of the installed {listed}")
        self.names = set(versions)


@dataclass(frozen=True)
class Sources:
    pytorch: str | None = table.PYTORCH  # None takes PyTorch's packages from the default index
    github: str = table.GITHUB

    def arguments(self, requirements: Sequence[str], index: str | None) -> list[str]:
        """What to hand to `pip install`."""
        mirrored = [
            self.github.rstrip("/") + name.removeprefix(table.GITHUB) if name.startswith(table.GITHUB + "/") else name
            for name in requirements
        ]
        return [*mirrored, *table.index_options(index, self.pytorch)]


def install_alone(arguments: Sequence[str]) -> None:
    """Without its dependencies, so that it cannot move torch."""
    _require_success(_install(["--no-deps", *arguments]))


def install_holding_the_rest(arguments: Sequence[str]) -> None:
    """With its dependencies, while everything that is installed stays at its version."""
    versions = {name: found.version for name, found in distributions.installed().items()}
    # A version that is not PEP 440, as some of Debian's are, would make the whole file unreadable.
    standard = r"[\d.!]+((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?"
    held = {name: version for name, version in versions.items() if re.fullmatch(standard, version)}
    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "held.txt"), Path(folder, "pip.log")
        file.write_text("".join(f"{name}=={version}\n" for name, version in held.items()), encoding="utf-8")
        log.touch()
        # pip explains a conflict among its progress, which goes to the terminal. uv explains it in its error.
        to_log = ["--log", str(log)] if importlib.util.find_spec("pip") else []
        done = _install([*to_log, "--constraint", file.as_uri(), *arguments])  # uv splits a path at spaces
        explanation = re.findall(r"requested \(constraint\) .*", log.read_text(encoding="utf-8", errors="replace"))
    if done.returncode:
        pins = re.findall(r"([\w.-]+)(?:\{.*?\})?==([\w.!+]*\w)", " ".join(explanation) if to_log else done.stderr)
        named = {distributions.name_of(name): version for name, version in pins}
        if in_the_way := dict(sorted(named.items() & held.items())):
            raise HeldInTheWay(in_the_way)
    _require_success(done)


def conflicts() -> set[str]:
    """Requirements of installed packages that are not met, one clause each."""
    done = child.run(_command("check"))
    lines = (done.stdout + done.stderr).splitlines()
    unmet = (line for line in lines if re.search(r" (requires|has requirement) ", line))
    return {line.strip(" .").removeprefix("The package ").replace("`", "") for line in unmet}  # uv's, worded as pip's


def _install(arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    if not importlib.util.find_spec("pip"):  # for uv, an index in the user's settings outranks --index-url
        arguments = ["--index" if word == "--index-url" else word for word in arguments]
    done = child.run([*_command("install"), "--only-binary", ":all:", *arguments], show_progress=True)
    logging.getLogger(__name__).info("%s%s", done.stdout or "", done.stderr)
    return done


def _require_success(done: subprocess.CompletedProcess[str]) -> None:
    if done.returncode == 0:
        return
    cause, pip = _complaint(done.stderr) or child.crash(done), distributions.installed().get("pip")
    if "Windows Long Path" in done.stderr:  # in pip's hint
        cause += "; the path is too long for Windows, so use a shorter folder or turn on long paths"
    elif "--index-url" in done.args and pip and numbers(pip.version) < numbers(table.LEAST_PIP):
        upgrade = commands.here().pip_install("--upgrade", "pip")
        cause += f"; pip {pip.version} is too old for PyTorch's index, so run `{upgrade}` and try again"
    raise InstallError(cause)


def _command(verb: str) -> list[str]:
    if importlib.util.find_spec("pip"):
        return [*child.PYTHON, "-m", "pip", verb, "--no-input", "--disable-pip-version-check"]
    if importlib.util.find_spec("uv"):
        return [*child.PYTHON, "-m", "uv", "pip", verb, "--python", sys.executable]
    if uv := shutil.which("uv"):
        return [uv, "pip", verb, "--python", sys.executable]
    ensurepip = commands.here().module("ensurepip")
    raise InstallError(f"this Python has neither pip nor uv; run `{ensurepip}`, or put uv on PATH")


def _complaint(stderr: str) -> str:
    """The one line that matters."""
    if "Traceback (most recent call last)" in stderr:
        return stderr.strip().rpartition("\n")[2]
    if found := re.search(r"^ERROR: (?!Ignored)(.+)", stderr, re.M):
        return re.sub(r" \(from versions: .*", "", found[1]).rstrip(".")
    found = re.search(r"(error:|×)(.+)", stderr, re.S)  # uv wraps one message over several lines
    return " ".join(re.sub(r"[─-╿▶×]", " ", found[2]).split())[:400].rstrip(".") if found else ""
