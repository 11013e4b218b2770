import contextlib
import itertools
import os

import comfy_page
import pytest
from attnswitch.measure.heat_map import heat_map
from attnswitch.patcher.report import LayerRow
from test_comfy_model import calls

SMALL = {"steps": 2, "width": 128, "height": 128}


@pytest.fixture(scope="module")
def page(request):
    if not comfy_page.CHROMIUM and not os.environ.get("CI"):
        pytest.skip("there is no Chromium on PATH")
    assert comfy_page.CHROMIUM, "CI needs Chromium on PATH"
    with comfy_page.opened(request.getfixturevalue("comfy")) as page:
        yield page


@contextlib.contextmanager
def node_style(page, is_new):
    style = "(on) => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)"
    page.evaluate(style, is_new)
    try:
        yield
    finally:
        page.evaluate(style, False)


def test_the_example_runs_and_its_report_shows_on_the_node(comfy, page):
    comfy_page.load_example(page, comfy_page.REPORT, **SMALL)
    text = comfy_page.run(page, comfy)
    assert "12 attention calls" in text and "2x8x256x256x40" in text
    page.wait_for_function("document.querySelector('.attnswitch-heat-map').naturalWidth > 800")
    assert "attention calls" not in page.evaluate("async () => JSON.stringify(await app.graphToPrompt())")

    page.evaluate("app.graph.findNodesByType('KSampler')[0].widgets.find((w) => w.name == 'steps').value = 3")
    assert "18 attention calls" in comfy_page.run(page, comfy)


def with_tiny_parts(comfy, page, bypassed=None):
    """Runs a Wan example, whose text encoder, VAE and LoRAs are not here. Gives each output node's kind and output."""
    page.evaluate("(type) => app.graph.nodes.forEach((node) => (node.mode = node.type === type ? 4 : 0))", bypassed)
    graph = page.evaluate("async () => (await app.graphToPrompt()).output")
    for node in graph.values():
        if node["class_type"] in ("CLIPLoader", "VAELoader"):
            node.update(class_type="TinyWanParts", inputs={})
        elif node["class_type"] == "LoraLoaderModelOnly":
            node.update(class_type="TinyClusters", inputs={"model": node["inputs"]["model"]})
        elif node["class_type"] == "VAEDecode":
            node["inputs"]["vae"][1] = 1
    return [(graph[key]["class_type"], output) for key, output in comfy.run(graph)["outputs"].items()]


def test_the_wan_22_example_keeps_none_of_its_four_steps_dense(comfy, page):
    comfy_page.load_example(page, comfy_page.WAN_22, unet_name="tiny_wan.safetensors", width=64, height=64, length=5)
    *reports, (_, saved) = with_tiny_parts(comfy, page)
    high, low = (output["text"][0] for _, output in reports)
    assert "outside the sparse steps" not in high and "2 attention calls" in high, high
    assert "outside the sparse steps" not in low and "2 attention calls" in low and saved["images"]


def test_the_wan_example_runs_with_tiny_models_and_with_our_nodes_bypassed(comfy, page):
    def outputs(bypassed=None):
        return dict(with_tiny_parts(comfy, page, bypassed))

    tiny = {"unet_name": "tiny_wan.safetensors", "width": 64, "height": 64, "length": 5, "steps": 3}
    comfy_page.load_example(page, comfy_page.SPARSE, **tiny)
    done = outputs()
    assert "6 attention calls" in done["AttnSwitchReport"]["text"][0] and done["SaveAnimatedWEBP"]["images"]
    assert "is bypassed" in outputs("AttnSwitchSparse")["AttnSwitchReport"]["text"][0]
    assert list(outputs("AttnSwitchReport")) == ["SaveAnimatedWEBP"]


@pytest.mark.parametrize(
    ("name", "family", "counts"), [(comfy_page.H3, "h3", [20]), (comfy_page.LTX, "ltx2", [48, 18])], ids=["h3", "ltx"]
)
def test_the_examples_with_sound_sample_their_own_steps_with_tiny_models(comfy, page, name, family, counts):
    comfy_page.load_example(page, name, width=64, height=64, length=9 if family == "ltx2" else 5, frames_number=9)
    graph = page.evaluate("async () => (await app.graphToPrompt()).output")
    for key, node in list(graph.items()):
        kind, inputs = node["class_type"], node["inputs"]
        if "Loader" in kind and kind != "LoraLoaderModelOnly":
            node.update(class_type="TinyModel" if kind[0] in "UC" and "CLIP" not in kind else "TinySoundParts")
            node["inputs"] = {"name": family}
        elif kind in ("LoraLoaderModelOnly", "LTXVLatentUpsampler"):
            node.update(class_type="TinyPassOn", inputs={"value": inputs.get("model") or inputs["samples"]})
        elif kind == "LoadImage":
            node.update(class_type="EmptyImage", inputs={"width": 64, "height": 64, "batch_size": 1, "color": 0})
        elif "Decode" in kind or kind.endswith(("CreateVideo", "SaveVideo")):
            del graph[key]
    texts = [output["text"][0] for _, output in sorted(comfy.run(graph)["outputs"].items(), key=lambda x: int(x[0]))]
    assert [calls(text) for text in texts] == counts and "Not reached" not in "".join(texts)


