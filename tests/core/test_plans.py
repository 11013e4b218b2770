import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher.device import describe
from attnswitch.patcher.routing import tuner
from exact import assert_exact, exact, tensors
from fakes import Attend, keep, rows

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_plan_loads_however_windows_saved_it(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(VERSION_1, encoding, newline="\r\n")
    _, handle = run(plan=str(tmp_path / "plan.json"))
    assert [(row.route, row.reason, row.gain) for row in handle.report().calls] == [("cpu/split", "pinned", 4.0)]


def test_calls_that_a_pinned_plan_lacks_stay_on_stock():
    _, handle = run(plan=attnswitch.Plan())
    assert [(row.backend, row.reason) for row in handle.report().calls] == [("stock", "not in the pinned plan")]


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
