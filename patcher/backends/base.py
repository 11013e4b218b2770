"""What a backend is: its limits as data, its reasons for refusing a call, and its kernels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from packaging.version import Version
from torch import Tensor

from ..call import Call, Options
from ..device import Device
from ..masks.block_lists import BlockLists
from ..masks.layout import Layout
from .stages import Stages

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32, torch.float64)
CUDA_GRID = 65535  # the length of a launch grid's second and third axes
INT32_MAX = 2**31 - 1


class CallSpec(NamedTuple):
    """A call, described without its tensors, as the kernel would get it."""

    dtype: torch.dtype = torch.float16
    head_dim: int = 64
    value_dim: int = 64
    queries: int = 4096  # of the whole call; blocks of it can be of any size from 1 up
    keys: int = 4096
    form: str = "none"
    strategy: str = "dense"  # "dense", "trim" and "split" use Backend.dense; "varlen" and "fused" their namesakes
    bias: bool = False
    causal: bool = False
    window: bool = False
    softcap: bool = False
    dropout: bool = False
    grad: bool = False
    bias_grad: bool = False
    deterministic: bool = False
    exact_only: bool = False
    block_sparse: bool = False  # the mask can also run as block lists, by the strategies "gather" and "blocks"


class Packing(NamedTuple):
    """Cumulative int32 offsets on the call's device. No sequence is empty."""

    cu_q: Tensor
    cu_k: Tensor
    lengths_q: tuple[int, ...]
    lengths_k: tuple[int, ...]
    max_q: int
    max_k: int


# (q, k, v, bias, options) -> output, all [batch, heads, tokens, size]; none is empty. The launcher sees to it
# that last strides are 1, rows start on 16 bytes on a GPU, head sizes are multiples of `head_multiple`,
# k and v have q's heads unless "gqa", and batch, heads and offsets are within the limits below. The bias is
# additive, in q's dtype unless "any_bias", aligned like the rest, and expanded to the scores' shape.
DenseKernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, Options], Tensor]
# The same on [tokens, heads, size]. `options.causal` is never set.
VarlenKernel = Callable[[Tensor, Tensor, Tensor, Packing, Options], Tensor]
# (call, layout, output): one launch that fills the output's rows for `layout.blocks`, or all of them where
# the layout is whole (`call.mask` is then the bias, bool or float, or None). It gets the tensors as they are.
FusedKernel = Callable[[Call, Layout, Tensor], None]
# (q, k, v, lists, scale) -> output, all contiguous [heads, tokens, size]: reads the lists with no gather.
BlockKernel = Callable[[Tensor, Tensor, Tensor, BlockLists, float], Tensor]
# (q, k, v, scale, density, the inliers of q and of k) -> output, all [batch, heads, tokens, size]: chooses that
# share of the blocks itself. Tokens after the inliers are dense.
SparseKernel = Callable[[Tensor, Tensor, Tensor, float, float, tuple[int, int]], Tensor]
SPARSE_KERNEL_BLOCK = 64

