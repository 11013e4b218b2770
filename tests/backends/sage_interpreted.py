"""Runs SageAttention 1's real Triton kernels on the CPU, and prints relative errors as JSON."""

import json
import sys
from unittest import mock

import sageattention
import torch
from attnswitch.measure import capture
from attnswitch.patcher.backends import sage
from attnswitch.patcher.call import Options
from attnswitch.patcher.device import Device
from exact import exact, tensors

CARD = Device("nvidia", "RTX 3090", 86, libraries=(("sageattention", "1.0.6"),))


def adapter(q, k, v, causal):
    return sage.BACKEND.dense(q, k, v, None, Options(0.17, causal))


def bare(q, k, v, causal):
    return sageattention.sageattn(q, k, v, is_causal=causal, sm_scale=0.17)


def measure(attend, queries, keys, size=64, causal=False):
    q, k, v = tensors(1, 2, queries, keys, size, torch.float16)
    k += 5  # real keys share a large offset, which quantising does not survive unless it is taken off
    expected, original = exact(q, k, v, scale=0.17, causal=causal), k.clone()
    error = (attend(q, k, v, causal) - expected).norm() / expected.norm()
    return {"error": error.item(), "keys_intact": torch.equal(k, original)}


def measure_captured():
    q, k, v = (x[:, :3].half() for x in CAPTURED.tensors)
    expected, original = exact(q, k, v, scale=CAPTURED.options.scale, causal=CAPTURED.options.causal), k.clone()
    error = (sage.BACKEND.dense(q, k, v, None, CAPTURED.options) - expected).norm() / expected.norm()
    return {"error": error.item(), "keys_intact": torch.equal(k, original)}


CAPTURED = capture.load(sys.argv[1], torch.device("cpu"))[0].call
with (
    mock.patch.object(torch.Tensor, "is_cuda", True),
    mock.patch.object(sage.devices, "describe", lambda _: CARD),
):
    results = {
        "captured": measure_captured(),
        "whole tiles": measure(adapter, 70, 256),
        "head 128": measure(adapter, 70, 256, 128),
        "causal": measure(adapter, 256, 256, causal=True),
        "long and ragged": measure(adapter, 16, 4097),
        "short and ragged": measure(adapter, 70, 257),
        "bare, short and ragged": measure(bare, 70, 257),
    }
print(json.dumps(results))
