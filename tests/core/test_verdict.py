"""The report's opening lines. A clock that only the fake work moves stands in for time."""

import pickle
import random
import types

import attnswitch
import pytest
import torch
import torch.nn.functional as F
from attnswitch.patcher import settings, timing, verdict
from attnswitch.patcher.reasons import COMMAND_LINE, Reason
from attnswitch.patcher.report import Report, Row
from attnswitch.patcher.routing import counts
from exact import scene, tensors
from fakes import Attend, keep, racing


def row(route="stock", count=10, seconds=1.0, tokens=1024, mask="none", options="", **more):
    shape = [1, 2, tokens, tokens, 64]
    more = {"seconds": seconds, "sampling_count": count, **more}
    return Row(route.split("/")[0], mask, count, route, shape, "float32", "cpu", options, **more)


def judged(*rows, sampling=20.0, precision="exact"):
    return verdict.with_verdict(Report(list(rows), sampling_seconds=sampling), settings.parse(precision=precision))


def test_the_share_is_of_the_sampling_loop_alone(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    for module in (counts, timing):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    class Slow(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            clock.now += 3.0 * ("scaled_dot_product" in str(func))
            return func(*args, **(kwargs or {}))

    class Attention(torch.nn.Module):
        def forward(self, x):
            clock.now += 1.0
            return F.scaled_dot_product_attention(x, x, x)

    model, x = Attention(), torch.ones(1, 2, 8, 16)
    with attnswitch.patch(model) as handle, Slow():
        model(x)
        clock.now += 500.0
        with handle.router.sampling():
            for _ in range(50):
                model(x)
    report = handle.report()
    assert (report.attention_seconds, report.sampling_seconds, report.attention_share) == (153.0, 200.0, 0.75)
    assert str(report).startswith("Attention took about 75% of the sampling time, which was 3.3 minutes.\nNo time")


def test_time_saved_comes_from_the_race_or_from_stocks_own_calls_in_the_run():
    assert judged(row("cpu/split", gain=3.0)).saved_seconds == 20.0
    assert judged(row(count=2, seconds=4.0), row("cpu/sparse", count=8, gain=9.0, density=0.2)).saved_seconds == 24.0
    assert "more than stock" in judged(row(seconds=0.5), row("cpu/dense")).verdict.saving


@pytest.mark.parametrize("unknown", [row("chunked/dense"), row("cpu/sparse", gain=9.0, density=0.2)])
def test_a_saving_that_was_not_measured_is_not_guessed(unknown):
    report = judged(unknown)
    assert report.saved_seconds is None and "not known" in report.verdict.saving
    assert "attnswitch.compare" in report.verdict.saving


def test_no_share_is_given_where_much_of_the_work_has_no_timing_or_the_times_disagree():
    assert judged(row(), row(seconds=None, tokens=2048)).attention_seconds is None
    assert judged(row(), sampling=5.0).attention_share is None
    assert judged(row(), row(seconds=None, tokens=16)).attention_share == 0.5


def test_the_next_step_fits_the_run():
    assert 'precision="sparse"' in judged(row(tokens=8192)).verdict.next_step
    assert "too small a part" in judged(row(tokens=8192), sampling=500.0).verdict.next_step
    assert "not much more to gain" in judged(row("cpu/dense", gain=6.0), sampling=100.0).verdict.next_step
    assert 'precision="fast"' in judged(row(refused={"sage": Reason("needs_fast")})).verdict.next_step


@pytest.mark.parametrize(
    "dense", [{"mask": "bias"}, {"options": "causal"}, {"options": "window=64,64"}, {"component": "audio_vae"}]
)
def test_sparse_attention_is_not_recommended_for_calls_that_would_stay_dense(dense):
    assert "sparse" not in judged(row(tokens=8192, **dense)).verdict.next_step


@pytest.mark.parametrize(
    "calls,words",
    [
        (row(tokens=2304, reason=Reason("no_structure")), "raise error_budget"),
        (row(tokens=1024), "2,048 tokens or more"),
        (row(tokens=8192, refused={"sparse": "the call has a bias"}), "of 8,192 tokens, the call has a bias"),
        (row(tokens=8192, reason=Reason("asked")), "the backend is stock. To allow it, choose backend='auto'"),
    ],
)
def test_a_run_in_which_nothing_was_sparse_gives_the_true_cause(calls, words):
    line = judged(calls, row(tokens=16384, component="vae"), sampling=500.0, precision="sparse").verdict.next_step
    assert line.startswith("No call ran sparse") and words in line
    assert ("budget" in line) == ("budget" in words)


def test_the_report_counts_sparse_calls_apart_and_says_which_calls_could_not_be():
    short = row(count=1, refused={"sparse": "too short", "flash": "no GPU"})
    report = Report([row("cpu/sparse/float32", 8, mask="padding"), row("cpu/split", 2, mask="padding"), short])
    assert report.summary() == "11 attention calls: 8 sparse on cpu (padding), 2 on cpu (padding), 1 on stock"
    assert str(report).endswith("  sparse for 1x2x1024x1024x64: too short\n  flash: no GPU")


def test_columns_show_where_a_row_has_them_and_long_lines_wrap_around_commands():
    install = "`" + "python -m pip install " * 3 + "x`"
    assert "density" not in str(judged(row()))
    report = judged(row("cpu/sparse", density=0.15, error=0.0712, component="transformer"))
    report.notes.append("word " * 40 + install)
    text = str(report)
    assert all(cell in text for cell in ("transformer", "15%", "7.12%", install))
    assert max(map(len, text.splitlines())) <= 120


@pytest.mark.parametrize("budget,advised", [(0.05, True), (0.1, False)])
def test_a_strict_budget_is_named_as_the_next_step(budget, advised):
    report = Report([row("cpu/sparse", tokens=8192, density=0.2)], sampling_seconds=20.0)
    line = verdict.with_verdict(report, settings.parse(precision="sparse", error_budget=budget)).verdict.next_step
    assert ("raise error_budget" in line) == advised


def test_a_reason_is_worded_for_its_front_end_and_stored_as_plain_text():
    report = Report([row(reason=Reason("no_gain"), refused={"sage": Reason("needs_fast")})])
    data = verdict.with_verdict(pickle.loads(pickle.dumps(report)), settings.parse(), COMMAND_LINE).to_dict()
    (entry,) = data["calls"]
    assert (entry["reason_code"], type(entry["reason"])) == ("no_gain", str)
    assert "--precision fast" in entry["refused"]["sage"] and "--precision fast" in data["verdict"][-1]


def sampled(inputs, steps=2, **options):
    """A run in which sparse attention wins any timing, and `chunked` loses it."""
    times = racing(lambda name, probe: probe.flops * (0.3 if name == "cpu/sparse" else 9 if "chunked" in name else 1))
    with times, attnswitch.patch(model := torch.nn.ModuleDict({"attn": Attend()}), **options) as handle:
        for step in range(steps):
            handle.set_step(step, steps)
            model["attn"](*inputs)
    return handle.report()


@pytest.mark.parametrize(
    "options,words,followed",
    [
        ({}, 'pass precision="sparse"', {"precision": "sparse"}),
        ({"precision": "sparse", "backend": "stock"}, "choose backend='auto'", {"backend": "auto"}),
        ({"precision": "sparse", "fast_steps": (2, None)}, "the start of fast_steps", {"fast_steps": (1, None)}),
        ({"precision": "sparse", "exact_layers": ["*"]}, "fewer layers in exact_layers", {"exact_layers": None}),
        (
            {"precision": "sparse", "exact_tokens": [(0, 3000)]},
            "fewer tokens in exact_tokens",
            {"exact_tokens": [(0, 100)]},
        ),
        ({"precision": "sparse", "error_budget": 1e-7}, "raise error_budget", {"error_budget": 0.1}),
    ],
)
def test_advice_that_leads_to_sparse_attention_does_when_it_is_followed(options, words, followed):
    inputs = scene(1, 1, 4096, 8)
    before, after = sampled(inputs, **options), sampled(inputs, **options | followed)
    assert words in before.verdict.next_step and not any(row.sparse for row in before.calls)
    assert any(row.sparse for row in after.calls) and words not in after.verdict.next_step


@pytest.mark.parametrize("seed", range(12))
def test_following_the_advice_of_random_settings_ends_in_sparse_attention(seed):
    draw, inputs = random.Random(seed), scene(1, 1, 2304, 8)
    obstacles = {
        "exact_steps": draw.choice([1, 2, 5]),
        "exact_last_steps": draw.choice([1, 2, 5]),
        "exact_layers": ["*"],
        "exact_tokens": [(0, 2000)],
        "error_budget": 1e-7,
        "backend": "stock",
    }
    options = {name: obstacles[name] for name in draw.sample(sorted(obstacles), 3)}
    while (report := sampled(inputs, precision="sparse", **options)).verdict.next_step.startswith("No call"):
        remedy = report.verdict.next_step.partition("To allow it, ")[2]
        named = [name for name in obstacles if name in remedy]
        assert named and set(named) - {"error_budget"} <= options.keys(), report.verdict.next_step
        options, before = {name: value for name, value in options.items() if name not in named}, options
        assert options != before
    assert any(row.sparse for row in report.calls)


@pytest.mark.parametrize(
    "options,words",
    [({"backend": "stock"}, "set to stock"), ({"backend": "chunked"}, "set to chunked")],
)
def test_a_setting_that_kept_a_faster_route_out_is_named_and_without_it_that_route_runs(options, words, slow_stock):
    def run(**options):
        with attnswitch.patch(model := Attend(), **options) as handle:
            model(*tensors(1, 4, 1024, 1024, 32), keep(1024, 100))
        return handle.report()

    assert words in run(**options).verdict.next_step
    assert run().calls[0].route == "cpu/split"
