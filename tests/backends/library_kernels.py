"""Each library's real Python layer over a reference kernel, as the entries that it needs in sys.modules."""

import functools
import inspect
import re
import sys
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

from .libraries import folder_of
from .references import Reference, flash

_PACKAGES = ("flash_attn", "xformers", "sageattention", "comfy_kitchen")


def _take_modules(prefixes):
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(prefixes)}


@contextmanager
def visible(modules):
    """Only for a while: diffusers and transformers would take these for working installs."""
    prefixes = (*_PACKAGES, *modules)
    hidden = _take_modules(prefixes)
    sys.modules.update(modules)
    try:
        yield
    finally:
        _take_modules(prefixes)
        sys.modules.update(hidden)


def _import(folder, name, stubs):
    with visible(stubs), mock.patch.object(sys, "path", [str(folder), *sys.path]):
        module = import_module(name)
        return module, _take_modules(_PACKAGES)


def _passing_for_cuda(function):
    def run(*args, **kwargs):
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            return function(*args, **kwargs)

    return run


def _fill(targets, grads):
    for target, grad in zip(targets, grads, strict=False):
        target.copy_(grad)


def _flash2():
    def reference(q, k, v, packing, dropout, scale, causal, left, right, softcap, deterministic=False):
        assert not (softcap and dropout)
        options = {"dropout": dropout, "softcap": softcap, "deterministic": deterministic}
        return flash("flash2", q, k, v, scale, causal, left, right, packing, **options)

    def forward(*arguments):
        out, lse, seed = reference(*arguments).forward()
        return out, lse, torch.empty(0), seed

    def backward(grad, lse, targets, seed, *arguments):
        _fill(targets, reference(*arguments).backward(grad, lse, seed))
        return None, None, None, lse.clone()

    def fwd(q, k, v, _out, _alibi, *options):
        return forward(q, k, v, (None,) * 4, *options[:6])

    def varlen_fwd(q, k, v, _out, cu_q, cu_k, _used, _left, _table, _alibi, max_q, max_k, p, scale, _zero, *rest):
        return forward(q, k, v, (cu_q, cu_k, max_q, max_k), p, scale, *rest[:4])

    def bwd(grad, q, k, v, _out, lse, dq, dk, dv, _alibi, *options):
        return backward(grad, lse, (dq, dk, dv), options[-1], q, k, v, (None,) * 4, *options[:7])

    def varlen_bwd(grad, q, k, v, _out, lse, dq, dk, dv, cu_q, cu_k, _alibi, max_q, max_k, p, scale, _zero, *rest):
        packing = (cu_q, cu_k, max_q, max_k)
        return backward(grad, lse, (dq, dk, dv), rest[-1], q, k, v, packing, p, scale, *rest[:5])

    compiled = ModuleType("flash_attn_2_cuda")
    vars(compiled).update(fwd=fwd, varlen_fwd=varlen_fwd, bwd=bwd, varlen_bwd=varlen_bwd)
    stubs = {compiled.__name__: compiled}
    interface, modules = _import(folder_of("flash-attn"), "flash_attn.flash_attn_interface", stubs)
    for name in ("forward", "varlen_forward", "backward", "varlen_backward"):
        operator = getattr(interface, f"_flash_attn_{name}")
        operator.register_kernel("cpu")(operator._init_fn)
    return modules


def _flash3():
    def fwd(q, k, v, *rest):
        packing = (rest[4], rest[5], rest[9], rest[10])
        scale, causal, left, right, _chunk, softcap = rest[20:26]
        return flash("flash3", q, k, v, scale, causal, left, right, packing, softcap=softcap).forward()

    def bwd(grad, q, k, v, _out, lse, dq, dk, dv, cu_q, cu_k, _used_q, _used_k, max_q, max_k, *rest):
        options = {"softcap": rest[4], "deterministic": rest[5]}
        reference = flash("flash3", q, k, v, *rest[:4], (cu_q, cu_k, max_q, max_k), **options)
        _fill((dq, dk, dv), reference.backward(grad, lse, None))
        return dq, dk, dv, lse

    stubs = {name: ModuleType(name) for name in ("flash_attn_3", "flash_attn_3._C")}
    interface, modules = _import(folder_of("flash-attn") / "hopper", "flash_attn_interface", stubs)
    interface.flash_attn_3_cuda = SimpleNamespace(fwd=fwd, bwd=bwd)
    return modules


