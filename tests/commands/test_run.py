import json
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny_pipelines
import torch
from attnswitch import AttnSwitchError
from attnswitch.bench import capture, generation
from attnswitch.bench.generation import Generation, Job, compare
from attnswitch.cli.main import main
from attnswitch.patcher import verdict
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.report import Report, Row
from attnswitch.patcher.routing.planner import Planner
from attnswitch.patcher.routing.router import Router
from PIL import Image
from safetensors.torch import save_file

LONG = "x" * 300


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_pipelines.ddpm().save_pretrained("model")


def run(capsys, arguments):
    assert main(["run", "model", "--device", "cpu", "--steps", "3", *arguments.split()]) == 0
    return capsys.readouterr().out


def test_one_budget_gives_speed_psnr_and_contrast(capsys):
    arguments = "--precision fast --backend downcast --error-budget 0.2 --width 16 --height 12"
    result = json.loads(run(capsys, f"{arguments} --json"))
    assert {"model", "device", "stock", "patched", "speedup", "psnr", "largest_difference", "report"} < set(result)
    assert Image.open("attnswitch-output/patched.png").size == (16, 12)
    text = run(capsys, arguments)
    assert f"PSNR {result['psnr']:.1f} dB" in text and f"Contrast: {result['contrast']:.3f} of stock's" in text


def test_a_sparse_run_leaves_the_first_fifth_of_its_steps_alone_unless_told_otherwise(capsys):
    for more, sparse_steps in (("", 4), ("--exact-steps 0", 5), ("--exact-steps 3", 2)):
        result = json.loads(
            run(capsys, f"--precision sparse --backend cpu --width 48 --height 48 --steps 5 --json {more}")
        )
        (row,) = (row for row in result["report"]["calls"] if row["route"] == "cpu/sparse")
        assert row["count"] == sparse_steps and row["density"] < 1
        assert result["psnr"] > 40 and result["contrast"] == pytest.approx(1, abs=0.02)


def test_several_budgets_are_each_measured_against_one_stock_picture(capsys):
    arguments = "--precision fast --backend downcast --error-budget 1e-6,0.2"
    tight, loose = json.loads(run(capsys, f"{arguments} --json"))["budgets"]
    assert (tight["error_budget"], loose["error_budget"]) == (1e-6, 0.2)
    assert (tight["psnr"] or 200) > loose["psnr"] + 20 > 60
    assert {file.name for file in Path("attnswitch-output").iterdir()} == {
        "stock.png", "patched-1e-06.png", "patched-0.2.png",
    }  # fmt: skip
    assert any(
        line.startswith("0.2 ") and f"{loose['psnr']:.1f} dB" in line for line in run(capsys, arguments).split("\n")
    )


@pytest.mark.parametrize(
    "options, late_step", [({"precision": "sparse"}, 9), ({"precision": "fast", "fast_steps": (6, 8)}, 7)]
)
def test_the_warm_up_poses_as_both_kinds_of_step_and_leaves_the_run_nothing_to_tune(options, late_step, monkeypatch):
    stages, steps, tuned = [], defaultdict(set), set()
    attend, chain = Router._attend, Planner.chain

    def attend_noting_step(router, call, host, context):
        steps[stages[-1]].add((context.step, context.steps))
        return attend(router, call, host, context)

    monkeypatch.setattr(Router, "_attend", attend_noting_step)
    monkeypatch.setattr(Planner, "chain", lambda *arguments: tuned.add(stages[-1]) or chain(*arguments))
    pipe = tiny_pipelines.ddpm()
    list(compare(pipe, Job(steps=10), ["downcast"], progress=lambda stage, *_: stages.append(stage), **options))
    assert steps["downcast, warming up"] == {(0, 10), (late_step, 10)}
    assert steps["downcast"] == {(step, 10) for step in range(10)}
    assert "downcast, warming up" in tuned and "downcast" not in tuned


