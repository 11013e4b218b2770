import re
import time

import numpy
import pytest
from attnswitch.patcher.routing.counts import _FEWEST_TIMINGS
from comfy_graphs import difference, node, run, sparse, switch, workflow
from comfy_server import ComfyError

ROUNDING = 2e-5  # relative, after two float32 steps
LORA, COMPILE = ("TinyLora", {}), ("TinyCompile", {})


def override(kind):
    return "TinyOverride", {"kind": kind}


def summary(text):
    return re.search(r".*attention call.*", text)[0]


def calls(text, on=r"\w+"):
    return sum(map(int, re.findall(rf"(\d+) on {on}", summary(text))))


def saved_plan(comfy, graph):
    """The run, and the name of its plan."""
    graph["report"]["inputs"]["save_plan"] = True
    done = run(comfy, graph)
    return done, done.text.split()[-1]


def advice(text):
    return "".join(re.findall(r"To repeat that run, (.*?AttnSwitch \w+(?: to 0)?)[.;]", " ".join(text.split())))


@pytest.mark.parametrize(
    ("name", "options", "count", "form"),
    [
        ("sd15", {}, 12, "none"),
        ("sd15", {"condition": "area"}, 24, "none"),
        ("sd15", {"condition": "control"}, 16, "none"),
        ("flux", {}, 4, "none"),
        ("flux", {"condition": "style", "cfg": 1.0}, 4, "bias"),
        ("flux", {"condition": "regions", "size": 384, "tokens": 48, "cfg": 1.0}, 4, "groups"),
        ("wan", {}, 4, "none"),
        ("hunyuan_video", {"live": 11}, 8, "padding"),
        ("ltxv", {"live": 11}, 4, "padding"),
        ("qwen_image", {"live": 11}, 2, "padding"),
        ("pixart", {}, 4, "none"),
        ("hunyuan_dit", {}, 6, "none"),
        ("z_image", {}, 6, "none"),
        ("ltx2", {"live": 11}, 12, "padding"),
    ],
)
def test_patched_latents_agree_with_stock_and_stock_stays_stock(comfy, name, options, count, form):
    stock = run(comfy, workflow(name, **options))
    assert "not patched" in stock.text
    for backend in ("auto", "chunked"):
        patched = run(comfy, workflow(name, switch(backend, strict=True), **options))
        assert difference(patched.values, stock.values) < ROUNDING
        assert calls(patched.text) == count
        assert "Not reached" not in patched.text
        assert re.search(rf"float32 +{form}", patched.text), patched.text
    assert calls(patched.text, "chunked") == count
    assert (patched.values != stock.values).any(), "another kernel rounds differently"
    assert run(comfy, workflow(name, **options)).values.tobytes() == stock.values.tobytes()


@pytest.mark.parametrize("backend", ["auto", "chunked", "cpu"])
def test_every_calling_convention_means_what_it_means_in_fp64(comfy, backend):
    done = run(comfy, workflow("flux", switch(backend), ("TinyCalls", {"count": 60}), steps=1, cfg=1.0))
    assert calls(done.text) == len(done.state["calls"]) == 60
    assert max(done.state["calls"]) < 1e-5


def test_the_stock_backend_gives_stocks_bits_in_half_precision(comfy):
    half = ("ModelComputeDtype", {"dtype": "bf16"})
    stock = run(comfy, workflow("hunyuan_video", half, live=11))
    patched = run(comfy, workflow("hunyuan_video", half, switch("stock"), live=11))
    assert patched.values.tobytes() == stock.values.tobytes()
    assert "bfloat16" in patched.text


@pytest.mark.parametrize("other", [LORA, override("sharpen")], ids=["lora", "override"])
def test_another_node_keeps_its_effect_before_and_after_the_patch(comfy, other):
    plain, expected = run(comfy, workflow("flux")), run(comfy, workflow("flux", other))
    assert difference(expected.values, plain.values) > 0.01
    for order in ([other, switch("chunked")], [switch("chunked"), other]):
        patched = run(comfy, workflow("flux", *order))
        assert difference(patched.values, expected.values) < ROUNDING
        assert calls(patched.text, "chunked") == 4


