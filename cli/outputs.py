"""The files that a command was asked to write."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ..patcher.errors import InputError
from ..patcher.plan import Plan

Name = str | os.PathLike[str] | None


def _same_file(first: Name, second: Name) -> bool:
    return bool(first and second and Path(first).resolve() == Path(second).resolve())


def _is_a_capture(path: Path) -> bool:
    from safetensors import safe_open

    from ..measure.capture import FORMAT

    return safe_open(path, "pt").metadata()["format"] == FORMAT


# What each flag writes, and the test for an earlier file of that kind, which alone it may replace.
_KINDS: dict[str, tuple[str, Callable[[Path], object]]] = {
    "--capture": ("capture", _is_a_capture),
    "--save-plan": ("plan", Plan.load),
}


def _refuse_to_replace(path: Path, flag: str) -> None:
    kind, is_of_kind = _KINDS[flag]
    with contextlib.suppress(Exception):  # each reader has its own kinds
        if is_of_kind(path):
            return
    raise InputError(f"{path} exists, and is no attnswitch {kind}. Give {flag} the name of a new file.")


def prepare(outputs: Mapping[str, Name], inputs: Mapping[str, Name]) -> None:
    """Makes the folders and tries the names before the job, so that a bad one costs no work and no other file.

    Both mappings go from what a file is, such as "--report" or "the script itself", to its name.
    """
    taken = dict(inputs)
    for flag, name in outputs.items():
        if not name:
            continue
        path = Path(name)
        try:
            if path.is_dir():
                raise InputError(f"{name} is a folder. Give {flag} the name of a file.")
            for owner, other in taken.items():
                if _same_file(path, other) and (flag, owner) != ("--save-plan", "--plan"):
                    what = f"also given to {owner}" if owner.startswith("--") else owner
                    raise InputError(f"{name} is {what}. Give {flag} the name of a new file.")
            if flag in _KINDS and path.is_file() and path.stat().st_size:
                _refuse_to_replace(path, flag)
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(path):
                path.touch()
                path.unlink()
        except OSError as error:
            raise InputError(f"Cannot write {name}: {error.strerror}. Choose another name.") from None
        taken[flag] = name
