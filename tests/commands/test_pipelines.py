"""Loading models as people have them, fitting them on a card, and giving them a size."""

import http.server
import shutil
import threading
from types import SimpleNamespace

import accelerate
import huggingface_hub
import pytest
import tiny_pipelines
import torch
from attnswitch import InputError
from attnswitch.measure import loading, placement
from attnswitch.measure.candidates import Candidates, settings_to_try
from attnswitch.measure.job import Job, compare_job
from attnswitch.measure.loading import load_pipeline
from attnswitch.patcher.device import EXAMPLES, Device
from families import sd_pipeline
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

CPU = torch.device("cpu")
GB = 2**30
FLUX = (22.2, 8.9, 0.2, 0.2)  # in GB at half precision, the denoiser first
SDXL = (4.8, 1.3, 0.2, 0.2)
SD15 = (1.6, 0.6, 0.2, 0.2)


def stock(pipe, **job):
    """Its pixels, as [frames, height, width, colour], and what was said of them."""
    result = compare_job(pipe, Job(**{"steps": 1, **job}), Candidates())
    return SimpleNamespace(frames=result.stock.previews[0, 0].pixels, notes=result.notes)


@pytest.mark.parametrize(
    "model, bytes_a_weight, free, expected",
    [
        (FLUX, 2, 11, "layers"),
        (FLUX, 2, 23, "layers"),
        (FLUX, 2, 30.5, "models"),
        (FLUX, 2, 78, "none"),
        (SDXL, 4, 7.2, "layers"),  # a GTX 1080
        (SDXL, 2, 5.2, "layers"),
        (SDXL, 2, 7, "models"),
        (SDXL, 2, 11, "none"),
        (SD15, 4, 7.2, "models"),
        (SD15, 2, 5.2, "none"),
    ],
)
def test_offloading_is_no_finer_than_the_card_needs(model, bytes_a_weight, free, expected):
    assert placement.choose_offload([size * GB * bytes_a_weight / 2 for size in model], free * GB) == expected


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 30 * GB), min_size=1, max_size=4), st.integers(GB, 80 * GB), st.booleans())
def test_what_stays_on_the_card_always_leaves_room_for_a_step(sizes, free, by_model):
    offload = placement.choose_offload(sizes, free, by_model)
    assert offload == "layers" or free - (max if offload == "models" else sum)(sizes) >= 1.5 * GB
    assert by_model or offload != "models"


@pytest.mark.parametrize("make", [sd_pipeline, tiny_pipelines.ddpm])
def test_a_pipeline_offloaded_by_layer_is_patched_and_gives_the_same_picture(make, monkeypatch):
    offload = accelerate.cpu_offload  # diffusers numbers the device, and accelerate cannot send weights to "cpu:0"
    monkeypatch.setattr(accelerate, "cpu_offload", lambda model, device, **more: offload(model, CPU, **more))
    pipe = make()
    expected = stock(pipe, steps=2)
    placement.place(pipe, CPU, free=0)
    offloaded = compare_job(pipe, Job(steps=2), settings_to_try(["chunked"], None))
    (patched,) = offloaded.rows
    assert all(weight.is_meta for weight in pipe.unet.parameters())
    assert torch.equal(offloaded.stock.previews[0, 0].pixels, expected.frames) and patched.psnr > 80
    assert {row.backend for row in patched.report.calls} == {"chunked"}
    assert "too large for this GPU" in offloaded.notes[0] and not expected.notes


@pytest.mark.parametrize(
    "device, architecture, expected",
    [
        (Device("rocm", "Radeon RX 6800"), "gfx1030", torch.float16),
        (Device("rocm", "Radeon RX 5700"), "gfx1010:xnack-", torch.float16),
        (Device("rocm", "Radeon VII"), "gfx906:sramecc+:xnack-", torch.float16),
        (Device("rocm", "Radeon RX 7900 XTX"), "gfx1100", torch.bfloat16),
        (Device("rocm", "Radeon RX 9070"), "gfx1201", torch.bfloat16),
        (Device("rocm", "MI300X"), "gfx942:sramecc+:xnack-", torch.bfloat16),
        (EXAMPLES["GTX 1080 (Pascal)"], "", torch.float32),
        (EXAMPLES["RTX 2080, T4 (Turing)"], "", torch.float16),
        (EXAMPLES["RTX 4090 (Ada)"], "", torch.bfloat16),
    ],
)
def test_each_card_gets_a_number_format_that_it_has(device, architecture, expected):
    assert placement.number_format(device, architecture) == expected


