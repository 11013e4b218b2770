import os

import comfy_page
import pytest

SMALL = {"steps": 2, "width": 128, "height": 128}


@pytest.fixture(scope="module")
def page(request):
    if not comfy_page.CHROMIUM and not os.environ.get("CI"):
        pytest.skip("there is no Chromium on PATH")
    assert comfy_page.CHROMIUM, "CI needs Chromium on PATH"
    with comfy_page.opened(request.getfixturevalue("comfy")) as page:
        yield page


def test_the_example_runs_and_its_report_shows_on_the_node(comfy, page):
    comfy_page.load_example(page, comfy_page.REPORT, **SMALL)
    text = comfy_page.run(page, comfy)
    assert text.startswith("12 attention calls") and "2x8x256x256x40" in text
    assert "attention calls" not in page.evaluate("async () => JSON.stringify(await app.graphToPrompt())")

    page.evaluate("app.graph.findNodesByType('KSampler')[0].widgets.find((w) => w.name == 'steps').value = 3")
    assert comfy_page.run(page, comfy).startswith("18 attention calls")


def test_the_report_is_still_there_after_a_visit_to_another_tab(comfy, page):
    comfy_page.load_example(page, comfy_page.REPORT, **SMALL)
    text = comfy_page.run(page, comfy)
    comfy_page.load_example(page, comfy_page.BENCHMARK, **SMALL)
    assert "s/step" in comfy_page.run(page, comfy)
    page.locator(".workflow-tab", has_text=comfy_page.REPORT).last.click()
    comfy_page.wait_for_text(page, text)
    assert page.locator(".attnswitch-report:visible").input_value() == text
