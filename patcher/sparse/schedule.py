"""Decides when a call tries to be sparse: in which steps, and how soon again after it had no structure."""

import math
import re
from dataclasses import dataclass

from torch import Tensor

from ..call import Call
from ..checks.guard import Declined, Measurement, check_step
from ..context import COMPILED, Context
from ..execution.offers import Route
from ..masks.layout import Layout
from ..routing.policy import Candidate
from ..settings import Settings
from . import run
from .regrouping import effective_rank

_MOST_DENSE_HEADS = 2 / 3  # with more, the attempt costs more than the other heads save
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 64
NO_STRUCTURE = "it has too little structure to be sparse within the budget"


@dataclass
class _Backoff:
    """Keeps a layer's calls dense for a while after an attempt that gained nothing, and longer after each."""

    pause: int = 0  # how many calls the latest failure made dense
    left: int = 0

    def record(self, gained: bool) -> None:
        self.left = self.pause = 0 if gained else min(_LONGEST_PAUSE, max(_FIRST_PAUSE, 4 * self.pause))


def is_autoencoder(component: str) -> bool:
    return bool(re.search(r"(^|_)(vae|vq|movq)", component))


def _check_share(context: Context, settings: Settings) -> None:
    """Raises Declined outside `sparse_share`."""
    start, end = settings.sparse_share
    if context.step is not None and context.steps:
        if not start - 1e-9 <= context.step / context.steps < end - 1e-9:
            raise Declined("outside the sparse steps")
    elif context.step == 0 and not start <= 0 < end:
        raise Declined("the number of steps is unknown, so only the first is left dense")


def attend(
    candidate: Candidate, call: Call, layout: Layout, context: Context,
    kind: str, settings: Settings, dense: Route | run.Dense,
) -> tuple[Tensor, Measurement]:  # fmt: skip
    """Returns the sparse result, with its density and error. Raises Declined where the call has to be dense."""
    assert candidate.route is not None
    if is_autoencoder(context.component):
        raise Declined("a VAE stays dense, as no later step would smooth its error")
    check_step(context, settings)
    _check_share(context, settings)
    if not (blocks := run.long_blocks(call, layout)):
        raise Declined("its mask leaves no block long enough to be sparse")
    layer: object = context.layer
    if layer in ("", COMPILED):  # such calls come from many layers, so they are told apart by their structure
        layer = round(math.log2(effective_rank(call.q[blocks[0].items.start], call.k[blocks[0].items.start])))
    backoff = context.run.state(_Backoff, layer, kind, context.branch)
    if backoff.left:
        backoff.left -= 1
        raise Declined(NO_STRUCTURE)
    result = run.run(candidate.route, call, layout, dense, settings.error_budget, candidate.densest)
    backoff.record(result.dense_share <= _MOST_DENSE_HEADS)
    if result.out is None:
        raise Declined(NO_STRUCTURE)
    return result.out, Measurement(result.error, result.density)
