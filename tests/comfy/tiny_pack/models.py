"""Tiny models with random weights. As a script for ComfyUI's interpreter, it writes their files."""

import json
import logging
import sys
from pathlib import Path

import torch

_MMDIT = {
    "double_blocks.0.img_attn.norm.key_norm.weight": (128,),
    "double_blocks.0.img_attn.norm.key_norm.scale": (128,),  # its name in older versions
    "single_blocks.0.x": (1,),
    "img_in.weight": (256, 64),
    "txt_in.weight": (256, 64),
}

# The few tensor shapes from which ComfyUI works out a family and its size, and settings to lay over that.
FAMILIES = {
    "sd15": (
        {
            "input_blocks.0.0.weight": (320, 4, 3, 3),
            "input_blocks.1.0.in_layers.0.weight": (320,),
            "input_blocks.1.0.out_layers.3.weight": (320, 320, 3, 3),
            "input_blocks.1.1.proj_in.weight": (320, 320, 1, 1),
            "input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight": (320, 768),
        },
        {"transformer_depth_output": [1, 1], "transformer_depth_middle": -1},
    ),
    "flux": (
        {**_MMDIT, "vector_in.in_layer.weight": (256, 768), "guidance_in.in_layer.weight": (1,)},
        {"hidden_size": 256, "num_heads": 2, "context_in_dim": 64},
    ),
    "wan": (
        {
            "head.modulation": (1, 2, 256),
            "head.head.weight": (64, 256),
            "blocks.0.ffn.0.weight": (256, 256),
            "patch_embedding.weight": (256, 16, 1, 2, 2),
        },
        {},
    ),
    "hunyuan_video": (
        {
            "txt_in.individual_token_refiner.blocks.0.norm1.weight": (256,),
            "txt_in.input_embedder.weight": (256, 64),
            "img_in.proj.weight": (256, 16, 1, 2, 2),
            "final_layer.linear.weight": (64, 256),
            **dict.fromkeys(["vector_in.x", "guidance_in.x", "double_blocks.0.x", "single_blocks.0.x"], (1,)),
        },
        {},
    ),
    "ltxv": (
        {
            "adaln_single.emb.timestep_embedder.linear_1.bias": (128,),
            "transformer_blocks.0.attn2.to_k.weight": (128, 128),
        },
        {"num_attention_heads": 2, "attention_head_dim": 64, "caption_channels": 64},
    ),
    "pixart": ({"t_block.1.weight": (1,), "blocks.0.x": (1,), "y_embedder.y_embedding": (120, 4096)}, {}),
    "hunyuan_dit": (
        {
            "mlp_t5.0.weight": (1,),
            "blocks.0.x": (1,),
            "x_embedder.proj.weight": (256, 4, 2, 2),
            "extra_embedder.0.weight": (1, 1),
        },
        {"num_heads": 4, "text_states_dim": 64, "text_states_dim_t5": 64, "text_len": 16, "text_len_t5": 16},
    ),
    "qwen_image": (
        {"txt_norm.weight": (64,), "img_in.weight": (256, 64), "transformer_blocks.0.x": (1,)},
        {"num_attention_heads": 2, "joint_attention_dim": 64},
    ),
    "z_image": (
        {"cap_embedder.1.weight": (3840, 64), "noise_refiner.0.attention.k_norm.weight": (128,), "layers.0.x": (1,)},
        {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_refiner_layers": 1},
    ),
    "h3": (
        {
            "video_patch_proj.weight": (128, 96),
            "audio_patch_proj.weight": (128, 32),
            "final_layer.video_out.weight": (96, 128),
            "final_layer.audio_out.weight": (32, 128),
            "blocks.0.attn.q_norm.weight": (128,),
            "blocks.0.attn.qkv_proj.weight": (384, 128),
            "blocks.0.mlp.fc1.weight": (128, 128),
            "token_refiner.blocks.0.x": (1,),
            "condition_proj.weight": (128, 64),
            "time_embedder.proj_in.weight": (64, 256),
            "time_embedder.proj_out.weight": (64, 64),
            "rope.inv_freq": (16,),
        },
        {},
    ),
    "ltx2": (
        {
            "adaln_single.emb.timestep_embedder.linear_1.bias": (128,),
            "audio_adaln_single.linear.weight": (1,),
            "transformer_blocks.0.attn2.to_k.weight": (128, 128),
        },
        {
            **dict.fromkeys(["num_attention_heads", "audio_num_attention_heads", "connector_num_attention_heads"], 2),
            **dict.fromkeys(["attention_head_dim", "connector_attention_head_dim"], 64),
            "audio_attention_head_dim": 32,
            "audio_cross_attention_dim": 64,
            "caption_channels": 64,
        },
    ),
}
SAVED = ("sd15", "wan", "hunyuan_video", "ltxv")  # the others are large on disk, or the loader fixes their width


def randomise(weights, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in weights.items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:  # unit gain, so that attention is neither flat nor saturated
            tensor.copy_(noise / tensor[0].numel() ** 0.5)
        else:
            tensor.copy_(noise * 0.1 + (0 if key.endswith("bias") else 1))
    return weights


def build(name):
    import comfy.model_detection

    shapes, settings = FAMILIES[name]
    hints = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    config = comfy.model_detection.model_config_from_unet(hints, "")
    config.unet_config.update(settings)
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({}, "")
    randomise(model.diffusion_model.state_dict())
    return model


def _write(source, folder):
    sys.path.insert(0, source)
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    logging.disable(logging.WARNING)  # the hints are, on purpose, not whole checkpoints
    import comfy.sd
    import comfy.sd1_clip
    from safetensors.torch import save_file

    def save(weights, stem, metadata=None):
        path = Path(folder) / f"{stem}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({key: value.half().contiguous() for key, value in weights.items()}, str(path), metadata)

    for name in SAVED:
        metadata = {"config": json.dumps({"transformer": FAMILIES[name][1]})} if name == "ltxv" else None
        save(build(name).diffusion_model.state_dict(), f"diffusion_models/tiny_{name}", metadata)

    wan = build("wan").diffusion_model.state_dict()
    save(wan | {"blocks.0.self_attn.to_gate_compress.weight": torch.ones(2, 2)}, "diffusion_models/tiny_gated")
    pair = {"lora_up": torch.zeros(256, 2), "lora_down": torch.zeros(2, 256)}
    for stem in ("turbo_SLA_4step", "slapstick"):
        save({f"diffusion_model.blocks.0.self_attn.q.{side}.weight": x for side, x in pair.items()}, f"loras/{stem}")

    # An SD VAE with no encoder weights, good for decoding alone. Newer versions take its width from these.
    shapes = {
        "decoder.conv_in.weight": (128, 4, 3, 3),
        "post_quant_conv.weight": (4, 4, 1, 1),
        "decoder.up.3.upsample.conv.weight": (128, 128, 3, 3),
    }
    try:
        vae = comfy.sd.VAE(sd={key: torch.zeros(shape) for key, shape in shapes.items()})
    except RuntimeError:  # older ones know only the full width
        full = {"decoder.conv_in.weight": (512, 4, 3, 3), "post_quant_conv.weight": (4, 4, 1, 1)}
        vae = comfy.sd.VAE(sd={key: torch.zeros(shape) for key, shape in full.items()})
    weights = vae.first_stage_model.state_dict()
    decoder = randomise({key: value for key, value in weights.items() if key.startswith(("decoder.", "post_"))})
    save(decoder, "vae/tiny_vae")

    # A whole checkpoint, under the name that the example workflows ask for.
    parts = {
        "model.diffusion_model": build("sd15").diffusion_model.state_dict(),
        "first_stage_model": decoder,
        "cond_stage_model": randomise(comfy.sd1_clip.SD1ClipModel().clip_l.state_dict()),
    }
    whole = {f"{prefix}.{key}": value for prefix, part in parts.items() for key, value in part.items()}
    save(whole, "checkpoints/v1-5-pruned-emaonly-fp16")


if __name__ == "__main__":
    _write(*sys.argv[1:])
