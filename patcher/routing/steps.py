"""Which generation each thread is in, and at which step."""

import threading
from collections.abc import Callable

from ..context import Context, Run


class _Thread(threading.local):
    run: Run | None = None


class Steps:
    def __init__(self) -> None:
        self._thread, self._latest = _Thread(), Run()
        self.find: Callable[[Context, bool], Context] | None = None  # a host's way to find what nobody tells it

    @property
    def run(self) -> Run:
        """Threads that have begun none, such as a model's workers, follow the latest."""
        return self._thread.run or self._latest

    def start(self, step: int | None = 0, steps: int | None = None) -> Run:
        """Begins a generation in this thread. With no step, it ends one."""
        run = self._thread.run = self._latest = Run(step, steps)
        return run

    def set(self, step: int, steps: int | None = None) -> None:
        """Moves this thread's run to a step. Step 0, or an earlier step than the last, begins a new run."""
        run = self._thread.run
        if run is None or run.step is None or step == 0 or step < run.step:
            run = self.start()
        run.move_to(step, steps)

    def with_step(self, context: Context) -> Context:
        """The context with its step and its branch: which of this layer's calls in the step it is."""
        if self.find is not None:
            context = self.find(context, context.run is self._thread.run)
        run = context.run
        if run.step is None:  # nothing tells one generation from the next, so nothing may be carried over
            return context._replace(run=Run(), step=None, steps=None)
        branch, layer = context.branch, (context.component, context.layer)
        if branch is None or not context.layer:
            count = run.in_step[layer] = run.in_step.get(layer, -1) + 1
            branch = count if branch is None else (branch, count)
        return context._replace(step=run.step, steps=run.steps, branch=branch)