@pytest.mark.parametrize("new_style", [False, True])
def test_the_map_of_a_40_block_model_is_readable_beside_the_table(comfy, page, new_style):
    rows = [
        LayerRow(f"blocks.{n // 2}.attn{n % 2}", step, "stock", None, None, 1) for n in range(80) for step in range(4)
    ]
    heat_map(rows).save(comfy.base / "input" / "map.png")
    output = {"text": ["line\n" * 12], "heat_map": [{"filename": "map.png", "type": "input"}]}
    show = "(output) => app.graph.findNodesByType('AttnSwitchReport').forEach((node) => node.onExecuted(output))"
    sizes = "(box) => [box.offsetWidth, box.offsetHeight, box.naturalHeight, box.previousSibling.offsetHeight]"
    with node_style(page, new_style):
        for name in (comfy_page.REPORT, *comfy_page.VIDEO):
            comfy_page.load_example(page, name)
            page.wait_for_function("document.querySelector('.attnswitch-heat-map')")
            page.evaluate(show, output)
            page.wait_for_function("document.querySelector('.attnswitch-heat-map').offsetHeight > 100")
            width, height, natural_height, text_height = page.locator(".attnswitch-heat-map").first.evaluate(sizes)
            assert width > 800 and height > 0.9 * natural_height and text_height >= 220, name


def test_the_report_is_still_there_after_a_visit_to_another_tab(comfy, page):
    comfy_page.load_example(page, comfy_page.REPORT, **SMALL)
    text = comfy_page.run(page, comfy)
    comfy_page.load_example(page, comfy_page.BENCHMARK, **SMALL, backends="chunked")
    assert "speed-up" in comfy_page.run(page, comfy)
    page.locator(".workflow-tab", has_text=comfy_page.REPORT).last.click()
    comfy_page.wait_for_text(page, text)
    assert page.locator(".attnswitch-report:visible").input_value() == text


def test_a_report_in_a_subgraph_survives_a_change_of_tab_and_is_marked_after_a_cancelled_run(comfy, page):
    shown = """(start) => [...app.rootGraph.subgraphs.values()].flatMap((graph) => graph.nodes)
        .some((node) => node.widgets.at(-1).element.firstChild.value.startsWith(start))"""
    comfy_page.load_example(page, comfy_page.REPORT, **SMALL)
    page.evaluate("void app.graph.convertToSubgraph(new Set(app.graph.findNodesByType('AttnSwitchReport')))")
    page.get_by_test_id("queue-button").click()
    page.wait_for_function(shown, arg="Attention took")
    comfy.until(lambda: not comfy.get("/queue")["queue_running"], "the workflow")
    comfy_page.load_example(page, comfy_page.BENCHMARK)
    page.locator(".workflow-tab", has_text=comfy_page.REPORT).last.click()
    page.wait_for_function(shown, arg="Attention took", timeout=30_000)

    page.evaluate("app.graph.findNodesByType('KSampler')[0].widgets.find((w) => w.name == 'steps').value = 9999")
    start = len(comfy.log())
    with comfy_page.answered_after_the_run(page):
        page.get_by_test_id("queue-button").click()
        comfy.until(lambda: "/9999" in comfy.log()[start:], "the first step")
        comfy.post("/interrupt")
    page.wait_for_function(shown, arg="OLD REPORT: the latest run was cancelled", timeout=30_000)


def test_only_a_report_that_its_own_workflow_has_left_behind_is_marked(comfy, page):
    comfy_page.load_example(page, comfy_page.REPORT, **SMALL)
    text = comfy_page.run(page, comfy)
    comfy_page.load_example(page, comfy_page.BENCHMARK, steps=50, width=1024, height=1024)
    page.get_by_test_id("queue-button").click()
    comfy.until(lambda: comfy.get("/queue")["queue_running"], "the benchmark")
    page.locator(".workflow-tab", has_text=comfy_page.REPORT).last.click()
    comfy_page.wait_for_text(page, text)
    comfy.post("/interrupt")
    comfy.until(lambda: not comfy.get("/queue")["queue_running"], "the cancel")
    page.wait_for_timeout(1000)  # for the page to hear of it
    assert page.locator(".attnswitch-report:visible").input_value() == text
    page.evaluate("void (app.graph.findNodesByType('AttnSwitchReport')[0].mode = 4)")
    page.get_by_test_id("queue-button").click()
    comfy_page.wait_for_text(
        page, f"OLD REPORT: this node was left out of the latest run. This is from an earlier one.\n\n{text}"
    )


def test_a_typed_budget_keeps_its_digits(page):
    comfy_page.load_example(page, comfy_page.SPARSE)
    typed = """() => {
        const widget = app.graph.findNodesByType('AttnSwitchSparse')[0].widgets[0];
        widget.callback.call(widget, 0.025);
        return [widget.value, widget.options.precision];
    }"""
    value, decimals = page.evaluate(typed)
    assert value == 0.025 and decimals >= 3


def test_no_nodes_of_an_example_overlap_in_the_new_node_style(page):
    with node_style(page, True):
        for name in (comfy_page.REPORT, comfy_page.BENCHMARK, *comfy_page.VIDEO):
            comfy_page.load_example(page, name)
            page.wait_for_function("document.querySelectorAll('.lg-node').length === app.graph.nodes.length")
            boxes = page.locator(".lg-node").evaluate_all(
                "(nodes) => nodes.map((node) => ({id: node.dataset.nodeId, ...node.getBoundingClientRect().toJSON()}))"
            )
            for a, b in itertools.combinations(boxes, 2):
                apart = any(x["right"] <= y["left"] or x["bottom"] <= y["top"] for x, y in ((a, b), (b, a)))
                assert apart, (name, a, b)


@pytest.mark.parametrize("word", ["faster", "sage"])
def test_searching_for_what_artists_want_finds_the_node(page, word):
    search = """(word) => app.extensionManager._p._s.get('nodeDef').nodeSearchService
        .searchNode(word, [], {limit: 5}).map((found) => found.name)"""
    assert "AttnSwitchModel" in page.evaluate(search, word)
