import base64
import csv
import dataclasses
import io
import itertools
from pathlib import Path

import pytest
import torch
from attnswitch import InputError
from attnswitch.measure.benchmarks import workloads
from attnswitch.measure.calls import Measurement, measure_case, notes_on
from attnswitch.measure.candidates import settings_to_try
from attnswitch.measure.quality import Quality
from attnswitch.measure.results import Comparison
from attnswitch.measure.runner import Runner
from attnswitch.measure.tradeoff import Point, tradeoff_chart
from attnswitch.measure.trials import Generation, Trial
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.masks.lowering import lower
from attnswitch.patcher.report import Report, Row
from attnswitch.patcher.settings import parse
from attnswitch.web import fields, pictures
from attnswitch.web.charts import sweep_chart
from attnswitch.web.exports import exports
from attnswitch.web.generate_tab import View, _tile
from attnswitch.web.markup import prose, render
from attnswitch.web.sections import Section
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

CPU = torch.device("cpu")
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@quick
@given(st.sampled_from(["padding", "segments", "groups"]), st.integers(40, 300), st.floats(0.01, 1))
def test_the_mask_picture_shows_exactly_the_scores_that_the_mask_keeps(form, tokens, live):
    call = workloads.custom((1, 1, tokens, tokens, 8), form, live).case("", CPU).call
    kept = call.mask if call.mask.dtype == torch.bool else call.mask == 0
    assert torch.equal(pictures.computed(call, lower(call)), kept[0, 0].expand(tokens, tokens))


def test_the_mask_picture_shows_causal_and_windowed_bands():
    for options, kept in [
        (Options(1, causal=True), torch.ones(9, 9).tril()),
        (Options(1, window=(2, 1)), torch.ones(9, 9).tril(1).triu(-2)),
    ]:
        call = Call(*torch.ones(3, 1, 1, 9, 4), None, options)
        assert torch.equal(pictures.computed(call, lower(call)), kept.bool())


def compared(stock, other, **about):
    """As the Generate tab shows them."""

    def generate(chosen, *_):
        return Generation(other if chosen else stock, 1.0, Report([row]))

    row = Row("cpu", "none", 1, "cpu/dense", [1] * 5, "float32", "cpu", "")
    return Runner(generate, Comparison([0], **about)).run(settings_to_try())


def test_the_difference_of_two_clips_is_a_clip_that_is_bright_where_they_differ():
    stock, other = torch.zeros(2, 2, 32, 32, 3)
    other[1, :16] = 1e-4
    result = compared(stock, other)
    clip = _tile(result, result.rows[0], (0, 0)).difference
    first, second, whole = (
        Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in (*clip.frames, clip.file)
    )
    assert whole.n_frames == 2 and first.convert("L").getextrema()[1] < 8
    assert second.convert("L").getpixel((4, 4)) > 247 and second.convert("L").getpixel((4, 28)) < 8


def test_a_model_name_and_a_prompt_stay_text():
    html = View("<b>m", 1).html(compared(*torch.zeros(2, 1, 8, 8, 3), captions=["<script>p"]))
    assert "&lt;b&gt;m" in html and "&lt;script&gt;p" in html and "<script>" not in html


@pytest.mark.parametrize(
    "typed,percents",
    [
        ("0,5", [0.5]),
        ("5,10", [5, 10]),
        ("7,5; 2,5%", [7.5, 2.5]),
        ("5,10,20", [5, 10, 20]),
        ("2,5,8", [2, 5, 8]),
        ("7, 5", [7, 5]),
    ],
)
def test_a_decimal_comma_is_one_budget(typed, percents):
    assert fields.budgets({"precision": "sparse", "budget": typed}) == [percent / 100 for percent in percents]


@pytest.mark.parametrize("typed", ["10,5", "10,5%", "20, 10,5", "10,5, 20", "10,5,"])
def test_a_comma_that_could_mean_either_is_asked_about(typed):
    with pytest.raises(InputError, match="Write 10.5 for one, or 10, 5 with a space for two"):
        fields.budgets({"precision": "sparse", "budget": typed})


