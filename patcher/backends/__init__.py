"""Every backend, in the order that a call falls through them."""

from . import (
    chunked,
    cpu,
    cudnn,
    efficient,
    flash2,
    flash3,
    flash4,
    flex,
    kitchen,
    sage,
    sdpa,
    sol,
    torch_flash,
    xformers,
)
from .base import Backend
from .triton import backend as triton_backend

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        sol.BACKEND,
        sage.BACKEND,
        kitchen.BACKEND,
        triton_backend.INT8,
        flash4.BACKEND,
        flash3.BACKEND,
        flash2.BACKEND,
        torch_flash.BACKEND,
        cudnn.BACKEND,
        efficient.BACKEND,
        xformers.BACKEND,
        triton_backend.BACKEND,
        flex.BACKEND,
        cpu.BACKEND,
        sdpa.BACKEND,
        sdpa.MPS,
        chunked.BACKEND,
    )
}
