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
from attnswitch.patcher.checks import sampled
from attnswitch.patcher.device import EXAMPLES, describe
from attnswitch.patcher.execution import slices, stock, strategies
from attnswitch.patcher.execution.strategies import KernelRoute
from attnswitch.patcher.masks.layout import NONE
from attnswitch.patcher.masks.lowering import lower
from attnswitch.patcher.routing import tuner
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
    with racing(seconds), mock.patch.object(slices, "slowness", return_value=10**4):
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
    timings = tuner._Timing(None, {"stock": mock.Mock(scale=1.0)})
    clocks = mock.Mock(perf_counter=iter([0, 3]).__next__, thread_time=iter([0, 3 * share]).__next__)
    with (
        mock.patch.object(tuner, "time", clocks),
        mock.patch.object(timing, "in_turns", return_value=[{"stock": samples}]),
    ):
        timings.run(torch.device("cpu"))
    assert timings.busy == busy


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


@pytest.mark.parametrize("kind", ["plan2", "self-tests"])
def test_a_new_version_or_backend_starts_a_new_cache(kind):
    device = describe(torch.device("cpu"))
    paths = {cache.path_for(kind, device)}
    for change in mock.patch.object(cache, "__version__", "99"), mock.patch.dict(BACKENDS, new=BACKENDS["cpu"]):
        with change:
            paths.add(cache.path_for(kind, device))
    assert len(paths) == 3


@pytest.mark.parametrize("planning,expected", [(0.05, "cudnn/dense"), (0.44, "stock")])
def test_cudnns_planning_for_a_length_is_spread_over_one_images_calls(planning, expected):
    times = racing({"stock": 0.00155, "cudnn": 0.001}, others=1.0, first={"cudnn": planning})
    with backend_as("cudnn", REAL, replans=True), times:
        assert route(run(*tensors(*SHAPE))) == expected


def test_an_approximate_route_is_timed_with_its_check():
    with racing({"stock": 0.1}, others=1.0), mock.patch.object(sampled, "measure", wraps=sampled.measure) as checks:
        assert route(run(*tensors(*SHAPE), precision="fast")) == "stock"
    assert checks.call_count >= 2 * 3  # two casts, each run cold and timed twice


def test_a_route_that_loses_on_a_few_queries_is_timed_on_all_where_it_skips_much():
    blocks = torch.rand(8, 64, generator=torch.Generator().manual_seed(0)) < 0.3
    mask = blocks.repeat(8, 1).repeat_interleave(64, 0).repeat_interleave(64, 1)

    def seconds(name, probe):  # each block gathers its keys, however few queries it has
        return probe.q.shape[2] if name == "stock" else 0.3 * probe.q.shape[2] + 1600

    with racing(seconds), mock.patch.object(slices, "slowness", return_value=10**5):
        assert route(run(*tensors(1, 2, 4096, 4096, 8), mask)) == "cpu/split"


@pytest.mark.parametrize("heads,key_heads,tokens", [(40, 40, 75600), (12, 12, 32760), (24, 8, 119056)])
def test_a_slice_of_a_video_call_is_short_and_has_several_waves_of_tiles(heads, key_heads, tokens):
    q, k = (torch.empty(1, count, tokens, 128, dtype=torch.float16, device="meta") for count in (heads, key_heads))
    probe, _ = slices.cut(Call(q, k, k, None, Options(1.0)), NONE, EXAMPLES["RTX 5090 (Blackwell)"])
    assert probe.flops <= 1e13 and probe.q.shape[1] * probe.q.shape[2] / 128 > 5 * 170


@pytest.mark.parametrize("seed", range(6))
def test_a_slice_is_a_sound_call_of_the_same_form(seed):
    pick = random.Random(seed).choice
    batch, (heads, key_heads), queries = pick([1, 2, 7]), pick([(1, 1), (6, 2), (5, 5)]), pick([200, 2100, 3333])
    q, k, v = tensors(batch, heads, queries, 64, 8)
    halves = torch.arange(queries)[:, None] * 2 // queries == torch.arange(64) // 32
    mask = pick([None, keep(64, *range(9, 9 + batch)), halves[None, None]])
    call = Call(q, k[:, :key_heads], v[:, :key_heads], mask, Options(0.3))
    with mock.patch.object(slices, "slowness", return_value=10**8):
        probe, layout = slices.cut(call, lower(call), describe(q.device))
    assert probe.flops <= call.flops and layout.form == lower(call).form
    out = strategies.run(KernelRoute(BACKENDS["cpu"], "dense" if layout.whole else "split"), probe, layout)
    assert_exact(out, stock.run_sdpa(probe).double())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("faster", ["sdpa", "chunked"])
def test_without_aotriton_no_route_builds_the_whole_score_matrix(faster, training):
    from fake_devices import card, fake_device

    scores, sdpa = [0], torch_private.sdpa

    def counting(q, k, *rest, **options):
        scores.append(q.shape[:3].numel() * k.shape[2])
        return sdpa(q, k, *rest, **options)

    inputs = [x.requires_grad_(training) for x in tensors(1, 1, 4200, 4200, 96)]
    with (
        fake_device(card("Radeon")),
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
