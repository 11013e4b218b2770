import importlib.util
import os
import sys
from pathlib import Path

import pytest
from groups import pytest_addoption, pytest_collection_modifyitems, pytest_itemcollected  # noqa: F401

if importlib.util.find_spec("attnswitch") is None:  # the GPU command runs from a bare clone
    _spec = importlib.util.spec_from_file_location("attnswitch", Path(__file__).parents[1] / "__init__.py")
    sys.modules["attnswitch"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["attnswitch"])

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test tunes from nothing, and none touches the user's own cache."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("ATTNSWITCH_CACHE", str(folder))
    monkeypatch.delenv("ATTNSWITCH_BACKEND", raising=False)
    return folder


@pytest.fixture
def slow_stock():
    """Takes the machine's noise out of a choice: stock is the slowest, and `chunked` loses to all others."""
    from fakes import racing

    with racing({"stock": 1.0, "chunked": 0.2}, others=0.001):
        yield
