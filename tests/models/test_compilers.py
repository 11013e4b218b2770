import shutil
import subprocess
import sys
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher.device import version_pair
from attnswitch.patcher.shims.flash_attn import flash_attn_func
from exact import assert_exact, exact, exact_varlen, tensors
from fakes import Attend, keep, rows
from families import build, distance, output, text_mask
from torch._dynamo.testing import CompileCounterWithBackend

pytestmark = pytest.mark.skipif(
    version_pair(torch.__version__) < (2, 8), reason="older compilers cannot trace a torch function mode"
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_one_graph_serves_every_prompt():
    model, inputs = build("pixart")
    prompts = [{**inputs, "encoder_attention_mask": text_mask(*counts)} for counts in [(9, 3), (2, 11), (12, 12)]]
    expected = [output(model, prompt) for prompt in prompts]
    handle, counter = attnswitch.patch(model, "cpu", strict=True), CompileCounterWithBackend("aot_eager")
    model = torch.compile(model, backend=counter, fullgraph=True)
    for prompt, stock in zip(prompts, expected, strict=True):
        assert distance(output(model, prompt), stock) < 1e-5
    assert counter.frame_count == 1
    assert sum(row.count for row in handle.report().calls) == 12
    assert "padding" in {row.mask for row in handle.report().calls}
    assert not handle.report().not_reached


def test_repeated_blocks_share_one_graph_and_keep_their_names_and_steps():
    from diffusers import WanTransformer3DModel

    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 16}
    model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=10, **sizes)
    counter, timesteps, tables = CompileCounterWithBackend("aot_eager"), torch.tensor([900, 500, 100]), []
    handle = attnswitch.patch(model, "downcast", "fast", fast_steps=(1, -1), exact_layers="blocks.7.attn1")
    for compiles in (False, True):
        if compiles:
            model.compile_repeated_blocks(backend=counter, fullgraph=True)
        with torch.no_grad():
            for t in timesteps:
                model(torch.ones(1, 4, 2, 8, 8), t[None], torch.ones(1, 5, 16))
        tables.append([(row.layer, row.step, "float" in row.route) for row in handle.report().layers])
        handle.reset()
    assert counter.frame_count == 1
    assert tables[0] == tables[1] and (len(tables[0]), sum(row[2] for row in tables[0])) == (60, 19)


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("cl")), reason="inductor needs a C++ compiler")
def test_inductor_forward_and_backward():
    def work(q, k, v, mask):
        return attnswitch.attention(q * 2, k, v, mask, backend="cpu").transpose(1, 2).flatten(2).sin()

    inputs, fast = [x.requires_grad_() for x in tensors(2, 2, 16, 16, 8)], torch.compile(work, fullgraph=True)
    for mask in (keep(16, 9, 1), keep(16, 4, 4)):
        out = fast(*inputs, mask)
        expected = exact(inputs[0] * 2, *inputs[1:], mask).transpose(1, 2).flatten(2).sin()
        assert_exact(out, expected)
        for ours, theirs in zip(*(torch.autograd.grad(x.sum(), inputs) for x in (out, expected)), strict=True):
            assert_exact(ours, theirs)


def test_compiled_training_on_auto_stays_on_stock_and_says_so():
    model, inputs = Attend(), [x.requires_grad_() for x in tensors(2, 2, 16, 16, 8)]
    handle = attnswitch.patch(model)
    out = torch.compile(model, backend="aot_eager", fullgraph=True)(*inputs, keep(16, 9, 1))
    assert_exact(out, exact(*inputs, keep(16, 9, 1)))
    assert "need gradients stay on stock" in str(handle.report())


def test_autocast_in_a_compiled_graph():
    model, inputs = Attend(), tensors(2, 2, 16, 16, 8)
    handle = attnswitch.patch(model, "cpu")
    with torch.autocast("cpu", torch.bfloat16):
        out = torch.compile(model, backend="aot_eager", fullgraph=True)(*inputs, keep(16, 9, 1))
    assert out.dtype == torch.bfloat16
    assert_exact(out, exact(*(x.bfloat16() for x in inputs), keep(16, 9, 1)))
    assert rows(handle.report()) == [("cpu", "padding", 1)]


class Packed(torch.nn.Module):
    def forward(self, q, k, v, offsets):
        return attnswitch.varlen_attention(q, k, v, offsets, offsets, causal=True)


