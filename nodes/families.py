"""What sparse attention has to know of one of ComfyUI's models: its text and audio, and how it was trained."""

import contextlib
from collections.abc import Iterator
from typing import Any

from comfy_execution import progress
from comfy_execution.utils import get_executing_context
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..patcher.context import KeyRanges
from ..patcher.hosts import models
from ..patcher.reasons import Reason

_H3_PICTURES = ("video", "cond", "ref_img")  # its other segments are text and audio


def text_and_audio(model: nn.Module, text: Any, payload: dict[str, Any]) -> KeyRanges:
    """Among the tokens of a model that attends to all of them at once. `payload` is MiniMax H3's."""
    if type(model).__name__ == "QwenImageTransformer2DModel" and isinstance(text, Tensor):
        return ((0, text.shape[1]),)
    ranges: list[tuple[int, int]] = []
    for start, stop, kind in getattr(payload.get("layout"), "segments", ()):
        if kind == "text" and (tags := payload.get("text_token_tags")) is not None:  # it holds the references too
            ranges += [(start + first, start + last) for first, last in models.not_video(tags)]
        elif kind not in _H3_PICTURES:
            ranges.append((start, stop))
    return tuple(ranges)


def _loaded_files() -> Iterator[str]:
    """The names of the checkpoints and LoRAs that lead to the running node's model."""
    graph, running = getattr(progress.get_progress_state(), "dynprompt", None), get_executing_context()
    waiting = [running.node_id] if graph and running else []
    while graph and waiting:
        for name, value in graph.get_node(waiting.pop())["inputs"].items():
            if isinstance(value, list) and name.startswith(("model", "guider", "lora", "prev_lora")):
                waiting.append(value[0])
            elif isinstance(value, dict) and value.get("on"):  # a row of a loader of several LoRAs
                yield str(value.get("lora"))
            elif isinstance(value, str) and value.endswith((".safetensors", ".gguf")):
                yield value


def sparse_training(model: nn.Module, patcher: Any) -> Reason | None:
    """An older ComfyUI drops the layers that it does not know, so they are looked for in the file too."""
    layers = list(dict(model.named_modules()))
    with contextlib.suppress(AttributeError, TypeError, IndexError, OSError, SafetensorError):
        layers += safe_open(patcher.cached_patcher_init[1][0], "pt").keys()
    return models.sparse_training(layers, _loaded_files())
