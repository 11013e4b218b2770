"""HTML from templates/. Everything is escaped, so names and prompts stay text."""

import base64
import math
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from ..measure import tradeoff

TEMPLATES = Path(__file__).with_name("templates")


def figure(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None or not math.isfinite(value):
        return "–"
    decimals = min(4, max(0, 2 - math.floor(math.log10(abs(value))))) if value else 0
    return f"{value:,.{decimals}f}"


def prose(text: str) -> Markup:
    """A message of ours, with what it has in backticks set as code. The rest is escaped as usual."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def data_url(content: bytes | str, kind: str) -> str:
    """Pictures and downloads travel inside the page, so the server need hand out no file."""
    raw = content.encode() if isinstance(content, str) else content
    return f"data:{kind};base64,{base64.b64encode(raw).decode()}"


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader([TEMPLATES, tradeoff.TEMPLATES]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters.update(
    figure=figure,
    prose=prose,
    data_url=data_url,
    times=lambda ratio: "–" if ratio is None else f"{ratio:.2f}×",
    percent=lambda share: "–" if share is None else f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}",
)


def render(template: str, **values: Any) -> str:
    return f'<div class="attnswitch">{_environment.get_template(template + ".html").render(values)}</div>'
