"""The job that `run` and the app compare: a pipeline, its prompts and its sizes."""

import contextlib
import inspect
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..comparison import patched
from ..comparison.results import Comparison
from ..comparison.runner import Progress, check_request, compare_settings
from ..comparison.trials import Sample
from ..patcher import settings, timing
from ..patcher.call import Call
from ..patcher.context import Context
from ..patcher.errors import AttnSwitchError, InputError, first_line, is_out_of_memory
from ..patcher.hosts.progress_bar import OnStep, on_steps
from ..patcher.reasons import COMMAND_LINE, Wording, code_of
from ..patcher.route import STOCK
from ..patcher.settings import Settings
from ..pipelines import placement, sizes
from .capture import Capture
from .measure import with_peak_memory

DEFAULT_PROMPT = "a lighthouse on a cliff at sunset, oil painting"
MOST_STEPS, MOST_PROMPTS = 1000, 8


@dataclass
class Job:
    prompts: Sequence[str] = ()
    steps: int = 20
    seeds: Sequence[int] = (0,)
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    negative_prompt: str | None = None
    guidance_scale: float | None = None
    image: Any = None  # a PIL image

    @property
    def size(self) -> sizes.Size:
        return sizes.Size(self.width, self.height, self.frames)

    def check(self) -> None:
        """What can be refused before a model is loaded."""
        check_request(self.seeds, None)
        if not 1 <= self.steps <= MOST_STEPS:
            raise InputError(f"{self.steps} steps were asked for. Give a number from 1 to {MOST_STEPS}.")
        if len(self.prompts) > MOST_PROMPTS:
            raise InputError(f"{len(self.prompts)} prompts were given. Give up to {MOST_PROMPTS}.")
        if self.guidance_scale is not None and not 0 <= self.guidance_scale <= 100:
            raise InputError(f"The guidance scale is {self.guidance_scale}. Give a number from 0 to 100.")

    def arguments(self, pipe: Any) -> list[dict[str, Any]]:
        """The pipeline's, for each prompt."""
        self.check()
        name, parameters = type(pipe).__name__, inspect.signature(pipe.__call__).parameters
        asked = {key: getattr(self, key) for key in ("negative_prompt", "guidance_scale", "image")}
        given = {key: value for key, value in asked.items() if value is not None} | sizes.arguments(pipe, self.size)
        prompts = self.prompts or [DEFAULT_PROMPT] * ("prompt" in parameters)
        for key in (*given, *["prompt"] * bool(prompts)):
            if key not in parameters:
                raise InputError(f"{name} takes no {key.replace('_', ' ')}. Leave it out.")
        from_image = "image" in parameters and (parameters["image"].default is not None or "Img2" in name)
        if self.image is None and from_image:
            raise InputError(f"{name} starts from a picture. Give it one with --image.")
        return [{**given, "prompt": prompt} for prompt in prompts] or [given]

    def generate(self, pipe: Any, seed: int, steps: int | None = None) -> dict[str, list[Any]]:
        """A result for each prompt. With `steps`, a shorter run of the first prompt."""
        results = []
        for arguments in self.arguments(pipe)[: 1 if steps else None]:
            with self._explaining(pipe), sizes.applied(pipe, self.size):
                arguments |= {"num_inference_steps": steps or self.steps, "output_type": "np"}
                results.append(pipe(**arguments, generator=torch.Generator().manual_seed(seed))[0][0])
        return {"frames": results}

    @contextlib.contextmanager
    def _explaining(self, pipe: Any) -> Iterator[None]:
        name = type(pipe).__name__
        try:
            yield
        except AttnSwitchError:
            raise
        except (ValueError, TypeError) as error:  # how pipelines refuse a size or an input
            raise InputError(f"{name} refused the job: {' '.join(str(error).split())}") from error
        except RuntimeError as error:  # a size that the pipeline let through, and that its model cannot take
            if not any(self.size) or is_out_of_memory(error) or not re.search(r"(?i)\b(sizes?|shapes?)\b", str(error)):
                raise
            advice = sizes.advice(pipe, self.size)
            raise InputError(f"{name} failed at this size. {advice} ({first_line(error)})") from error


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


