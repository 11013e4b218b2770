"""Runs self-tests in a child process, which a bad kernel is free to crash.

Standard library only: the installer uses it where torch is absent or broken.

The child is `self_test.main()`. Its arguments are backend names, separated by commas, and perhaps a device. It prints
the line `started` once torch is loaded and the device works, then one line of JSON for each backend.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

STARTED = "started"

_ROOT = Path(__file__).resolve().parents[1]
# Loads this very copy: as a node pack it is not on the path, and its folder can have any name.
_BOOT = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("attnswitch", sys.argv.pop(1))
sys.modules["attnswitch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["attnswitch"])
from attnswitch.patcher.checks.self_test import main
main()
"""


def run_self_tests(
    names: Sequence[str], device: str | None = None, python: str = sys.executable, *, seconds_each: float = 300
) -> list[dict[str, Any]]:
    """Prove the backends one after another in one process, and return a verdict for each, in order.

    A verdict has `backend`, `status`, `detail` and `speedup`. The status is "working", "refused", "broken" (a crash
    too), or "unknown" where the child timed out or never started, which says nothing about the kernel. After a crash,
    the remaining backends get a new process.
    """
    verdicts: list[dict[str, Any]] = []
    while waiting := names[len(verdicts) :]:
        verdicts += _run_once(waiting, device, python, seconds_each)
    return verdicts


def describe_exit(code: int, stderr: str) -> str:
    """How a process ended, with its last words: "exit code 1: ImportError: ..."."""
    last_words = stderr.strip().rpartition("\n")[2][:300]
    return (f"signal {-code}" if code < 0 else f"exit code {code}") + (f": {last_words}" if last_words else "")


def _run_once(names: Sequence[str], device: str | None, python: str, seconds_each: float) -> list[dict[str, Any]]:
    """Return verdicts for as many of the first names as one process can be trusted for, and at least one."""
    # ComfyUI's portable Python is started with -s, and its child must see the same packages.
    flags = ["-s"] if sys.flags.no_user_site else []
    command = [python, *flags, "-u", "-c", _BOOT, str(_ROOT / "__init__.py")]
    try:
        done = subprocess.run(
            [*command, ",".join(names), *filter(None, [device])],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds_each * len(names),
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        )
    except OSError as error:
        return [_verdict(name, "unknown", f"its self-test could not start ({error})") for name in names]
    except subprocess.TimeoutExpired as error:
        found = list(_read_verdicts(names, _lines(error.stdout)))
        late = f"its self-test did not finish within {error.timeout:.0f} s"
        return found or [_verdict(names[0], "unknown", late)]

    lines = _lines(done.stdout)
    found = list(_read_verdicts(names, lines))
    ending = describe_exit(done.returncode, "\n".join(_lines(done.stderr)))
    if not found and STARTED not in lines:
        return [_verdict(name, "unknown", f"its self-test could not start ({ending})") for name in names]
    if found and (done.returncode == 0 or any(verdict["status"] == "broken" for verdict in found)):
        return found
    if len(found) == len(names) > 1:  # it crashed on the way out, and any of them may be the cause
        return [_run_once([name], device, python, seconds_each)[0] for name in names]
    found = found[: len(names) - 1]
    return [*found, _verdict(names[len(found)], "broken", f"it ended its process with {ending}")]


def _read_verdicts(names: Sequence[str], lines: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the child's verdicts, passing over whatever the libraries print."""
    printed = {}
    for line in lines:
        with suppress(ValueError, TypeError, KeyError):
            said = json.loads(line)
            printed[said["backend"]] = _verdict(
                said["backend"], said["status"], said.get("detail", ""), said.get("speedup")
            )
    after_broken = False
    for name in names:
        # A broken kernel can take the CUDA context with it, so a later failure may not be the later kernel's.
        if name not in printed or (after_broken and printed[name]["status"] != "working"):
            return
        after_broken |= printed[name]["status"] == "broken"
        yield printed[name]


def _lines(output: bytes | None) -> list[str]:
    return (output or b"").decode("utf-8", "replace").splitlines()


def _verdict(backend: str, status: str, detail: str, speedup: float | None = None) -> dict[str, Any]:
    return {"backend": backend, "status": status, "detail": detail, "speedup": speedup}