@pytest.mark.parametrize(("kind", "label"), [("split", "split"), ("quantised", "quantised")])
def test_another_nodes_choice_of_kernel_becomes_stock(comfy, kind, label):
    plain, theirs = run(comfy, workflow("flux")), run(comfy, workflow("flux", override(kind)))
    kept = run(comfy, workflow("flux", switch(), override(kind)))
    assert kept.values.tobytes() == theirs.values.tobytes()
    assert calls(kept.text, "stock") == 4 and f"model ({label})" in kept.text
    named = run(comfy, workflow("flux", override(kind), switch("chunked", strict=True)))
    assert calls(named.text, "chunked") == 4 and difference(named.values, plain.values) < ROUNDING


@pytest.mark.parametrize("kind", ["slightly_sharper", "sharper_later"])
def test_an_override_that_computes_something_else_keeps_its_say_and_is_named(comfy, kind):
    theirs, start = run(comfy, workflow("flux", override(kind))), len(comfy.log())
    patched = run(comfy, workflow("flux", switch("chunked"), override(kind)))
    assert patched.values.tobytes() == theirs.values.tobytes()
    named = f"{kind} in tiny_pack/packs.py: this node"
    assert named in patched.text and named in comfy.log()[start:] and "ypass" not in patched.text
    with pytest.raises(ComfyError, match=f"AttnSwitch Model, backend: No call reached chunked .*{kind}"):
        comfy.run(workflow("flux", switch("chunked", strict=True), override(kind)))


@pytest.mark.parametrize(("kind", "count"), [("without_options", 12), ("on_torch", 12), ("by_hand", 10)])
def test_attention_in_another_packs_code_is_routed_or_named(comfy, kind, count):
    other = ("TinyReplace", {"kind": kind})
    theirs, patched = (run(comfy, workflow("sd15", other, *more)) for more in ([], [switch("chunked")]))
    assert difference(patched.values, theirs.values) < ROUNDING
    assert calls(patched.text, "chunked") == count
    assert ("by_hand in tiny_pack/packs.py: it computes" in patched.text) == (kind == "by_hand")


def test_a_request_for_float32_gets_float32_attention(comfy):
    done = run(comfy, workflow("flux", switch("cpu"), ("TinyUpcast", {}), steps=1, cfg=1.0))
    dtype, misrounded = done.state["calls"]
    assert dtype == "torch.float16" and misrounded < 0.02 and re.search(r"float32 +none +cpu", done.text)


def test_the_report_and_the_console_open_with_a_verdict(comfy):
    start = len(comfy.log())
    lines = run(comfy, workflow("flux", switch(), steps=4)).text.splitlines()
    assert re.match(r"Attention took (about \d+|under 1)% of the sampling time", lines[0])
    assert lines[1].startswith("No time was saved") and lines[0] in comfy.log()[start:]


def test_the_sparse_node_and_the_model_node_combine_in_either_order(comfy):
    for order in (1, -1):
        nodes = [switch("chunked"), sparse(0.07, 0.3, 0.9)][::order]
        asked = run(comfy, workflow("flux", *nodes, ("TinySteps", {}))).state["settings"]
        assert (asked["backend"], asked["precision"]) == (["chunked"], "sparse")
        assert (asked["error_budget"], asked["sparse_share"]) == (0.07, [0.3, 0.9])
    with pytest.raises(ComfyError, match="AttnSwitch Sparse, start_percent: it is 0.8"):
        comfy.run(workflow("flux", sparse(0.1, 0.8, 0.5)))


def test_the_sparse_node_is_sparse_in_its_steps_alone_and_keeps_to_its_budget(comfy):
    nodes = switch("cpu"), sparse(0.1, 0.2, 0.8), ("TinyClusters", {})
    done = run(comfy, workflow("wan", *nodes, steps=5, cfg=1.0))
    first, *middle, last = done.state["calls"]
    assert max(first, last) < 1e-5 < min(middle) and max(middle) < 0.1, done.text
    assert re.search(r"  3  .*/sparse.* \d+% +\d+\.\d+%", done.text), done.text


