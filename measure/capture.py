"""A model's real attention calls as one safetensors file, to measure again without the model."""

import json
import os
from dataclasses import replace
from pathlib import Path

import torch

from ..installer import commands
from ..patcher import files
from ..patcher.call import Call, Options, from_sdpa, stored
from ..patcher.errors import InputError
from ..patcher.execution.indexing import token_major
from .benchmarks.workloads import Case

FORMAT = "attnswitch-capture"
VERSION = 1
MOST_CALLS = 32
HOW_TO_MAKE = f"Make one with `{commands.here().attnswitch('run', 'MODEL', '--capture', 'FILE')}`."


class Capture:
    """Keeps the first call of each shape, on the CPU."""

    def __init__(self) -> None:
        self.calls: dict[tuple[object, ...], tuple[str, Call]] = {}

    def add(self, call: Call, layer: str) -> None:
        key = (call.q.dtype, call.options, *(tensor.shape for tensor in call.tensors))
        if key not in self.calls and len(self.calls) < MOST_CALLS:
            q, k, v = (tensor.detach().to("cpu", copy=True) for tensor in (call.q, call.k, call.v))
            mask = None if call.mask is None else stored(call.mask.detach()).to("cpu", copy=True)
            self.calls[key] = layer, replace(call, q=q, k=k, v=v, mask=mask)

    def save(self, path: str | os.PathLike[str]) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        tensors, entries = {}, []
        for index, (layer, call) in enumerate(self.calls.values()):
            tensors.update({f"{index}.{n}": x.contiguous() for n, x in zip("qkvm", call.tensors, strict=False)})
            options = call.options
            entries.append(
                {
                    "layer": layer,
                    "scale": options.scale,
                    "causal": options.causal,
                    "by_token": token_major(call.q),
                }
            )
        try:
            with files.replacing(path) as draft:
                save_file(tensors, draft, {"format": FORMAT, "version": str(VERSION), "calls": json.dumps(entries)})
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot write the capture to {path} ({error}). Choose another place.") from None


def _cast(call: Call, dtype: torch.dtype) -> Call:
    mask = call.mask
    if mask is not None and mask.is_floating_point():  # a finite value stays so, as a row of them is not a row of -inf
        limit = min(torch.finfo(dtype).max, torch.finfo(mask.dtype).max)
        mask = torch.where(mask.isinf(), mask, mask.clamp(-limit, limit)).to(dtype)
    return replace(call, q=call.q.to(dtype), k=call.k.to(dtype), v=call.v.to(dtype), mask=mask)


def load(path: str | os.PathLike[str], device: torch.device, dtype: torch.dtype | None = None) -> list[Case]:
    """The calls of a capture, in `dtype` or else as they were captured."""
    from safetensors import SafetensorError, safe_open

    name = Path(path).name
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}. {HOW_TO_MAKE}")
    try:
        with safe_open(path, "pt") as file:
            about = file.metadata() or {}
            if about.get("format") != FORMAT:
                raise InputError(f"{name} is not an attnswitch capture. {HOW_TO_MAKE}")
            if int(about["version"]) > VERSION:
                raise InputError(
                    f"{name} has format version {about['version']}, and this attnswitch reads up to {VERSION}. "
                    "Update attnswitch."
                )
            entries, cases = json.loads(about["calls"]), []
            if not 0 < len(entries) <= MOST_CALLS:
                raise InputError(
                    f"{name} lists {len(entries)} calls, and a capture has 1 to {MOST_CALLS}. {HOW_TO_MAKE}"
                )
            for index, entry in enumerate(entries):
                q, k, v = (file.get_tensor(f"{index}.{part}").to(device) for part in "qkv")
                if entry["by_token"]:  # strides change a kernel's speed
                    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
                mask = file.get_tensor(f"{index}.m").to(device) if f"{index}.m" in set(file.keys()) else None
                call, _ = from_sdpa(
                    q, k, v, mask, options=Options(float(entry["scale"]), bool(entry["causal"])), gqa=True
                )
                if not call.flops:
                    raise ValueError("a call is empty")
                cases.append(Case(f"{index + 1}: {entry['layer']}", _cast(call, dtype) if dtype else call))
            return cases
    except InputError:
        raise
    except (SafetensorError, OSError, LookupError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{name} is damaged or not a capture ({error}). {HOW_TO_MAKE}") from None
