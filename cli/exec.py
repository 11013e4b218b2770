"""`attnswitch exec`: runs a script in this process, so that its arguments, signals and exit code stay its own."""

import argparse
import atexit
import builtins
import contextlib
import dataclasses
import os
import pkgutil
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NoReturn

from ..installer import commands
from ..patcher import files, settings
from ..patcher.errors import AttnSwitchError, InputError
from ..patcher.hosts import functions
from ..patcher.hosts.script import route_process
from ..patcher.report import Report
from ..patcher.shims.import_hook import ImportHook
from . import outputs, spawned
from .options import exact_parts, unused_option_notes

_EXIT_AT_ONCE = os._exit
_NOTHING_REACHED = (
    "The script made no call to torch's SDPA, flash_attn, xformers or sageattention in this process. "
    "If it starts another Python to do the work, give that script to `attnswitch exec`."
)


class _Script:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.pid, self.finished = options, os.getpid(), False
        self.failed = self.exited_badly = False  # by an exception; by that or an exit code
        self.arguments = options.script[1:] if options.script[:1] == ["--"] else options.script
        if not self.arguments:
            raise InputError("No script was given. Run `attnswitch exec script.py` or `attnswitch exec -m module`.")
        if not options.as_module and not os.path.exists(self.arguments[0]):
            raise InputError(f"There is no script {self.arguments[0]}. Give its path, with no `python` before it.")
        self.report_file, self.plan_file = _own_file(options.report), _own_file(options.save_plan)
        inputs = {"the script itself": self.arguments[0], "--plan": options.plan}
        outputs.prepare({"--report": self.report_file, "--save-plan": self.plan_file}, inputs)
        chosen = options.backend, options.precision, options.plan, options.strict
        self.router = route_process(settings.parse(*chosen, error_budget=options.error_budget, **exact_parts(options)))
        for note in unused_option_notes(options):
            self.router.note(note)
        self.hook = ImportHook(self.router, options.without)

    def __call__(self) -> int:
        self.hook.install()
        spawned.route_children(self.router.settings, self.options.without)
        atexit.register(self.finish)  # which waits for the script's threads, such as a web server's
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminate)
        os._exit = self._exit  # type: ignore[assignment]
        try:
            _run_as_main(self.arguments, self.options.as_module)
        except SystemExit as stop:
            self.exited_badly = stop.code not in (None, 0)
            raise
        except Exception as error:
            self.failed = self.exited_badly = True
            # Wan's code asserts that it is on CUDA. A part that a shim lacks is named in the error.
            names_one = any(name in str(error) for name in self.hook.shimmed)
            if names_one or (self.hook.shimmed and isinstance(error, AssertionError)):
                self.router.note(_advice(self.hook.shimmed))
            if _asserted_cuda(error):
                self.router.note(_advice_on_assertions())
            raise
        return 0

    def _exit(self, status: int) -> NoReturn:
        """Takes the place of `os._exit`, with which some web UIs answer Ctrl+C."""
        try:
            self.finish()
        finally:
            _EXIT_AT_ONCE(status)

    def _terminate(self, number: int, frame: object) -> None:
        try:
            self.finish()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def finish(self) -> None:
        """Prints the report and writes the files, once, and not in a forked worker."""
        if self.finished or os.getpid() != self.pid:
            return
        self.finished = True
        report = self._report()
        _say(f"\nattnswitch{f' (rank {_rank()})' if _rank() else ''}: {report}")
        _write(self.report_file, lambda path: files.write_json(path, report.to_dict()))
        if self.plan_file and self.plan_file.is_file() and (self.exited_badly or not report.calls):
            why = "failed" if report.calls else "made no attention call"
            _say(f"{self.plan_file} stays as it was, because the script {why}.")
        else:
            _write(self.plan_file, self.router.plan.save)

    def _report(self) -> Report:
        report, direct = self.router.report(), functions.report()  # a script may call attnswitch itself
        report.calls += direct.calls
        report.notes += direct.notes
        if not (report.calls or report.notes or self.failed):
            report.notes.append(_NOTHING_REACHED)
        return report


class _ScriptLoader(SourceFileLoader):
    """Neither reads nor writes __pycache__, as `python script.py` does not."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _run_as_main(arguments: list[str], as_module: bool) -> None:
    """Runs a script, folder, archive or module as `python` does.

    runpy's public functions take `__main__` away when the last line has run. The script's threads and exit handlers
    still need it, to pickle its classes or to spawn a process.
    """
    name, sys.argv = arguments[0], list(arguments)
    path, main = os.path.abspath(name), ModuleType("__main__")
    sys.modules["__main__"] = main
    has_folder = not getattr(sys.flags, "safe_path", sys.flags.isolated)  # whether sys.path starts with attnswitch's
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what the interpreter itself calls
    if as_module:
        if has_folder:
            sys.path[0] = os.getcwd()
        run_module(name)
    elif pkgutil.get_importer(path):
        sys.path[:] = [path, *(sys.path[1:] if has_folder else sys.path)]
        run_module("__main__", alter_argv=False)
    else:
        if has_folder:
            sys.path[0] = str(Path(name).resolve().parent)
        loader = (SourcelessFileLoader if path.endswith(".pyc") else _ScriptLoader)("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
        loader.exec_module(main)


def _rank() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _own_file(name: str | None) -> Path | None:
    """The file that this rank writes: each after 0 gets its own."""
    if name is None:
        return None
    path = Path(name).absolute()  # the script may change the working folder
    return path.parent / f"{path.stem}.rank{rank}{path.suffix}" if (rank := _rank()) else path


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the script may have closed it
        print(text, file=sys.stderr, flush=True)


def _write(path: Path | None, write: Callable[[Path], object]) -> None:
    try:
        if path is not None:
            write(path)
    except OSError as error:
        _say(f"error: Cannot write {path}: {error.strerror}. Choose another place.")
    except AttnSwitchError as error:
        _say(f"error: {error}")


def _advice(packages: list[str]) -> str:
    flags = " or ".join(f"`--without {name}`" for name in packages)
    return (
        f"The script failed with attnswitch's shims for {', '.join(packages)}. Some scripts assume an NVIDIA GPU, "
        f"or a part that the shim lacks, once such a package imports. If it runs without them, add {flags}."
    )


def _asserted_cuda(error: Exception) -> bool:
    """Whether the script stopped at an `assert` statement about CUDA, which `python -O` leaves out."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return isinstance(error, AssertionError) and line.startswith("assert") and "cuda" in line


def _advice_on_assertions() -> str:
    here = commands.here()
    command = dataclasses.replace(here, python=(*here.python, "-O")).attnswitch("exec")
    return f"The script asserts that it is on an NVIDIA GPU. To skip all its assertions, start it with `{command}`."


def main(options: argparse.Namespace) -> Callable[[], int]:
    """Checks the options, and returns the function that runs the script."""
    return _Script(options)