CAPTURES = {
    "export": lambda model, inputs: torch.export.export(model, inputs, strict=False).module(),
    "strict export": lambda model, inputs: torch.export.export(model, inputs, strict=True).module(),
    "compile": lambda model, inputs: torch.compile(model, backend="aot_eager", fullgraph=True),
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none
    CAPTURES["trace"] = torch.jit.trace


@pytest.mark.parametrize("how", CAPTURES)
def test_no_capture_bakes_in_the_examples_mask_or_offsets(how):
    model, inputs = Attend(), tensors(2, 2, 16, 16, 8)
    attnswitch.patch(model, "cpu")
    captured = CAPTURES[how](model, (*inputs, keep(16, 9, 1)))
    for mask in (keep(16, 9, 1), keep(16, 3, 14)):
        assert_exact(captured(*inputs, mask), exact(*inputs, mask))

    inputs = [x[0].transpose(0, 1).clone().requires_grad_() for x in inputs]
    captured = CAPTURES[how](Packed(), (*inputs, torch.tensor([0, 4, 16])))
    for offsets in ([0, 4, 16], [0, 11, 16]):
        out, expected = (
            captured(*inputs, torch.tensor(offsets)),
            exact_varlen(*inputs, offsets, offsets, window=(-1, 0)),
        )
        assert_exact(out, expected)
        assert_exact(*(torch.autograd.grad(x.sin().sum(), inputs[1])[0] for x in (out, expected)))


def test_a_cuda_graph_capture_reads_no_mask():
    inputs, mask = tensors(2, 2, 16, 16, 8), keep(16, 9, 1)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
        mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError),
    ):
        dense = attnswitch.attention(*inputs, mask, backend="chunked")
        packed = Packed()(*(x[0].transpose(0, 1) for x in inputs), torch.tensor([0, 16]))
    assert_exact(dense, exact(*inputs, mask))
    assert_exact(packed, exact(*inputs, causal=True)[0].transpose(0, 1))
    assert attnswitch.report().calls[0].reason == "a CUDA graph is being captured"


def test_vmap_gives_torchs_result():
    inputs, masks = tensors(2, 2, 16, 16, 8), torch.stack([keep(16, 9, 1), keep(16, 2, 5)])
    out = torch.vmap(lambda mask: attnswitch.attention(*inputs, mask, backend="chunked"))(masks)
    assert_exact(out[1], exact(*inputs, masks[1]))


def test_the_code_can_be_loaded_twice():
    script = """
import importlib.util, sys, torch, attnswitch
spec = importlib.util.spec_from_file_location("node-pack", attnswitch.__file__)
sys.modules["node-pack"] = second = importlib.util.module_from_spec(spec)
spec.loader.exec_module(second)
class Packed(torch.nn.Module):
    def forward(self, x, offsets):
        first = attnswitch.varlen_attention(x, x, x, offsets, offsets, backend="cpu")
        return first - second.varlen_attention(x, x, x, offsets, offsets, backend="chunked")
inputs = torch.randn(9, 2, 8), torch.tensor([0, 4, 9])
assert torch.export.export(Packed(), inputs).module()(*inputs).abs().max() < 1e-5
assert [[row.backend for row in copy.report().calls] for copy in (attnswitch, second)] == [["cpu"], ["chunked"]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_dynamic_shapes_compile_once():
    model = Attend()
    attnswitch.patch(model, "cpu")
    fast = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    windowed = torch.compile(flash_attn_func, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (11, 19):
        inputs = tensors(2, 3, tokens, tokens, 8)
        assert_exact(fast(*inputs, keep(tokens, 9, 1)), exact(*inputs, keep(tokens, 9, 1)))
        out = windowed(*(x.transpose(1, 2).clone() for x in inputs), causal=True, window_size=(4, 0))
        assert_exact(out.transpose(1, 2), exact(*inputs, window=(4, 0)))


def test_a_compiled_model_follows_a_new_patch():
    model, inputs = Attend(), tensors(2, 3, 11, 11, 8)
    fast = torch.compile(model, backend="aot_eager", fullgraph=True)
    for backend in ("cpu", "chunked"):
        handle = attnswitch.patch(model, backend)
        assert_exact(fast(*inputs), exact(*inputs))
        assert rows(handle.report()) == [(backend, "none", 1)]


def test_torch_func_differentiates_packed_calls():
    q, k, v = (x[0].transpose(0, 1) for x in tensors(1, 2, 9, 9, 8))
    ours = torch.func.grad(lambda k: Packed()(q, k, v, torch.tensor([0, 4, 9])).sin().sum())(k)
    assert_exact(
        ours, torch.func.grad(lambda k: exact_varlen(q, k, v, [0, 4, 9], [0, 4, 9], window=(-1, 0)).sin().sum())(k)
    )
