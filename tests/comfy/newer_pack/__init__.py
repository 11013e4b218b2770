"""Gives the 0.30 test server the attention contract of ComfyUI 0.45, which cannot be installed here.

Models pass q, k and v in containers, and each layer may prefer a kernel, which any override switches off.
A function can have a second form that empties the containers itself. Allocations are recorded unless paused.
"""

import contextlib
import functools
import gc
import json
import sys
import weakref
from types import SimpleNamespace

import comfy.model_prefetch
import torch
from comfy.ldm.modules import attention
from comfy.patcher_extension import WrappersMP

_HOOK, _MARK = "optimized_attention_override", "_inside_attn_wrapper"
_layer_choice = SimpleNamespace(function=None)
_seen = {
    "int8": 0,
    "sol": 0,
    "freed": [],
    "kept_while_recording": 0,
    "heads": [],
    "error": None,
    "largest_unrecorded": 0,
}
_unrecorded = []  # while allocations are recorded: the tensors from before, and from pauses


class AttentionTensorContainer:
    def __init__(self, tensor):
        self._held = [tensor]

    def peek(self):
        return self._held[0]

    def take(self):
        return self._held.pop()


def wrap_attn(func):
    @functools.wraps(func)
    def wrapper(*args, preferred_attention=None, **kwargs):
        target, consuming = func, wrapper.container_function
        if _MARK not in kwargs:
            kwargs[_MARK] = True
            if (override := (kwargs.get("transformer_options") or {}).get(_HOOK)) is not None:
                target, consuming = functools.partial(override, func), getattr(override, "container_function", None)
            elif preferred_attention is not None and preferred_attention.function is not None:
                return preferred_attention.function(*args, **kwargs)
        if not isinstance(args[0], AttentionTensorContainer):
            return target(*args, **kwargs)
        if consuming is not None:
            return consuming(*args, **kwargs)
        return target(args[0].take(), args[1].take(), args[2].take(), *args[3:], **kwargs)

    wrapper.container_function = None
    return wrapper


def _as_models_call(function):
    def call(q, k, v, *args, **kwargs):
        held = [AttentionTensorContainer(x.clone()) for x in (q, k, v)]
        return function(*held, *args, preferred_attention=_layer_choice, **kwargs)

    return call


def _tensors():
    return weakref.WeakValueDictionary({id(x): x for x in gc.get_objects() if type(x) is torch.Tensor})


@contextlib.contextmanager
def pause_malloc_graph():
    before = _tensors() if _unrecorded else None
    yield
    if before is not None:
        made = {key: x for key, x in _tensors().items() if key not in before}
        _unrecorded[0].update(made)
        _seen["largest_unrecorded"] = max(_seen["largest_unrecorded"], 0, *(x.nbytes for x in made.values()))


_sdpa = attention.attention_pytorch.__wrapped__


def _quantise(x):
    step = x.abs().amax() / 127
    return (x / step).round() * step


@wrap_attn
def attention_int8(q, k, v, *args, **kwargs):
    _seen["int8"] += 1
    _seen["heads"].append(args[0])
    return _sdpa(_quantise(q), _quantise(k), _quantise(v), *args, **kwargs)


def _int8_from_containers(q, k, v, *args, **kwargs):
    originals = [weakref.ref(x.peek()) for x in (q, k, v)]
    small = [_quantise(x.take()) for x in (q, k, v)]
    _seen["int8"] += 1
    _seen["freed"].append(not any(original() is not None for original in originals))
    return _sdpa(*small, *args, **kwargs)


@wrap_attn
def attention_comfy_kitchen_sol(q, k, v, heads, *args, tau=1.0, **kwargs):
    """Leaves out keys, of which `tau` says how many."""
    _seen["sol"] += 1
    return _sdpa(q, k[..., :: int(tau), :], v[..., :: int(tau), :], heads, *args, **kwargs)


_KERNELS = {"int8": attention_int8, "sol": functools.partial(attention_comfy_kitchen_sol, tau=2.0), "none": None}


def _install():
    old = attention.wrap_attn(print).__code__
    functions = {value for value in vars(attention).values() if getattr(value, "__code__", None) is old}
    newer = {function: wrap_attn(function.__wrapped__) for function in functions}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith("comfy.") else ():
            if type(value) is type(wrap_attn) and value in newer:
                is_models = module is not attention or key.startswith("optimized")
                setattr(
                    module, key, functools.wraps(value)(_as_models_call(newer[value])) if is_models else newer[value]
                )
    registered = attention.REGISTERED_ATTENTION_FUNCTIONS
    registered.update({name: newer[function] for name, function in registered.items()}, int8=attention_int8)
    attention_int8.container_function = _int8_from_containers
    attention.wrap_attn, attention.AttentionTensorContainer = wrap_attn, AttentionTensorContainer
    attention.attention_comfy_kitchen_sol = attention_comfy_kitchen_sol  # it is not registered
    comfy.model_prefetch.pause_malloc_graph = pause_malloc_graph


