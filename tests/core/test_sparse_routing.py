"""The router's side of sparse attention: when it runs, how it is autotuned, and what happens to heads that miss."""

import contextlib
import math
import types
from fractions import Fraction
from functools import partial
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher.execution.stock import run_sdpa
from attnswitch.patcher.route import RouteOutput
from attnswitch.patcher.routing import tuner
from attnswitch.patcher.sparse.route import SparseRoute
from exact import assert_exact, exact, scene, tensors
from fakes import REAL, Attend, backend_as, keep, racing

sparse = partial(attnswitch.attention, backend="cpu", precision="sparse")
WINS = partial(racing, lambda name, probe: probe.flops * (0.3 if name == "cpu/sparse" else 1.0))


def sparse_rows(report):
    return [row for row in report.calls if row.sparse]


@pytest.mark.parametrize(
    "options,expected",
    [
        ({}, 10),
        ({"fast_steps": (0, None)}, 10),
        ({"fast_steps": (5, 8)}, 3),
        ({"fast_steps": (1, -1)}, 8),
        ({"fast_steps": (None, -1)}, 9),
    ],
)
def test_every_step_is_sparse_but_for_those_that_are_asked_to_be_dense(options, expected):
    model, inputs = Attend(), scene(1, 1, 2048, 8)
    handle = attnswitch.patch(model, "cpu", "sparse", **options)
    for step in range(10):
        handle.set_step(step, 10)
        model(*inputs)
    assert [row.count for row in sparse_rows(handle.report())] == [expected]


@pytest.mark.parametrize("steps,early", [(4, 1), (5, 1), (10, 2), (None, 1)])
def test_the_first_fifth_of_the_steps_gets_half_the_budget(steps, early):
    handle, inputs = attnswitch.patch(model := Attend(), "cpu", "sparse", error_budget=0.04), scene(1, 1, 4096, 32)
    for step in range(4):
        handle.set_step(step, steps)
        model(*inputs)
    assert [row.error <= 0.02 for row in handle.report().layers] == [step < early for step in range(4)]


@pytest.mark.parametrize(
    "options,first_sparse", [({}, 2), ({"fast_steps": (None, -1)}, 2), ({"fast_steps": (0, None)}, 0)]
)
def test_a_plan_that_was_saved_with_dense_first_steps_keeps_them_unless_others_are_given(options, first_sparse):
    plan = attnswitch.patch(model := Attend(), "cpu", "sparse").plan
    plan.settings["sparse_share"] = [0.2, 1.0]
    handle = attnswitch.patch(model, plan=plan, **options)
    for step in range(3):
        handle.set_step(step, 10)
        model(*scene(1, 1, 2048, 8))
    assert [row.density is not None for row in handle.report().layers] == [step >= first_sparse for step in range(3)]


@pytest.mark.parametrize("component", ["vae", "audio_vae", "vqvae", "movq"])
def test_an_autoencoder_stays_dense_under_any_name(component):
    model, inputs = Attend(), scene(1, 1, 2048, 8)
    handle = attnswitch.patch(types.SimpleNamespace(components={component: model}), "cpu", "sparse")
    assert_exact(model(*inputs), exact(*inputs))
    assert "VAE stays dense" in handle.report().calls[0].reason


def test_a_budget_is_any_real_number_and_no_bool():
    assert (
        attnswitch.patch(Attend(), precision="sparse", error_budget=Fraction(1, 4)).plan.settings["error_budget"]
        == 0.25
    )
    for bad in (True, 0, 10, torch.nan, "0.1"):
        with pytest.raises(attnswitch.InputError, match="above 0 and up to 1"):
            sparse(*scene(1, 1, 8, 8), error_budget=bad)


