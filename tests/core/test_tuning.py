"""What is timed, what a timing is charged with, and for how long it is believed. No test here rests on a clock."""

import random
import time
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.cli.main import main
from attnswitch.patcher import cache, timing, torch_private
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.device import EXAMPLES, describe
from attnswitch.patcher.execution import stock, strategies
from attnswitch.patcher.execution.offers import Route
from attnswitch.patcher.masks.layout import NONE
from attnswitch.patcher.masks.lowering import lower
from attnswitch.patcher.report import Row
from attnswitch.patcher.routing import stopwatch, tuner
from exact import assert_exact, exact, tensors
from fakes import REAL, Attend, backend_as, keep, racing, rows

SHAPE = (2, 4, 512, 1024, 32)  # large enough to be tuned
SPARSE = keep(1024, 9, 4)
WINS, LOSES = {"stock": 1.0, "cpu": 0.1}, {"stock": 1.0, "cpu": 3.0}
HOUR = 3600


def run(*inputs, **options):
    model = Attend()
    handle = attnswitch.patch(model, **options)
    model(*inputs or (*tensors(*SHAPE), SPARSE))
    return handle


def route(handle):
    return handle.report().calls[-1].route


def only_choice(handle):
    ((choice,),) = (choices.values() for choices in handle.plan.choices.values())
    return choice


def later(seconds):
    return mock.patch.object(time, "time", return_value=time.time() + seconds)


@pytest.mark.parametrize("growth,expected", [(1, "cpu/split"), (2, "stock")])
def test_a_route_that_wins_on_a_few_items_has_to_win_on_all(growth, expected):
    sizes = set()

    def seconds(name, probe):
        sizes.add(len(probe.q))
        return len(probe.q) if name == "stock" else 0.1 * len(probe.q) ** growth

    inputs = [x.requires_grad_() for x in tensors(64, 1, 512, 300, 32)]
    with racing(seconds), mock.patch.object(tuner, "slowness", return_value=10**4):
        handle = run(*inputs, keep(300, *range(10, 74)))
    assert sizes == {4, 64}
    assert route(handle) == expected


@pytest.mark.parametrize("busy,kept,ended", [(True, HOUR / 2, 2 * HOUR), (False, 500 * HOUR, 800 * HOUR)])
def test_a_choice_is_timed_again_soon_if_the_machine_was_busy_and_in_the_end_anyway(busy, kept, ended):
    inputs = *tensors(*SHAPE), keep(1024, 1024, 1024)
    with racing(LOSES, busy=busy):
        run(*inputs)
    with racing(WINS):
        with later(kept):
            assert route(run(*inputs)) == "stock"
        with later(ended):
            again, after = run(*inputs), run(*inputs)
    assert route(again) == route(after) == "cpu/dense"
    assert "timed again" in str(again.report())
    assert (after.report().tuning_seconds, after.report().notes) == (0, [])


@pytest.mark.parametrize("samples,share,busy", [([1, 1.1, 2], 1, False), ([1, 2, 2], 1, True), ([1, 1, 1], 0.5, True)])
def test_a_busy_machine_shows_in_the_spread_or_in_the_share_of_the_cpu(samples, share, busy):
    race = tuner._Race(Call(*tensors(1, 1, 4, 4, 8), None, Options(1.0)), checks=False)
    race.entrants = {"stock": None}
    clocks = mock.Mock(perf_counter=iter([0, 3]).__next__, thread_time=iter([0, 3 * share]).__next__)
    with (
        mock.patch.object(tuner, "time", clocks),
        mock.patch.object(timing, "in_turns", return_value=[{"stock": samples}]),
    ):
        race.run()
    assert race.busy == busy


def test_a_noisy_loss_is_not_cached_and_the_report_says_so(cache):
    with racing({"stock": 1.0, "cpu": 30.0}, busy=True):
        handle = run()
    assert route(handle) == "stock"
    assert "too busy" in handle.report().notes[0]
    assert not list(cache.glob("plan*"))


