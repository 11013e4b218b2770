"""The one comparison. Its logic runs on jobs whose times are given, and `compare` on real sparse attention."""

import html
import json
import math
import random
import re
import types
from unittest import mock

import attnswitch
import numpy
import pytest
import torch
from attnswitch.measure import quality, search
from attnswitch.measure.candidates import Candidates, settings_to_try
from attnswitch.measure.heat_map import heat_map, route_colour
from attnswitch.measure.outputs import Output, clips_of, read_outputs
from attnswitch.measure.results import Comparison
from attnswitch.measure.runner import Runner
from attnswitch.measure.trials import Generation
from attnswitch.patcher.hosts.layer import layer_of
from attnswitch.patcher.reasons import Reason
from attnswitch.patcher.report import LayerRow, Report, Row
from attnswitch.patcher.settings import parse
from exact import scene
from fakes import Attend, racing
from PIL import Image

SPARSE = parse(precision="sparse")


def report(route, tokens=8192, reason="", **more):
    shape = [1, 2, tokens, tokens, 64]
    return Report([Row(route.split("/")[0], "none", 4, route, shape, "float32", "cpu", "", reason=reason)], **more)


class Job:
    """Ten seconds on stock. A budget buys speed, and costs 40 dB at 10% and 20 dB for each tenfold."""

    def __init__(self, route="cpu/sparse", seconds=lambda budget: 1 / budget**0.5, worse=(), **about):
        self.route, self.seconds, self.worse, self.about, self.runs = route, seconds, dict(worse), about, []

    def __call__(self, settings, seed, on_step, steps):
        self.runs.append((settings and settings.error_budget, seed))
        clip = torch.rand(3, 8, 8, 3, generator=torch.Generator().manual_seed(seed)) / 2
        if settings is None:
            return Generation(clip, 10.0)
        plan = attnswitch.Plan(settings=settings.arguments)
        if not settings.fast:
            return Generation(clip, 10.0, report("stock"), plan)
        error = settings.error_budget / 10 * self.worse.get(seed, 1) * (self.route != "stock")
        return Generation(clip + error, self.seconds(settings.error_budget), report(self.route, **self.about), plan)


def at(*budgets):
    return Candidates({f"sparse at {budget:.0%}": parse(precision="sparse", error_budget=budget) for budget in budgets})


def compare_settings(job, candidates=None, seeds=(0,), min_psnr=None, search=None):
    asked = Candidates(searched=[search]) if search else candidates
    return Runner(job, Comparison(seeds, min_psnr)).run(asked)


def said(result):
    return " ".join(result.headline)


def test_each_figure_is_that_of_the_worst_seed():
    result = compare_settings(Job(worse={1: 10}), at(0.1), [0, 1])
    (row,) = json.loads(json.dumps(result.to_dict()))["rows"]
    assert (row["precision"], row["error_budget"], row["sparse_share"]) == ("sparse", 0.1, 1)
    assert row["psnr"] == pytest.approx(20, abs=1e-3) and row["speedup"] == pytest.approx(10 * 0.1**0.5)


def test_the_metrics_find_one_bad_frame():
    stock = torch.linspace(0.2, 0.5, 4)[:, None, None, None].expand(4, 8, 8, 3)
    clip = stock.clone()
    clip[3] += 0.1
    found = quality.measure(Output(clip), Output(stock))
    assert (found.psnr, found.worst_frame_psnr) == pytest.approx((20 + 10 * math.log10(4), 20), abs=1e-3)
    assert found.flicker == pytest.approx(0.4 / 0.3) and 0.9 < found.ssim < 1
    assert quality.measure(Output(stock), Output(stock))[:4] == (quality.IDENTICAL, quality.IDENTICAL, 1, 1)


@pytest.mark.parametrize(
    "output,shapes",
    [
        (Image.new("L", (9, 8)), [(1, 8, 9, 3)]),
        ([Image.new("RGB", (9, 8))] * 5, [(5, 8, 9, 3)]),
        ({"images": [Image.new("RGB", (9, 8))] * 2}, [(1, 8, 9, 3)] * 2),
        ({"frames": numpy.zeros((2, 5, 8, 9, 3))}, [(5, 8, 9, 3)] * 2),
        ({"frames": torch.zeros(1, 5, 3, 8, 9)}, [(5, 8, 9, 3)]),
        ({"frames": -torch.ones(1, 16, 5, 8, 9)}, [(5, 8, 9, 16)]),
        ((torch.zeros(2, 4, 8, 9), None), [(2, 8, 9, 4)]),
    ],
)
def test_any_output_is_read_as_clips(output, shapes):
    assert [clip.shape for clip in clips_of(output)] == shapes


