import json
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher import settings
from attnswitch.patcher.device import describe
from attnswitch.patcher.execution import call_keys
from attnswitch.patcher.plan import Choice
from attnswitch.patcher.routing import policy, tuner
from attnswitch.patcher.routing.router import Router
from exact import assert_exact, exact, scene, tensors
from fakes import REAL, Attend, backend_as, keep, racing, rows
from families import sd_pipeline

INPUTS = (*tensors(2, 4, 512, 1024, 32), keep(1024, 9, 4))
HERE = describe(torch.device("cpu")).name
# As version 1 was first written. It has to keep loading, and its key has to keep matching.
VERSION_1 = (Path(__file__).parent / "plan-v1.json").read_text().replace("HARDWARE", HERE)


def run(**options):
    model = Attend()
    handle = attnswitch.patch(model, **options)
    return model(*INPUTS), handle


def test_a_saved_plan_pins_the_same_bits_without_tuning(tmp_path, monkeypatch):
    first, handle = run()
    handle.save_plan(tmp_path / "plan.json")
    monkeypatch.setenv("ATTNSWITCH_CACHE", str(tmp_path / "empty"))
    with mock.patch.object(tuner, "tune", side_effect=AssertionError):
        second, pinned = run(plan=tmp_path / "plan.json")
    assert torch.equal(first, second)
    assert rows(pinned.report()) == rows(handle.report())


