"""The Generate tab: one seed of a real model, on stock attention and on the chosen backends."""

import json
from functools import partial
from typing import Any, NamedTuple

import gradio as gr

from ..bench import generation
from ..bench.generation import Generation
from ..patcher import settings
from ..patcher.errors import InputError
from . import fields, pictures
from .charts import tradeoff_chart
from .jobs import Controls, Job, Runner
from .markup import render
from .model_loader import SMALL, ModelLoader

_LIMITS = {"width": 4096, "height": 4096, "frames": 513}


class Card(NamedTuple):
    result: Generation
    picture: pictures.Picture
    difference: pictures.Picture | None  # None where there is none
    plan: str | None

    @property
    def ran_sparse(self) -> bool:
        return any(row.density is not None for row in self.result.report.calls) if self.result.report else False


def card(result: Generation, stock: Generation) -> Card:
    return Card(
        result,
        pictures.of_generation(result),
        None if result.psnr is None else pictures.of_difference(result, stock),
        json.dumps(result.plan.to_dict(), indent=1) if result.plan else None,
    )


def _generate(loader: ModelLoader, job: Job, form: dict[str, Any]) -> None:
    backends, budgets, routing = form["backends"], fields.budgets(form), fields.routing(form)
    if not backends:
        raise InputError("No backend is chosen. Pick one or more to compare with stock.")
    for name in backends:
        if settings.is_approximate(name) and routing["precision"] == "exact":
            raise InputError(f"{name} is approximate. Set the precision to Fast, or leave it out.")
    asked = generation.Job(
        (form["prompt"] or "").strip(),
        fields.whole(form["steps"], "Steps", 1, generation.MOST_STEPS),
        fields.whole(form["seed"], "Seed", 0, 2**53 - 1),  # the largest that a browser holds exactly
        **{name: fields.whole(form[name], name.title(), 1, most) for name, most in _LIMITS.items() if form[name]},
    )
    runs = 1 + len(generation.variants(backends, budgets, **routing))
    pipe = loader.load(form["model"] or "", (form["config"] or "").strip(), job)
    cards: list[Card] = []

    def progress(stage: str, done: int, total: int) -> None:
        share = 0 if stage.endswith("warming up") else done / max(1, total)
        doing = f"step {min(done + 1, total)} of {total}"
        job.say(f"Picture {len(cards) + 1} of {runs}, on {stage}: {doing}", (len(cards) + share) / runs)

    about = {"model": form["model"], "asked": asked, "prompt": asked.arguments(pipe).get("prompt"), "runs": runs}
    for result in generation.compare(pipe, asked, backends, budgets=budgets, progress=progress, **routing):
        cards.append(card(result, cards[0].result if cards else result))
        results = [done.result for done in cards[1:]]
        has_a_trade = result.error_budget and any(done.psnr is not None for done in results)
        tradeoff = tradeoff_chart(results) if has_a_trade else None
        job.view = render("generate", cards=cards, routing=routing, budgets=budgets, tradeoff=tradeoff, **about)


def build(runner: Runner, loader: ModelLoader) -> None:
    suggestions = loader.suggestions()
    steps = 50 if suggestions[:1] == [SMALL] else 20  # with fewer, its pictures are mostly noise
    places = "a name in the models folder" if loader.root else "a hub id, a folder or a .safetensors file"
    with gr.Row():
        with gr.Column(scale=0, min_width=330, elem_classes="side"):
            controls = Controls(runner, "generate", "Generate and compare")
            form = {
                "model": gr.Dropdown(suggestions, allow_custom_value=True, label="Model", info=f"Or type {places}."),
                "prompt": gr.Textbox(label="Prompt", placeholder="For models that take one", max_lines=6),
            }
            with gr.Row():
                form["steps"], form["seed"] = fields.number("Steps", steps), fields.number("Seed", 0)
            form["backends"] = gr.Dropdown(
                fields.usable_backends(loader.device), value=["auto"], multiselect=True, label="Compare stock with"
            )
            form |= fields.precision(several_budgets=True)
            with gr.Accordion("Size and checkpoint settings", open=False):
                with gr.Row():
                    form |= {name: fields.number(name.title(), 0) for name in _LIMITS}
                gr.Markdown("0 is the model's own size.", elem_classes="hint")
                form["config"] = gr.Textbox(
                    label="Checkpoint's settings", info="For a .safetensors file: a diffusers model of its family."
                )
        with gr.Column(min_width=560):
            controls.results(render("welcome", tab="generate"))
    controls.connect(partial(_generate, loader), form)
