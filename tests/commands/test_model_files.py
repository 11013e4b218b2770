"""The files that ComfyUI's templates load, with tiny weights under their public key names."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import accelerate
import diffusers
import gguf
import peft
import pytest
import tiny_pipelines
import torch
from attnswitch import InputError
from attnswitch.cli.main import main
from attnswitch.measure import placement
from attnswitch.measure.job import Job
from attnswitch.measure.loading import Parts, load_pipeline
from backends.libraries import folder_of
from families import distance, output
from imageio_ffmpeg import read_frames
from PIL import Image
from safetensors.torch import load_file, save_file

CPU = torch.device("cpu")
# diffusers' names, and those of Wan's own checkpoints.
ORIGINAL = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    **{"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": "", "norm2": "norm3"},
    **{"net.0.proj": "0", "net.2": "2", "proj_out": "head.head", "0.scale_shift_table": "0.modulation"},
    "scale_shift_table": "head.modulation",
}


def original(name):
    for ours, theirs in ORIGINAL.items():
        name = name.replace(ours, theirs)
    return name


@pytest.fixture
def wan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (pipe := tiny_pipelines.wan()).save_pretrained("wan")
    return pipe.transformer


def result(model):
    generator = torch.Generator().manual_seed(0)
    latent, text = torch.randn(1, 16, 1, 4, 4, generator=generator), torch.randn(1, 3, 24, generator=generator)
    given = {"hidden_states": latent.to(model.dtype), "encoder_hidden_states": text.to(model.dtype)}
    return output(model, given | {"timestep": torch.tensor([500])})


def loaded(**parts):
    pipe, notes = load_pipeline("wan", CPU, Parts(**parts))
    return pipe.transformer, " ".join(notes)


def quantised(model, form):
    """Writes file.safetensors, and rounds the model's own weights to what it holds."""
    dtype = {"e5m2": torch.float8_e5m2, "int8": torch.int8}.get(form, torch.float8_e4m3fn)
    tensors, layers = {}, {}
    for name, weight in model.state_dict().items():
        key, layer = original(name), original(name).removesuffix(".weight")
        if form in ("plain", "e5m2"):
            tensors[key] = weight.to(dtype)
            weight.copy_(tensors[key])
        elif weight.ndim == 2 and name.startswith("blocks"):
            scale = weight.abs().max() / (127 if form == "int8" else 448)
            tensors[key] = ((weight / scale).round() if form == "int8" else weight / scale).to(dtype)
            tensors[f"{layer}.{'scale_weight' if form in ('Comfy-Org', 'Kijai') else 'weight_scale'}"] = scale
            layers[layer] = {"format": "int8_tensorwise" if form == "int8" else "float8_e4m3fn"}
            weight.copy_(tensors[key].float() * scale)
        else:
            tensors[key] = weight.clone()
    if form in ("Comfy-Org", "Kijai"):
        tensors["scaled_fp8"] = torch.zeros(2 if form == "Kijai" else 0, dtype=dtype)
        tensors |= {f"{layer}.scale_input": torch.ones(()) for layer in layers if form == "Comfy-Org"}
    if form in ("markers", "int8"):
        tensors |= {
            f"{name}.comfy_quant": torch.tensor([*json.dumps(own).encode()]).byte() for name, own in layers.items()
        }
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if form == "metadata" else None
    save_file(tensors, "file.safetensors", metadata)
    return ("file.safetensors",)


def lora(model, prefix="diffusion_model.", differences=(), pairs=("blocks.0.attn1.to_v", "blocks.0.ffn.net.2"), **more):
    """Writes lora.safetensors, and adds it to the model's own weights at a strength of one half."""
    weights, tensors, generator = model.state_dict(), more, torch.Generator().manual_seed(1)
    for layer in pairs:
        rows, columns = weights[f"{layer}.weight"].shape
        up, down = (torch.randn(shape, generator=generator) / 3 for shape in ((rows, 2), (2, columns)))
        parts = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(3.0)}
        tensors |= {f"{original(layer)}.{part}": value for part, value in parts.items()}
        weights[f"{layer}.weight"] += 0.5 * 1.5 * up @ down
    for name in differences:
        key = original(name).replace(".weight", ".diff").replace(".bias", ".diff_b")
        tensors[key] = torch.randn(weights[name].shape, generator=generator) / 3
        weights[name] += 0.5 * tensors[key]
    save_file({prefix + name: value for name, value in tensors.items()}, "lora.safetensors")
    return ("lora.safetensors:0.5",)