def test_the_search_ends_near_the_target_in_a_few_tries():
    rng = random.Random(0)
    for _ in range(200):
        slope, best = rng.uniform(12, 35), math.exp(rng.uniform(math.log(0.02), math.log(0.4)))
        points, budget = [], 0.1
        while budget and len(points) < search.MOST_TRIES:
            points.append(search.TriedBudget(budget, 35 - slope * math.log10(budget / best)))
            budget = search.next_budget(points, 35)
        assert max(point.budget for point in points if point.psnr >= 35) > best / 1.5


def test_the_winner_is_checked_on_an_unused_seed_and_gives_way_if_it_fails_there():
    job = Job()
    result = compare_settings(job, {}, min_psnr=35, search=SPARSE)
    assert 35 <= result.winner.psnr < 37 and result.winner.check[0] == 1 and len(job.runs) == 6
    assert result.plan.settings["error_budget"] == result.winner.error_budget
    result = compare_settings(Job(worse={1: 2}), at(0.05, 0.15), min_psnr=35)
    assert (result.winner.error_budget, result.winner.check[0]) == (0.05, 2) and "so it was not chosen" in said(result)


def test_the_plan_is_exact_if_nothing_held_and_the_advice_helps():
    result = compare_settings(Job(), at(0.1), min_psnr=60)
    assert result.plan.settings["precision"] == "exact" and "lower min_psnr" in result.headline[-1]
    assert compare_settings(Job(), at(0.1), min_psnr=39).plan.settings["precision"] == "sparse"


def test_the_winner_is_the_most_exact_of_those_within_noise_of_the_fastest():
    rng = random.Random(0)
    for _ in range(100):
        times = {budget: rng.uniform(4, 13) for budget in (0.05, 0.1, 0.2, 0.4)}
        result = compare_settings(Job(seconds=times.get), at(*times), min_psnr=rng.choice([None, 5]))
        speeds = {None: 1.0} | {budget: 10 / time for budget, time in times.items() if 10 / time > 1.1}
        expected = next(budget for budget, speed in speeds.items() if 1.1 * speed >= max(speeds.values()))
        assert (result.winner and result.winner.error_budget) == expected
        assert result.plan.settings.get("error_budget") == (result.min_psnr and expected)


def test_a_setting_in_which_nothing_approximate_ran_is_not_pinned():
    fast = Candidates({"fast at 5%": parse(precision="fast")})
    for route, seconds in (("stock", 14.0), ("cpu/split", 5.0)):
        result = compare_settings(Job(route, seconds=lambda _, own=seconds: own, worse={0: 0}), fast, min_psnr=35)
        assert result.plan.settings["precision"] == "exact" and "200" not in str(result)


def test_a_job_that_does_not_repeat_is_stopped_after_two_runs():
    generator, runs = torch.Generator().manual_seed(0), []

    def generate(seed):
        runs.append(seed)
        return torch.rand(8, 8, 3, generator=generator)

    for options in ({}, {"min_psnr": 35}):
        with pytest.raises(attnswitch.InputError, match="Two runs of one seed .* a new torch.Generator"):
            attnswitch.compare(Attend(), generate, progress=False, **options)
    assert runs == [0] * 4


@pytest.mark.parametrize(
    "pack",
    [
        lambda clip, audio: types.SimpleNamespace(frames=clip[None], audio=audio[None]),
        lambda clip, audio: {"videos": [clip.numpy()], "audio": audio[None].numpy(), "sampling_rate": 32000},
        lambda clip, audio: (clip[None], audio[None]),
        lambda clip, audio: (clip[None], 24, (audio[None], 32000)),
        lambda clip, audio: {"image": clip[:1], "audio": (32000, audio.numpy())},
        lambda clip, audio: {"images": clip[:1], "audio": {"waveform": audio[None], "sample_rate": 32000}},
        lambda clip, audio: {"audios": audio[None].numpy()},
    ],
)
def test_audio_is_held_to_the_limit_too(pack, tmp_path):
    tone, inner = torch.arange(4000.0).sin().repeat(2, 1) / 2, Job()

    def job(settings, *more):
        made = inner(settings, *more)
        hiss = {0.05: 0.005, 0.1: 0.09}.get(settings and settings.fast and settings.error_budget, 0)
        return made._replace(output=pack(made.output, tone + hiss))

    result = compare_settings(job, at(0.05, 0.1), min_psnr=35)
    assert [row["audio_psnr"] for row in result.to_dict()["rows"]] == pytest.approx([40, 14.9], abs=0.1)
    assert result.winner.error_budget == 0.05 and "14.9 dB" in result.table()
    assert result.save(tmp_path).read_text().count("<audio") == 3


