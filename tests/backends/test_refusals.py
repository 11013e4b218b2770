"""What each backend refuses, and the chain that each kind of machine gets, from descriptions alone."""

import pytest
import torch
from attnswitch.patcher.backends.base import Backend, CallSpec
from attnswitch.patcher.device import EXAMPLES
from attnswitch.patcher.execution.available_routes import chain
from backends.adapter_checks import ADAPTERS
from fake_devices import LIBRARIES, card

WINDOWS = "RTX 4090 (Ada), Windows"
HUGE_MASK = {"bias": True, "queries": 65537, "keys": 65537}
TRAINING = {"grad": True}
REPEATABLE = {"grad": True, "deterministic": True}


def head(size, **spec):
    return {"head_dim": size, "value_dim": size, **spec}


def names(device, fast=False, **spec):
    """Our Triton kernel has tests of its own."""
    return " ".join(name for name in chain(device, CallSpec(**spec), fast) if name != "triton")


@pytest.mark.parametrize(
    ("machine", "bare", "with_every_library"),
    [
        ("Pascal", "efficient chunked", "efficient xformers chunked"),
        ("Volta", "efficient chunked", "efficient xformers chunked"),
        ("Turing", "efficient chunked", "kitchen efficient xformers chunked"),
        *[
            (
                machine,
                "flash cudnn efficient chunked",
                "sage kitchen triton_int8 flash4 flash3 flash2 flash cudnn efficient xformers chunked",
            )
            for machine in ("A100", "RTX 3090", "RTX 4090", "H100")
        ],
        *[
            (
                machine,
                "flash cudnn efficient chunked",
                "sage kitchen triton_int8 flash4 flash2 flash cudnn efficient chunked",
            )
            for machine in ("B200", "RTX 5090")
        ],
        (
            WINDOWS,
            "cudnn efficient chunked",
            "sage kitchen triton_int8 flash4 flash3 flash2 cudnn efficient xformers chunked",
        ),
        ("ROCm", "sdpa chunked", "kitchen flash2 xformers sdpa chunked"),
        ("MPS", "mps chunked", "mps chunked"),
        ("CPU", "cpu chunked", "cpu chunked"),
    ],
)
def test_chain(machine, bare, with_every_library):
    assert names(card(machine)) == bare
    assert names(card(machine, *LIBRARIES), fast=True) == with_every_library


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"form": "padding"}, "flash4 flash3 flash2 flash cudnn efficient xformers chunked"),
        ({"form": "bias"}, "cudnn efficient xformers chunked"),
        ({"form": "bias", "grad": True, "bias_grad": True}, "efficient chunked"),
        ({"dtype": torch.float32}, "efficient xformers chunked"),
        ({"dtype": torch.float64}, "chunked"),
        (head(512), "efficient xformers chunked"),
        ({"form": "segments", "softcap": True}, "flash4 flash3 flash2 chunked"),
        ({"dropout": True}, "flash2 flash efficient xformers chunked"),
        (REPEATABLE, "flash4 flash3 flash2 chunked"),
    ],
)
def test_chain_on_hopper_follows_the_call(spec, expected):
    assert names(card("H100", *LIBRARIES), **spec) == expected


@pytest.mark.parametrize("machine", EXAMPLES)
def test_every_chain_ends_in_chunked_and_is_exact_by_default(machine):
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for form in ("none", "padding", "segments", "groups", "bias"):
            found = chain(card(machine, *LIBRARIES), CallSpec(dtype, form=form))
            assert found[-1] == "chunked" and not {"sage", "kitchen", "triton_int8", "downcast"} & set(found)


WINDOWS_SAGE = "2.2.0+cu130torch2.9.1.post6"


def sage(version):
    return {"versions": {"sageattention": version}}


