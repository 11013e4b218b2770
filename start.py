"""Sets up .venv here, once, and runs attnswitch in it: `python start.py ui`, `... run MODEL`, `... test`."""

import ast
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
LOG = HOME / "setup.log"
# torch 2.13's Windows wheel holds a path of 167 characters, which does not fit under most folders.
# A Python that these have no wheel for gets the newest torch.
PLAIN_TORCH = [
    "torch==2.13.0; platform_system != 'Windows' and python_version < '3.15'",
    "torch==2.14.1; platform_system == 'Windows' and python_version < '3.16'",
]
ITS_TRITON = "triton==3.7.1; platform_system == 'Linux' and python_version < '3.15'"  # for the kernel's tests
LEAST_PIP = "pip>=23.2.1"  # Python 3.10's own cannot install torch from PyTorch's index


def set_up(extra: str) -> None:
    stamp = HOME / f"{extra}.stamp"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.is_file() and stamp.read_text() == wanted:
        return
    HOME.mkdir(exist_ok=True)
    LOG.write_bytes(b"")
    say(f"Setting up {HOME}, once. The details go to {LOG.name} there.")
    install = create_environment()
    pins = [LEAST_PIP] if extra == "test" else []  # the tests call pip
    if install_for_card():
        say("Installing attnswitch and the packages that it uses.")
    else:
        pins += [*PLAIN_TORCH, ITS_TRITON] if extra == "test" else PLAIN_TORCH
        say("Installing torch, attnswitch and the packages that it uses.")
    logged(*install, *pins, "-e", f".[{extra}]")
    stamp.write_text(wanted)
    say("Ready.")


def create_environment() -> list[str | Path]:
    """Returns the command that installs into it: uv's, unless the environment has pip or there is no uv."""
    has_pip, uv = can_import("pip"), shutil.which("uv")
    if not (has_pip or (uv and can_import("sys"))):
        for interpreter in HOME.glob("bin/python*"):  # of a set-up that failed; venv would not replace it
            interpreter.unlink()
        # Linked, as `python -m venv` does: a copy of uv's or Homebrew's interpreter cannot find its library.
        venv.create(HOME, symlinks=os.name != "nt")
    if uv and not has_pip:
        lend_pips_sources()
        return [uv, "pip", "install", "--python", PYTHON]
    if not has_pip:
        logged(PYTHON, "-m", "ensurepip", "--default-pip")
    # Compiling every module takes longer than installing it, and a run imports few of them.
    pip: list[str | Path] = [PYTHON, "-m", "pip", "install", "--no-input", "--no-compile"]
    logged(*pip, LEAST_PIP)
    return pip


def lend_pips_sources() -> None:
    """uv does not read pip's settings, so it would miss the user's mirror or folder of wheels."""
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    for section in (":env:", "install", "global"):  # in pip's order of precedence
        for name, value in re.findall(rf"^{section}\.(index-url|find-links)=(.+)", listed, re.M):
            variable = "UV_DEFAULT_INDEX" if name == "index-url" else "UV_FIND_LINKS"
            os.environ.setdefault(variable, ",".join(ast.literal_eval(value).split()))


def install_for_card() -> bool:
    """Install the torch that the card needs, and its kernels. False without a card, or a torch that is known for it."""
    installer = ROOT / "install.py"
    asked = subprocess.run([PYTHON, installer, "--json"], stdout=subprocess.PIPE)
    if asked.returncode:
        raise OSError("install.py could not describe this machine")
    plan = json.loads(asked.stdout)
    machine = plan["machine"]
    if not (machine["gpus"] or machine["driver"]):
        return False
    torch = next(step for step in plan["steps"] if step["name"] == "torch")
    if not machine["torch"] and torch["action"] != "install":
        say(f"{torch['reason']}.\nGoing on with the default torch, which may not use this card.")
        return False
    cards = ", ".join(gpu["name"] for gpu in machine["gpus"])
    say(f"Installing torch and the kernels for the {cards or 'GPU'}. This can be several GB.")
    said = logged(PYTHON, installer, "--verbose", check=False)  # a kernel that it cannot get is no reason to stop
    if not can_import("torch"):  # another torch would hide the fault, and on Windows would never use the card
        raise OSError("there is no working torch for this card")
    for row in re.findall(r"^  \w+ +(?:installed|failed|rolled back|broken|advice) .*", said, re.M):
        say(row.rstrip())
    return True


def can_import(module: str) -> bool:
    command = [str(PYTHON), "-c", f"import {module}"]
    return PYTHON.exists() and subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0


def logged(*command: str | Path, check: bool = True) -> str:
    """Runs a command with its output in the log, and returns that output. A terminal shows the time so far."""
    environment, started = {**os.environ, "PYTHONIOENCODING": "utf-8"}, time.monotonic()
    with LOG.open("ab", buffering=0) as log:
        log.write(os.fsencode(f"$ {' '.join(map(str, command))}\n"))
        start = log.tell()
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log) as process:
            while sys.stderr.isatty() and process.poll() is None:
                say("  {}:{:02}".format(*divmod(int(time.monotonic() - started), 60)), end="\r")
                time.sleep(0.2)
    if sys.stderr.isatty():
        say(" " * 8, end="\r")
    if check and process.returncode:
        raise OSError(f"its last command ended with code {process.returncode}")
    return LOG.read_bytes()[start:].decode("utf-8", "replace")


def say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("error: attnswitch needs Python 3.10 or newer.")
    testing = arguments[0] == "test"
    try:
        set_up("test" if testing else "app")
    except OSError as error:
        if LOG.is_file():
            say(LOG.read_text("utf-8", "replace"))
        sys.exit(f"error: the set-up failed: {error}. Mend the cause shown above and run this again.")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the set-up compiles nothing, so each process would compile torch
    if testing:
        return subprocess.call([PYTHON, "-m", "pytest", "-n", "2", "--dist", "loadgroup", *arguments[1:]], cwd=ROOT)
    return subprocess.call([PYTHON, "-m", "attnswitch", *arguments])


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:] or ["ui"]))
    except KeyboardInterrupt:
        sys.exit(130)
