import contextlib
import csv
import io
import json
import re
import sys
from functools import partial
from pathlib import Path

import attnswitch
import pytest
import tiny_pipelines
import torch
from app_browser import (
    choose,
    chromium,
    downloaded,
    field,
    fill,
    free_port,
    pick,
    press,
    server,
    status,
    tabs,
    type_model,
)
from attnswitch import Plan
from attnswitch.measure.calls import Measurement
from attnswitch.measure.candidates import Candidates
from attnswitch.measure.capture import Capture
from attnswitch.measure.job import Job, compare_job
from attnswitch.patcher.call import Call, Options
from attnswitch.web.markup import render
from attnswitch.web.sections import Section
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from families import randomise
from hub import ddpm_folder
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file

UI = ("-m", "attnswitch", "ui", "--device", "cpu")
SMALL = {"Queries": 256, "Keys": 256, "Heads": 2}
MARKUP = "=<img src=x id=injected> ${7*7} {{value}}"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def url(browser, tmp_path_factory):
    with server(tmp_path_factory.mktemp("app"), *UI) as url:
        yield url


@pytest.fixture
def open_tab(browser, url):
    with tabs(browser, url) as open_tab:
        yield open_tab


def only(page, *backends):
    page.get_by_text("Backends and number format").click()
    pick(page, "Only these backends", *backends)


def test_a_benchmark_shows_each_backend_and_bad_input_loses_nothing(open_tab):
    page = open_tab()
    choose(page, "Shape")
    fill(page, SMALL)
    choose(page, "Fast")
    fill(page, {"Error budget, %": 0.001})
    only(page, "cpu", "flash2", "downcast")
    press(page, "Run benchmark")
    expect(status(page, "benchmark", "done")).to_be_visible()
    rows = page.locator("#benchmark-results tbody tr")
    expect(rows.locator("th")).to_have_text(["stock", "floor", "cpu", "flash2", "downcast", "naive"])
    expect(rows.nth(3)).to_contain_text("refused it needs an NVIDIA GPU")
    expect(rows.filter(has_text="over budget").locator("th")).to_have_text(["downcast"])
    expect(page.locator(".mask")).to_contain_text("50% skipped")
    exported = json.loads(downloaded(page, "JSON").read_bytes())
    assert not exported["partial"] and {row["mask"] for row in exported["results"]} == {"padding"}
    assert [row["backend"] for row in exported["results"] if row["over_budget"]] == ["downcast"]
    cpu = exported["results"][2]
    assert cpu["detail"] == "cpu/split" and cpu["ms"] > 0 and cpu["peak_mb"] > 0 and 0 < cpu["error"] < 1e-5

    for values, message in [
        ({"Queries": 10**7, "Batch": 10**4}, "That shape needs"),
        ({"Queries": 490_000, "Keys": 490_000, "Batch": 1, "Heads": 1, "Head size": 1}, "takes as long as"),
        ({"Queries": ""}, "Queries is empty"),
        ({"Queries": 2.5}, "Queries is 2.5"),
        ({"Error budget, %": 0}, "The error budget is a percentage"),
    ]:
        fill(page, values)
        press(page, "Run benchmark")
        expect(status(page, "benchmark", "failed")).to_contain_text(message)
        expect(rows).to_have_count(6)