@pytest.mark.parametrize("form", ["plain", "e5m2", "Comfy-Org", "Kijai", "markers", "metadata"])
def test_an_fp8_file_stays_narrow_and_takes_a_lora_as_in_full_precision(wan, form, monkeypatch):
    files = quantised(wan, form)
    model, _ = loaded(transformers=files)
    assert distance(result(model), result(wan)) < 1e-6 and model.dtype == torch.float32
    assert {weight.itemsize for weight in model.blocks.parameters() if weight.ndim == 2} == {1}
    plain = result(wan)
    pipe, notes = load_pipeline(
        "wan", CPU, Parts(transformers=files, loras=lora(wan, differences=["blocks.0.attn1.to_v.bias"]))
    )
    assert distance(result(pipe.transformer), result(wan)) < 1e-5 < 0.05 < distance(plain, result(wan)) and not notes
    monkeypatch.setattr(
        "accelerate.cpu_offload", lambda model, _, real=accelerate.cpu_offload, **more: real(model, CPU, **more)
    )
    placement.place(pipe, CPU, free=0)
    assert distance(result(pipe.transformer), result(wan)) < 1e-5


DIFFERENCES = ["patch_embedding.weight", "blocks.0.attn1.norm_q.weight", "blocks.0.norm2.bias", "proj_out.weight"]


@pytest.mark.parametrize(
    "options",
    [
        {"differences": DIFFERENCES},
        {"differences": DIFFERENCES, "pairs": ()},
        {"prefix": ""},
        {"differences": ["blocks.0.attn1.to_v.bias", "blocks.0.attn2.to_k.bias"]},
        {"pairs": ["condition_embedder.time_embedder.linear_1", "blocks.0.attn2.to_q"]},
    ],
)
def test_a_lora_is_applied_whole(wan, options):
    plain = result(wan)
    model, notes = loaded(loras=lora(wan, **options))
    assert distance(result(model), result(wan)) < 1e-5 < 0.01 < distance(plain, result(wan)) and not notes


def as_kohya(key):
    layer, ending = re.fullmatch(r"diffusion_model\.(.+?)(\.(?:lora_|alpha|diff).*)", key).groups()
    return f"lora_unet_{layer.replace('.', '_')}{ending}"


@pytest.mark.parametrize("renamed", [as_kohya, lambda key: key.replace("diffusion_model.", "transformer.")])
@pytest.mark.parametrize("differences", [(), ["blocks.0.attn1.norm_q.weight", "blocks.0.attn1.to_v.bias"]])
def test_a_lora_under_other_trainers_names_is_applied_whole(wan, renamed, differences):
    files = lora(wan, differences=differences, pairs=["blocks.0.attn1.to_v", "blocks.0.attn1.to_out.0"])
    save_file({renamed(key): value.clone() for key, value in load_file("lora.safetensors").items()}, "lora.safetensors")
    model, notes = loaded(loras=files)
    assert distance(result(model), result(wan)) < 1e-5 and not notes


@pytest.mark.parametrize("form", ["plain", "Kijai"])
def test_a_difference_reaches_an_fp8_weight_and_a_table(wan, form):
    files, change = quantised(wan, form), torch.randn(1, 6, 16)
    loras = lora(wan, differences=["blocks.0.attn1.to_v.weight"], **{"blocks.0.modulation.diff": change})
    wan.blocks[0].scale_shift_table.data += 0.5 * change
    model, notes = loaded(transformers=files, loras=loras)
    assert distance(result(model), result(wan)) < 1e-5 and not notes


