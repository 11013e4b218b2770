"""Keeps model loading inside one folder."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from ..measure.loading import INDEXES, MODULAR_INDEX, is_checkpoint
from ..patcher.errors import InputError


def _inside(path: Path, root: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(root)


def _files(folder: Path, root: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for path in folder.iterdir():
        if not _inside(path, root):
            raise InputError(f"{path.name} is a link that leaves the models folder. Put the real file there.")
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _files(path, root, seen)


def _leads_away(path: Path, root: Path) -> bool:
    """Whether this file would make diffusers or transformers read from somewhere else."""
    if path.name == "adapter_config.json":  # it names a base model
        return True
    if not path.name.endswith(("config.json", "index.json")):
        return False
    settings = json.loads(path.read_bytes())
    if path.name == "model_index.json":
        import diffusers

        kind = getattr(diffusers, str(settings.get("_class_name")), None)
        return getattr(kind, "_load_connected_pipes", False) and path.with_name("README.md").exists()  # has hub ids
    if path.name == MODULAR_INDEX:
        specs = (part[2] for part in settings.values() if isinstance(part, list) and part[2:])
        return not all(_inside(path.parent / (spec.get("subfolder") or ""), root) for spec in specs)
    named = [value for key, value in settings.items() if key.endswith(("_file", "_weights"))]
    names = {name for name in (*named, *settings.get("weight_map", {}).values()) if isinstance(name, str)}
    places = [base / name for name in names for base in (path.parent, Path.cwd())]
    return any(os.path.exists(place) and not _inside(place, root) for place in places)


def confined(name: str, root: Path) -> Path:
    """The model that `name` means under `root`, which is resolved. Hub ids mean folders like any other name."""
    name = name.strip().strip('"')
    path = Path(os.path.normpath(root / name))
    # The text is judged first, as merely looking at a Windows network path contacts its host.
    # One message for all, so that it does not tell which files exist elsewhere.
    if not (name and path.is_relative_to(root) and os.path.exists(path) and _inside(path, root)):
        raise InputError(f"There is no {name!r} in the models folder. Give the name of something that is in it.")
    try:
        for file in _files(path, root, set()) if path.is_dir() else ():
            if _leads_away(file, root):
                raise InputError(f"{file.name} in {name} refers to files elsewhere. Save the model whole.")
    except InputError:
        raise
    except (OSError, ValueError, AttributeError, RecursionError):
        raise InputError(f"{name} has a settings file that cannot be read. Copy the model again.") from None
    return path


def _is_whole_model(path: Path) -> bool:
    try:
        return path.is_dir() or is_checkpoint(path)
    except (OSError, SafetensorError):
        return False


def models_in(root: Path) -> list[str]:
    """Diffusers folders, then full checkpoints, as names for `confined`. LoRAs and single parts are left out."""
    found = []
    for folder, subfolders, files in os.walk(root):
        if set(INDEXES) & set(files):
            found.append(Path(folder))
            subfolders.clear()
        else:
            found += [Path(folder, file) for file in files if file.endswith(".safetensors")]
    whole = [path for path in found if _inside(path, root) and _is_whole_model(path)]
    return [path.relative_to(root).as_posix() for path in sorted(whole, key=lambda path: (path.is_file(), path))]