_FEATURE_NAMES = {
    "bias": "takes no mask or bias",
    "causal": "has no causal mode",
    "window": "has no sliding window",
    "softcap": "has no softcap",
    "dropout": "has no dropout",
    "grad": "has no backward pass",
    "bias_grad": "gives no gradient for a bias",
}
FEATURES = frozenset(
    {
        *_FEATURE_NAMES,  # without "window", a backend that takes a bias gets a window as tiles
        "gqa",  # it takes fewer key heads than query heads
        "value_dim",  # v's head size may differ
        "any_bias",  # a float32 or bool mask may come as it is
        "biased_causal",  # a bias and causal together
        "fully_masked_rows",  # a row of -inf gives zeros, not NaN
    }
)
_DEVICE_NAMES = {
    "cpu": "a CPU",
    "nvidia": "an NVIDIA GPU",
    "rocm": "a ROCm GPU",
    "mps": "Apple's MPS",
    "xpu": "an Intel GPU",
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def narrowed(tensor: Tensor, *spans: slice) -> Tensor:
    """`tensor[spans]` for a backward pass: a batch of gradients cannot be indexed by slices that cover all of it."""
    for axis, (span, length) in enumerate(zip(spans, tensor.shape, strict=False)):
        start, stop, _ = span.indices(length)
        if stop - start < length:
            tensor = tensor.narrow(axis, start, stop - start)
    return tensor


@dataclass(frozen=True)
class Backend:
    name: str
    summary: str  # a few words for `doctor` and the app
    devices: tuple[str, ...] | None  # Device.kind values, or None for all
    dtypes: tuple[torch.dtype, ...]
    features: frozenset[str]  # of FEATURES
    dense: DenseKernel | None = None
    varlen: VarlenKernel | None = None
    fused: FusedKernel | None = None
    blocks: BlockKernel | None = None
    sparse: SparseKernel | None = None
    stages: Callable[[], Stages] | None = None  # of our own sparse attention
    min_sm: int = 0
    max_sm: int = 999
    max_head_dim: int = 65536
    head_multiple: int = 1  # the launcher pads other head sizes up to this
    max_grid: int = 2**31  # the most batch items, sequences or heads in one launch
    max_offset: int = 2**63  # the largest element offset into q, k or v
    max_scores: int = 2**63  # the most batch x heads x queries x keys in one launch, for a kernel that stores scores
    # A third-party kernel: the distributions that can provide it, and a function that imports it.
    # It runs only after a self-test in a child process.
    distributions: tuple[str, ...] = ()
    min_version: tuple[int, ...] = ()  # of whichever is installed
    load: Callable[[], object] | None = None
    exact: bool = True  # False: it runs only under fast or sparse precision, guarded in every call
    automatic: bool = True  # False: only when asked for by name
    compiles: bool = False  # with torch.compile, which takes a minute and a C++ compiler on a CPU
    replans: bool = False  # pays a start-up cost for each new length
    # (device, queries, keys, options): whether `dense` launches the kernel for such a block, and doesn't call torch.
    suits: Callable[[Device, int, int, Options], bool] | None = None
    limits: Callable[[Device, CallSpec], Iterable[str]] | None = None  # reasons that the data above cannot give

    def __post_init__(self) -> None:
        for given, known in ((self.features, FEATURES), (self.devices or (), _DEVICE_NAMES)):
            if unknown := sorted(set(given).difference(known)):
                raise ValueError(f"The backend {self.name} names {unknown}. Choose from {sorted(known)}.")

    def device_refusals(self, device: Device) -> Iterator[str]:
        if self.devices is not None and device.kind not in self.devices:
            yield "it needs " + " or ".join(_DEVICE_NAMES[kind] for kind in self.devices)
        elif device.kind == "nvidia" and device.sm < self.min_sm:
            yield f"it needs sm_{self.min_sm} or newer, and this GPU is sm_{device.sm}"
        elif device.kind == "nvidia" and device.sm > self.max_sm:
            yield f"it has no code for GPUs after sm_{self.max_sm}, and this one is sm_{device.sm}"
        elif self.distributions and not any(map(device.version_of, self.distributions)):
            yield f"{self.distributions[0]} is not installed"
        elif too_old := self.too_old(device):
            yield too_old

    def too_old(self, device: Device) -> str:
        """Says so if the installed library lacks what this backend calls. That is no fault of the install."""
        for name in self.distributions if self.min_version else ():
            if (version := device.version_of(name)) and Version(version).release < self.min_version:
                return f"{name} {version} is too old; it needs {'.'.join(map(str, self.min_version))} or newer"
        return ""

    def refusals(self, device: Device, spec: CallSpec) -> list[str]:
        """Every reason why this backend cannot run such a call. A pure function of the two descriptions."""
        return list(self.device_refusals(device)) or list(self._call_refusals(device, spec))

    def _call_refusals(self, device: Device, spec: CallSpec) -> Iterator[str]:
        if spec.dtype not in self.dtypes:
            yield f"it takes {', '.join(map(dtype_name, self.dtypes))}, not {dtype_name(spec.dtype)}"
        size = max(spec.head_dim, spec.value_dim)
        if size > self.max_head_dim:
            yield f"head size {size} is above its limit of {self.max_head_dim}"
        if spec.head_dim != spec.value_dim and "value_dim" not in self.features:
            yield "it needs the same head size in q and v"
        for feature, lack in _FEATURE_NAMES.items():
            if getattr(spec, feature) and feature not in self.features:
                yield f"it {lack}"
        if spec.bias and spec.causal and "biased_causal" not in self.features:
            yield "it takes a mask or is_causal, not both"
        if spec.exact_only and not self.exact:
            yield "the model asked for full precision here"
        if self.limits:
            yield from self.limits(device, spec)
