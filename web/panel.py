"""A backend picker and a live speed readout for someone else's Gradio app."""

from typing import Any

import gradio as gr

from ..patcher.device import choose_device
from ..patcher.route import STOCK
from ..patcher.settings import is_approximate
from .fields import usable_backends
from .markup import TEMPLATES, render
from .meter import Meter
from .tasks import QUIET


def speed_panel(pipe: Any, backend: str = "auto") -> Any:
    """Call once inside `gr.Blocks()`. Patches `pipe`, a pipeline or a denoising model, and returns the picker.

    The pipeline is shared, so every visitor sees the same choice and the same readout.
    """
    meter = Meter(pipe, backend)
    exact = [name for name in usable_backends(choose_device(None)) if not is_approximate(name)]
    style = f"<style>{(TEMPLATES / 'results.css').read_text('utf-8')}</style>"

    def readout() -> str:
        handle = meter.handle
        report = handle.report() if handle else None
        return style + render("panel", wanted=meter.wanted, readings=meter.readings(), report=report)

    choices = list(dict.fromkeys([STOCK, *exact, backend]))
    picker = gr.Dropdown(choices, value=lambda: meter.wanted, label="Attention backend", interactive=True)
    view = gr.HTML(readout(), apply_default_css=False)
    shown = gr.Textbox(lambda: meter.wanted, visible=False)  # the last choice that this visitor's page knows of

    def choose(value: str, last: str) -> str:
        if value != last:  # Gradio also reports an input when the focus only passes through
            meter.choose(value)
        return value

    def refresh(last: str) -> tuple[Any, Any, str]:
        choice = gr.skip() if meter.wanted == last else meter.wanted
        return choice, choice, readout()

    picker.input(choose, [picker, shown], shown, **QUIET)
    gr.Timer(1).tick(refresh, shown, [picker, shown, view], **QUIET)
    return picker
