"""The files that a command was asked to write."""

import os
from collections.abc import Mapping
from pathlib import Path

from ..patcher.errors import InputError
from ..patcher.plan import Plan

Name = str | os.PathLike[str] | None


def same_file(first: Name, second: Name) -> bool:
    return bool(first and second and Path(first).resolve() == Path(second).resolve())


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
                if same_file(path, other) and (flag, owner) != ("--save-plan", "--plan"):
                    what = f"also given to {owner}" if owner.startswith("--") else owner
                    raise InputError(f"{name} is {what}. Give {flag} the name of a new file.")
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(path):
                path.touch()
                path.unlink()
        except OSError as error:
            raise InputError(f"Cannot write {name}: {error.strerror}. Choose another name.") from None
        taken[flag] = name


def save_plan(plan: Plan, path: str | os.PathLike[str], pinned: Name) -> None:
    """Saved over the pinned plan's own file, it keeps the choices that this run had no use for."""
    (plan.merged(Plan.load(path)) if same_file(path, pinned) and os.path.isfile(path) else plan).save(path)