def test_a_plan_that_is_saved_again_at_another_size_keeps_its_choices(tmp_path):
    _, first = run()
    first.save_plan(path := tmp_path / "plan.json")
    with attnswitch.patch(model := Attend(), plan=path) as second:
        model(*tensors(1, 4, 2048, 512, 32), keep(512, 9))
    second.save_plan(path)
    assert attnswitch.Plan.load(path).choices[HERE].keys() > first.plan.choices[HERE].keys()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_plan_loads_however_windows_saved_it(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(VERSION_1, encoding, newline="\r\n")
    _, handle = run(plan=str(tmp_path / "plan.json"))
    assert [(row.route, row.reason, row.gain) for row in handle.report().calls] == [("cpu/split", "pinned", 4.0)]


def test_a_version_2_plan_as_first_written_opens_whole_and_pins_sparse_attention():
    data = json.loads((Path(__file__).parent / "plan-v2.json").read_text().replace("HARDWARE", HERE))
    in_use = json.loads(json.dumps(data), object_hook=lambda table: {k: v for k, v in table.items() if k != "planning"})
    assert attnswitch.Plan.from_dict(data).to_dict() == in_use != data
    handle = attnswitch.patch(model := Attend(), plan=attnswitch.Plan.from_dict(data))
    for step in range(3):
        handle.set_step(step, 3)
        model(*scene(1, 1, 4096, 16))
    assert [(row.route, row.count) for row in handle.report().calls] == [("stock", 2), ("cpu/sparse", 1)]
    assert handle.report().notes == []


def test_with_strict_a_call_that_the_plan_lacks_is_refused():
    with pytest.raises(attnswitch.BackendUnavailable, match="The plan lacks this call .* turn strict off"):
        run(plan=attnswitch.Plan(), strict=True)


def test_a_quantised_kernel_that_was_installed_since_changes_no_call_that_the_plan_has():
    model, inputs = Attend(), tensors(1, 4, 1024, 1024, 32, torch.bfloat16)
    with racing({"stock": 1.0, "sage": 0.01}, others=2.0):
        handle = attnswitch.patch(model, precision="fast")
        model(*inputs)
        with backend_as("sage", REAL, exact=False):
            pinned = attnswitch.patch(model, plan=handle.plan)
            model(*inputs)
    assert [row.route for row in pinned.report().calls] == ["stock"]


def test_counts_of_dense_steps_each_replace_their_own_end_of_a_plans_steps():
    plan = attnswitch.Plan(settings=settings.parse(precision="sparse", exact_steps=1, exact_last_steps=2).arguments)
    asked = {}, {"exact_last_steps": 1}, {"exact_steps": 0}, {"exact_last_steps": 0}
    found = [attnswitch.patch(Attend(), plan=plan, **own).router.settings.fast_steps for own in asked]
    assert found == [(1, -2), (1, -1), (0, -2), (1, None)]
    for wrong in ({"exact_steps": -1}, {"exact_last_steps": 0.5}, {"exact_steps": 1, "fast_steps": (1, None)}):
        with pytest.raises(attnswitch.InputError, match="steps"):
            attnswitch.patch(Attend(), **wrong)


@pytest.mark.parametrize(
    "text,message",
    [
        ("", "not valid JSON"),
        (VERSION_1[:200], "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"nodes": []}', "not an attnswitch plan"),
        (VERSION_1.replace('"version": 1', '"version": 3'), "Update attnswitch"),
        (VERSION_1.replace('"cpu/split",', "7,"), "damaged"),
        (VERSION_1.replace("0.005", '"fast"'), "damaged"),
        (VERSION_1.replace(HERE, "RTX 4090"), "made for RTX 4090"),
        (None, "Cannot read"),
    ],
    ids=range(9),
)
def test_a_bad_plan_gives_one_line_and_leaves_the_old_patch(tmp_path, text, message):
    if text is not None:
        (tmp_path / "plan.json").write_text(text)
    model = Attend()
    handle = attnswitch.patch(model, "chunked")
    with pytest.raises(ValueError, match=message) as caught:
        attnswitch.patch(model, plan=tmp_path / "plan.json")
    assert "\n" not in str(caught.value)
    model(*tensors(1, 1, 4, 4, 8))
    assert rows(handle.report()) == [("chunked", "none", 1)]


@pytest.mark.parametrize("damage", [b"", b"\x80\x04junk", b"[1]", b'{"format": "attnswitch-plan", "version": 1}'])
def test_a_damaged_cache_is_replaced(cache, damage):
    run()
    (file,) = cache.glob("plan*.json")
    file.write_bytes(damage)
    assert_exact(run()[0], exact(*INPUTS))
    assert run()[1].report().tuning_seconds == 0


def test_a_cache_that_cannot_be_written_is_only_a_note(cache):
    cache.write_text("a file where the folder should be")
    out, handle = run()
    assert_exact(out, exact(*INPUTS))
    assert "ATTNSWITCH_CACHE" in str(handle.report())


def test_two_processes_share_a_cache_and_a_later_one_tunes_nothing(cache):
    script = """
import sys, torch, attnswitch
for size in sys.argv[1:]:
    attnswitch.attention(*torch.ones(3, 2, 4, 1024, int(size)), torch.arange(1024)[None] < 9)
print(attnswitch.report().tuning_seconds)
"""

    def start(*sizes):
        return subprocess.Popen([sys.executable, "-c", script, *sizes], stdout=subprocess.PIPE)

    assert all(float(child.communicate()[0]) > 0 for child in [start("16", "24"), start("16", "32")])
    (file,) = cache.glob("plan*.json")
    assert len(json.loads(file.read_text())["hardware"][HERE]["calls"]) == 3
    assert float(start("16", "24", "32").communicate()[0]) == 0


def pinned_run(tmp_path, saved, **asked):
    first, handle = run(**saved)
    handle.save_plan(tmp_path / "plan.json")
    with mock.patch.object(tuner, "tune", side_effect=AssertionError):
        return first, handle, *run(plan=tmp_path / "plan.json", **asked)


@pytest.mark.parametrize(
    "options,backend",
    [
        ({"backend": "chunked"}, "chunked"),
        ({"backend": ["flash2", "chunked"]}, "chunked"),
        ({"precision": "fast"}, "downcast"),
        ({"backend": "downcast", "precision": "fast", "error_budget": 0.2, "exact_tokens": [(0, 7)]}, "downcast"),
        ({"backend": "downcast", "precision": "fast", "error_budget": 1e-9}, "cpu"),
    ],
)
def test_a_plan_alone_repeats_its_run(tmp_path, monkeypatch, options, backend):
    with racing(lambda name, _: 1.0 if name == "stock" else 0.01 if name.endswith("/float16") else 0.1):
        first, handle, second, pinned = pinned_run(tmp_path, options)
    assert torch.equal(first, second)
    assert rows(pinned.report()) == rows(handle.report()) == [(backend, "padding", 1)]
    assert "plan" not in " ".join(pinned.report().notes)
    monkeypatch.setenv("ATTNSWITCH_BACKEND", "stock")
    assert settings.parse(plan=pinned.plan).arguments == handle.router.settings.arguments


@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"sparse_share": (0.3, 0.9)},
        {"fast_steps": (2, None)},
        {"error_budget": 0.2},
        {"fast_steps": (None, -1), "exact_layers": "a.*", "exact_tokens": [(0, 9), (-4, None)]},
    ],
)
def test_a_plan_keeps_the_sparse_settings(asked):
    saved = settings.parse(precision="sparse", **asked)
    plan = attnswitch.Plan.from_dict(json.loads(json.dumps(Router(saved).plan.to_dict())))
    for again in ({}, {"precision": "sparse", **asked}):
        assert replace(settings.parse(plan=plan, **again), plan=None) == saved


