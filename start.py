"""Sets up .venv here, once, and runs attnswitch in it: `python start.py ui`, `... run MODEL`, `... test`."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# torch 2.13's Windows wheel holds a path of 167 characters, which does not fit under most folders.
PLAIN_TORCH = ["torch==2.13.0; platform_system != 'Windows'", "torch==2.14.1; platform_system == 'Windows'"]
ITS_TRITON = "triton==3.7.1; platform_system == 'Linux'"  # the tests run our kernel in its interpreter
LEAST_PIP = "pip>=23.2.1"  # Python 3.10's own cannot install torch from PyTorch's index


def set_up(extra: str) -> None:
    stamp = HOME / f"{extra}.stamp"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.is_file() and stamp.read_text() == wanted:
        return
    print(f"Setting up {HOME}. This takes a few minutes, once.", file=sys.stderr, flush=True)
    create_environment()
    pip_install(LEAST_PIP)
    has_card = shutil.which("nvidia-smi") or shutil.which("rocm_agent_enumerator")
    pins = [] if has_card and install_for_card() else [*PLAIN_TORCH, *[ITS_TRITON] * (extra == "test")]
    pip_install(*pins, "-e", f".[{extra}]")
    stamp.write_text(wanted)


def create_environment() -> None:
    if can_import("pip"):
        return
    for interpreter in HOME.glob("bin/python*"):  # of a set-up that failed; venv would not replace it
        interpreter.unlink()
    # Linked, as `python -m venv` does: a copy of uv's or Homebrew's interpreter cannot find its library.
    venv.create(HOME, symlinks=os.name != "nt", with_pip=True)


def install_for_card() -> bool:
    """Install the torch that the card needs, and its kernels. False if the installer knows no torch for it."""
    installer = ROOT / "install.py"
    subprocess.run([PYTHON, installer], stdout=sys.stderr)  # a kernel that it cannot get is no reason to stop
    if can_import("torch"):
        return True
    plan = json.loads(subprocess.run([PYTHON, installer, "--json"], stdout=subprocess.PIPE, check=True).stdout)
    if plan["machine"]["torch"] or any(step["action"] == "install" for step in plan["steps"]):
        # Another torch would hide the fault, and on Windows would never use the card.
        raise OSError("there is no working torch for this card")
    print("Going on with pip's default torch, which may not use this card.", file=sys.stderr, flush=True)
    return False


def can_import(module: str) -> bool:
    command = [str(PYTHON), "-c", f"import {module}"]
    return PYTHON.exists() and subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0


def pip_install(*arguments: str) -> None:
    subprocess.run([PYTHON, "-m", "pip", "install", *arguments], cwd=ROOT, stdout=sys.stderr, check=True)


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