@pytest.mark.parametrize(
    "tokens, mask, words",
    [(256, "none", "under 2,048"), (2048, "bias", "has a bias"), (2048, "none", "Measure a capture")],
)
def test_a_call_that_cannot_be_sparse_says_why(tokens, mask, words):
    case = dataclasses.replace(workloads.custom((1, 1, tokens, tokens, 8), mask, 1).case("", CPU), precision="sparse")
    (note,) = notes_on(case, is_random=True)
    assert words in note


def test_a_call_of_nan_has_no_error_and_each_speed_up_has_its_stock_time():
    case = workloads.Case("nan", Call(*torch.full((3, 1, 1, 64, 8), torch.nan), None, Options(1.0)))
    _, cpu = measure_case(case, ["cpu"], seconds=0, with_peers=False)
    assert cpu.error is None and cpu.stock_ms > 0 and "holds NaN" in notes_on(case, False)[0]


def test_no_backend_is_advised_above_one_that_beats_it():
    for route, expected in (("cpu/dense", None), ("cpu/split", "auto")):
        rows = ("auto", route, 1.05, 0), ("cpu", route, 3, 0), ("chunked", "chunked/dense", 1.4, 0)
        best = section(*rows, stock_route="cpu/dense").best
        assert (best and best.backend) == expected


def section(*rows, budget=None, precision="fast", dense_steps=None, **more):
    if budget:
        more["settings"] = parse(precision=precision, error_budget=budget, exact_steps=dense_steps)
    results = [
        Measurement("w", name, detail=route, ms=1 / gain, spread_ms=0, speedup=gain, error=error)
        for name, route, gain, error in rows
    ]
    return Section("w", "w", results=results, **more)


def test_the_verdict_names_no_peer_no_noise_and_nothing_over_budget():
    assert section(("floor", "", 9, 0), ("auto", "stock", 1.3, 0), ("cpu", "cpu/dense", 1.04, 0)).best is None
    rows = ("auto", "cpu/split", 2, 0), ("cpu", "cpu/split", 2.1, 0), ("sage", "sage/split", 4, 0.03)
    assert section(*rows, budget=0.01).best.backend == "auto"
    assert section(*rows, budget=0.05).best.backend == "sage"
    assert section(*rows[1:], budget=0.05, dense_share=0.25, dense_steps=5).speedup_over_a_run == pytest.approx(
        20 / (5 / 2.1 + 15 / 4)
    )


def test_the_verdict_prefers_auto_to_another_timing_of_its_own_route_and_says_how_to_use_the_winner():
    same = section(("auto", "cpu/split", 2, 0), ("cpu", "cpu/split", 3, 0))
    assert (same.best.backend, same.usage) == ("auto", "attnswitch.patch(pipe)")
    assert section(("auto", "cpu/dense", 1.02, 0), ("cpu", "cpu/dense", 1.3, 0), stock_route="cpu/dense").best is None
    other = section(("auto", "cpu/split", 2, 0), ("sage", "sage/split", 3, 0), budget=0.05, precision="fast")
    assert other.usage == "attnswitch.patch(pipe, backend='sage', precision='fast', error_budget=0.05)"
    assert other.comfyui_usage == "the AttnSwitch Model node with backend sage, precision fast, error_budget 0.05"
    won = section(("auto", "cpu/split", 2, 0), finished=True)
    html = render("benchmark", sections=[won], sweep=None, exports={}, done=1, total=1)
    assert "<code>auto</code> is the default" in html and "<code>attnswitch.patch(pipe)</code>" in html


def test_a_gain_is_credited_to_the_route_that_ran_and_the_usage_repeats_it():
    asked = {"budget": 0.07, "precision": "sparse", "dense_steps": 2, "dense_share": 0.25}
    half, sparse = (section(("auto", route, 3.17, 0.01), **asked) for route in ("cpu/dense/bfloat16", "cpu/sparse"))
    assert half.source == "The gain is from half precision, not from sparse attention."
    assert half.usage == "attnswitch.patch(pipe, precision='fast', error_budget=0.07, exact_steps=2)"
    assert "Sparse" not in half.comfyui_usage and sparse.source == "The gain is from sparse attention."
    assert sparse.comfyui_usage == "the AttnSwitch Sparse node with error_budget 0.07, exact_steps 2"


