"""One seed of a pipeline, on stock attention and patched."""

import contextlib
import inspect
import itertools
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..patcher import files, settings, timing
from ..patcher.call import Call
from ..patcher.context import Context
from ..patcher.errors import AttnSwitchError, InputError, first_line, is_out_of_memory
from ..patcher.hosts import discovery
from ..patcher.patching import Handle, unpatch
from ..patcher.plan import Plan
from ..patcher.reasons import COMMAND_LINE, code_of
from ..patcher.report import Report
from ..patcher.route import STOCK
from ..patcher.routing.router import Router
from ..patcher.settings import Settings
from ..patcher.verdict import with_verdict
from ..pipelines import placement, sizes
from ..pipelines.progress import showing
from .capture import Capture
from .measure import psnr, with_peak_memory

Progress = Callable[[str, int, int], None]  # (stage, steps done, steps); it may raise Cancelled
DEFAULT_PROMPT = "a lighthouse on a cliff at sunset, oil painting"
MOST_STEPS = 1000
MOST_BUDGETS = 8
_WORDING = COMMAND_LINE._replace(measure="The speed-up above is that of the whole run")
_NOISE = 0.1  # two runs of the same work on a desktop differ by about this share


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
        given: dict[str, Any] = sizes.arguments(pipe, self.size)
        if "prompt" in inspect.signature(pipe.__call__).parameters:
            return {**given, "prompt": self.prompt or DEFAULT_PROMPT}
        if self.prompt:
            raise InputError(f"{type(pipe).__name__} takes no prompt. Leave it out.")
        return given

    @property
    def size(self) -> sizes.Size:
        return sizes.Size(self.width, self.height, self.frames)


@dataclass
class Generation:
    backend: str
    frames: Tensor  # [frames, height, width, channels] from 0 to 1; an image is one frame
    seconds: float
    steps_per_second: float
    peak_mb: float | None  # beyond the loaded model
    attention_share: float  # of a step's time
    speedup: float = 1.0
    psnr: float | None = None  # against stock, in dB; None where identical
    largest_difference: float = 0.0
    report: Report | None = None
    plan: Plan | None = None
    contrast: float | None = None  # the picture's standard deviation over stock's; None where stock is flat
    error_budget: float | None = None  # set where several are compared
    notes: list[str] = field(default_factory=list)  # what its figures need beside them

    @property
    def label(self) -> str:
        return self.backend if self.error_budget is None else f"{self.backend} at {100 * self.error_budget:g}%"

    @property
    def on_stock(self) -> bool:
        """Whether every call ran stock attention."""
        return not self.report or all(row.backend == STOCK for row in self.report.calls)

    def speed_caveat(self, stock: "Generation") -> str:
        """Why the speed-up should not be taken as it stands, if so. A loss can be real at any share of attention."""
        if self.speedup < 1 - _NOISE:
            why = ", although every call stayed on stock: close other programs, and run it again"
            return "slower than stock" + why * self.on_stock
        if self.on_stock:
            return "every call stayed on stock, so this is timing noise"
        if 1 - 1 / self.speedup > stock.attention_share + _NOISE:
            return f"attention is only {stock.attention_share:.0%} of a step, so some of this is timing noise"
        return ""

    def images(self) -> list[Any]:
        from PIL import Image

        pixels = (self.frames.nan_to_num().clamp(0, 1) * 255).round().byte()
        return [Image.fromarray(frame.squeeze(-1).numpy()) for frame in pixels]

    def save(self, stem: Path) -> Path:
        first, *rest = self.images()
        path = stem.with_name(stem.name + (".webp" if rest else ".png"))
        animation = {"save_all": True, "append_images": rest, "duration": 62, "lossless": True} if rest else {}
        with files.replacing(path) as draft:
            first.save(draft, **animation)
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


def _generate(pipe: Any, job: Job, steps: int) -> tuple[Tensor, float]:
    arguments, start, name = job.arguments(pipe), time.perf_counter(), type(pipe).__name__
    try:
        generator = torch.Generator().manual_seed(job.seed)
        with sizes.applied(pipe, job.size):
            output = pipe(**arguments, num_inference_steps=steps, generator=generator, output_type="np")
    except AttnSwitchError:
        raise
    except (ValueError, TypeError) as error:  # how pipelines refuse a size, or ask for an input image
        raise InputError(f"{name} refused the job: {' '.join(str(error).split())}") from error
    except RuntimeError as error:  # a size that the pipeline let through, and that its model cannot take
        if not any(job.size) or is_out_of_memory(error) or not re.search(r"(?i)\b(sizes?|shapes?)\b", str(error)):
            raise
        raise InputError(f"{name} failed at this size. {sizes.advice(pipe, job.size)} ({first_line(error)})") from error
    frames = torch.as_tensor(output[0][0]).float()
    return frames if frames.ndim == 4 else frames[None], time.perf_counter() - start


def _steps_to_rehearse(chosen: Settings, steps: int) -> list[int]:
    """The steps of the job that the warm-up poses as: one of each kind to tune and compile, then one to measure."""
    latest = max(0, min(steps, chosen.fast_steps[1] or steps) - 1)
    return [0, latest, latest] if chosen.fast else [0, latest]


