"""Attention calls of a trained model on a photograph. Sparse attention is judged on these: noise has no structure."""

import importlib.metadata
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..patcher import settings
from ..patcher.call import Call
from ..patcher.context import Context
from ..patcher.errors import InputError
from ..patcher.patching import Handle
from ..patcher.routing.router import Router

MODEL = "facebook/dinov2-small"
_PHOTOGRAPH = "skimage/data/motorcycle_left.png"  # from the Middlebury stereo set, as scikit-image ships it
_SIZE = (1540, 1022)  # 110 x 73 patches
_PAN = 24  # pixels of the photograph from one frame to the next


def _frames(count: int) -> Tensor:
    """A camera's pan across the photograph, as dinov2 takes it."""
    import numpy
    from PIL import Image

    photograph = Image.open(str(importlib.metadata.distribution("scikit-image").locate_file(_PHOTOGRAPH)))
    boxes = [(_PAN * n, 0, photograph.width - _PAN * (count - 1 - n), photograph.height) for n in range(count)]
    pixels = torch.from_numpy(numpy.array([photograph.convert("RGB").resize(_SIZE, box=box) for box in boxes])) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)


@torch.no_grad()
def calls(frames: int, layers: Sequence[int], device: torch.device, dtype: torch.dtype) -> list[Call]:
    """The calls of these layers, with the frames' tokens joined into one sequence as in a video model."""
    from transformers import AutoModel

    pixels, found = _frames(frames).to(device, dtype), []
    try:
        model = AutoModel.from_pretrained(MODEL).to(device, dtype)
    except OSError as error:
        raise InputError(
            f"This workload needs {MODEL}, which could not be downloaded. Check that you are online."
        ) from error

    def keep(call: Call, context: Context, run: Callable[[], Tensor]) -> Tensor:
        found.append(call)
        return run()

    with Handle(Router(settings.parse(["stock"]), keep), {"": model}):
        model(pixels)

    def joined(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)

    return [Call(joined(c.q), joined(c.k), joined(c.v), None, c.options) for c in map(found.__getitem__, layers)]
