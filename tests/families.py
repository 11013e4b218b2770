"""Tiny diffusers models with random weights, and inputs whose masks hide something."""

import diffusers as d
import torch
from torch import randn


def text_mask(*counts, slots=12):
    return torch.arange(slots) < torch.tensor(counts)[:, None]


STEP = torch.tensor([500.0, 300.0])
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
SMALL = {**HEADS, "num_layers": 2}
NARROW = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
SD_DOWN = {**NARROW, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 24}


def text(**more):
    return {"timestep": STEP, "encoder_hidden_states": randn(2, 12, 24), **more}


def padded_text(**more):
    return text(encoder_attention_mask=text_mask(9, 3), **more)


def unet_2d():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return d.UNet2DModel(**NARROW, **blocks), {"sample": randn(2, 3, 16, 16), "timestep": STEP}


def sd15(**config):
    model = d.UNet2DConditionModel(
        **SD_DOWN, up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), attention_head_dim=2, **config
    )
    return model, padded_text(sample=randn(2, 4, 8, 8))


def sdxl():
    model, inputs = sd15(
        use_linear_projection=True,
        transformer_layers_per_block=2,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    )
    return model, {**inputs, "added_cond_kwargs": {"text_embeds": randn(2, 8), "time_ids": randn(2, 6)}}


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return d.AutoencoderKL(**NARROW, **blocks), {"sample": randn(2, 3, 16, 16)}


def pixart():
    model = d.PixArtTransformer2DModel(
        **SMALL, cross_attention_dim=32, caption_channels=24, sample_size=8, use_additional_conditions=False
    )
    return model, padded_text(hidden_states=randn(2, 4, 8, 8))


def sd3():
    model = d.SD3Transformer2DModel(**SMALL, joint_attention_dim=24, caption_projection_dim=32, pooled_projection_dim=8)
    return model, text(hidden_states=randn(2, 16, 8, 8), pooled_projections=randn(2, 8))


FLUX = {**HEADS, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 24, "axes_dims_rope": (4, 6, 6)}


def flux_inputs(**more):
    ids = {"img_ids": torch.rand(16, 3) * 4, "txt_ids": torch.zeros(12, 3)}
    return {**text(hidden_states=randn(2, 16, 64), **ids, **more), "timestep": STEP / 1000}


def flux():
    return d.FluxTransformer2DModel(**FLUX, pooled_projection_dim=8), flux_inputs(pooled_projections=randn(2, 8))


def chroma(dtype=torch.float32):
    mask = torch.cat([text_mask(9, 3), torch.ones(2, 16, dtype=torch.bool)], 1).to(dtype)
    model = d.ChromaTransformer2DModel(**FLUX, approximator_hidden_dim=16, approximator_layers=1)
    return model, flux_inputs(attention_mask=mask)


def qwen_image():
    model = d.QwenImageTransformer2DModel(**SMALL, joint_attention_dim=24, axes_dims_rope=(4, 6, 6))
    more = {"encoder_hidden_states_mask": text_mask(9, 3), "img_shapes": [[(1, 4, 4)]] * 2}
    return model, {**text(hidden_states=randn(2, 16, 64), **more), "timestep": STEP / 1000}


def hunyuan_video():
    model = d.HunyuanVideoTransformer3DModel(
        **HEADS,
        num_layers=1,
        num_single_layers=2,
        num_refiner_layers=1,
        text_embed_dim=24,
        pooled_projection_dim=8,
        rope_axes_dim=(4, 6, 6),
    )
    return model, padded_text(hidden_states=randn(2, 16, 2, 8, 8), pooled_projections=randn(2, 8), guidance=STEP)


def wan():
    return d.WanTransformer3DModel(**SMALL, text_dim=24, ffn_dim=32), text(hidden_states=randn(2, 16, 2, 8, 8))


def ltx_video():
    model = d.LTXVideoTransformer3DModel(**SMALL, cross_attention_dim=32, caption_channels=24)
    return model, padded_text(hidden_states=randn(2, 32, 128), num_frames=2, height=4, width=4)


def ltx2():
    model = d.LTX2VideoTransformer3DModel(
        **HEADS,
        num_layers=3,
        cross_attention_dim=32,
        caption_channels=24,
        audio_num_attention_heads=2,
        audio_attention_head_dim=8,
        audio_cross_attention_dim=16,
    )
    audio = {
        "audio_hidden_states": randn(2, 7, 128),
        "audio_encoder_hidden_states": randn(2, 12, 24),
        "audio_encoder_attention_mask": text_mask(9, 3),
        "audio_num_frames": 7,
    }
    return model, padded_text(hidden_states=randn(2, 32, 128), num_frames=2, height=4, width=4, **audio)