def test_a_bad_upload_is_explained_and_a_captures_names_stay_text(open_tab, tmp_path):
    page = open_tab()
    choose(page, "Capture")
    only(page, "cpu")

    def measure(path):
        page.locator("input[type=file]").set_input_files(path)
        expect(page.locator(".file-preview")).to_contain_text(path.stem)
        press(page, "Run benchmark")

    (tmp_path / "holiday.jpg").write_bytes(b"\xff\xd8 not tensors")
    measure(tmp_path / "holiday.jpg")
    expect(status(page, "benchmark", "failed")).to_contain_text("holiday.jpg is damaged or not a capture")
    expect(status(page, "benchmark", "failed").locator("code")).to_contain_text(sys.executable)
    expect(status(page, "benchmark", "failed")).not_to_contain_text("`")

    capture = Capture()
    capture.add(Call(*torch.ones(3, 1, 2, 64, 16), None, Options(0.25)), f"{MARKUP} {Path.home() / 'model'}")
    capture.save(tmp_path / "calls.safetensors")
    page.get_by_role("button", name="Clear").first.click()
    measure(tmp_path / "calls.safetensors")
    expect(status(page, "benchmark", "done")).to_be_visible()
    expect(page.locator(".workload h2")).to_contain_text(MARKUP)
    expect(page.locator("#injected")).to_have_count(0)
    rows = list(csv.DictReader(downloaded(page, "CSV").read_text("utf-8-sig").splitlines()))
    assert rows[0]["workload"] == f"1: {MARKUP} {Path('~', 'model')}"
    expect(page.locator(".workload .heading")).to_contain_text("float32")
    pick(page, "Number format", "bfloat16")
    press(page, "Run benchmark")
    expect(page.locator(".workload .heading")).to_contain_text("bfloat16")


def test_two_tabs_take_turns_keep_their_own_results_and_cancel_only_their_own(open_tab):
    first, second = open_tab(), open_tab()
    first.get_by_role("tab", name="Generate").click()
    fill(first, {"Steps": 1000})
    press(first, "Generate and compare")
    expect(status(first, "generate", "running")).to_contain_text("of 1000")

    choose(second, "Sweep")
    fill(second, {"Shortest": 64, "Longest": 128})
    only(second, "cpu")
    press(second, "Run benchmark")
    expect(status(second, "benchmark", "waiting")).to_be_visible()
    press(second, "Cancel")
    expect(status(second, "benchmark", "cancelled")).to_be_visible()
    press(second, "Run benchmark")
    expect(status(second, "benchmark", "waiting")).to_be_visible()
    expect(status(first, "generate", "running")).to_contain_text("of 1000")

    press(first, "Cancel")
    expect(status(first, "generate", "cancelled")).to_be_visible()
    expect(status(second, "benchmark", "done")).to_be_visible()
    expect(second.locator(".workload h2")).to_have_text(["64 tokens", "128 tokens"])
    expect(second.locator("#benchmark-results .heading").first).to_contain_text("mask: padding, 50% skipped")
    expect(second.locator("svg .series-stock circle")).to_have_count(4)
    first.get_by_role("tab", name="Benchmark").click()
    expect(first.locator("#benchmark-results .welcome")).to_be_visible()

    first.get_by_role("tab", name="Generate").click()
    press(first, "Generate and compare")
    expect(status(first, "generate", "running")).to_contain_text("of 1000")
    second.get_by_role("tab", name="This machine").click()
    expect(status(second, "machine", "waiting")).to_be_visible()
    first.close()  # which frees the machine
    expect(status(second, "machine", "done")).to_be_visible()
    expect(second.locator(".findings tr", has_text="chunked")).to_contain_text("working")
    expect(second.locator(".findings tr", has_text="cudnn")).to_contain_text("it needs an NVIDIA GPU")
    expect(second.locator("#other-card")).to_contain_text("flash")
    pick(second, "What would run on another card?", "GTX 1080 (Pascal)")
    expect(second.locator("#other-card")).not_to_contain_text("flash")


def test_a_generation_compares_pictures_and_keeps_the_first_steps_exact(open_tab):
    page = open_tab()
    page.get_by_role("tab", name="Generate").click()
    type_model(page, f"./{MARKUP}")
    press(page, "Generate and compare")
    expect(status(page, "generate", "failed")).to_contain_text(f"There is no model at './{MARKUP}'")

    type_model(page, ddpm_folder())
    pick(page, "Compare stock with", "chunked", "downcast")
    choose(page, "Fast")
    fill(page, {"Steps": 3, "Dense first steps": 1})
    press(page, "Generate and compare")
    expect(status(page, "generate", "done")).to_be_visible()
    rows = page.locator("#generate-results table").first.locator("tbody tr")
    expect(rows.locator("th")).to_contain_text(
        ["stock", *(f"{name}fast at 5%" for name in ("", "chunked, ", "downcast, "))]
    )
    expect(rows.nth(1)).to_contain_text("identical")
    assert float(re.search(r"([\d.]+) dB", rows.nth(3).inner_text())[1]) > 40
    expect(page.locator(".differences figure").nth(1)).to_contain_text("too little to see")
    expect(page.locator(".differences img").last).to_have_js_property("naturalWidth", 32)
    expect(page.locator(".keep").last).to_contain_text("exact_steps=1")
    expect(page.locator(".report").last).to_contain_text("18 attention calls: 12 on downcast, 6 on stock")
    expect(page.locator(".report").last.locator("[data-label=Error]", has_text="%").first).to_be_visible()
    assert isinstance(Plan.load(downloaded(page, "Plan")), Plan)