def test_a_lora_that_diffusers_saved_keeps_its_alpha(wan):
    down, up, layer = torch.randn(2, 16), torch.randn(16, 2), "blocks.0.attn1.to_v"
    pair = {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
    metadata = {"r": 2, "lora_alpha": 6, "target_modules": [layer]}
    diffusers.WanPipeline.save_lora_weights(
        ".", pair, weight_name="own.safetensors", transformer_lora_adapter_metadata=metadata
    )
    wan.get_submodule(layer).weight.data += 3 * up @ down
    assert distance(result(loaded(loras=["own.safetensors"])[0]), result(wan)) < 1e-5


def test_an_adapter_that_a_model_saved_and_a_lora_in_diffusers_old_form_load(wan):
    plain, layer = copy.deepcopy(wan), "blocks.0.attn1.to_v"
    wan.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_v"], init_lora_weights=False))
    wan.save_lora_adapter(".", weight_name="adapter.safetensors")
    assert distance(result(loaded(loras=["adapter.safetensors"])[0]), result(wan)) < 1e-5
    pair = {"down": torch.randn(2, 16), "up": torch.randn(16, 2)}
    save_file({f"transformer.{layer}.lora.{side}.weight": value for side, value in pair.items()}, "old.safetensors")
    plain.get_submodule(layer).weight.data += pair["up"] @ pair["down"]
    assert distance(result(loaded(loras=["old.safetensors"])[0]), result(plain)) < 1e-5


def test_ltx_2_runs_from_its_checkpoint_a_picture_and_a_lora_with_one_pass_in_a_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (own := tiny_pipelines.ltx2()).save_pretrained("ltx")
    weights = {f"model.diffusion_model.{name}": weight for name, weight in own.transformer.state_dict().items()}
    for ours, theirs in {"proj_in": "patchify_proj", "time_embed.": "adaln_single.", "norm_q": "q_norm"}.items():
        weights = {name.replace(ours, theirs): weight for name, weight in weights.items()}
    save_file(weights | {"vae.x": torch.ones(1)}, "ltx.safetensors")
    down, up, layer = torch.randn(2, 16), torch.randn(16, 2), "transformer_blocks.0.attn1.to_q"
    pair = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(1.0)}
    save_file({f"diffusion_model.{layer}.{name}": value for name, value in pair.items()}, "lora.safetensors")
    parts = Parts(config="ltx", loras=("lora.safetensors",), from_picture=True)
    pipe, (note,) = load_pipeline("ltx.safetensors", CPU, parts)
    torch.testing.assert_close(pipe.transformer.get_submodule(layer).get_delta_weight("lora0"), up @ down / 2)
    passes = []
    pipe.transformer.proj_out.register_forward_hook(lambda module, inputs, out: passes.append(len(out)))
    job = Job(["a"], steps=2, width=32, height=32, frames=1, guidance_scale=1, image=Image.new("RGB", (32, 32)))
    assert job.generate(pipe, 0)["audio"][0] is not None and passes == [1, 1] and "Only the transformer" in note


@pytest.mark.parametrize(
    "shape,family", [((3072, 48), "2.2-TI2V-5B"), ((5120, 36), "2.2-I2V"), ((1536, 16), "2.1-T2V")]
)
def test_a_bare_wan_transformer_is_told_its_own_family(tmp_path, shape, family):
    weights = {"patch_embedding.weight": torch.zeros(*shape, 1, 2, 2), "head.modulation": torch.zeros(1)}
    save_file(weights, path := tmp_path / "bare.safetensors")
    with pytest.raises(InputError, match=f"Wan-AI/Wan{family}"):
        load_pipeline(str(path), CPU)


def test_h3s_sound_is_the_same_when_it_is_offloaded_by_layer():
    pipe, job = tiny_pipelines.h3(), Job(steps=2, width=32, height=32, frames=124)
    plain = job.generate(pipe, 0)["audio"]
    placement.place(pipe, CPU, free=0)
    torch.testing.assert_close(job.generate(pipe, 0)["audio"], plain)


def test_two_loras_add_up_and_each_key_that_is_left_out_is_named(wan):
    extra = {"blocks.0.diff_m": torch.ones(1, 6, 16), "img_emb.proj.0.diff": torch.ones(4)}
    extra |= {f"blocks.1.self_attn.q.lora_{side}.weight": torch.ones(2, 2) for side in ("up", "down")}
    lora(wan, differences=["blocks.0.attn1.to_v.bias"], **extra)
    model, notes = loaded(loras=lora(wan, differences=["blocks.0.attn1.to_v.bias"], **extra) * 2)
    assert distance(result(model), result(wan)) < 1e-5
    assert all(name in notes for name in ("blocks.0.diff_m", "img_emb.proj.0.diff", "blocks.1.attn1.to_q"))


def test_an_int8_file_is_refused_by_its_own_name_without_comfy_kitchen(wan, monkeypatch):
    monkeypatch.setattr(diffusers.utils, "is_comfy_kitchen_available", lambda: False, raising=False)
    with pytest.raises(InputError, match="is int8, which needs comfy-kitchen.* fp8_scaled, bf16 or GGUF"):
        loaded(transformers=quantised(wan, "int8"))


@pytest.mark.skipif(not hasattr(diffusers, "ComfyQuantizationConfig"), reason="this diffusers cannot load it")
def test_an_int8_file_runs_with_comfy_kitchen(wan):
    quantised(wan, "int8")
    script = "import test_model_files as t; print(t.result(t.loaded(transformers=['file.safetensors'])[0]).tolist())"
    paths = os.pathsep.join(map(str, [folder_of("comfy-kitchen"), *Path(__file__).parents[:2]]))
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": paths})
    assert distance(torch.tensor(json.loads(printed.splitlines()[-1])), result(wan)) < 0.05


