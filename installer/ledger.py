"""What install.py has done to this environment, and what it was in the middle of."""

import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .package_manager import InstallError

BACKUP_KEY = "shelf"  # in stored ledgers and in the names of backup folders, so it cannot change


def folder() -> Path:
    # Inside the environment: it lives and dies with it, and files get there by a rename.
    return Path(sys.prefix, ".attnswitch-install")


@dataclass
class Ledger:
    added: dict[str, str] = field(default_factory=dict)  # distribution: fingerprint
    replaced: dict[str, str] = field(default_factory=dict)  # distribution: the backup of what it replaced
    proven: dict[str, Any] = field(default_factory=dict)  # backend: circumstances, and the self-test's words
    rejected: dict[str, Any] = field(default_factory=dict)  # likewise
    pending: dict[str, Any] | None = None  # see transaction.py

    @classmethod
    def read(cls) -> "Ledger":
        file = folder() / "ledger.json"
        try:
            return cls(**json.loads(file.read_bytes())) if file.exists() else cls()
        except (ValueError, TypeError) as error:
            raise InstallError(f"{file} is damaged; move its folder away and run again") from error

    def save(self) -> None:
        with open(folder() / "ledger.new", "w", encoding="utf-8") as file:
            json.dump(asdict(self), file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        os.replace(folder() / "ledger.new", folder() / "ledger.json")

    def drop_unused_backups(self) -> None:
        used = {*self.replaced.values(), (self.pending or {}).get(BACKUP_KEY)}
        for backup in folder().glob(f"{BACKUP_KEY}-*"):
            if backup.name not in used:
                shutil.rmtree(backup, ignore_errors=True)  # Windows keeps a loaded DLL until a later run


def new_backup() -> Path:
    return folder() / f"{BACKUP_KEY}-{uuid.uuid4().hex[:8]}"


@contextmanager
def locked() -> Iterator[Ledger]:
    """The ledger, for one run at a time. The system frees the lock however the process ends."""
    try:
        folder().mkdir(exist_ok=True)
        lock = open(folder() / "lock", "w")  # noqa: SIM115
    except OSError as error:
        raise InstallError(f"cannot write to {sys.prefix}; use a virtual environment") from error
    with lock:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise InstallError("another install.py is at work in this environment; wait for it") from error
        ledger = Ledger.read()
        yield ledger
        ledger.drop_unused_backups()
