"""Compiles what a real launch would, for a card that is not here. Run it for a table of every variant."""

import contextlib
import itertools
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from attnswitch.patcher import device
from attnswitch.patcher.backends.stages import Heads
from attnswitch.patcher.backends.triton import launch as triton_launch
from attnswitch.patcher.backends.triton import tiles as triton_tiles
from attnswitch.patcher.backends.triton import triton_stages
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.masks.block_lists import BlockLists, ExtraKeys
from attnswitch.patcher.masks.layout import BIAS, NONE, Block, Layout
from attnswitch.patcher.sparse import chunk_attention
from attnswitch.patcher.sparse.thresholds import Goal, History
from exact import tensors
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
VARIANTS = ("dense", "spans", "window", "index", "index+bias", "bool", "half", "float32")


class Usage(NamedTuple):
    registers: int
    spilled: int  # bytes of stack for each thread
    shared: int


@contextlib.contextmanager
def card(sm):
    """Launches go through Triton's own specialisation and compiler, then are listed instead of run.

    `sm` may be an AMD card's architecture.
    """
    on_amd = isinstance(sm, str)
    described = device.Device("rocm", "absent", arch=sm) if on_amd else device.Device("nvidia", "absent", sm)
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{sm}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("hip" if on_amd else "cuda", sm, 32),
    )
    run, kernels = jit.JITFunction.run, []

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
        mock.patch.object(device, "describe", lambda _: described),
    ):
        yield kernels


def compiled(sm, size, variant, dtype=torch.float16, *, batch=2, heads=2, queries=200, keys=300, packed=False):
    """The kernels of one call. The last is the attention kernel."""
    q, k, v = tensors(batch, heads, queries, keys, size, dtype)
    if packed:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    layout, mask, items = NONE, None, slice(0, batch)
    if variant in ("spans", "window"):
        layout = Layout("segments", (Block(items, slice(0, queries), slice(0, keys)),))
    elif variant.startswith("index"):
        bias = torch.ones(1, 1, 1, keys) if variant == "index+bias" else None
        layout = Layout("groups", (Block(items, torch.arange(queries), torch.arange(keys), bias),))
    elif variant != "dense":
        kind = {"bool": torch.bool, "half": dtype, "float32": torch.float32}[variant]
        layout, mask = BIAS, torch.ones(batch, 1, queries, keys, dtype=kind)
    options = Options(size**-0.5, window=(queries // 2, 0) if variant == "window" else None)
    with card(sm) as kernels:
        triton_launch.attend(Call(q, k, v, mask, options), layout, torch.empty_like(q))
    return kernels


def compiled_blocks(sm, size, dtype=torch.float16, *, block=(128, 32), extra=77, heads=2, counts=(2, 3)):
    """The block-list kernel. `block` and `counts` are the sizes and numbers of query and key blocks."""
    q, k = (torch.empty(heads, n * tokens, size, dtype=dtype) for n, tokens in zip(counts, block, strict=True))
    blocks = torch.zeros(heads, *counts, dtype=torch.int32)
    pooled = k.new_empty(heads, extra, size)
    lists = BlockLists(*block, blocks, blocks[..., 0], ExtraKeys(pooled, pooled, torch.empty(heads, counts[0], extra)))
    with card(sm) as kernels:
        triton_launch.attend_blocks(q, k, k, lists, size**-0.5)
    return kernels[0]


def compiled_sparse(sm, size, dtype=torch.bfloat16, *, heads=40, queries=75600, keys=75600, dense=True):
    """Each different kernel of a sparse call, and then of a dense int8 one."""
    q, k = (torch.empty(tokens, heads, size, dtype=dtype, device="meta").transpose(0, 1) for tokens in (queries, keys))
    inputs = Heads(q, k, k, torch.empty_like(q), size**-0.5)
    job = chunk_attention.HeadChunk(
        triton_stages.TritonStages(), inputs, (None, None), Goal(0.1, 0.5), History(), 2**28
    )
    # What the host reads back makes it redo some rows of each head.
    with (
        card(sm) as kernels,
        mock.patch.object(torch.Tensor, "tolist", lambda table: [[4, 0.1, 0.1, 0.2, 9]] * len(table)),
    ):
        chunk_attention.run(job)
        if dense:
            triton_stages.attend_densely(inputs)
    return list({kernel.hash: kernel for kernel in kernels}.values())


def usage(kernel):
    if "amdgcn" in kernel.asm:
        found = (
            re.search(rf"\.{name}: +(\d+)", kernel.asm["amdgcn"])[1] for name in ("vgpr_count", "vgpr_spill_count")
        )
        return Usage(int(next(found)), 4 * int(next(found)), kernel.metadata.shared)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", _dump(kernel, "-res-usage")).groups()
    return Usage(int(registers), int(stack), kernel.metadata.shared)


def _dump(kernel, option):
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([_CUOBJDUMP, option, binary], text=True, stderr=subprocess.DEVNULL)


def product_loops(kernel):
    """The opcodes of each loop of the machine code that multiplies matrices."""
    lines = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)([^;]*);", _dump(kernel, "-sass"), re.MULTILINE)
    for address, opcode, operands in lines:
        if opcode == "BRA" and (start := int(operands.rpartition("0x")[2], 16)) < int(address, 16):
            body = Counter(name for at, name, _ in lines if start <= int(at, 16) <= int(address, 16))
            if any(name.endswith("MMA") for name in body):
                yield body


if __name__ == "__main__":
    cards = map(int, sys.argv[1].split(","))
    sizes = map(int, sys.argv[2].split(","))
    variants = sys.argv[3].split(",") if sys.argv[3:] else (*VARIANTS, "lists")
    for sm, size, variant in itertools.product(cards, sizes, variants):
        if variant == "lists":
            tiles, kernel = triton_tiles.for_blocks(sm, size, 128, 32), compiled_blocks(sm, size)
        else:
            tiles, kernel = triton_tiles.choose(sm, size, variant in VARIANTS[-3:]), compiled(sm, size, variant)[-1]
        print(f"sm_{sm}", size, variant, tiles, usage(kernel), flush=True)
