"""Workflows in the format of ComfyUI's API, and what comes back from them."""

import base64
import itertools
from typing import NamedTuple

import numpy

# Text width and the empty latent's node.
FAMILIES = {
    "sd15": (768, "EmptyLatentImage"),
    "flux": (64, "EmptySD3LatentImage"),
    "wan": (4096, "EmptyHunyuanLatentVideo"),
    "hunyuan_video": (64, "EmptyHunyuanLatentVideo"),
    "ltxv": (64, "EmptyLTXVLatentVideo"),
    "pixart": (4096, "EmptyLatentImage"),
    "hunyuan_dit": (64, "EmptyLatentImage"),
    "qwen_image": (64, "EmptySD3LatentImage"),
    "z_image": (64, "EmptySD3LatentImage"),
    "h3": (64, "EmptyMiniMaxH3LatentAV"),
    "ltx2": (128, "EmptyLTXVLatentVideo"),
}
_FROM_FILE = ("sd15", "wan", "hunyuan_video", "ltxv")
_nonces = itertools.count()  # so that ComfyUI's cache never answers for a new workflow's sampler


def switch(backend="auto", precision="exact", **advanced):
    return "AttnSwitchModel", {"backend": backend, "precision": precision, **advanced}


def sparse(error_budget=0.1, start_percent=0.2, end_percent=1.0, **advanced):
    inputs = {"error_budget": error_budget, "start_percent": start_percent, "end_percent": end_percent}
    return "AttnSwitchSparse", inputs | advanced


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def workflow(name, *patches, condition=None, size=None, tokens=16, live=0, seed=0, steps=2, cfg=2.0):
    """Loader, `patches` (each a node's name and inputs), KSampler and report."""
    (width, empty), graph = FAMILIES[name], {}
    size = size or (320 if name == "pixart" else 128)  # PixArt divides by zero at 128
    live = live or tokens * (name in ("ltxv", "ltx2", "hunyuan_dit"))  # these fail without a text mask
    cfg = 1.0 if name == "hunyuan_video" else cfg  # its own mask code takes no batch of two

    def add(key, kind, /, **inputs):
        graph[key] = {"class_type": kind, "inputs": inputs}
        return [key, 0]

    if name in _FROM_FILE:
        model = add("load", "UNETLoader", unet_name=f"tiny_{name}.safetensors", weight_dtype="default")
    else:
        model = add("load", "TinyModel", name=name)
    for index, (kind, inputs) in enumerate(patches):
        model = add(f"patch{index}", kind, model=model, **inputs)
    positive, negative = (
        add(key, "TinyText", width=width, seed=index, tokens=tokens, live=live, nonce=next(_nonces))
        for index, key in enumerate(["positive", "negative"])
    )
    more = {"length": 5} if name == "h3" else {"batch_size": 1, **({"length": 9} if "Video" in empty else {})}
    latent = add("latent", empty, width=size, height=size, **more)
    if condition == "references":
        positive = add("references", "TinyReferences", conditioning=positive, name=name, size=size)
    if name == "ltx2":
        latent = add("sound", "TinySound", latent=latent)
    if condition in ("style", "guide"):
        add("stand_ins", "TinyStandIns", width=width)
    if condition in ("guide", "control"):
        image = add("image", "EmptyImage", width=size, height=size, batch_size=1, color=0x808080)
    if condition == "regions":
        positive = add("regions", "TinyRegions", conditioning=positive, size=size)
    elif condition == "area":
        area = {"width": 64, "height": 64, "x": 0, "y": 0, "strength": 1.0}
        part = add("area", "ConditioningSetArea", conditioning=negative, **area)
        positive = add("both", "ConditioningCombine", conditioning_1=positive, conditioning_2=part)
    elif condition == "style":
        style = {"style_model": ["stand_ins", 0], "clip_vision_output": ["stand_ins", 1], "strength": 0.5}
        positive = add("style", "StyleModelApply", conditioning=positive, strength_type="attn_bias", **style)
    elif condition == "control":
        control = {"control_net": add("net", "TinyControlNet"), "image": image, "strength": 1.0}
        positive = add("control", "ControlNetApply", conditioning=positive, **control)
    elif condition == "guide":
        guide = {"vae": ["stand_ins", 2], "latent": latent, "image": image, "frame_idx": 0, "strength": 0.5}
        add("guide", "LTXVAddGuide", positive=positive, negative=negative, **guide)
        positive, negative, latent = (["guide", index] for index in range(3))
    sampling = {
        "seed": seed,
        "steps": steps,
        "cfg": cfg,
        "sampler_name": "euler",
        "scheduler": "simple",
        "denoise": 1.0,
    }
    samples = add(
        "sample", "KSampler", model=model, positive=positive, negative=negative, latent_image=latent, **sampling
    )
    add("result", "TinyResult", value=add("report", "AttnSwitchReport", model=model, latent=samples))
    return graph


def benchmark(name, *patches, steps=2, precision="exact", backends="", widgets=None, **options):
    graph = workflow(name, *patches, **options)
    given = graph.pop("sample")["inputs"]
    inputs = {key: given[key] for key in ("model", "positive", "negative", "cfg")}
    inputs.update(latent=given["latent_image"], steps=steps, precision=precision, backends=backends)
    graph["report"] = node("AttnSwitchBenchmark", **inputs, **widgets or {})
    graph["result"] = node("PreviewImage", images=["report", 1])
    return graph


class Run(NamedTuple):
    values: numpy.ndarray
    text: str
    state: dict


def values(output):
    return numpy.frombuffer(base64.b64decode(output["values"][0]), numpy.float32)


def run(comfy, graph):
    outputs = comfy.run(graph)["outputs"]
    return Run(values(outputs["result"]), outputs["report"]["text"][0], outputs["result"]["state"][0])


def difference(actual, expected):
    return float(numpy.linalg.norm(actual - expected) / numpy.linalg.norm(expected))
