import sys

import comfy_server
import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group("comfy"))  # with --dist loadgroup, one server serves them all


@pytest.fixture(scope="session")
def comfy():
    if sys.platform == "win32":
        pytest.skip("the ComfyUI test server is set up with symbolic links and a POSIX environment")
    with comfy_server.start() as server:
        yield server
