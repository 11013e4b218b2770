"""Writes a file whole or not at all, so that a full disk or an interrupt leaves the old one as it was."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a draft to write, with the same suffix. It takes the place of `path` if the block raises nothing."""
    path = Path(path)
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        yield path
        return
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".{uuid.uuid4().hex[:12]}{path.suffix[:16]}")
    try:
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Text is written as UTF-8, with its line ends as they are."""
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: str | os.PathLike[str], data: Any) -> None:
    write(path, json.dumps(data, indent=1) + "\n")
