"""Test nodes: tiny models and prompts, what other packs do to a model, and ways to look inside the server."""

import base64
import contextlib
import dataclasses
import gc
import itertools
import json
import sys
import time
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import comfy.model_management
import comfy.nested_tensor
import torch
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules.model import normal_attention
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrappersMP

from . import calls, models, packs, wrapper

NODE_CLASS_MAPPINGS = {}
HOOK = "optimized_attention_override"
_INT, _MODEL = ("INT", {"min": 0, "max": 1 << 30}), ("MODEL",)
_state = {"loads": 0, "seconds": None, "calls": []}
_built = weakref.WeakSet()


def _node(*returns, **inputs):
    def register(function):
        NODE_CLASS_MAPPINGS[function.__name__] = type(
            function.__name__,
            (),
            {
                "INPUT_TYPES": staticmethod(lambda: {"required": inputs}),
                "RETURN_TYPES": returns,
                "FUNCTION": "run",
                "run": staticmethod(function),
                "CATEGORY": "tests",
                "OUTPUT_NODE": not returns,
            },
        )

    return register


def _noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def _wrapped(model, kind, function):
    model = model.clone()
    model.add_wrapper(kind, function)
    return (model,)


def _count_load(*arguments):
    _state["loads"] += 1


@_node("MODEL", name=(list(models.FAMILIES),))
def TinyModel(name):
    model, cpu = models.build(name), torch.device("cpu")
    _built.add(model.diffusion_model)
    patcher = ModelPatcher(model, cpu, cpu)
    patcher.add_callback(CallbacksMP.ON_LOAD, _count_load)
    return (patcher,)


@_node("CONDITIONING", width=_INT, seed=_INT, tokens=_INT, live=_INT, nonce=_INT)
def TinyText(width, seed, tokens, live, nonce):
    """Random tokens in place of a text encoder. With `live` above 0, a mask keeps only that many."""
    text = _noise(1, tokens, width, seed=seed)
    extra = {"pooled_output": _noise(1, 768, seed=seed)}
    if live:
        mask = (torch.arange(tokens) < live).long()[None]
        extra.update(attention_mask=mask, attention_mask_mt5xl=mask, conditioning_mt5xl=text.clone())
    return ([[text, extra]],)


@_node("CLIP", "VAE")
def TinyWanParts():
    """A stand-in for Wan's text encoder, and its VAE at a small width."""
    from comfy.ldm.wan.vae import WanVAE
    from comfy.sd import VAE

    def encode(words):
        return [[_noise(1, 16, 4096, seed=words), {}]]

    weights = WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True]).state_dict()
    return SimpleNamespace(tokenize=len, encode_from_tokens_scheduled=encode), VAE(sd=models.randomise(weights))


