"""The router's choices, as versioned JSON."""

import json
import math
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .. import cache
from ..device import Device
from ..errors import InputError

FORMAT = "attnswitch-plan"
VERSION = 2  # version 1 has no `settings`, and its choices no `planning` or `expires`
_MAX_BYTES = 2**24
_REMAKE = "Save a new one with the --save-plan option, or with `handle.save_plan(FILE)`."


@dataclass(frozen=True)
class Choice:
    route: str  # the fastest one that proved correct, or "stock"
    # It is used where at most this share of the scores is live. So a new prompt needs no new timing.
    up_to: float = 1.0
    live: float = 1.0  # the share at which the times were taken
    seconds: dict[str, float] = field(default_factory=dict)  # for the whole call, by route
    rejected: dict[str, str] = field(default_factory=dict)  # routes that failed, with the reason
    # Seconds that a route spends on each new length, as cuDNN does, where `seconds` does not include them.
    planning: dict[str, float] | None = None
    expires: float | None = None  # the Unix time from which a cached choice is timed again

    def __post_init__(self) -> None:
        texts = [self.route, *self.rejected.values()]
        numbers = (self.up_to, self.live, 0 if self.expires is None else self.expires)
        if not all(isinstance(text, str) for text in texts) or not all(map(math.isfinite, numbers)):
            raise ValueError("a choice holds a value of the wrong kind")
        times = [*self.seconds.values(), *(self.planning or {}).values()]
        if not all(math.isfinite(seconds) and seconds > 0 for seconds in times):
            raise ValueError("a time is not a positive number")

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
            cache.write_json(Path(path), self.to_dict())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot write the plan to {path}: {_cause(error)}. Choose another place.") from None

    @classmethod
    def from_dict(cls, data: Any, source: str = "The plan") -> "Plan":
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise InputError(f"{source} is not an attnswitch plan. {_REMAKE}")
        try:
            if data["version"] <= VERSION:
                machines = data["hardware"].items()
                return cls(
                    {name: {k: Choice(**c) for k, c in entry["calls"].items()} for name, entry in machines},
                    {name: dict(entry["environment"]) for name, entry in machines},
                    None if data.get("settings") is None else {**data["settings"]},
                )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"{source} is damaged ({type(error).__name__}: {error}). {_REMAKE}") from None
        raise InputError(
            f"{source} has format version {str(data['version'])[:20]}, and this attnswitch reads up to {VERSION}. "
            "Update attnswitch."
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            with open(path, "rb") as file:
                text = file.read(_MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the plan {path}: {_cause(error)}. Check the path.") from None
        if len(text) > _MAX_BYTES:
            raise InputError(f"{path} is over 16 MB, so it is not an attnswitch plan. {_REMAKE}")
        try:
            data = json.loads(text)  # from bytes, so a BOM and UTF-16 are fine
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}). {_REMAKE}") from None
        return cls.from_dict(data, str(path))


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _cached_plan(data: Any) -> Plan:
    try:
        return Plan.from_dict(data)
    except InputError:
        return Plan()


def recall(device: Device, key: str) -> Choice | None:
    return _cached_plan(cache.read(cache.path_for(f"plan{VERSION}", device))).get(device, key)


def forget(device: Device) -> None:
    cache.update(cache.path_for(f"plan{VERSION}", device), lambda _: Plan().to_dict())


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

    trouble = cache.update(cache.path_for(f"plan{VERSION}", device), merge)
    return choice, trouble
