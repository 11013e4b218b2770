"""Carries `attnswitch exec` into the processes that a script starts with multiprocessing.

On Windows and macOS each such process imports the script afresh, and would stop at its `import flash_attn`.
"""

import atexit
import multiprocessing.spawn
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..patcher.hosts.script import route_process
from ..patcher.routing.router import Router
from ..patcher.settings import Settings
from ..patcher.shims.import_hook import ImportHook

_LOADER = str(Path(__file__).resolve().parents[1] / "__main__.py")


class _CallOnArrival:
    """Unpickling this makes the call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


def route_children(settings: Settings, without: list[str]) -> None:
    """Adds to the data that a spawned process unpickles before it imports the script."""
    original = multiprocessing.spawn.get_preparation_data
    steps = _CallOnArrival(runpy.run_path, _LOADER, None, "load"), _CallOnArrival(_start_child, settings, without)
    multiprocessing.spawn.get_preparation_data = lambda name: {**original(name), "attnswitch": steps}


def _start_child(settings: Settings, without: list[str]) -> None:
    router = route_process(settings)
    ImportHook(router, without).install()
    route_children(settings, without)
    atexit.register(_print_report, router)


def _print_report(router: Router) -> None:
    if (report := router.report()).calls:  # a data loader's worker has nothing to say
        print(f"\nattnswitch ({multiprocessing.current_process().name}): {report}", file=sys.stderr, flush=True)
