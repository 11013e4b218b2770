"""References for compiled kernels. Each asserts what its kernel needs, and keeps that kernel's bad habits."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
from exact import exact

HALF = (torch.float16, torch.bfloat16)


class Launch(NamedTuple):
    kernel: str
    shape: tuple  # of q: [batch, tokens, heads, size], or without the batch where it is packed
    dtype: torch.dtype
    biased: bool
    backward: bool
    deterministic: bool


@dataclass
class Card:
    """The card that the CPU poses as, and what was launched on it."""

    device: object = None
    launches: list = field(default_factory=list)
    cudnn_plans: dict = field(default_factory=dict)  # the strides of dO that each backward plan was built for
    stream: object = None  # the current one


CARD = Card()


@dataclass(eq=False)
class Stream:
    """A CUDA stream that notes which streams it has waited for, and after how many launches."""

    cuda_stream: int
    waits: list = field(default_factory=list)

    def wait_stream(self, other):
        self.waits.append((other, len(CARD.launches)))


def _assert_aligned(tensor, name):
    step = 16 // tensor.element_size()
    assert tensor.stride(-1) == 1 or tensor.shape[-1] == 1, f"{name}'s last stride is {tensor.stride(-1)}"
    assert tensor.data_ptr() % 16 == 0, f"{name} starts at a misaligned address"
    for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False):
        assert size == 1 or stride % step == 0, f"{name}'s strides {tensor.stride()} are misaligned"


def largest_offset(tensor):
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@dataclass
class Reference:
    """One launch on token-major tensors."""

    kernel: str
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float
    bias: torch.Tensor | None = None
    packing: tuple = (None, None, None, None)  # cu_q, cu_k, max_q, max_k
    top_left: bool = False
    window: tuple | None = None
    softcap: float = 0.0
    dropout: float = 0.0
    deterministic: bool = False

    def forward(self):
        """The output, a log-sum-exp of the right shape, and the state that the backward pass wants back."""
        self._check(backward=False)
        seed = torch.randint(2**31, (2,)) if self.dropout else torch.zeros(2, dtype=torch.int64)
        out = self._attend(self.q, self.k, self.v, self.bias, seed).to(self.q.dtype).contiguous()
        return out, torch.zeros(out.shape[:-1]).mT.contiguous(), seed

    def backward(self, grad, lse, seed):
        """Gradients of q, k, v and the bias."""
        assert lse.numel(), "the forward pass kept no log-sum-exp"
        self._check(backward=True)

        def differentiate():
            given = (self.q, self.k, self.v, self.bias)
            inputs = [x if x is None else x.detach().double().requires_grad_() for x in given]
            self._attend(*inputs, seed).backward(grad.double())
            return [x if x is None else x.grad.to(self.q.dtype).contiguous() for x in inputs]

        with ThreadPoolExecutor(1) as fresh_thread:  # autograd is off inside an operator
            return fresh_thread.submit(differentiate).result()

    def _attend(self, q, k, v, bias, seed):
        generator = torch.Generator().manual_seed(int(seed.flatten()[0]) if self.dropout else 0)
        cu_q, cu_k, *_ = self.packing
        if cu_q is None:
            return self._sequences(q, k, v, bias, generator)
        spans = zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
        return torch.cat([self._sequences(q[a:b], k[c:d], v[c:d], None, generator) for (a, b), (c, d) in spans])

    def _sequences(self, q, k, v, bias, generator):
        q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
        options = {
            "causal": self.top_left,
            "scale": self.scale,
            "window": self.window,
            "softcap": self.softcap,
        }
        if self.dropout:
            weights = exact(q, k, torch.eye(k.shape[-2]).expand(*k.shape[:-1], -1), bias, **options)
            weights = weights * (torch.rand(weights.shape, generator=generator) >= self.dropout)
            out = weights / (1 - self.dropout) @ v.double().repeat_interleave(q.shape[-3] // k.shape[-3], -3)
        else:
            out = exact(q, k, v, bias, **options)
        if bias is not None:  # no GPU kernel is known to give zeros for a row that sees nothing
            out = out * torch.where((bias == -torch.inf).all(-1, keepdim=True), torch.nan, 1.0)
        return out.transpose(-3, -2)

    def _check(self, backward):
        q, k, v, bias, flash = self.q, self.k, self.v, self.bias, self.kernel.startswith("flash")
        launch = Launch(self.kernel, tuple(q.shape), q.dtype, bias is not None, backward, self.deterministic)
        CARD.launches.append(launch)
        assert q.dtype == k.dtype == v.dtype
        assert q.dtype in HALF or (q.dtype == torch.float32 and self.kernel in ("efficient", "kitchen"))
        if CARD.device.kind == "nvidia" and self.kernel != "kitchen":
            assert CARD.device.sm >= 80 or (self.kernel == "efficient" and q.dtype != torch.bfloat16)
        assert self.kernel != "flash" or CARD.device.torch_flash, "this torch has no flash kernel"
        assert self.kernel != "flash3" or CARD.device.sm <= 90, "no kernel image: the process would end"
        for name, tensor in {"q": q, "k": k, "v": v}.items():
            assert tensor.numel() and tensor.shape[-1] % 8 == 0, f"{name} is {tuple(tensor.shape)}"
            assert flash or largest_offset(tensor) < 2**31, f"{name}'s offsets overflow 32 bits"
            _assert_aligned(tensor, name)
        assert q.shape[-1] == k.shape[-1] and k.shape[:-1] == v.shape[:-1]
        assert self.kernel == "efficient" or v.shape[-1] == q.shape[-1] <= 256
        assert q.shape[-2] % k.shape[-2] == 0 if flash else q.shape[-2] == k.shape[-2]
        assert self.kernel != "cudnn" or k.shape[1] > 1, "cuDNN takes no single key"
        assert max(self._count_sequences(), q.shape[-2]) <= 65535, "invalid configuration argument"
        if bias is not None:
            assert bias.dtype == q.dtype and bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1])
            _assert_aligned(bias, "the bias")

    def _count_sequences(self):
        cu_q, cu_k, max_q, max_k = self.packing
        if cu_q is None:
            assert self.q.ndim == 4 and len(self.q) == len(self.k)
            return len(self.q)
        assert self.q.ndim == 3 and len(cu_q) == len(cu_k)
        for offsets, longest, tokens in ((cu_q, max_q, self.q), (cu_k, max_k, self.k)):
            assert offsets.dtype == torch.int32 and offsets.is_contiguous()
            assert offsets[0] == 0 and offsets[-1] == len(tokens)
            assert isinstance(longest, int) and 0 < offsets.diff().min() <= offsets.diff().max() <= longest
        return len(cu_q) - 1


def flash(kernel, q, k, v, scale, causal, left, right, packing=(None,) * 4, **options):
    """A flash kernel's reading of its causal flag and window."""
    left, right = (-1 if side is None else side for side in (left, right))
    if kernel in ("flash", "flash2"):  # version 2 measures both sides against the keys
        keys = k.shape[1] if packing[0] is None else packing[3]
        left, right = (-1 if side >= keys else side for side in (left, right))
        right = keys if right < 0 <= left else right
    return Reference(kernel, q, k, v, scale, packing=packing, window=(left, 0 if causal else right), **options)