def test_start_percent_is_a_noise_level_and_the_last_steps_can_stay_dense(comfy):
    graph = workflow("wan", switch("cpu"), sparse(exact_last_steps=1), ("TinyClusters", {}), cfg=1.0)
    given = graph["sample"]["inputs"]
    graph["sigmas"] = node("ManualSigmas", sigmas="1.0, 0.994, 0.988, 0.981, 0.9, 0.7, 0.4, 0")
    graph["euler"] = node("KSamplerSelect", sampler_name="euler")
    shared = {key: given[key] for key in ("model", "positive", "negative", "cfg", "latent_image")}
    graph["sample"] = node(
        "SamplerCustom", **shared, add_noise=True, noise_seed=0, sampler=["euler", 0], sigmas=["sigmas", 0]
    )
    # At Wan's shift of 8, 0.2 is a noise level of 0.97.
    assert [error > 1e-5 for error in run(comfy, graph).state["calls"]] == [False] * 4 + [True, True, False]


def test_a_bad_layer_or_range_names_its_widget(comfy):
    for widget, typed, words in (
        ("exact_layers", "block.0", "blocks.0"),
        ("exact_tokens", "0-9", "start:stop"),
        ("exact_tokens", "0:10, 5:2", "'5:2' holds no token. Write start:stop"),
    ):
        with pytest.raises(ComfyError, match=f"AttnSwitch Sparse, {widget}: .*{words}"):
            comfy.run(workflow("wan", sparse(**{widget: typed})))


def test_what_two_nodes_keep_exact_adds_up_in_either_order(comfy):
    model = switch(exact_layers="double_blocks.0", exact_tokens="0:9", exact_last_steps=2, first_fast_step=1)
    nodes = model, sparse(exact_layers="single_blocks.0", exact_tokens="-4:", exact_last_steps=1, exact_steps=0)
    for order in (1, -1):
        asked = run(comfy, workflow("flux", *nodes[::order], ("TinySteps", {}))).state["settings"]
        assert asked["exact_layers"] == ["double_blocks.0", "single_blocks.0"]
        assert (asked["exact_tokens"], asked["fast_steps"]) == ([[0, 9], [-4, None]], [1, -2])


@pytest.mark.parametrize("widget", [{"exact_last_steps": 9}, {"exact_steps": 9}, {"start_percent": 1.0}])
def test_the_advice_names_the_widget_that_kept_every_step_dense_and_lowering_it_helps(comfy, widget):
    def report(**widgets):
        nodes = switch("cpu"), sparse(**{"start_percent": 0.0} | widgets), ("TinyClusters", {})
        return " ".join(run(comfy, workflow("wan", *nodes, cfg=1.0)).text.split())

    assert f"To allow it, lower {next(iter(widget))} on AttnSwitch Sparse." in report(**widget)
    assert "2 sparse on cpu" in report()


def test_a_sparse_node_that_starts_after_the_first_step_is_seen_and_no_other_is_advised(comfy):
    text = run(comfy, workflow("wan", ("TinySparseBlocks", {}), switch(), steps=4, cfg=1.0)).text
    assert calls(text) == 2 and "already makes attention sparse" in text and "Next" not in text


@pytest.mark.parametrize("scheduler", ["simple", "karras", "kl_optimal", "normal"])
def test_each_sampler_of_a_pair_counts_its_own_steps_and_only_the_later_has_the_last(comfy, scheduler):
    nodes = switch("downcast", "fast", exact_last_steps=1), ("TinySteps", {})
    graph = workflow("wan", *nodes, steps=5, cfg=1.0, size=64)
    shared = {key: value for key, value in graph["sample"]["inputs"].items() if key not in ("seed", "denoise")}
    shared.update(noise_seed=0, return_with_leftover_noise="enable", scheduler=scheduler)
    graph["high"] = node("KSamplerAdvanced", **shared, add_noise="enable", start_at_step=0, end_at_step=2)
    graph["early"] = node("AttnSwitchReport", model=shared["model"], latent=["high", 0])
    shared["latent_image"] = ["high", 0]
    graph["sample"] = node("KSamplerAdvanced", **shared, add_noise="disable", start_at_step=2, end_at_step=5)
    outputs = comfy.run(graph)["outputs"]
    assert outputs["result"]["state"][0]["steps"][-5:] == [[0, 2], [1, 2], [0, 3], [1, 3], [2, 3]]
    early, late = (outputs[key]["text"][0] for key in ("early", "report"))
    assert [(calls(text, "downcast"), calls(text)) for text in (early, late)] == [(4, 4), (4, 6)]
    assert "none of its steps counts among the last" in early and "steps are counted within it" in late