def _flash4():
    """Its launch functions drive a compiler, so the reference takes their place, under their signatures."""
    folder = folder_of("flash-attn-4")
    source = (folder / "flash_attn/cute/interface.py").read_text()
    compiler = re.findall(r"^(?:from|import) ((?:cutlass|quack|flash_attn\.cute\.)[\w.]*)", source, re.MULTILINE)
    stubs = {name: mock.MagicMock() for name in [*compiler, "flash_attn.cute.utils", "flash_attn.cute.fa_logging"]}
    interface, modules = _import(folder, "flash_attn.cute.interface", stubs)

    def replace(name, finish):
        signature = inspect.signature(getattr(interface, name))

        def run(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            a = SimpleNamespace(**{"qv": None, "deterministic": False} | bound.arguments)
            sides = (a.window_size_left, a.window_size_right)
            assert a.qv is None and all(side is None or side >= 0 for side in sides)
            packing = (a.cu_seqlens_q, a.cu_seqlens_k, a.max_seqlen_q, a.max_seqlen_k)
            options = {"softcap": a.softcap, "deterministic": a.deterministic}
            return finish(flash("flash4", a.q, a.k, a.v, a.softmax_scale, a.causal, *sides, packing, **options), a)

        setattr(interface, name, run)

    replace("_flash_attn_fwd", lambda reference, a: (*reference.forward()[:2], None, None, None))
    replace("_flash_attn_bwd", lambda reference, a: reference.backward(a.dout, a.lse, None)[:3])
    return {"flash_attn.cute": modules["flash_attn.cute"]}


def _xformers():
    """Its cutlass operators call torch's, which have references already. They only need to accept a CPU."""
    if torch.__version__ < "2.10":
        pytest.skip("xformers 0.0.35 needs torch 2.10")
    with mock.patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: False):
        fmha, modules = _import(folder_of("xformers"), "xformers.ops.fmha", {})
    fmha.dispatch.ck = fmha.cutlass  # what a build of torch without CUDA dispatches to
    for operator in (fmha.cutlass.FwOp, fmha.cutlass.BwOp):
        operator.SUPPORTED_DEVICES = {"cpu"}
        operator.not_supported_reasons = lambda inputs, reasons=operator.not_supported_reasons: [
            reason for reason in reasons(inputs) if not reason.startswith("bf16 is only supported")
        ]
    return modules


def _head_major(kernel, q, k, v, scale, **options):
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    return Reference(kernel, *tensors, scale, **options).forward()[0].transpose(1, 2)


def _sage():
    """Version 1, with nothing quantised. test_sage_interpreted.py runs its real kernels."""
    core, modules = _import(folder_of("sageattention"), "sageattention.core", {})

    def attend(q, k, v, scale, _k_scale, tensor_layout, output_dtype, causal):
        if tensor_layout == "NHD":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        assert not causal or q.shape[2] == k.shape[2]
        if not causal:  # the last tile's padding joins the softmax
            k, v = (torch.nn.functional.pad(x, (0, 0, 0, -x.shape[2] % 64)) for x in (k, v))
        out = _head_major("sage", q, k, v.to(output_dtype), scale, top_left=causal)
        return (out.transpose(1, 2) if tensor_layout == "NHD" else out).contiguous()

    core.per_block_int8 = lambda q, k, sm_scale, tensor_layout: (q, sm_scale, k, None)
    core.attn_false = functools.partial(attend, causal=False)
    core.attn_true = functools.partial(attend, causal=True)
    modules["sageattention"].sageattn = _passing_for_cuda(core.sageattn)
    return modules


def _kitchen():
    if torch.__version__ < "2.7":
        pytest.skip("comfy-kitchen's custom ops use types that older torch cannot register")
    attention, modules = _import(folder_of("comfy-kitchen"), "comfy_kitchen.sage_attention", {})

    def sage_sdpa_workspace(q, k, v, out, _scratch, scale, _dtype, _out_dtype, _stream, bias, _tile):
        out.copy_(_head_major("kitchen", q, k, v, scale, bias=bias))

    compiled = SimpleNamespace(sage_sdpa_workspace=sage_sdpa_workspace)
    attention._cuda_backend = SimpleNamespace(
        _C=compiled,
        _wrap_for_dlpack=lambda tensor: tensor,
        _max_dynamic_shared_memory_per_block=lambda _: 2**17,
    )
    attention.is_available = lambda device: True
    attention._prepare_attn_mask = lambda mask, *_, **__: mask  # a compiled repacking
    attention._validate_inputs = _passing_for_cuda(attention._validate_inputs)
    return modules


_LOADERS = {
    "flash-attn": _flash2,
    "flash-attn-3": _flash3,
    "flash-attn-4": _flash4,
    "xformers": _xformers,
    "sageattention": _sage,
    "comfy-kitchen": _kitchen,
}


@functools.cache
def modules_of(distribution):
    return _LOADERS[distribution]() if distribution in _LOADERS else {}
