"""Plans in ComfyUI's own folders."""

import os
from pathlib import Path

import folder_paths

from ..patcher.errors import InputError
from ..patcher.routing.plan import Plan


def find(name: str) -> str | None:
    name = os.path.expanduser(name.strip().strip('"'))  # Explorer's "Copy as path" adds quotes
    if not name:
        return None
    for folder in (folder_paths.get_input_directory(), folder_paths.get_output_directory()):
        if os.path.isfile(path := os.path.join(folder, name)):
            return path
    raise InputError(
        f"There is no plan {name!r}. Give a full path or a file in ComfyUI's input or output folder, "
        "or leave plan empty to tune here."
    )


def stamp(name: str) -> str:
    """Changes when the file does, so that ComfyUI reads it again."""
    try:
        return str(os.stat(path).st_mtime_ns) if (path := find(name)) else ""
    except InputError:
        return "missing"  # running the node says so


def save(plan: Plan) -> str:
    output = folder_paths.get_output_directory()
    folder, stem, counter, *_ = folder_paths.get_save_image_path("attnswitch_plan", output)
    path = Path(folder) / f"{stem}_{counter:05}_.json"
    plan.save(path)
    return path.name
