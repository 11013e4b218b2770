import copy
import json
import re
from pathlib import Path
from types import SimpleNamespace

import diffusers
import gguf
import pytest
import tiny_pipelines
import torch
from attnswitch import AttnSwitchError
from attnswitch.cli.main import main
from attnswitch.measure import capture
from attnswitch.measure import job as job_module
from attnswitch.measure.candidates import Candidates, settings_to_try
from attnswitch.measure.job import Job, compare_job
from attnswitch.patcher import verdict
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.routing import tuner
from fakes import racing
from families import randomise
from imageio_ffmpeg import read_frames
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
    assert text.count(f"{result['psnr']:.1f} dB") == 1 and f"{result['contrast']:.3f}" in text
    assert "attnswitch saved" not in text and text.rstrip().endswith(str(Path("attnswitch-output/run-2/index.html")))


def test_a_sparse_run_has_no_dense_step_unless_told_otherwise(capsys):
    for more, sparse_steps in (("", 5), ("--exact-steps 1", 4), ("--exact-steps 3", 2)):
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
    assert {file.name for file in Path("attnswitch-output").glob("*.png")} == {
        "stock.png", "patched-1e-06.png", "patched-0.2.png",
    }  # fmt: skip
    assert any(
        line.startswith("downcast, fast at 20%") and f"{loose['psnr']:.1f} dB" in line
        for line in run(capsys, arguments).split("\n")
    )


@pytest.mark.parametrize("options", [{}, {"exact_last_steps": 1}, {"fast_steps": (6, 8)}])
def test_the_warm_up_leaves_the_run_nothing_to_tune(options, monkeypatch):
    tuned_in, stage, tune = [], [], tuner.tune
    monkeypatch.setattr(tuner, "tune", lambda *given, **named: tuned_in.append(stage[-1].seed) or tune(*given, **named))
    job, candidates = Job(steps=10, width=48, height=48), settings_to_try(precision="sparse", **options)
    with racing(lambda name, probe: probe.flops * (0.1 if "sparse" in name else 1)):
        (trial,) = compare_job(tiny_pipelines.ddpm(), job, candidates, progress=stage.append).rows
    assert set(tuned_in) == {None} and trial.sparse_share


def test_nothing_of_the_users_is_replaced(capsys):
    Path("index.html").write_text("mine")
    Path("out-stock.png").write_text("mine too")
    first = json.loads(run(capsys, "--output . --json --min-psnr 30"))
    kept = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "cache" not in path.parts}
    second = json.loads(run(capsys, "--output . --json --seed 1"))
    assert json.loads(run(capsys, "--output out.png --json"))["patched"]["image"] == "out-2.png"
    assert [Path(each["page"]).parent.name for each in (first, second)] == ["run-2", "run-3"]
    assert all(path.read_bytes() == content for path, content in kept.items()) and len(kept) > 8
    assert all(Path("run-3", name).is_file() for name in ("stock.png", "patched.png", "plan.json"))


@pytest.mark.parametrize("flag", ["--capture", "--save-plan"])
def test_only_an_earlier_capture_or_plan_is_replaced(capsys, flag):
    weights = next(Path("model").rglob("*.safetensors"))
    Path("notes.json").write_text("{}")
    for path in (weights, Path("notes.json")):
        before = path.read_bytes()
        assert main(["run", "model", flag, str(path)]) == 2 and path.read_bytes() == before
        assert "exists, and is no attnswitch" in capsys.readouterr().err
    for _ in range(2):
        run(capsys, f"{flag} own --output out.png")


def test_a_plan_that_is_saved_into_the_output_folder_is_not_taken_for_the_pages(capsys):
    page = Path(json.loads(run(capsys, "--precision fast --output c --save-plan c/plan.json --json"))["page"])
    saved = (json.loads(path.read_text()) for path in (Path("c/plan.json"), page.with_name("plan.json")))
    assert [plan["settings"]["precision"] for plan in saved] == ["fast", "exact"]


