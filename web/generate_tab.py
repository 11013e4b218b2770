"""The Generate tab: a real model's job, on stock attention and on the chosen settings."""

import json
import re
from functools import partial
from typing import Any, NamedTuple

import gradio as gr

from ..measure import media, schedulers
from ..measure.candidates import Candidates, comfyui_nodes, plan_file_name, python_line, settings_to_try
from ..measure.heat_map import heat_map
from ..measure.job import MOST_STEPS, Job, compare_job
from ..measure.loading import Parts
from ..measure.results import Comparison
from ..measure.runner import MOST_SEEDS, Progress, check_request
from ..measure.tradeoff import tradeoff_chart
from ..measure.trials import Picture, Trial
from ..measure.user_files import open_image
from ..patcher import settings
from ..patcher.errors import InputError
from . import fields, pictures
from .markup import data_url, render
from .model_loader import SMALL, ModelLoader
from .tasks import Controls, Task, Worker

_LIMITS = {"width": 4096, "height": 4096, "frames": 513}
_MOST_PICTURES = 8  # for each setting. They travel inside the page.


class GalleryItem(NamedTuple):
    """One setting's result for one seed and prompt."""

    trial: Trial
    picture: pictures.Encoded
    difference: pictures.Encoded | None  # None where there is none
    levels: float  # of 255, that the difference's white stands for
    audio: str | None


class Details(NamedTuple):
    """What ran with one setting, and how to keep it."""

    trial: Trial
    heat_map: str | None
    plan: str
    plan_file: str
    python: str
    comfyui: str


def _tile(result: Comparison, trial: Trial, picture: Picture) -> GalleryItem:
    preview = trial.previews[picture]
    return GalleryItem(
        trial=trial,
        picture=pictures.of_pixels(preview.pixels, result.fps),
        difference=None if (heat := media.heat(preview)) is None else pictures.of_pixels(heat, result.fps),
        levels=255 * preview.quality.largest_difference,
        audio=None if preview.audio is None else data_url(media.wav(preview.audio, result.sample_rate), "audio/wav"),
    )


def _details(trial: Trial) -> Details:
    assert trial.settings and trial.report
    return Details(
        trial=trial,
        heat_map=pictures.png(heat_map(trial.report.layers, trial.error_budget)) if trial.report.layers else None,
        plan=json.dumps(trial.plan.to_dict(), indent=1) if trial.plan else "",
        plan_file=plan_file_name(trial.label),
        python=python_line(trial.settings),
        comfyui=comfyui_nodes(trial.settings),
    )


class View:
    """Draws a comparison as it grows. Each picture is encoded once."""

    def __init__(self, model: str, steps: int) -> None:
        self._model, self._steps = model, steps
        self._tiles: dict[tuple[Trial, Picture], GalleryItem] = {}

    def html(self, result: Comparison) -> str:
        groups: dict[Picture, list[GalleryItem]] = {}
        for picture in result.pictures[: _MOST_PICTURES if result.finished else 1]:
            for trial in (trial for trial in (result.stock, *result.rows) if picture in trial.previews):
                if (trial, picture) not in self._tiles:
                    self._tiles[trial, picture] = _tile(result, trial, picture)
                groups.setdefault(picture, []).append(self._tiles[trial, picture])
        return render(
            "generate",
            result=result,
            model=self._model,
            steps=self._steps,
            groups=groups,
            details={trial: _details(trial) for trial in result.rows},
            tradeoff=tradeoff_chart(result.rows, result.winner) if result.is_a_trade else None,
        )


def _job(form: dict[str, Any]) -> Job:
    seed = fields.whole(form["seed"], "Seed", 0, 2**53 - 1)  # the largest that a browser holds exactly
    job = Job(
        prompts=[prompt.strip() for prompt in re.split(r"\n\s*\n", form["prompt"] or "") if prompt.strip()],
        steps=fields.whole(form["steps"], "Steps", 1, MOST_STEPS),
        seeds=range(seed, seed + fields.whole(form["seeds"], "How many", 1, MOST_SEEDS)),
        **{name: fields.whole(form[name], name.title(), 1, most) for name, most in _LIMITS.items() if form[name]},
        negative_prompt=(form["negative_prompt"] or "").strip() or None,
        guidance_scale=fields.decimal(form["guidance_scale"], "Guidance scale"),
        image=form["image"] and open_image(form["image"]),
        wording=fields.WORDING,
    )
    job.check()
    return job


