import functools

import pytest
from attnswitch.patcher.checks import self_test

test_once = functools.cache(self_test.result_of)


@pytest.fixture(autouse=True)
def shared_self_tests(monkeypatch):
    """Each test has an empty cache, and would otherwise start its own child processes."""
    monkeypatch.setattr(self_test, "result_of", test_once)
    monkeypatch.setattr(self_test, "prepare", lambda *_, **__: None)
