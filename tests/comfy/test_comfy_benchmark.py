import io
import re

import pytest
from comfy_graphs import benchmark, sparse, switch
from comfy_server import ComfyError
from PIL import Image


def rows(outputs):
    cells = (re.split(r"  +", line) for line in outputs["report"]["text"][0].splitlines())
    return {row[0]: row[1:] for row in cells if len(row) == 6 and row[2].endswith("x")}


def test_each_backend_gets_time_memory_difference_and_a_bar(comfy):
    graph = benchmark("flux", switch("chunked"), condition="regions", size=384, tokens=48, cfg=1.0, precision="fast")
    outputs = comfy.run(graph)["outputs"]
    found = rows(outputs)
    assert {"stock", "auto", "auto, fast", "cpu", "chunked", "downcast"} <= set(found)
    assert all(float(seconds) > 0 and float(peak) > 0 for seconds, _, peak, *_ in found.values())
    assert found["stock"][1] == "1.00x" and found["stock"][3] == "0"
    assert 0 < float(found["chunked"][3]) < 2e-5 < float(found["downcast"][3]) < 0.05
    assert found["chunked"][4] == "4 on chunked (groups)"
    assert re.search(r"flash2.*: it needs", outputs["report"]["text"][0])
    chart = Image.open(io.BytesIO(comfy.get(f"/view?type=temp&filename={outputs['result']['images'][0]['filename']}")))
    assert chart.width == 1280 and len(chart.getcolors(2**16)) > 20


def test_it_measures_the_settings_of_the_nodes_before_it(comfy):
    graph = benchmark("wan", switch("cpu"), sparse(), ("TinyClusters", {}), steps=4, cfg=1.0, backends="stock")
    own = rows(comfy.run(graph)["outputs"])["your nodes"]
    assert own[4] == "3 sparse on cpu, 1 on cpu"


def test_a_list_of_backends_narrows_the_race_and_a_typo_is_named(comfy):
    assert list(rows(comfy.run(benchmark("pixart", backends=" chunked, "))["outputs"])) == ["stock", "auto", "chunked"]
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
    assert "auto, chunked: no attention call reached it" in history["outputs"]["report"]["text"][0]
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
