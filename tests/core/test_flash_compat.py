import ast
import inspect
import os
import subprocess
import sys

import pytest
import torch
from attnswitch.patcher.execution import log_sum_exp
from attnswitch.patcher.shims import flash_attn as flash
from attnswitch.patcher.shims.flash_attn.rotary import apply_rotary_emb
from backends.libraries import folder_of
from exact import assert_exact, exact, exact_varlen, tensors


@pytest.mark.parametrize("module", [flash.flash_attn_interface, flash.bert_padding])
def test_signatures_are_those_of_flash_attns_source(module):
    source = folder_of("flash-attn") / "flash_attn" / f"{module.__name__.rpartition('.')[2]}.py"
    functions = [node for node in ast.parse(source.read_text()).body if isinstance(node, ast.FunctionDef)]
    public = [f for f in functions if f.name.endswith(("_func", "_forward")) or "pad_input" in f.name]
    assert len(public) in (3, 8)
    for theirs in public:
        ours = inspect.signature(getattr(module, theirs.name)).parameters.values()
        assert [p.name for p in ours] == [argument.arg for argument in theirs.args.args]
        defaults = [p.default for p in ours if p.default is not p.empty]
        assert defaults == [ast.literal_eval(default) for default in theirs.args.defaults]


@pytest.mark.parametrize("queries,keys", [(9, 9), (4, 9), (9, 4)])
@pytest.mark.parametrize(
    "options,meaning",
    [
        ({}, {}),
        ({"causal": True}, {"window": (-1, 0)}),
        ({"window_size": torch.tensor([3, 0])}, {"window": (3, 0)}),
        ({"window_size": (2, 1), "softcap": 2.0, "softmax_scale": 0.5}, {"window": (2, 1), "softcap": 2, "scale": 0.5}),
    ],
)
def test_dense_functions(queries, keys, options, meaning):
    inputs = tensors(2, 4, queries, keys, 8, key_heads=2)
    expected = exact(*inputs, **meaning).transpose(1, 2)
    q, k, v = (x.transpose(1, 2) for x in inputs)
    assert_exact(flash.flash_attn_func(q, k, v, **options), expected)
    assert_exact(flash.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **options), expected)


def test_qkvpacked_and_varlen_functions_with_bert_padding():
    inputs, mask = tensors(2, 2, 6, 6, 8), torch.tensor([[1, 1, 0, 1, 0, 0], [0, 1, 1, 1, 1, 1]])
    qkv = torch.stack([x.transpose(1, 2) for x in inputs], 2)
    assert_exact(flash.flash_attn_qkvpacked_func(qkv), exact(*inputs).transpose(1, 2))
    packed, places, offsets, longest, used = flash.bert_padding.unpad_input(qkv, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 8], 5, [3, 5])
    expected = exact_varlen(*packed.unbind(1), [0, 3, 8], [0, 3, 8], window=(-1, 0))
    rest = offsets, offsets, longest, torch.tensor(longest)
    assert_exact(flash.flash_attn_varlen_qkvpacked_func(packed, offsets, longest, causal=True), expected)
    assert_exact(flash.flash_attn_varlen_kvpacked_func(packed[:, 0], packed[:, 1:], *rest, causal=True), expected)
    assert_exact(flash.flash_attn_varlen_func(*packed.unbind(1), *rest, causal=True), expected)
    assert torch.equal(flash.bert_padding.pad_input(packed, places, 2, 6), qkv * mask[..., None, None, None])


def test_version_1s_functions_keep_their_own_order_of_arguments():
    q, k, v = (x[0].transpose(0, 1) for x in tensors(1, 2, 8, 8, 8))
    cu, other = torch.tensor([0, 3, 8]), torch.tensor([0, 5, 8])
    expected, rest = exact_varlen(q, k, v, [0, 3, 8], [0, 3, 8], scale=0.5, causal=True), (0.0, 0.5, True, False, True)
    assert_exact(flash.flash_attn_unpadded_func(q, k, v, cu, cu.clone(), 5, 5, *rest), expected)
    assert_exact(flash.flash_attn_unpadded_qkvpacked_func(torch.stack([q, k, v], 1), cu, 5, *rest), expected)
    crossed = flash.flash_attn_unpadded_kvpacked_func(q, torch.stack([k, v], 1), cu, other, 5, 5, dropout_p=0.0)
    assert_exact(crossed, exact_varlen(q, k, v, [0, 3, 8], [0, 5, 8]))
    with pytest.raises(NotImplementedError, match="as many keys as queries"):
        flash.flash_attn_unpadded_func(q, k, v, cu, other, 5, 5, *rest)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_rotary_embedding_multiplies_pairs_as_complex_numbers(interleaved, inplace):
    x, angles = tensors(2, 5, 3, 3, 8)[0], torch.arange(24.0).view(8, 3)
    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    expected = x.double()
    turned = torch.complex(expected[..., real], expected[..., imaginary]) * (1j * angles[2:7, None].double()).exp()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    out = apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved, inplace, 2)
    assert_exact(out, expected)
    assert torch.equal(out, x) == inplace
    with pytest.raises(ValueError, match="do not fit"):
        apply_rotary_emb(x, angles.cos(), angles.sin(), seqlen_offsets=4)


