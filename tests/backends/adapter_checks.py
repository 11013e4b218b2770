"""Checks of one backend's kernels against fp64, for stand-ins and for real GPUs alike."""

from itertools import accumulate, product
from typing import NamedTuple

import pytest
import torch
from attnswitch.patcher.backends import (
    cudnn,
    efficient,
    flash2,
    flash3,
    flash4,
    kitchen,
    sage,
    torch_flash,
    xformers,
)
from attnswitch.patcher.backends.base import CallSpec, Packing
from attnswitch.patcher.call import Options
from exact import TOLERANCE, exact, exact_varlen, tensors

_MODULES = (torch_flash, cudnn, efficient, flash2, flash3, flash4, xformers, sage, kitchen)
ADAPTERS = {module.BACKEND.name: module.BACKEND for module in _MODULES}
SCALE = 0.17  # the default of no head size used here
QUANTISED_ERROR = 0.06  # relative, in the 2-norm


def assert_near(actual, expected, is_exact=True):
    assert actual.shape == expected.shape
    error = actual.detach().double() - expected.detach()
    if is_exact:  # gradients grow past 1, and their rounding with them
        worst, bound = error.abs().max(), TOLERANCE[actual.dtype] * max(1, expected.detach().abs().max())
    else:
        worst, bound = error.norm() / expected.norm(), QUANTISED_ERROR
    assert worst <= bound, f"the error is {worst:.3g}, above {bound:.3g}"


def compare(run, reference, inputs, *, grad=False, is_exact=True):
    """Checks the output, the gradients if asked, and that the inputs are left as they were."""
    inputs = [x.detach().requires_grad_(grad) for x in inputs]
    wide = [x.detach().to(torch.float64, copy=True).requires_grad_(grad) for x in inputs]
    out, expected = run(*inputs), reference(*wide)
    assert out.dtype == inputs[0].dtype
    assert_near(out, expected, is_exact)
    assert all(map(torch.equal, (x.double() for x in inputs), wide)), "an input was overwritten"
    if grad:
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        pairs = zip(
            torch.autograd.grad(out, inputs, upstream),
            torch.autograd.grad(expected, wide, upstream.double()),
            strict=True,
        )
        for actual, wanted in pairs:
            assert_near(actual, wanted)


class Case(NamedTuple):
    """Tuples of lengths mean packed sequences."""

    queries: int | tuple = 70
    keys: int | tuple = 320
    dtype: torch.dtype = torch.float16
    size: int = 64
    value_size: int | None = None
    key_heads: int = 4
    bias: bool = False
    bias_grad: bool = False
    causal: bool = False
    window: tuple | None = None
    softcap: float = 0.0

    @property
    def packed(self):
        return isinstance(self.queries, tuple)

    def suits(self, backend, description, grad):
        spec = CallSpec(
            self.dtype,
            self.size,
            self.value_size or self.size,
            strategy="varlen" if self.packed else "trim",  # a block of a large call, so of any size
            bias=self.bias,
            causal=self.causal,
            window=bool(self.window),
            softcap=bool(self.softcap),
            grad=grad,
            bias_grad=self.bias_grad,
        )
        return (
            (backend.varlen or not self.packed)
            and (self.key_heads == 4 or "gqa" in backend.features)
            and (grad or not self.bias_grad)
            and self.size % backend.head_multiple == 0
            and not backend.refusals(description, spec)
        )


