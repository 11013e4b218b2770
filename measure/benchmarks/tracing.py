"""Runs the real GPU path on tensors that hold no data, and lists what it would ask of the card."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...patcher import device as devices
from ...patcher import torch_private
from ...patcher.checks import self_test
from ...patcher.errors import InputError
from ...patcher.hosts.swapping import Slot, swapped

_READ_IN_PART = ("index", "index_select", "gather", "searchsorted")  # they read of a source only what they return
_WRITTEN_IN_PART = ("scatter_",)
# The most that a Triton kernel reads or writes of a tensor, as a share of it. Keys in int8 fill half their room.
_SHARES = {
    "survey": dict.fromkeys("qkv", 1 / 32),
    "score": {"q": 1 / 4, "packed_k": 1 / 64, "scales": 1 / 32},
    "probe": {"q": 1 / 32},
    "attend_rows": {"q": 1 / 32},
    "fit": dict.fromkeys(("q", "out"), 1 / 16),
}
_INT8_KEYS = {"packed_k": 1 / 2}


class Launch(NamedTuple):
    name: str
    bytes: int  # of each tensor that it is given or makes, once
    shapes: dict[str, torch.Size]  # of a Triton kernel's tensors, or of q, k and v
    options: dict[str, Any]
    after_wait: bool = False  # the host has just waited for the card


@dataclass
class Trace:
    launches: list[Launch] = field(default_factory=list)
    waits: int = 0
    peak: int = 0  # bytes, beyond those held at the start
    _held: dict[int, int] = field(default_factory=dict)
    _has_waited: bool = False

    def add(self, launch: Launch) -> None:
        self.launches.append(launch._replace(after_wait=self._has_waited))
        self._has_waited = False

    def wait(self) -> None:
        self.waits, self._has_waited = self.waits + 1, True

    def hold(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._held:
            self._held[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._held.pop, id(storage))
            self.peak = max(self.peak, sum(self._held.values()))


def _tensors(*values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    torch_private.tree_map_only(Tensor, found.append, values)
    return found


def _bytes(tensors: list[Tensor]) -> int:
    """An axis that is only expanded is read once."""
    return sum(x[tuple(slice(None) if step else slice(1) for step in x.stride())].nbytes for x in tensors)


class _Operations(torch_private.DispatchMode):  # type: ignore[name-defined]
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        inputs, outputs = _tensors(args, kwargs), _tensors(result)
        if operator.is_view or name == "_unsafe_view":
            return result
        for made in (x for x in outputs if not any(x is given for given in inputs)):
            self.trace.hold(made)
        if "empty" not in name:
            if name in _READ_IN_PART:
                inputs = [*inputs[1:], *outputs]
            elif name in _WRITTEN_IN_PART:
                inputs, outputs = inputs[1:], inputs[-1:]
            shapes = dict(zip("qkv", (x.shape for x in inputs), strict=False)) if "attention" in name else {}
            self.trace.add(Launch(name, _bytes(inputs + outputs), shapes, {}))
        return result


@contextlib.contextmanager
def fake_rtx_4090() -> Iterator[None]:
    """The meta device is an RTX 4090 whose kernels have passed their self-tests."""
    if not find_spec("triton"):
        raise InputError("This workload follows the Triton kernels' launches. Install Triton: `pip install triton`.")
    card = replace(devices.EXAMPLES["RTX 4090 (Ada)"], libraries=(("triton", "3.7"),))

    def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *_: Any, **options: Any) -> Tensor:
        return torch_private.efficient_attention(q, k, v, bias, False, scale=options.get("scale"))[0]

    slots = [
        Slot(devices, "describe", lambda _: card),
        Slot(self_test, "result_of", lambda name, _: self_test.SelfTestResult(name, "working")),
        Slot(torch_private, "sdpa", fused),
        Slot(torch_private, "unrecorded", contextlib.nullcontext),
    ]
    with swapped(slots):
        yield


@contextlib.contextmanager
def tracing(last_column: float = 0.01) -> Iterator[Trace]:
    """The host finds 0.01 in each number that it waits for, such as an error, but for a table's `last_column`."""
    from triton import JITFunction

    trace = Trace()

    def launch(kernel: Any, *arguments: Any, **options: Any) -> None:
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        shapes = {name: x.shape for name, x in tensors.items()}
        numbers = {name: x for name, x in given.items() if not isinstance(x, Tensor)}
        shares = _INT8_KEYS | _SHARES.get(kernel.__name__, {})
        if kernel.__name__ == "join_splits":  # it writes only the rows that it joins
            shares["out"] = numbers["sampled"] / shapes["out"][1]
        moved = sum(x.nbytes * shares.get(name, 1) for name, x in tensors.items())
        trace.add(Launch(kernel.__name__, int(moved), shapes, numbers))

    def wait(tensor: Tensor) -> Any:
        trace.wait()
        with torch_private.without_dispatch_modes():
            found = torch.full(tensor.shape, 0.01, device="cpu")
            if found.ndim == 2:
                found[:, -1] = last_column
            return real_tolist(found)

    real_tolist = Tensor.tolist  # any other way to read a meta tensor raises, so no wait goes uncounted
    with swapped([Slot(JITFunction, "run", launch), Slot(Tensor, "tolist", wait)]), _Operations(trace):
        yield trace
