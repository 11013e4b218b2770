"""Says why a model could not be loaded, and what to do about it."""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from ..patcher.errors import InputError, first_line, is_out_of_memory

PICKLES = (".ckpt", ".pt", ".pth", ".bin", ".pkl")
_UNREACHABLE = {"LocalEntryNotFoundError", "OfflineModeIsEnabled", "ConnectError", "ConnectionError"}
WHAT_TO_GIVE = "Give a hub id such as google/ddpm-cifar10-32, a diffusers folder or a .safetensors checkpoint."


def not_loaded(path: Path, what: str, error: Exception) -> InputError:
    """For a file that was to be one part of a model."""
    if isinstance(error, InputError):
        return error
    if is_out_of_memory(error):
        return InputError(f"Cannot load {path.name}: out of memory. Close other programs, or try a smaller file.")
    return InputError(f"Cannot load {path.name} as this model's {what} ({first_line(error)}). Check that it is for it.")


def lacks_weights(error: Exception) -> bool:
    """Whether diffusers or transformers found no safetensors file under the name that it looked for."""
    return bool(re.search(r"no file named \S+\.safetensors|necessary `safetensors`|no such modeling files", str(error)))


def _causes(error: BaseException | None) -> Iterator[str]:
    """diffusers rewords the hub's errors, and only the originals tell a gated model from a missing one."""
    while error is not None:
        yield type(error).__name__
        error = error.__cause__ or error.__context__


def is_gated(error: Exception) -> bool:
    return "GatedRepoError" in _causes(error)


def _log_in() -> str:
    program = shutil.which("hf", path=sysconfig.get_path("scripts"))
    if not program:
        return "log in by setting HF_TOKEN to a token of your account"
    quote = '"' if " " in program else ""
    return f"log in with `{quote}{program}{quote} auth login`"


def _not_a_pipeline(source: str) -> str:
    names = [file.name for file in Path(source).glob("*.safetensors")] if os.path.isdir(source) else []
    return f"{source} has no model_index.json, so it is a LoRA, one part of a model or a folder of other models. " + (
        "Give a whole diffusers model, or a full checkpoint's own file." if names else WHAT_TO_GIVE
    )


def explain(source: str, error: Exception) -> str:
    text = str(error)
    if is_out_of_memory(error):
        return f"Cannot load {source}: out of memory. Close other programs, or try a smaller model."
    if is_gated(error):
        return f"{source} is gated. Accept its licence at https://huggingface.co/{source}, then {_log_in()}."
    if "RepositoryNotFoundError" in _causes(error):
        return f"There is no folder or public model named {source}. Check the name. If it is private, {_log_in()}."
    if not os.path.isdir(source) and _UNREACHABLE.intersection(_causes(error)):
        return f"{source} could not be downloaded, as huggingface.co did not answer. Go online, or give a local folder."
    if re.search(r"file named model_index\.json", text):
        return _not_a_pipeline(source)
    if lacks_weights(error):
        files = Path(source).glob("**/*") if os.path.isdir(source) else map(Path, re.findall(r"'(\S+)'", text))
        if any(file.suffix in PICKLES for file in files):
            return (
                f"Cannot load {source}: some of its weights exist only as pickles (.bin), which can run code. "
                "Use the model's .safetensors version."
            )
        return f"Cannot load {source}: some of its weights are missing ({first_line(error)}). Download it again."
    return f"Cannot load {source} ({first_line(error)}). {WHAT_TO_GIVE}"
