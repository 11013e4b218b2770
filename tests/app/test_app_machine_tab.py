"""The This machine tab's advice, in a real browser."""

import shlex
import sys

import pytest
from app_browser import chromium, pick, server, status, tabs
from attnswitch.installer import suggestions
from attnswitch.patcher.device import EXAMPLES
from attnswitch.web.machine_tab import _other_card
from playwright.sync_api import expect

CARD = "What would run on another card?"


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_card_has_a_plan_that_starts_with_torch(name):
    assert "<li>torch 2." in _other_card(name)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_command_for_another_card_installs_all_that_is_promised(name):
    setup = suggestions.new_setup(EXAMPLES[name])
    assert ("--fast" in setup.command) == any(step.name in ("sage", "kitchen") for step in setup.steps)
    assert "sol" not in _other_card(name).partition("made for it")[2] or "--fast" in setup.command


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in nvidia-smi is a shell script")
def test_advice_names_the_running_python_and_other_cards_get_the_installers_plan(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GTX 1080, 580.65, 8192, 6.1'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    machine = {"PATH": f"{tmp_path}:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": ""}
    with (
        server(tmp_path, "-m", "attnswitch", "ui", "--device", "cpu", **machine) as url,
        chromium() as browser,
        tabs(browser, url) as open_tab,
    ):
        page = open_tab()
        page.get_by_role("tab", name="This machine").click()
        other = page.locator("#other-card")

        pick(page, CARD, "GTX 1080 (Pascal)")
        expect(other.locator(".plan")).to_have_text("torch 2.14.1+cu126")
        expect(other).to_contain_text("nothing to install beyond torch")
        pick(page, CARD, "RTX 5090 (Blackwell)")
        expect(other.locator(".plan")).to_contain_text("torch 2.14.1+cu130, which brings Triton")
        expect(other.locator(".chains")).to_contain_text("triton")
        expect(other.locator(".sparse")).to_contain_text("Sparse attention works, with a kernel made for it")
        pick(page, CARD, "RTX 4090 (Ada), Windows")
        expect(other.locator(".plan")).to_contain_text("flash-attn 2.8.3, built by mjun0812")
        expect(other.locator(".remedy code")).to_have_text(
            "python install.py --fast --trust mjun0812 --trust woct0rdho"
        )

        expect(status(page, "machine", "done")).to_be_visible()
        expect(page.locator(".summary")).to_contain_text("Sparse attention works")
        advice = page.locator(".remedy", has_text="GTX 1080").first
        if "does not see it" not in advice.inner_text():  # unless the tests run on a torch that fits this card
            expect(advice).to_contain_text(f"{shlex.quote(sys.executable)} ")
            expect(advice).to_contain_text("--replace-torch")
