"""Whole diffusers pipelines with random weights, small enough to save, load and run in a moment."""

import diffusers as d
import torch
from attnswitch.measure.loading import without_video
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


def h3_transformer():
    sizes = {"hidden_size": 32, "ffn_dim": 16, "text_dim": 24, "time_embed_hidden_dim": 16, "time_embed_dim": 16}
    heads = {"num_attention_heads": 1, "attention_head_dim": 32, "rope_freq_dim": 4}
    torch.manual_seed(0)
    return randomise(d.MiniMaxH3Transformer3DModel(num_layers=1, num_refiner_layers=1, **sizes, **heads))


def _qwen3_vl():
    """H3 reads its 50th layer."""
    import tokenizers
    import transformers as t

    special = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    words = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocab = {word: number for number, word in enumerate(words)}
    tokenizer = t.Qwen2Tokenizer(vocab=vocab, merges=[], additional_special_tokens=special[1:])
    text = {"vocab_size": len(vocab), "hidden_size": 24, "intermediate_size": 4, "num_hidden_layers": 51, "head_dim": 8}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": 24}
    ids = dict(zip(("vision_start", "vision_end", "image", "video"), range(1, 5), strict=True))
    config = t.Qwen3VLConfig(
        text_config=text | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        vision_config=vision | {"deepstack_visual_indexes": []},
        **{f"{name}_token_id": number for name, number in ids.items()},
    )
    pictures = t.Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 32 * 32, "longest_edge": 64 * 64})
    processor = without_video(t.Qwen3VLProcessor)(pictures, tokenizer)
    return {
        "text_encoder": t.Qwen3VLForConditionalGeneration(config).eval(),
        "tokenizer": tokenizer,
        "processor": processor,
    }


def h3():
    video = {"block_out_channels": (4,) * 6, "layers_per_block": 1, "norm_num_groups": 2, "decoder_num_layers": 1}
    audio = {"encoder_dim": 2, "latent_dim": 32, "num_attention_heads": 1, "decoder_dim": 128}
    audio |= {"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1,),)}
    pipe = d.MiniMaxH3Blocks().init_pipeline()
    pipe.update_components(
        transformer=h3_transformer(),
        vae=d.AutoencoderKLMiniMaxH3(**video, decoder_num_attention_heads=1, decoder_attention_head_dim=16).eval(),
        audio_vae=d.AutoencoderKLMiniMaxH3Audio(**audio, latents_mean=[0] * 32, latents_std=[1] * 32).eval(),
        scheduler=d.MiniMaxH3Scheduler(),
        audio_scheduler=d.MiniMaxH3Scheduler(shift=3.0),
        **_qwen3_vl(),
    )
    return pipe


def ltx2():
    import transformers

    torch.manual_seed(0)
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "a"]
    text = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    gemma = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 16, "patch_size": 8})
    video = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 8}
    sizes = video | {f"audio_{name}": size for name, size in video.items()} | {"caption_channels": 16}
    sizes |= {"cross_attention_dim": 16, "audio_cross_attention_dim": 16, "num_layers": 1}
    connector = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": None}
    connectors = {f"{side}_connector_{name}": size for side in ("video", "audio") for name, size in connector.items()}
    vae = {"latent_channels": 4, "patch_size": 1, "block_out_channels": (8,), "decoder_block_out_channels": (8,)}
    vae |= {"layers_per_block": (1,), "decoder_layers_per_block": (1, 1), "decoder_inject_noise": (False, False)}
    vae |= {"spatio_temporal_scaling": (True,), "decoder_spatio_temporal_scaling": (True,)}
    vae |= {"downsample_type": ("spatial",), "upsample_residual": (False,), "upsample_factor": (1,)}
    audio = {"base_channels": 4, "ch_mult": (1,), "num_res_blocks": 1, "latent_channels": 2, "mel_bins": 8}
    vocoder = {"in_channels": 16, "hidden_channels": 32, "upsample_kernel_sizes": [4, 4], "upsample_factors": [2, 2]}
    return d.LTX2Pipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(),
        vae=d.AutoencoderKLLTX2Video(**vae),
        audio_vae=d.AutoencoderKLLTX2Audio(**audio),
        text_encoder=transformers.Gemma3ForConditionalGeneration(gemma).eval(),
        tokenizer=transformers.GemmaTokenizer(vocab={word: number for number, word in enumerate(words)}, merges=[]),
        connectors=d.pipelines.ltx2.LTX2TextConnectors(caption_channels=16, text_proj_in_factor=2, **connectors),
        transformer=d.LTX2VideoTransformer3DModel(**sizes),
        vocoder=d.pipelines.ltx2.LTX2Vocoder(**vocoder),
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
