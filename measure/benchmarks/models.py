"""Whole forward passes of real architectures with random weights: stock, patched and diffusers' own backends."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...patcher.errors import first_line, must_propagate
from ...patcher.patching import patch
from ..calls import Measurement
from ..meters import Prepared, Tick, no_tick, paired, relative_error, with_peak_memory
from .targets import Target
from .workloads import default_dtype

Built = tuple[nn.Module, dict[str, Any]]
# Those that need no download. Whichever is not installed, or rejects the mask, keeps its row with the reason.
_DIFFUSERS_BACKENDS = {
    "cpu": ("_native_flash", "_native_math"),
    "cuda": (
        "_native_flash",
        "_native_cudnn",
        "_native_efficient",
        "flash",
        "flash_varlen",
        "_flash_3",
        "xformers",
    ),
}


def _kept(slots: int, *counts: int) -> Tensor:
    return torch.arange(slots) < torch.tensor(counts)[:, None]


def _hunyuan_video(full: bool) -> Built:
    from diffusers import HunyuanVideoTransformer3DModel

    model = HunyuanVideoTransformer3DModel(
        num_attention_heads=24 if full else 2, num_layers=1, num_single_layers=2, num_refiner_layers=1
    )
    return model, {
        "hidden_states": torch.randn(1, 16, *((9, 60, 104) if full else (5, 32, 48))),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 256, 4096),
        "encoder_attention_mask": _kept(256, 20),
        "pooled_projections": torch.randn(1, 768),
        "guidance": torch.tensor([6000.0]),
    }


def _qwen_image(full: bool) -> Built:
    from diffusers import QwenImageTransformer2DModel

    side = 83 if full else 32
    return QwenImageTransformer2DModel(num_layers=2, num_attention_heads=24 if full else 2), {
        "hidden_states": torch.randn(2, side * side, 64),
        "encoder_hidden_states": torch.randn(2, 256, 3584),
        "encoder_hidden_states_mask": _kept(256, 120, 7),
        "timestep": torch.tensor([0.5, 0.5]),
        "img_shapes": [[(1, side, side)]] * 2,
    }


def _pixart(full: bool) -> Built:
    from diffusers import PixArtTransformer2DModel

    heads, side = (16, 128) if full else (4, 64)
    model = PixArtTransformer2DModel(
        num_attention_heads=heads,
        num_layers=2,
        cross_attention_dim=heads * 72,
        caption_channels=4096,
        sample_size=side,
        use_additional_conditions=False,
    )
    return model, {
        "hidden_states": torch.randn(2, 4, side, side),
        "encoder_hidden_states": torch.randn(2, 300, 4096),
        "encoder_attention_mask": _kept(300, 20, 1),
        "timestep": torch.tensor([500.0, 500.0]),
    }


def _small_calls(full: bool) -> Built:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(block_out_channels=(32, 64, 64, 64), cross_attention_dim=32)
    return model, {
        "sample": torch.randn(1, 4, 16, 16),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 77, 32),
    }


MODELS: dict[str, tuple[str, Callable[[bool], Built]]] = {
    "hunyuan-video-model": ("HunyuanVideo, 3 blocks, 20 of 256 text tokens live", _hunyuan_video),
    "qwen-image-model": ("Qwen-Image, 2 blocks, 120 and 7 of 256 text tokens live", _qwen_image),
    "pixart-model": ("PixArt, 2 blocks, 20 and 1 of 300 text tokens live", _pixart),
    "small-calls-model": ("A narrow SD UNet, whose 32 calls are all too small to route", _small_calls),
    "compiled-model": ("The PixArt model under torch.compile", _pixart),
}


def _variants(name: str, stock: nn.Module, kind: str) -> Iterator[tuple[str, Callable[[Any], object]]]:
    yield "auto", patch
    dispatches = any(hasattr(getattr(m, "processor", None), "_attention_backend") for m in stock.modules())
    for backend in _DIFFUSERS_BACKENDS.get(kind, ()) if name not in ("small-calls-model", "compiled-model") else ():

        def switch(model: Any, backend: str = backend) -> None:
            from diffusers.models.attention_dispatch import _AttentionBackendRegistry as registry

            if not dispatches:
                raise ValueError("set_attention_backend has no effect on this model's processors")
            before = registry._active_backend
            model.set_attention_backend(backend)
            registry._active_backend = before  # it would switch the stock model too

        yield f"diffusers {backend}", switch


@torch.no_grad()
def measure_model(
    name: str, device: torch.device, *, seconds: float = 0.5, tick: Tick = no_tick
) -> Iterator[Measurement]:
    """`error` is here the relative difference from the stock model's output."""
    dtype = torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else default_dtype(device)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        stock, inputs = MODELS[name][1](device.type != "cpu")
    nn.Module.to(stock.eval(), device, dtype)
    for key, value in inputs.items():
        if isinstance(value, Tensor):
            inputs[key] = value.to(device, dtype if value.is_floating_point() else None)

    def prepared(model: Any) -> Prepared:
        model = torch.compile(model, fullgraph=True) if name == "compiled-model" else model
        return lambda: lambda: model(**inputs, return_dict=False)[0]

    baseline, expected = prepared(stock), None
    for label, change in [("stock", None), *_variants(name, stock, device.type)]:
        try:
            model = copy.deepcopy(stock) if change else stock
            handle: Any = change(model) if change else None
            work = prepared(model) if change else baseline
            work()()
            if handle:
                handle.reset()
            out: Any
            out, peak = with_peak_memory(work(), device)
            detail = handle.report().summary().partition(": ")[2] if handle else ""
            times = paired({"stock": baseline, label: work}, device, seconds * (10 if label == "auto" else 1), tick)
        except Exception as error:
            if must_propagate(error):
                raise
            yield Measurement(name, label, "refused", first_line(error))
            if change is None:
                return
            continue
        expected = out if expected is None else expected
        own = times[label]
        speedup, difference = own.speedup_over(times["stock"]), min(relative_error(out, expected), 1e30)
        yield Measurement(
            name,
            label,
            "ok",
            detail,
            ms=own.ms,
            spread_ms=own.spread_ms,
            speedup=speedup,
            peak_mb=peak,
            error=difference,
        )


def judge(results: list[Measurement]) -> Iterator[Target]:
    for result in results:
        if result.backend == "auto" and result.speedup:
            yield Target(result.workload, "auto/stock", 0.97, result.speedup)
