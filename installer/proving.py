"""Runs a kernel against the reference in a child process, which a bad wheel is free to crash."""

from pathlib import Path
from typing import NamedTuple

from . import builds, child
from .machine import Machine

ROOT = Path(__file__).resolve().parent.parent
_START = "import sys; sys.path.insert(0, sys.argv.pop(1)); from patcher.checks.proof import main; main()"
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
        if status == "broken":
            return Verdict(status, f"on the {card.name}, {detail}")
        if status == "working":
            detail = "matches the reference" + (f" at {speedup:.2f}x stock's speed" if speedup else "")
        verdicts.append(Verdict(status, f"on the {card.name}, {detail}"))
    status = "working" if any(verdict.status == "working" for verdict in verdicts) else "refused"
    return Verdict(status, "; ".join(verdict.detail for verdict in verdicts))


def _run(backend: str, *device: str) -> tuple[str, str, float | None]:
    done = child.run([*child.PYTHON, "-c", _START, str(ROOT), backend, *device], _TIMEOUT)
    said = child.answer(done)
    if said is None or said.get("status") not in ("working", "refused", "broken"):
        return "broken", child.crash(done), None
    return said["status"], " ".join(str(said.get("detail", "")).split()).rstrip("."), said.get("speedup")
