"""Attention calls with the shapes and masks of real models, and what each should achieve."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from ...patcher.call import Call, Options
from ...patcher.errors import InputError
from ...patcher.masks.layout import FORMS
from ..meters import free_bytes

Shape = tuple[int, int, int, int, int]  # batch, heads, queries, keys, head size
MaskMaker = Callable[[Shape, torch.device], Tensor]


@dataclass
class Case:
    """A call that is ready to measure."""

    name: str
    call: Call
    backward: bool = False
    goal: float | None = None  # the least speed-up over stock on a CPU
    gpu_goals: dict[str, float] = field(default_factory=dict)  # the least speed-up of one row over another
    precision: str = "exact"
    error_budget: float | None = None  # None is the default for the precision


def _kept(counts: tuple[int, ...], slots: int, shape: Shape, device: torch.device) -> Tensor:
    """[batch, slots]: each item keeps its first few text tokens."""
    lengths = torch.tensor([counts[item % len(counts)] for item in range(shape[0])], device=device)
    return torch.arange(slots, device=device) < lengths[:, None]


def padded_cross(*counts: int) -> MaskMaker:
    def make(shape: Shape, device: torch.device) -> Tensor:
        hidden = ~_kept(counts, shape[3], shape, device)
        return (hidden * -10000.0)[:, None, None].repeat(1, shape[1], 1, 1)  # diffusers copies it for each head

    return make


def padded_joint(slots: int, *counts: int, text_first: bool) -> MaskMaker:
    def make(shape: Shape, device: torch.device) -> Tensor:
        text = _kept(counts, slots, shape, device)
        parts = [text, text.new_ones(shape[0], shape[3] - slots)]
        return torch.cat(parts if text_first else parts[::-1], 1)[:, None, None]

    return make


def regions(prompts: int, slots: int) -> MaskMaker:
    """Prompts for upright strips of the image. Image tokens see each other, and each its own prompt."""

    def make(shape: Shape, device: torch.device) -> Tensor:
        pixels = shape[3] - prompts * slots
        width = max(1, int(pixels**0.5))
        strips = torch.arange(pixels, device=device) % width * prompts // width
        region = torch.cat([torch.arange(prompts * slots, device=device) // slots, strips])
        image = torch.arange(shape[3], device=device) >= prompts * slots
        return ((region[:, None] == region) | (image[:, None] & image))[None, None]

    return make


def samples(*edges: float) -> MaskMaker:
    """Packed samples that end at these shares of the length."""

    def make(shape: Shape, device: torch.device) -> Tensor:
        cuts = torch.tensor(edges, device=device)
        rows, columns = (torch.bucketize(torch.arange(n, device=device) / n, cuts, right=True) for n in shape[2:4])
        return (rows[:, None] == columns)[None, None]

    return make


def frame_causal(frames: int) -> MaskMaker:
    def make(shape: Shape, device: torch.device) -> Tensor:
        rows, columns = (torch.arange(n, device=device) * frames // n for n in shape[2:4])
        return torch.where(rows[:, None] >= columns, 0.0, -torch.inf)[None, None]

    return make


def block_sparse(block: int, density: float) -> MaskMaker:
    """Each head keeps its own random share of square blocks, and those on the diagonal."""

    def make(shape: Shape, device: torch.device) -> Tensor:
        rows, columns = (torch.arange(n, device=device) // block for n in shape[2:4])
        sizes = (1, shape[1], int(rows[-1]) + 1, int(columns[-1]) + 1)
        kept = torch.rand(sizes, generator=torch.Generator().manual_seed(0)).to(device) < density
        return kept[:, :, rows][..., columns] | (rows[:, None] == columns)

    return make


def zero_one_bias(shape: Shape, device: torch.device) -> Tensor:
    """Chroma's: ones and zeros that are added to the scores, and so hide nothing."""
    rows, columns = (torch.arange(n, device=device) for n in shape[2:4])
    return (((rows < 30) | (rows >= shape[2] // 4))[:, None] & ((columns < 30) | (columns >= shape[3] // 4)))[
        None, None
    ].float()


@dataclass(frozen=True)
class Workload:
    description: str
    on_gpu: Shape
    on_cpu: Shape
    mask: MaskMaker | None = None
    lengths: tuple[int, ...] = ()  # of packed sequences, which go through varlen_attention
    window: tuple[int, int] | None = None
    backward: bool = False
    goal: float | None = None
    gpu_goals: dict[str, float] = field(default_factory=dict)
    precision: str = "exact"

    def case(self, name: str, device: torch.device, dtype: torch.dtype | None = None) -> Case:
        shape = self.on_cpu if device.type == "cpu" else self.on_gpu
        batch, heads, queries, keys, size = shape
        dtype = dtype or default_dtype(device)
        generator = torch.Generator(device).manual_seed(0)
        q, k, v = (
            torch.randn(batch, tokens, heads, size, generator=generator, device=device, dtype=dtype).transpose(1, 2)
            for tokens in (queries, keys, keys)
        )
        mask = self.mask(shape, device) if self.mask else None
        mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
        offsets = tuple(accumulate(self.lengths, initial=0))
        options = Options(size**-0.5, window=self.window)
        call = Call(q, k, v, mask, options=options, offsets=(offsets, offsets) if self.lengths else None)
        return Case(name, call, self.backward, self.goal, gpu_goals=self.gpu_goals, precision=self.precision)


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.float16


def _square(batch: int, heads: int, tokens: int, size: int) -> Shape:
    return batch, heads, tokens, tokens, size


_REFERENCE = (300, 800, 948)
_SHORT = tuple(8 + index * 37 % 57 for index in range(1000))
_MASKED_GOALS = {"auto/routed floor": 0.95, "auto/hand varlen": 1.0}
_VARLEN_GOALS = {"auto/flash_attn varlen": 0.97, "auto/torch varlen": 0.97}

WORKLOADS = {
    "sd15": Workload(
        "SD 1.5 at 512x512", _square(2, 8, 4096, 40), _square(1, 4, 4096, 40), gpu_goals={"triton/flash": 1.1}
    ),
    "sd15-1024": Workload("SD 1.5 at 1024x1024", _square(2, 8, 16384, 40), _square(1, 1, 8192, 40)),
    "sdxl": Workload("SDXL at 1024x1024", _square(2, 10, 4096, 64), _square(2, 20, 1024, 64)),
    "pixart": Workload(
        "PixArt cross-attention, 20 and 1 of 300 keys live",
        (2, 16, 4096, 300, 72),
        (2, 16, 4096, 300, 72),
        padded_cross(20, 1),
        goal=3.0,
        gpu_goals={"triton/best other": 1.2},
    ),
    "flux-regional": Workload(
        "Flux with three regional prompts of 512 tokens",
        _square(1, 24, 5632, 128),
        _square(1, 8, 2560, 128),
        regions(3, 512),
        goal=2.0,
        gpu_goals={"triton/stock": 2.0, "triton/flex": 1.0},
    ),
    "qwen-image": Workload(
        "Qwen-Image, padded text before the image",
        _square(2, 24, 7145, 128),
        _square(2, 4, 1280, 128),
        padded_joint(256, 120, 7, text_first=True),
        gpu_goals=_MASKED_GOALS,
    ),
    "hunyuan-video": Workload(
        "HunyuanVideo, padded text after the video",
        _square(1, 24, 33016, 128),
        _square(1, 4, 2304, 128),
        padded_joint(256, 20, text_first=False),
        gpu_goals=_MASKED_GOALS,
    ),
    "wan": Workload("Wan at 480p, 81 frames", _square(1, 12, 32760, 128), _square(1, 2, 3120, 128)),
    "wan-fast": Workload(
        'Wan with precision="fast"',
        _square(1, 12, 32760, 128),
        _square(1, 2, 3120, 128),
        gpu_goals={"sage/bare sage": 0.97},
        precision="fast",
    ),
    "chroma": Workload("Chroma's 0/1 bias", _square(1, 24, 4608, 128), _square(1, 8, 1536, 128), zero_one_bias),
    "vae": Workload("SD's VAE at 1024x1024", _square(1, 1, 16384, 512), _square(1, 1, 2304, 512)),
    "video-vae": Workload(
        "HunyuanVideo's frame-causal VAE",
        _square(1, 1, 17408, 512),
        _square(1, 1, 2560, 512),
        frame_causal(5),
    ),
    "packed": Workload(
        "Three packed samples, as a mask",
        _square(1, 16, 16384, 64),
        _square(1, 16, 2048, 64),
        samples(300 / 2048, 1100 / 2048),
        goal=2.5,
    ),
    "block-sparse": Workload(
        "A block-sparse mask with a pattern for each head",
        _square(1, 8, 16384, 128),
        _square(1, 4, 4160, 64),
        block_sparse(64, 0.15),
        goal=3.0,
    ),
    "varlen": Workload(
        "Three packed samples, as offsets",
        _square(1, 16, 2048, 64),
        _square(1, 16, 2048, 64),
        lengths=_REFERENCE,
        gpu_goals=_VARLEN_GOALS,
    ),
    "varlen-short": Workload(
        "1,000 sequences of 8 to 64 tokens",
        _square(1, 16, sum(_SHORT), 64),
        _square(1, 16, sum(_SHORT), 64),
        lengths=_SHORT,
        gpu_goals=_VARLEN_GOALS,
    ),
    "varlen-train": Workload(
        "Three packed samples, forward and backward",
        _square(1, 16, 2048, 64),
        _square(1, 16, 2048, 64),
        lengths=_REFERENCE,
        backward=True,
        goal=2.0,
        gpu_goals=_VARLEN_GOALS,
    ),
    "window": Workload(
        "A window of 256 tokens to each side, over 8,192",
        _square(1, 16, 8192, 64),
        _square(1, 4, 8192, 64),
        lengths=(8192,),
        window=(256, 256),
        goal=5.0,
        gpu_goals=_VARLEN_GOALS,
    ),
}

MASKS = FORMS


def custom(shape: Shape, mask: str = "none", live: float = 0.5) -> Workload:
    """Any shape. `live` is the share of keys that `padding` keeps."""
    if len(shape) != 5 or not all(isinstance(size, int) and size > 0 for size in shape):
        raise InputError(f"The shape is {shape}. Give five positive whole numbers: batch, heads, queries, keys, size.")
    if mask not in MASKS:
        raise InputError(f"Unknown mask {mask!r}. Choose from {', '.join(MASKS)}.")
    if not 0 < live <= 1:
        raise InputError(f"The live share is {live}. Give a number above 0 and up to 1.")
    if mask == "groups" and (shape[2] != shape[3] or shape[3] < 16):
        raise InputError("Regional prompts need as many queries as keys, and 16 or more. Make the two equal.")
    makers = {
        "padding": padded_cross(max(1, round(shape[3] * live))),
        "segments": samples(0.15, 0.55),
        "groups": regions(3, shape[3] // 5),
        "bias": zero_one_bias,
    }
    return Workload(f"{'x'.join(map(str, shape))}, {mask}", shape, shape, makers.get(mask))


def check_affordable(shape: Shape, masked: bool, dtype: torch.dtype, device: torch.device) -> None:
    """Refuses at once a call that would not fit in memory, or that would take many minutes to measure."""
    batch, heads, queries, keys, size = shape
    needed = dtype.itemsize * (batch * heads * size * 4 * (queries + keys) + masked * 4 * queries * keys)
    if needed > (free := free_bytes(device)):
        raise InputError(
            f"That shape needs {needed / 2**30:,.1f} GB, and {free / 2**30:.1f} GB is free. Make it smaller."
        )
    # Kernels work in tiles, and each score needs its softmax, so thin shapes cost far more than their arithmetic.
    work = 4 * batch * heads * max(queries, 16) * max(keys, 16) * max(size, 64) / 1e12
    if work > (limit := 1 if device.type == "cpu" else 500):
        raise InputError(
            f"That shape takes as long as {work:,.1f} TFLOP a call, and the limit here is {limit}. "
            "Ask for fewer tokens, heads or batch items."
        )
