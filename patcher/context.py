"""What a host hands the router with each call: its own attention, and where in the job the call is."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .call import Call

T = TypeVar("T")
TokenRanges = tuple[tuple[int | None, int | None], ...]  # each is read as a Python slice
KeyRanges = tuple[tuple[int, int], ...]  # among a model's whole sequence. A call's queries end where its keys do.


class Baseline(NamedTuple):
    """The caller's own attention, which is the route named "stock"."""

    run: Callable[[Call], Tensor]  # on any call, such as a slice that is being timed
    # The backend whose kernel `run` would use, "math" if it would build all scores, or None if unknown.
    kernel: Callable[[Call], str | None]
    name: str = ""  # set where `run` is not torch's, since timings against it then hold for it alone
    # The call on the arguments as they came, where reshaping them into a Call could change stock's bits.
    original: Callable[[], Tensor] | None = None
    exact: bool = True  # False where it is quantised, such as Sage. Its results are then checked.

    def stock(self, call: Call) -> Tensor:
        return self.run(call) if self.original is None else self.original()


@dataclass
class Run:
    """One generation. What is learnt about a layer lasts for one run, so that the same seed repeats."""

    step: int | None = None  # from 0
    steps: int | None = None
    _states: dict[Hashable, Any] = field(default_factory=dict)
    in_step: dict[Hashable, Any] = field(default_factory=dict)  # emptied at each step
    in_sparse_share: bool | None = None  # of this step, from a host that reads the share by noise level
    is_early: bool | None = None  # the same for the early steps
    is_continued: bool = False  # another sampler goes on after this one, so none of its steps is among the last
    has_bar: bool = False  # a pipeline's progress bar tells its steps and its end

    def state(self, kind: Callable[[], T], *key: Hashable) -> T:
        """This run's `kind()` for the key, made at first use."""
        if (state := self._states.get((kind, key))) is None:
            state = self._states.setdefault((kind, key), kind())
        return state

    def forget(self) -> None:
        """Drops what was learnt, and stays at its step."""
        self._states, self.in_step = {}, {}

    def move_to(self, step: int, steps: int | None = None) -> None:
        self.step, self.steps, self.in_step = step, steps or self.steps, {}


class Context(NamedTuple):
    """Where a call is. Whatever the host cannot tell is empty or None."""

    run: Run  # a new one for each call where the step is unknown
    component: str = ""  # such as "transformer" or "vae"
    layer: str = ""
    step: int | None = None
    steps: int | None = None
    branch: Hashable = None  # tells apart a layer's calls in one step, such as the prompt's and the negative prompt's
    exact_tokens: TokenRanges = ()  # sparse attention leaves them dense, as queries and as keys
    dense_keys: KeyRanges = ()  # the same for what the model marks as text or audio
    why_dense: str | None = None  # set for a model that sparse attention must leave alone
    early: bool = False  # the step is one of the first, which set the composition
    tuning: bool = False  # the call is a slice that is being timed, and its result is dropped
    signatures: list[Any] | None = None  # the router adds each call's, for `Router.remember_calls`


def is_autoencoder(component: str) -> bool:
    return bool(re.search(r"(^|_)(vae|vq|movq)", component))
