"""One of two gloo processes: `python ranks.py RANK RENDEZVOUS_FILE`. Prints its findings as JSON."""

import json
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import attnswitch
import torch
import torch.distributed as dist
from attnswitch.patcher.execution import call_keys
from diffusers import ContextParallelConfig
from diffusers.models import attention_dispatch
from families import build, distance, output
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def findings(model, inputs, stock, backend):
    with attnswitch.patch(model, backend) as handle:
        error = distance(output(model, inputs), stock)
    report = handle.report()
    calls = [[row.backend, row.mask, row.shape] for row in report.calls]
    return {"error": error, "calls": calls, "tuned": report.tuning_seconds > 0, "not_reached": report.not_reached}


def context_parallel(backend):
    model, inputs = build("qwen_image")
    stock = output(model, inputs)
    with mock.patch.object(torch.accelerator, "device_count", lambda: 1):
        model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2))
    return findings(model, inputs, stock, backend)


def faulty_sage(**degree):
    """diffusers' Sage under context parallelism, with a kernel that gives NaN on one rank."""

    def sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse):
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
        out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v) * (torch.nan if dist.get_rank() else 1)
        return (out, scores.logsumexp(-1)) if return_lse else out

    model, inputs = build("wan")
    stock = output(model, inputs)
    with (
        mock.patch.multiple(attention_dispatch, sageattn=sageattn, _CAN_USE_SAGE_ATTN=True),
        mock.patch.object(torch.accelerator, "device_count", lambda: 1),
    ):
        model.set_attention_backend("sage")
        model.enable_parallelism(config=ContextParallelConfig(**degree))
        unguarded = bool(output(model, inputs).isnan().any())
        found = findings(model, inputs, stock, "auto")
        attention_dispatch._AttentionBackendRegistry.set_active_backend(attention_dispatch.AttentionBackendName.NATIVE)
    return found | {"unguarded_is_nan": unguarded}


def tensor_parallel(backend):
    model, inputs = build("pixart")
    stock, mesh = output(model, inputs), init_device_mesh("cpu", (2,))
    for block in model.transformer_blocks:
        for layer in (block.attn1, block.attn2):
            plan = dict.fromkeys(["to_q", "to_k", "to_v"], ColwiseParallel()) | {"to_out.0": RowwiseParallel()}
            parallelize_module(layer, mesh, plan)
            layer.heads //= 2
    return findings(model, inputs, stock, backend)


if __name__ == "__main__":
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", Path(sys.argv[2]).as_uri(), timedelta(seconds=120), world_size=2, rank=rank)
    # Only rank 0 tunes. A collective call in there would find no partner, and time out.
    with mock.patch.object(call_keys, "is_small", lambda *_: rank == 1):
        results = {
            f"{work.__name__} {backend}": work(backend)
            for work in (context_parallel, tensor_parallel)
            for backend in ("auto", "cpu")
        }
        results |= {f"sage {way}": faulty_sage(**{f"{way}_degree": 2}) for way in ("ulysses", "ring")}
    dist.destroy_process_group()
    print(json.dumps(results))
