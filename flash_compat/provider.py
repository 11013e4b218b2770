"""The opt-in that makes `import flash_attn` work without flash-attn."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import logging
import sys

from .. import flash_compat
from ..patcher.errors import first_line

_MIRRORED_VERSION = "2.8.3"


def provide_flash_attn() -> bool:
    """Let `import flash_attn` give attnswitch's stand-in, unless the real one works. Returns whether it does.

    No distribution is registered, so transformers and diffusers still see that flash-attn is absent.
    """
    folders: list[str] = []
    try:
        found = importlib.import_module("flash_attn")
        if hasattr(found, "flash_attn_func"):
            return found.flash_attn_func is flash_compat.flash_attn_func
        folders = list(found.__path__)  # flash-attn 4 alone: flash_attn.cute has to stay importable
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "flash_attn"):
            logging.getLogger("attnswitch").warning(
                "attnswitch: flash-attn is installed but broken (%s), so it is stood in for.", first_line(error)
            )
    with contextlib.suppress(Exception):  # once it finds a flash_attn, xformers demands the compiled part too
        importlib.import_module("xformers.ops")
    spec = importlib.machinery.ModuleSpec("flash_attn", None, is_package=True)
    spec.submodule_search_locations = folders
    module = sys.modules["flash_attn"] = importlib.util.module_from_spec(spec)
    vars(module).update({name: getattr(flash_compat, name) for name in flash_compat.__all__})
    vars(module)["__version__"] = _MIRRORED_VERSION
    for name in ("bert_padding", "flash_attn_interface"):
        sys.modules[f"flash_attn.{name}"] = getattr(flash_compat, name)
    return True
