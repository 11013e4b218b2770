"""Sets up a child process in which Triton's interpreter stands in for a GPU."""

import dataclasses
import functools
import os
import warnings
from unittest import mock

import numpy
import torch
from attnswitch.patcher import device
from attnswitch.patcher.checks import self_test


def start():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported
    from triton.runtime import interpreter

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, for the infinities that masks are made of
    _teach_bfloat16(interpreter)
    _check_addresses(interpreter)
    _skip_idle_work(interpreter)


def run(sm, check, *arguments):
    card = device.Device("nvidia", "interpreter", sm, libraries=device.installed_libraries())
    with (
        mock.patch.object(device, "describe", lambda _: card),
        mock.patch.object(self_test, "result_of", lambda name, _: self_test.SelfTestResult(name, "working")),
    ):
        return check(torch.device("cpu"), *arguments)


def _teach_bfloat16(interpreter):
    """The interpreter multiplies bfloat16's bits as integers, and truncates where a GPU rounds."""
    builder, handle, tl = interpreter.InterpreterBuilder, interpreter.TensorHandle, interpreter.tl
    dot, cast = builder.create_dot, builder.cast_impl

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return handle(value.data.astype(numpy.float32), tl.float32)  # sums of int8 products stay exact in it
        return handle((value.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)

    def rounding_cast(self, value, kind):
        if value.dtype.scalar == tl.bfloat16 and kind.scalar == tl.float32:
            return widened(value)
        if value.dtype.scalar == tl.float32 and kind.scalar == tl.bfloat16:
            return handle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return cast(self, value, kind)

    def widened_dot(self, a, b, total, *rest):
        result = dot(self, widened(a), widened(b), widened(total), *rest)
        return handle(result.data.astype(total.data.dtype), total.dtype.scalar)

    builder.create_dot = widened_dot
    builder.cast_impl = rounding_cast


def _check_addresses(interpreter):
    """Every load and store must lie within a tensor of its launch. That covers the kernel's tables too."""
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    extents = []

    def note_extents(self, arguments, keywords):
        extents.clear()
        for tensor in filter(torch.is_tensor, arguments):
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            extents.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()))
        return arguments, keywords

    def checked(access, mask_at):
        def run(self, pointers, *rest):
            used = pointers.data[numpy.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(first <= low and high <= last for first, last in extents), "address out of bounds"
            return access(self, pointers, *rest)

        return run

    # The tensors are on the host already, so nothing has to be copied there and back.
    executor._init_args_hst, executor._restore_args_dev = note_extents, lambda *_: None
    builder.create_masked_load = checked(builder.create_masked_load, 0)
    builder.create_masked_store = checked(builder.create_masked_store, 1)


def _skip_idle_work(interpreter):
    """Half its time goes on overflow checks whose result only a debug build reads, and on patching `tl` again."""
    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)

    def afresh(self, *arguments, **keywords):
        interpreter._patch_lang.cache_clear()  # each launch ends by undoing its patches
        return launch(self, *arguments, **keywords)

    interpreter.GridExecutor.__call__ = afresh
