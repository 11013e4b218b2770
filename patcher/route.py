"""What the router chooses among. Stock, a kernel and sparse attention are all routes."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from .call import Call
from .device import Device

if TYPE_CHECKING:
    from .context import Context
    from .masks.layout import Layout

STOCK = "stock"
DOWNCAST = "downcast"  # any exact backend, given a float32 call in half precision
SPARSE = "sparse"


class RouteOutput(NamedTuple):
    """A route's output. Each list has an entry for each head of each batch item, item by item."""

    out: Tensor
    # From a route that knows on which rows it errs, and has measured those. A head that it left unwritten, or that is
    # not finite, has an infinite error. The next route of the chain redoes each head that is over the budget.
    errors: list[float] | None = None
    densities: list[float] | None = None  # the share of its live scores that were computed


class Route(Protocol):
    @property
    def name(self) -> str:
        """As plans and reports spell it, such as "flash/split"."""

    @property
    def family(self) -> str:
        """The name by which a user asks for it."""

    @property
    def exact(self) -> bool:
        """Whether it is held to rounding, and not to the error budget."""

    def takes(self, call: Call, layout: "Layout", device: Device) -> bool:
        """Whether it would run its own kernel on any block of this call."""

    def __call__(self, call: Call, layout: "Layout", context: "Context") -> RouteOutput:
        """Its output is in q's dtype, and laid out as `call.by_token` says or else as q is."""


def is_sparse(name: str) -> bool:
    return SPARSE in name.split("/")