class Codec(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.middle = Attend()

    def encode(self, *inputs):
        return self.middle(*inputs)

    decode = encode


def test_an_autoencoder_is_known_by_what_it_is_alone_or_inside_another_module():
    from diffusers import AutoencoderKL

    vae, inputs = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4), scene(1, 1, 2048, 8)
    whole = torch.nn.ModuleDict({"first": vae, "second": Codec(), "third": Attend()})
    for target in (vae, vae.decoder, whole):
        with torch.no_grad(), attnswitch.patch(target, "cpu", "sparse") as handle:
            vae.decode(torch.ones(1, 4, 48, 48)), whole["second"].decode(*inputs), whole["third"](*inputs)
        kept_dense = sum(row.count for row in handle.report().calls if row.code == "autoencoder")
        assert (kept_dense, len(sparse_rows(handle.report()))) == ((2, 1) if target is whole else (1, 0))


@pytest.mark.parametrize("times,winner", [(WINS, ["cpu/sparse"]), (partial(racing, {"stock": 1e-9}, 1.0), [])])
def test_auto_follows_the_timing_and_a_plan_repeats_it(times, winner, tmp_path):
    model, inputs = Attend(), scene(1, 1, 2048, 16)
    with times(), attnswitch.patch(model, precision="sparse") as handle:
        out = model(*inputs)
    assert [row.route for row in sparse_rows(handle.report())] == winner
    handle.save_plan(tmp_path / "plan.json")
    with mock.patch.object(tuner, "tune", side_effect=AssertionError):
        pinned = attnswitch.patch(model, plan=tmp_path / "plan.json")
        assert torch.equal(model(*inputs), out)
    assert "lacks" not in " ".join(pinned.report().notes)


@pytest.mark.parametrize("larger", [(1, 1, 4608, 16), (2, 1, 2048, 16)], ids=["longer", "two prompts"])
def test_a_plans_settings_carry_over_to_calls_that_it_lacks_and_its_own_keep_their_bits(larger):
    model, inputs = Attend(), scene(1, 1, 2048, 16)
    with WINS():
        handle = attnswitch.patch(model, precision="sparse", error_budget=0.07)
        out = model(*inputs)
        pinned = attnswitch.patch(model, plan=handle.plan)
        model(*scene(*larger))
    assert torch.equal(model(*inputs), out)
    assert [(row.route, row.reason) for row in pinned.report().calls] == [
        ("cpu/sparse", "fastest"),
        ("cpu/sparse", "pinned"),
    ]
    assert "tuned for precision sparse with an error budget of 7%" in pinned.report().notes[0]


@pytest.mark.parametrize("busy,timings", [(False, 1), (True, 2)])
def test_a_loss_on_a_busy_machine_is_timed_again_in_the_next_run(busy, timings):
    model, inputs = Attend(), scene(1, 1, 2048, 16)
    with racing({"stock": 1e-9}, 1.0, busy=busy), mock.patch.object(tuner, "tune", wraps=tuner.tune) as tune:
        for _ in range(2):
            with attnswitch.patch(model, precision="sparse") as handle:
                model(*inputs)
    assert sum("sparse" in call.args[2][-1].name for call in tune.call_args_list) == timings
    assert not busy or "too busy" in str(handle.report())


def test_a_first_mask_that_leaves_no_long_block_does_not_turn_it_off():
    handle, inputs = attnswitch.patch(model := Attend(), precision="sparse"), scene(1, 1, 2400, 16)
    with WINS():
        model(*inputs, keep(2400, 900)), model(*inputs, keep(2400, 2300))
    short, long = handle.report().calls
    assert short.refused["sparse"].code == "no_long_block" and long.sparse


@contextlib.contextmanager
def missing(heads):
    """A sparse route that is right in the other heads."""

    def run(route, call, layout, context):
        out, errors = run_sdpa(call), [0.01] * call.q.shape[:2].numel()
        for head, error in heads.items():
            out[divmod(head, call.q.shape[1])], errors[head] = torch.nan, error
        return RouteOutput(out, errors, [0.1] * len(errors))

    with mock.patch.object(SparseRoute, "__call__", run):
        yield


