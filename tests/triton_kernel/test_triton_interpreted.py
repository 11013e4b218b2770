"""The real kernel in Triton's interpreter, in a child process so that TRITON_INTERPRET stays there."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from attnswitch.patcher.backends.triton import backend as triton_backend
from attnswitch.patcher.backends.triton import tables as triton_tables
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.masks.layout import Block, Layout
from exact import tensors

pytest.importorskip("triton", reason="Triton is not installed")

from triton_kernel import block_cases, interpreter, kernel_cases


@pytest.fixture(scope="module")
def interpret():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), interpreter.start) as child:
        yield lambda check, *arguments, sm=89: child.submit(interpreter.run, sm, check, *arguments).result()


@pytest.mark.parametrize("case", kernel_cases.CASES, ids=kernel_cases.case_name)
def test_kernel_agrees_with_fp64(interpret, case):
    interpret(*case, sm=(80, 89, 90)[kernel_cases.CASES.index(case) % 3])  # one card for each table of tiles


@pytest.mark.parametrize("case", block_cases.CASES, ids=kernel_cases.case_name)
def test_block_lists_agree_with_fp64(interpret, case):
    interpret(*case, sm=(80, 89, 90)[block_cases.CASES.index(case) % 3])


def keys_past_the_end(device):
    layout = Layout("padding", (Block(slice(0, 1), slice(0, 4), slice(0, 9)),))
    q, k, v = tensors(1, 1, 4, 8, 16, torch.float16)
    with pytest.raises(Exception, match="address out of bounds"):
        triton_backend.fused(Call(q, k, v, None, Options(1.0)), layout, torch.empty_like(q))


def test_a_read_out_of_bounds_would_be_caught(interpret):
    interpret(keys_past_the_end)


def table_builds(device):
    odd = torch.arange(1, 9, 2)
    layout = Layout("groups", (Block(slice(0, 1), odd, odd),))
    with mock.patch.object(triton_tables, "build", wraps=triton_tables.build) as build:
        for heads in (1, 2, 2):
            kernel_cases.check(*tensors(1, heads, 9, 9, 16, torch.float16), layout)
    return build.call_count


def test_tables_are_built_once_for_a_layout(interpret):
    assert interpret(table_builds) == 1
