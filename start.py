"""Sets up .venv here, once, and runs attnswitch in it: `python start.py ui`, `... run MODEL`, `... test`."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TESTED_TORCH = "torch==2.13.0"
ITS_TRITON = "triton==3.7.1; platform_system == 'Linux'"  # the tests run our kernel in its interpreter


def set_up(extra: str) -> None:
    stamp = HOME / f"{extra}.stamp"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.is_file() and stamp.read_text() == wanted:
        return
    print(f"Setting up {HOME}. This takes a few minutes, once.", file=sys.stderr, flush=True)
    venv.create(HOME, with_pip=True)
    pins = [TESTED_TORCH, *[ITS_TRITON] * (extra == "test")]
    if shutil.which("nvidia-smi") or shutil.which("rocm_agent_enumerator"):
        # Only install.py knows which torch the card needs. A kernel that it cannot get is no reason to stop.
        subprocess.run([PYTHON, ROOT / "install.py"], stdout=sys.stderr)
        subprocess.run([PYTHON, "-c", "import torch"], check=True)
        pins = []
    subprocess.run(
        [PYTHON, "-m", "pip", "install", *pins, "-e", f".[{extra}]"], cwd=ROOT, stdout=sys.stderr, check=True
    )
    stamp.write_text(wanted)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("error: attnswitch needs Python 3.10 or newer.")
    testing = arguments[0] == "test"
    try:
        set_up("test" if testing else "app")
    except (subprocess.CalledProcessError, OSError) as error:
        sys.exit(f"error: the set-up failed ({error}). Mend the cause shown above and run this again.")
    if testing:
        return subprocess.call([PYTHON, "-m", "pytest", "-n", "2", "--dist", "loadgroup", *arguments[1:]], cwd=ROOT)
    return subprocess.call([PYTHON, "-m", "attnswitch", *arguments])


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:] or ["ui"]))
    except KeyboardInterrupt:
        sys.exit(130)
