"""pip or uv, acting on this interpreter. Both bring the user's own configuration and proxies."""

import importlib.util
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import child, distributions, table


class InstallError(Exception):
    """Its text is the cause, as a clause."""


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
        where = ["--index-url", f"{self.pytorch.rstrip('/')}/{index}"] if index and self.pytorch else []
        return [*mirrored, *where]


def install_alone(arguments: Sequence[str]) -> None:
    """Without its dependencies, so that it cannot move torch."""
    _install(["--no-deps", *arguments])


def install_holding_the_rest(arguments: Sequence[str]) -> None:
    """With its dependencies, while everything that is installed stays at its version."""
    versions = {name: found.version for name, found in distributions.installed().items()}
    # A version that is not PEP 440, as some of Debian's are, would make the whole file unreadable.
    standard = r"[\d.!]+((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?"
    pins = [f"{name}=={version}\n" for name, version in versions.items() if re.fullmatch(standard, version)]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "held.txt")
        file.write_text("".join(pins), encoding="utf-8")
        _install(["--constraint", file.as_uri(), *arguments])  # as a URI, because uv splits paths at spaces


def conflicts() -> set[str]:
    """Requirements of installed packages that are not met, one sentence each."""
    done = child.run(_command("check"))
    lines = (done.stdout + done.stderr).splitlines()
    return {line.strip(" .") for line in lines if re.search(r" (requires|has requirement) ", line)}


def _install(arguments: Sequence[str]) -> None:
    done = child.run([*_command("install"), "--only-binary", ":all:", *arguments], show_progress=True)
    if done.returncode:
        raise InstallError(_complaint(done.stderr) or child.crash(done))


def _command(verb: str) -> list[str]:
    if importlib.util.find_spec("pip"):
        return [*child.PYTHON, "-m", "pip", verb, "--no-input", "--disable-pip-version-check"]
    if importlib.util.find_spec("uv"):
        return [*child.PYTHON, "-m", "uv", "pip", verb, "--python", sys.executable]
    if uv := shutil.which("uv"):
        return [uv, "pip", verb, "--python", sys.executable]
    raise InstallError("this Python has neither pip nor uv; run `python -m ensurepip`, or put uv on PATH")


def _complaint(stderr: str) -> str:
    """The one line that matters."""
    if "Traceback (most recent call last)" in stderr:
        return stderr.strip().rpartition("\n")[2]
    if found := re.search(r"^ERROR: (?!Ignored)(.+)", stderr, re.M):
        return re.sub(r" \(from versions: .*", "", found[1]).rstrip(".")
    found = re.search(r"(error:|×)(.+)", stderr, re.S)  # uv wraps one message over several lines
    return " ".join(re.sub(r"[─-╿▶×]", " ", found[2]).split())[:400].rstrip(".") if found else ""
