"""What is installed, read from disk afresh at every call, as pip changes it under us."""

import csv
import hashlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Installed:
    info: Path  # its .dist-info or .egg-info

    @property
    def version(self) -> str:
        return self._field("Version")[0] if self._field("Version") else "unknown"

    @property
    def record(self) -> str:
        """Its list of files; empty where it has none."""
        return importlib.metadata.PathDistribution(self.info).read_text("RECORD") or ""

    @property
    def fingerprint(self) -> str:
        """Tells two builds of one version apart."""
        return hashlib.sha256((self.version + self.record).encode()).hexdigest()

    def files(self) -> set[str]:
        rows = csv.reader(self.record.splitlines())
        return {os.path.normpath(os.path.join(self.info.parent, row[0])) for row in rows if row}

    def requirements(self, extras: bool = False) -> list[str]:
        return [line for line in self._field("Requires-Dist") if extras or not re.search(r"\bextra *==", line)]

    def _field(self, name: str) -> list[str]:
        if self.info.is_dir() and not any((self.info / file).exists() for file in ("METADATA", "PKG-INFO")):
            return []  # an install that was cut short
        return importlib.metadata.PathDistribution(self.info).metadata.get_all(name) or []


def name_of(requirement: str) -> str:
    """flash-attn, from "Flash_Attn[x]>=2"."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def installed() -> dict[str, Installed]:
    found: dict[str, Installed] = {}
    for folder in sys.path:
        for info in sorted(Path(folder).resolve().glob("*.*-info")):
            if not info.name.startswith("~"):  # pip's litter from an uninstall that was cut short
                found.setdefault(name_of(info.stem.partition("-")[0]), Installed(info))
    return found


def with_dependencies(names: Iterable[str], among: dict[str, Installed], extras: bool = True) -> set[str]:
    """Those of the names, and of all that they require, which can be reached within `among`."""
    reached: set[str] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name in among and name not in reached:
            reached.add(name)
            waiting += map(name_of, among[name].requirements(extras))
    return reached