def test_a_nan_from_a_node_that_keeps_its_calls_is_redone_without_that_node(comfy):
    plain, theirs = (run(comfy, workflow("flux", *more, steps=3)) for more in ([], [override("nan_later")]))
    guarded = run(comfy, workflow("flux", override("nan_later"), switch(), steps=3))
    assert numpy.isnan(theirs.values).any() and difference(guarded.values, plain.values) < ROUNDING
    assert "nan_later in tiny_pack/packs.py gave NaN at step 2" in guarded.text and calls(guarded.text) == 4


def test_a_wan_video_wrapper_model_is_routed_with_steps_and_its_loader_stays_stock(comfy):
    def sampled(model, nonce):
        choices = {"backend": "downcast", "precision": "fast", **sparse()[1]}
        graph = {
            "load": node("TinyWrapperModel"),
            "switch": node("AttnSwitchWanVideoWrapper", model=["load", 0], **choices),
            "sample": node("TinyWrapperSampler", model=[model, 0], steps=3, nonce=nonce, windows=1, sage=""),
            "report": node("AttnSwitchReport", model=[model, 0], latent=["sample", 0]),
            "result": node("TinyResult", value=["report", 0]),
        }
        return run(comfy, graph)

    start = len(comfy.log())
    stock, first, second, after = map(sampled, ["load", "switch", "switch", "load"], range(4))
    assert calls(first.text, "downcast") == calls(second.text, "downcast") == 6
    assert 0 < difference(first.values, stock.values) < 0.05
    assert first.state["steps"][::2] == [[3, 6], [4, 6], [5, 6]]
    assert after.values.tobytes() == stock.values.tobytes()
    assert after.state["samplings"] == 4, "what the sampler sets on the transformer is shared"
    assert comfy.log()[start:].count("attnswitch: 6 attention calls") == 2


def test_a_method_that_another_node_replaced_is_kept_and_is_routed_once_that_node_is_gone(comfy):
    other = ("TinyObjectPatch", {})
    expected, patched = (run(comfy, workflow("pixart", other, *more)) for more in ([], [switch("chunked")]))
    assert difference(patched.values, expected.values) < ROUNDING
    assert calls(patched.text) == 2 and "blocks.0.attn: another node replaced its code" in patched.text
    assert patched.text.startswith("Another node has replaced this model's attention (TinyObjectPatch in tiny_pack")
    assert calls(run(comfy, workflow("pixart", switch("chunked"))).text) == 4


def test_a_run_on_stock_skips_the_router(comfy):
    for _ in range(2):
        done = run(comfy, workflow("flux", ("TinyWork", {}), switch(), steps=5))
    work = done.state["work"]
    assert calls(done.text, "stock") == work["attention.attend"] == 10
    assert work["router.attend"] == _FEWEST_TIMINGS, "only the calls that are timed"
    assert work["router.report"] == 1
    assert not {"passes._layer", "report.table"} & set(work)


@pytest.mark.parametrize(("kind", "modes"), [("without_options", [1, 0, 0]), ("on_torch", [1, 1, 1])])
def test_one_mode_watches_torch_and_it_outlasts_the_first_step_only_to_route(comfy, kind, modes):
    graph = workflow("sd15", ("TinyReplace", {"kind": kind}), switch(), ("TinySteps", {}), steps=3, cfg=1.0)
    assert run(comfy, graph).state["modes"] == modes


@pytest.mark.parametrize("precision", ["exact", "fast", "sparse"])
def test_a_dual_model_guider_routes_both_models_by_the_main_models_patch_in_one_step(comfy, precision):
    graph = workflow("flux", switch("chunked", precision), ("TinySteps", {}))
    given = graph["sample"]["inputs"]
    prompts = {key: given[key] for key in ("model", "positive", "negative", "cfg")}
    graph["guider"] = node("DualModelGuider", model_negative=["load", 0], **prompts)
    graph["noise"] = node("RandomNoise", noise_seed=0)
    graph["euler"] = node("KSamplerSelect", sampler_name="euler")
    graph["sigmas"] = node("BasicScheduler", model=["load", 0], scheduler="simple", steps=2, denoise=1.0)
    parts = {"guider": ["guider", 0], "noise": ["noise", 0], "sampler": ["euler", 0], "sigmas": ["sigmas", 0]}
    graph["sample"] = node("SamplerCustomAdvanced", latent_image=given["latent_image"], **parts)
    done = run(comfy, graph)
    assert calls(done.text, "chunked") == 8
    assert [step for step, _ in done.state["steps"]] == [0, 0, 1, 1]


