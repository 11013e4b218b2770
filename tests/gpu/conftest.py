import functools

import pytest
from attnswitch.patcher.checks import proof

prove_once = functools.cache(proof.prove)


@pytest.fixture(autouse=True)
def shared_proofs(monkeypatch):
    """Each test has an empty cache, and would otherwise start its own child processes."""
    monkeypatch.setattr(proof, "prove", prove_once)
    monkeypatch.setattr(proof, "prepare", lambda *_, **__: None)
