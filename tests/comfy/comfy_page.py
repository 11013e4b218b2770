"""ComfyUI's web page in a real Chromium. As a script, it redraws the screenshots in docs/images."""

import contextlib
import io
import re
import shutil
import urllib.parse

import comfy_server
from PIL import Image
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
REPORT, BENCHMARK = "Faster attention with a report", "Compare attention backends"
SPARSE, WAN_22 = "Sparse attention for Wan video", "Wan 2.2 in four steps"
H3, LTX = "MiniMax H3 from a picture, with sound", "LTX-2.3 with sound"
VIDEO = SPARSE, WAN_22, H3, LTX


@contextlib.contextmanager
def opened(comfy):
    calm = {"Comfy.Minimap.Visible": False, "LiteGraph.Canvas.MaximumFps": 4}  # the page shares the sampler's cores
    comfy.post("/settings", {"Comfy.TutorialCompleted": True, **calm})
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]) as browser,
    ):
        page = browser.new_page(viewport={"width": 1760, "height": 960})
        page.set_default_timeout(120_000)
        # With a function in place of the pattern, each request would wait for the test's next call to the page.
        page.route(re.compile(f"^(?!{re.escape(comfy.url)}/)"), lambda route: route.abort())
        page.goto(comfy.url)
        page.wait_for_function("window.app?.vueAppReady && window.app.graph")
        yield page


def load_example(page, name, **widgets):
    """Fetched as the template browser does, with these widgets set on every node that has them."""
    path = urllib.parse.quote(f"/api/workflow_templates/{comfy_server.PACK}/{name}.json")
    page.evaluate(
        """async ([path, name, values]) => {
            await app.loadGraphData(await (await fetch(path)).json(), true, true, name);
            for (const widget of app.graph.nodes.flatMap((node) => node.widgets ?? []))
                if (widget.name in values) widget.value = values[widget.name];
        }""",
        [path, name, widgets],
    )


@contextlib.contextmanager
def answered_after_the_run(page):
    """The page hears that the block's run was cancelled before it learns that run's id, as a busy one can."""
    page.evaluate(
        """() => {
            const fetchApi = app.api.fetchApi;
            const cancelled = new Promise((heard) => app.api.addEventListener("execution_interrupted", heard));
            app.api.fetchApi = async function (route, options) {
                const reply = await fetchApi.call(this, route, options);
                if (route === "/prompt") await cancelled.then(() => new Promise((later) => setTimeout(later)));
                return reply;
            };
        }"""
    )
    try:
        yield
    finally:
        page.evaluate("delete app.api.fetchApi")


def wait_for_text(page, text):
    shown = "(text) => document.querySelector('.attnswitch-report')?.value === text"
    page.wait_for_function(shown, arg=text, timeout=30_000)


def run(page, comfy):
    """Presses Run, and returns the text on the node once the whole workflow has finished."""
    before = len(comfy.get("/history"))
    page.get_by_test_id("queue-button").click()
    history = comfy.until(lambda: list(comfy.get("/history").values())[before:], "the workflow")[0]
    assert history["status"]["status_str"] == "success", history["status"]
    (sent,) = (output["text"][0] for output in history["outputs"].values() if "text" in output)
    wait_for_text(page, sent)
    return page.locator(".attnswitch-report:visible").input_value()


if __name__ == "__main__":
    comfy_server.PACK = "attnswitch"  # the page shows it on each node
    with comfy_server.start(flags=()) as comfy, opened(comfy) as page:  # ComfyUI's default attention
        for name, stem in ((REPORT, "comfyui"), (BENCHMARK, "comfyui-benchmark")):
            load_example(page, name, steps=3, width=256, height=256)
            run(page, comfy)
            page.mouse.move(900, 20)
            page.wait_for_timeout(5000)  # for the image to load and the notice to fade
            page.screenshot(path=comfy_server.PROJECT / "docs" / "images" / f"{stem}.png")
        for name in VIDEO:
            load_example(page, name)
            page.mouse.move(20, 700)  # off the tabs, which show a preview
            page.wait_for_timeout(2000)
            page.evaluate("document.querySelectorAll('.p-dialog-mask, .p-toast').forEach((box) => box.remove())")
            clip = {"x": 650 if name == SPARSE else 480, "y": 110, "width": 560, "height": 480}
            thumbnail = Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB").resize((400, 343))
            thumbnail.save(comfy_server.PROJECT / "example_workflows" / f"{name}.jpg")
