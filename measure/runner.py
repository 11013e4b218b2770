"""Runs a comparison. How a setting is applied, and how a picture is made, is the front end's business."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from ..patcher.errors import InputError, is_out_of_memory
from ..patcher.hosts.progress_bar import OnStep
from ..patcher.reasons import code_of
from ..patcher.route import STOCK
from ..patcher.settings import DEFAULT_SPARSE_SHARE, Settings
from ..patcher.verdict import duration, why_not_sparse
from . import quality, search
from .candidates import Candidates, exact_form, inexactness, label_of, most_exact_of_fastest
from .outputs import Output, read_outputs, sample_rate_of
from .quality import Quality
from .results import Comparison
from .trials import Generation, Trial

# (the settings or None for stock, the seed, a listener, the steps of a warm-up or None for the whole job)
Generate = Callable[[Settings | None, int, OnStep, int | None], Generation]
MOST_SEEDS = 16
_WARM_UP_STEPS = 2
_NOISE, _NOISE_IF_REPEATED = 0.1, 0.05  # the least share by which two runs of the same work are taken to differ
_REPEATABLE = 45.0  # dB between two runs on stock. A GPU's own rounding varies, but by less.
_TYPICAL_TRIES = 3  # of a search
_MOST_RETRIES = 2  # smaller budgets to try, after winners that failed their check
_FAULTS = ("not_finite", "out_of_range", "over_budget")  # a warm-up's say nothing of the job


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
        return (self.done + (0 if self.seed is None else self.step / (self.steps or 1))) / self.total

    def __str__(self) -> str:
        if self.seed is None:
            return f"Warming up: {self.label}"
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


def _for_warm_up(settings: Settings) -> Settings:
    """Its two steps have to be of each kind that the job has: dense if the job has such a step, and then not."""
    has_dense_steps = settings.fast_steps != (0, None) or settings.sparse_share != DEFAULT_SPARSE_SHARE
    return replace(settings, fast_steps=(int(has_dense_steps), None), sparse_share=DEFAULT_SPARSE_SHARE)


class Runner:
    """Fills in `result`, whose seeds and lowest PSNR say what is asked.

    A job that `can_shorten` gets a warm-up for each kind of setting, which tunes, compiles and measures memory. Any
    other runs once more on stock, which takes the costs of a first run and shows whether the job repeats.
    """

    def __init__(
        self,
        generate: Generate,
        result: Comparison,
        *,
        can_shorten: bool = False,
        ssim: bool = True,
        progress: Callable[[Progress], None] = lambda _: None,
        on_trial: Callable[[Comparison], None] = lambda _: None,
    ) -> None:
        result.seeds = check_request(result.seeds, result.min_psnr)
        if ssim:
            quality.require_ssim()
        self._generate, self._result, self._can_shorten, self._ssim = generate, result, can_shorten, ssim
        self._progress, self._on_trial = progress, on_trial
        self._references: dict[int, list[Output]] = {}  # stock's, by seed
        self._warm_ups: dict[object, Generation] = {}
        self._durations: list[float] = []  # of each generation so far
        self._expected = 0  # generations still to come

    def run(self, candidates: Candidates) -> Comparison:
        """Runs stock, each fixed setting and each search. With a lowest PSNR, checks the winner on another seed."""
        result = self._result
        tries = 1 + len(candidates.fixed) + _TYPICAL_TRIES * len(candidates.searched)
        self._expected = len(result.seeds) * tries + (2 if result.min_psnr else 0) + (not self._can_shorten)
        if not self._can_shorten:
            self._reference(result.seeds[0])
        self._run_stock()
        for label, settings in candidates.fixed.items():
            self._run_trial(label, settings)
        if result.min_psnr:
            result.winner = self._checked_winner(result.min_psnr, candidates.searched) or self._exact_trial(candidates)
        elif (winner := self._winner(result.rows)) is not result.stock:
            result.winner = winner
        result.finished = True
        return result

    def _warm_up(self, label: str, settings: Settings | None) -> Generation | None:
        """Once for each kind of setting. Only the first of that kind is given its report."""
        if not self._can_shorten:
            return None
        short = settings and _for_warm_up(settings)
        if (key := short and (short.backends, short.precision, short.fast_steps)) in self._warm_ups:
            return self._warm_ups[key]._replace(report=None)

        def on_step(step: int, steps: int) -> None:
            done = len(self._durations)
            self._progress(
                Progress(label, None, done, done + self._expected, step=step, steps=steps, seconds_left=None)
            )

        on_step(0, 0)
        self._warm_ups[key] = self._generate(short, 0, on_step, _WARM_UP_STEPS)._replace(output=None)
        return self._warm_ups[key]

    def _timed(self, label: str, settings: Settings | None, seed: int) -> Generation:
        start = time.perf_counter()

        def on_step(step: int, steps: int) -> None:
            spent, done = time.perf_counter() - start, len(self._durations)
            each = statistics.median(self._durations) if done else spent * steps / step if step and steps else None
            left = each and max(0.0, each - spent) + each * (self._expected - 1)
            self._progress(
                Progress(label, seed, done, done + self._expected, step=step, steps=steps, seconds_left=left)
            )

        on_step(0, 0)
        try:
            return self._generate(settings, seed, on_step, None)
        finally:
            self._durations.append(time.perf_counter() - start)
            self._expected -= 1

    def _make(self, label: str, settings: Settings | None, seed: int) -> tuple[Generation, list[Output]]:
        self._expected = max(1, self._expected)
        try:
            warm_up = self._warm_up(label, settings)
            made = self._timed(label, settings, seed)
        except Exception as error:
            if settings is None or not is_out_of_memory(error):
                raise
            raise LeftOut("it ran out of memory") from None
        outputs = read_outputs(made.output)
        self._result.sample_rate = sample_rate_of(made.output) or self._result.sample_rate
        if all(output.is_finite() for output in outputs):
            return _after_warm_up(made._replace(output=None), warm_up), outputs
        if settings is not None:
            raise LeftOut("it gave NaN, where stock did not")
        raise InputError(
            "The model gave NaN instead of a picture, on stock attention. Its weights are damaged, or overflow in "
            "half precision. Download it again, or try another version of it."
        )

    def _measure(self, outputs: list[Output], seed: int, ssim: bool = False) -> list[Quality]:
        stock = self._references[seed]
        if [output.shapes() for output in outputs] != [output.shapes() for output in stock]:
            raise InputError(
                f"Two runs of seed {seed} gave results of different sizes. Make the job the same each time."
            )
        return [quality.measure(output, theirs, ssim) for output, theirs in zip(outputs, stock, strict=True)]

    def _reference(self, seed: int) -> Generation:
        made, outputs = self._make(STOCK, None, seed)
        if seed in self._references:
            self._require_repeatable(min(each.lowest_psnr for each in self._measure(outputs, seed)))
        self._references[seed] = outputs
        return made

    def _require_repeatable(self, psnr: float) -> None:
        """`psnr` is between two runs of one seed on stock attention."""
        differ = f"Two runs of one seed on stock attention differ, with a PSNR of {psnr:.1f} dB"
        if psnr < min(max(_REPEATABLE, self._result.min_psnr or 0), quality.IDENTICAL):
            raise InputError(
                f"{differ}, so no setting can be judged. Make the job depend on its seed alone: create a new "
                "torch.Generator from the seed in each run, and turn off whatever keeps a cache between runs."
            )
        if psnr < quality.IDENTICAL and not any(note.startswith("Two runs") for note in self._result.notes):
            self._result.notes.append(f"{differ}, so no setting can come closer than that.")

    def _run_stock(self) -> None:
        result, stock, times = self._result, self._result.stock, []
        for seed in result.seeds:
            made = self._reference(seed)
            times.append(made.seconds)
            stock.peak_mb = _higher(stock.peak_mb, made.peak_mb)
            for item, output in enumerate(self._references[seed]):
                stock.previews[seed, item] = quality.preview(output, output, Quality())
        if any(output.is_latent() for output in self._references[result.seeds[0]]):
            result.notes.append(
                "These are latents and not pictures, so their PSNR does not tell whether a change can be seen. "
                f"To judge the pictures, {result.wording.decode}."
            )
        stock.seconds = statistics.median(times)
        result.noise = max(_NOISE_IF_REPEATED, max(times) / min(times) - 1) if len(times) > 1 else _NOISE
        self._on_trial(result)

    def _run_trial(self, label: str, settings: Settings, stop_at_a_miss: bool = False) -> Trial | None:
        trial, result = Trial(label, settings), self._result
        try:
            for seed in result.seeds:
                self._add_seed(trial, seed)
                if stop_at_a_miss and not trial.holds(result.min_psnr or 0):
                    break
        except LeftOut as left_out:
            result.left_out[label] = left_out.args[0]
            return None
        result.add(trial)
        self._on_trial(result)
        return trial

    def _add_seed(self, trial: Trial, seed: int) -> None:
        made, outputs = self._make(trial.label, trial.settings, seed)
        if made.report and made.report.compile_seconds:  # too much of its time to subtract with any accuracy
            trial.tuning_seconds += made.report.tuning_seconds
            self._expected += 1
            made, outputs = self._make(trial.label, trial.settings, seed)
        qualities, is_first = self._measure(outputs, seed, self._ssim), not trial.previews
        worst, calls = functools.reduce(Quality.worst, qualities), made.report.calls if made.report else []
        if made.report and all(row.route == STOCK for row in calls):
            self._require_repeatable(worst.lowest_psnr)
        if is_first or worst.lowest_psnr < trial.quality.lowest_psnr:
            trial.report = made.report
            trial.sparse_share = sum(row.count for row in calls if row.sparse) / (sum(row.count for row in calls) or 1)
        tuning = made.report.tuning_seconds if made.report else 0.0
        trial.seconds = max(trial.seconds, made.seconds - tuning)
        trial.tuning_seconds += tuning
        trial.quality = worst if is_first else trial.quality.worst(worst)
        trial.plan, trial.peak_mb = made.plan, _higher(trial.peak_mb, made.peak_mb)
        for item, (output, stock, own) in enumerate(zip(outputs, self._references[seed], qualities, strict=True)):
            trial.previews[seed, item] = quality.preview(output, stock, own)

    def _search(self, base: Settings, target: float, tries: int) -> None:
        """Looks for the largest error budget at which `base` holds the target."""
        for done in range(tries):
            tried = [t for t in self._result.rows if t.settings == replace(base, error_budget=t.error_budget or 0)]
            if tried and not _budget_matters(tried[-1], target):
                return
            points = [search.TriedBudget(trial.error_budget or 0, trial.lowest_psnr) for trial in tried]
            if (budget := search.next_budget(points, target) if tried else base.error_budget) is None:
                return
            generations = len(self._result.seeds) * max(1, min(tries, _TYPICAL_TRIES) - done)
            self._expected = max(self._expected, generations + 2)
            settings = replace(base, error_budget=budget)
            if self._run_trial(label_of(settings), settings, stop_at_a_miss=True) is None:
                return

    def _winner(self, trials: Iterable[Trial]) -> Trial:
        rows = [self._result.stock, *trials]
        return most_exact_of_fastest(rows, Trial.credited_speedup, Trial.looseness, self._result.noise)

    def _checked_winner(self, target: float, searched: Sequence[Settings]) -> Trial | None:
        """The winner among the settings that hold the target, on an unused seed too. None if it is an exact one."""
        result = self._result
        seeds = (seed % 2**63 for seed in itertools.count(max(result.seeds) + 1) if seed % 2**63 not in result.seeds)
        for failed, seed in enumerate(seeds):
            for base in searched if failed <= _MOST_RETRIES else ():
                self._search(base, target, 1 if failed else search.MOST_TRIES)
            # A setting that never used what it allows would be unchecked on any job where it does.
            held = [trial for trial in result.rows if trial.holds(target) and (trial.sparse_share or not trial.sparse)]
            if not inexactness((winner := self._winner(held)).routes):
                break
            self._check(winner, seed)
            if winner.check and winner.holds(target):
                return winner
        return None

    def _exact_trial(self, candidates: Candidates) -> Trial | None:
        if exact := [trial for trial in self._result.rows if not trial.error_budget]:
            return most_exact_of_fastest(exact, Trial.credited_speedup, Trial.looseness, self._result.noise)
        never_approximate = self._winner(trial for trial in self._result.rows if not inexactness(trial.routes))
        settings = exact_form(never_approximate.settings or candidates.every()[0])
        self._expected = len(self._result.seeds)
        return self._run_trial(label_of(settings), settings)

    def _check(self, trial: Trial, seed: int) -> None:
        self._expected = 2
        self._reference(seed)
        try:
            _, outputs = self._make(trial.label, trial.settings, seed)
            trial.check = seed, min(each.lowest_psnr for each in self._measure(outputs, seed))
        except LeftOut as left_out:
            self._result.rows.remove(trial)
            self._result.left_out[trial.label] = left_out.args[0]
        del self._references[seed]


def _after_warm_up(made: Generation, warm_up: Generation | None) -> Generation:
    """With the warm-up's tuning, and its peak memory where the job's own could not be watched."""
    if warm_up is None:
        return made
    if warm_up.report and made.report:
        from_tuning = [note for note in warm_up.report.notes if code_of(note) not in (*_FAULTS, "plan_differs")]
        made.report.notes = list(dict.fromkeys([*from_tuning, *made.report.notes]))
        made.report.tuning_seconds += warm_up.report.tuning_seconds
        made = made._replace(seconds=made.seconds + warm_up.report.tuning_seconds)
    return made._replace(peak_mb=warm_up.peak_mb) if made.peak_mb is None else made


def _higher(*peaks: float | None) -> float | None:
    return max((peak for peak in peaks if peak is not None), default=None)


def _budget_matters(trial: Trial, target: float) -> bool:
    """Whether another budget could change what runs. It cannot where calls are too short for sparse attention, say."""
    if trial.sparse_share or not trial.holds(target):
        return True
    if not (trial.settings and trial.report and trial.report.calls):
        return False
    return why_not_sparse(trial.report.calls, trial.settings).needs_larger_budget
