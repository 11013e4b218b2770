"""The This machine tab: what `attnswitch doctor` finds, and what to install for other cards."""

import dataclasses
from functools import partial
from typing import Any

import gradio as gr
import torch

from .. import __version__
from ..installer import remedies, suggestions, table
from ..installer.machine import detect
from ..measure import doctor
from ..patcher.backends import BACKENDS
from ..patcher.device import EXAMPLES, describe
from .markup import render
from .tasks import QUIET, Controls, Task, Worker


def _examine(device: torch.device, task: Task, form: dict[str, Any]) -> None:
    task.say("Looking at this machine", 0)
    machine, described = detect(), describe(device)
    about = {
        "device": described,
        "version": __version__,
        "torch": torch.__version__,
        "cuda": torch.version.cuda or torch.version.hip,
        "advice": remedies.torch_advice(machine),
    }
    findings: list[doctor.Finding] = []
    for finding in doctor.examine(device, machine):
        findings.append(finding)
        chains = doctor.chains(described, frozenset(f.backend for f in findings if f.status == "broken"))
        summary = doctor.summary(described, machine, findings) if len(findings) == len(BACKENDS) else []
        task.view = render("machine", findings=findings, chains=chains, summary=summary, **about)
        task.say("Trying each backend", len(findings) / len(BACKENDS))


def _other_card(name: str) -> str:
    """What the installer would put on a machine with this card, and what would run there afterwards."""
    setup = suggestions.new_setup(EXAMPLES[name])
    device = dataclasses.replace(EXAMPLES[name], libraries=tuple(setup.machine.packages.items()))
    chains, sparse = doctor.chains(device), doctor.on_sparse(device)
    return render("other_card", setup=setup, quantised=table.FAST, chains=chains, sparse=sparse)


def build(worker: Worker, device: torch.device, tab: Any) -> None:
    first = "RTX 4090 (Ada)"
    with gr.Row():
        with gr.Column(scale=0, min_width=330, elem_classes="side"):
            controls = Controls(worker, "machine", "Check again")
            card = gr.Dropdown(list(EXAMPLES), value=first, label="What would run on another card?")
            other = gr.HTML(_other_card(first), elem_id="other-card", apply_default_css=False)
        with gr.Column(min_width=560):
            controls.results("")
    card.change(_other_card, card, other, **QUIET)
    # The check waits for the tab's first opening, so that it never holds up a first benchmark.
    opened = gr.State(False)
    tab.select(lambda: True, None, opened, **QUIET)
    controls.connect(partial(_examine, device), {}, also=[opened.change])
