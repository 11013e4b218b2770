import ast
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
from attnswitch.installer import machine
from attnswitch.installer.main import main
from attnswitch.installer.plan import Request, torch_step
from installer_machines import described

ROOT = Path(__file__).parents[2]
A100 = described("A100", "2.8.0+cu128").to_dict()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plans_for_a_doctor_report_however_it_was_saved(encoding, tmp_path, capsys):
    file = tmp_path / "doctor.json"
    report = {"machine": {**A100, "from_a_later_version": 1}, "backends": []}
    file.write_text(json.dumps(report, indent=1), encoding=encoding, newline="\r\n")
    assert main(["--machine", str(file), "--json", "--github-mirror", "http://127.0.0.1/gh/"]) == 0
    printed = json.loads(capsys.readouterr().out)
    (step,) = [step for step in printed["steps"] if step["action"] == "install"]
    assert printed["machine"] == A100
    assert step["pip_arguments"][0].startswith("http://127.0.0.1/gh/Dao-AILab/flash-attention/releases/")


def refusal(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--dry-run", *arguments])
    message = capsys.readouterr().err
    assert (stop.value.code, message.count("\n")) == (2, 1)
    return message


@pytest.mark.parametrize(
    "content, cause",
    [
        ("", "Expecting value"),
        ("[]", 'no "machine"'),
        ('{"machine": {}}', '"system" is missing'),
        (json.dumps({"machine": {**A100, "python": 3.1}}), '"python" cannot be 3.1'),
        (json.dumps({"machine": {**A100, "gpus": [{"name": "x", "sm": "8.6"}]}}), '"sm" cannot be'),
        (json.dumps({"machine": {**A100, "torch": "2.8"}}), "torch is not a JSON object"),
        (json.dumps({"machine": {**A100, "packages": {"triton": ""}}}), '"packages" cannot be'),
        pytest.param(" " * (17 << 20), "larger than 16 MiB", id="huge"),
    ],
)
def test_a_bad_machine_file_gets_one_line(content, cause, tmp_path, capsys):
    (tmp_path / "m.json").write_text(content)
    message = refusal(["--machine", str(tmp_path / "m.json")], capsys)
    assert cause in message and "doctor --json" in message


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["flash"], "Choose from triton, flash2"),
        (["--trust", "anyone"], "mjun0812"),
        (["--wheel", "flash_attn-2.8.3.tar.gz"], "not a wheel's name"),
        (["--wheel", "flash_attn-2.8.3-py3-none-any.whl"], "no file"),
        (["--wheel", "http://127.0.0.1/torch-2.8.0-py3-none-any.whl"], "not an attention package"),
        (["--uninstall", "flash2"], "Give it alone"),
        (["--github-mirror", "mirror"], "not a URL"),
    ],
)
def test_bad_arguments_get_one_line(arguments, cause, capsys):
    assert cause in refusal(arguments, capsys)


@pytest.mark.parametrize(
    "new, old, driver, gpus",
    [
        (
            "NVIDIA GeForce GTX 1070 Ti, 610.47, 8192, 6.1\r\nNVIDIA GB10, 610.47, [N/A], 12.1\r\n",
            None,
            "610.47",
            [("NVIDIA GeForce GTX 1070 Ti", 61, 8192), ("NVIDIA GB10", 121, 0)],
        ),
        (None, "Tesla T4, 470.82.01, 15109\n", "470.82.01", [("Tesla T4", 0, 15109)]),
    ],
)
def test_reads_nvidia_smi_of_new_and_old_drivers(new, old, driver, gpus, monkeypatch):
    def run(command, timeout):
        text = (new if "compute_cap" in command[1] else old) if command[0] == "nvidia-smi" else None
        return subprocess.CompletedProcess(command, 0 if text else 2, text or "not a valid field", "")

    monkeypatch.setattr(machine.child, "run", run)
    found = machine.detect()
    assert (found.driver, [(gpu.name, gpu.sm, gpu.memory_mib) for gpu in found.gpus]) == (driver, gpus)


@pytest.mark.parametrize(
    "names, words",
    [
        ("AMD Radeon(TM) Graphics\r\nAMD Radeon RX 7800 XT", "torch[device-gfx1101]=="),
        ("AMD Radeon(TM) 780M Graphics\r\nAMD Radeon RX 9060 XT", "torch[device-gfx1103,device-gfx1200]=="),
        ("AMD Radeon RX 6800M", "torch[device-all]=="),
        ("Radeon RX 580 Series", "AMD has no torch for the Radeon RX 580"),
        ("AMD Radeon(TM) Graphics\r\nNVIDIA GeForce GTX 860M", "from the default index"),
    ],
)
def test_radeons_on_windows_are_known_by_name(names, words, monkeypatch):
    monkeypatch.setattr(machine.child, "run", lambda command, _: subprocess.CompletedProcess(command, 0, names, ""))
    windows = dataclasses.replace(described("", None, "Windows"), gpus=machine._ask_windows())
    assert words in torch_step(windows, Request()).reason


def test_an_error_in_a_bug_report_names_no_home_folder():
    assert machine.anonymous(f"cannot open {Path.home()}/x.so") == "cannot open ~/x.so"


def test_the_installer_imports_only_the_standard_library():
    for file in [
        ROOT / "install.py",
        ROOT / "start.py",
        *ROOT.glob("installer/*.py"),
    ]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                assert {alias.name.partition(".")[0] for alias in node.names} <= sys.stdlib_module_names
            elif isinstance(node, ast.ImportFrom):
                ours = node.level == 1
                assert ours or node.module.partition(".")[0] in sys.stdlib_module_names


def test_importing_install_does_nothing():
    code = "import sys; before = sys.path[:]; import install; assert sys.path == before"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_describing_the_machine_leaves_setuptools_usable_for_torch_compile():
    script = "from attnswitch.installer.machine import detect; detect(); import setuptools"
    subprocess.run([sys.executable, "-c", script], check=True)
