"""start.py beside a card: a new environment, its own real pip, and wheels served on loopback."""

import ensurepip
import importlib.metadata
import platform
import shutil
import subprocess
import sys

import pytest
from installer_scratch import ROOT, Index, Scratch, torch_wheel, wheel, with_either

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the scratch machine is Linux on x86-64"
)

# In place of building attnswitch and fetching the app's packages.
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import shutil
def build_editable(folder, *_, **__):
    shutil.copy("attnswitch-1-py3-none-any.whl", folder)
    return "attnswitch-1-py3-none-any.whl"
"""
MAIN = "import sys, torch; print('running', *sys.argv[1:], 'on', torch.__version__)"


@pytest.fixture
def tool():
    return "uv"


@pytest.fixture
def clone(tmp_path, tool):
    with Index() as index:
        scratch = Scratch(tmp_path, index, tool)
        shutil.copy(ROOT / "start.py", scratch.clone)
        (scratch.clone / "pyproject.toml").write_text(PROJECT)
        (scratch.clone / "backend.py").write_text(BACKEND)
        built = wheel("attnswitch", "1", "", ["torch"], {"attnswitch/__main__.py": MAIN})
        (scratch.clone / "attnswitch-1-py3-none-any.whl").write_bytes(built)
        with (scratch.clone / "installer/table.py").open("a") as table:
            table.write(f"PYTORCH = '{index.url}/whl'\n")
        index.publish(wheel("setuptools", "80.0"))
        if ensurepip.version() < "23.2.1":
            index.publish(this_pip())
        yield scratch
        index.shutdown()


def this_pip():
    pip = importlib.metadata.distribution("pip")
    files = {str(file): file.read_text("utf-8") for file in pip.files if file.suffix in (".py", ".pem")}
    return wheel("pip", pip.version, files=files)


def start(scratch):
    command = [scratch.python, scratch.clone / "start.py", "doctor"]
    done = subprocess.run(command, env=scratch.env, cwd=scratch.bin, capture_output=True, encoding="utf-8")
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout + done.stderr


@with_either
def test_the_first_command_gets_the_torch_for_the_card_and_never_settles_for_another(tool, clone):
    clone.has_card()
    clone.index.publish(torch_wheel("2.13.0", None))
    code, said = start(clone)
    assert code == 1 and "no working torch for this card" in said
    assert (clone.clone / ".venv/setup.log").read_text() in said and "torch==2.14.1" in said
    assert "/simple/torch/" not in clone.index.asked

    clone.index.publish(torch_wheel("2.14.1+cu126", "12.6", requires=["setuptools>=77", "triton"]))
    clone.index.publish(wheel("triton", "3.8.0"))
    code, said = start(clone)
    assert code == 0 and "running doctor on 2.14.1+cu126" in said, said
    assert (clone.clone / ".venv/bin/python").is_symlink()
    assert len(said.splitlines()) <= 7 and "installed   torch==2.14.1" in said
    assert {"pip": "Collecting triton", "uv": "+ triton==3.8.0"}[tool] in (clone.clone / ".venv/setup.log").read_text()
    assert start(clone) == (0, "running doctor on 2.14.1+cu126\n")


def test_where_the_installer_knows_no_torch_it_goes_on_with_the_default_one(clone):
    clone.has_card("GTX 780, 470.256, 3072, 3.5")
    clone.index.publish(torch_wheel("2.13.0", None))
    (clone.clone / ".venv/bin").mkdir(parents=True)
    (clone.clone / ".venv/bin/python").write_text("#!/bin/sh\nexit 127\n")  # a copy that cannot find its library
    (clone.clone / ".venv/bin/python").chmod(0o755)
    code, said = start(clone)
    assert code == 0 and "no known build has code for the GTX 780" in said and "running doctor on 2.13.0" in said, said


def test_uv_looks_where_pips_settings_say(clone, tmp_path):
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels/torch-2.13.0+cpu-py3-none-any.whl").write_bytes(torch_wheel("2.13.0+cpu", None))
    clone.index.publish(torch_wheel("2.13.0", "13.0"))
    clone.has_tool("pip")
    clone.env["PIP_FIND_LINKS"] = str(tmp_path / "wheels")
    del clone.env["UV_DEFAULT_INDEX"]
    code, said = start(clone)
    assert code == 0 and "running doctor on 2.13.0+cpu" in said, said
    assert "+ torch==2.13.0+cpu" in (clone.clone / ".venv/setup.log").read_text()
    assert "/simple/torch/" in clone.index.asked