@_node("*", name=("STRING",))
def TinySoundParts(name):
    """One stand-in for H3's or LTX-2's text encoder and VAEs."""

    def text(words):
        return [[_noise(1, 16, 64 if name == "h3" else 128), {"attention_mask": torch.ones(1, 16, dtype=torch.long)}]]

    audio = SimpleNamespace(latent_frequency_bins=16, num_of_latents_from_frames=lambda *_: 6)
    parts = SimpleNamespace(first_stage_model=audio, latent_channels=8, sample_rate=16000)
    parts.tokenize, parts.encode_from_tokens_scheduled = lambda words, **_: words, text
    parts.encode = lambda pixels: _noise(1, 24, 1, pixels.shape[1] // 16, pixels.shape[2] // 16)
    return (parts,)


@_node("*", value=("*",))
def TinyPassOn(value):
    return (value,)


@_node("CONDITIONING", conditioning=("CONDITIONING",), size=_INT)
def TinyRegions(conditioning, size):
    """Three prompts on three columns of a Flux image, as one mask over the joint tokens."""
    (text, extra), side = conditioning[0], size // 16
    columns = (torch.arange(side) * 3 // side).repeat(side)
    region = torch.cat([torch.arange(text.shape[1]) * 3 // text.shape[1], columns])
    mask = torch.where(region[:, None] == region, 0.0, -torch.inf)[None]
    return ([[text, {**extra, "attention_mask": mask, "attention_mask_img_shape": (side, side)}]],)


@_node("STYLE_MODEL", "CLIP_VISION_OUTPUT", "VAE", width=_INT)
def TinyStandIns(width):
    """Just enough of each for the stock StyleModelApply and LTXVAddGuide."""

    def encode(pixels):
        frames, rows, columns, _ = pixels.shape
        return _noise(1, 128, (frames + 7) // 8, rows // 32, columns // 32)

    return (
        SimpleNamespace(get_cond=lambda _: _noise(1, 8, width)),
        SimpleNamespace(),
        SimpleNamespace(downscale_index_formula=(8, 32, 32), encode=encode),
    )


@_node("LATENT", latent=("LATENT",))
def TinySound(latent):
    """Joins a silent audio latent to a video's, as LTX-2 takes them."""
    return ({**latent, "samples": comfy.nested_tensor.NestedTensor((latent["samples"], torch.zeros(1, 8, 6, 16)))},)


@_node("IMAGE", vae=("VAE",), samples=("LATENT",))
def TinyAmdDecode(vae, samples):
    """Decodes as on an AMD card, where ComfyUI gives the VAE its split attention."""
    devices = sys.modules[type(vae).decode.__module__].devices
    card = dataclasses.replace(devices.describe(vae.device), kind="rocm")
    block = vae.first_stage_model.decoder.mid.attn_1
    with (
        mock.patch.object(devices, "describe", lambda device: card),
        mock.patch.object(block, "optimized_attention", normal_attention),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", None),
    ):
        image = vae.decode(samples["samples"])
    _state["calls"] = [row.reason for row in vae.attnswitch_router.report().calls]
    return (image,)


@_node("CONTROL_NET")
def TinyControlNet():
    import comfy.cldm.cldm
    import comfy.controlnet

    config = dict(models.build("sd15").model_config.unet_config, hint_channels=3, dtype=torch.float32)
    del config["out_channels"]
    network = comfy.cldm.cldm.ControlNet(**{**config, "transformer_depth_middle": 0})
    models.randomise(network.state_dict())
    return (comfy.controlnet.ControlNet(network, load_device=torch.device("cpu")),)


@_node("MODEL", model=_MODEL)
def TinyLora(model):
    import comfy.sd

    weights = {}
    for key, weight in model.model.state_dict().items():
        if key.endswith(("to_q.weight", "qkv.weight")):
            stem = key.removesuffix(".weight")
            weights[f"{stem}.lora_up.weight"] = _noise(weight.shape[0], 4) * 0.2
            weights[f"{stem}.lora_down.weight"] = _noise(4, weight.shape[1]) * 0.2
    return comfy.sd.load_lora_for_models(model, None, weights, 1.0, 0.0)[:1]


@_node("MODEL", model=_MODEL, kind=(["sharpen", "pytorch", "split", "sub_quad", "out_of_memory", *packs.OVERRIDES],))
def TinyOverride(model, kind):
    """Another pack's override, which overwrites any before it: it alters a call, or picks the kernel."""

    class Greedy(torch.Tensor):
        def reshape(self, *sizes):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def override(func, q, *args, **kwargs):
        if kind == "sharpen":
            return func(q * 2, *args, **kwargs)
        return attention.get_attention_function(kind)(q, *args, **kwargs)

    def short_of_memory(executor, x, *args, **kwargs):
        attention.optimized_attention(*_noise(3, 1, 8, 16).as_subclass(Greedy), 2)

    model = model.clone()
    if kind == "out_of_memory":
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, short_of_memory)
    else:
        model.model_options["transformer_options"][HOOK] = (
            packs.OVERRIDES[kind]() if kind in packs.OVERRIDES else override
        )
    return (model,)


@_node("MODEL", model=_MODEL)
def TinyObjectPatch(model):
    """Another pack's replacement for PixArt's self-attention."""
    model = model.clone()
    model.add_object_patch("diffusion_model.blocks.0.attn.forward", lambda x, **kwargs: x)
    return (model,)


@_node("MODEL", model=_MODEL, kind=(list(packs.REPLACEMENTS),))
def TinyReplace(model, kind):
    """Another pack's code in place of an SD1.5 block's cross-attention."""
    model = model.clone()
    model.set_model_attn2_replace(packs.REPLACEMENTS[kind], "input", 1)
    return (model,)


@_node("MODEL", model=_MODEL)
def TinySteps(model):
    """Records each forward pass's step, attnswitch's settings, and how many torch function modes are on."""
    _state["steps"], _state["modes"] = [], []

    def record(executor, *args, **kwargs):
        (patch,) = model.get_wrappers(WrappersMP.OUTER_SAMPLE, "attnswitch")
        _state["steps"].append(patch.router.context()[3:5])
        _state["modes"].append(torch._C._len_torch_function_stack())
        _state["settings"] = patch.router.settings.arguments
        return executor(*args, **kwargs)

    return _wrapped(model, WrappersMP.DIFFUSION_MODEL, record)


@_node("MODEL", model=_MODEL)
def TinyUpcast(model):
    """In place of the model's own pass, a half-precision call that asks for float32, as ComfyUI does on a Mac."""

    def forward(executor, x, *args, **kwargs):
        q, k, v = (_noise(3, 1, 2, 64, 32) * 3).half()
        out = attention.optimized_attention(q, k, v, 2, None, torch.float32, True, True)
        expected = (q.double() @ k.double().mT / 32**0.5).softmax(-1) @ v.double()
        _state["calls"] = [str(out.dtype), float((out != expected.half()).float().mean())]
        return x

    return _wrapped(model, WrappersMP.DIFFUSION_MODEL, forward)


@_node("MODEL", model=_MODEL)
def TinyClusters(model):
    """In place of the model's own pass, a long call whose tokens form clusters, as a trained model's do."""
    centres = _noise(32, 64)[torch.arange(4096) % 32] * 1.2
    q, k, v = (centres + _noise(3, 1, 1, 4096, 64, seed=1) * 0.3).unbind()
    exact, _state["calls"] = torch.nn.functional.scaled_dot_product_attention(q, k, v), []

    def forward(executor, x, *args, **kwargs):
        out = attention.optimized_attention(q, k, v, 1, skip_reshape=True, skip_output_reshape=True)
        _state["calls"].append(float((out - exact).norm() / exact.norm()))
        return x

    return _wrapped(model, WrappersMP.DIFFUSION_MODEL, forward)


@_node("WANVIDEOMODEL")
def TinyWrapperModel():
    owner, cpu = torch.nn.Module(), torch.device("cpu")
    owner.diffusion_model = wrapper.Transformer()
    return (ModelPatcher(owner, cpu, cpu),)


@_node("MODEL", model=_MODEL, fault=("STRING",))
def TinySage(model, fault):
    """Gives the stand-in for Sage a fault while this model is sampled."""

    def sample(executor, *args, **kwargs):
        with mock.patch("sageattention.fault", fault):
            return executor(*args, **kwargs)

    return _wrapped(model, WrappersMP.OUTER_SAMPLE, sample)


@_node("CONDITIONING", conditioning=("CONDITIONING",), name=("STRING",), size=_INT)
def TinyReferences(conditioning, name, size):
    """Reference pictures that make up most of the tokens, for H3 or for Qwen-Image's editing."""
    ((text, extra),), side = conditioning, size // 16
    pictures = [{"kind": "image", "latent_h": side, "latent_w": side, "latent": _noise(1, 24, 1, side, side)}] * 14
    more = {"minimax_refs": pictures} if name == "h3" else {"reference_latents": [_noise(1, 16, 1, 2 * side, 2 * side)]}
    return ([[text, extra | more]],)


@_node("MODEL", model=_MODEL)
def TinyStructure(model):
    """Gives each long call of the real model tokens that form clusters, as a trained model's do.

    It records, for each, its tokens, how many of the first came out exact, and which share of all did.
    """
    _state["calls"] = []

    def override(func, q, k, v, heads, *args, skip_reshape=False, **kwargs):
        tokens = q.shape[-2]
        if tokens < 2048 or k.shape[-2] != tokens:
            return func(q, k, v, heads, *args, skip_reshape=skip_reshape, **kwargs)
        size = q.shape[-1] if skip_reshape else q.shape[-1] // heads
        centres = _noise(32, size)[torch.arange(tokens) % 32] * 9.6 / size**0.5
        q, k, v = (centres + _noise(3, 1, heads, tokens, size, seed=1) * 2.4 / size**0.5).unbind()
        out = func(q, k, v, heads, *args, skip_reshape=True, **kwargs)
        is_exact = (out - packs.own_kernel(q, k, v, heads, skip_reshape=True)).abs().amax((0, 2)) < 1e-5
        _state["calls"].append([tokens, int(is_exact.int().cumprod(0).sum()), float(is_exact.float().mean())])
        return out

    model = model.clone()
    model.model_options["transformer_options"][HOOK] = override
    return (model,)


@_node("MODEL", model=_MODEL, fault=("STRING",))
def TinyMemEffSage(model, fault):
    """As KJNodes' patches do: each self-attention gets code that calls a kernel of the pack's own."""
    model, packs.fault = model.clone(), fault
    for index, block in enumerate(model.model.diffusion_model.blocks):
        forward = packs.sageattn_forward.__get__(block.self_attn)
        model.add_object_patch(f"diffusion_model.blocks.{index}.self_attn.forward", forward)
    return (model,)


@_node("MODEL", model=_MODEL)
def TinySparseBlocks(model):
    """As ComfyUI's sparse node does on MiniMax H3: from the second step, a block computes its own attention."""

    def sparse_block(args, extra):
        if args["transformer_options"]["sigmas"][0] > 0.99:
            return extra["original_block"](args)
        with mock.patch("comfy.ldm.wan.model.optimized_attention", packs.own_kernel):
            return extra["original_block"](args)

    model = model.clone()
    model.set_model_patch_replace(sparse_block, "dit", "double_block", 0)
    return (model,)


@_node("LATENT", model=("WANVIDEOMODEL",), steps=_INT, nonce=_INT, windows=_INT, sage=("STRING",))
def TinyWrapperSampler(model, steps, nonce, windows, sage):
    """Calls the transformer as WanVideoWrapper's sampler does. `sage` is that kernel's fault, or empty for SDPA."""
    transformer, x = model.clone().model.diffusion_model, _noise(1, 48, 2, 16)
    transformer.samplings, transformer.mode = transformer.samplings + 1, "sageattn" if sage else "sdpa"
    left = 1 - torch.arange(2 * steps) / (2 * steps)  # it is the second sampler of a pair, at a shift of 11
    sample_scheduler, _state["steps"] = SimpleNamespace(all_timesteps=11_000 * left / (1 + 10 * left)), []
    with mock.patch("sageattention.fault", sage) if sage else contextlib.nullcontext():
        for step, _, negative in itertools.product(range(steps), range(windows), (False, True)):
            place = {"current_step": step, "current_step_percentage": step / steps, "last_step": step == steps - 1}
            x = transformer(x, t=sample_scheduler.all_timesteps[steps + step, None].long(), is_uncond=negative, **place)
            for patch in model.get_wrappers(WrappersMP.OUTER_SAMPLE, "attnswitch"):
                _state["steps"].append(patch.router.context()[3:5])
    _state["samplings"] = transformer.samplings
    return ({"samples": x},)


@_node("MODEL", model=_MODEL)
def TinyWork(model):
    """Counts, by name, the calls of attnswitch's own functions in a sampling run."""

    def counted(executor, *args, **kwargs):
        work = _state["work"] = Counter()

        def count(frame, event, argument):
            if event == "call" and {"nodes", "patcher"} & set(Path(frame.f_code.co_filename).parts[-3:-1]):
                work[f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"] += 1

        sys.setprofile(count)
        try:
            return executor(*args, **kwargs)
        finally:
            sys.setprofile(None)

    return _wrapped(model, WrappersMP.OUTER_SAMPLE, counted)


@_node("MODEL", model=_MODEL)
def TinyCompile(model):
    """The stock TorchCompileModel, dropped guards and all, with a backend that needs no C++ compiler."""
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    def keep(guards):
        return ["transformer_options" not in guard.name for guard in guards]

    model = model.clone()
    set_torch_compile_wrapper(model, "eager", options={"guard_filter_fn": keep})
    return (model,)


@_node("MODEL", model=_MODEL, count=_INT)
def TinyCalls(model, count):
    """In place of the model's own pass, random calls in every convention, judged against fp64."""

    def forward(executor, x, *args, **kwargs):
        options = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, dict) and "sigmas" in arg)
        _state["calls"] = [calls.error_of(seed, options) for seed in range(count)]
        return x

    return _wrapped(model, WrappersMP.DIFFUSION_MODEL, forward)


@_node("MODEL", model=_MODEL)
def TinyTimer(model):
    def timed(executor, *args, **kwargs):
        start = time.perf_counter()
        out = executor(*args, **kwargs)
        _state["seconds"] = time.perf_counter() - start
        return out

    return _wrapped(model, WrappersMP.SAMPLER_SAMPLE, timed)


@_node(value=("*",))
def TinyResult(value):
    values = value["samples"] if isinstance(value, dict) else value
    values = torch.cat([part.float().flatten() for part in values.unbind()])
    return {"ui": {"values": [base64.b64encode(values.numpy().tobytes()).decode()], "state": [{**_state}]}}


NODE_CLASS_MAPPINGS["TinyResult"].VALIDATE_INPUTS = staticmethod(lambda input_types: True)


@_node(nonce=_INT)
def TinyAlive(nonce):
    comfy.model_management.unload_all_models()
    gc.collect()
    return {"ui": {"text": [json.dumps(len(_built))]}}