def generate(page, model, state="done", **values):
    type_model(page, str(model))
    fill(page, values)
    page.locator("#generate-status .status").evaluate_all("old => old.forEach(line => line.className = 'status')")
    press(page, "Generate and compare")
    expect(status(page, "generate", state)).to_be_visible()
    return status(page, "generate", state)


def generate_tab(open_tab):
    page = open_tab()
    page.get_by_role("tab", name="Generate").click()
    page.get_by_text("Size and checkpoint settings").click()
    fill(page, {"Steps": 2})
    return page


def test_a_model_is_read_again_when_it_changes_on_disk_and_its_faults_are_named(open_tab, tmp_path):
    page, seen = generate_tab(open_tab), set()
    for seed in (0, 1):
        tiny_pipelines.ddpm(seed).save_pretrained(tmp_path, variant="fp16")
        generate(page, tmp_path, Width=16)
        seen.add(downloaded(page, "Save stock").read_bytes())
    assert len(seen) == 2 and Image.open(io.BytesIO(seen.pop())).size == (16, 8)
    expect(generate(page, tmp_path, "failed", Width=15)).to_contain_text("try width 14 for 15")
    expect(generate(page, tmp_path / "unet", "failed", Width=0)).to_contain_text("a LoRA, one part of a model")
    tiny_pipelines.ddpm().save_pretrained(tmp_path / "old", safe_serialization=False)
    expect(generate(page, tmp_path / "old", "failed")).to_contain_text("only as pickles (.bin)")
    tiny_pipelines.gives_nan().save_pretrained(tmp_path, variant="fp16")
    expect(generate(page, tmp_path, "failed")).to_contain_text("gave NaN")


def test_a_clip_can_be_paused_enlarged_compared_and_saved(open_tab, tmp_path):
    tiny_pipelines.wan().save_pretrained(tmp_path)
    page = generate_tab(open_tab)
    generate(page, tmp_path, Width=32, Height=16, Frames=4)
    expect(page.locator("#generate-results")).to_contain_text("Frames was set to 4, and this model made 5 instead.")
    shown = "clip => [...clip.children].findIndex(image => !image.hidden)"
    page.wait_for_function(f"({shown})(document.querySelector('.frames')) > 0")
    press(page, "Pause")
    field(page, "Frame").fill("3")
    page.wait_for_timeout(200)  # three frames, were it playing
    assert [clip.evaluate(shown) for clip in page.locator(".frames").all()] == [3, 3]
    clip = Image.open(downloaded(page, "Save exact"))
    assert clip.size == (32, 16) and clip.n_frames == 5

    small = page.locator(".enlarge").first.bounding_box()
    press(page, "Enlarge exact")
    expect(page.locator("dialog img:visible")).to_have_count(2)
    box = page.locator(".stage").bounding_box()
    assert box["width"] > 2 * small["width"]
    page.mouse.click(box["x"] + 0.25 * box["width"], box["y"] + 0.5 * box["height"])
    expect(page.locator(".layers .frames").last).to_have_css("clip-path", re.compile(r" 2[3-6][.\d]*%"))
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()