def test_a_plan_repeats_a_pipeline_with_its_steps_and_its_vae(tmp_path, monkeypatch):
    pipe = sd_pipeline()

    def generate(**options):
        with attnswitch.patch(pipe, **options) as handle, mock.patch.object(call_keys, "is_small", return_value=False):
            image = pipe("a", num_inference_steps=3, generator=torch.Generator().manual_seed(0), output_type="pt")
        return image.images, handle, [(row.component, row.route, row.count) for row in handle.report().calls]

    with racing(lambda name, _: 0.01 if name.endswith("/float16") else 1.0):
        first, handle, calls = generate(precision="fast", fast_steps=(1, None))
    handle.save_plan(tmp_path / "plan.json")
    monkeypatch.setenv("ATTNSWITCH_CACHE", str(tmp_path / "empty"))
    second, pinned, pinned_calls = generate(plan=tmp_path / "plan.json")
    assert torch.equal(first, second)
    assert calls == pinned_calls
    assert {("unet", "stock"), ("vae", "cpu/dense/float16")} <= {call[:2] for call in calls}
    assert (pinned.report().notes, pinned.report().tuning_seconds) == ([], 0)


@pytest.mark.parametrize(
    "asked,backend,words",
    [
        ({"precision": "exact", "backend": "cpu"}, "cpu", "precision='fast', and this run asks for backend=['cpu']"),
        ({"error_budget": 1e-9}, "cpu", "error_budget=0.05, and this run asks for error_budget=1e-09"),
    ],
)
def test_an_argument_wins_over_the_plan_and_the_report_says_so(tmp_path, slow_stock, asked, backend, words):
    *_, pinned = pinned_run(tmp_path, {"backend": "downcast", "precision": "fast"}, **asked)
    assert rows(pinned.report()) == [(backend, "padding", 1)]
    assert words in str(pinned.report())


def test_a_version_1_plan_sets_nothing_but_its_routes(monkeypatch):
    plan = attnswitch.Plan.from_dict(json.loads(VERSION_1))
    monkeypatch.setenv("ATTNSWITCH_BACKEND", "chunked")
    assert settings.parse(plan=plan) == settings.Settings(("chunked",), plan=plan)


def test_objects_that_were_pickled_without_the_newer_fields_still_work():
    plan = attnswitch.Plan.from_dict(json.loads(VERSION_1))
    old = settings.Settings(plan=plan)
    (choice,) = plan.choices[HERE].values()
    for owner, names in [(plan, ["settings"]), (choice, ["expires"]), (old, ["sparse", "sparse_share"])]:
        for name in names:
            del vars(owner)[name]
    loaded = pickle.loads(pickle.dumps(Router(old)))
    assert loaded.report().notes == []
    _, handle = run(plan=loaded.settings.plan)
    assert [(row.route, row.reason) for row in handle.report().calls] == [("cpu/split", "pinned")]
    assert attnswitch.Plan.from_dict(handle.plan.to_dict()).choices == plan.choices


def test_an_unused_entry_is_reported():
    _, handle = run(plan=attnswitch.Plan.from_dict(json.loads(VERSION_1.replace("x32 ", "x64 "))))
    assert handle.report().notes[1].startswith("1 of the plan's 1 choices went unused")


@pytest.mark.parametrize("route,why", [("flash/split", "NVIDIA"), ("cpu/varlen", "no such"), ("new/split", "no such")])
def test_a_pinned_route_that_is_not_available_is_reported(route, why, caplog):
    out, handle = run(plan=attnswitch.Plan.from_dict(json.loads(VERSION_1.replace("cpu/split", route))))
    assert_exact(out, exact(*INPUTS))
    (note,), (row,) = handle.report().notes, handle.report().calls
    assert f"pins {route}, which is not available" in note and why in note and note in caplog.text
    assert row.backend == "stock" and "not available" in row.reason