def test_an_unknown_member_beside_the_audio_is_not_dropped():
    with pytest.raises(attnswitch.InputError, match="returned 'movie' beside its audio"):
        read_outputs({"movie": torch.ones(1, 2, 4, 4, 3), "audio": torch.ones(1, 2, 9)})


def test_latents_are_said_to_be_no_pictures():
    model, inputs = Attend(), scene(1, 4, 16, 16)
    notes = [
        attnswitch.compare(model, lambda _, f=finish: f(model(*inputs)), precision="exact", progress=False).notes
        for finish in (torch.clone, torch.sigmoid)
    ]
    assert "These are latents" in notes[0][0] and not notes[1]


def test_each_row_can_be_kept_from_any_folder_and_the_worst_picture_comes_first(tmp_path, monkeypatch):
    result = compare_settings(Job(worse={1: 3}), at(0.1, 0.2), seeds=[0, 1, 2])
    monkeypatch.chdir(tmp_path)
    text = html.unescape(result.save("it's here").read_text())
    monkeypatch.chdir("/")
    lines = dict.fromkeys(re.findall(r'<code class="keep">(.*?)</code>', text))
    kept = [eval(line, {"attnswitch": attnswitch, "pipe": Attend()}).router.settings for line in lines]
    assert [(each.precision, each.error_budget) for each in kept] == [("exact", 0.05), ("sparse", 0.1), ("sparse", 0.2)]
    assert "plan-sparse-at-20.json" in [*lines][-1] and "plan.json is exact" in text and "is exact" in str(result)
    assert re.findall(r"<h2>Seed (\d)", text)[0] == "1" and "20%, winner</text>" in text
    assert result.save(tmp_path / "it's here").parent.name == "run-2"
    with pytest.raises(attnswitch.InputError, match="Choose from 'sparse at 10%'"):
        result.plan_of("sparse")


def test_typed_budgets_get_a_fast_row_every_backend_is_searched_and_a_dense_first_step_can_be_tried():
    typed = settings_to_try(["auto"], [0.1], dense_first_step=True, precision="sparse", exact_last_steps=1)
    assert list(typed.fixed) == ["fast at 5%", "sparse at 10%", "sparse at 10%, first step dense"]
    assert [each.fast_steps for each in typed.every()] == [(0, -1), (0, -1), (1, -1)]
    result = compare_settings(Job(), settings_to_try(["cpu", "chunked"], search=True, precision="sparse"), min_psnr=35)
    assert [row.label for row in result.rows if row.sparse] == [
        f"{name}, sparse at {budget}%" for name in ("cpu", "chunked") for budget in (10, 16)
    ]


def test_a_gain_is_credited_to_what_ran():
    result = compare_settings(Job("cpu/dense/bfloat16", tokens=1024), at(0.1))
    assert "from half precision, not from sparse attention" in result.headline[0]
    assert "that takes 2,048 tokens" in result.headline[1]


def test_runs_on_stock_gain_nothing_make_no_chart_and_end_a_search():
    result = compare_settings(Job("stock", tokens=1024), at(0.05, 0.1, 1))
    assert re.match("No setting was clearly faster.* 2,048 tokens", said(result)) and not result.is_a_trade
    assert "budget" not in " ".join(result.headline)
    job = Job("stock", reason=Reason("dense_step"))
    assert [row.label for row in compare_settings(job, {}, min_psnr=35, search=SPARSE).rows] == [
        "sparse at 10%",
        "exact",
    ]


