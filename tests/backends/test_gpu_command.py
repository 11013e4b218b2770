"""The GPU command's order, resuming and summary. Its child processes are replaced, as they need a card."""

import json
import os
import time
from pathlib import Path

import pytest
from gpu import run

DOCTOR = {"backends": [{"backend": name, "status": "working"} for name in ("flash", "cudnn")]}
DOCTOR["backends"] += [{"backend": "sage", "status": "broken"}, {"backend": "cpu", "status": "refused"}]
BENCH = {
    "device": "RTX 4090",
    "environment": {"backends": "sol,sage", "torch": "2.13.0"},
    "results": [
        {"backend": "stock", "status": "ok", "speedup": 1.0, "ms": 9.0, "error": 1e-4, "detail": ""},
        {"backend": "auto", "status": "ok", "speedup": 2.25, "ms": 4.0, "error": 2e-4, "detail": "triton/fused"},
        {"backend": "regrouping alone", "status": "ok", "speedup": 36.0, "ms": 0.25, "error": None, "detail": ""},
    ],
    "targets": [],
}


@pytest.fixture
def ran(monkeypatch, tmp_path):
    """The last argument of each stage's child. The one named in `ran.interrupt` gets a Ctrl+C."""

    class Ran(list):
        interrupt = None

    def run_command(deadline, *arguments):
        if "--list" in arguments:
            return {"exit_code": 0, "output": {"sd15": "", "sdxl": ""}}
        if arguments[-1] == stages.interrupt:
            raise KeyboardInterrupt
        stages.append(arguments[-1])
        if arguments[-1] == "sparse-720p":
            return {"exit_code": 2, "error": f"Traceback\nerror: a | b in {Path.home()}"}
        return {"exit_code": 0, "output": DOCTOR if arguments == ("doctor",) else BENCH}

    def run_tests(deadline, path):
        stages.append(path)
        return {"exit_code": 0, "passed": 3, "skipped": 1, "failed": {}}

    stages = Ran()
    monkeypatch.setattr(run, "run_command", run_command)
    monkeypatch.setattr(run, "run_tests", run_tests)
    monkeypatch.setenv("DISABLE_MMA_V3", "")
    monkeypatch.chdir(tmp_path)
    return stages


def saved():
    return list(json.loads(Path("gpu-results.json").read_text())["stages"])


def test_tests_come_before_benchmarks_and_a_failed_stage_ends_nothing(ran):
    assert run.main([]) == 1
    assert ran[:4] == ["tests/gpu/test_gpu_sparse.py", "tests/gpu/test_gpu_routing.py", "doctor", "sparse-480p"]
    assert os.environ["DISABLE_MMA_V3"] == "1"
    assert {f"tests/gpu/{path.name}" for path in Path(run.__file__).parent.glob("test_*.py")} <= set(ran)
    assert ran[-1] == "sd15"


def test_an_interrupted_run_keeps_its_results_and_goes_on(ran, capsys):
    ran.interrupt = "flux-regional"
    run.main([])
    assert saved()[2:] == ["doctor", "auto sparse-480p", "auto sparse-720p"]
    assert "again to go on" in capsys.readouterr().out
    ran.interrupt = None
    run.main([])
    assert len(ran) == len(saved())  # none ran twice
    ran.clear()
    run.main(["--retry"])
    assert ran == ["sparse-720p"] * 2
    run.main(["--fresh"])
    assert ran[4] == "doctor"


@pytest.mark.parametrize("contents", ["my notes", '{"arguments": ["--dtype=bfloat16"], "stages": {}}'])
def test_another_file_is_neither_mixed_in_nor_overwritten(ran, contents):
    Path("gpu-results.json").write_text(contents)
    with pytest.raises(SystemExit, match="--fresh"):
        run.main([])
    assert Path("gpu-results.json").read_text() == contents


def test_the_summary_is_a_short_table(ran, capsys):
    run.main([])
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(table) <= 20 and all(line.count("|") == 3 for line in table)
    assert {
        "| machine | RTX 4090, torch 2.13.0 |",
        "| doctor | broken: sage; working: flash, cudnn |",
        "| auto sparse-480p | auto 2.25x stock, 4.0 ms, error 2e-04, triton/fused |",
        "| auto sparse-720p | failed: error: a / b in ~ |",
        "| test_gpu_routing.py | 3 passed, 0 failed, 1 skipped |",
    } <= set(table)


def test_a_real_child_that_fails_is_recorded_with_its_reason():
    result = run.run_command(time.monotonic() + 60, "bench", "--no-such-flag")
    assert result["exit_code"] == 2 and "--no-such-flag" in run.describe_stage("auto x", result)


@pytest.mark.parametrize("status,skips,fails", [(5, 1, False), (-11, 0, True), (1, 0, True)])
def test_a_crash_of_pytest_is_a_failure_and_a_skipped_file_is_not(monkeypatch, status, skips, fails):
    def pytest_child(command, deadline):
        if skips:
            Path(command[-1].partition("=")[2]).write_text("<suite><testcase name='a'><skipped/></testcase></suite>")
        return status, "", "", False

    monkeypatch.setattr(run, "run_child", pytest_child)
    result = run.run_tests(0, "tests/gpu/test_gpu_backends.py")
    assert bool(result["exit_code"]) == run.describe_stage("tests", result).startswith("failed") == fails


@pytest.mark.parametrize("kind", ["cpu", "nvidia"])
def test_results_without_a_gpu_say_so(ran, monkeypatch, capsys, kind):
    monkeypatch.setitem(DOCTOR, "device", {"kind": kind})
    run.main([])
    assert [run.NO_GPU in text for text in capsys.readouterr()] == [kind == "cpu"] * 2


def test_the_deadline_ends_a_stage_and_keeps_the_tests_that_had_finished(tmp_path):
    tests = "import time\ndef test_fails(): assert 0\ndef test_passes(): pass\ndef test_hangs(): time.sleep(600)\n"
    (tmp_path / "test_slow.py").write_text(tests)
    result = run.run_tests(time.monotonic() + 8, str(tmp_path / "test_slow.py"))
    assert (result["exit_code"], result["passed"], [*result["failed"]], result["cut_short"]) == (
        1,
        1,
        ["test_fails"],
        True,
    )


@pytest.mark.parametrize("density,fails", [(None, True), (0.2, False)])
def test_a_sparse_benchmark_that_stayed_dense_fails(monkeypatch, density, fails):
    row = {
        "backend": "sparse",
        "status": "ok",
        "speedup": 1.5,
        "error": 0.0,
        "detail": "sage/dense",
        "density": density,
    }
    monkeypatch.setattr(run, "run_child", lambda *_: (0, json.dumps({"results": [row]}), "", False))
    result = run.run_command(0, "bench", "sparse-480p")
    assert bool(result["exit_code"]) == ("stayed dense" in run.describe_stage("bench", result)) == fails


def test_an_output_that_cannot_be_written_gives_one_line(ran):
    with pytest.raises(SystemExit, match="another --output"):
        run.main(["--output", "no such folder/results.json"])
