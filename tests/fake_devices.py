"""Makes the CPU pose as a described GPU, with references in place of the compiled kernels.

with fake_device(card("H100", "flash3")) as launches:
    attnswitch.attention(q, k, v, backend="flash3", strict=True)
assert launches[-1].kernel == "flash3"
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from attnswitch.patcher.checks.self_test import SelfTestResult
from attnswitch.patcher.device import EXAMPLES
from backends import aten_kernels, library_kernels
from backends.libraries import VERSIONS
from backends.references import CARD, Stream

# What each third-party backend needs installed.
LIBRARIES = {
    "flash2": {"flash-attn": VERSIONS["flash-attn"]},
    "flash3": {"flash-attn-3": "3.0.0b1"},
    "flash4": {"flash-attn-4": VERSIONS["flash-attn-4"]},
    "xformers": {"xformers": VERSIONS["xformers"]},
    "sage": {"sageattention": VERSIONS["sageattention"], "triton-windows": "3.7.1"},
    "kitchen": {"comfy-kitchen": VERSIONS["comfy-kitchen"]},
}


def card(name, *backends, versions=None, **changes):
    """The first example machine whose label holds `name`, with these backends' libraries installed."""
    device = next(device for label, device in EXAMPLES.items() if name in label)
    libraries = {key: value for backend in backends for key, value in LIBRARIES.get(backend, {}).items()}
    return replace(device, libraries=tuple((libraries | (versions or {})).items()), **changes)


def _self_test_result(name, device, fresh=False):
    """A child process would see the real CPU."""
    return (
        SelfTestResult(name, "working")
        if name in (*LIBRARIES, "sol")
        else SelfTestResult(name, "refused", "it has no stand-in")
    )


@contextmanager
def fake_device(device):
    """Yields the list of kernel launches."""
    modules, default_stream = {}, Stream(0)
    for distribution, _ in device.libraries:
        modules |= library_kernels.modules_of(distribution)
    with ExitStack() as stack:
        for context in (
            aten_kernels.registered(),
            library_kernels.visible(modules),
            mock.patch.multiple(CARD, device=device, launches=[], cudnn_plans={}, stream=default_stream),
            mock.patch("attnswitch.patcher.device.describe", lambda _: device),
            mock.patch.multiple(
                "attnswitch.patcher.checks.self_test", result_of=_self_test_result, prepare=mock.DEFAULT
            ),
            mock.patch.dict("attnswitch.patcher.hosts.functions._routers", clear=True),  # they remember the device
            mock.patch.object(torch.cuda, "get_device_capability", lambda *_: divmod(device.sm, 10)),
            mock.patch.multiple(
                torch.cuda,
                current_stream=lambda *_: CARD.stream,
                default_stream=lambda *_: default_stream,
                stream=lambda chosen: mock.patch.object(CARD, "stream", chosen),
            ),
        ):
            stack.enter_context(context)
        # The references are many tiny operations, which threads only slow down on a busy machine.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        yield CARD.launches
