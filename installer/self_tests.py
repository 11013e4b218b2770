"""Runs kernels against the reference on this machine's cards, in a child process that a bad wheel is free to crash."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import builds
from .machine import Gpu, Machine
from .self_test_process import run_self_tests

_SECONDS_EACH = 900  # Triton and flash-attn 4 compile at their first call


class SelfTestStatus(NamedTuple):
    status: str  # as run_self_tests gives it, or "unproven" where there is no GPU to run it on
    detail: str


def run_on_cards(backends: Sequence[str], machine: Machine) -> dict[str, SelfTestStatus]:
    """Test the backends together, in one process for each model of card, since packages can clash on import."""
    groups: dict[Gpu | None, list[str]] = {}
    for backend in backends:
        cards: list[Gpu | None] = [*dict.fromkeys(builds.cards_for(backend, machine))]
        for card in cards or [None]:
            groups.setdefault(card, []).append(backend)
    found: dict[str, list[SelfTestStatus]] = {backend: [] for backend in backends}
    for card, names in groups.items():
        device = f"cuda:{machine.gpus.index(card)}" if card else None
        for name, said in zip(names, run_self_tests(names, device, seconds_each=_SECONDS_EACH), strict=True):
            found[name].append(_in_words(said, card))
    return {backend: _over_all_cards(verdicts) for backend, verdicts in found.items()}


def _in_words(said: dict[str, Any], card: Gpu | None) -> SelfTestStatus:
    status, detail = said["status"], " ".join(str(said["detail"]).split()).rstrip(".")
    if card is None and status == "refused":
        return SelfTestStatus("unproven", "it imports, but there is no GPU here that it can run on")
    if status == "working":
        detail = "matches the reference" + (f" at {said['speedup']:.2f}x stock's speed" if said["speedup"] else "")
    return SelfTestStatus(status, f"on the {card.name}, {detail}" if card else detail)


def _over_all_cards(verdicts: list[SelfTestStatus]) -> SelfTestStatus:
    """A kernel works if it is right on one card and wrong on none."""
    for status in ("broken", "unknown"):
        if worst := next((verdict for verdict in verdicts if verdict.status == status), None):
            return worst
    status = "working" if any(verdict.status == "working" for verdict in verdicts) else verdicts[0].status
    return SelfTestStatus(status, "; ".join(verdict.detail for verdict in verdicts))