def test_the_later_of_two_switches_decides(comfy):
    text = run(comfy, workflow("flux", switch("cpu"), switch("chunked"))).text
    assert calls(text) == calls(text, "chunked") == 4


@pytest.mark.parametrize("name", ["flux", "pixart"])
def test_compiled_graphs_follow_the_patch_as_it_comes_changes_and_goes(comfy, name):
    stock = run(comfy, workflow(name, COMPILE))
    for backend, order in (("chunked", 1), ("cpu", -1)):
        patched = run(comfy, workflow(name, *[switch(backend), COMPILE][::order]))
        assert calls(patched.text, backend) == 4, patched.text
        assert difference(patched.values, stock.values) < ROUNDING
    run(comfy, workflow(name, switch("chunked"), COMPILE))
    assert run(comfy, workflow(name, COMPILE)).values.tobytes() == stock.values.tobytes()


def test_a_missing_backend_falls_back_and_says_so(comfy):
    stock, start = run(comfy, workflow("flux")), len(comfy.log())
    patched = run(comfy, workflow("flux", switch("flash2")))
    assert difference(patched.values, stock.values) < ROUNDING
    assert "flash2 was not used: it needs" in patched.text
    (line,) = re.findall(r"attnswitch: .*", comfy.log()[start:])
    assert line.startswith("attnswitch: 4 attention calls: 4 on stock; flash2 was not used")
    with pytest.raises(ComfyError, match="AttnSwitch Model, backend: No requested backend.*turn strict off"):
        comfy.run(workflow("flux", switch("flash2", strict=True)))


def test_the_report_follows_each_new_run_of_a_cached_patch(comfy):
    for steps in (1, 3, 2):
        assert calls(run(comfy, workflow("flux", switch(), steps=steps)).text) == 2 * steps


def test_each_report_is_of_the_sampler_that_made_its_latent(comfy):
    graph = workflow("flux", switch(), steps=1, seed=5)
    graph["second"] = node("KSampler", **{**graph["sample"]["inputs"], "steps": 3})
    graph["late"] = node("AttnSwitchReport", model=["patch0", 0], latent=["second", 0])
    assert calls(comfy.run(graph)["outputs"]["late"]["text"][0]) == 6
    graph["report"]["inputs"]["save_plan"] = False  # it runs again, and both samplers stay cached
    graph["late"]["inputs"]["save_plan"] = False
    outputs = comfy.run(graph)["outputs"]
    assert [calls(outputs[key]["text"][0]) for key in ("report", "late")] == [2, 6]


def test_a_sampler_wired_past_the_patch_is_pointed_out(comfy):
    graph = workflow("flux", switch("chunked", error_budget=0.3))
    graph["sample"]["inputs"]["model"] = ["load", 0]
    assert "has not been sampled" in run(comfy, graph).text
    comfy.run(workflow("flux", switch("chunked", error_budget=0.3), seed=1))
    assert "did not come straight from a sampler that used this model" in run(comfy, graph).text


def test_a_saved_plan_pins_the_same_bits_and_is_read_again_when_it_changes(comfy):
    options = {"condition": "regions", "size": 384, "tokens": 48, "cfg": 1.0}
    tuned, name = saved_plan(comfy, workflow("flux", switch(), **options))
    graph = workflow("flux", switch(plan=f'"{name}"'), **options)
    pinned = run(comfy, graph)
    assert pinned.values.tobytes() == tuned.values.tobytes()
    assert "tuning took" not in pinned.text and "not in the pinned plan" not in pinned.text
    (comfy.base / "output" / name).write_text("{")
    with pytest.raises(
        ComfyError, match="AttnSwitch Model, plan: .* is not valid JSON.* save_plan on AttnSwitch Report"
    ):
        comfy.run(graph)
    with pytest.raises(ComfyError, match="There is no plan 'absent.json'"):
        comfy.run(workflow("flux", switch(plan="absent.json")))


