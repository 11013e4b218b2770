"""Commands to show in advice, written for the interpreter that is running and the way attnswitch was installed.

A bare `python` or `pip` is often some other Python: beside ComfyUI's portable build, or after `python start.py`.

    commands.here().attnswitch("doctor")        /home/ann/attnswitch/.venv/bin/python /home/ann/attnswitch doctor
    commands.here().install("--replace-torch")  /home/ann/venv/bin/python -m attnswitch.install --replace-torch
"""

import importlib.machinery
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Commands:
    python: tuple[str, ...]  # the interpreter and its flags
    folder: PurePath | None  # of a clone or a node pack; None for a wheel, which `-m` finds
    windows: bool
    has_installer: bool = True  # the pack from the Comfy registry has none
    has_pip: bool = True

    def attnswitch(self, *arguments: str) -> str:
        """The command for `attnswitch doctor`, `attnswitch run MODEL` and so on."""
        program = [str(self.folder)] if self.folder else ["-m", "attnswitch"]
        return self._join(*self.python, *program, *arguments)

    def install(self, *arguments: str) -> str | None:
        """The command that runs the installer, or None where this copy has none: advise `pip_install` there."""
        program = [str(self.folder / "install.py")] if self.folder else ["-m", "attnswitch.install"]
        return self._join(*self.python, *program, *arguments) if self.has_installer else None

    def pip_install(self, *arguments: str) -> str:
        """The command that installs packages with pip, or with uv where there is no pip."""
        return self._pip("install", *arguments)

    def pip_uninstall(self, name: str) -> str:
        return self._pip("uninstall", name)

    def _pip(self, verb: str, *arguments: str) -> str:
        if self.has_pip:
            return self.module("pip", verb, *arguments)
        return self._join("uv", "pip", verb, "--python", self.python[0], *arguments)

    def module(self, name: str, *arguments: str) -> str:
        """The command that runs a module, as `python -m` does."""
        return self._join(*self.python, "-m", name, *arguments)

    def install_extra(self, extra: str) -> str:
        """The command that adds one of attnswitch's optional sets of packages, such as "app"."""
        if self.folder:
            return self.pip_install("-e", f"{self.folder}[{extra}]")
        return self.pip_install(f"attnswitch[{extra}]")

    def _join(self, *words: str) -> str:
        if not self.windows:
            return shlex.join(words)
        # subprocess.list2cmdline quotes for the program, and leaves & ( ) < > , ; = to the shell.
        return " ".join(word if re.fullmatch(r"[\w.:\\/+-]+", word) else f'"{word}"' for word in words)


def here() -> Commands:
    """The commands for this process."""
    from_wheel = ROOT.name == "attnswitch" and any(ROOT.parent.glob("attnswitch-*.dist-info"))
    return Commands(
        python=(sys.executable, "-s") if sys.flags.no_user_site else (sys.executable,),
        folder=None if from_wheel else ROOT,
        windows=sys.platform == "win32",
        has_installer=(ROOT / "install.py").is_file(),
        has_pip=has_pip(),
    )


def elsewhere(system: str, environment: str, has_pip: bool) -> Commands:
    """The usual commands on another machine, whose paths are unknown."""
    if environment == "portable":  # from the portable build's top folder
        folder = PureWindowsPath("ComfyUI/custom_nodes/attnswitch")
        return Commands((r"python_embeded\python.exe", "-s"), folder, windows=True, has_pip=has_pip)
    return Commands(("python",), PurePosixPath(), system == "Windows", has_pip=has_pip)


def has_pip() -> bool:
    # On the path alone: an ordinary search for pip turns off the distutils that torch.compile needs.
    return importlib.machinery.PathFinder.find_spec("pip") is not None