def test_retune_times_again_in_live_patches_and_spares_pinned_plans_and_other_files(cache, capsys):
    inputs = *tensors(*SHAPE), keep(1024, 1024, 1024)
    model, pinned = Attend(), Attend()
    handle = attnswitch.patch(model)
    with racing(LOSES):
        model(*inputs)
    handle.save_plan(cache / "plan1-mine.json")
    pinned_handle = attnswitch.patch(pinned, plan=cache / "plan1-mine.json")
    assert attnswitch.retune() == 1
    with racing(WINS):
        model(*inputs), pinned(*inputs)
    assert (route(handle), route(pinned_handle)) == ("cpu/dense", "stock")
    assert main(["retune"]) == 0
    assert "Forgot 1 " in capsys.readouterr().out
    assert [path.name for path in cache.glob("plan*.json")] == ["plan1-mine.json"]


@pytest.mark.parametrize("kind", ["plan2", "proofs"])
def test_a_new_version_or_backend_starts_a_new_cache(kind):
    device = describe(torch.device("cpu"))
    paths = {cache.path_for(kind, device)}
    for change in mock.patch.object(cache, "__version__", "99"), mock.patch.dict(BACKENDS, new=BACKENDS["cpu"]):
        with change:
            paths.add(cache.path_for(kind, device))
    assert len(paths) == 3


def cudnn_race(planning):
    """A kernel that is 1.55 times as fast, and that takes a while for each new length."""
    return racing({"stock": 0.00155, "cudnn": 0.001}, others=1.0, first={"cudnn": planning})


def attend_at_many_lengths(model, calls, handle=None):
    for keys in range(500, 510):
        inputs = tensors(1, 4, 256, keys, 128)
        for _ in range(calls):
            model(*inputs)
        if handle:
            handle.reset()


def test_planning_is_not_charged_for_lengths_that_stay():
    with backend_as("cudnn", REAL, replans=True), cudnn_race(0.44):
        assert route(run(*tensors(*SHAPE))) == "cudnn/dense"


@pytest.mark.parametrize("calls,expected", [(1, "stock"), (4, "cudnn/dense")])
def test_planning_is_charged_once_lengths_keep_changing(calls, expected):
    model = Attend()
    handle = attnswitch.patch(model)
    with backend_as("cudnn", REAL, replans=True), cudnn_race(0.0015):  # three calls earn that back
        attend_at_many_lengths(model, calls, handle)
        handle.reset()
        model(*tensors(1, 4, 256, 500, 128))
        assert route(handle) == only_choice(handle).route == route(run(*tensors(1, 4, 256, 500, 128))) == expected


def test_stock_is_charged_too_where_it_is_cudnn():
    model = Attend()
    handle = attnswitch.patch(model)
    times = racing({"stock": 0.001, "cpu": 0.0012}, first={"stock": 0.44})
    with times, mock.patch.object(torch_private, "fused_sdp_choice", return_value=3):
        attend_at_many_lengths(model, 1)
    assert [row.route for row in handle.report().calls] == ["stock"] * 8 + ["cpu/dense"] * 2
    assert "Lengths keep changing" in str(handle.report())


def test_planning_is_charged_at_once_for_lengths_that_come_from_a_prompt():
    with backend_as("cudnn", REAL, replans=True), racing({"stock": 1.0}, others=0.001, first={"cudnn": 0.5}):
        seconds = only_choice(run()).seconds
    assert seconds["cudnn/split"] - seconds["cpu/split"] == pytest.approx(0.001)


def test_each_wait_for_the_gpu_is_charged():
    inputs = tensors(*SHAPE)
    with racing({"stock": 1.0}, others=0.1), mock.patch.object(tuner, "_wait", return_value=100.0):
        masked = only_choice(run(*inputs, SPARSE)).seconds
        (choices,) = run(*inputs, precision="fast").plan.choices.values()
    (fast,) = (choice for key, choice in choices.items() if "fast" in key)
    assert masked["stock"] < 10 < 100 < masked["cpu/split"] < 200
    assert fast.seconds["stock"] < 10 < 100 < fast.seconds["cpu/dense/float16"] < 200


