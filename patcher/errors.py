"""The errors that attnswitch raises, and how a kernel's own errors are told apart."""

import torch

from ..installer import commands


class AttnSwitchError(Exception):
    """An error whose message names the cause and the remedy."""


class InputError(AttnSwitchError, ValueError):
    """The caller's tensors, options or files cannot be used."""


class Unsupported(InputError, NotImplementedError):
    """An argument that has a meaning elsewhere, and that would be wrong to ignore."""


class BackendUnavailable(AttnSwitchError, RuntimeError):
    """No backend that is allowed here can run the call."""


# Plain Exceptions that steer control flow: ComfyUI's cancel, gradient checkpointing's early stop, our cancel.
_SIGNALS = ("InterruptProcessingException", "_StopRecomputationError", "Cancelled")
# After these CUDA errors the context is lost, so another kernel would only fail more obscurely.
_FATAL = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "device-side assert",
    "launch failure",
    "launch timed out",
    "hardware stack error",
    "invalid program counter",
)
_SHORTAGES = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "busy or unavailable")


def command(*arguments: str) -> str:
    """An attnswitch command to put in advice, spelled for the interpreter that is running."""
    return f"`{commands.here().attnswitch(*arguments)}`"


def must_propagate(error: Exception) -> bool:
    return type(error).__name__ in _SIGNALS or any(text in str(error) for text in _FATAL)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _SHORTAGES)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