def _steps_to_rehearse(chosen: Settings, steps: int) -> list[int]:
    """The steps of the job that the warm-up poses as: one of each kind to tune and compile, then one to measure."""
    latest = max(1, len(range(steps)[: chosen.fast_steps[1]])) - 1
    return [0, latest, latest] if chosen.fast else [0, latest]


class _Generations:
    """Runs the job on each setting, after a short warm-up for each kind of setting."""

    def __init__(self, pipe: Any, job: Job, tick: Callable[[], None]) -> None:
        self.pipe, self.job, self.tick, self.device = pipe, job, tick, pipe._execution_device
        self.runs = patched.Patched(pipe, partial(job.generate, pipe))
        self.stock, self.attention_share = settings.parse(STOCK), 0.0
        self._warm_peaks: dict[object, float | None] = {}

    def warm_up(self, chosen: Settings, capture: Capture | None = None) -> Sample:
        """Tunes and compiles all that the job will use. On stock, it also finds attention's share of a step."""
        stopwatch, posed = _Stopwatch(capture), _steps_to_rehearse(chosen, self.job.steps)
        marks: list[tuple[float, float]] = []  # between steps: the time, and how much of it was attention

        def mark() -> None:
            timing.synchronize(self.device)
            marks.append((time.perf_counter(), stopwatch.seconds))

        def between_steps(done: int, total: int) -> None:
            handle.set_step(posed[min(done, len(posed) - 1)], self.job.steps)
            mark()
            self.tick()

        with on_steps(self.pipe, between_steps, hide_bar=True), self.runs.applied(chosen, stopwatch) as handle:
            mark()
            _, peak = with_peak_memory(partial(self.job.generate, self.pipe, 0, len(posed)), self.device)
            if len(marks) < 3:  # the pipeline has no progress bar
                mark()
            if chosen is self.stock:
                (start, before), (end, after) = marks[-2:]
                self.attention_share = (after - before) / (end - start)
            self._warm_peaks[chosen.backends, chosen.precision] = peak
            return Sample(None, 0.0, handle.report())

    def __call__(self, chosen: Settings | None, seed: int, on_step: OnStep) -> Sample:
        own = chosen or self.stock
        warm = None if (own.backends, own.precision) in self._warm_peaks else self.warm_up(own).report
        with on_steps(self.pipe, lambda done, total: None, hide_bar=True):
            sample = self.runs(chosen, seed, on_step)
        if warm and sample.report:
            from_tuning = [note for note in warm.notes if code_of(note) not in ("not_finite", "over_budget")]
            sample.report.notes = list(dict.fromkeys([*from_tuning, *sample.report.notes]))
            sample.report.tuning_seconds += warm.tuning_seconds
            sample = sample._replace(seconds=sample.seconds + warm.tuning_seconds)
        is_cpu = self.device.type == "cpu"
        return sample._replace(peak_mb=self._warm_peaks[own.backends, own.precision]) if is_cpu else sample


def compare(
    pipe: Any, job: Job, candidates: Mapping[str, Settings], *, search: Settings | None = None,
    min_psnr: float | None = None, capture: Capture | None = None, wording: Wording = COMMAND_LINE,
    progress: Callable[[Progress], None] = lambda _: None, on_trial: Callable[[Comparison], None] = lambda _: None,
    tick: Callable[[], None] = lambda: None,
) -> Comparison:  # fmt: skip
    """The arguments are those of `compare_settings`. `tick` is called between a warm-up's steps, and may raise."""
    prompts = [arguments.get("prompt", "") for arguments in job.arguments(pipe)]
    generations = _Generations(pipe, job, tick)

    def describe(result: Comparison) -> None:
        if not result.rows:
            result.title, result.captions, result.fps = type(pipe).__name__, prompts, patched.frame_rate(pipe)
            result.attention_share = generations.attention_share
            frames, height, width, _ = next(iter(result.stock.clips.values())).pixels.shape
            result.notes += sizes.changes(job.size, sizes.Size(width, height, frames))
            if placement.is_offloaded_by_layer(pipe):
                result.notes.append("The model is too large for this GPU, so every step also waits for its weights.")
        on_trial(result)

    with patched.prepared(pipe, [*candidates.values(), *filter(None, [search])]):
        return compare_settings(
            generations, candidates, job.seeds, min_psnr=min_psnr, search=search, progress=progress, wording=wording,
            warm_up=partial(generations.warm_up, generations.stock, capture), on_trial=describe,
        )  # fmt: skip