def test_attentions_share_leaves_out_compiling(monkeypatch):
    clock, compiled = [0.0], []

    def seconds(work, device):  # on a clock of the test's own: 1,000 s to compile, then 1 s a call
        work()
        compiled.append(1 if compiled else 1000)
        clock[0] += compiled[-1]
        return compiled[-1]

    monkeypatch.setattr(job_module.timing, "seconds", seconds)
    monkeypatch.setattr(job_module, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    pipe = tiny_pipelines.ddpm()
    pipe.unet.register_forward_hook(lambda *_: clock.insert(0, clock[0] + 18))
    assert compare_job(pipe, Job(steps=2), Candidates()).attention_share == 2 / (2 + 18)


def test_advice_is_in_the_commands_own_words(capsys, monkeypatch):
    monkeypatch.setattr(verdict, "_SPARSE_TOKENS", 1)
    monkeypatch.setattr(verdict, "_WORTH_MORE", 0)
    text = run(capsys, "--error-budget 0.1")
    assert "`--precision sparse`" in text and "does nothing without --precision" in text


def test_a_note_from_tuning_reaches_the_report(capsys):
    assert "downcast is approximate" in run(capsys, "--backend downcast")


@pytest.fixture
def wan():
    (pipe := tiny_pipelines.wan()).save_pretrained("wan")
    return pipe


def video(capsys, *arguments, model="wan"):
    size = "--width", "32", "--height", "16", "--frames", "5"
    assert main(["run", model, "--device", "cpu", "--steps", "2", "--json", *size, *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def pixels(result):
    return Image.open(result["stock"]["image"]).tobytes()


def test_each_prompt_and_seed_is_run_and_gets_its_clips_on_the_page(capsys, wan):
    result = video(capsys, "--prompt", "a <b>", "--prompt", "dog", "--seed", "3,4", "--backend", "chunked")
    page = Path(result["page"]).read_text()
    assert result["seeds"] == [3, 4] and page.count("<section>") == 4 and "a &lt;b&gt;" in page and "dog" in page
    clips = re.findall(r'<video src="([^"]+)"', page)
    assert len(clips) >= 8 and next(read_frames(f"attnswitch-output/{clips[0]}"))["fps"] == 16


def test_an_output_that_names_a_file_is_that_file(capsys, wan):
    video(capsys, "--output", "new/out.mp4")
    about, *frames = read_frames("new/out.mp4")
    assert (about["size"], len(frames)) == ((32, 16), 5)
    assert sorted(file.name for file in Path("new").iterdir()) == ["out-stock.mp4", "out.mp4"]


def lora_weights():
    sides = {"A": (2, 16), "B": (16, 2)}
    return {f"transformer.blocks.0.attn1.to_v.lora_{side}.weight": torch.ones(shape) for side, shape in sides.items()}


def test_each_of_two_transformers_gets_its_own_loras(capsys, wan):
    parts = wan.components | {"transformer_2": copy.deepcopy(wan.transformer)}
    diffusers.WanPipeline(**parts, boundary_ratio=0.9).save_pretrained("two")
    save_file(lora_weights(), name := "turbo.safetensors")
    high, low = ["--lora", name], ["--low-noise-lora", name]
    plain, only_high, only_low, both, off = (
        pixels(video(capsys, *more, model="two")) for more in ([], high, low, high + low, [*high, low[0], f"{name}:0"])
    )
    assert len({plain, only_high, only_low, both}) == 4 and off == only_high
    assert both == pixels(video(capsys, *high))  # the same weights in one transformer
    assert main(["run", "wan", *low]) == 2 and "no second transformer" in capsys.readouterr().err


def test_guidance_a_negative_prompt_and_a_loras_strength_reach_the_model(capsys, wan):
    weights = lora_weights()
    save_file(weights, "my lora.safetensors")
    options = [], ["--guidance-scale", "1"], ["--negative-prompt", "blur"], ["--lora", "my lora.safetensors"]
    plain, *others = (pixels(video(capsys, *more)) for more in options)
    assert len({plain, *others}) == 4 and pixels(video(capsys, "--lora", "my lora.safetensors:0")) == plain
    save_file({f"other.{name}": weight for name, weight in weights.items()}, "other.safetensors")
    assert main(["run", "wan", "--lora", "other.safetensors"]) == 2
    assert "Cannot load other.safetensors as this model's LoRA" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["fp8", "gguf"])
def test_a_transformer_from_a_file_takes_the_place_of_the_folders(capsys, wan, kind):
    weights = {name: weight.to(torch.float8_e4m3fn) for name, weight in wan.transformer.state_dict().items()}
    wan.transformer.load_state_dict(weights)
    wan.save_pretrained("rounded")
    if kind == "fp8":
        save_file(weights, name := "file.safetensors")
    else:
        writer = gguf.GGUFWriter(name := "file.gguf", "wan")
        for key, weight in weights.items():
            writer.add_tensor(key, weight.float().numpy())
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert (
        pixels(video(capsys, "--transformer", name)) == pixels(video(capsys, model="rounded")) != pixels(video(capsys))
    )


def test_an_image_to_video_model_asks_for_its_picture_and_uses_it(capsys, wan):
    transformer = randomise(type(wan.transformer).from_config(wan.transformer.config, in_channels=36))
    parts = {name: wan.components[name] for name in ("tokenizer", "text_encoder", "vae", "scheduler")}
    diffusers.WanImageToVideoPipeline(**parts, transformer=transformer).save_pretrained("i2v")
    assert main(["run", "i2v"]) == 2 and "Give it one with `--image`" in capsys.readouterr().err
    for colour in ("red", "blue"):
        Image.new("RGB", (40, 30), colour).save(f"{colour}.jpg")
    red, blue = (pixels(video(capsys, "--image", f"{colour}.jpg", model="i2v")) for colour in ("red", "blue"))
    assert red != blue


def test_a_lowest_psnr_gives_a_plan_that_repeats_the_winner(capsys):
    job = "--width 48 --height 48 --json"
    found = json.loads(run(capsys, f"{job} --backend cpu --min-psnr 30 --save-plan best.json"))
    (winner,) = (row for row in found["rows"] if row["label"] == found["winner"])
    assert winner["psnr"] >= 30 and (winner["precision"] == "exact" or winner["check"]["seed"] == 1)
    saved = Path("attnswitch-output/plan.json").read_text()
    again = json.loads(run(capsys, f"{job} --plan attnswitch-output/plan.json"))
    assert (again["psnr"] or 200) == winner["psnr"]
    assert Path("attnswitch-output/plan.json").read_text() == saved == Path("best.json").read_text()


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("run nan --steps 1", "gave NaN instead of a picture"),
        ("run model --error-budget 0.1,0.2", "Choose fast or sparse"),
        ("run model --precision fast --error-budget 0.1,2", "above 0 and up to 1"),
        ("run model --precision fast --error-budget .1,.2 --save-plan p", "one error budget with --save-plan"),
        ("run model --precision fast --error-budget .1,.2,.3,.4,.5,.6,.7,.8,.9", "Give up to 8"),
        ("run model --image model/model_index.json", "is no picture"),
        ("run model --lora absent.safetensors:0.5", "There is no LoRA at 'absent.safetensors'"),
        ("run model --transformer huge.safetensors", "Cannot load huge.safetensors as this model's unet"),
        ("run model --guidance-scale 3", "takes no guidance scale"),
        ("run model --output out.mkv", "Cannot write .mkv files. End --output with one of .mp4"),
        ("run model --min-psnr 0", "above 0"),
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
