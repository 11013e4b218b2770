"""The GPU command's order, resuming and summary. Its child processes are replaced, as they need a card."""

import json
from pathlib import Path

import pytest
from gpu import run

DOCTOR = {"backends": [{"backend": name, "status": "working"} for name in ("flash", "cudnn")]}
DOCTOR["backends"] += [{"backend": "sage", "status": "broken"}, {"backend": "cpu", "status": "refused"}]
BENCH = {
    "device": "RTX 4090",
    "environment": {"torch": "2.13.0"},
    "results": [
        {"backend": "stock", "status": "ok", "speedup": 1.0, "ms": 9.0, "error": 1e-4, "detail": ""},
        {"backend": "auto", "status": "ok", "speedup": 2.25, "ms": 4.0, "error": 2e-4, "detail": "triton/fused"},
    ],
    "targets": [],
}


@pytest.fixture
def ran(monkeypatch, tmp_path):
    """The last argument of each stage's child. The one named in `ran.interrupt` gets a Ctrl+C."""

    class Ran(list):
        interrupt = None

    def run_command(*arguments):
        if "--list" in arguments:
            return {"exit_code": 0, "output": {"sd15": "", "sdxl": ""}}
        if arguments[-1] == stages.interrupt:
            raise KeyboardInterrupt
        stages.append(arguments[-1])
        if arguments[-1] == "sparse-720p":
            return {"exit_code": 2, "error": f"Traceback\nerror: a | b in {Path.home()}"}
        return {"exit_code": 0, "output": DOCTOR if arguments == ("doctor",) else BENCH}

    def run_tests(path):
        stages.append(path)
        return {"exit_code": 0, "passed": 3, "skipped": 1, "failed": {}}

    stages = Ran()
    monkeypatch.setattr(run, "run_command", run_command)
    monkeypatch.setattr(run, "run_tests", run_tests)
    monkeypatch.chdir(tmp_path)
    return stages


def saved():
    return list(json.loads(Path("gpu-results.json").read_text())["stages"])


def test_proofs_and_headlines_come_first_and_a_failed_stage_ends_nothing(ran):
    assert run.main([]) == 1
    assert ran[0] == "doctor"
    assert {"sparse-480p", "sparse-720p", "flux-regional"} <= set(ran[1 : ran.index("tests/gpu/test_gpu_routing.py")])
    assert {f"tests/gpu/{path.name}" for path in Path(run.__file__).parent.glob("test_*.py")} <= set(ran)
    assert ran[-1] == "sd15"


def test_an_interrupted_run_keeps_its_results_and_goes_on(ran, capsys):
    ran.interrupt = "flux-regional"
    run.main([])
    assert saved() == ["doctor", "auto sparse-480p"]
    assert "again to go on" in capsys.readouterr().out
    ran.interrupt = None
    run.main([])
    assert len(ran) == len(saved())  # none ran twice
    ran.clear()
    run.main(["--retry"])
    assert ran == ["sparse-720p"] * 2
    run.main(["--fresh"])
    assert ran[2] == "doctor"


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
        "| auto sparse-480p | 2.25x stock, 4.0 ms, error 2e-04, triton/fused |",
        "| auto sparse-720p | failed: error: a / b in ~ |",
        "| test_gpu_routing.py | 3 passed, 0 failed, 1 skipped |",
    } <= set(table)


def test_a_real_child_that_fails_is_recorded_with_its_reason():
    result = run.run_command("bench", "--no-such-flag")
    assert result["exit_code"] == 2 and "--no-such-flag" in run.describe_stage("auto x", result)
