"""The router's choices, as versioned JSON."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from . import cache, files
from .device import Device
from .errors import InputError
from .reasons import Reason

FORMAT = "attnswitch-plan"
VERSION = 2  # version 1 has no `settings`, and its choices no `expires`
_MAX_BYTES = 2**24

# The file's layout. "*" stands for any key, and None for any value.
_TESTS = {
    "text": lambda value: isinstance(value, str),
    "a number": lambda value: isinstance(value, (int, float)) and abs(value) < 1e300,
    "a time above 0": lambda value: isinstance(value, (int, float)) and 0 < value < 1e300,
}
_CHOICE: dict[str, Any] = {"route": "text", "rejected": {"*": "text"}}
_CHOICE |= dict.fromkeys(["up_to", "live", "expires"], "a number")
_CHOICE |= {"seconds": {"*": "a time above 0"}, "planning": None}  # earlier releases wrote the last; nothing reads it
_SETTINGS = dict.fromkeys(["backend", "precision", "error_budget", "fast_steps", "sparse_share"])
_SETTINGS |= dict.fromkeys(["exact_layers", "exact_tokens"])
_HARDWARE = {"environment": {"*": None}, "calls": {"*": _CHOICE}, "*": None}
_LAYOUT = {"version": "a number", "settings": _SETTINGS, "hardware": {"*": _HARDWARE}, "*": None}
_REQUIRED = ("version", "hardware", "environment", "calls", "route", "backend")
_MAY_BE_NULL = ("settings", "expires")


@dataclass(frozen=True)
class Choice:
    route: str  # the fastest one that passed its check, or "stock"
    # It is used where at most this share of the scores is live, or for a sparse route, has to be computed.
    up_to: float = 1.0
    live: float = 1.0  # the share at which the times were taken
    seconds: dict[str, float] = field(default_factory=dict)  # for the whole call, by route
    rejected: dict[str, str] = field(default_factory=dict)  # routes that failed, with the reason
    expires: float | None = None  # the Unix time from which a cached choice is timed again

    @property
    def expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()


@dataclass
class Plan:
    choices: dict[str, dict[str, Choice]] = field(default_factory=dict)  # by hardware, then by kind of call
    environments: dict[str, dict[str, str]] = field(default_factory=dict)
    settings: dict[str, Any] | None = None  # what the run was asked for, as Settings.arguments gives it

    def get(self, device: Device, key: str) -> Choice | None:
        return self.choices.get(device.name, {}).get(key)

    def holds(self, choice: Choice) -> bool:
        return any(own is choice for choices in self.choices.values() for own in choices.values())

    def add(self, device: Device, key: str, choice: Choice) -> Choice:
        self.environments.setdefault(device.name, cache.environment(device))
        self.choices.setdefault(device.name, {})[key] = choice
        return choice

    def merged(self, *others: "Plan") -> "Plan":
        """One plan for several patches, such as a model's and its VAE's. Where they differ, the first counts."""
        result = Plan(settings=self.settings)
        for part in (self, *others):
            result.environments = part.environments | result.environments
            for name, choices in part.choices.items():
                result.choices[name] = choices | result.choices.get(name, {})
        return result

    def to_dict(self) -> dict[str, Any]:
        hardware = {
            name: {
                "environment": self.environments[name],
                "calls": {k: asdict(c) for k, c in choices.items()},
            }
            for name, choices in self.choices.items()
        }
        return {"format": FORMAT, "version": VERSION, "settings": self.settings, "hardware": hardware}

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            files.write_json(path, self.to_dict())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot write the plan to {path}: {_cause(error)}. Choose another place.") from None

    @classmethod
    def from_dict(cls, data: Any, source: str = "The plan") -> "Plan":
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise InputError(Reason("bad_plan", fault=f"{source} is not an attnswitch plan"))
        if _TESTS["a number"](data.get("version")) and data["version"] > VERSION:
            raise InputError(
                f"{source} has format version {data['version']:g}, and this attnswitch reads up to {VERSION}. "
                "Update attnswitch."
            )
        if fault := next(_faults(data, _LAYOUT), ""):
            raise InputError(Reason("bad_plan", fault=f"{source} is damaged: {fault}"))
        machines = data["hardware"].items()
        return cls(
            {name: {k: _choice_from(c) for k, c in entry["calls"].items()} for name, entry in machines},
            {name: dict(entry["environment"]) for name, entry in machines},
            dict(data["settings"]) if data.get("settings") else None,
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            with open(path, "rb") as file:
                text = file.read(_MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the plan {path}: {_cause(error)}. Check the path.") from None
        if len(text) > _MAX_BYTES:
            raise InputError(Reason("bad_plan", fault=f"{path} is over 16 MB, so it is not an attnswitch plan"))
        try:
            data = json.loads(text)  # from bytes, so a BOM and UTF-16 are fine
        except (ValueError, RecursionError) as error:
            place = f" at line {error.lineno}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            raise InputError(Reason("bad_plan", fault=f"{path} is not valid JSON{place}")) from None
        return cls.from_dict(data, str(path))


def _choice_from(stored: dict[str, Any]) -> Choice:
    return Choice(**{name: value for name, value in stored.items() if name != "planning"})


def _faults(value: Any, layout: Any, where: str = "") -> Iterator[str]:
    """Each place where `value` departs from `layout`, named by the keys that lead to it."""
    if isinstance(layout, dict) and isinstance(value, dict):
        for key in value | dict.fromkeys(key for key in layout if key in _REQUIRED):
            place = (f"{where} > " if where else "") + json.dumps(str(key)[:120])
            if key not in value:
                yield f"{place} is missing"
            elif key not in layout and "*" not in layout:
                yield f"{place} is not one of {', '.join(layout)}"
            elif not (value[key] is None and key in layout and key in _MAY_BE_NULL):
                yield from _faults(value[key], layout.get(key, layout.get("*")), place)
    elif isinstance(layout, dict) or (layout and not _TESTS[layout](value)):
        yield f"{where} should be {layout if isinstance(layout, str) else 'a table in braces'}"


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _cache_path(device: Device) -> Path:
    return cache.path_for(f"plan{VERSION}", device)


def _cached_plan(data: Any) -> Plan:
    try:
        return Plan.from_dict(data)
    except InputError:
        return Plan()


def recall(device: Device, key: str) -> Choice | None:
    return _cached_plan(cache.read(_cache_path(device))).get(device, key)


def forget(device: Device) -> None:
    """Empties this device's cached choices."""
    cache.update(_cache_path(device), lambda _: {})


def forget_all() -> int:
    """Deletes the cached choices of every device and environment. Returns how many there were."""
    count = 0
    try:
        for path in cache.folder().glob(f"plan[0-9]-{'[0-9a-f]' * 16}.json"):
            count += sum(map(len, _cached_plan(cache.read(path)).choices.values()))
            path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot clear {cache.folder()}: {error.strerror}. Check ATTNSWITCH_CACHE.") from None
    return count


def remember(device: Device, key: str, choice: Choice, replacing: Choice | None = None) -> tuple[Choice, str]:
    """The choice to use, and any trouble with the cache.

    If another process has stored one meanwhile, that one stays, so that all who share a cache give the same bits.
    """

    def merge(data: Any) -> dict[str, Any]:
        nonlocal choice
        plan = _cached_plan(data)
        stored = plan.get(device, key)
        choice = plan.add(device, key, choice if stored is None or stored == replacing else stored)
        return plan.to_dict()

    trouble = cache.update(_cache_path(device), merge)
    return choice, trouble
