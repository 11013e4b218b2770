"""Child processes: never through a shell, never able to prompt, never raising."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from .self_test_process import describe_exit

# ComfyUI's portable Python is started with -s, and its children must see the same packages.
PYTHON = (sys.executable, "-s") if sys.flags.no_user_site else (sys.executable,)


def run(
    command: Sequence[str], timeout: float | None = None, show_progress: bool = False
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr if show_progress and sys.stderr.isatty() else subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 124, "", f"no answer within {timeout:.0f} s")
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def answer(done: subprocess.CompletedProcess[str]) -> dict[str, Any] | None:
    """The JSON object on a child's last line; None if it crashed, even after printing one."""
    try:
        found = json.loads(done.stdout.strip().rpartition("\n")[2])
    except ValueError:
        return None
    return found if done.returncode == 0 and isinstance(found, dict) else None


def crash(done: subprocess.CompletedProcess[str]) -> str:
    return f"the process ended with {describe_exit(done.returncode, done.stderr)}"
