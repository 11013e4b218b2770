import copy
import inspect
import io
from concurrent.futures import ThreadPoolExecutor

import attnswitch
import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from attnswitch.measure.meters import with_peak_memory
from diffusers.hooks import apply_group_offloading
from diffusers.models import attention_processor as processors
from exact import assert_exact, exact, tensors
from fakes import Attend, rows
from families import build, distance, output, randomise, sd_pipeline
from peft import LoraConfig

CPU = torch.device("cpu")


def total(handle):
    return sum(row.count for row in handle.report().calls)


def attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


def test_a_pipeline_has_its_denoiser_controlnet_and_vae_reached():
    pipe = sd_pipeline(controlnet=True)
    pipe.set_progress_bar_config(disable=True)

    def generate():
        control, generator = torch.ones(1, 3, 16, 16), torch.Generator().manual_seed(0)
        return pipe("a cat", control, num_inference_steps=2, generator=generator, output_type="pt").images

    stock = generate()
    with attnswitch.patch(pipe, "chunked") as handle:
        before = {name.split(".")[0] for name in handle.report().not_reached}
        assert distance(generate(), stock) < 1e-4
    assert before == {"unet", "controlnet", "vae"}
    assert handle.report().not_reached == {}  # text to image has no use for the VAE's encoder
    assert torch.equal(generate(), stock)


def test_a_patch_changes_no_state_and_comes_off_without_trace(tmp_path):
    model, inputs = build("sd15")
    before, keys, stock = attributes(model), list(model.state_dict()), output(model, inputs)
    attention = model.mid_block.attentions[0].transformer_blocks[0].attn1
    signature = inspect.signature(attention.forward)
    attnswitch.patch(model, "chunked")
    assert list(model.state_dict()) == keys
    assert inspect.signature(attention.forward) == signature
    model.save_pretrained(tmp_path)
    assert torch.equal(output(type(model).from_pretrained(tmp_path), inputs), stock)
    attnswitch.unpatch(model)
    attnswitch.unpatch(model)
    assert attributes(model) == before
    assert torch.equal(output(model, inputs), stock)


def test_patching_twice_replaces_the_first_patch():
    model, inputs = build("pixart")
    first, second = attnswitch.patch(model, "cpu"), attnswitch.patch(model, "chunked")
    first.remove()
    output(model, inputs)
    assert (total(first), total(second)) == (0, 4)


def test_a_patch_does_not_leak_even_after_an_interrupt():
    model, inputs = build("pixart")
    other, _ = build("pixart")
    handle = attnswitch.patch(model, "chunked")

    def interrupt(*_):
        raise KeyboardInterrupt

    model.transformer_blocks[0].attn1.to_q.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        output(model, inputs)
    output(other, inputs)
    assert total(handle) == 0


def pickled(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_on_its_own(duplicate):
    model, inputs = build("pixart")
    stock, before = output(model, inputs), attributes(model)
    handle = attnswitch.patch(model, "chunked")
    patched, second = output(model, inputs), duplicate(model)
    handle.remove()
    model.transformer_blocks[0].attn1.to_q.weight.data.zero_()
    assert torch.equal(output(second, inputs), patched)
    assert total(handle) == 4
    attnswitch.unpatch(second)
    assert torch.equal(output(second, inputs), stock)
    assert attributes(second) == before


@pytest.mark.parametrize("patch_first", [True, False])
def test_lora(patch_first):
    model, inputs = build("flux")
    plain = output(model, inputs)
    handle = attnswitch.patch(model, "chunked") if patch_first else None
    model.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False))
    with handle or attnswitch.patch(model, "chunked") as handle:
        patched = output(model, inputs)
    assert distance(patched, output(model, inputs)) < 1e-5 < 1e-3 < distance(patched, plain)
    assert total(handle) == 2


def accelerate_offload(model):
    cpu_offload(model, CPU)
    return lambda: remove_hook_from_module(model, recurse=True)