def test_an_unconditional_model_runs_in_the_format_that_a_recent_card_gets(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "describe", lambda device: EXAMPLES["RTX 4090 (Ada)"])
    tiny_pipelines.ddpm().save_pretrained(tmp_path)
    pipe = load_pipeline(str(tmp_path), CPU)[0]
    assert stock(pipe).frames.shape == (1, 8, 8, 3) and pipe.dtype == torch.float16


@pytest.mark.parametrize("variant", ["fp16", "bf16"])
def test_a_folder_with_only_a_variants_weights_loads(tmp_path, variant):
    pipe = sd_pipeline()
    pipe.save_pretrained(tmp_path, variant=variant)
    assert torch.equal(stock(load_pipeline(str(tmp_path), CPU)[0]).frames, stock(pipe).frames)


def test_pickles_missing_weights_and_loras_are_told_apart(tmp_path):
    for name in ("pickled", "incomplete"):
        tiny_pipelines.ddpm().save_pretrained(tmp_path / name, safe_serialization=name != "pickled")
    (tmp_path / "incomplete/unet/diffusion_pytorch_model.safetensors").unlink()
    (tmp_path / "model.gguf").write_bytes(b"GGUF\xff")
    (tmp_path / "lora").mkdir()
    save_file({"vae.decoder.lora_A.weight": torch.ones(1)}, tmp_path / "lora/weights.safetensors")
    for name, words in [
        ("pickled", "only as pickles .* Use the model's .safetensors version"),
        ("incomplete", "weights are missing .* Download it again"),
        ("pickled/model_index.json", "only as pickles"),  # which stands for its folder
        ("model.gguf", "model.gguf is damaged, or not in a format that can be loaded here. Give a hub id"),
        ("lora", "it is a LoRA"),
        ("lora/weights.safetensors", "it is a LoRA"),
    ]:
        with pytest.raises(InputError, match=words):
            load_pipeline(str(tmp_path / name), CPU)


@pytest.mark.parametrize(
    "status, code, words",
    [
        (401, "GatedRepo", "is gated. Accept its licence at https://huggingface.co/maker/model, then log in"),
        (404, "RepoNotFound", "no folder or public model named maker/model.*log in"),
        (404, "EntryNotFound", "it is a LoRA"),
    ],
)
def test_the_hubs_refusals_are_told_apart(monkeypatch, status, code, words):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        try:
            with pytest.raises(InputError, match=words):
                load_pipeline("maker/model", CPU)
        finally:
            hub.shutdown()


@pytest.mark.parametrize("make, own", [(sd_pipeline, 16), (tiny_pipelines.ddpm, 8)])
def test_either_side_can_be_given_alone_and_the_model_keeps_its_own_size(make, own):
    pipe = make()
    for size in ({"width": 24}, {"height": 24}, {"width": 32, "height": 24}, {}):
        assert stock(pipe, **size).frames.shape[1:3] == (size.get("height", own), size.get("width", own))


@pytest.mark.parametrize(
    "make, size, words, mended",
    [
        (tiny_pipelines.cogvideox, {"width": 64, "height": 40}, "multiples of 16 .* height 32 for 40", {"height": 32}),
        (tiny_pipelines.ddpm, {"width": 9}, "multiples of 2 .* width 8 for 9", {"width": 8}),
        (tiny_pipelines.ddpm, {"width": -8}, "Width is -8", {"width": 8}),
    ],
)
def test_a_size_that_cannot_be_made_is_named_with_one_that_can(make, size, words, mended):
    pipe = make()
    with pytest.raises(InputError, match=words):
        stock(pipe, **size)
    assert not stock(pipe, **size | mended).notes


def test_frames_that_the_model_rounds_are_pointed_out():
    result = stock(tiny_pipelines.wan(), width=16, height=16, frames=12)
    assert result.notes == ["Frames was set to 12, and this model made 13 instead."]


@pytest.mark.parametrize("part", ["tokenizer", "transformer"])
def test_a_folder_that_lacks_a_part_is_told_which(tmp_path, part):
    tiny_pipelines.wan().save_pretrained(tmp_path)
    shutil.rmtree(tmp_path / part)
    with pytest.raises(InputError, match=f"lacks {part}/"):
        load_pipeline(str(tmp_path), CPU)


def test_a_hub_that_cannot_be_reached_is_not_taken_for_a_lora(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="could not be downloaded"):
        load_pipeline("google/never-downloaded", CPU)
