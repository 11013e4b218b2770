import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.cli.main import main
from attnswitch.measure import capture
from attnswitch.measure.benchmarks import models, overhead, trained, wan, workloads
from attnswitch.measure.calls import measure_case
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.checks import self_test
from attnswitch.patcher.masks.lowering import lower
from core.test_sparse_routing import WINS
from exact import scene
from fakes import backend_as
from families import sd_pipeline
from hub import DDPM, ddpm_folder, ddpm_pinned
from PIL import Image
from safetensors.torch import save_file

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "my modèle"
    sd_pipeline().save_pretrained(path)
    return path


def command(capsys, *arguments):
    assert main([*map(str, arguments), "--device", "cpu"]) == 0
    return capsys.readouterr().out


def test_a_plan_alone_repeats_a_fast_run(capsys):
    job = "run", ddpm_folder(), "--steps", "2", "--json"
    fast = "--backend", "downcast", "--precision", "fast", "--exact-steps", "1"
    first = json.loads(command(capsys, *job, *fast, "--save-plan", "plan.json", "--output", "first"))
    second = json.loads(command(capsys, *job, "--plan", "plan.json", "--output", "second"))
    routes = [[(row["backend"], row["count"]) for row in run["report"]["calls"]] for run in (first, second)]
    assert routes[0] == routes[1] and {backend for backend, _ in routes[0]} == {"stock", "downcast"}
    assert first["largest_difference"] == second["largest_difference"] > 0


def test_the_main_job(capsys):
    with ddpm_pinned():
        text = command(capsys, "run", DDPM, "--steps", "2")
    assert "speed-up" in text and text.count("identical") == 1
    assert "12 attention calls" in Path("attnswitch-output/index.html").read_text()
    stock, patched = (Image.open(f"attnswitch-output/{name}.png") for name in ("stock", "patched"))
    assert stock.size == (32, 32)
    assert stock.tobytes() == patched.tobytes()
    assert len(set(stock.tobytes())) > 50


def test_ddpm_gives_a_picture_and_not_static_in_ten_steps(capsys):
    with ddpm_pinned():
        command(capsys, "run", DDPM, "--steps", "10")
    pixels = torch.tensor(list(Image.open("attnswitch-output/stock.png").tobytes())).view(32, 32, 3).float()
    assert pixels.diff(dim=1).abs().mean() < 20, "neighbouring pixels differ by about 45 levels in static"


def test_a_folder_is_run_captured_and_replayed(capsys, folder):
    options = ["--prompt", "a cat", "--steps", "3", "--backend", "chunked", "--json"]
    result = json.loads(command(capsys, "run", folder, *options, "--capture", "new/calls.st", "--save-plan", "p.json"))
    assert result["psnr"] > 80
    assert {row["backend"] for row in result["report"]["calls"]} == {"chunked"}
    assert attnswitch.Plan.load("p.json").settings == {"backend": ["chunked"], "precision": "exact"}
    replay = json.loads(command(capsys, "bench", "new/calls.st", "--seconds", "0", "--json"))["results"]
    assert len({row["workload"] for row in replay}) == 5
    assert {row["backend"] for row in replay} == {"stock", "auto", "cpu", "chunked", "naive"}
    assert all(row["status"] == "ok" and row["error"] < 1e-5 and row["ms"] > 0 for row in replay)