def test_several_budgets_are_plotted_with_their_pictures_side_by_side(open_tab, tmp_path):
    randomise((pipe := tiny_pipelines.ddpm()).unet)
    pipe.save_pretrained(tmp_path)
    page = generate_tab(open_tab)
    choose(page, "Sparse")
    pick(page, "Compare stock with", "auto", "cpu")  # in place of auto, whose choice would hang on a timing
    generate(page, tmp_path, Width=48, Height=48, **{"Error budget, %": "2, 5, 20"})
    expect(page.locator(".tradeoff g text")).to_contain_text(["2%", "5%", "20%", "fast"])
    pictures = page.locator(".pictures").first.locator("img").all()
    assert [picture.get_attribute("alt") for picture in pictures] == [
        "stock",
        "cpu, fast at 5%",
        "cpu, sparse at 2%",
        "cpu, sparse at 5%",
        "cpu, sparse at 20%",
    ]
    assert len({picture.bounding_box()["y"] for picture in pictures}) == 1
    assert Plan.load(downloaded(page, "Plan")).settings["precision"] == "sparse"
    expect(page.get_by_role("link", name="Plan").last).to_have_attribute("download", "plan-cpu-sparse-at-20.json")
    kept = eval(page.locator(".keep").last.inner_text(), {"attnswitch": attnswitch, "pipe": tiny_pipelines.ddpm()})
    assert (kept.router.settings.precision, kept.router.settings.error_budget) == ("sparse", 0.2)
    expect(page.locator(".layers-map").last).to_be_visible()
    row = page.locator(".report").last.locator("tr", has_text="cpu/sparse")
    density, error = (float(row.locator(f"[data-label={name}]").inner_text()[:-1]) for name in ("Density", "Error"))
    assert 0 < density < 100 and 0 < error <= 20

    generate(page, tmp_path, Width=8, Height=8)
    expect(page.locator(".headline").last).to_contain_text("that takes 2,048 tokens or more")
    expect(page.locator(".tradeoff")).to_have_count(0)


def test_a_lowest_psnr_is_searched_for_on_several_seeds_and_prompts(open_tab, tmp_path):
    tiny_pipelines.wan().save_pretrained(tmp_path)
    page = generate_tab(open_tab)
    choose(page, "Sparse")
    page.get_by_text("First frame, guidance and LoRAs").click()
    job = {"Prompt": "a cat\n\na dog", "How many": 2, "Guidance scale": "1,5", "Lowest PSNR, dB": 30}
    generate(page, tmp_path, Width=32, Height=16, Frames=5, **job)
    expect(page.locator(".prompt")).to_have_text(["a cat", "a dog"])
    expect(page.locator("#generate-results")).to_contain_text(re.compile("seeds 0, 1.*held 30 dB", re.S))
    expect(page.locator(".prompt-shown")).to_contain_text("The worst picture")
    page.locator(".other-picture summary").last.click()
    expect(page.locator(".comparison:visible")).to_have_count(2)
    page.get_by_role("textbox", name="LoRAs").fill("absent.safetensors")
    expect(generate(page, tmp_path, "failed")).to_contain_text("There is no LoRA")


def test_the_saved_page_opens_offline_and_its_clips_play_together(browser, tmp_path):
    pipe, size = tiny_pipelines.wan(), {"width": 32, "height": 16, "num_frames": 9, "num_inference_steps": 2}

    def make(seed):
        return pipe("a cat", generator=torch.Generator().manual_seed(seed), **size)

    saved = attnswitch.compare(pipe, make, [0.1], backend="downcast", progress=False).save(tmp_path)
    page = browser.new_context(offline=True).new_page()
    page.goto(saved.as_uri())
    page.wait_for_function("[...document.querySelectorAll('video')].every((video) => video.videoWidth === 32)")
    expect(page.locator("video")).to_have_count(5)
    assert page.locator("img.layers").first.evaluate("image => image.naturalWidth") > 800
    page.locator("video").first.evaluate("async (video) => { await video.play(); video.pause(); }")
    page.wait_for_function("[...document.querySelectorAll('video')].every((video) => video.paused)")
    assert Plan.load(tmp_path / "plan.json").settings["precision"] == "exact"
    page.context.close()


def test_steps_count_from_one_in_the_notes(open_tab, tmp_path):
    tiny_pipelines.ddpm().save_pretrained(tmp_path)
    page = generate_tab(open_tab)
    choose(page, "Fast")
    pick(page, "Compare stock with", "auto", "downcast")
    generate(page, tmp_path, **{"Error budget, %": 0.001, "Dense first steps": 1})
    expect(page.locator(".report .remedy").first).to_contain_text("at step 2")


