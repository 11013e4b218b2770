"""Runs a kernel against the reference in a child process, which a bad wheel is free to crash."""

from typing import NamedTuple

from ..patcher.checks.child import run_proofs
from . import builds
from .machine import Machine

_TIMEOUT = 900  # Triton and flash-attn 4 compile at their first call


class Verdict(NamedTuple):
    status: str  # "working", "refused", "broken", or "unproven" where there is no GPU to run it on
    detail: str


def prove(backend: str, machine: Machine) -> Verdict:
    """Once on each model of card that it serves. It works if it is right on one and wrong on none."""
    cards = builds.cards_for(backend, machine)
    if not cards:
        status, detail, _ = _run(backend)
        if status == "refused":
            return Verdict("unproven", "it imports, but there is no GPU here that it can run on")
        return Verdict(status, detail)
    verdicts = []
    for card in dict.fromkeys(cards):
        status, detail, speedup = _run(backend, f"cuda:{machine.gpus.index(card)}")
        if status in ("broken", "unknown"):
            return Verdict(status, f"on the {card.name}, {detail}")
        if status == "working":
            detail = "matches the reference" + (f" at {speedup:.2f}x stock's speed" if speedup else "")
        verdicts.append(Verdict(status, f"on the {card.name}, {detail}"))
    status = "working" if any(verdict.status == "working" for verdict in verdicts) else "refused"
    return Verdict(status, "; ".join(verdict.detail for verdict in verdicts))


def _run(backend: str, device: str | None = None) -> tuple[str, str, float | None]:
    (said,) = run_proofs([backend], device, seconds_each=_TIMEOUT)
    return said["status"], " ".join(str(said["detail"]).split()).rstrip("."), said["speedup"]