def test_attentions_share_leaves_out_compiling(monkeypatch):
    clock, compiled = [0.0], []

    def seconds(work, device):  # on a clock of the test's own: 1,000 s to compile, then 1 s a call
        work()
        compiled.append(1 if compiled else 1000)
        clock[0] += compiled[-1]
        return compiled[-1]

    monkeypatch.setattr(generation.timing, "seconds", seconds)
    monkeypatch.setattr(generation, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    pipe = tiny_pipelines.ddpm()
    pipe.unet.register_forward_hook(lambda *_: clock.insert(0, clock[0] + 18))
    assert next(iter(compare(pipe, Job(steps=2)))).attention_share == 2 / (2 + 18)


def test_advice_is_in_the_commands_own_words(capsys, monkeypatch):
    monkeypatch.setattr(verdict, "_SPARSE_TOKENS", 1)
    monkeypatch.setattr(verdict, "_WORTH_MORE", 0)
    text = run(capsys, "--error-budget 0.1")
    assert "`--precision sparse`" in text and "do nothing without --precision" in text


def test_a_note_from_tuning_reaches_the_report(capsys):
    assert "downcast is approximate" in run(capsys, "--backend downcast")


def test_contrast_is_the_spread_of_the_picture_over_stocks_and_nan_is_an_error():
    pipe = tiny_pipelines.ddpm()
    results = iter(compare(pipe, Job(steps=2), ["chunked", "cpu"]))
    stock = next(results)
    pipe.unet.conv_out.weight.data *= 5
    changed = next(results)
    assert changed.contrast == pytest.approx(changed.frames.numpy().std() / stock.frames.numpy().std(), rel=1e-4)
    assert changed.contrast != 1
    pipe.unet.conv_out.bias.data[0] = torch.nan
    with pytest.raises(AttnSwitchError, match="cpu gave NaN"):
        next(results)


@pytest.mark.parametrize(
    "backend, speedup, share, caveat",
    [
        ("chunked", 0.61, 0.02, "slower than stock"),
        ("stock", 0.61, 0.02, "slower than stock, although"),
        ("stock", 1.04, 0.5, "every call stayed on stock, so this is timing noise"),
        ("cpu", 1.5, 0.02, "attention is only 2% of a step"),
        ("cpu", 1.5, 0.5, ""),
    ],
)
def test_only_a_gain_that_cannot_be_real_is_called_noise(backend, speedup, share, caveat):
    report = Report([Row(backend, "none", 1, backend, [1] * 5, "float32", "cpu", "")])
    result = Generation("auto", torch.zeros(1), 1, 1, None, share, speedup, report=report)
    said = result.speed_caveat(result)
    assert said.startswith(caveat) and bool(said) == bool(caveat) and (speedup > 1 or "noise" not in said)


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("run nan --steps 1", "gave NaN instead of a picture"),
        ("run model --error-budget 0.1,0.2", "Choose fast or sparse"),
        ("run model --precision fast --error-budget 0.1,2", "above 0 and up to 1"),
        ("run model --precision fast --error-budget .1,.2 --save-plan p", "one error budget with --save-plan"),
        ("run model --precision fast --error-budget .1,.2,.3,.4,.5,.6,.7,.8,.9", "Give up to 8"),
        ("run model --exact-steps -1", "--exact-steps is -1"),
        ("run ~nobody-at-all/model", "There is no model at"),
        (f"run ./{LONG}", "There is no model at"),
        (f"run {LONG}.safetensors", "There is no model at"),
        (f"run {LONG}", "Cannot load"),
        (f"run model --capture {LONG}", "Choose another name"),
        (f"run model --save-plan {LONG}", "Choose another name"),
        (f"run model --output {LONG}", "Cannot make the folder"),
        (f"ui --models {LONG}", "is not a folder"),
        (f"bench {LONG}", "bench --list"),
        ("bench nested.safetensors", "damaged or not a capture"),
        ("bench huge.safetensors", "damaged or not a capture"),
    ],
    ids=lambda text: text.replace(LONG, "LONG"),
)
def test_bad_input_gives_one_line(capsys, arguments, words):
    tiny_pipelines.gives_nan().save_pretrained("nan")
    entry = {"layer": "", "scale": 10**400, "causal": False, "by_token": False}
    for name, calls in (("nested", "[" * 100_000 + "]" * 100_000), ("huge", json.dumps([entry]))):
        about = {"format": capture.FORMAT, "version": "1", "calls": calls}
        save_file({f"0.{part}": torch.ones(1, 1, 2, 8) for part in "qkv"}, f"{name}.safetensors", about)
    assert main([*arguments.split(), "--device", "cpu"]) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ") and words in last


def test_a_capture_with_too_long_a_name_is_refused():
    with pytest.raises(AttnSwitchError, match="There is no file"):
        capture.load(LONG, torch.device("cpu"))


def test_a_capture_in_a_narrower_format_hides_the_same_keys():
    mask = torch.tensor([0, -torch.inf, torch.finfo().min, -2]).view(1, 1, 1, 4)
    calls = capture.Capture()
    calls.add(Call(*torch.ones(3, 1, 1, 4, 8), mask, Options(1.0)), "layer")
    calls.save("calls")
    (case,) = capture.load("calls", torch.device("cpu"), torch.float16)
    assert {tensor.dtype for tensor in case.call.tensors} == {torch.float16}
    assert case.call.mask[0, 0, 0].tolist() == [0, -torch.inf, -65504, -2]
