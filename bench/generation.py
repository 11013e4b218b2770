"""One seed of a pipeline, on stock attention and patched."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..patcher import settings, timing
from ..patcher.call import Call
from ..patcher.errors import InputError
from ..patcher.hosts import discovery
from ..patcher.patching import Handle, patch
from ..patcher.report import Report
from ..patcher.routing.context import Context
from ..patcher.routing.offers import STOCK
from ..patcher.routing.plan import Plan
from ..patcher.routing.router import Router
from .capture import Capture
from .measure import psnr, with_peak_memory

Progress = Callable[[str, int, int], None]  # (stage, steps done, steps); it may raise Cancelled
DEFAULT_PROMPT = "a lighthouse on a cliff at sunset, oil painting"
MOST_STEPS = 1000
_WARM_UP_STEPS = 2


@dataclass
class Job:
    prompt: str | None = None
    steps: int = 20
    seed: int = 0
    width: int | None = None
    height: int | None = None
    frames: int | None = None

    def arguments(self, pipe: Any) -> dict[str, Any]:
        if not 1 <= self.steps <= MOST_STEPS:
            raise InputError(f"{self.steps} steps were asked for. Give a number from 1 to {MOST_STEPS}.")
        if not 0 <= self.seed < 2**63:
            raise InputError(f"The seed is {self.seed}. Give a whole number from 0 to 2^63 - 1.")
        taken = inspect.signature(pipe.__call__).parameters
        asked = {
            "prompt": self.prompt or None,
            "width": self.width,
            "height": self.height,
            "num_frames": self.frames,
        }
        for name, value in asked.items():
            if value is not None and name not in taken:
                raise InputError(f"{type(pipe).__name__} takes no {name}. Leave it out.")
        asked["prompt"] = self.prompt or (DEFAULT_PROMPT if "prompt" in taken else None)
        return {name: value for name, value in asked.items() if value is not None}


@dataclass
class Generation:
    backend: str
    frames: Tensor  # [frames, height, width, channels] from 0 to 1; an image is one frame
    seconds: float
    steps_per_second: float
    peak_mb: float | None  # beyond the loaded model
    attention_share: float  # of the warm-up's time
    speedup: float = 1.0
    psnr: float | None = None  # against stock, in dB; None where identical
    largest_difference: float = 0.0
    report: Report | None = None
    plan: Plan | None = None

    def images(self) -> list[Any]:
        from PIL import Image

        pixels = (self.frames.nan_to_num().clamp(0, 1) * 255).round().byte()
        return [Image.fromarray(frame.squeeze(-1).numpy()) for frame in pixels]

    def save(self, stem: Path) -> Path:
        first, *rest = self.images()
        path = stem.with_name(stem.name + (".webp" if rest else ".png"))
        first.save(
            path,
            **({"save_all": True, "append_images": rest, "duration": 62, "lossless": True} if rest else {}),
        )
        return path


@dataclass
class _Stopwatch:
    """Times each attention call, and shows it to a capture."""

    capture: Capture | None = None
    seconds: float = 0.0

    def __call__(self, call: Call, context: Context, run: Callable[[], Tensor]) -> Tensor:
        if self.capture:
            self.capture.add(call, context.layer)
        outputs: list[Tensor] = []
        self.seconds += timing.seconds(lambda: outputs.append(run()), call.q.device)
        return outputs[0]


class _Bar(contextlib.nullcontext["_Bar"]):
    """Stands where a pipeline expects tqdm."""

    def __init__(self, show: Callable[[int, int], None], iterable: Any = None, total: int | None = None) -> None:
        super().__init__(self)
        self.show, self.iterable, self.done = show, iterable, 0
        self.total = total or (len(iterable) if hasattr(iterable, "__len__") else 0)
        show(0, self.total)

    def update(self, steps: int = 1) -> None:
        self.done += steps
        self.show(self.done, self.total)

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self.update()


@contextlib.contextmanager
def _showing(pipe: Any, show: Callable[[int, int], None]) -> Iterator[None]:
    """Goes on before a patch, which may count steps on the same bar."""
    pipe.progress_bar = partial(_Bar, show)
    try:
        yield
    finally:
        del pipe.progress_bar


def _generate(pipe: Any, job: Job, steps: int) -> tuple[Tensor, float]:
    arguments, start = job.arguments(pipe), time.perf_counter()
    try:
        generator = torch.Generator().manual_seed(job.seed)
        output = pipe(**arguments, num_inference_steps=steps, generator=generator, output_type="np")
    except (ValueError, TypeError) as error:  # how pipelines refuse a size, or ask for an input image
        raise InputError(f"{type(pipe).__name__} refused the job: {' '.join(str(error).split())}") from error
    frames = torch.as_tensor(output[0][0]).float()
    return frames if frames.ndim == 4 else frames[None], time.perf_counter() - start


def _run(
    pipe: Any, job: Job, backend: str, options: dict[str, Any], capture: Capture | None, progress: Progress
) -> Generation:
    device = pipe._execution_device
    stopwatch = _Stopwatch(capture)
    observed = Router(settings.parse(backend, **options), stopwatch)
    # The warm-up tunes, and bears the cost of watching. A CPU's memory cannot be watched without slowing it.
    with _showing(pipe, partial(progress, f"{backend}, warming up")), Handle(observed, discovery.models(pipe)):
        warm_up = partial(_generate, pipe, job, _WARM_UP_STEPS)
        (_, warm_up_seconds), peak = with_peak_memory(warm_up, device)
    tuning = observed.report().tuning_seconds
    share = (stopwatch.seconds - tuning) / (warm_up_seconds - tuning)
    with (
        _showing(pipe, partial(progress, backend)),
        contextlib.nullcontext() if backend == STOCK else patch(pipe, backend, **options) as handle,
    ):
        run = partial(_generate, pipe, job, job.steps)
        (frames, seconds), peak = (run(), peak) if device.type == "cpu" else with_peak_memory(run, device)
    result = Generation(backend, frames, seconds, job.steps / seconds, peak, share)
    if handle:
        result.report, result.plan = handle.report(), handle.plan
        result.report.tuning_seconds += tuning
    return result


def compare(
    pipe: Any,
    job: Job,
    backends: Sequence[str] = ("auto",),
    *,
    capture: Capture | None = None,
    progress: Progress = lambda stage, done, total: None,
    **options: Any,
) -> Iterable[Generation]:
    """Stock first, then each of `backends`, as they finish. `options` are `patch`'s."""
    job.arguments(pipe)
    for backend in backends:
        settings.parse(backend, **options)
    stock = _run(pipe, job, STOCK, {}, capture, progress)
    yield stock
    for backend in backends:
        result = _run(pipe, job, backend, options, None, progress)
        result.speedup, result.psnr = stock.seconds / result.seconds, psnr(result.frames, stock.frames)
        result.largest_difference = float((result.frames - stock.frames).abs().max())
        yield result
