import pytest
from comfy_graphs import difference, node, run, switch, values, workflow

DECODERS = {
    "VAEDecode": {},
    "VAEDecodeTiled": {"tile_size": 128, "overlap": 32, "temporal_size": 64, "temporal_overlap": 8},
}


def decoded(comfy, decoder, backend=None, size=128):
    graph = workflow("sd15", size=size, steps=1, cfg=1.0)
    graph["vae"] = node("VAELoader", vae_name="tiny_vae.safetensors")
    if backend:
        graph["switch"] = node("AttnSwitchVAE", vae=["vae", 0], backend=backend, precision="exact")
    vae = ["switch" if backend else "vae", 0]
    graph["decode"] = node(decoder, samples=["sample", 0], vae=vae, **DECODERS[decoder])
    graph["result"] = node("TinyResult", value=["decode", 0])
    start = len(comfy.log())
    return values(comfy.run(graph)["outputs"]["result"]), comfy.log()[start:]


@pytest.mark.parametrize("decoder", DECODERS)
def test_one_vae_is_routed_and_the_loaders_own_stays_stock(comfy, decoder):
    stock, _ = decoded(comfy, decoder)
    patched, log = decoded(comfy, decoder, "chunked")
    assert 0 < difference(patched, stock) < 2e-5
    assert log.count("attnswitch, VAE decode") == 1 and "on chunked" in log
    assert "Requested to load" not in log
    again, log = decoded(comfy, decoder)
    assert again.tobytes() == stock.tobytes() and "attnswitch" not in log


def test_a_call_that_stays_on_stock_gives_stocks_bits(comfy):
    (stock, _), (patched, log) = (decoded(comfy, "VAEDecode", backend) for backend in (None, "stock"))
    assert patched.tobytes() == stock.tobytes() and "1 on stock" in log


def test_auto_tunes_a_large_call_against_the_vaes_own_attention(comfy):
    stock, _ = decoded(comfy, "VAEDecode", size=256)
    patched, log = decoded(comfy, "VAEDecode", "auto", size=256)
    assert difference(patched, stock) < 2e-5
    assert "VAE decode: 1 attention call" in log
    assert any("ComfyUI VAE" in path.read_text() for path in (comfy.base / "attnswitch").glob("plan*.json"))


def test_a_saved_plan_holds_the_vaes_calls_and_one_that_lacks_them_says_so(comfy):
    def decode(size, plan=""):
        graph = workflow("sd15", switch(), size=size, steps=1, cfg=1.0)
        graph["report"]["inputs"]["save_plan"] = not plan
        graph["vae"] = node("VAELoader", vae_name="tiny_vae.safetensors")
        graph["switch"] = node("AttnSwitchVAE", vae=["vae", 0], backend="auto", precision="exact", plan=plan)
        graph["decode"] = node("VAEDecode", samples=["report", 0], vae=["switch", 0])
        graph["result"] = node("TinyResult", value=["decode", 0])
        start = len(comfy.log())
        return comfy.run(graph)["outputs"]["report"]["text"][0], comfy.log()[start:]

    name = decode(208)[0].split()[-1]
    assert "ComfyUI VAE" in (comfy.base / "output" / name).read_text()
    assert "The plan lacks" not in decode(208, name)[1]
    assert "The plan lacks some calls" in decode(384, name)[1]


def test_nothing_is_raced_in_a_vae_on_amd(comfy):
    graph = workflow("sd15", size=256, steps=1, cfg=1.0)
    graph["vae"] = node("VAELoader", vae_name="tiny_vae.safetensors")
    graph["switch"] = node("AttnSwitchVAE", vae=["vae", 0], backend="auto", precision="exact")
    graph["decode"] = node("TinyAmdDecode", samples=["sample", 0], vae=["switch", 0])
    graph["result"] = node("TinyResult", value=["decode", 0])
    (reason,) = comfy.run(graph)["outputs"]["result"]["state"][0]["calls"]
    assert "can crash in a VAE on AMD" in reason


def test_a_plan_with_dense_last_steps_keeps_its_vae_on_the_pinned_route(comfy):
    def decoded(**plan):
        graph = workflow("sd15", switch("auto", "fast", exact_last_steps=1, **plan), size=64)
        graph["load_vae"] = node("VAELoader", vae_name="tiny_vae.safetensors")
        graph["vae"] = node("AttnSwitchVAE", vae=["load_vae", 0], **switch("downcast", "fast", **plan)[1])
        graph["decode"] = node("VAEDecode", vae=["vae", 0], samples=["report", 0])
        graph["result"]["inputs"]["value"], graph["report"]["inputs"]["save_plan"] = ["decode", 0], True
        start = len(comfy.log())
        done = run(comfy, graph)
        assert "VAE decode: 1 attention call: 1 on downcast" in comfy.log()[start:]
        return done

    first = decoded()
    assert decoded(plan=first.text.split()[-1]).values.tobytes() == first.values.tobytes()
