"""Kernels that misbehave on purpose, and a module to patch. No real kernel does these things on a CPU."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.routing import tuner

REAL = BACKENDS["cpu"].dense


@contextmanager
def backend_as(name, dense, **changes):
    """Puts `dense` behind a backend's name, with the CPU kernel's limits."""
    with mock.patch.dict(BACKENDS, {name: replace(BACKENDS["cpu"], name=name, dense=dense, **changes)}):
        yield


@contextmanager
def racing(seconds, others=None, first=(), busy=False):
    """The autotuner checks and runs its routes as ever, with given times: by backend, or `seconds(name, probe)`."""
    run = tuner._Timing.run

    def with_given_times(timing, device):
        run(timing, device)
        for name, trial in timing.trials.items():
            backend = name.partition("/")[0]
            trial.best = seconds(name, trial.probe) if callable(seconds) else seconds.get(backend, others)
            trial.first = trial.best + dict(first).get(backend, 0)
        timing.busy = timing.unsteady = busy

    with mock.patch.object(tuner._Timing, "run", with_given_times), mock.patch.object(tuner, "_SECONDS", 0):
        yield


class Attend(torch.nn.Module):
    def forward(self, q, k, v, mask=None, **options):
        return F.scaled_dot_product_attention(q, k, v, mask, **options)


def keep(keys, *counts):
    """A [batch, 1, 1, keys] mask with tail padding."""
    return (torch.arange(keys) < torch.tensor(counts)[:, None])[:, None, None]


def rows(report):
    return [(row["backend"], row["mask"], row["count"]) for row in report.to_dict()["calls"]]