def diffusers_hook(model):
    from diffusers.hooks import HookRegistry, ModelHook

    apply_group_offloading(model, CPU, offload_type="leaf_level")
    registry = HookRegistry.check_if_exists_or_initialize(model.transformer_blocks[0].attn2)
    registry.register_hook(ModelHook(), "other")
    return lambda: registry.remove_hook("other")


@pytest.mark.parametrize("offload", [accelerate_offload, diffusers_hook])
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("unpatch_first", [True, False])
def test_offload_hooks_and_the_patch_come_and_go_in_any_order(offload, patch_first, unpatch_first):
    model, inputs = build("pixart")
    stock = output(model, inputs)
    handle = attnswitch.patch(model, "chunked") if patch_first else None
    remove_hooks = offload(model)
    handle = handle or attnswitch.patch(model, "chunked")
    assert distance(output(model, inputs), stock) < 1e-5
    for step in (handle.remove, remove_hooks) if unpatch_first else (remove_hooks, handle.remove):
        step()
        assert distance(output(model, inputs), stock) < 1e-5
    assert total(handle) == (4 if unpatch_first else 8)


def test_autocast():
    model, inputs = build("pixart")
    exactly = output(model, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        stock = output(model, inputs)
        with attnswitch.patch(model, "chunked", strict=True) as handle:
            patched = output(model, inputs)
    assert distance(patched, exactly) < 2 * distance(stock, exactly)
    assert {row.dtype for row in handle.report().calls} == {"bfloat16"}


def test_two_threads_with_two_models():
    jobs = [build("pixart"), build("flux"), build("sd3")]
    expected = [output(*job) for job in jobs]
    handles = [attnswitch.patch(jobs[0][0], "chunked"), attnswitch.patch(jobs[1][0], "cpu")]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda job: [output(*job) for _ in range(10)], jobs))
    assert all(distance(out, stock) < 1e-5 for outs, stock in zip(results, expected, strict=True) for out in outs)
    assert [total(handle) for handle in handles] == [40, 20]
    assert [{row.backend for row in handle.report().calls} for handle in handles] == [{"chunked"}, {"cpu"}]


@pytest.mark.parametrize("kind", [processors.IPAdapterAttnProcessor2_0, processors.IPAdapterAttnProcessor])
def test_ip_adapter_keeps_its_meaning_and_its_calls_are_counted(kind):
    torch.manual_seed(0)
    layer = randomise(processors.Attention(16, 24, heads=2, dim_head=8, processor=kind(16, 24, (4,), 0.7)))
    inputs = torch.randn(2, 10, 16), (torch.randn(2, 6, 24), [torch.randn(2, 1, 4, 24)])
    with torch.no_grad():
        stock = layer(*inputs)
        for backend in ("chunked", "auto"):
            layer.processor.scale = [0.7]
            with attnswitch.patch(layer, backend) as handle:
                assert distance(layer(*inputs), stock) < 1e-5
                layer.processor.scale = [0]
                assert distance(layer(*inputs), stock) > 1e-2
            assert total(handle) == 3


@pytest.mark.parametrize("make", [processors.AttnProcessor, lambda: processors.SlicedAttnProcessor(1)])
def test_classic_processors_match_and_stop_building_the_scores(make):
    model, inputs = build("sd15")
    model.set_attn_processor(make())
    stock = output(model, inputs)
    with attnswitch.patch(model):
        assert torch.equal(output(model, inputs), stock)
    with attnswitch.patch(model, "cpu", strict=True) as handle:
        assert distance(output(model, inputs), stock) < 1e-5
    assert {row.mask for row in handle.report().calls} == {"none", "padding"}
    assert not handle.report().not_reached

    layer, tokens = processors.Attention(16, heads=2, dim_head=8, processor=make()), torch.randn(1, 4200, 16)
    with torch.no_grad():
        stock, stock_mb = with_peak_memory(lambda: layer(tokens), CPU)
        attnswitch.patch(layer)
        patched, patched_mb = with_peak_memory(lambda: layer(tokens), CPU)
    assert distance(patched, stock) < 1e-5
    assert patched_mb < stock_mb / 10


