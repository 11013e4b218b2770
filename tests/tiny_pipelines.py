"""Whole diffusers pipelines with random weights, small enough to save, load and run in a moment."""

import diffusers as d
import torch
from families import randomise


def ddpm(seed=0):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["AttnDownBlock2D", "DownBlock2D"], "up_block_types": ["UpBlock2D"] * 2}
    unet = d.UNet2DModel(8, block_out_channels=(8, 8), norm_num_groups=4, layers_per_block=1, **blocks)
    return d.DDPMPipeline(unet, d.DDPMScheduler())


def gives_nan():
    pipe = ddpm()
    pipe.unet.conv_out.bias.data[0] = torch.nan
    return pipe


def _text(config, model):
    from transformers import T5Tokenizer

    vocab = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz")]
    sizes = {"vocab_size": len(vocab), "d_model": 24, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    return {"tokenizer": T5Tokenizer(vocab=vocab, extra_ids=0), "text_encoder": model(config(**sizes)).eval()}


def wan():
    from transformers import UMT5Config, UMT5EncoderModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 16, "num_layers": 1, "text_dim": 24, "ffn_dim": 8}
    return d.WanPipeline(
        **_text(UMT5Config, UMT5EncoderModel),
        transformer=randomise(d.WanTransformer3DModel(**sizes)),
        vae=d.AutoencoderKLWan(base_dim=4, num_res_blocks=1),
        scheduler=d.FlowMatchEulerDiscreteScheduler(),
    )


def cogvideox():
    from transformers import T5Config, T5EncoderModel

    sizes = {"num_attention_heads": 1, "attention_head_dim": 16, "num_layers": 1, "text_embed_dim": 24}
    return d.CogVideoXPipeline(
        **_text(T5Config, T5EncoderModel),
        transformer=d.CogVideoXTransformer3DModel(**sizes, sample_width=4, sample_height=4, sample_frames=5),
        vae=d.AutoencoderKLCogVideoX(block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2),
        scheduler=d.CogVideoXDDIMScheduler(),
    )
