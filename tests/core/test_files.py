"""Every output is written whole or not at all. The kernel's limit on file size plays the full disk."""

import contextlib
import os

import attnswitch
import pytest
import torch
from attnswitch.measure import media
from attnswitch.measure.capture import Capture
from attnswitch.patcher import files

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def frames(count):
    pixels = torch.rand(count, 8, 8, 3, generator=torch.Generator().manual_seed(0))
    return lambda path: media.write((255 * pixels).byte(), path, 16)


WRITERS = {
    "text.csv": lambda path: files.write(path, "é" * 99),
    "plan.json": attnswitch.Plan().save,
    "calls.safetensors": Capture().save,
    "picture.png": frames(1),
    "video.webp": frames(2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_the_old_file_and_no_draft(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert (tmp_path / name).stat().st_size > 20
    (tmp_path / name).write_text("old")
    with pytest.raises((OSError, attnswitch.InputError), match="too large"), full_disk():
        WRITERS[name](tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


def test_links_modes_and_pipes_stay_what_they_are(tmp_path):
    real, link, pipe = tmp_path / "real", tmp_path / "link", tmp_path / "pipe"
    real.touch(0o600)
    link.symlink_to(real)
    files.write(link, b"new")
    assert link.is_symlink() and (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write(pipe, "a\r\n")
        assert reader.read() == b"a\r\n"
