"""The router's choices, as versioned JSON."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..device import Device
from ..errors import InputError
from . import cache

FORMAT = "attnswitch-plan"
VERSION = 1
_MAX_BYTES = 2**24
_REMAKE = "Save a new one with `attnswitch run --save-plan FILE` or `handle.save_plan(FILE)`."


@dataclass(frozen=True)
class Choice:
    route: str  # the fastest one that proved correct, or "stock"
    # It is used where at most this share of the scores is live. So a new prompt needs no new timing.
    up_to: float = 1.0
    live: float = 1.0  # the share at which the times were taken
    seconds: dict[str, float] = field(default_factory=dict)  # for the whole call, by route
    rejected: dict[str, str] = field(default_factory=dict)  # routes that failed, with the reason

    def __post_init__(self) -> None:
        texts = [self.route, *self.rejected.values()]
        if not all(isinstance(text, str) for text in texts) or not math.isfinite(self.up_to + self.live):
            raise ValueError("a choice holds a value of the wrong kind")
        if not all(0 < seconds < math.inf for seconds in self.seconds.values()):
            raise ValueError("a time is not a positive number")


@dataclass
class Plan:
    choices: dict[str, dict[str, Choice]] = field(default_factory=dict)  # by hardware, then by kind of call
    environments: dict[str, dict[str, str]] = field(default_factory=dict)

    def get(self, device: Device, key: str) -> Choice | None:
        return self.choices.get(device.name, {}).get(key)

    def add(self, device: Device, key: str, choice: Choice) -> Choice:
        """The first choice for a key stays, so that all who share a plan give the same bits."""
        self.environments.setdefault(device.name, cache.environment(device))
        return self.choices.setdefault(device.name, {}).setdefault(key, choice)

    def to_dict(self) -> dict[str, Any]:
        hardware = {
            name: {
                "environment": self.environments[name],
                "calls": {k: asdict(c) for k, c in choices.items()},
            }
            for name, choices in self.choices.items()
        }
        return {"format": FORMAT, "version": VERSION, "hardware": hardware}

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_text(json.dumps(self.to_dict(), indent=1) + "\n", encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write the plan to {path}: {error.strerror}. Choose another place.") from None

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
                )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{source} is damaged ({type(error).__name__}: {error}). {_REMAKE}") from None
        raise InputError(
            f"{source} has format version {data['version']}, and this attnswitch reads up to {VERSION}. "
            "Update attnswitch."
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            if Path(path).stat().st_size > _MAX_BYTES:
                raise InputError(f"{path} is over 16 MB, so it is not an attnswitch plan. {_REMAKE}")
            text = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the plan {path}: {error.strerror}. Check the path.") from None
        try:
            data = json.loads(text)  # from bytes, so a BOM and UTF-16 are fine
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}). {_REMAKE}") from None
        return cls.from_dict(data, str(path))


def _cached_plan(data: Any) -> Plan:
    try:
        return Plan.from_dict(data)
    except InputError:
        return Plan()


def recall(device: Device, key: str) -> Choice | None:
    return _cached_plan(cache.read(cache.path_for(f"plan{VERSION}", device))).get(device, key)


def forget(device: Device) -> None:
    cache.update(cache.path_for(f"plan{VERSION}", device), lambda _: Plan().to_dict())


def remember(device: Device, key: str, choice: Choice) -> tuple[Choice, str]:
    """The choice to use, which is another process's if that got there first, and any trouble with the cache."""

    def merge(data: Any) -> dict[str, Any]:
        nonlocal choice
        plan = _cached_plan(data)
        choice = plan.add(device, key, choice)
        return plan.to_dict()

    trouble = cache.update(cache.path_for(f"plan{VERSION}", device), merge)
    return choice, trouble
