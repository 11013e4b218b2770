"""The launcher of self-tests, against children that misbehave."""

import pytest
from attnswitch.installer import self_test_process

CHILD = """
import atexit, json, os, sys, time
names = sys.argv[2].split(",")
if "early" in names:
    sys.exit("paging file too small")
print("started")
poisoned = False
for name in names:
    print("[1, 2]\\n{noise")
    if name == "crash":
        print("no kernel image", file=sys.stderr)
        os._exit(3)
    if name == "hang":
        time.sleep(600)
    if name == "late":
        atexit.register(os._exit, 4)
    poisoned |= name == "poison"
    print(json.dumps({"backend": name, "status": "broken" if poisoned else "working", "detail": str(os.getpid())}))
"""


@pytest.fixture(autouse=True)
def misbehaving_child(monkeypatch):
    monkeypatch.setattr(self_test_process, "_BOOT", CHILD)


def test_sound_backends_share_one_process():
    assert len({verdict["detail"] for verdict in self_test_process.run_self_tests(["a", "b", "c"])}) == 1


@pytest.mark.parametrize(
    "names, statuses, words",
    [
        ("a crash b", "working broken working", "exit code 3: no kernel image"),
        ("a late b", "working broken working", "exit code 4"),
        ("poison a", "broken working", ""),
        ("a early", "unknown unknown", "paging file too small"),
    ],
)
def test_only_the_backend_at_fault_is_broken(names, statuses, words):
    verdicts = self_test_process.run_self_tests(names.split())
    assert [(v["backend"], v["status"]) for v in verdicts] == list(zip(names.split(), statuses.split(), strict=True))
    assert words in verdicts[1]["detail"]


def test_a_timeout_or_a_missing_python_says_nothing_about_the_kernel(tmp_path):
    assert self_test_process.run_self_tests(["hang"], seconds_each=0.5)[0]["status"] == "unknown"
    assert self_test_process.run_self_tests(["a"], python=str(tmp_path / "none"))[0]["status"] == "unknown"
