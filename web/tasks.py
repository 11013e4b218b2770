"""Runs one job at a time, and streams each one's progress to the browser tab that asked for it."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import gradio as gr
import torch

from ..measure.meters import Cancelled
from ..patcher.errors import AttnSwitchError, first_line, is_out_of_memory, must_propagate
from .markup import render

_POLL_SECONDS = 0.25  # seldom enough to leave the timings alone


class Status(NamedTuple):
    state: str  # "waiting", "running", "done", "cancelled" or "failed"
    text: str
    share: float | None = None


class Task:
    """The worker writes `status` and `view`, and the page reads them."""

    def __init__(self) -> None:
        self.status = Status("waiting", "Waiting for another job. One runs at a time, to keep timings honest.")
        self.view: str | None = None  # until it is set, the page keeps the previous job's results
        self.stop = threading.Event()

    def tick(self) -> None:
        if self.stop.is_set():
            raise Cancelled

    def say(self, text: str, share: float | None = None) -> None:
        self.tick()
        self.status = Status("running", text, share)


Work = Callable[[Task], None]
_STARTING = Status("running", "Starting")
_CANCELLED = Status("cancelled", "Cancelled.")


def _explain(error: Exception) -> str:
    if isinstance(error, AttnSwitchError):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Close other programs, or ask for a smaller size."
    logging.getLogger("attnswitch").error("A job failed", exc_info=error)
    if must_propagate(error):
        return f"{first_line(error)}. The GPU cannot be used again by this process, so restart the app."
    return f"{first_line(error)}. The terminal that started the app has the details."


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "attnswitch-job")
        self._tasks: dict[Task, tuple[str | None, str]] = {}  # each one's browser tab and part of the page

    def submit(self, work: Work, session: str | None, part: str) -> tuple[Task, "Future[None]"]:
        task = Task()
        self._tasks[task] = session, part
        future = self._thread.submit(self._run, work, task)
        future.add_done_callback(lambda _: self._tasks.pop(task))
        return task, future

    def _run(self, work: Work, task: Task) -> None:
        start = time.perf_counter()
        try:
            task.say(_STARTING.text)
            work(task)
            task.status = Status("done", f"Finished in {time.perf_counter() - start:.1f} s.")
        except Cancelled:
            task.status = Status("cancelled", "Cancelled. The results below are partial.") if task.view else _CANCELLED
        except Exception as error:
            task.status = Status("failed", _explain(error))
        gc.collect()  # a traceback's frames hold tensors
        torch.cuda.empty_cache()

    def cancel(self, session: str | None, part: str | None = None) -> None:
        for task, owner in list(self._tasks.items()):
            if owner[0] == session and part in (None, owner[1]):
                task.stop.set()

    def close(self) -> None:
        for task in list(self._tasks):
            task.stop.set()
        self._thread.shutdown(cancel_futures=True)

    async def follow(self, work: Work, session: str | None, part: str) -> AsyncIterator[tuple[Status, str | None]]:
        task, future = self.submit(work, session, part)
        shown = None
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                if future.done() or (task.stop.is_set() and future.cancel()):
                    break
                stopping = Status("running", "Stopping after the current step")
                if (now := (stopping if task.stop.is_set() else task.status, task.view)) != shown:
                    yield (shown := now)
            yield _CANCELLED if future.cancelled() else task.status, task.view
        finally:
            task.stop.set()  # nobody is left to look


class Controls:
    """A job's two buttons, laid out where this is made."""

    def __init__(self, worker: Worker, part: str, label: str) -> None:
        self.worker, self.part = worker, part
        with gr.Row(elem_classes="actions"):
            self.start = gr.Button(label, variant="primary", scale=2, min_width=150)
            self.cancel = gr.Button("Cancel", interactive=False, scale=1, min_width=90)

    def results(self, placeholder: str) -> None:
        self.status = gr.HTML(elem_id=f"{self.part}-status", elem_classes="status-line", apply_default_css=False)
        self.view = gr.HTML(placeholder, elem_id=f"{self.part}-results", apply_default_css=False)

    def connect(self, work: Callable[[Task, Any], None], fields: dict[str, Any], also: Sequence[Any] = ()) -> None:
        """`work` gets the job, and the values of `fields` by the same names. `also` are further triggers."""

        def buttons(busy: bool = False) -> tuple[Any, Any]:
            return gr.update(interactive=not busy), gr.update(interactive=busy)

        async def run(request: gr.Request, *values: Any) -> AsyncIterator[tuple[Any, ...]]:
            form, shown = dict(zip(fields, values, strict=True)), None
            yield render("status", status=_STARTING), gr.skip(), *buttons(busy=True)
            async for status, view in self.worker.follow(
                lambda task: work(task, form), request.session_hash, self.part
            ):
                yield render("status", status=status), gr.skip() if view == shown else view, gr.skip(), gr.skip()
                shown = view

        def cancel(request: gr.Request) -> None:
            self.worker.cancel(request.session_hash, self.part)

        self.cancel.click(cancel, **QUIET)
        outputs = [self.status, self.view, self.start, self.cancel]
        running = gr.on([self.start.click, *also], run, list(fields.values()), outputs, **QUIET)
        # Only afterwards: Gradio drops a click while the last one's event is open, and a failed event gets here too.
        running.then(buttons, None, outputs[2:], **QUIET)


# The Worker does the queueing, and the status line shows the progress.
QUIET: dict[str, Any] = {"concurrency_limit": None, "show_progress": "hidden", "api_visibility": "private"}