def test_a_plan_from_a_fast_run_repeats_it_or_names_the_widgets(comfy):
    first, plan = saved_plan(comfy, workflow("flux", switch("downcast", "fast", error_budget=0.02, first_fast_step=1)))
    again = run(comfy, workflow("flux", switch("auto", "fast", error_budget=0.02, plan=plan)))
    assert again.values.tobytes() == first.values.tobytes() and not advice(again.text)
    both = "set precision to fast on AttnSwitch Model, set error_budget to 0.02 on AttnSwitch Model"
    for nodes, expected in (
        ([switch(plan=plan)], both),
        (
            [switch("auto", "fast", error_budget=0.02, plan=plan, exact_layers="single_blocks.0")],
            "clear exact_layers on AttnSwitch Model",
        ),
        ([switch(plan=plan), sparse()], f"bypass AttnSwitch Sparse, {both}"),
        (
            [switch("cpu", "fast", error_budget=0.02, first_fast_step=2, plan=plan)],
            "set backend to auto on AttnSwitch Model, set first_fast_step on AttnSwitch Model to 0",
        ),
    ):
        start = len(comfy.log())
        text = run(comfy, workflow("flux", *nodes)).text
        assert advice(text) == expected and expected in comfy.log()[start:] and "precision='" not in text


def test_a_plan_from_a_sparse_run_repeats_it_or_names_the_widgets(comfy):
    def graph(*nodes):
        return workflow("wan", *nodes, ("TinyClusters", {}), steps=3, cfg=1.0)

    first, plan = saved_plan(comfy, graph(switch("cpu"), sparse(0.08, 0.3, 0.6)))
    assert "/sparse" in first.text
    for nodes in (
        [sparse(0.08, 0.3, 0.6), switch(plan=plan)],
        [switch("auto", "sparse", plan=plan, error_budget=0.08)],
    ):
        again = run(comfy, graph(*nodes))
        assert again.state["calls"] == first.state["calls"] and not advice(again.text)
    assert advice(run(comfy, graph(switch(plan=plan), sparse())).text) == (
        "set error_budget to 0.08 on AttnSwitch Sparse, "
        "set start_percent to 0.3 and end_percent to 0.6 on AttnSwitch Sparse"
    )


def test_fast_starts_at_the_first_fast_step(comfy):
    text = run(comfy, workflow("flux", switch("downcast", "fast", first_fast_step=3), steps=5)).text
    assert (calls(text, "stock"), calls(text, "downcast")) == (6, 4)
    assert "outside the fast steps" in text


def test_a_layer_over_the_error_budget_is_named_and_redone_exactly(comfy):
    stock = run(comfy, workflow("flux"))
    patched = run(comfy, workflow("flux", switch("downcast", "fast", error_budget=0.0001)))
    assert patched.values.tobytes() == stock.values.tobytes()
    assert re.search(r"over the budget of 0.01% at step 1 in single_blocks.0", " ".join(patched.text.split()))


def test_calls_that_ask_for_full_precision_stay_exact(comfy):
    text = run(comfy, workflow("ltxv", switch("downcast", "fast"), condition="guide", live=11)).text
    exact = [line for line in text.splitlines() if "exact_only" in line]
    assert exact and all(re.search(r"  stock  ", line) for line in exact)
    assert calls(text, "downcast")


def test_cancel_stops_a_run_and_the_next_one_is_clean(comfy):
    stock, start = run(comfy, workflow("pixart")), len(comfy.log())
    prompt = comfy.submit(workflow("pixart", switch("chunked"), steps=10000))
    comfy.until(lambda: "/10000" in comfy.log()[start:], "the first step")
    time.sleep(0.2)
    comfy.post("/interrupt")
    assert comfy.wait(prompt)["status"]["messages"][-1][0] == "execution_interrupted"
    assert "stopped early" in comfy.log()[start:]
    assert run(comfy, workflow("pixart")).values.tobytes() == stock.values.tobytes()


def test_out_of_memory_reaches_comfyuis_own_handling(comfy):
    start = len(comfy.log())
    with pytest.raises(ComfyError, match="out of memory"):
        comfy.run(workflow("flux", switch(), override("out_of_memory")))
    assert "unloading all loaded models" in comfy.log()[start:]


def test_patching_neither_reloads_weights_nor_keeps_them_alive(comfy):
    loads = run(comfy, workflow("pixart", seed=8)).state["loads"]
    assert run(comfy, workflow("pixart", switch(), seed=8)).state["loads"] == loads > 0
    comfy.post("/free", {"free_memory": True, "unload_models": True})
    comfy.run({"alive": node("TinyAlive", nonce=0)})
    assert comfy.run({"alive": node("TinyAlive", nonce=1)})["outputs"]["alive"]["text"] == ["0"]
