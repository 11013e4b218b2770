"""Runs a comparison. How a setting is applied, and how a picture is made, is the front end's business."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

from ..patcher.errors import InputError, is_out_of_memory
from ..patcher.hosts.progress_bar import OnStep
from ..patcher.reasons import PYTHON, Reason, Wording, code_of
from ..patcher.route import STOCK
from ..patcher.settings import Settings
from ..patcher.verdict import duration, why_not_sparse
from . import quality, search
from .outputs import clips_of
from .quality import Quality
from .results import Comparison
from .trials import Sample, Trial, label_of

Generate = Callable[[Settings | None, int, OnStep], Sample]  # None is stock
MOST_SEEDS = 16
_NOISE, _NOISE_IF_REPEATED = 0.1, 0.05  # the least share by which two runs of the same work are taken to differ
_BUDGET_REMEDIES = ("allow_error", "allow_tokens")
_USUAL_TRIES = 3  # of a search
_MOST_RETRIES = 2  # smaller budgets to try, after winners that failed their check


class Progress(NamedTuple):
    label: str
    seed: int | None  # None in a warm-up
    done: int  # generations
    total: int  # an estimate, in a search
    step: int
    steps: int  # 0 if unknown
    seconds_left: float | None

    @property
    def share(self) -> float:
        return (self.done + self.step / (self.steps or 1)) / self.total

    def __str__(self) -> str:
        if self.seed is None:
            return "Warming up"
        left = "" if self.seconds_left is None else f", about {duration(max(1, self.seconds_left))} left"
        return f"Generation {self.done + 1} of {self.total}: {self.label}, seed {self.seed}{left}"


class LeftOut(Exception):
    """A setting gave no picture, or is not worth timing. Its argument says why."""


def check_request(seeds: Any, min_psnr: Any) -> list[int]:
    """The seeds, each once. Raises for seeds or a PSNR that cannot be used."""
    if min_psnr is not None and (isinstance(min_psnr, bool) or not isinstance(min_psnr, Real)):
        raise InputError(f"The lowest PSNR is {min_psnr!r:.60}. Give a number of decibels, such as 35.")
    if min_psnr is not None and not 0 < float(min_psnr) < math.inf:
        raise InputError(f"The lowest PSNR is {min_psnr}. Give a number of decibels above 0, such as 35.")
    given = list(itertools.islice(seeds, MOST_SEEDS + 1)) if hasattr(seeds, "__iter__") else [seeds]
    if not 0 < len(given) <= MOST_SEEDS:
        raise InputError(f"Give from 1 to {MOST_SEEDS} seeds.")
    for seed in given:
        if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
            raise InputError(f"The seed is {seed!r:.60}. Give a whole number from 0 to 2^63 - 1.")
    return list(dict.fromkeys(map(int, given)))


class _Runner:
    def __init__(
        self, generate: Generate, result: Comparison, ssim: bool,
        progress: Callable[[Progress], None], on_trial: Callable[[Comparison], None],
    ) -> None:  # fmt: skip
        self.generate, self.result, self.ssim, self.progress, self.on_trial = generate, result, ssim, progress, on_trial
        self.references: dict[int, list[Tensor]] = {}  # stock's clips, by seed
        self.stock_seconds: list[float] = []
        self.walls: list[float] = []  # of each generation so far
        self.expected = 0  # generations still to come

    def sample(self, label: str, settings: Settings | None, seed: int) -> tuple[Sample, list[Tensor]]:
        start, self.expected = time.perf_counter(), max(1, self.expected)

        def on_step(step: int, steps: int) -> None:
            spent, done = time.perf_counter() - start, len(self.walls)
            each = statistics.median(self.walls) if done else spent * steps / step if step and steps else None
            left = each and max(0.0, each - spent) + each * (self.expected - 1)
            self.progress(Progress(label, seed, done, done + self.expected, step, steps, left))

        on_step(0, 0)
        try:
            sample = self.generate(settings, seed, on_step)
        except Exception as error:
            if settings is None or not is_out_of_memory(error):
                raise
            raise LeftOut(Reason("no_memory")) from None
        finally:
            self.walls.append(time.perf_counter() - start)
            self.expected -= 1
        clips = clips_of(sample.output)
        if all(clip.isfinite().all() for clip in clips):
            return sample._replace(output=None), clips
        if settings is not None:
            raise LeftOut(Reason("gave_nan"))
        raise InputError(
            "The model gave NaN instead of a picture, on stock attention. Its weights are damaged, or overflow in "
            "half precision. Download it again, or try another version of it."
        )

    def measure(self, clips: list[Tensor], seed: int, ssim: bool = False) -> list[Quality]:
        stock = self.references[seed]
        if [clip.shape for clip in clips] != [clip.shape for clip in stock]:
            raise InputError(
                f"Two runs of seed {seed} gave results of different sizes. Make the job the same each time."
            )
        return [quality.measure(clip, theirs, ssim) for clip, theirs in zip(clips, stock, strict=True)]

    def reference(self, seed: int) -> Sample:
        sample, clips = self.sample(STOCK, None, seed)
        if seed in self.references:
            self.note_if_unrepeatable(min(each.psnr for each in self.measure(clips, seed)))
        self.references[seed] = clips
        return sample

    def note_if_unrepeatable(self, psnr: float) -> None:
        if psnr < quality.IDENTICAL and "not_repeatable" not in map(code_of, self.result.notes):
            self.result.notes.append(Reason("not_repeatable", psnr=psnr))

    def run_stock(self) -> None:
        stock = self.result.stock
        for seed in self.result.seeds:
            sample = self.reference(seed)
            self.stock_seconds.append(sample.seconds)
            stock.clips |= {(seed, n): quality.to_show(clip, clip) for n, clip in enumerate(self.references[seed])}
            stock.keep_higher_peak(sample.peak_mb)
        stock.seconds, times = statistics.median(self.stock_seconds), self.stock_seconds
        self.result.noise = max(_NOISE_IF_REPEATED, max(times) / min(times) - 1) if len(times) > 1 else _NOISE
        self.on_trial(self.result)

    def run(self, label: str, settings: Settings, stop_at_a_miss: bool = False) -> Trial | None:
        trial, result = Trial(label, settings), self.result
        try:
            for seed in result.seeds:
                self.add_seed(trial, seed)
                if stop_at_a_miss and not trial.holds(result.min_psnr or 0):
                    break
        except LeftOut as left_out:
            result.left_out[label] = left_out.args[0]
            return None
        result.add(trial)
        self.on_trial(result)
        return trial

    def add_seed(self, trial: Trial, seed: int) -> None:
        sample, clips = self.sample(trial.label, trial.settings, seed)
        if sample.report and sample.report.compile_seconds:  # too much of its time to subtract with any accuracy
            trial.tuning_seconds += sample.report.tuning_seconds
            self.expected += 1
            sample, clips = self.sample(trial.label, trial.settings, seed)
        each, is_first = self.measure(clips, seed, self.ssim), not trial.clips
        worst, calls = functools.reduce(Quality.worst, each), sample.report.calls if sample.report else []
        if is_first or worst.psnr < trial.quality.psnr:
            trial.report = sample.report
            trial.sparse_share = sum(row.count for row in calls if row.sparse) / (sum(row.count for row in calls) or 1)
        tuning = sample.report.tuning_seconds if sample.report else 0.0
        trial.seconds, trial.tuning_seconds = max(trial.seconds, sample.seconds - tuning), trial.tuning_seconds + tuning
        trial.quality, trial.plan = worst if is_first else trial.quality.worst(worst), sample.plan
        trial.keep_higher_peak(sample.peak_mb)
        for item, (clip, stock, own) in enumerate(zip(clips, self.references[seed], each, strict=True)):
            trial.clips[seed, item] = quality.to_show(clip, stock, own.largest_difference)
        if sample.report and all(row.route == STOCK for row in calls):
            self.note_if_unrepeatable(worst.psnr)

    def search(self, base: Settings, target: float, tries: int) -> None:
        for done in range(tries):
            tried = [trial for trial in self.result.rows if trial.sparse]
            points = [search.Point(t.error_budget or 0, t.lowest_psnr) for t in tried]
            if tried and not _budget_matters(tried[-1], target):
                return
            if (budget := search.next_budget(points, target) if tried else base.error_budget) is None:
                return
            self.expected = len(self.result.seeds) * max(1, min(tries, _USUAL_TRIES) - done) + 1
            settings = replace(base, error_budget=budget)
            if self.run(label_of(settings), settings, stop_at_a_miss=True) is None:
                return

    def choose(self, target: float, base: Settings | None, unused_seeds: Iterable[int]) -> Trial | None:
        """The fastest setting that holds the target, on an unused seed too."""
        for failed, seed in enumerate(unused_seeds):
            if base and failed <= _MOST_RETRIES:
                self.search(base, target, 1 if failed else search.MOST_TRIES)
            # A sparse setting that never ran sparse would be unchecked on any job where it does.
            held = [t for t in self.result.rows if t.holds(target) and (t.sparse_share or not t.sparse)]
            if not held:
                break
            self.check(fastest := max(held, key=lambda trial: trial.speedup), seed)
            if fastest.check and fastest.holds(target):
                return fastest
        return None

    def check(self, trial: Trial, seed: int) -> None:
        self.expected = 1 + (seed not in self.references)
        if seed not in self.references:
            self.reference(seed)
        try:
            psnr = min(each.psnr for each in self.measure(self.sample(trial.label, trial.settings, seed)[1], seed))
        except LeftOut as left_out:
            self.result.rows.remove(trial)
            self.result.left_out[trial.label] = left_out.args[0]
        else:
            trial.check = seed, psnr
        del self.references[seed]


def _budget_matters(trial: Trial, target: float) -> bool:
    """Whether another budget could change what runs. It cannot where calls are too short for sparse attention, say."""
    if trial.sparse_share or not trial.holds(target):
        return True
    if not (trial.settings and trial.report and trial.report.calls):
        return False
    return code_of(why_not_sparse(trial.report.calls, trial.settings).facts.get("remedy", "")) in _BUDGET_REMEDIES


def exact_form(settings: Settings) -> Settings:
    return Settings(settings.backends, plan=settings.plan, strict=settings.strict, exact_layers=settings.exact_layers)


def compare_settings(
    generate: Generate,
    candidates: Mapping[str, Settings],
    seeds: Sequence[int] = (0,),
    *,
    min_psnr: float | None = None,
    search: Settings | None = None,
    warm_up: Callable[[], object] | None = None,
    progress: Callable[[Progress], None] | None = None,
    on_trial: Callable[[Comparison], None] | None = None,
    wording: Wording = PYTHON,
    ssim: bool = True,
) -> Comparison:
    """Runs stock, then each of the labelled `candidates`, then a `search` over a sparse setting's error budget.

    With `min_psnr`, the fastest that held it is checked on another seed, and gives way to the next if it fails there.
    `warm_up` is a cheap run. Without it, one more generation on stock takes the costs of a first run.
    """
    seeds = check_request(seeds, min_psnr)
    if ssim:
        quality.require_ssim()
    result = Comparison(seeds, min_psnr, wording)
    runner = _Runner(generate, result, ssim, progress or (lambda _: None), on_trial or (lambda _: None))
    unused = (seed % 2**63 for seed in itertools.count(max(seeds) + 1) if seed % 2**63 not in seeds)
    spare = next(unused)
    tries = 1 + len(candidates) + _USUAL_TRIES * (search is not None)
    runner.expected = len(seeds) * tries + (2 if min_psnr else warm_up is None)
    if warm_up:
        runner.progress(Progress(STOCK, None, 0, runner.expected, 0, 0, None))
        warm_up()
    else:  # it is not wasted: the check needs this seed, and a repeated one shows whether the job repeats
        runner.reference(spare if min_psnr else seeds[0])
    runner.run_stock()
    for label, settings in candidates.items():
        runner.run(label, settings)
    if min_psnr:
        result.winner = runner.choose(min_psnr, search, itertools.chain([spare], unused))
    if min_psnr and not result.winner:
        exact, runner.expected = exact_form(search or next(iter(candidates.values()))), len(seeds)
        result.winner = next((t for t in result.rows if not t.error_budget), None) or runner.run(label_of(exact), exact)
    result.finished = True
    return result
