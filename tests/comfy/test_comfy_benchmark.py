import io
import re

import pytest
from comfy_graphs import benchmark, node, run, sparse, switch, workflow
from comfy_server import ComfyError
from PIL import Image


def rows(outputs):
    header, dashes, *lines = outputs["report"]["text"][0].split("\n\n")[1].splitlines()
    spans = [found.span() for found in re.finditer("-+", dashes)]
    cells = [{header[start:stop].strip(): line[start:stop].strip() for start, stop in spans} for line in lines]
    return {row["setting"]: row for row in cells}


def test_each_backend_gets_time_memory_difference_and_a_bar(comfy):
    graph = benchmark("flux", switch("chunked"), condition="regions", size=384, tokens=48, cfg=1.0, precision="fast")
    outputs = comfy.run(graph)["outputs"]
    found, half = rows(outputs), "downcast, fast at 5%"
    assert {"stock", "your nodes: chunked", "exact", "fast at 5%", "cpu", "chunked", half} <= set(found)
    assert all(float(row["seconds"]) > 0 and float(row["peak MB"]) > 0 for row in found.values())
    assert 0 < float(found["chunked"]["difference"]) < 2e-5 < float(found[half]["difference"]) < 0.05
    assert found["chunked"]["calls"] == "4 on chunked (groups)"
    assert re.search(r"flash2.*: it needs.*These are latents", " ".join(outputs["report"]["text"][0].split()))
    chart = Image.open(io.BytesIO(comfy.get(f"/view?type=temp&filename={outputs['result']['images'][0]['filename']}")))
    assert chart.width == 1280 and len(chart.getcolors(2**16)) > 20


def test_it_measures_the_settings_of_the_nodes_before_it(comfy):
    graph = benchmark("wan", switch("cpu"), sparse(), ("TinyClusters", {}), steps=4, cfg=1.0, backends="stock")
    own = rows(comfy.run(graph)["outputs"])["your nodes: cpu, sparse at 10%"]
    assert own["calls"] == "3 sparse on cpu, 1 on cpu"


def test_each_row_keeps_what_the_nodes_before_it_hold_back_and_says_how(comfy):
    nodes = sparse(start_percent=0.2, exact_last_steps=1), ("TinyClusters", {})
    options = {"steps": 4, "cfg": 1.0, "backends": "cpu", "precision": "sparse", "widgets": {"budgets": "20%"}}
    outputs = comfy.run(benchmark("wan", *nodes, **options))["outputs"]
    assert "2 sparse on cpu" in rows(outputs)["cpu, sparse at 20%"]["calls"]
    assert "error_budget 0.2, exact_last_steps 1, start_percent 0.2" in " ".join(outputs["report"]["text"][0].split())


def test_several_budgets_and_a_dense_first_step_get_named_rows_that_can_be_kept(comfy):
    widgets = {"budgets": "10, 20", "dense_first_step": True, "save_plans": True}
    options = {"steps": 3, "cfg": 1.0, "backends": "cpu", "precision": "sparse", "widgets": widgets}
    outputs = comfy.run(benchmark("wan", ("TinyClusters", {}), **options))["outputs"]
    found, text = rows(outputs), " ".join(outputs["report"]["text"][0].split())
    assert {"fast at 5%", "sparse at 10%", "sparse at 20%, first step dense"} < set(found)
    assert found["cpu, sparse at 20%"]["calls"] == "3 sparse on cpu"
    assert found["cpu, sparse at 20%, first step dense"]["calls"] == "2 sparse on cpu, 1 on cpu"
    plan = re.search(
        r"Sparse node with error_budget 0.2, exact_steps 1\. .*? to (\S*cpu-sparse-at-20-first\S+json)", text
    )[1]
    kept = run(comfy, workflow("wan", switch(plan=plan), sparse(0.2, 0.0), ("TinyClusters", {}), steps=3, cfg=1.0))
    assert "2 sparse on cpu" in kept.text and "To repeat" not in kept.text


def test_a_lowest_psnr_is_held_by_pictures_and_by_audio(comfy):
    graph = benchmark("sd15", size=64, backends="downcast", precision="fast", widgets={"min_psnr": 150.0})
    graph["vae"] = node("VAELoader", vae_name="tiny_vae.safetensors")
    graph["report"]["inputs"]["vae"], graph["result"]["inputs"]["images"] = ["vae", 0], ["report", 2]
    outputs = comfy.run(graph)["outputs"]
    text = " ".join(outputs["report"]["text"][0].split())
    assert "No approximate setting held 150 dB" in text and "These are latents" not in text
    shown = Image.open(io.BytesIO(comfy.get(f"/view?type=temp&filename={outputs['result']['images'][0]['filename']}")))
    assert shown.width == 64 * len(rows(outputs))
    with_sound = rows(comfy.run(benchmark("ltx2", backends="downcast", precision="fast"))["outputs"])
    assert with_sound["downcast, fast at 5%"]["audio"].endswith(" dB")
    with pytest.raises(ComfyError, match="AttnSwitch Benchmark, budgets: 10,5 could be one error budget or two"):
        comfy.run(benchmark("flux", precision="sparse", widgets={"budgets": "10,5"}))


def test_the_peak_memory_of_a_run_with_a_dense_last_step_is_that_of_its_sparse_steps(comfy):
    def peak(**widgets):
        nodes = switch("cpu"), sparse(**widgets), ("TinyClusters", {})
        found = rows(comfy.run(benchmark("wan", *nodes, steps=4, cfg=1.0, backends="stock"))["outputs"])
        return [float(found[name]["peak MB"]) for name in ("stock", "your nodes: cpu, sparse at 10%")]

    (stock, all_sparse), (_, last_dense) = peak(start_percent=0.0), peak(exact_last_steps=1)
    assert last_dense == pytest.approx(all_sparse, rel=0.3) and last_dense > 2 * stock


def test_a_list_of_backends_narrows_the_race_and_a_typo_is_named(comfy):
    assert list(rows(comfy.run(benchmark("pixart", backends=" chunked, "))["outputs"])) == ["stock", "exact", "chunked"]
    with pytest.raises(
        ComfyError, match="AttnSwitch Benchmark, backends: Unknown backend 'chunkd'. Did you mean 'chunked'"
    ):
        comfy.run(benchmark("pixart", backends="chunkd"))


def test_the_benchmark_says_why_a_backend_did_not_run_its_calls(comfy):
    graph = benchmark("flux", ("TinyOverride", {"kind": "sharper_later"}), backends="chunked")
    for _ in range(2):
        history = comfy.run(graph)
        assert "report" not in history["status"]["messages"][1][1]["nodes"], "it must not come from the cache"
    assert list(rows(history["outputs"])) == ["stock"]
    assert "exact; chunked: no attention call reached it" in history["outputs"]["report"]["text"][0]
    graph = benchmark("flux", precision="fast", backends="downcast")
    graph["report"]["inputs"]["error_budget"] = 0.0001
    assert "over the budget of 0.01%" in " ".join(comfy.run(graph)["outputs"]["report"]["text"][0].split())


def test_cancel_stops_the_benchmark(comfy):
    start = len(comfy.log())
    prompt = comfy.submit(benchmark("flux", size=1024, steps=50))
    comfy.until(lambda: "Requested to load" in comfy.log()[start:], "the model to load")
    comfy.post("/interrupt")
    event, detail = comfy.wait(prompt)["status"]["messages"][-1]
    assert (event, detail["node_type"]) == ("execution_interrupted", "AttnSwitchBenchmark")