# A backend, a machine, changes to it, a call, and words of the refusal (None where the call is taken).
@pytest.mark.parametrize(
    ("name", "machine", "changes", "spec", "words"),
    [
        ("flash", "Turing", {}, {}, "needs sm_80"),
        ("flash", WINDOWS, {}, {}, "no flash kernel"),
        ("flash", WINDOWS, {"torch_flash": True}, {}, None),
        ("flash", "ROCm", {"sm": 110}, {}, "needs an NVIDIA GPU"),
        ("flash", "H100", {"sm": 130}, {}, "after sm_121"),
        ("flash", "H100", {}, REPEATABLE, "not deterministic"),
        ("flash", "H100", {}, {"deterministic": True}, None),
        ("flash", "H100", {}, {"softcap": True}, "no softcap"),
        ("flash", "RTX 4090", {}, head(200, grad=True), "193 to 224"),
        ("flash", "RTX 4090", {}, head(256, grad=True), None),
        ("flash", "A100", {}, head(200, grad=True), None),
        ("flash2", "RTX 5090", {}, head(256, grad=True, dropout=True), "with dropout"),
        ("flash2", "H100", {}, {"softcap": True, "dropout": True}, "not both"),
        ("flash2", "H100", {}, {"value_dim": 32}, "same head size"),
        ("flash2", "H100", {"versions": {"flash-attn": "2.0.9"}}, {}, "too old"),
        ("flash2", "ROCm", {}, {"window": True}, "ROCm"),
        ("flash3", "B200", {}, {}, "after sm_90"),
        ("flash3", "H100", {}, {"dropout": True}, "no dropout"),
        ("flash3", "H100", {}, head(256, **REPEATABLE), "not deterministic"),
        ("flash4", "A100", {}, TRAINING, "sm_90"),
        ("flash4", "B200", {}, head(160), "up to 128"),
        ("flash4", "B200", {}, head(256), None),
        ("flash4", "B200", {}, head(256, **REPEATABLE), "deterministic"),
        ("flash4", "RTX 5090", {}, REPEATABLE, "not deterministic"),
        ("cudnn", "H100", {"cudnn": 8907}, {}, "cuDNN 9"),
        ("cudnn", "H100", {}, head(160), "above 128"),
        ("cudnn", "H100", {"cudnn": 92300}, head(160), None),
        ("cudnn", "H100", {"cudnn": 92300}, head(160, grad=True), "no backward pass"),
        ("cudnn", "RTX 5090", {"cudnn": 92300}, head(160), "above 128"),
        ("cudnn", "H100", {}, {"deterministic": True}, "not deterministic"),
        ("cudnn", "H100", {}, {"dropout": True}, "no dropout"),
        ("efficient", "Turing", {}, {"dtype": torch.bfloat16}, "bfloat16 needs sm_80"),
        ("efficient", "Pascal", {}, head(512, dtype=torch.float32), None),
        ("efficient", "H100", {"torch": (2, 12)}, HUGE_MASK, "2^32"),
        ("efficient", "H100", {"torch": (2, 12)}, {"bias": True, "queries": 65536, "keys": 65536}, None),
        ("efficient", "H100", {"torch": (2, 13)}, HUGE_MASK, None),
        ("efficient", "H100", {}, {"strategy": "varlen", "dropout": True}, "dropout"),
        ("xformers", "H100", {"torch": (2, 12)}, HUGE_MASK, "2^32"),
        ("xformers", "RTX 5090", {"versions": {"xformers": "0.0.30"}}, {}, "after sm_90"),
        ("xformers", "H100", {"versions": {"xformers": "0.0.36"}}, {}, "mslk"),
        ("xformers", "H100", {"versions": {"xformers": "0.0.36", "mslk": "0.0.0"}}, {}, "mslk"),
        ("xformers", "H100", {"versions": {"xformers": "0.0.36", "mslk": "1.3.0"}}, {}, None),
        ("xformers", "ROCm", {}, {"dtype": torch.bfloat16}, None),
        ("xformers", "ROCm", {}, {"dtype": torch.float32}, "on ROCm"),
        ("sage", "RTX 4090", {}, {"bias": True}, "no mask"),
        ("sage", "RTX 4090", {}, TRAINING, "no backward pass"),
        ("sage", "RTX 4090", {}, {"exact_only": True}, "full precision"),
        ("sage", "RTX 4090", {}, {"keys": 64}, "fewer than 256 keys"),
        ("sage", "RTX 4090", {}, {"keys": 1000}, "multiple of 64"),
        ("sage", "RTX 4090", {}, {"keys": 32760}, None),
        ("sage", "RTX 4090", {}, {"causal": True, "queries": 512}, "as many queries as keys"),
        ("sage", "RTX 4090", {}, head(160), "limit of 128"),
        ("sage", "RTX 4090", sage("2.0.1"), {"keys": 1000}, "multiple of 64"),
        ("sage", "RTX 4090", sage("2.2.0"), {"keys": 1000}, None),
        ("sage", "B200", sage("2.2.0"), {}, None),
        ("sage", "B200", sage("2.1.1"), {}, "no kernel for sm_100"),
        ("sage", "RTX 5090", {"sm": 121, **sage("2.2.0")}, {}, None),
        ("sage", "Turing", sage("2.2.0"), {}, "no kernel for sm_75"),
        ("sage", "Turing", sage(WINDOWS_SAGE), {}, None),
        ("sage", "RTX 4090", sage(WINDOWS_SAGE), head(256), None),
        ("sage", "H100", sage(WINDOWS_SAGE), head(256), "limit of 128"),
        ("sage", WINDOWS, {"versions": {"triton-windows": None}}, {}, "needs triton"),
        ("kitchen", "Turing", {"versions": {"comfy-kitchen": "0.2.28"}}, {}, "too old"),
        ("kitchen", "Turing", {"versions": {"comfy-kitchen": "0.2.29"}}, {}, None),
        ("kitchen", "Volta", {}, {}, "needs sm_75"),
        ("kitchen", "Turing", {}, {"bias": True}, None),
        ("kitchen", "Turing", {}, {"causal": True}, "no causal mode"),
        ("kitchen", "Turing", {}, {"keys": 4}, "fewer than 256 keys"),
    ],
)
def test_refusal(name, machine, changes, spec, words):
    reasons = ADAPTERS[name].refusals(card(machine, name, **changes), CallSpec(**spec))
    if words is None:
        assert reasons == []
    else:
        assert len(reasons) == 1 and words in reasons[0]


@pytest.mark.parametrize("name", LIBRARIES)
def test_another_library_does_not_pass_for_a_missing_one(name):
    others = card("H100", *(set(LIBRARIES) - {name}))
    assert ADAPTERS[name].refusals(others, CallSpec()) == [f"{next(iter(LIBRARIES[name]))} is not installed"]


@pytest.mark.parametrize(("devices", "features"), [(("cuda",), ()), (("cpu",), ("mask",))])
def test_a_backend_that_names_an_unknown_device_or_feature_is_refused(devices, features):
    with pytest.raises(ValueError, match="Choose from"):
        Backend("plain", "plain torch", devices, (torch.float32,), frozenset(features))