def merged(parts):
    """Ring attention's merge of (output as [..., tokens, heads, size], log-sum-exp as [..., heads, tokens])."""
    weights = torch.stack([sums for _, sums in parts]).nan_to_num(posinf=-torch.inf).softmax(0).mT[..., None]
    return (torch.stack([out for out, _ in parts]) * weights).sum(0)


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_the_log_sum_exp_merges_partial_results_as_ring_attention_does(softcap, monkeypatch):
    monkeypatch.setattr(log_sum_exp, "_SCORES_AT_ONCE", 40)
    inputs = tensors(2, 4, 9, 12, 8, key_heads=2)
    q, k, v = (x.transpose(1, 2) for x in inputs)
    forward = flash.flash_attn_interface._flash_attn_forward
    parts = [
        forward(q, k[:, keys], v[:, keys], 0.0, 0.4, causal, -1, -1, softcap, None, False)[:2]
        for keys, causal in [(slice(0, 3), False), (slice(3, 12), True)]
    ]
    assert_exact(merged(parts), exact(*inputs, scale=0.4, softcap=softcap, window=(-1, 0)).transpose(1, 2))


def test_the_packed_log_sum_exp_keeps_to_sequences_and_windows():
    q, k, v = (x[0].transpose(0, 1) for x in tensors(1, 2, 7, 5, 8))
    cu_q, cu_k = torch.tensor([0, 1, 4, 7]), torch.tensor([0, 0, 2, 5])
    out, sums, _, _ = flash.flash_attn_interface._flash_attn_varlen_forward(q, k, v, cu_q, cu_k, 3, 3, 0.0, 1, True, 1)
    assert_exact(out, exact_varlen(q, k, v, cu_q.tolist(), cu_k.tolist(), scale=1, window=(1, 0)))
    seen = [[], [], [0], [0, 1], [2], [2, 3], [3, 4]]
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double())
    expected = torch.stack([scores[:, row, keys].logsumexp(1) for row, keys in enumerate(seen)], 1)
    assert_exact(sums, expected.nan_to_num(neginf=torch.inf))


def test_concatenated_sequences():
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    packed, _, offsets, longest = flash.bert_padding.unpad_input_for_concatenated_sequences(
        torch.arange(8).view(2, 4), lengths
    )
    assert (packed.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize(
    "name,value", [("alibi_slopes", torch.ones(2)), ("return_attn_probs", True), ("block_table", torch.ones(1))]
)
def test_what_it_cannot_honour_is_refused_by_name(name, value):
    q, offsets = torch.ones(4, 2, 8), torch.tensor([0, 4])
    with pytest.raises(NotImplementedError, match=name):
        flash.flash_attn_varlen_func(q, q, q, offsets, offsets, 4, 4, 0.1, **{name: value})


def run(script, *folders):
    paths = [*map(str, folders), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    subprocess.run([sys.executable, "-c", "import attnswitch, torch\n" + script], check=True, env=environment)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="xformers 0.0.35 needs torch 2.10")
def test_the_opt_in_provides_the_import_and_misleads_no_library():
    run(
        """
import importlib.util
assert attnswitch.attention and importlib.util.find_spec("flash_attn") is None
assert attnswitch.provide_flash_attn() and attnswitch.provide_flash_attn()
from flash_attn import flash_attn_func
from flash_attn.flash_attn_interface import flash_attn_varlen_func
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
assert flash_attn_func(*torch.ones(3, 1, 4, 2, 8)).shape == (1, 4, 2, 8)
import transformers.utils, diffusers.utils, diffusers.models.attention_dispatch, xformers.ops
assert not transformers.utils.is_flash_attn_2_available() and not diffusers.utils.is_flash_attn_available()
assert xformers.ops.memory_efficient_attention
import importlib.metadata
(owner,) = importlib.metadata.packages_distributions()["flash_attn"]  # transformers 5.5 fails if there is none
assert owner != "flash-attn" and importlib.metadata.version(owner) == "0"
""",
        folder_of("xformers"),
    )


@pytest.mark.parametrize(
    "file,text,check",
    [
        ("__init__.py", "flash_attn_func = print", "assert not provided and flash_attn.flash_attn_func is print"),
        ("__init__.py", "flash_attn_func = None", "assert provided and flash_attn.flash_attn_func"),
        ("__init__.py", "raise ImportError('undefined symbol')", "assert provided and flash_attn.flash_attn_func"),
        ("cute.py", "", "import flash_attn.cute; assert provided"),
    ],
    ids=["working", "dummy", "broken", "version 4 alone"],
)
def test_a_working_install_is_never_hidden(tmp_path, file, text, check):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / file).write_text(text)
    run(f"provided = attnswitch.provide_flash_attn()\nimport flash_attn\n{check}", tmp_path)
