"""The Benchmark tab: one attention call on every backend."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gradio as gr
import torch

from ..measure import capture
from ..measure.benchmarks import models, workloads
from ..measure.benchmarks.workloads import WORKLOADS, Case
from ..measure.calls import Measurement, default_backends, measure_case, notes_on
from ..measure.job import MOST_STEPS
from ..patcher.backends.base import dtype_name
from ..patcher.errors import InputError
from ..patcher.execution.available_routes import NAMES
from ..patcher.execution.stock import sdpa_kernel
from ..patcher.masks.lowering import lower
from ..patcher.route import STOCK
from ..patcher.settings import DEFAULT_ERROR_BUDGET, parse
from . import fields, pictures
from .charts import sweep_chart
from .exports import exports
from .markup import render
from .sections import Section
from .tasks import QUIET, Controls, Task, Worker

_TITLES = {name: w.description for name, w in WORKLOADS.items()} | {n: m[0] for n, m in models.MODELS.items()}
_MASKS = {
    "none": "None",
    "padding": "Padding: some keys are hidden",
    "segments": "Segments: three packed samples",
    "groups": "Groups: three regional prompts",
    "bias": "Bias: added to every score",
}
_MOST_TOKENS = 2**24

Pending = Callable[[], tuple[Section, Iterable[Measurement]]]  # makes its tensors only when its turn comes


class _Benchmark:
    def __init__(self, device: torch.device, task: Task, form: dict[str, Any]) -> None:
        self.device, self.task, self.form = device, task, form
        self.dtype = getattr(torch, form["dtype"], None)  # None leaves a capture as it is
        options, budgets = fields.options(form), fields.budgets(form)
        if len(budgets) > 1:
            raise InputError("Several error budgets were typed. Give one here, such as 7.5. Generate compares several.")
        self.settings = parse(["auto"], error_budget=budgets[0] if budgets else None, **options)
        dense = options.get("exact_steps", 0) + options.get("exact_last_steps", 0)
        self.dense_share = dense and min(1, dense / fields.whole(form["steps"], "Steps in a run", 1, MOST_STEPS))
        self.lengths: list[int] = []

    def of_case(
        self, case: Case, title: str, *notes: str, is_random: bool = False
    ) -> tuple[Section, Iterable[Measurement]]:
        if (asked := self.settings).fast:
            # A tight budget would have a quantised call redone exactly, and its speed and error would go unseen.
            allowed = asked.error_budget if asked.sparse else max(asked.error_budget, DEFAULT_ERROR_BUDGET)
            case = replace(case, precision=asked.precision, error_budget=allowed)
        section = Section(
            name=case.name,
            title=title,
            shape=f"{_product(_shape(case))}, {dtype_name(case.call.q.dtype)}",
            mask=pictures.of_mask(case.call),
            settings=asked if asked.fast else parse(["auto"], case.precision),
            dense_share=self.dense_share,
            notes=(*notes, *notes_on(case, is_random)),
        )
        if lower(case.call).whole and case.call.offsets is None:
            section.stock_route = f"{sdpa_kernel(case.call)}/dense"
        return section, measure_case(case, self.form["backends"] or (), tick=self.task.tick)

    def of_workload(self, name: str, workload: workloads.Workload, title: str) -> tuple[Section, Iterable[Measurement]]:
        notes = []
        if self.device.type == "cpu" and workload.on_cpu != workload.on_gpu:
            notes.append(f"A CPU gets a smaller shape. The model's own is {_product(workload.on_gpu)}.")
        return self.of_case(workload.case(name, self.device, self.dtype), title, *notes, is_random=True)

    def of_model(self, name: str) -> tuple[Section, Iterable[Measurement]]:
        note = "A whole model is always exact, and chooses its own backends and number format."
        return Section(name, _TITLES[name], notes=(note,)), models.measure_model(name, self.device, tick=self.task.tick)

    def typed(self, name: str, title: str, queries: int, keys: int) -> Pending:
        form = self.form
        batch, heads = (fields.whole(form[part], part.title(), 1, 2**20) for part in ("batch", "heads"))
        shape = batch, heads, queries, keys, fields.whole(form["size"], "Head size", 1, 4096)
        workload = workloads.custom(shape, form["mask"], form["live"] / 100)
        dtype = self.dtype or workloads.default_dtype(self.device)
        workloads.check_affordable(shape, form["mask"] not in ("none", "padding"), dtype, self.device)
        return partial(self.of_workload, name, workload, title)

    def pending(self) -> Iterator[Pending]:
        form = self.form
        if form["source"] == "Workloads":
            if not form["workloads"]:
                raise InputError("No workload is chosen. Pick one or more from the list.")
            for name in form["workloads"]:
                if name in WORKLOADS:
                    yield partial(self.of_workload, name, WORKLOADS[name], _TITLES[name])
                else:
                    yield partial(self.of_model, name)
        elif form["source"] == "Shape":
            queries, keys = (fields.whole(form[part], part.title(), 1, _MOST_TOKENS) for part in ("queries", "keys"))
            yield self.typed("shape", "Your shape", queries, keys)
        elif form["source"] == "Sweep":
            first = fields.whole(form["shortest"], "Shortest", 16, _MOST_TOKENS // 2)
            last = fields.whole(form["longest"], "Longest", first + 1, _MOST_TOKENS)
            self.lengths = [*(first << n for n in range(24) if first << n < last), last]
            for tokens in self.lengths:
                yield self.typed(f"{tokens} tokens", f"{tokens:,} tokens", tokens, tokens)
        elif not form["capture"]:
            raise InputError(f"No capture is uploaded. {capture.HOW_TO_MAKE}")
        else:
            cases, too_large = [], []
            for case in capture.load(form["capture"], self.device, self.dtype):
                try:
                    workloads.check_affordable(_shape(case), False, case.call.q.dtype, self.device)
                    cases.append(case)
                except InputError:
                    too_large.append(f"{case.name} ({_product(_shape(case))})")
            left_out = f"Left out, as too large to measure on this device: {', '.join(too_large)}."
            if not cases:
                raise InputError(f"{left_out} Capture a smaller size, or measure it with `attnswitch bench FILE`.")
            for case in cases:
                yield partial(self.of_case, case, case.name, *([left_out] if too_large and case is cases[0] else []))

    def show(self, sections: list[Section], total: int) -> None:
        sweep, done = None, sum(section.finished for section in sections)
        if self.lengths:
            by_length = {n: sections[i].results if i < len(sections) else [] for i, n in enumerate(self.lengths)}
            sweep = {measure: sweep_chart(by_length, measure) for measure in ("ms", "peak_mb")}
        files = exports(sections, self.device, partial=done < total)
        self.task.view = render("benchmark", sections=sections, sweep=sweep, exports=files, done=done, total=total)

    def run(self) -> None:
        pending = list(self.pending())  # every check comes before any timing
        rows = 3 + len(self.form["backends"] or default_backends(self.device, self.settings.precision))
        sections: list[Section] = []
        for index, make in enumerate(pending):
            self.task.say("Preparing the tensors", index / len(pending))
            section, results = make()
            sections.append(section)
            self.task.say(f"Timing {section.title}", index / len(pending))
            for result in results:
                section.results.append(result)
                self.show(sections, len(pending))
                self.task.say(f"Timing {section.title}", (index + min(1, len(section.results) / rows)) / len(pending))
            section.finished = True
            self.show(sections, len(pending))


def _shape(case: Case) -> workloads.Shape:
    batch, heads, queries, size = case.call.q.shape
    return batch, heads, queries, case.call.k.shape[2], size


def _product(shape: workloads.Shape) -> str:
    return " × ".join(map(str, shape))


def _source_fields(device: torch.device) -> dict[str, Any]:
    tokens = 2048 if device.type == "cpu" else 16384
    form = {
        "source": gr.Radio(
            ["Workloads", "Shape", "Sweep", "Capture"], value="Workloads", label="Measure", elem_id="source"
        )
    }
    with gr.Column() as named:
        choices = [(title, name) for name, title in _TITLES.items()]
        form["workloads"] = gr.Dropdown(
            choices, value=["flux-regional", "pixart"], multiselect=True, label="Calls shaped like"
        )
    with gr.Row(visible=False) as lengths:
        form["queries"], form["keys"] = fields.number("Queries", tokens), fields.number("Keys", tokens)
    with gr.Row(visible=False) as span:
        form["shortest"], form["longest"] = fields.number("Shortest", tokens // 8), fields.number("Longest", 2 * tokens)
    with gr.Column(visible=False) as typed:
        with gr.Row():
            for name, label, value in (("batch", "Batch", 1), ("heads", "Heads", 4), ("size", "Head size", 64)):
                form[name] = fields.number(label, value)
        form["mask"] = gr.Dropdown([(text, name) for name, text in _MASKS.items()], value="padding", label="Mask")
        form["live"] = gr.Slider(1, 100, 50, step=1, label="Keys kept, %")
    with gr.Column(visible=False) as uploaded:
        form["capture"] = gr.File(label="Capture", height=130)
        gr.Markdown(capture.HOW_TO_MAKE, elem_classes="hint")
    shown = {
        named: ["Workloads"],
        lengths: ["Shape"],
        span: ["Sweep"],
        typed: ["Shape", "Sweep"],
        uploaded: ["Capture"],
    }
    form["source"].change(
        lambda source: [gr.update(visible=source in sources) for sources in shown.values()],
        form["source"],
        list(shown),
        **QUIET,
    )
    form["mask"].change(lambda mask: gr.update(visible=mask == "padding"), form["mask"], form["live"], **QUIET)
    return form


def build(worker: Worker, device: torch.device) -> None:
    with gr.Row():
        with gr.Column(scale=0, min_width=330, elem_classes="side"):
            controls = Controls(worker, "benchmark", "Run benchmark")
            form = _source_fields(device) | fields.precision()
            with gr.Accordion("Backends and number format", open=False):
                form["backends"] = gr.Dropdown(
                    ["auto", *(name for name in NAMES if name != STOCK)],
                    multiselect=True,
                    label="Only these backends",
                    info="Leave empty for all that are made for this device.",
                )
                form["dtype"] = gr.Dropdown(
                    ["automatic", "float32", "float16", "bfloat16"],
                    label="Number format",
                    info=f"Automatic is {dtype_name(workloads.default_dtype(device))}, or a capture's own.",
                )
        with gr.Column(min_width=560):
            controls.results(render("welcome", tab="benchmark"))
    controls.connect(lambda task, values: _Benchmark(device, task, values).run(), form)
