"""Every shipped configuration, compiled for cards that are not here as a real launch would compile it."""

import re

import pytest
import torch
from attnswitch.patcher.backends.triton import tiles as triton_tiles

pytest.importorskip("triton", reason="Triton is not installed")

from triton_kernel.ahead_of_time import compiled, compiled_blocks, compiled_sparse, product_loops, usage

# The most shared memory that one program may ask for.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
DISTINCT = (80, 89, 90, 120)  # sm_86 gets sm_89's tiles, limits and instructions, and a few cases of its own below
MOST_SPILLED = 128  # bytes a thread, an eighth of its registers


def entries(*more):
    """Each entry of the tile tables, at its widest head. Video's head size and sm_89 are always compiled."""
    return [
        pytest.param(sm, size, *more, marks=() if sm == 89 or size == 128 else pytest.mark.exhaustive)
        for sm in DISTINCT
        for size in triton_tiles.classes(sm)
    ]


HEAVIEST = entries("index+bias") + entries("float32")  # the variants that need the most shared memory
# The other variants, and heads in two parts.
OTHERS = [
    (80, 40, "spans"),
    (80, 72, "half"),
    (86, 80, "index"),
    (86, 64, "window"),
    (89, 160, "dense"),
    (89, 128, "bool"),
    (90, 40, "dense"),
    (90, 72, "window"),
    (90, 128, "index"),
    (90, 160, "bool"),
    (120, 40, "half"),
    (120, 80, "spans"),
]


@pytest.mark.parametrize(("sm", "size", "variant"), HEAVIEST + OTHERS)
def test_configuration_fits_its_card_and_takes_the_fast_paths(sm, size, variant):
    *helpers, kernel = compiled(sm, size, variant, torch.bfloat16 if sm in (80, 89) else torch.float16)
    assert_fits_and_is_fast(kernel, sm, MOST_SPILLED)
    assert not any(usage(helper).spilled for helper in helpers)


@pytest.mark.parametrize(("sm", "size"), entries())
def test_block_lists_fit_each_card_with_no_spill(sm, size):
    assert_fits_and_is_fast(compiled_blocks(sm, size, torch.bfloat16 if sm in (80, 89) else torch.float16), sm, 0)


@pytest.mark.parametrize(("sm", "size", "block"), [(86, 128, (64, 64)), (90, 72, (390, 390)), (120, 256, (32, 32))])
def test_the_blocks_of_a_mask_fit_too(sm, size, block):
    assert_fits_and_is_fast(compiled_blocks(sm, size, block=block), sm, MOST_SPILLED)


@pytest.mark.parametrize(
    "sm", [89, 90, 120, "gfx1201", *(pytest.param(sm, marks=pytest.mark.exhaustive) for sm in (80, 86, "gfx1100"))]
)
def test_sparse_and_int8_attention_fit_each_card_and_take_the_fast_paths(sm):
    kernels = compiled_sparse(sm, 128, dense=sm in (89, "gfx1201"))
    assert all(usage(kernel).shared <= SHARED_KIB.get(sm, 64) * 1024 for kernel in kernels)
    main = next(kernel for kernel in kernels if kernel.name == "attend")
    if sm not in SHARED_KIB:
        assert "wmma_i32_16x16x16_iu8" in main.asm["amdgcn"]
        return
    assert all(usage(kernel).spilled <= MOST_SPILLED for kernel in kernels)
    # Over the listed blocks, then over the pooled ones: both products are in int8, and no weight leaves its registers.
    loops = list(product_loops(main))
    assert len(loops) == 2 and not any(loop[name] for loop in loops for name in ("HMMA", "HGMMA", "STS", "LDL", "STL"))
    assert len(re.findall(r"local_alloc : \(\) -> !ttg.memdesc<[23]x(64x128|128x64)xi8", main.asm["ttgir"])) == 4


def test_other_lengths_and_heads_cause_sparse_attention_no_compile():
    known = {kernel.hash for kernel in compiled_sparse(89, 128)}
    assert {kernel.hash for kernel in compiled_sparse(89, 128, heads=7, queries=119001, keys=120003)} == known


def test_other_block_lists_cause_no_compile():
    first = compiled_blocks(90, 128)
    for changes in ({"heads": 1, "counts": (1, 1), "extra": 1}, {"block": (256, 32), "counts": (16, 16), "extra": 64}):
        assert compiled_blocks(90, 128, **changes).hash == first.hash


def assert_fits_and_is_fast(kernel, sm, most_spilled):
    used = usage(kernel)
    assert used.shared <= SHARED_KIB[sm] * 1024
    assert used.spilled <= most_spilled
    ptx = kernel.asm["ptx"]
    assert ("wgmma.mma_async" if sm == 90 else "mma.sync") in ptx
    assert "cp.async.cg" in ptx
    assert not re.search(r"(ld|st)\.global\.[bu](8|16)", ptx)
    # Keys and values have at least two buffers in both loops, so that their loads overlap the products.
    buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d)x\d+x\d+xb?f16", kernel.asm["ttgir"])
    assert len(buffers) >= 4 and min(map(int, buffers)) >= 2


@pytest.mark.parametrize(("sm", "size", "variant"), [(90, 40, "dense"), (90, 128, "index"), (90, 160, "bool")])
def test_new_lengths_batches_and_strides_cause_no_compile(sm, size, variant):
    first = compiled(sm, size, variant)
    for shape in (
        {"batch": 1, "heads": 1, "queries": 2, "keys": 1},
        {"batch": 16, "heads": 16, "queries": 16, "keys": 64},
        {"batch": 1, "heads": 3, "queries": 77, "keys": 333, "packed": True},
        {"batch": 3, "heads": 1, "queries": 1, "keys": 17},
    ):
        assert [kernel.hash for kernel in compiled(sm, size, variant, **shape)] == [k.hash for k in first]


@pytest.mark.parametrize(
    ("size", "head_parts"),
    [(8, (16, 0)), (24, (32, 0)), (40, (32, 16)), (64, (64, 0)), (72, (64, 16)), (80, (64, 16))]
    + [(96, (64, 32)), (112, (128, 0)), (160, (128, 32)), (256, (128, 128))],
)
def test_heads_are_split_rather_than_padded(size, head_parts):
    assert triton_tiles.head_parts(size) == head_parts
