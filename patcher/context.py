"""What a host hands the router with each call: its own attention, and where in the job the call is."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .call import Call

T = TypeVar("T")
COMPILED = "a compiled layer"  # compiled graphs do not say which module a call is from


class Host(NamedTuple):
    """The caller's own attention, which is the route named "stock"."""

    run: Callable[[Call], Tensor]  # on any call, such as a slice that is being timed
    # The backend whose kernel `run` would use, "math" if it would build all scores, or None if unknown.
    kernel: Callable[[Call], str | None]
    name: str = ""  # set where `run` is not torch's, since timings against it then hold for it alone
    # The call on the arguments as they came, where reshaping them into a Call could change stock's bits.
    original: Callable[[], Tensor] | None = None

    def stock(self, call: Call) -> Tensor:
        return self.run(call) if self.original is None else self.original()


@dataclass
class Run:
    """One generation. What is learnt about a layer lasts for one run, so that the same seed repeats."""

    step: int | None = None  # from 0
    steps: int | None = None
    _states: dict[Hashable, Any] = field(default_factory=dict)

    def state(self, kind: Callable[[], T], *key: Hashable) -> T:
        """This run's `kind()` for the key, made at first use."""
        if (state := self._states.get((kind, key))) is None:
            state = self._states.setdefault((kind, key), kind())
        return state


class Context(NamedTuple):
    """Where a call is. Whatever the host cannot tell is empty or None."""

    run: Run
    component: str = ""  # such as "transformer" or "vae"
    layer: str = ""
    step: int | None = None
    steps: int | None = None
    branch: Hashable = None  # tells the prompt's pass from the negative prompt's
    # Ranges of tokens that sparse attention leaves dense, as queries and as keys. Each is read as a Python slice.
    exact_tokens: tuple[tuple[int | None, int | None], ...] = ()
    tuning: bool = False  # the call is a slice that is being timed, and its result is dropped
