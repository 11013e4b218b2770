"""install.py's command line."""

import argparse
import io
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from . import apply, builds, commands, ledger, plan, table, torch_build, transaction
from .apply import StepResult
from .machine import Machine, detect, load
from .package_manager import InstallError, Sources


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"install.py: {message}\n")


def parser() -> argparse.ArgumentParser:
    found = _Parser(
        prog="install.py",
        allow_abbrev=False,
        description="Install the attention kernels that match this Python's torch and GPU, and test them. "
        "A kernel that fails is rolled back. torch is changed only on request.",
    )
    add = found.add_argument
    add("backends", nargs="*", metavar="BACKEND", help=f"just these, of {', '.join(table.PACKAGES)}")
    add("--fast", action="store_true", help="also the quantised kernels, SageAttention and comfy-kitchen")
    add("--trust", action="append", default=[], choices=table.PUBLISHERS, help="allow this publisher's builds")
    add("--wheel", action="append", default=[], metavar="URL_OR_FILE", help="install and test your own wheel")
    add("--replace-torch", action="store_true", help="replace a torch that is broken or cannot use the GPU")
    add("--uninstall", action="store_true", help="remove what install.py added, and restore what it replaced")
    add("--dry-run", action="store_true", help="print the plan and change nothing")
    add("--json", action="store_true", help="print the plan as JSON and change nothing")
    add("--machine", type=Path, metavar="FILE", help="plan for the output of attnswitch's `doctor --json`")
    add("--pytorch-mirror", type=_url, default=table.PYTORCH, metavar="URL", help="in place of %(default)s")
    add("--github-mirror", type=_url, default=table.GITHUB, metavar="URL", help="in place of %(default)s")
    add("--default-index", action="store_true", help="use pip's own index in place of PyTorch's or AMD's")
    add("--verbose", action="store_true", help="also print all that pip or uv says")
    return found


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page cannot spell every path
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    arguments = parser()
    options = arguments.parse_intermixed_args(argv)
    logging.basicConfig(level=logging.INFO if options.verbose else logging.WARNING, format="%(message)s")
    try:
        request = _request(options)
        described = load(options.machine) if options.machine else None
    except ValueError as error:
        arguments.error(str(error))
    sources = Sources(None if options.default_index else options.pytorch_mirror, options.github_mirror)
    only_plan = options.dry_run or options.json or described is not None
    # ComfyUI-Manager takes any other exit code than 0 to mean that the node pack is unusable.
    unattended = not argv and not sys.stdout.isatty()
    try:
        if options.uninstall:
            return _uninstall(only_plan, options.json)
        if only_plan:
            return _show_plan(described or detect(), request, sources, options.json, local=described is None)
        usable, complete = _install(request, sources)
        return 0 if usable and (complete or unattended) else 1
    except (InstallError, OSError) as error:
        print(f"install.py: {error}", file=sys.stderr)
        return 0 if unattended and torch_build.is_usable(detect()) else 1
    except KeyboardInterrupt:
        print("install.py: interrupted; run it again to finish", file=sys.stderr)
        return 130


def _request(options: argparse.Namespace) -> plan.Request:
    for name in options.backends:
        if name not in table.PACKAGES:
            raise ValueError(f"There is no package {name!r}. Choose from {', '.join(table.PACKAGES)}.")
    wheels = dict(map(builds.from_wheel, options.wheel))
    if len(wheels) < len(options.wheel):
        raise ValueError("Two wheels are for the same backend. Give one.")
    request = plan.Request(
        tuple(options.backends), wheels, options.fast, tuple(options.trust), replace_torch=options.replace_torch
    )
    if options.uninstall and (request != plan.Request() or options.machine):
        raise ValueError("--uninstall removes all that was added here. Give it alone, or with --dry-run.")
    return request


def _url(text: str) -> str:
    if urlsplit(text).scheme not in ("http", "https", "file"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL; start it with https:// or file://")
    return text


def _install(request: plan.Request, sources: Sources) -> tuple[bool, bool]:
    """Whether attnswitch can run, and whether all that was planned or asked for is in place."""
    if ledger.Ledger.read().pending:
        with ledger.locked() as book:
            _repair(book)
    machine = detect()
    print(_summary(machine))
    steps = plan.steps(machine, request)
    if any(step.action in ("install", "check") for step in steps):
        with ledger.locked() as book:
            installer = apply.Installer(machine, request, sources, book)
            outcomes = list(_printed(installer.run()))
        machine = installer.machine
    else:
        outcomes = list(_printed(map(apply.without_acting, steps)))
    asked = request.named | ({"torch"} if request.replace_torch else set())
    missed = any(
        status in ("failed", "rolled back", "broken") or (status in ("skipped", "advice") and name in asked)
        for name, status, _ in outcomes
    )
    usable = torch_build.is_usable(machine)
    print("attnswitch is ready to use." if usable else "attnswitch cannot run until torch does.")
    return usable, not missed


def _uninstall(only_plan: bool, as_json: bool) -> int:
    book = ledger.Ledger.read()
    if as_json:
        rows = apply.uninstall(book, dry_run=True)
        print(json.dumps({"steps": [{"name": n, "action": a, "reason": r} for n, a, r in rows]}, indent=2))
        return 0
    if only_plan or not (book.added or book.pending):
        outcomes = list(_printed(apply.uninstall(book, dry_run=True)))
    else:
        with ledger.locked() as book:
            _repair(book)
            outcomes = list(_printed(apply.uninstall(book, dry_run=False)))
    if not outcomes:
        print("install.py has added nothing to this environment.")
    return 0


def _repair(book: ledger.Ledger) -> None:
    if book.pending:
        _print_row(book.pending["name"], "repaired", transaction.repair(book))


def _show_plan(machine: Machine, request: plan.Request, sources: Sources, as_json: bool, local: bool) -> int:
    rows: list[dict[str, Any]] = []
    if local and (pending := ledger.Ledger.read().pending):
        rows.append({"name": pending["name"], "action": "repair", "reason": "an earlier run was interrupted"})
    there = None if local else commands.elsewhere(machine.system, machine.environment, machine.has_pip)
    for step in plan.steps(machine, request, there):
        rows.append({"name": step.name, "action": step.action, "reason": step.reason})
        if step.action == "install":
            rows[-1]["pip_arguments"] = sources.arguments(step.requirements, step.index)
        if step.advice:
            rows.append({"name": step.name, "action": "advise", "reason": step.advice.rstrip(".")})
    if as_json:
        print(json.dumps({"machine": machine.to_dict(), "steps": rows}, indent=2))
        return 0
    print(_summary(machine))
    for row in rows:
        _print_row(row["name"], row["action"], row["reason"])
        if "pip_arguments" in row:
            _print_row("", "", " ".join(row["pip_arguments"]))
    print("Nothing was changed.")
    return 0


def _summary(machine: Machine) -> str:
    glibc = f", glibc {machine.glibc}" if machine.glibc else ""
    cards = ", ".join(map(str, machine.gpus)) or ("Apple GPU" if machine.system == "Darwin" else "no GPU")
    driver = f", driver {machine.driver}" if machine.driver else ""
    python = f"Python {machine.python} ({machine.environment})"
    return f"{machine.system} {machine.architecture}{glibc}; {python}; {cards}{driver}"


def _printed(outcomes: Iterator[StepResult]) -> Iterator[StepResult]:
    for outcome in outcomes:
        _print_row(*outcome)
        yield outcome


def _print_row(name: str, status: str, detail: str) -> None:
    print(f"  {name:<10} {status:<11} {detail}")