@torch.no_grad()
def test_a_processor_that_edits_and_stores_attention_maps_keeps_its_meaning():
    maps = []

    def editing(attn, states, encoder_hidden_states=None, attention_mask=None):
        q, k, v = (attn.head_to_batch_dim(project(states)) for project in (attn.to_q, attn.to_k, attn.to_v))
        weights = attn.get_attention_scores(q, k)
        weights = weights * torch.linspace(1, 3, 9)
        maps.append(weights.mean(0))
        return torch.bmm(weights, v)

    layer, tokens = processors.Attention(16, heads=2, dim_head=8, processor=editing), torch.randn(1, 9, 16)
    stock = layer(tokens)
    handle = attnswitch.patch(layer, "chunked")
    patched = layer(tokens)
    assert torch.equal(patched, stock)
    assert torch.equal(*maps)
    assert list(handle.report().not_reached) == ["Attention"]


def helper(x):
    return F.scaled_dot_product_attention(x, x, x)


class ThroughHelper(torch.nn.Module):
    def forward(self, x):
        return helper(x)


class Outer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = ThroughHelper()

    def forward(self, x):
        return F.scaled_dot_product_attention(self.inner(x), x, x)


class Unrecognisable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = {"call": helper}

    def forward(self, x):
        return self.table["call"](x)


@pytest.mark.parametrize(
    "model,calls", [(torch.nn.Sequential(ThroughHelper(), Outer()), 3), (torch.nn.Sequential(Unrecognisable()), 1)]
)
def test_any_module_is_reached_and_nested_calls_count_once(model, calls):
    x = tensors(1, 2, 8, 8, 8)[0]
    stock = model(x)
    with attnswitch.patch(model, "chunked") as handle:
        assert_exact(model(x), stock)
    assert rows(handle.report()) == [("chunked", "none", calls)]


def test_the_models_own_error_is_raised_as_torch_raises_it():
    model, (q, k, v) = Attend(), tensors(1, 2, 8, 8, 8)
    attnswitch.patch(model, "chunked")
    with pytest.raises(RuntimeError, match="same dtype"):
        model(q, k.double(), v)
    assert_exact(model(q, k, v), exact(q, k, v))


def test_patching_something_else_names_what_to_pass():
    with pytest.raises(ValueError, match="Cannot patch a str. Pass a diffusers pipeline"):
        attnswitch.patch("runwayml/stable-diffusion-v1-5")


def classic_layer(**options):
    torch.manual_seed(0)
    return processors.Attention(256, heads=4, processor=processors.AttnProcessor(), **options), torch.randn(1, 512, 256)


def test_a_classic_processor_keeps_its_gradients_where_rows_have_no_live_key():
    layer, tokens = classic_layer()
    mask = torch.randn(1, 512, 512)
    mask[:, 200:] = torch.finfo().min
    stock = layer(tokens, attention_mask=mask)
    attnswitch.patch(layer, "cpu")
    patched = layer(tokens, attention_mask=mask)
    assert distance(*(torch.autograd.grad(out.sum(), layer.to_v.weight)[0] for out in (patched, stock))) < 1e-5


def test_a_classic_processors_stock_route_runs_under_the_callers_autocast():
    layer, tokens = classic_layer(upcast_attention=True)
    mask = torch.randn(1, 1, 512)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        stock = layer(tokens, attention_mask=mask)
        attnswitch.patch(layer, plan=attnswitch.Plan())
        assert torch.equal(layer(tokens, attention_mask=mask), stock)


@torch.no_grad()
def test_a_data_parallel_replica_runs_its_own_weights():
    layer, tokens = classic_layer()
    handle = attnswitch.patch(layer, "cpu")
    replica = layer._replicate_for_data_parallel()
    replica._modules["to_v"] = torch.nn.Identity()
    assert distance(replica(tokens), layer(tokens)) > 0.1
    assert total(handle) == 2


def test_a_model_with_no_attention_is_not_said_to_have_any():
    model = torch.nn.Linear(2, 2)
    handle = attnswitch.patch(model)
    model(torch.ones(2))
    assert handle.report().not_reached == {"Linear": "no attention was found in it"}
