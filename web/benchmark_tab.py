"""The Benchmark tab: one attention call on every backend."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gradio as gr
import torch

from ..bench import capture, models, workloads
from ..bench.calls import Result, default_backends, measure_case
from ..bench.generation import MOST_STEPS
from ..bench.workloads import WORKLOADS, Case
from ..patcher.backends.base import dtype_name
from ..patcher.errors import InputError
from ..patcher.execution.offers import NAMES
from ..patcher.execution.stock import sdpa_kernel
from ..patcher.masks.lowering import lower
from ..patcher.route import STOCK
from ..patcher.settings import DEFAULT_ERROR_BUDGET, DEFAULT_SPARSE_SHARE
from . import fields, pictures
from .charts import sweep_chart
from .exports import exports
from .jobs import QUIET, Controls, Job, Runner
from .markup import render
from .sections import Section

_TITLES = {name: w.description for name, w in WORKLOADS.items()} | {n: m[0] for n, m in models.MODELS.items()}
_MASKS = {
    "none": "None",
    "padding": "Padding: some keys are hidden",
    "segments": "Segments: three packed samples",
    "groups": "Groups: three regional prompts",
    "bias": "Bias: added to every score",
}
_MOST_TOKENS = 2**24
_STRICT_ADVICE = re.compile(r"[^.]*\bstrict\b[^.]*\.$")  # the benchmark always is, and the page has no such switch

Pending = Callable[[], tuple[Section, Iterable[Result]]]  # makes its tensors only when its turn comes


class _Benchmark:
    def __init__(self, device: torch.device, job: Job, form: dict[str, Any]) -> None:
        self.device, self.job, self.form = device, job, form
        self.dtype = getattr(torch, form["dtype"], None)  # None leaves a capture as it is
        routing, budgets = fields.routing(form), fields.budgets(form)
        if len(budgets) > 1:
            raise InputError("Several error budgets were typed. Give one here, such as 7.5. Generate compares several.")
        self.precision, self.budget = routing["precision"], budgets[0] if budgets else None
        self.exact_share = DEFAULT_SPARSE_SHARE[0] if self.precision == "sparse" else 0.0
        self.dense_steps = routing.get("fast_steps", [None])[0]
        if "fast_steps" in routing:
            steps = fields.whole(form["steps"], "Steps in a run", 1, MOST_STEPS)
            self.exact_share = min(1, routing["fast_steps"][0] / steps)
        self.lengths: list[int] = []

    def of_case(self, case: Case, title: str, *notes: str) -> tuple[Section, Iterable[Result]]:
        if self.budget:
            # A tight budget would have a quantised call redone exactly, and its speed and error would go unseen.
            allowed = self.budget if self.precision == "sparse" else max(self.budget, DEFAULT_ERROR_BUDGET)
            case = replace(case, precision=self.precision, error_budget=allowed)
        shape = f"{_product(_shape(case))}, {dtype_name(case.call.q.dtype)}"
        section = Section(
            case.name, title, shape, pictures.of_mask(case.call), self.budget, self.exact_share, case.precision, notes
        )
        section.dense_steps = self.dense_steps
        if lower(case.call).whole and case.call.offsets is None:
            section.stock_route = f"{sdpa_kernel(case.call)}/dense"
        return section, measure_case(case, self.form["backends"] or (), tick=self.job.tick)

    def of_workload(self, name: str, workload: workloads.Workload, title: str) -> tuple[Section, Iterable[Result]]:
        notes = []
        if self.device.type == "cpu" and workload.on_cpu != workload.on_gpu:
            notes.append(f"A CPU gets a smaller shape. The model's own is {_product(workload.on_gpu)}.")
        if self.precision == "sparse":
            notes.append("These tensors are random, so sparse attention finds little to skip. Measure a capture.")
        return self.of_case(workload.case(name, self.device, self.dtype), title, *notes)

    def of_model(self, name: str) -> tuple[Section, Iterable[Result]]:
        note = "A whole model is always exact, and chooses its own backends and number format."
        return Section(name, _TITLES[name], notes=(note,)), models.measure_model(name, self.device, tick=self.job.tick)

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
            notes = [f"Left out, as too large to measure on this device: {', '.join(too_large)}."] * bool(too_large)
            if not cases:
                raise InputError(f"{notes[0]} Capture a smaller size, or measure it with `attnswitch bench FILE`.")
            for case in cases:
                yield partial(self.of_case, case, case.name, *notes * (case is cases[0]))

    def show(self, sections: list[Section], total: int) -> None:
        sweep, done = None, sum(section.finished for section in sections)
        if self.lengths:
            by_length = {n: sections[i].results if i < len(sections) else [] for i, n in enumerate(self.lengths)}
            sweep = {measure: sweep_chart(by_length, measure) for measure in ("ms", "peak_mb")}
        files = exports(sections, self.device, partial=done < total)
        self.job.view = render("benchmark", sections=sections, sweep=sweep, exports=files, done=done, total=total)

    def run(self) -> None:
        pending = list(self.pending())  # every check comes before any timing
        rows = 3 + len(self.form["backends"] or default_backends(self.device, self.precision))
        sections: list[Section] = []
        for index, make in enumerate(pending):
            self.job.say("Preparing the tensors", index / len(pending))
            section, results = make()
            sections.append(section)
            self.job.say(f"Timing {section.title}", index / len(pending))
            for result in results:
                section.results.append(replace(result, detail=_STRICT_ADVICE.sub("", result.detail)))
                self.show(sections, len(pending))
                self.job.say(f"Timing {section.title}", (index + min(1, len(section.results) / rows)) / len(pending))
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


def build(runner: Runner, device: torch.device) -> None:
    with gr.Row():
        with gr.Column(scale=0, min_width=330, elem_classes="side"):
            controls = Controls(runner, "benchmark", "Run benchmark")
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
    controls.connect(lambda job, values: _Benchmark(device, job, values).run(), form)
