"""The Sol-Attn adapter on comfy-kitchen's real Python layer, with its CPU reference for the compiled kernel."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.backends.sol import BACKEND
from attnswitch.patcher.execution.offers import offers
from exact import exact, tensors
from standins import card, posing_as

H100 = card("H100", "kitchen")


@pytest.fixture
def launches():
    """What reached the kernel. The library's own checks, key features and count of blocks run before it."""
    with posing_as(H100), ExitStack() as stack:
        kitchen = BACKEND.load()
        cuda, reference, seen = kitchen.backends.cuda, kitchen.backends.eager.sol_attn, []

        def kernel(q, k, v, out, _workspace, _batch, tokens, _heads, _size, _tau, scale, *sinks, **options):
            seen.append(SimpleNamespace(q=q, sinks=sinks[:4], **options))
            order = options["order"].long().transpose(1, 2)[..., None].expand_as(q)
            share = options["topk_count"] / -(-tokens // 64)
            out.scatter_(1, order, reference(*(x.gather(1, order) for x in (q, k, v)), scale=scale, topk_ratio=share))

        def group_rows(features):
            """Compiled too. Each row goes beside the first that is like it; the last row is padding."""
            rows = features[:, :-1].float()
            return (rows @ rows.mT > 0.85).int().argmax(-1).argsort(stable=True)

        def plan(_batch, tokens, *_, **__):
            return {"total": 0, "NTB": -(-tokens // 64)}

        for context in (
            mock.patch.multiple(
                cuda,
                _C=SimpleNamespace(sol_attn=kernel, sol_attn_plan=plan),
                _group_rows=group_rows,
                _wrap_for_dlpack=lambda tensor: tensor,
                _sol_attn_head_dims_rule=kitchen.constraints.sol_attn_head_dims_call_rule((64, 128)),
            ),
            mock.patch.object(kitchen.registry, "get_implementation", lambda *_, **__: cuda.sol_attn),
            mock.patch.object(kitchen, "sol_attn_is_available", lambda _, size: size in (64, 128)),
        ):
            stack.enter_context(context)
        yield seen


def clustered(tokens=1024, clusters=16):
    """Tokens of a few kinds in no order, each of which attends mostly to its own kind."""
    q, k, v = tensors(2, 2, tokens, tokens, 64)
    generator = torch.Generator().manual_seed(1)
    centres = torch.randn(clusters, 64, generator=generator)[torch.randperm(tokens, generator=generator) % clusters]
    return [x.half() for x in (q / 4 + centres, k / 4 + centres, v)]


def error(out, expected):
    return float((out.double() - expected).norm() / expected.norm())


def test_regrouping_finds_scattered_tokens_and_the_output_is_in_the_callers_order(launches):
    q, k, v = clustered()
    out, expected = BACKEND.sparse(q, k, v, 0.17, 0.25), exact(q, k, v, scale=0.17)
    in_place = BACKEND.load().backends.eager.sol_attn(*(x.transpose(1, 2) for x in (q, k, v)), 1, 0.17, topk_ratio=0.25)
    assert error(out, expected) < 0.1 < 0.5 < error(in_place.transpose(1, 2), expected)
    (launch,) = launches
    assert (launch.topk_count, launch.tail, launch.sinks) == (4, 2, (0, 0, 0, 0))
    assert launch.q.data_ptr() == q.data_ptr()


@pytest.mark.parametrize(("density", "blocks"), [(0.0, 1), (0.5, 4), (1.0, 7)])
def test_any_density_becomes_a_count_of_blocks_and_never_the_threshold(launches, density, blocks):
    BACKEND.sparse(*clustered(500), 0.125, density)
    assert launches[0].topk_count == blocks


@pytest.mark.parametrize("strides", ["head-major", "transposed", "misaligned"])
def test_gqa_and_any_strides_give_dense_attention_where_every_block_is_a_neighbour(launches, strides):
    arrange = {
        "head-major": torch.Tensor.contiguous,
        "transposed": lambda x: x.mT.contiguous().mT,
        "misaligned": lambda x: torch.nn.functional.pad(x, (3, 0))[..., 3:],
    }[strides]
    q, k, v = map(arrange, tensors(2, 4, 100, 100, 128, torch.float16, key_heads=2))
    assert error(BACKEND.sparse(q, k, v, 0.17, 0.5), exact(q, k, v, scale=0.17)) < 1e-3


def test_a_build_without_the_kernel_says_so_before_the_library_falls_back(launches):
    with pytest.raises(RuntimeError, match="no Sol-Attn kernel for this GPU at head size 96"):
        BACKEND.sparse(*tensors(1, 1, 256, 256, 96, torch.float16), 0.1, 0.5)
    assert not launches


@pytest.mark.parametrize(
    ("device", "spec", "words"),
    [
        (card("Volta", "kitchen"), {}, "needs sm_75"),
        (card("H100"), {}, "comfy-kitchen is not installed"),
        (card("H100", versions={"comfy-kitchen": "0.2.29"}), {}, "too old"),
        (H100, {"dtype": torch.float32}, "not float32"),
        (H100, {"head_dim": 40, "value_dim": 40}, "head sizes 64, 96, 128, 256, not 40"),
        (H100, {"keys": 512}, "as many queries as keys"),
        (H100, {"bias": True}, "no mask"),
        (H100, {"causal": True}, "no causal mode"),
        (H100, {"grad": True}, "no backward pass"),
        (H100, {"exact_only": True}, "full precision"),
    ],
)
def test_refusal(device, spec, words):
    (reason,) = BACKEND.refusals(device, CallSpec(**spec))
    assert words in reason


@pytest.mark.parametrize("machine", ["Turing", "RTX 4090 (Ada), Windows", "RTX 5090", "ROCm"])
def test_it_takes_self_attention_but_fast_mode_never_turns_sparse(machine):
    device = card(machine, "kitchen")
    assert BACKEND.refusals(device, CallSpec()) == []
    for fast in (False, True):
        assert offers(BACKEND, device, CallSpec(), True, fast) == ([], 'it is sparse, so it needs precision="sparse"')