def test_the_headline_says_what_auto_is(browser):
    """With figures that are given, since measured ones would differ from run to run."""
    page = browser.new_page()
    rows = [
        Measurement("w", name, detail="cpu/split", ms=1 / gain, spread_ms=0, speedup=gain)
        for name, gain in (("auto", 2), ("cpu", 3))
    ]
    sections = [Section("w", "w", results=rows, finished=True)]
    page.set_content(render("benchmark", sections=sections, sweep=None, exports=None, done=1, total=1))
    expect(page.locator(".verdict")).to_have_text("2.00× stock's speed with auto")
    expect(page.locator(".usage")).to_contain_text(re.compile(r"auto is the default.*attnswitch\.patch\(pipe\)", re.S))
    page.close()


def test_a_capture_is_benchmarked_sparse_with_its_density_and_error(open_tab, tmp_path):
    capture = Capture()
    compare_job(tiny_pipelines.ddpm(), Job(steps=1, width=48, height=48), Candidates(), capture=capture)
    capture.add(Call(*torch.ones(3, 1, 1, 200_000, 1), None, Options(1.0)), "huge")
    capture.save(tmp_path / "calls.safetensors")
    page = open_tab()
    choose(page, "Capture")
    choose(page, "Sparse")
    only(page, "cpu")
    page.locator("input[type=file]").set_input_files(tmp_path / "calls.safetensors")
    expect(page.locator(".file-preview")).to_contain_text("calls")
    press(page, "Run benchmark")
    expect(status(page, "benchmark", "done")).to_be_visible()
    expect(page.locator("tr", has_text="cpu/sparse").locator("[data-label=Density]")).to_contain_text("%")
    expect(page.locator(".workload").first).to_contain_text(re.compile("too large to measure.*huge"))
    rows = json.loads(downloaded(page, "JSON").read_bytes())["results"]
    (sparse,) = (row for row in rows if row["detail"] == "cpu/sparse")
    assert 0 < sparse["density"] < 1 and 1e-5 < sparse["error"] <= sparse["error_budget"] == 0.1


def test_cancelled_results_and_their_exports_say_that_they_are_partial(open_tab):
    page = open_tab()
    press(page, "Run benchmark")
    expect(page.locator(".workload")).to_contain_text("A CPU gets a smaller shape")
    press(page, "Cancel")
    expect(status(page, "benchmark", "cancelled")).to_contain_text("partial")
    expect(page.locator(".partial")).to_contain_text("of 2 measured in full")
    assert json.loads(downloaded(page, "JSON").read_bytes())["partial"]
    assert "Partial results" in downloaded(page, "Markdown").read_text("utf-8")
    assert next(csv.DictReader(downloaded(page, "CSV").read_text("utf-8-sig").splitlines()))["partial"] == "True"


def test_on_a_phone_no_remedy_is_off_the_screen(open_tab):
    page = open_tab()
    choose(page, "Shape")
    fill(page, SMALL)
    only(page, "flash2", "downcast")
    press(page, "Run benchmark")
    expect(status(page, "benchmark", "done")).to_be_visible()
    expect(page.locator("#benchmark-results")).not_to_contain_text("strict")
    page.set_viewport_size({"width": 390, "height": 800})
    rightmost = "cells => Math.max(...cells.map(cell => cell.getBoundingClientRect().right))"
    assert 0 < page.locator("#benchmark-results td").evaluate_all(rightmost) <= 390
    page.set_viewport_size({"width": 1366, "height": 768})  # a phone has this tab in a menu
    page.get_by_role("tab", name="This machine").click()
    expect(page.locator(".findings tr", has_text="cudnn")).to_be_visible()
    page.set_viewport_size({"width": 390, "height": 800})
    assert 0 < page.locator(".findings td").evaluate_all(rightmost) <= 390


def test_the_app_answers_only_to_its_own_name(open_tab, url):
    assert open_tab().request.get(url, headers={"Host": "elsewhere.invalid"}).status == 400


