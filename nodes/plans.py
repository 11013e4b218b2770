"""Plans in ComfyUI's own folders."""

import os
import weakref
from pathlib import Path

import folder_paths
from comfy_execution.utils import get_executing_context

from ..patcher.errors import InputError
from ..patcher.plan import Plan
from ..patcher.routing.router import Router

vae_routers: "weakref.WeakSet[Router]" = weakref.WeakSet()  # of the AttnSwitch VAE nodes in ComfyUI's cache
_saved: list[tuple[str | None, Path, Plan]] = []  # by the latest prompt that saved any


def find(name: str) -> str | None:
    name = os.path.expanduser(name.strip().strip('"'))  # Explorer's "Copy as path" adds quotes
    if not name:
        return None
    for folder in (folder_paths.get_input_directory(), folder_paths.get_output_directory()):
        if os.path.isfile(path := os.path.join(folder, name)):
            return path
    raise InputError(
        f"There is no plan {name!r}. Give a full path or a file in ComfyUI's input or output folder, "
        "or leave the box empty."
    )


def stamp(name: str) -> str:
    """Changes when the file does, so that ComfyUI reads it again."""
    try:
        return str(os.stat(path).st_mtime_ns) if (path := find(name)) else ""
    except InputError:
        return "missing"  # running the node says so


def _prompt() -> str | None:
    return getattr(get_executing_context(), "prompt_id", None)


def save(model_plan: Plan, prefix: str = "attnswitch_plan") -> str:
    """Writes the model's choices and the VAEs' to a new file in the output folder, and gives its name."""
    plan = model_plan.merged(*(router.plan for router in list(vae_routers)))
    output = folder_paths.get_output_directory()
    folder, stem, counter, *_ = folder_paths.get_save_image_path(prefix, output)
    path = Path(folder) / f"{stem}_{counter:05}_.json"
    plan.save(path)
    _saved[:] = [*(entry for entry in _saved if entry[0] == _prompt()), (_prompt(), path, plan)]
    return path.name


def add_to_saved(router: Router) -> list[str]:
    """A VAE decodes after the report has saved its plan, so it adds its choices then. Gives lines for the console."""
    lines = []
    for index, (prompt, path, plan) in enumerate(_saved):
        if prompt == _prompt() and (fuller := plan.merged(router.plan)).choices != plan.choices:
            _saved[index] = prompt, path, fuller
            try:
                fuller.save(path)
                lines.append(f"added to the plan {path.name}")
            except InputError as error:  # the picture matters more
                lines.append(str(error))
    return lines
