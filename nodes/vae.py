"""Routes one VAE's attention. The patched VAE shares the loader's weights and its place in memory."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules import model as blocks
from torch import Tensor, nn

from ..patcher import device as devices
from ..patcher import ops
from ..patcher.call import Call, Options
from ..patcher.context import Baseline
from ..patcher.hosts import sdpa
from ..patcher.hosts.swapping import Slot
from ..patcher.routing.router import Router
from ..patcher.settings import Settings
from . import interception, plans
from .attention import Attention, sharing_the_recording, unknown_kernel
from .names import VAE
from .passes import Pass
from .runs import NodeRun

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
    call, context = Call(query, key, value, None, options=Options(q.shape[1] ** -0.5)), router.context("vae", layer)
    avoids_sdpa = devices.describe(q.device).kind == "rocm" and stock is not blocks.pytorch_attention
    if avoids_sdpa and not router.settings.backends:
        router.count_stock(call, context, "torch's attention can crash in a VAE on AMD, so nothing else is tried")
        return stock(q, k, v)

    def run_stock(part: Call) -> Tensor:
        queries, keys, values = (x[:, 0].mT for x in (part.q, part.k, part.v))
        if stock is blocks.normal_attention:  # it takes only as many queries as keys, and a slice has fewer
            return _tokens_first(blocks.slice_attention(queries.mT, keys, values))[:, :, : part.q.shape[2]]
        return _tokens_first(stock(queries, keys, values))

    baseline = Baseline(
        run_stock, unknown_kernel, f"ComfyUI VAE {stock.__name__}", lambda: _tokens_first(stock(q, k, v))
    )
    with sharing_the_recording():
        return router.attend(call, baseline, context).mT.reshape(q.shape)


def _slots(model: nn.Module, router: Router) -> Iterator[Slot]:
    """Each attention block keeps its function in an attribute."""
    for name, module in model.named_modules():
        for slot in _SLOTS:
            if (stock := vars(module).get(slot)) in _STOCK:
                yield Slot(module, slot, functools.partial(_attend, router, name, stock))


def _routed(action: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        router, model = self.attnswitch_router, self.first_stage_model
        original = getattr(super(_Routed, self), action)
        if model is None or interception.is_handling():  # such as a decode that turns to tiles
            return original(*args, **kwargs)
        run = NodeRun(router, VAE, f"attnswitch, VAE {action.replace('_', ' ')}", model=model)
        try:
            handled = interception.handled_by(Pass(run, "vae").route, _slots(model, router))
            with run.naming_the_node(), ops.current(router), handled:
                out = original(*args, **kwargs)
        except BaseException:
            run.end("stopped early")
            raise
        run.end(*plans.add_to_saved(router))
        return out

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
    plans.vae_routers.add(patched.attnswitch_router)
    return patched