def sign_in(page):
    page.locator("input[type=text]").fill("attnswitch")
    page.locator("input[type=password]").fill("sésame")
    press(page, "Login")
    expect(page.get_by_role("tab", name="Generate")).to_be_visible()


def test_listening_asks_for_the_password_and_keeps_to_the_models_folder(browser, tmp_path):
    unet = UNet2DModel(8, block_out_channels=(32,), down_block_types=["AttnDownBlock2D"], up_block_types=["UpBlock2D"])
    for place in ("models/tiny", "private"):
        DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / place)
    arguments = (*UI, "--listen", "127.0.0.1", "--models", "models")
    save_file({"unet.lora_A.weight": torch.ones(1)}, tmp_path / "models/a-lora.safetensors")
    start = partial(server, tmp_path, *arguments, port=free_port(), ATTNSWITCH_PASSWORD="sésame")
    with contextlib.ExitStack() as running, tabs(browser, url := running.enter_context(start())) as open_tab:
        page = open_tab()
        assert page.request.get(f"{url}/config").status == 401
        assert page.request.post(f"{url}/login", form={"username": "attnswitch", "password": "x"}).status == 400
        sign_in(page)
        page.get_by_role("tab", name="Generate").click()
        expect(field(page, "Model")).to_have_value("tiny")
        fill(page, {"Steps": 2})
        press(page, "Generate and compare")
        expect(status(page, "generate", "done")).to_be_visible()
        type_model(page, "../private")
        press(page, "Generate and compare")
        expect(status(page, "generate", "failed")).to_contain_text("There is no '../private' in the models folder")

        files = {"files": {"name": "mine.txt", "mimeType": "text/plain", "buffer": b"mine"}}
        (uploaded,) = page.request.post(f"{url}/gradio_api/upload", multipart=files).json()
        for path in (uploaded, tmp_path / "models/tiny/model_index.json", tmp_path / "private/model_index.json"):
            assert page.request.get(f"{url}/gradio_api/file={path}").status == 403

        expect(page.get_by_role("button", name="Generate and compare")).to_be_enabled()
        running.close()
        running.enter_context(start())
        press(page, "Generate and compare")
        with page.context.expect_page() as opened:
            page.get_by_role("link", name="Sign in again").click()
        sign_in(opened.value)
        generate(page, "tiny", Steps=2)
        expect(page.locator(".connection:visible")).to_have_count(0)
        expect(page.get_by_role("button", name="Generate and compare")).to_be_enabled()
        running.close()
        press(page, "Generate and compare")
        expect(page.locator("#unreachable")).to_be_visible()


def test_the_example_reads_out_each_backend_that_is_picked(browser, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "gradio_speed_readout.py"
    with server(tmp_path, str(example)) as url, tabs(browser, url) as open_tab:
        visitor, page = open_tab(), open_tab()
        readout = page.locator(".readout")
        fill(page, {"number input for Steps": 3})
        for backend in ("stock", "chunked"):
            pick(page, "Attention backend", backend)
            expect(readout).to_contain_text(f"Generate to see the speed of {backend}")
            press(page, "Generate")
            expect(readout.locator(".best th")).to_have_text(backend)
            expect(page.locator(".image-frame img")).to_be_visible()
        expect(readout).to_contain_text("18 attention calls: 18 on chunked")
        expect(readout.locator(".best")).to_contain_text("×")

        expect(field(visitor, "Attention backend")).to_have_value("chunked")
        # The visitor's page stops refreshing, as a tab in the background does, so its picker goes out of date.
        visitor.evaluate("() => { for (let timer = setInterval(() => {}, 1e6); timer; timer--) clearInterval(timer) }")
        fill(page, {"Attention backend": "stock"})
        page.keyboard.press("Enter")
        expect(readout.locator(".best th")).to_have_text("stock")
        expect(field(visitor, "Attention backend")).to_have_value("chunked")
        field(visitor, "Attention backend").focus()
        visitor.keyboard.press("Tab")
        visitor.wait_for_timeout(1000)  # for a wrong switch to reach the server
        page.bring_to_front()
        assert readout.locator(".best th").inner_text() == "stock"
        expect(field(open_tab(), "Attention backend")).to_have_value("stock")
