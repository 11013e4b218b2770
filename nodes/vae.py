"""Routes one VAE's attention. The patched VAE shares the loader's weights and its place in memory."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules import model as blocks
from torch import Tensor

from ..patcher import ops
from ..patcher.call import Call, Options
from ..patcher.hosts import sdpa
from ..patcher.routing.context import Host
from ..patcher.routing.router import Router
from ..patcher.settings import Settings
from . import rebinding, runs
from .attention import Attention, attend, unknown_kernel

_STOCK = (blocks.pytorch_attention, blocks.xformers_attention, blocks.normal_attention)
_SLOTS = ("optimized_attention", "optimized_vae_attention")


def _tokens_first(x: Tensor) -> Tensor:
    return x.flatten(2).mT[:, None]


def _attend(router: Router, layer: str, stock: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A VAE block's call: channels first, and one head as wide as the channels."""
    if torch.compiler.is_compiling():
        query, key, value = (_tokens_first(x).contiguous() for x in (q, k, v))
        return sdpa.in_graph(ops.CURRENT, query, key, value).mT.reshape(q.shape)
    query, key, value = sdpa.autocast(*map(_tokens_first, (q, k, v)))
    call = Call(query, key, value, None, Options(q.shape[1] ** -0.5))

    def run_stock(part: Call) -> Tensor:
        queries, keys, values = (x[:, 0].mT for x in (part.q, part.k, part.v))
        if stock is blocks.normal_attention:  # it takes only as many queries as keys, and a slice has fewer
            return _tokens_first(blocks.slice_attention(queries.mT, keys, values))[:, :, : part.q.shape[2]]
        return _tokens_first(stock(queries, keys, values))

    host = Host(run_stock, unknown_kernel, f"ComfyUI VAE {stock.__name__}", lambda: _tokens_first(stock(q, k, v)))
    out = router.attend(call, host, router.context("vae", layer))
    return out.mT.reshape(q.shape)


def _routed(action: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        router, model = self.attnswitch_router, self.first_stage_model
        run = getattr(super(_Routed, self), action)
        if model is None:
            return run(*args, **kwargs)
        found = rebinding.swaps(model) + [
            rebinding.Swap(module, slot, functools.partial(_attend, router, name, stock))
            for name, module in model.named_modules()
            for slot in _SLOTS
            if (stock := vars(module).get(slot)) in _STOCK
        ]
        with runs.counted(router, f"attnswitch, VAE {action.replace('_', ' ')}"), ops.current(router):
            route = functools.partial(attend, router, router.context("vae", "the VAE"))
            with rebinding.swapped(found, route):
                return run(*args, **kwargs)

    return method


class _Routed:
    decode, decode_tiled = _routed("decode"), _routed("decode_tiled")
    encode, encode_tiled = _routed("encode"), _routed("encode_tiled")


@functools.cache
def _routed_class(kind: type) -> type:
    return kind if issubclass(kind, _Routed) else type(kind.__name__, (_Routed, kind), {})


def patch_vae(vae: Any, settings: Settings) -> Any:
    patched = copy.copy(vae)
    patched.__class__ = _routed_class(vae.__class__)  # so the patch survives another node's copy of it
    patched.attnswitch_router = Router(settings)
    return patched