def test_no_gain_is_claimed_within_the_noise_or_from_tuning_and_compiling():
    assert compare_settings(Job(seconds=lambda _: 9.5), at(0.1)).winner is None
    result = compare_settings(Job(seconds=lambda _: 9.0, tuning_seconds=4.0), at(0.1))
    assert result.rows[0].speedup == 2 and str(result).count("saved") == 1 and "saved 5.0 s" in str(result)
    compare_settings(compiling := Job(compile_seconds=30.0), at(0.1))
    assert compiling.runs.count((0.1, 0)) == 2


def test_a_setting_that_gives_nan_is_left_out():
    result = compare_settings(Job(worse={0: math.nan}), at(0.1))
    assert not result.rows and "Left out: sparse at 10%: it gave NaN" in str(result)


def test_the_heat_map_tells_the_routes_apart():
    routes = {"stock": None, "cpu/split": None, "cpu/dense/bfloat16": None, "cpu/sparse": 0.2}
    layers = [LayerRow("blocks.0", step, *route, None, 1) for step, route in enumerate(routes.items())]
    colours = {route_colour([row]) for row in layers}
    shown = {colour for count, colour in heat_map(layers).getcolors(2**16) if count > 1000}
    assert len(colours) == 4 and colours <= shown and heat_map([]).width


class Sampler(Attend):
    def sample(self, seed):
        q, k, v = scene(1, 1, 2048, 8)
        v = v + torch.randn(8, generator=torch.Generator().manual_seed(seed))
        return self(q, k, v).view(1, 8, 32, 64)


def test_the_plan_repeats_the_winner_and_an_earlier_patch_goes_on_working():
    model = Sampler()
    earlier = attnswitch.patch(model, "chunked")
    with racing(lambda name, probe: 0.1 if "sparse" in name else 1.0):
        result = attnswitch.compare(model, model.sample, [0.2], min_psnr=10, backend="cpu", progress=False)
    assert [row.sparse_share for row in result.rows[:2]] == [0, 1] and not earlier.report().calls
    model.sample(0)
    assert earlier.report().summary() == "1 attention call: 1 on chunked"
    attnswitch.unpatch(model)
    stock = read_outputs(model.sample(0))[0]
    attnswitch.patch(model, plan=result.plan_of("cpu, sparse at 20%"))
    assert quality.measure(read_outputs(model.sample(0))[0], stock).psnr == result.rows[1].psnr < quality.IDENTICAL


def test_on_a_gpu_each_setting_has_its_peak_memory_beside_stocks():
    model, card = Sampler(), mock.Mock()
    card.memory_allocated.return_value = 2**20
    card.max_memory_allocated.side_effect = lambda device: 2**20 * (4 if layer_of(model) else 9)
    model._execution_device = torch.device("cuda")
    with mock.patch.object(torch, "get_device_module", lambda device: card):
        result = attnswitch.compare(model, model.sample, precision="exact", progress=False).to_dict()
    assert (result["stock"]["peak_mb"], result["rows"][0]["peak_mb"]) == (8, 3)


def test_an_interrupt_leaves_the_model_as_it_was():
    model = Sampler()
    before = dict(vars(model))

    def generate(seed):
        if layer_of(model):
            raise KeyboardInterrupt
        return model.sample(seed)

    with pytest.raises(KeyboardInterrupt):
        attnswitch.compare(model, generate, progress=False)
    assert vars(model) == before


@pytest.mark.parametrize(
    "options,words",
    [
        ({"budgets": 0.1}, "list of relative errors"),
        ({"budgets": [5]}, "up to 1"),
        ({"seeds": []}, "1 to 16 seeds"),
        ({"seeds": [0.5]}, "whole number"),
        ({"min_psnr": math.nan}, "above 0"),
        ({"budget": 0.1}, "no option 'budget'"),
        ({"exact_layers": ["blocks.0"]}, "no layer is named so"),
    ],
)
def test_bad_input_is_refused_before_any_generation(options, words):
    with pytest.raises(attnswitch.InputError, match=words):
        attnswitch.compare(Sampler(), lambda seed: pytest.fail("it ran"), **options)


def test_a_sparse_setting_that_never_ran_sparse_is_not_chosen_and_budgets_may_be_an_array():
    model, inputs = Attend(), scene(1, 1, 64, 8)
    result = attnswitch.compare(
        model, lambda _: model(*inputs), numpy.linspace(0.1, 0.3, 5), min_psnr=35, progress=False
    )
    assert len(result.rows) == 7 and result.plan.settings["precision"] == "exact"
