"""Decides when a call tries to be sparse: in which steps, and how soon again after it had no structure."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..call import Call
from ..checks.guard import Declined, Measurement, check_step
from ..masks.layout import Layout
from ..routing.context import COMPILED, Context
from ..routing.offers import Route
from ..routing.policy import Candidate
from ..settings import Settings
from . import run
from .regrouping import effective_rank

_MOST_DENSE_HEADS = 2 / 3  # with more, the attempt costs more than the other heads save
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 64
_AUTOENCODERS = ("vae", "vq", "movq")
_NO_STRUCTURE = "it has too little structure to be sparse within the budget"


@dataclass
class _Backoff:
    """Of one layer's calls of one kind, in one run."""

    pause: int = 0  # how many calls the latest failure made dense
    left: int = 0

    def record(self, gained: bool) -> None:
        self.left = self.pause = 0 if gained else min(_LONGEST_PAUSE, max(_FIRST_PAUSE, 4 * self.pause))


def attend(
    candidate: Candidate, call: Call, layout: Layout, context: Context,
    kind: str, settings: Settings, dense: Route | run.Dense,
) -> tuple[Tensor, Measurement]:  # fmt: skip
    """The sparse result, with its density and error. Raises Declined where the call has to be dense."""
    assert candidate.route is not None
    check_step(context, settings)
    start, end = settings.sparse_share
    steps = context.steps or int(context.step == 0)  # the first step is the first of any number
    if context.step is not None and steps and not start - 1e-9 <= context.step / steps < end - 1e-9:
        raise Declined("outside the sparse steps")
    if context.component.startswith(_AUTOENCODERS):
        raise Declined("a VAE stays dense, as no later step would smooth its error")
    if not (blocks := run.long_blocks(call, layout)):
        raise Declined("its mask leaves no block long enough to be sparse")
    layer: object = context.layer
    if layer in ("", COMPILED):  # such calls come from many layers, so they are told apart by their structure
        layer = round(math.log2(effective_rank(call.q[blocks[0].items.start], call.k[blocks[0].items.start])))
    backoff = context.run.state(_Backoff, layer, kind, context.branch)
    if backoff.left:
        backoff.left -= 1
        raise Declined(_NO_STRUCTURE)
    result = run.run(candidate.route, call, layout, dense, settings.error_budget, candidate.densest)
    backoff.record(result.dense_share <= _MOST_DENSE_HEADS)
    if result.out is None:
        raise Declined(_NO_STRUCTURE)
    return result.out, Measurement(result.error, result.density)