class NewerLayers:
    """A checkpoint that chooses a kernel for every layer. With none, its allocations are watched."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "run", "tests"

    @staticmethod
    def INPUT_TYPES():
        return {"required": {"model": ("MODEL",), "kernel": (list(_KERNELS),)}}

    def run(self, model, kernel):
        def forward(executor, *args, **kwargs):
            _layer_choice.function = _KERNELS[kernel]
            _unrecorded[:] = [_tensors()] if kernel == "none" else []
            try:
                out = executor(*args, **kwargs)
                if _unrecorded:
                    _seen["kept_while_recording"] += sum(key not in _unrecorded[0] for key in _tensors())
                return out
            finally:
                _layer_choice.function = None
                _unrecorded.clear()

        model = model.clone()
        model.add_wrapper(WrappersMP.APPLY_MODEL, forward)
        return (model,)


class NewerBackend:
    """Model Attention Backend, set to int8."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "run", "tests"

    @staticmethod
    def INPUT_TYPES():
        return {"required": {"model": ("MODEL",)}}

    def run(self, model):
        chosen = attention.get_attention_function("int8")

        def override(_, *args, **kwargs):
            return chosen(*args, **kwargs)

        override.container_function = chosen.container_function
        model = model.clone()
        model.model_options["transformer_options"][_HOOK] = override
        return (model,)


class NewerSparse(NewerBackend):
    """Model Sparse Attention. It passes the first step on, to the override before it if there is one."""

    def run(self, model):
        model = model.clone()
        earlier = model.model_options["transformer_options"].get(_HOOK)

        def override(func, *args, **kwargs):
            if kwargs["transformer_options"]["sigmas"][0] < 0.99:
                return attention_comfy_kitchen_sol.__wrapped__(*args, tau=2.0, **kwargs)
            return earlier(func, *args, **kwargs) if earlier else func(*args, **kwargs)

        model.model_options["transformer_options"][_HOOK] = override
        return (model,)


class NewerLargeCall(NewerBackend):
    """In place of the model's own pass, one call of 16 heads whose q is as large as a video's."""

    def run(self, model):
        def forward(executor, x, *args, **kwargs):
            generator = torch.Generator().manual_seed(0)
            q, k, v = (torch.randn(1, tokens, 16 * 128, generator=generator) for tokens in (8192, 8, 8))
            out = attention.optimized_attention(q, k, v, 16)
            q, k, v = (each.unflatten(2, (16, 128)).transpose(1, 2) for each in (q, k, v))
            exact = ((q @ k.mT / 128**0.5).softmax(3) @ v).transpose(1, 2).flatten(2)
            _seen["error"] = float((out - exact).norm() / exact.norm())
            return x

        model = model.clone()
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, forward)
        return (model,)


class NewerHandedOver(NewerBackend):
    """In place of the model's own pass, a call with structure whose q the model hands over, or else keeps."""

    @staticmethod
    def INPUT_TYPES():
        return {"required": {"model": ("MODEL",), "keeps_q": ("BOOLEAN",)}}

    def run(self, model, keeps_q):
        def forward(executor, x, *args, **kwargs):
            angles = (
                torch.rand(1, 2304, 2, generator=torch.Generator().manual_seed(0))
                @ torch.arange(32.0).view(2, 16).sin()
            )
            waves = 3 * torch.cat([(5 * angles).sin(), (5 * angles).cos()], 2)
            held = [AttentionTensorContainer(each) for each in waves.repeat(1, 1, 3).chunk(3, 2)]
            address, kept = held[0].peek().data_ptr(), held[0].peek() if keeps_q else waves
            out = attention.attention_pytorch(*held, 1)
            exact = (waves @ waves.mT / 32**0.5).softmax(2) @ waves
            _seen["error"] = float((out - exact).norm() / exact.norm())
            _seen["output"] = {"in_q": out.data_ptr() == address, "q_kept": torch.equal(kept, waves)}
            return x

        model = model.clone()
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, forward)
        return (model,)


class NewerSeen:
    """What was seen since it last ran."""

    RETURN_TYPES, FUNCTION, CATEGORY, OUTPUT_NODE = (), "run", "tests", True

    @staticmethod
    def INPUT_TYPES():
        return {"required": {"latent": ("LATENT",)}}

    def run(self, latent):
        text = json.dumps(_seen)
        _seen.update(int8=0, sol=0, freed=[], kept_while_recording=0, heads=[], error=None, largest_unrecorded=0)
        return {"ui": {"text": [text]}}


_install()
NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (NewerLayers, NewerBackend, NewerSparse, NewerLargeCall, NewerHandedOver, NewerSeen)
}