_RAGGED = {"queries": (5, 70, 1, 33), "keys": (40, 9, 17, 33)}
CASES = {
    "plain": Case(),
    "bfloat16": Case(dtype=torch.bfloat16, size=128),
    "float32": Case(dtype=torch.float32),
    "head 40": Case(size=40),
    "head 512": Case(size=512, queries=20),
    "smaller values": Case(value_size=32),
    "one key": Case(keys=1),
    "one biased key": Case(keys=1, bias=True),
    "one query": Case(queries=1),
    "ragged keys": Case(keys=257),
    "gqa": Case(key_heads=2),
    "bias": Case(keys=301, bias=True),
    "bias gradient": Case(keys=77, bias=True, bias_grad=True),
    "causal square": Case(256, 256, causal=True),
    "causal, more keys": Case(causal=True),
    "causal, more queries": Case(70, 20, causal=True),
    "causal with a bias": Case(70, 70, causal=True, bias=True),
    "bottom-right": Case(window=(-1, 0)),
    "bottom-right, more queries": Case(70, 20, window=(-1, 0)),
    "window": Case(window=(9, 3)),
    "window open to the right": Case(70, 20, window=(4, -1)),
    "window wider than the keys": Case(70, 20, window=(-1, 30)),
    "softcap": Case(softcap=1.5),
    "packed": Case(**_RAGGED),
    "packed float32": Case(**_RAGGED, dtype=torch.float32),
    "packed gqa": Case(**_RAGGED, key_heads=1),
    "packed bottom-right": Case(**_RAGGED, window=(-1, 0)),
    "packed window": Case(**_RAGGED, window=(6, 45)),
    "packed softcap": Case(**_RAGGED, softcap=1.5),
}


def cases_for(name, description):
    return [
        pytest.param(name, case, grad, id=f"{name}-{label}{'-grad' if grad else ''}")
        for (label, case), grad in product(CASES.items(), (False, True))
        if case.suits(ADAPTERS[name], description, grad)
    ]


def check_kernel(name, case, grad, device):
    backend, options = ADAPTERS[name], Options(SCALE, case.causal, case.window, case.softcap)
    meaning = {"scale": SCALE, "causal": case.causal, "window": case.window, "softcap": case.softcap}
    counts = (1, 4, sum(case.queries), sum(case.keys)) if case.packed else (2, 4, case.queries, case.keys)
    q, k, v = tensors(*counts, case.size, case.dtype, key_heads=case.key_heads, device=device)
    v = v[..., : case.value_size]
    if case.packed:
        offsets = [[0, *accumulate(lengths)] for lengths in (case.queries, case.keys)]
        cu_q, cu_k = torch.tensor(offsets, dtype=torch.int32, device=device)
        packing = Packing(cu_q, cu_k.clone(), case.queries, case.keys, max(case.queries), max(case.keys))
        return compare(
            lambda *qkv: backend.varlen(*qkv, packing, options),
            lambda *qkv: exact_varlen(*qkv, *offsets, **meaning),
            [x[0].transpose(0, 1) for x in (q, k, v)],
            grad=grad,
        )
    padded = (2, 1, case.queries, case.keys + -case.keys % 16)
    storage = torch.randn(padded, generator=torch.Generator().manual_seed(2)).to(q)

    def bias(storage):
        return storage[..., : case.keys].expand(-1, 4, -1, -1) if case.bias else None

    compare(
        lambda q, k, v, storage=storage: backend.dense(q, k, v, bias(storage), options),
        lambda q, k, v, storage=storage: exact(q, k, v, bias(storage), **meaning),
        [q, k, v, storage] if case.bias_grad else [q, k, v],
        grad=grad,
        is_exact=backend.exact,
    )


def check_dropout(name, device):
    """With the identity for v, the output is the weights, so the share that was dropped can be read off."""
    q, k, _ = tensors(2, 4, 64, 64, 64, torch.float16, device=device)
    v = torch.eye(64).to(q).repeat(2, 4, 1, 1).requires_grad_()
    weights = ADAPTERS[name].dense(q, k, v, None, Options(0.05, dropout=0.25))
    kept = weights != 0
    assert 0.73 < kept.double().mean() < 0.77
    assert_near(weights, exact(q, k, v, scale=0.05) * kept / 0.75)
    (grad,) = torch.autograd.grad(weights.sum(), v)
    assert_near(grad[..., 0], weights.double().sum(-2))  # the backward pass dropped the same ones
