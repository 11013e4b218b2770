import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test tunes from nothing, and none touches the user's own cache."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("ATTNSWITCH_CACHE", str(folder))
    monkeypatch.delenv("ATTNSWITCH_BACKEND", raising=False)
    return folder
