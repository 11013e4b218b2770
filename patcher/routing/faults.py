"""Tells a kernel's errors from those of attnswitch's own code around it."""

import logging
import traceback
from pathlib import Path

from ..errors import first_line
from ..execution.offers import Route

_log = logging.getLogger("attnswitch")
_PACKAGE = Path(__file__).parents[1]
OURS = "attnswitch's own code raised"
# A GPU reports a kernel's fault at some later call, and the check is what finds a result of the wrong shape.
_DELAYED = ("CUDA error", "HIP error", "the kernel returned")


def explain(error: Exception, route: Route) -> str:
    """Why a route that raised is dropped. An error from our own code also goes to the log, with its traceback."""
    frames = list(traceback.walk_tb(error.__traceback__))
    kernels = {_code_of(member) for member in vars(route.backend).values() if callable(member)}
    # A kernel's backward pass is called by autograd, and leaves no frame if it is compiled code.
    inside = any(f.f_code in kernels or f.f_globals.get("__name__") == "torch.autograd" for f, _ in frames)
    own = [(Path(f.f_code.co_filename), line) for f, line in frames]
    own = [(path, line) for path, line in own if path.is_relative_to(_PACKAGE)]
    if inside or not own or any(text in str(error) for text in _DELAYED):
        _log.debug("attnswitch: %s raised", route.name, exc_info=error)
        return f"it raised {first_line(error)}"
    _log.error("attnswitch: %s this, around %s. Please report it.", OURS, route.name, exc_info=error)
    path, line = own[-1]
    return f"{OURS} {first_line(error)} at {path.name}:{line}; the log has the traceback"


def _code_of(function: object) -> object:
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