def _parts(form: dict[str, Any]) -> Parts:
    def lines(name: str) -> tuple[str, ...]:
        return tuple(line.strip() for line in (form[name] or "").splitlines() if line.strip())

    return Parts(
        config=form["config"],
        transformers=lines("transformer"),
        loras=lines("lora"),
        low_noise_loras=lines("low_noise_lora"),
        scheduler=form["scheduler"] or None,
        shift=fields.decimal(form["shift"], "Shift"),
        from_picture=bool(form["image"]),
    )


def _candidates(form: dict[str, Any], min_psnr: float | None) -> Candidates:
    if not form["backends"]:
        raise InputError("No backend is chosen. Pick one or more to compare with stock.")
    for name in form["backends"]:
        if settings.is_approximate(name) and form["precision"] == "exact":
            raise InputError(f"{name} is approximate. Set the precision to Fast, or leave it out.")
    return settings_to_try(
        form["backends"],
        fields.budgets(form) or None,
        search=bool(min_psnr),
        dense_first_step=form["dense_first_step"],
        **fields.options(form),
    )


def _generate(loader: ModelLoader, task: Task, form: dict[str, Any]) -> None:
    min_psnr = None if form["precision"] == "exact" else fields.decimal(form["min_psnr"], "Lowest PSNR")
    candidates, job = _candidates(form, min_psnr), _job(form)
    check_request(job.seeds, min_psnr)
    (pipe, notes), view = loader.load(form["model"] or "", _parts(form), task), View(form["model"], job.steps)

    def show(result: Comparison) -> None:
        result.notes += [note for note in notes if note not in result.notes]
        task.view = view.html(result)

    def say(progress: Progress) -> None:
        step = f", step {min(progress.step + 1, progress.steps)} of {progress.steps}" if progress.steps else ""
        task.say(f"{progress}{step}", progress.share)

    show(compare_job(pipe, job, candidates, min_psnr=min_psnr, progress=say, on_trial=show))


def build(worker: Worker, loader: ModelLoader) -> None:
    suggestions = loader.suggestions()
    steps = 50 if suggestions[:1] == [SMALL] else 20  # with fewer, its pictures are mostly noise
    places = "a name in the models folder" if loader.root else "a hub id, a folder or a .safetensors file"
    with gr.Row():
        with gr.Column(scale=0, min_width=330, elem_classes="side"):
            controls = Controls(worker, "generate", "Generate and compare")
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
            form |= fields.precision(for_a_job=True)
            with gr.Accordion("First frame, guidance and LoRAs", open=False):
                form["image"] = gr.File(label="First frame", height=130)
                form["negative_prompt"] = gr.Textbox(label="What to avoid", max_lines=6)
                form["guidance_scale"] = gr.Textbox(label="Guidance scale", placeholder="the model's own", max_lines=1)
                with gr.Row():
                    samplers = [("the model's own", ""), *((name, name) for name in schedulers.NAMES)]
                    form["scheduler"] = gr.Dropdown(samplers, value="", label="Scheduler", min_width=120)
                    form["shift"] = fields.text("Shift", "the model's own")
                form["lora"] = gr.Textbox(label="LoRAs", info="A file on each line, or file:strength.", max_lines=6)
                form["low_noise_lora"] = gr.Textbox(
                    label="Low-noise LoRA files", info="The same, for Wan 2.2's second transformer.", max_lines=6
                )
                form["transformer"] = gr.Textbox(
                    label="Transformer file", info="fp8, int8 or GGUF, in place of the model's own.", max_lines=2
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
