"""The densities that a trained model's calls take in a run of four steps. Estimates for a GPU rest on them."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import torch

from ...patcher.backends import BACKENDS
from ...patcher.backends.stages import Heads
from ...patcher.call import Call
from ...patcher.device import describe
from ...patcher.errors import BackendUnavailable
from ...patcher.execution.call_keys import spec_of
from ...patcher.execution.stock import run_sdpa
from ...patcher.execution.strategies import WORKSPACE_BYTES
from ...patcher.masks.layout import NONE
from ...patcher.routing.policy import DENSEST
from ...patcher.settings import DEFAULT_SPARSE_BUDGET
from ...patcher.sparse import chunk_attention
from ...patcher.sparse.route import EARLY_BUDGET, SparseRoute, routes_for
from ...patcher.sparse.thresholds import Goal, History

DEFAULT, EQUAL_ERROR = "default", "equal error"
CORE_NODE_ERROR = 0.12  # the mean over V-JEPA 2's heads, of the kernel in ComfyUI's own node at its default density
BUDGETS = {DEFAULT: DEFAULT_SPARSE_BUDGET, EQUAL_ERROR: 0.18}


class StepDensity(NamedTuple):
    density: float  # as a report gives it: with the pooled keys and the redone rows, and a dense head as 1
    redone: float  # the share of the rows that were computed again exactly
    redone_heads: float  # the share of the heads that had any such row


# From `attnswitch bench sparse-steps`, which also checks them. They are on record so that counting needs no download.
RECORDED = {
    DEFAULT: (
        StepDensity(0.258, 0.0121, 0.94),
        StepDensity(0.156, 0.0058, 0.92),
        StepDensity(0.147, 0.0113, 0.90),
        StepDensity(0.146, 0.0073, 0.92),
    ),
    EQUAL_ERROR: (
        StepDensity(0.166, 0.0171, 0.94),
        StepDensity(0.103, 0.0044, 0.85),
        StepDensity(0.099, 0.0070, 0.90),
        StepDensity(0.095, 0.0049, 0.88),
    ),
}


def own_route(call: Call) -> SparseRoute:
    """On our Triton kernels where they run, and else in torch."""
    own = sorted((b for b in BACKENDS.values() if b.automatic and not b.sparse), key=lambda b: b.stages is None)
    for backend in own:
        for route in routes_for(backend, describe(call.q.device), spec_of(call, NONE), 1.0)[0]:
            return route
    raise BackendUnavailable("No backend here runs sparse attention.")


@torch.no_grad()
def measure(calls: Sequence[Call], budget: float) -> Iterator[tuple[StepDensity, float]]:
    """Each of four steps on the same calls, with its heads' mean error."""
    stages, histories, exact = own_route(calls[0]).stages(), [History() for _ in calls], [run_sdpa(c)[0] for c in calls]
    for share in (EARLY_BUDGET, 1, 1, 1):
        found = []
        for call, history, right in zip(calls, histories, exact, strict=True):
            heads = Heads(call.q[0], call.k[0], call.v[0], torch.empty_like(right), scale=call.options.scale)
            job = chunk_attention.HeadChunk(
                stages, heads, (None, None), Goal(share * budget, DENSEST), history=history, workspace=WORKSPACE_BYTES
            )
            for outcome, out, expected in zip(chunk_attention.run(job), heads.out, right, strict=True):
                error = float((out.float() - expected).norm() / expected.float().norm())
                found.append(
                    (error, outcome.density, outcome.redone, outcome.redone > 0)
                    if outcome.error <= budget
                    else (0, 1, 0, 0)
                )
        error, *means = map(fmean, zip(*found, strict=True))
        yield StepDensity(*means), error
