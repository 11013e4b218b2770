"""Every backend, in the order that a call falls through them."""

from . import chunked, cpu, cudnn, efficient, flash2, flash3, flash4, flex, kitchen, sage, sdpa, torch_flash, xformers
from .base import Backend
from .triton import backend as triton_spans

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        sage.BACKEND,
        kitchen.BACKEND,
        flash4.BACKEND,
        flash3.BACKEND,
        flash2.BACKEND,
        torch_flash.BACKEND,
        cudnn.BACKEND,
        efficient.BACKEND,
        xformers.BACKEND,
        triton_spans.BACKEND,
        flex.BACKEND,
        cpu.BACKEND,
        sdpa.BACKEND,
        sdpa.MPS,
        chunked.BACKEND,
    )
}
