"""A renamed test or folder must not drop out of the groups unseen."""

import re
from pathlib import Path

import pytest
from groups import GROUPS, covering, group_of

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", GROUPS)
def test_each_pattern_names_something(name):
    files = [
        path for path in (ROOT / "tests").rglob("test_*.py") if group_of(path.relative_to(ROOT).as_posix()) == name
    ]
    defined = {test for path in files for test in re.findall(r"def (test_\w+)", path.read_text())}
    assert {re.match(r"\w+", pattern)[0] for pattern in GROUPS[name].sample} <= defined
    assert all(any((ROOT / "tests").glob(pattern)) for pattern in GROUPS[name].tests)
    assert all((ROOT / path).exists() for path in GROUPS[name].covers)


def test_a_change_adds_the_groups_that_cover_it():
    assert covering(["README.md"]) == set()
    assert covering(["nodes/model.py", "installer/plan.py"]) == {"comfy", "installs"}
    assert covering(["pyproject.toml"]) == set(GROUPS)