def test_an_all_in_one_checkpoint_runs_and_a_bare_transformer_is_told_what_to_type(wan):
    wan = copy.deepcopy(wan)
    wan.proj_out.weight.data *= 2
    weights = {original(name): weight for name, weight in wan.state_dict().items()}
    whole = {f"model.diffusion_model.{name}": weight for name, weight in weights.items()}
    save_file(whole | {"vae.conv1.weight": torch.ones(1), "text_encoders.umt5xxl.x": torch.ones(1)}, "aio.safetensors")
    pipe, (note,) = load_pipeline("aio.safetensors", CPU, Parts(config="wan"))
    assert distance(result(pipe.transformer), result(wan)) < 1e-6 and "Only the transformer is from aio" in note
    save_file(weights, "bare.safetensors")
    writer = gguf.GGUFWriter("bare.gguf", "wan")
    for name, weight in weights.items():
        writer.add_tensor(name, weight.flatten(3).numpy() if weight.ndim > 4 else weight.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    for name in ("bare.safetensors", "bare.gguf"):
        with pytest.raises(InputError, match=rf"is a transformer alone.* run Wan-AI/\S+ --transformer {name}`"):
            load_pipeline(name, CPU)


def test_a_file_of_a_model_that_was_trained_sparse_is_known_by_its_layers(wan):
    save_file(
        {original(name): weight for name, weight in wan.state_dict().items()}
        | {"blocks.0.to_gate_compress.weight": torch.ones(1)},
        "file.safetensors",
    )
    assert "to_gate_compress" in loaded(transformers=["file.safetensors"])[0].attnswitch_trained_sparse


@pytest.mark.parametrize(
    "name, shift, kind, key",
    [
        (None, 5.0, "FlowMatchEulerDiscreteScheduler", "shift"),
        ("unipc", 8.0, "UniPCMultistepScheduler", "flow_shift"),
        ("lcm", 5.0, "FlowMatchLCMScheduler", "shift"),
        ("dpmpp_2m", None, "DPMSolverMultistepScheduler", "flow_shift"),
    ],
)
def test_the_scheduler_and_the_shift_set_the_noise_levels(wan, name, shift, kind, key):
    scheduler = load_pipeline("wan", CPU, Parts(scheduler=name, shift=shift))[0].scheduler
    scheduler.set_timesteps(4)
    assert (type(scheduler).__name__, scheduler.config[key]) == (kind, shift or 1)
    even = torch.tensor([1, 0.75, 0.5, 0.25])
    shifted = (shift or 1) * even / (1 + ((shift or 1) - 1) * even)
    torch.testing.assert_close(scheduler.sigmas[:4], shifted, atol=2e-3, rtol=0)
    job = ["run", "wan", "--steps", "2", "--width", "16", "--height", "16", "--frames", "1"]
    assert main([*job, "--scheduler", name or "euler", "--shift", "3"]) == 0


@pytest.mark.parametrize(
    "parts, words",
    [
        (Parts(scheduler="eular"), "There is no scheduler 'eular'. Give euler"),
        (Parts(shift=0), "The shift is 0"),
        (Parts(scheduler="DDIMScheduler"), "does not suit a flow model"),
    ],
)
def test_a_scheduler_that_cannot_be_used_is_refused(wan, parts, words):
    with pytest.raises(InputError, match=words):
        load_pipeline("wan", CPU, parts)


def test_a_folder_with_only_a_modular_index_runs_and_its_clip_has_sound(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_pipelines.h3().save_pretrained("h3")
    index = json.loads(Path("h3/modular_model_index.json").read_text())
    index["processor"] = [*(kind := ["transformers", "Qwen3VLProcessor"]), {"type_hint": kind}]
    for name, part in index.items():
        if isinstance(part, list):  # as the published one does
            part[2] |= {"pretrained_model_name_or_path": "MiniMaxAI/MiniMax-H3", "subfolder": name}
    Path("h3/modular_model_index.json").write_text(json.dumps(index))
    Image.new("RGB", (32, 32), "red").save("first.png")
    job = "run h3 --device cpu --steps 3 --width 32 --height 32 --frames 124 --image first.png --shift 6 --json"
    assert not Path("h3/model_index.json").exists() and main([*job.split(), "--backend", "chunked"]) == 0
    found = json.loads(capsys.readouterr().out)
    about = next(read_frames(found["patched"]["image"]))
    assert (about["fps"], about["audio_codec"]) == (24, "aac") and about["duration"] == pytest.approx(124 / 24, abs=0.1)
    assert found["audio_psnr"] > 60
