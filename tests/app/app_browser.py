"""Starts real servers on loopback, and drives them with real Chromium."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=90_000)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def server(folder, *arguments, port=None, **variables):
    port = port or free_port()
    environment = os.environ | variables | {"OMP_NUM_THREADS": "1"}  # several crawl when other tests share the cores
    environment |= {"ATTNSWITCH_CACHE": str(folder / "cache"), "GRADIO_SERVER_PORT": str(port)}
    environment |= dict.fromkeys(("TMPDIR", "TEMP"), str(folder))
    environment.pop("ATTNSWITCH_BACKEND", None)
    command, url = [sys.executable, "-u", *arguments], f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(url in line for line in process.stdout), "the server ended without naming its address"
            yield url
        finally:
            process.kill()


@contextlib.contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium is on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@contextlib.contextmanager
def tabs(browser, url):
    """Yields a function that opens a tab. A request to anywhere but `url` is blocked, and fails the test."""
    context, faults = browser.new_context(viewport={"width": 1366, "height": 768}), []

    def block(route):
        faults.append(route.request.url)
        route.abort()

    def open_tab():
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(url)
        return page

    context.route(re.compile(f"^(?!{re.escape(url)}/)"), block)  # with a function, each request would wait for Python
    with context:
        yield open_tab
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def choose(page, name):
    page.get_by_role("radio", name=name, exact=True).check()


def field(page, label):
    page.bring_to_front()
    found = page.get_by_label(label, exact=True).locator("visible=true")
    # One frame after a tab or an accordion opens, Gradio sets its fields back to their stored values.
    found.evaluate("async () => { for (const _ of [1, 2]) await new Promise(requestAnimationFrame) }")
    return found


def fill(page, values):
    for label, value in values.items():
        field(page, label).fill(str(value))


def pick(page, label, *options):
    for option in options:
        field(page, label).click()
        page.get_by_role("option", name=option, exact=True).click()
        field(page, label).blur()


def type_model(page, name):
    fill(page, {"Model": name})
    field(page, "Model").press("Enter")


def status(page, part, state):
    return page.locator(f"#{part}-status .{state}")


def downloaded(page, label):
    with page.expect_download() as download:
        page.get_by_role("link", name=label).last.click()
    return Path(download.value.path())
