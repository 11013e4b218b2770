"""The job that `run` and the app compare: a pipeline, its prompts and its sizes."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..patcher import settings, timing
from ..patcher.call import Call
from ..patcher.context import Context
from ..patcher.errors import AttnSwitchError, InputError, first_line, is_out_of_memory
from ..patcher.hosts.progress_bar import OnStep
from ..patcher.reasons import COMMAND_LINE, Wording
from ..patcher.route import STOCK
from ..patcher.settings import Settings
from . import placement, sizes
from .candidates import Candidates
from .capture import Capture
from .compare import Patched, frame_rate, prepared, sample_rate
from .outputs import read_outputs
from .results import Comparison
from .runner import Progress, Runner, check_request
from .trials import Generation

DEFAULT_PROMPT = "a lighthouse on a cliff at sunset, oil painting"
MOST_STEPS, MOST_PROMPTS = 1000, 8
# LTX-2's further kinds of guidance, each of which takes a pass of its own.
_NO_GUIDANCE = {"audio_guidance_scale": 1.0, "modality_scale": 1.0, "audio_modality_scale": 1.0}
_NO_GUIDANCE |= {"stg_scale": 0.0, "audio_stg_scale": 0.0}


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
    wording: Wording = COMMAND_LINE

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
        name, parameters = type(pipe).__name__, sizes.parameters(pipe)
        asked = {key: getattr(self, key) for key in ("negative_prompt", "guidance_scale", "image")}
        given = {key: value for key, value in asked.items() if value is not None} | sizes.arguments(pipe, self.size)
        if self.guidance_scale is not None and self.guidance_scale <= 1:
            given |= {key: value for key, value in _NO_GUIDANCE.items() if key in parameters}
        prompts = self.prompts or ([DEFAULT_PROMPT] if "prompt" in parameters else [])
        each = [{**given, "prompt": prompt} for prompt in prompts] or [given]
        if unknown := [key for key in each[0] if key not in parameters]:
            raise InputError(f"{name} takes no {unknown[0].replace('_', ' ')}. Leave it out.")
        starts_from_one = "Img2" in name or "ImageTo" in name
        if self.image is None and "image" in parameters and (parameters["image"] is not None or starts_from_one):
            raise InputError(f"{name} starts from a picture. Give it one with {self.wording.names['image']}.")
        return each

    def generate(self, pipe: Any, seed: int, steps: int | None = None) -> dict[str, list[Any]]:
        """A result for each prompt. With `steps`, a shorter run of the first prompt."""
        results: dict[str, list[Any]] = {"frames": [], "audio": []}
        for arguments in self.arguments(pipe)[: 1 if steps else None]:
            with self._explaining(pipe), sizes.applied(pipe, self.size):
                arguments |= {"num_inference_steps": steps or self.steps, "output_type": "np"}
                torch.manual_seed(seed)  # some pipelines give their scheduler no generator
                output = read_outputs(pipe(**arguments, generator=torch.Generator().manual_seed(seed)))[0]
            results["frames"].append(output.clip)
            results["audio"].append(output.audio)
        return results

    @contextlib.contextmanager
    def _explaining(self, pipe: Any) -> Iterator[None]:
        name = type(pipe).__name__
        try:
            yield
        except AttnSwitchError:
            raise
        except (ValueError, TypeError, ImportError) as error:  # how pipelines refuse a size or an input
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


class _Generations:
    """Runs the job on each setting."""

    def __init__(self, pipe: Any, job: Job, result: Comparison, capture: Capture | None) -> None:
        self.pipe, self.job, self.result, self.capture = pipe, job, result, capture
        self.patched = Patched(pipe, hide_bar=True)

    def __call__(self, chosen: Settings | None, seed: int, on_step: OnStep, steps: int | None) -> Generation:
        work = partial(self.job.generate, self.pipe, seed, steps)
        if chosen is None and steps:
            return self._warm_up_stock(work, on_step)
        return self.patched.run(work, chosen, on_step, watch_cpu=bool(steps))

    def _warm_up_stock(self, work: Callable[[], Any], on_step: OnStep) -> Generation:
        """It also finds attention's share of the last step, and fills the capture."""
        stopwatch = _Stopwatch(self.capture)
        marks: list[tuple[float, float]] = []  # between steps: the time, and how much of it was attention

        def mark(done: int = 0, total: int = 0) -> None:
            timing.synchronize(self.pipe._execution_device)
            marks.append((time.perf_counter(), stopwatch.seconds))
            on_step(done, total)

        mark()
        made = self.patched.run(work, settings.parse(STOCK), mark, watch_cpu=True, observer=stopwatch)
        if len(marks) < 3:  # the pipeline has no progress bar
            mark()
        (start, before), (end, after) = marks[-2:]
        self.result.attention_share = (after - before) / (end - start)
        return made._replace(report=None)


def compare_job(
    pipe: Any,
    job: Job,
    candidates: Candidates,
    *,
    min_psnr: float | None = None,
    capture: Capture | None = None,
    progress: Callable[[Progress], None] = lambda _: None,
    on_trial: Callable[[Comparison], None] = lambda _: None,
) -> Comparison:
    result = Comparison(list(job.seeds), min_psnr, job.wording, title=type(pipe).__name__)
    result.captions = [arguments.get("prompt", "") for arguments in job.arguments(pipe)]
    result.fps, result.sample_rate = frame_rate(pipe), sample_rate(pipe)

    def after_trial(result: Comparison) -> None:
        if not result.rows:
            frames, height, width, _ = next(iter(result.stock.previews.values())).pixels.shape
            result.notes += sizes.changes(job.size, sizes.Size(width, height, frames))
            if placement.is_offloaded_by_layer(pipe):
                result.notes.append("The model is too large for this GPU, so every step also waits for its weights.")
        on_trial(result)

    generations = _Generations(pipe, job, result, capture)
    with prepared(pipe, candidates):
        return Runner(generations, result, can_shorten=True, progress=progress, on_trial=after_trial).run(candidates)
