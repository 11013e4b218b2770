"""Marks the tensors that outlive a call. A host that records a step's allocations has to leave those out."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
Pause = Callable[[], contextlib.AbstractContextManager[object]]


class _Thread(threading.local):
    pause: Pause = contextlib.nullcontext


_thread = _Thread()


@contextlib.contextmanager
def recording_paused_by(pause: Pause) -> Iterator[None]:
    """Until the end, this thread makes lasting tensors inside `pause()`."""
    outer, _thread.pause = _thread.pause, pause
    try:
        yield
    finally:
        _thread.pause = outer


@contextlib.contextmanager
def allocations() -> Iterator[None]:
    """Around code whose tensors are kept for later calls."""
    # ComfyUI's pause is a flag, so one inside another would end both.
    with _thread.pause(), recording_paused_by(contextlib.nullcontext):
        yield


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps the small constant tensors that a function makes."""

    @functools.lru_cache(maxsize=64)
    def make(*args: P.args, **kwargs: P.kwargs) -> T:
        with allocations(), torch.inference_mode(False):
            return function(*args, **kwargs)

    return make  # type: ignore[return-value]