def test_plans_of_several_patches_merge_into_one():
    first, second = (json.loads(text) for text in (VERSION_1, VERSION_1.replace("x32 ", "x64 ")))
    first["settings"] = {"backend": "auto", "precision": "fast"}
    merged = attnswitch.Plan.from_dict(first).merged(attnswitch.Plan.from_dict(second))
    assert (len(merged.choices[HERE]), merged.settings) == (2, first["settings"])


@pytest.mark.parametrize(
    "old,new,words",
    [
        ('"route"', '"rout"', '> "rout" is not one of route, '),
        ('"cpu/split",', "7,", '> "route" should be text'),
        ("0.005", "-1", '> "seconds" > "cpu/split" should be a time above 0'),
        ('"calls"', '"call"', f'"hardware" > "{HERE}" > "calls" is missing'),
        ('"version": 1', '"version": "1"', '"version" should be a number'),
        ('"version": 1', '"version": 2, "settings": []', '"settings" should be a table'),
        ('"version": 1', '"version": 2, "settings": {"precision": "fast"}', '"settings" > "backend" is missing'),
        ('"version": 1', '"version": 2, "settings": {"backend": "auto", "budget": 1}', '"budget" is not one of'),
        ('"version": 1', '"version": ' + "1" * 5000, "is not valid JSON. Save"),
        ('"version": 1', '"version" 1', "is not valid JSON at line "),
    ],
    ids=range(10),
)
def test_a_damaged_plan_names_the_key(tmp_path, old, new, words):
    (tmp_path / "plan.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(attnswitch.InputError, match=re.escape(words)):
        settings.parse(plan=tmp_path / "plan.json")


@pytest.mark.parametrize("name", ["x" * 300, "x\0", "missing/plan.json", "."], ids=range(4))
def test_a_name_that_cannot_be_a_file_gives_one_line(tmp_path, name):
    for use in (attnswitch.Plan().save, attnswitch.Plan.load):
        with pytest.raises(attnswitch.InputError, match="Cannot (write|read) the plan"):
            use(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("value", [10**400, -(10**400), "x", [], {"a": 1}, float("nan"), None], ids=range(7))
def test_no_value_anywhere_in_a_plan_gives_a_raw_exception(value):
    def places(node):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
            yield node, key
            yield from places(child)

    data = json.loads(VERSION_1) | {"version": 2, "settings": settings.parse(["cpu"], "sparse").arguments}
    next(iter(data["hardware"][HERE]["calls"].values())).update(planning={"stock": 0.1}, expires=5)
    refused = 0
    for node, key in list(places(data)):
        before, node[key] = node[key], value
        try:
            router = Router(settings.parse(plan=attnswitch.Plan.from_dict(data)))
            (choice,) = router.settings.plan.choices.get(HERE, {}).values() or [Choice("stock")]
            str(router.report()), policy.losers(choice), choice.expired
        except attnswitch.InputError as error:
            refused += 1
            assert len(str(error)) < 1000 and not re.search(r"Error|NoneType|attribute|argument", str(error))
        node[key] = before
    assert refused > 10


def test_a_cache_in_the_home_of_no_user_is_only_a_note(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNSWITCH_CACHE", "~no-such-user-of-attnswitch/x")
    with racing({"stock": 1.0}, others=0.1):
        out, handle = run()
    assert_exact(out, exact(*INPUTS))
    assert "no home folder" in str(handle.report())
    assert (attnswitch.retune(), list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize(
    "mask,form,route", [(None, "unmasked none", "cpu/dense"), (keep(1500, 40), "masked padding", "cpu/split")]
)
def test_a_version_1_plan_for_shared_key_heads_still_pins(mask, form, route):
    key = f"float32 1x8x2048x2048x8 {form} gqa=4 without stock"
    model = Attend()
    handle = attnswitch.patch(model, plan=attnswitch.Plan({HERE: {key: Choice(route)}}))
    model(*tensors(1, 8, 1500, 1500, 8, key_heads=2), mask, enable_gqa=True)
    assert [(row.route, row.reason) for row in handle.report().calls] == [(route, "pinned")]
    assert handle.report().notes == []