def cogvideox():
    sizes = {"sample_width": 8, "sample_height": 8, "sample_frames": 5, "max_text_seq_length": 12}
    model = d.CogVideoXTransformer3DModel(**SMALL, **sizes, text_embed_dim=24, time_embed_dim=8)
    return model, text(hidden_states=randn(2, 2, 16, 8, 8))


def sana():
    model = d.SanaTransformer2DModel(
        **SMALL, num_cross_attention_heads=2, cross_attention_head_dim=16, cross_attention_dim=32, caption_channels=24
    )
    return model, padded_text(hidden_states=randn(2, 32, 4, 4))


def hunyuan_vae():
    model = d.AutoencoderKLHunyuanVideo(block_out_channels=(8, 8, 8, 8), layers_per_block=1, norm_num_groups=4)
    return model, {"sample": randn(1, 3, 9, 16, 16)}


def wan_vae():
    return d.AutoencoderKLWan(base_dim=8, num_res_blocks=1), {"sample": randn(1, 3, 5, 32, 32)}


def lumina2():
    model = d.Lumina2Transformer2DModel(
        hidden_size=48,
        num_layers=1,
        num_refiner_layers=1,
        num_attention_heads=4,
        num_kv_heads=2,
        multiple_of=16,
        axes_dim_rope=(4, 4, 4),
        cap_feat_dim=24,
    )
    return model, {**padded_text(hidden_states=randn(2, 16, 8, 8)), "timestep": STEP / 1000}


def auraflow():
    model = d.AuraFlowTransformer2DModel(
        **HEADS, num_mmdit_layers=1, num_single_dit_layers=1, joint_attention_dim=24, caption_projection_dim=32
    )
    return model, text(hidden_states=randn(2, 4, 8, 8))


# The mask forms that each must show in its report. The last three have no code or fact sheet of their own.
FAMILIES = {
    "unet_2d": (unet_2d, {"none"}),
    "sd15": (sd15, {"none", "padding"}),
    "sdxl": (sdxl, {"none", "padding"}),
    "vae": (vae, {"none"}),
    "pixart": (pixart, {"none", "padding"}),
    "sd3": (sd3, {"none"}),
    "flux": (flux, {"none"}),
    "chroma": (chroma, {"bias"}),
    "chroma_bool": (lambda: chroma(torch.bool), {"groups"}),
    "qwen_image": (qwen_image, {"padding"}),
    "hunyuan_video": (hunyuan_video, {"padding", "segments"}),
    "wan": (wan, {"none"}),
    "ltx_video": (ltx_video, {"none", "padding"}),
    "ltx2": (ltx2, {"none", "padding"}),
    "cogvideox": (cogvideox, {"none"}),
    "sana": (sana, {"padding"}),
    "hunyuan_vae": (hunyuan_vae, {"segments"}),
    "wan_vae": (wan_vae, {"none"}),
    "lumina2": (lumina2, {"none", "padding"}),
    "auraflow": (auraflow, {"none"}),
}


def randomise(model):
    """Unit gain everywhere: models start with gates at zero, which would hide any attention."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, weight[0].numel() ** -0.5)
        else:
            weight.data.normal_(0 if name.endswith("bias") else 1, 0.1)
    return model.eval()


def build(name):
    torch.manual_seed(0)
    model, inputs = FAMILIES[name][0]()
    return randomise(model), inputs


def output(model, inputs):
    with torch.no_grad():
        return torch.cat([part.flatten() for part in model(**inputs, return_dict=False)])


def distance(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def psnr(actual, expected):
    return -10 * float((actual.double() - expected.double()).square().mean().log10())


def sd_pipeline(controlnet=False):
    """With a real CLIP text encoder and a tokenizer of single letters."""
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    words = ["<|startoftext|>", "<|endoftext|>"]
    words += [letter + end for letter in "abcdefghijklmnopqrstuvwxyz," for end in ("", "</w>")]
    config = CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=24,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    unet = build("sd15")[0]
    unet.register_to_config(sample_size=8)
    parts = {
        "unet": unet,
        "vae": build("vae")[0],
        "text_encoder": CLIPTextModel(config).eval(),
        "tokenizer": CLIPTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[], model_max_length=77),
        "scheduler": d.EulerDiscreteScheduler(steps_offset=1),
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }
    if not controlnet:
        return d.StableDiffusionPipeline(**parts)
    control = d.ControlNetModel(**SD_DOWN, attention_head_dim=2, conditioning_embedding_out_channels=(8, 8))
    return d.StableDiffusionControlNetPipeline(**parts, controlnet=randomise(control))