def _warm_up(pipe: Any, job: Job, router: Router, capture: Capture | None, show: Callable[[int, int], None]) -> float:
    """Tunes and compiles all that the job will use. Returns attention's share of the last step, which does neither."""
    stopwatch, posed = _Stopwatch(capture), _steps_to_rehearse(router.settings, job.steps)
    marks: list[tuple[float, float]] = []  # between steps: the time, and how much of it was attention

    def mark() -> None:
        timing.synchronize(pipe._execution_device)
        marks.append((time.perf_counter(), stopwatch.seconds))

    def between_steps(done: int, total: int) -> None:
        router.set_step(posed[min(done, len(posed) - 1)], job.steps)
        mark()
        show(done, total)

    router.observer = stopwatch
    with showing(pipe, between_steps), Handle(router, discovery.models(pipe)):
        mark()
        _generate(pipe, job, len(posed))
    router.observer = None
    if len(marks) < 3:  # the pipeline has no progress bar
        mark()
    (start, before), (end, after) = marks[-2:]
    return (after - before) / (end - start)


def _run(
    pipe: Any, job: Job, backend: str, options: dict[str, Any], capture: Capture | None, progress: Progress
) -> Generation:
    device, router = pipe._execution_device, Router(settings.parse(backend, **options))
    # A CPU's memory cannot be watched without slowing it, so there the warm-up's peak stands for the run's.
    warm_up = partial(_warm_up, pipe, job, router, capture, partial(progress, f"{backend}, warming up"))
    share, peak = with_peak_memory(warm_up, device)
    warm = router.report()
    router.reset()  # the timed run keeps its choices, even those too close to be cached
    with (
        showing(pipe, partial(progress, backend)),
        contextlib.nullcontext() if backend == STOCK else Handle(router, discovery.models(pipe), pipe) as handle,
    ):
        run = partial(_generate, pipe, job, job.steps)
        (frames, seconds), peak = (run(), peak) if device.type == "cpu" else with_peak_memory(run, device)
    result = Generation(backend, frames, seconds, job.steps / seconds, peak, share)
    if handle:
        result.report, result.plan = with_verdict(handle.report(), router.settings, _WORDING), handle.plan
        result.report.tuning_seconds += warm.tuning_seconds
        from_tuning = [note for note in warm.notes if code_of(note) not in ("not_finite", "over_budget")]
        result.report.notes = list(dict.fromkeys([*from_tuning, *result.report.notes]))
    return result


def _checked_stock(pipe: Any, job: Job, stock: Generation) -> Generation:
    if not stock.frames.isfinite().all():
        raise InputError(
            "The model gave NaN instead of a picture, on stock attention. Its weights are damaged, or overflow in "
            "half precision. Download it again, or try another version of it."
        )
    frames, height, width = stock.frames.shape[:3]
    stock.notes += sizes.changes(job.size, sizes.Size(width, height, frames))
    if placement.is_offloaded_by_layer(pipe):
        stock.notes.append("The model is too large for this GPU, so every step also waits for its weights to be sent.")
    return stock


def _compared(result: Generation, stock: Generation) -> Generation:
    if not result.frames.isfinite().all():
        raise AttnSwitchError(
            f"{result.label} gave NaN instead of a picture, where stock did not. "
            "Choose another backend, or exact precision."
        )
    result.speedup, result.psnr = stock.seconds / result.seconds, psnr(result.frames, stock.frames)
    result.largest_difference = float((result.frames - stock.frames).abs().max())
    spread = float(stock.frames.std())
    result.contrast = float(result.frames.std()) / spread if spread else None
    return result


def variants(backends: Sequence[str], budgets: Sequence[float], **options: Any) -> list[tuple[str, dict[str, Any]]]:
    """Each backend at each error budget, with its options for `patch`. Raises for any that `patch` would refuse."""
    budgets = list(dict.fromkeys(budgets))
    if len(budgets) > MOST_BUDGETS:
        raise InputError(f"{len(budgets)} error budgets were given. Give up to {MOST_BUDGETS}.")
    if len(budgets) > 1 and not settings.parse(precision=options.get("precision"), plan=options.get("plan")).fast:
        raise InputError("Exact precision has no error budget to vary. Choose fast or sparse precision.")
    each = [{**options, "error_budget": budget} for budget in budgets] or [options]
    runs = list(itertools.product(backends, each))
    for backend, own in runs:
        settings.parse(backend, **own)
    return runs


def compare(
    pipe: Any,
    job: Job,
    backends: Sequence[str] = ("auto",),
    *,
    budgets: Sequence[float] = (),
    capture: Capture | None = None,
    progress: Progress = lambda stage, done, total: None,
    **options: Any,
) -> Iterable[Generation]:
    """Stock first, then each of `backends` at each of `budgets`, as they finish. `options` are `patch`'s."""
    job.arguments(pipe)
    runs = variants(backends, budgets, **options)
    unpatch(pipe)
    stock = _checked_stock(pipe, job, _run(pipe, job, STOCK, {}, capture, progress))
    yield stock
    for backend, own in runs:
        result = _run(pipe, job, backend, own, None, progress)
        result.error_budget = own["error_budget"] if len(runs) > len(backends) else None
        yield _compared(result, stock)
