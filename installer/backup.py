"""Moves packages from site-packages into a backup folder and restores them, by renaming their files.

pip could only download the earlier version again, and that may have been a source build, a dead link, or on a
network that is now down. Every function here can be cut short and called again.
"""

import glob
import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from . import distributions
from .package_manager import InstallError


def site_folders() -> set[Path]:
    return {Path(sysconfig.get_path(kind)).resolve() for kind in ("purelib", "platlib")}


def top_level() -> set[Path]:
    return {entry for folder in site_folders() for entry in folder.glob("*")}


def require_movable(names: Collection[str]) -> None:
    present = distributions.installed()
    for name in names:
        if present[name].info.parent not in site_folders():
            raise InstallError(f"the {name} in place is outside this environment; uninstall it there first")
        if not present[name].record or "conda" in _read(present[name].info / "INSTALLER"):
            raise InstallError(f"the {name} in place was not installed by pip or uv; uninstall it first")


def move_aside(names: Collection[str], backup: Path) -> None:
    present = distributions.installed()
    leaving = [present[name] for name in names if name in present]
    files = {file for found in leaving for file in found.files()}
    if files:
        files -= _owned(but=names)
    for file in [file for file in files if file.endswith(".py")]:  # RECORD lacks what was compiled later
        folder, name = os.path.split(file)
        files.update(glob.glob(os.path.join(glob.escape(folder), "__pycache__", f"{name[:-3]}.*.pyc")))
    # Each .dist-info moves whole and last, so a package is listed until it is gone, and once it is back.
    infos = [str(found.info) for found in leaving]
    inside_info = tuple(info + os.sep for info in infos)
    paths = sorted(file for file in files if not file.startswith(inside_info) and not os.path.isdir(file))
    _move_out([*paths, *infos], backup)


def move_leftovers(earlier: Collection[str], prefixes: Collection[str], backup: Path) -> None:
    """Move aside what a killed pip left: new entries, named like the package, that no package lists."""
    wanted = tuple(prefix.partition("-")[0] for prefix in prefixes)
    new = [str(entry) for entry in top_level() if entry.name not in earlier and entry.name.startswith(wanted)]
    owned = _owned() if new else set()
    _move_out([path for path in new if not any((file + os.sep).startswith(path + os.sep) for file in owned)], backup)


def restore(backup: Path) -> None:
    for number, name in enumerate(json.loads(_read(backup / "paths.json") or "[]")):
        if os.path.lexists(backup / str(number)):
            path = Path(os.path.normpath(_prefix() / name))
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(backup / str(number), path)


def _move_out(paths: list[str], backup: Path) -> None:
    # Numbered, to stay under Windows's path limit; relative, because a portable Python gets moved.
    prefix = _prefix()
    backup.mkdir(parents=True, exist_ok=True)
    (backup / "paths.new").write_text(json.dumps([os.path.relpath(path, prefix) for path in paths]))
    os.replace(backup / "paths.new", backup / "paths.json")
    for number, path in enumerate(paths):
        if os.path.lexists(path):
            shutil.move(path, backup / str(number))
    # An empty folder would still import, as a namespace package.
    sites = site_folders()
    folders = {parent for path in paths for parent in Path(path).parents if sites & {*parent.parents}}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            folder.rmdir()


def _prefix() -> Path:
    # Resolved, like the packages' paths: on Windows a junction or a mapped drive has no relative path to its target.
    return Path(sys.prefix).resolve()


def _owned(but: Collection[str] = ()) -> set[str]:
    others = (found for name, found in distributions.installed().items() if name not in but)
    return {file for found in others for file in found.files()}


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""
