"""The Generate tab: a real model's job, on stock attention and on the chosen settings."""

import json
import re
from functools import partial
from typing import Any, NamedTuple

import gradio as gr

from ..bench import generation
from ..comparison import media, patched
from ..comparison.heat_map import heat_map
from ..comparison.results import Comparison
from ..comparison.runner import MOST_SEEDS, check_request
from ..comparison.tradeoff import tradeoff_chart
from ..comparison.trials import Trial
from ..patcher import settings
from ..patcher.errors import InputError
from ..patcher.reasons import APP
from ..pipelines.extras import open_image
from . import fields, pictures
from .jobs import Controls, Job, Runner
from .markup import render
from .model_loader import SMALL, ModelLoader

_LIMITS = {"width": 4096, "height": 4096, "frames": 513}


class Card(NamedTuple):
    """One setting, with the first seed's first picture."""

    trial: Trial
    picture: pictures.Picture
    difference: pictures.Picture | None  # None where there is none
    levels: float  # of 255, that the difference's white stands for
    layers: str | None  # the heat map
    plan: str | None


def card(trial: Trial, fps: float) -> Card:
    clip, layers = next(iter(trial.clips.values())), trial.report and trial.report.layers
    return Card(
        trial,
        pictures.of_pixels(clip.pixels, fps),
        None if (heat := media.heat(clip)) is None else pictures.of_pixels(heat, fps),
        255 * clip.largest_difference,
        pictures.png(heat_map(layers, trial.error_budget)) if layers else None,
        json.dumps(trial.plan.to_dict(), indent=1) if trial.plan else None,
    )


def _asked(form: dict[str, Any]) -> generation.Job:
    seed = fields.whole(form["seed"], "Seed", 0, 2**53 - 1)  # the largest that a browser holds exactly
    job = generation.Job(
        [prompt.strip() for prompt in re.split(r"\n\s*\n", form["prompt"] or "") if prompt.strip()],
        fields.whole(form["steps"], "Steps", 1, generation.MOST_STEPS),
        range(seed, seed + fields.whole(form["seeds"], "How many", 1, MOST_SEEDS)),
        **{name: fields.whole(form[name], name.title(), 1, most) for name, most in _LIMITS.items() if form[name]},
        negative_prompt=(form["negative_prompt"] or "").strip() or None,
        guidance_scale=fields.decimal(form["guidance_scale"], "Guidance scale"),
        image=form["image"] and open_image(form["image"]),
    )
    job.check()
    return job


def _generate(loader: ModelLoader, job: Job, form: dict[str, Any]) -> None:
    backends, budgets, routing = form["backends"], fields.budgets(form), fields.routing(form)
    if not backends:
        raise InputError("No backend is chosen. Pick one or more to compare with stock.")
    for name in backends:
        if settings.is_approximate(name) and routing["precision"] == "exact":
            raise InputError(f"{name} is approximate. Set the precision to Fast, or leave it out.")
    asked, min_psnr = _asked(form), fields.decimal(form["min_psnr"], "Lowest PSNR") if budgets else None
    check_request(asked.seeds, min_psnr)
    if min_psnr:
        candidates, search = patched.to_choose_from(backends, budgets if form["budget"] else None, **routing)
    else:
        candidates, search = patched.labelled(backends, budgets, **routing), None
    files = (
        [line.strip() for line in (form[name] or "").splitlines() if line.strip()]
        for name in ("transformer", "lora", "low_noise_lora")
    )
    pipe = loader.load(form["model"] or "", (form["config"] or "").strip(), job, *files)
    cards: dict[Trial, Card] = {}

    def show(result: Comparison) -> None:
        trials = result.stock, *result.rows
        cards.update({trial: card(trial, result.fps) for trial in trials if trial not in cards})
        tradeoff = tradeoff_chart(result.rows) if result.is_a_trade else None
        about = {"model": form["model"], "asked": asked, "routing": routing, "tradeoff": tradeoff}
        job.view = render("generate", result=result, cards=[cards[trial] for trial in trials], **about)

    def say(progress: generation.Progress) -> None:
        step = f", step {min(progress.step + 1, progress.steps)} of {progress.steps}" * bool(progress.steps)
        job.say(f"{progress}{step}", progress.share)

    try:
        finished = generation.compare(
            pipe, asked, candidates, search=search, min_psnr=min_psnr, wording=APP, progress=say, on_trial=show,
            tick=job.tick,
        )  # fmt: skip
    except InputError as error:
        raise InputError(str(error).replace("with --image", "as the first frame")) from None
    show(finished)


def build(runner: Runner, loader: ModelLoader) -> None:
    suggestions = loader.suggestions()
    steps = 50 if suggestions[:1] == [SMALL] else 20  # with fewer, its pictures are mostly noise
    places = "a name in the models folder" if loader.root else "a hub id, a folder or a .safetensors file"
    with gr.Row():
        with gr.Column(scale=0, min_width=330, elem_classes="side"):
            controls = Controls(runner, "generate", "Generate and compare")
            form = {
                "model": gr.Dropdown(suggestions, allow_custom_value=True, label="Model", info=f"Or type {places}."),
                "prompt": gr.Textbox(
                    label="Prompt", placeholder="For models that take one. A blank line starts another.", max_lines=6
                ),
            }
            with gr.Row():
                form["steps"], form["seed"] = fields.number("Steps", steps), fields.number("Seed", 0)
                form["seeds"] = fields.number("How many", 1)
            form["backends"] = gr.Dropdown(
                fields.usable_backends(loader.device), value=["auto"], multiselect=True, label="Compare stock with"
            )
            form |= fields.precision(several_budgets=True)
            with gr.Accordion("First frame, guidance and LoRAs", open=False):
                form["image"] = gr.File(label="First frame", height=130)
                form["negative_prompt"] = gr.Textbox(label="What to avoid", max_lines=6)
                form["guidance_scale"] = gr.Textbox(label="Guidance scale", placeholder="the model's own", max_lines=1)
                form["lora"] = gr.Textbox(label="LoRAs", info="A file on each line, or file:strength.", max_lines=6)
                form["low_noise_lora"] = gr.Textbox(
                    label="Low-noise LoRA files", info="The same, for Wan 2.2's second transformer.", max_lines=6
                )
                form["transformer"] = gr.Textbox(
                    label="Transformer file", info="fp8 or GGUF, in place of the model's own.", max_lines=2
                )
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