def single_file(pipe):
    """The pipeline's weights under the names that SD checkpoints use."""
    resnet = {
        "norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3",
        "time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection",
    }  # fmt: skip
    unet = [(rf"(resnets\.\d\.){new}", rf"\g<1>{old}") for new, old in resnet.items()] + [
        (r"time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        ("^conv_in", "input_blocks.0.0"), ("^conv_norm_out", "out.0"), ("^conv_out", "out.2"),
        (r"(blocks.\d).resnets", r"\1.0"), (r"(blocks.\d).attentions", r"\1.1"),
        (r"down_blocks.(\d).(\d).0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{m[2]}"),
        ("down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
        (r"up_blocks.(\d).(\d).(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{m[2]}"),
        ("up_blocks.0.upsamplers.0", "output_blocks.1.1"), ("mid_block.attentions.0", "middle_block.1"),
        (r"mid_block.resnets.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    ]  # fmt: skip
    vae = [
        (r"down_blocks.(\d).resnets", r"down.\1.block"), (r"down_blocks.(\d).downsamplers.0", r"down.\1.downsample"),
        (r"up_blocks.(\d).resnets", lambda m: f"up.{1 - int(m[1])}.block"),
        ("up_blocks.0.upsamplers.0", "up.1.upsample"),
        (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"), ("mid_block.attentions.0", "mid.attn_1"),
        ("conv_shortcut", "nin_shortcut"), ("conv_norm_out", "norm_out"), ("group_norm", "norm"),
        ("to_out.0", "proj_out"), ("to_([qkv])", r"\1"),
    ]  # fmt: skip
    parts = [
        ("model.diffusion_model.", pipe.unet, unet),
        ("first_stage_model.", pipe.vae, vae),
        ("cond_stage_model.transformer.", pipe.text_encoder, [("^(?!text_model)", "text_model.")]),
    ]
    weights = {}
    for prefix, model, renames in parts:
        for name, weight in model.state_dict().items():
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            weights[prefix + name] = weight.contiguous()
    return weights


def test_a_single_file_checkpoint_gives_its_folders_image(capsys, folder):
    save_file(single_file(sd_pipeline()), "model.safetensors")
    command(capsys, "run", folder, "--steps", "2", "--output", "folder")
    command(capsys, "run", "model.safetensors", "--config", folder, "--steps", "2", "--output", "file")
    assert Path("file/patched.png").read_bytes() == Path("folder/stock.png").read_bytes()


def write_bad_files():
    Path("empty").mkdir()
    Path("custom").mkdir()
    Path("custom/model_index.json").write_text('{"_class_name": "DDPMPipeline", "unet": ["my_code", "Net"]}')
    Path("junk.safetensors").write_bytes(b"\x80\x04 a pickle under another name")
    Path("model.ckpt").write_bytes(b"\x80\x04")
    tensors = {"0.q": torch.ones(1, 1, 2, 8)}
    save_file(tensors, "lora.safetensors")
    about = {"format": capture.FORMAT, "version": "1", "calls": '[{"layer": "x"}]'}
    save_file(tensors, "short.safetensors", about)
    save_file(tensors, "newer.safetensors", about | {"version": "2"})


@pytest.mark.parametrize(
    "arguments,words",
    [
        ("run ./missing", "no model at"),
        ("run missing.safetensors", "no model at"),
        ("run empty", "model_index.json"),
        ("run custom", "needs code that is not part of diffusers"),
        ("run model.ckpt", "pickle"),
        ("run junk.safetensors", "Cannot load"),
        ("run lora.safetensors", "a LoRA or one part"),
        ("run FOLDER --steps 0", "from 1 to 1000"),
        ("run FOLDER --width 13 --height 16", "divisible by 8"),
        ("run FOLDER --frames 9", "takes no num_frames"),
        ("run FOLDER --backend flash", None),
        ("run FOLDER --backend flash --strict --steps 1", "it needs an NVIDIA GPU"),
        ("run FOLDER --backend flsh", "Did you mean 'flash'"),
        ("run FOLDER --plan model.ckpt", "not valid JSON"),
        ("run FOLDER --output model.ckpt/x", "Cannot make the folder"),
        ("run FOLDER --device cuda:99", "no device 'cuda:99'"),
        ("bench sd16", "bench --list"),
        ("bench junk.safetensors", "damaged or not a capture"),
        ("bench lora.safetensors", "not an attnswitch capture"),
        ("bench short.safetensors", "damaged"),
        ("bench newer.safetensors", "Update attnswitch"),
    ],
)
def test_bad_input_gives_one_line(capsys, folder, arguments, words):
    write_bad_files()
    name, *rest = (str(folder) if word == "FOLDER" else word for word in arguments.split())
    status = main([name, "--device", "cpu", *rest])
    printed = capsys.readouterr()
    if words is None:  # a refusal is no error unless strict
        assert status == 0
        assert "flash was not used: it needs an NVIDIA GPU" in printed.out
    else:
        assert status == 2
        assert printed.err.splitlines()[-1].startswith("error: ")
        assert words in printed.err.splitlines()[-1]


def test_a_version_1_capture_loads():
    tensors = {f"0.{name}": torch.ones(1, 2, 4, 8) for name in "qkv"} | {"0.m": torch.arange(4).view(1, 1, 1, 4) < 3}
    calls = '[{"layer": "mid", "scale": 0.5, "causal": false, "by_token": true}]'
    save_file(tensors, "v1", {"format": "attnswitch-capture", "version": "1", "calls": calls})
    (case,) = capture.load("v1", CPU)
    assert (case.name, case.call.options.scale, lower(case.call).live) == ("1: mid", 0.5, 0.75)


def test_workloads_have_the_masks_that_they_claim():
    forms = {name: lower(workload.case(name, CPU).call).form for name, workload in workloads.WORKLOADS.items()}
    assert {name for name, form in forms.items() if form == "padding"} == {"pixart", "qwen-image", "hunyuan-video"}
    assert [forms[name] for name in ("flux-regional", "packed", "video-vae", "chroma")] == [
        "groups", "segments", "segments", "bias",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "workload",
    [
        *(workloads.custom((2, 2, 64, 64, 8), mask) for mask in workloads.MASKS),
        workloads.Workload("", (), (1, 2, 64, 64, 8), lengths=(20, 44), backward=True),
        workloads.Workload("", (), (1, 2, 64, 64, 8), lengths=(64,), window=(4, 4)),
    ],
)
def test_every_row_of_the_benchmark_computes_the_same_call(workload):
    results = {r.backend: r for r in measure_case(workload.case("x", CPU), ["auto", "chunked", "flash2"], seconds=0)}
    assert results.pop("flash2").status == "refused"
    results.pop("floor", None)
    loop = results.pop("hand loop", None)
    assert loop.error < 1e-5 if workload.backward else loop is None
    assert list(results) == ["stock", "auto", "chunked", "naive"]
    assert all(r.error < 1e-5 and r.peak_mb > 0 and r.speedup > 0 for r in results.values())


def test_a_refusal_in_the_benchmark_names_no_switch_that_it_lacks():
    case = workloads.custom((1, 1, 64, 64, 8)).case("x", CPU)
    *_, refused = measure_case(case, ["downcast"], seconds=0, with_peers=False)
    assert refused.status == "refused" and "float32 call" in refused.detail and "strict" not in refused.detail


def test_a_kernel_that_raises_has_failed_and_has_not_refused(monkeypatch):
    def crash(*_):
        raise RuntimeError("no kernel image")

    monkeypatch.setitem(BACKENDS, "cpu", replace(BACKENDS["cpu"], dense=crash))
    case = workloads.custom((1, 1, 72, 72, 8)).case("x", CPU)
    *_, failed = measure_case(case, ["cpu"], seconds=0, with_peers=False)
    assert failed.status == "failed" and "no kernel image" in failed.detail


def test_the_benchmark_runs_a_backend_that_is_only_sparse():
    def kernel(q, k, v, scale, density, usual):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)

    case = replace(workloads.custom((1, 1, 2048, 2048, 8)).case("x", CPU), precision="sparse")
    with backend_as("sol", None, sparse=kernel, exact=False):
        *_, result = measure_case(case, ["sol"], seconds=0, with_peers=False)
    assert (result.status, result.detail) == ("ok", "sol/sparse") and result.density < 0.5


def test_the_overhead_workload_judges_both_targets_and_says_what_it_ignores(capsys, monkeypatch):
    monkeypatch.setattr(overhead, "_CALLS", 2)
    assert main(["bench", "overhead", "--precision", "fast", "--seconds", "0", "--json", "--device", "cpu"]) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert [row["status"] for row in found["results"]] == ["ok"] * 3 and len(found["targets"]) == 2
    assert "ignore --precision: overhead" in printed.err


def test_sparse_attention_is_measured_in_a_runs_first_step_and_in_later_ones(capsys, monkeypatch):
    call = Call(*scene(1, 1, 2048, 16), None, Options(0.25))
    monkeypatch.setattr(trained, "calls", lambda *_: [call])
    with WINS():
        found = json.loads(command(capsys, "bench", "sparse-photo", "--seconds", "0", "--json"))
    stock, *rows = found["results"]
    assert [row["backend"] for row in rows] == ["sparse", "sparse, first step"] and stock["error"] == 0
    assert all(row["detail"] == "cpu/sparse" and row["density"] < 0.5 and 0.01 < row["error"] <= 0.1 for row in rows)
    assert found["targets"][-1]["met"]


def test_a_video_shape_runs_sparse_through_the_public_api():
    with WINS():
        results, (error,), *_ = wan.measure(wan.Wan("", 1, (3, 24, 32), 1, 0, 1.0), "video", CPU, 0)
    rows = {result.backend: result for result in results}
    assert rows["sparse"].detail == "cpu/sparse" and error.met
    assert rows["auto"].error < 1e-5 < rows["sparse"].error


def test_a_model_that_cannot_be_downloaded_gives_one_line(capsys):
    with mock.patch("transformers.AutoModel.from_pretrained", side_effect=OSError):
        assert main(["bench", "sparse-photo", "--device", "cpu"]) == 2
    assert "Check that you are online" in capsys.readouterr().err.splitlines()[-1]


def test_whole_models_are_compared_with_diffusers_own_backends():
    results = {result.backend: result for result in models.measure_model("qwen-image-model", CPU, seconds=0)}
    assert results["auto"].error < 1e-5
    assert results["diffusers _native_math"].error < 1e-5
    assert results["diffusers _native_flash"].status == "refused"  # it takes no mask


def fake_install(folder, text):
    (folder / "flash_attn-2.8.3.dist-info").mkdir()
    (folder / "flash_attn-2.8.3.dist-info" / "METADATA").write_text("Name: flash-attn\nVersion: 2.8.3\n")
    (folder / "flash_attn").mkdir()
    (folder / "flash_attn" / "__init__.py").write_text(text)


def test_doctor_shows_a_broken_install_with_cause_and_remedy(tmp_path):
    fake_install(tmp_path, "raise ImportError('flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorC2')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    clone = Path(attnswitch.__file__).parent  # as a ComfyUI user runs it
    printed = subprocess.run(
        [sys.executable, clone, "doctor", "--json", "--device", "cpu"], env=environment, capture_output=True, check=True
    )
    found = json.loads(printed.stdout)
    backends = {backend["backend"]: backend for backend in found["backends"]}
    assert [backends[name]["status"] for name in ("cpu", "chunked", "cudnn", "flash2")] == [
        "working",
        "working",
        "refused",
        "broken",
    ]
    assert "undefined symbol" in backends["flash2"]["detail"]
    assert "install" in backends["flash2"]["remedy"]
    assert found["chains"]["no mask"] == ["cpu", "chunked"]
    assert str(Path.home()) not in printed.stdout.decode()


def test_a_crash_in_a_self_test_is_a_result_that_is_remembered(tmp_path, monkeypatch):
    fake_install(tmp_path, "import os, sys; print('no kernel image', file=sys.stderr, flush=True); os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert self_test.result_of("flash2", CPU) == (
        "flash2",
        "broken",
        "it ended its process with exit code 1: no kernel image",
        None,
    )
    monkeypatch.setattr(self_test, "_uncached", {})
    monkeypatch.setattr(self_test.self_test_process, "run_self_tests", None)
    assert "no kernel image" in self_test.result_of("flash2", CPU).detail


def test_what_a_gpu_call_costs_is_counted_without_one(capsys):
    """Counts are no timings, so their limits can be held here."""
    pytest.importorskip("triton")
    assert main(["bench", "sparse-cost", "guard-cost", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert [row["tokens"] for row in data["sparse_cost"]] == [32760, 75600]
    assert all(row["launches"] > 50 and row["bytes"] > 1e9 and row["waits"] == 1 for row in data["sparse_cost"])
    assert [row["waits"] for row in data["guard_cost"]] == [1] * 4
    # Every target is held to its verdict in docs/benchmarks.md, and a missed one to the figure that stands there.
    missed = {
        (t["workload"], t["ratio"].split(", ")[1]): round(t["measured"], 1 if t["most"] else 2)
        for t in data["targets"]
        if not t["met"]
    }
    assert missed == {
        ("sparse-cost, Wan 1.3B, 480p", "default"): 1.34,
        ("sparse-cost, Wan 14B, 720p", "default"): 1.59,
        ("sparse-cost, Wan 14B, 720p", "equal error"): 1.70,
        ("guard-cost, Wan 1.3B, 480p, fast", "estimated"): 2.7,
    }