def test_no_gain_is_claimed_for_stocks_own_kernel_or_against_the_table():
    assert section(("cpu", "cpu/dense", 1.38, 0), stock_route="cpu/dense").best is None
    busy = section(("stock", "", 1, 0), ("chunked", "chunked/dense", 1.38, 0))
    assert busy.best
    busy.results[1].ms = 1.1
    assert busy.best is None


@quick
@given(st.text("a`<>&\"'", max_size=12))
def test_backticks_become_code_and_nothing_else_becomes_markup(text):
    assert not set("<>\"'") & set(str(prose(text)).replace("<code>", "").replace("</code>", ""))
    assert prose("run `a <b>` now") == "run <code>a &lt;b&gt;</code> now"


@quick
@given(st.lists(st.tuples(st.none() | st.floats(5, 160), st.floats(0.05, 20)), min_size=1, max_size=8))
def test_speed_against_psnr_keeps_every_point_inside_and_in_order(figures):
    results = [
        Trial("fast", parse(precision="fast", error_budget=(1 + n) / 100), 1, speedup, quality=Quality(psnr or 200))
        for n, (psnr, speedup) in enumerate(figures)
    ]
    points = tradeoff_chart(results).lines["fast"]
    assert [point.label for point in points] == [f"{n + 1}%" for n in range(len(figures))]
    assert all(52 <= point.x <= 400 and 10 <= point.y <= 220 for point in points)
    for (one, (psnr, speedup)), (other, theirs) in itertools.permutations(zip(points, figures, strict=True), 2):
        assert one.x <= other.x or (psnr or 999) > (theirs[0] or 999)
        assert one.y >= other.y or speedup > theirs[1]


def test_the_labels_of_two_close_points_face_away_from_each_other():
    line = [Point(400, 100, "5%", 0), Point(400, 200, "10%", 0), Point(400, 206, "20%", 0)]
    assert [point.is_under_a_neighbour(line) for point in line] == [False, False, True]


@pytest.mark.parametrize("shape", [(1, 1, 490_000, 490_000, 1), (1, 1, 100_000, 100_000, 8), (2**12, 2**12, 1, 1, 1)])
def test_a_thin_shape_is_charged_for_the_time_that_it_takes(shape, monkeypatch):
    monkeypatch.setattr(workloads, "free_bytes", lambda device: 2**40)
    with pytest.raises(InputError, match="takes as long as"):
        workloads.check_affordable(shape, False, torch.float32, CPU)


def test_a_machine_whose_speed_changed_is_pointed_out():
    steady = section(("stock", "", 1, 0), ("auto", "cpu/split", 3, 0))
    assert not steady.unsteady
    steady.results[1].ms *= 2
    assert steady.unsteady


@quick
@given(st.sampled_from(["=", "+", "-", "@", "\t=", "\r="]), st.text('a|\n",<`é', max_size=12))
def test_exported_names_are_neither_formulas_nor_markup(start, rest):
    files = exports([Section("w", "w", results=[Measurement(start + rest, "cpu")])], CPU)
    assert list(csv.reader(io.StringIO(files["csv"], newline="")))[1][0] == f"'{start}{rest}"
    header, _, row = files["md"].splitlines()[2:]
    assert row.replace("\\|", "").count("|") == header.count("|") and "<" not in row.replace("\\<", "")


def test_exports_hold_no_user_name_or_home_path(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/ada"))
    result = Measurement(
        "Ada_test", "flash2", "failed", r"/home/ada/lib.so, \home\ada\lib.dll, /tmp/cache_ada, adapter"
    )
    files = exports([Section("w", "w", results=[result])], CPU)
    assert r"~/lib.so, ~\lib.dll, /tmp/cache_USER, adapter" in files["csv"]
    assert not any("ada" in text.lower().replace("adapter", "") for text in files.values())


def test_a_sweep_puts_equal_ratios_at_equal_distances_and_leaves_out_refusals():
    results = {n: [Measurement("w", "cpu", ms=n * n), Measurement("w", "flash2", "refused")] for n in (10, 100, 1000)}
    chart = sweep_chart(results, "ms")
    first, middle, last = chart.lines["cpu"]
    assert list(chart.lines) == ["cpu"] and (first.y, "100") in chart.y_ticks and last.y < first.y
    assert (middle.x, middle.y) == pytest.approx(((first.x + last.x) / 2, (first.y + last.y) / 2))