@pytest.mark.parametrize(
    "card,multiprocessors", [("T4", 40), ("3090", 82), ("4090", 128), ("H100", 132), ("5090", 170)]
)
@pytest.mark.parametrize("heads,key_heads,tokens", [(40, 40, 75600), (12, 12, 32760), (24, 8, 119056)])
def test_a_slice_fills_the_cards_last_wave(card, multiprocessors, heads, key_heads, tokens):
    q, k = (torch.empty(1, count, tokens, 128, dtype=torch.float16, device="meta") for count in (heads, key_heads))
    call, device = Call(q, k, k, None, Options(1.0)), next(d for name, d in EXAMPLES.items() if card in name)
    with mock.patch.object(tuner, "_multiprocessors", return_value=multiprocessors):
        probe, _ = tuner._slice(call, NONE, device)
    assert probe.flops < min(call.flops, 9e12)
    for tile in (64, 128, 256):
        tiles = probe.q.shape[1] * -(-probe.q.shape[2] // tile)
        assert tiles / (tiles + -tiles % multiprocessors) >= 0.98


@pytest.mark.parametrize("seed", range(12))
def test_a_slice_in_whole_waves_is_a_sound_call_of_the_same_form(seed):
    pick = random.Random(seed).choice
    batch, (heads, key_heads), queries = pick([1, 2, 7]), pick([(1, 1), (6, 2), (5, 5)]), pick([200, 2100, 3333])
    q, k, v = tensors(batch, heads, queries, 64, 8)
    halves = torch.arange(queries)[:, None] * 2 // queries == torch.arange(64) // 32
    mask = pick([None, keep(64, *range(9, 9 + batch)), halves[None, None]])
    call = Call(q, k[:, :key_heads], v[:, :key_heads], mask, Options(0.3))
    with (
        mock.patch.object(tuner, "_multiprocessors", return_value=pick([3, 40])),
        mock.patch.object(tuner, "slowness", return_value=10**8),
    ):
        probe, layout = tuner._slice(call, lower(call), describe(q.device))
    assert probe.flops <= call.flops and layout.form == lower(call).form
    out = strategies.run(Route(BACKENDS["cpu"], "dense" if layout.whole else "split"), probe, layout)
    assert_exact(out, stock.run_sdpa(probe).double())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("faster", ["sdpa", "chunked"])
def test_without_aotriton_no_route_builds_the_whole_score_matrix(faster, training):
    from standins import card, posing_as

    scores, sdpa = [0], torch_private.sdpa

    def counting(q, k, *rest, **options):
        scores.append(q.shape[:3].numel() * k.shape[2])
        return sdpa(q, k, *rest, **options)

    inputs = [x.requires_grad_(training) for x in tensors(1, 1, 4200, 4200, 96)]
    with (
        posing_as(card("Radeon")),
        mock.patch.object(torch_private, "fused_sdp_choice", return_value=0),
        mock.patch.object(torch_private, "sdpa", counting),
        racing({faster: 0.1}, others=1.0),
    ):
        assert stock.sdpa_kernel(Call(*inputs, None, Options(1.0))) == "math"
        out = attnswitch.attention(*inputs)
        assert rows(attnswitch.report()) == [("chunked" if training else faster, "none", 1)]
    assert_exact(out[:, :, -50:], exact(inputs[0][:, :, -50:], *inputs[1:]))
    assert max(scores) <= 2**24
    assert training or max(scores) > 2**22, "the sdpa backend's launches were not seen"


@pytest.mark.parametrize("name,seconds", [("stock", 3), ("cpu/dense", 1)])
def test_calls_that_take_a_shortcut_add_nothing_to_an_earlier_calls_time(name, seconds):
    watch, row = stopwatch.Stopwatch(), Row(name, "none", 1, name, [], "float32", "cpu", "")
    with mock.patch.object(stopwatch, "time") as clock:
        for _ in range(2):  # only the second is sampled
            clock.perf_counter.return_value = 0
            watch.start_call("kind", torch.device("cpu"), 0.0)
            clock.perf_counter.return_value = 1
            watch.stop_call(row, 0.0)
        for now in (3, 50):
            clock.perf_counter.return_value = now
            watch.extend_call()
    assert watch.seconds_a_call(row) == seconds