@pytest.mark.parametrize("mask", [None, keep(2100, 2100, 2050)])
def test_heads_that_miss_go_to_the_fastest_dense_route(mask):
    inputs, launches = tensors(2, 6, 2048, 2100, 8, key_heads=2), []

    def quantised(q, *rest):
        launches.append(tuple(q.shape[:2]))
        return REAL(q, *rest)

    with (
        backend_as("sage", quantised, exact=False),
        missing({1: math.inf, 2: 0.11, 3: math.nan, 11: math.inf}),
        racing(lambda name, probe: probe.flops * {"cpu/sparse": 0.1}.get(name, 0.5 if "sage" in name else 1.0)),
        mock.patch.object(tuner._Timing, "_forward", lambda _, trial: run_sdpa(trial.probe)),
    ):
        out = attnswitch.attention(*inputs, mask, enable_gqa=True, precision="sparse")
    assert_exact(out, exact(*inputs, mask))
    (row,) = attnswitch.report().calls
    assert launches == [(1, 2), (1, 1), (1, 1)]
    assert (row.error, row.density) == (0.01, pytest.approx((4 + 0.8) / 12))


def test_the_kernel_that_redoes_a_head_is_checked_too():
    inputs = tensors(1, 2, 2048, 2048, 8)
    with backend_as("flash", lambda *arguments: REAL(*arguments) * 176), missing({1: math.inf}):
        assert_exact(attnswitch.attention(*inputs, backend="flash", precision="sparse"), exact(*inputs))
    assert "failed its check" in attnswitch.report().calls[0].refused["flash/dense"]


def test_an_error_inside_sparse_attention_costs_only_its_gain():
    inputs = scene(1, 1, 2048, 8)
    with mock.patch.object(SparseRoute, "__call__", side_effect=torch.linalg.LinAlgError("cusolver error")):
        assert_exact(sparse(*inputs), exact(*inputs))
    assert "cusolver error" in str(attnswitch.report())


class Blocks(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.ModuleDict({"attn": Attend()}) for _ in range(count))

    def forward(self, *inputs):
        return [block["attn"](*inputs) for block in self.blocks]


@pytest.mark.parametrize("patterns", [["blocks.1.*"], "blocks.1", ["transformer.*.1.attn"]])
def test_exact_layers_stay_exact_and_the_report_has_each_layer_and_step(patterns):
    model, inputs = Blocks(3), scene(1, 1, 2048, 8)
    pipe = types.SimpleNamespace(components={"transformer": model})
    handle = attnswitch.patch(pipe, "cpu", "sparse", exact_layers=patterns)
    for step in range(2):
        handle.set_step(step, 2)
        assert_exact(model(*inputs)[1], exact(*inputs))
    table = handle.report().to_dict()["layers"]
    assert [(row["layer"], row["step"], row["route"]) for row in table] == [
        (f"transformer.blocks.{index}.attn", step, "cpu/sparse" if index != 1 else "cpu/dense")
        for step in range(2)
        for index in range(3)
    ]
    assert all(0 < row["error"] <= 0.1 and 0 < row["density"] < 1 for row in table[::3])


@pytest.mark.parametrize(
    "options,words",
    [
        ({"exact_layers": ["blocks.0.*", "block.1"]}, "'block.1', and no layer is named so.* blocks.0.attn"),
        ({"exact_layers": [3]}, "names or patterns"),
        ({"exact_tokens": (0, 5)}, "list of \\(start, stop\\)"),
        ({"exact_tokens": [(-256, 0)]}, "hold a token"),
        ({"exact_tokens": [(9, 3)]}, "hold a token"),
    ],
)
def test_layers_and_tokens_that_cannot_be_meant_are_refused(options, words):
    with pytest.raises(attnswitch.InputError, match=words):
        attnswitch.patch(Blocks(2), precision="sparse", **options)
