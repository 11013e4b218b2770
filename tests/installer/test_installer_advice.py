"""Advice can be followed: its commands run, for each way of installing attnswitch."""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import pytest
from attnswitch.installer import commands, main, plan, remedies
from attnswitch.installer.suggestions import suggest_kernel
from attnswitch.patcher.device import EXAMPLES
from installer_machines import described

ROOT = Path(__file__).parents[2]
ASK = "from attnswitch.installer.commands import here; print(here().install('--help')); print(here().attnswitch('-h'))"


def git(*arguments):
    listed = subprocess.run(["git", "ls-files", *arguments], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        pytest.skip("this copy is not a git clone")
    return set(listed.stdout.splitlines())


def copy_to(folder, left_out=()):
    for name in git() - set(left_out):
        if not name.startswith(("docs/", "example_workflows/")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def python_in(folder, code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.splitlines()


@pytest.mark.skipif(os.name == "nt", reason="the folder's name is for a POSIX shell")
@pytest.mark.parametrize("kind", ["clone", "wheel"])
def test_the_commands_run_in_a_shell_with_no_python_on_its_path(kind, tmp_path):
    folder = copy_to(tmp_path / "Ann's $HOME & é" / "attnswitch").parent
    environment = {"PATH": ""}
    if kind == "wheel":
        (folder / "attnswitch-0.1.0.dist-info").mkdir()
        environment["PYTHONPATH"] = str(folder)
    for command, usage in zip(python_in(folder, ASK), ("--replace-torch", "doctor"), strict=True):
        assert shlex.split(command)[0] == sys.executable and (" -m " in command) == (kind == "wheel")
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and usage in done.stdout, done.stderr


def test_windows_commands_quote_spaces_and_what_cmd_would_take_for_its_own():
    there = commands.Commands((r"C:\My AI\python.exe", "-s"), PureWindowsPath(r"C:\R&D\attnswitch"), windows=True)
    assert there.install("flash2") == r'"C:\My AI\python.exe" -s "C:\R&D\attnswitch\install.py" flash2'
    assert there.pip_install("torch>=2.5").endswith('-m pip install "torch>=2.5"')
    assert (
        dataclasses.replace(there, has_pip=False).pip_install("x") == r'uv pip install --python "C:\My AI\python.exe" x'
    )


def breaks_a_registry_rule(file):
    source = file.read_text(encoding="utf-8")
    starts_processes = re.search(r"subprocess\.(run|call|check_\w+|Popen)\(|child\.run\(|os\.(system|popen)", source)
    names_pip = re.search(r"""["'](ensure)?pip["' ]""", source)
    return (starts_processes and names_pip) or re.search(r"(?<![\w.])(eval|exec)\(", source)


def test_the_registry_pack_cannot_run_pip_and_advises_a_command_that_exists(tmp_path):
    pack = copy_to(tmp_path / "attnswitch", git("--cached", "--ignored", "--exclude-from=.comfyignore"))
    assert breaks_a_registry_rule(ROOT / "installer/package_manager.py")
    assert not list(filter(breaks_a_registry_rule, pack.rglob("*.py")))
    modules = [f"attnswitch.installer.{file.stem}" for file in pack.glob("installer/[a-z]*.py")]
    assert python_in(tmp_path, f"import {', '.join(modules)}; {ASK}")[0] == "None"


def test_without_the_installer_advice_is_a_pip_command():
    pack = commands.Commands(("/comfy/python",), Path("/pack"), windows=False, has_installer=False)
    cpu = described("RTX 3090", "2.11.0+cpu", driver="566.36", packages={"torchvision": "0.26"})
    assert remedies.torch_advice(cpu, pack).endswith(
        "`/comfy/python -m pip install --force-reinstall torch==2.11.0 torchvision "
        "--index-url https://download.pytorch.org/whl/cu128`."
    )
    sage = remedies.remedy("sage", described("RTX 4090", "2.13.0+cu130", "Windows"), commands=pack)
    assert "-m pip install https://github.com/woct0rdho/" in sage and "'triton-windows==3.7.*'`" in sage
    broken = described("H100", "2.13.0+cu130", packages={"flash-attn-3": "3.0.0"})
    assert "--force-reinstall --no-deps flash-attn-3==" in remedies.remedy("flash3", broken, "undefined symbol", pack)


@pytest.mark.parametrize(
    "card, torch, libraries, fast, expected",
    [
        ("RTX 4090 (Ada), Windows", "2.14.1+cu130", {}, False, "flash2 --trust mjun0812"),
        ("RTX 4090 (Ada), Windows", "2.14.1+cu130", {"flash-attn": "2.8.3"}, False, "triton --trust woct0rdho"),
        ("RTX 4090 (Ada), Windows", "2.7.1+cu128", {}, False, "xformers"),
        ("RTX 4090 (Ada)", "2.14.1+cu130", {"triton": "3.8.0"}, False, None),
        ("RTX 4090 (Ada)", "2.14.1+cu130", {"triton": "3.8.0"}, True, "kitchen"),
        ("RTX 4090 (Ada)", "2.14.1+cu130", {"triton": "3.8.0", "sageattention": "2.2.0"}, True, None),
        ("H100 (Hopper)", "2.11.0+cu128", {"triton": "3.6.0"}, False, "flash3"),
        ("H100 (Hopper)", "2.9.1+cu128", {"triton": "3.5.1", "xformers": "0.0.33.post2"}, False, None),
        ("RTX 4090 (Ada), Windows", "2.16.0+cu130", {}, False, "triton --trust woct0rdho"),
        ("Radeon RX 9070 XT (ROCm), Windows", "2.14.0+rocm10.1.0", {}, True, "kitchen"),
        ("GTX 1080 (Pascal)", "2.14.1+cu126", {}, True, None),
        ("Apple silicon (MPS)", "2.14.1+cpu", {}, True, None),
    ],
)
def test_one_kernel_is_suggested_for_a_card(card, torch, libraries, fast, expected, monkeypatch):
    monkeypatch.setattr("attnswitch.installer.suggestions.this_python", lambda: described("", None))
    device = dataclasses.replace(EXAMPLES[card], libraries=tuple(libraries.items()))
    found = suggest_kernel(device, torch, described("", torch).torch.cuda, fast)
    assert (found and found.command) == (expected and commands.here().install(*expected.split()))
    if not found:
        return
    # Followed, the command installs that kernel, which is then no longer advised.
    machine = described(device.arch or device.name.split(" (")[0], torch, device.system, packages=libraries)
    steps = plan.steps(machine, main._request(main.parser().parse_args(expected.split())))
    (step,) = (step for step in steps if step.action == "install" and step.name == found.backend)
    device = dataclasses.replace(device, libraries=tuple(plan.after(machine, step).packages.items()))
    later = suggest_kernel(device, torch, machine.torch.cuda, fast)
    assert later is None or later.backend != found.backend


def test_a_suggestion_needs_no_torch_and_no_child_process():
    code = """
import platform, sys, types
platform.uname()
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "socket.connect") and sys.exit(event))
from attnswitch.installer.suggestions import suggest_kernel
card = types.SimpleNamespace(kind="nvidia", name="A100", sm=80, system="Linux", libraries=())
suggest_kernel(card, "2.14.1", "13.0")
print("torch" in sys.modules)
"""
    assert python_in(ROOT.parent, code) == ["False"]
