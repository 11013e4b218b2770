"""Puts the page together and serves it."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr
import torch
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse

from ..patcher.device import describe
from ..patcher.errors import InputError
from . import benchmark_tab, generate_tab, machine_tab
from .markup import TEMPLATES, render
from .model_loader import ModelLoader
from .tasks import Worker

LOOPBACK = "127.0.0.1"
USER = "attnswitch"


class _NoFiles:
    """Closes Gradio's routes that serve files and fetch URLs. The page uses none of them."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        closed = any(route in scope.get("path", "") for route in ("/gradio_api/file", "/gradio_api/proxy"))
        await (PlainTextResponse("This app serves no files.", 403) if closed else self.app)(scope, receive, send)


def _page(worker: Worker, device: torch.device, models: Path | None) -> Any:
    def leave(request: gr.Request) -> None:
        worker.cancel(request.session_hash)

    with gr.Blocks(title="attnswitch", analytics_enabled=False, fill_width=True, delete_cache=(3600, 86400)) as page:
        gr.HTML(render("header", device=describe(device), torch=torch.__version__), apply_default_css=False)
        with gr.Tab("Benchmark"):
            benchmark_tab.build(worker, device)
        with gr.Tab("Generate"):
            generate_tab.build(worker, ModelLoader(device, models))
        with gr.Tab("This machine") as tab:
            machine_tab.build(worker, device, tab)
        page.unload(leave)
    return page


def _theme() -> Any:
    # It ships with Gradio, whose semibold file lacks most letters.
    font = [gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"]
    return gr.themes.Default(primary_hue="teal", neutral_hue="zinc", font=font).set(
        color_accent="*primary_600",
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        button_primary_background_fill_dark="*primary_700",
        button_primary_background_fill_hover_dark="*primary_600",
        block_title_text_color="*neutral_600",
        block_info_text_color="*neutral_500",
        block_shadow="none",
    )


@contextlib.contextmanager
def serve(
    device: torch.device,
    port: int | None = None,
    models: Path | None = None,
    listen: str | None = None,
    password: str | None = None,
) -> Iterator[str]:
    """Yields the page's URL. Any `listen` counts as wider than this machine, as a proxy may stand before it."""
    if listen is not None and not (password and models):
        raise InputError(
            "--listen lets others use this machine. Set a password in ATTNSWITCH_PASSWORD, "
            "and name the only folder to load models from with --models."
        )
    if models and not os.path.isdir(models):
        raise InputError(f"{models} is not a folder. Give --models the folder that holds your models.")
    if port is not None and not 1 <= port <= 65535:
        raise InputError(f"The port is {port}. Give a number from 1 to 65535.")

    def admits(user: str, given: str) -> bool:
        return secrets.compare_digest(given.encode(), (password or "").encode()) and user == USER

    middleware = [Middleware(_NoFiles)]
    if listen is None:  # or a web page could reach the app by pointing its own name at loopback
        middleware.append(Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"]))
    worker = Worker()
    with tempfile.TemporaryDirectory(prefix="attnswitch-", ignore_cleanup_errors=True) as uploads:
        os.environ.update(GRADIO_TEMP_DIR=uploads, GRADIO_ANALYTICS_ENABLED="False")
        page = _page(worker, device, models.resolve() if models else None)
        try:
            page.launch(
                server_name=listen or LOOPBACK,
                server_port=port,
                auth=admits if password else None,
                auth_message=f"The user name is {USER}.",
                theme=_theme(),
                css_paths=[TEMPLATES / "results.css", TEMPLATES / "page.css"],
                head=f"<script>{(TEMPLATES / 'page.js').read_text('utf-8')}</script>",
                app_kwargs={"middleware": middleware},
                max_file_size="4gb",
                footer_links=[],
                # Each of these has an environment variable that could otherwise turn it on.
                share=False,
                ssr_mode=False,
                mcp_server=False,
                run_history=False,
                num_workers=0,
                enable_monitoring=False,
                prevent_thread_lock=True,
                quiet=True,
            )
        except OSError:
            place = f"{listen or LOOPBACK}, port {port or '7860 and up'}"
            raise InputError(f"Cannot listen on {place}. Check the address, or choose another --port.") from None
        try:
            yield page.local_url
        finally:
            worker.close()
            page.close(verbose=False)
