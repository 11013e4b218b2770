"""Benchmark results as JSON, CSV and Markdown that are safe to attach to a bug report."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from .. import __version__
from ..installer.machine import anonymous
from ..patcher import cache
from ..patcher.device import describe
from .sections import Section


def _rows(sections: Sequence[Section], partial: bool) -> list[dict[str, Any]]:
    return [
        {
            **asdict(result),
            "workload": anonymous(result.workload),
            "detail": anonymous(result.detail),
            "shape": section.shape,
            "error_budget": section.budget,
            "over_budget": section.over_budget(result),
            "precision": section.precision,
            "mask": section.mask.form if section.mask else None,
            "mask_skipped": section.mask.skipped if section.mask else None,
            "partial": partial,
        }
        for section in sections
        for result in section.results
    ]


def _csv(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    file = io.StringIO()
    csv.writer(file).writerows([list(rows[0]), *(map(cell, row.values()) for row in rows)])
    return "\ufeff" + file.getvalue()  # without the mark, Excel does not read UTF-8


def _markdown(about: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, str):
            return re.sub(r"([\\`*_\[\]<>|&~@#$])", r"\\\1", " ".join(value.split()))
        if isinstance(value, bool):
            return "yes" if value else "no"
        return "" if value is None else f"{value:.4g}"

    facts = ", ".join(f"{name} {value}" for name, value in about["environment"].items())
    table = [list(rows[0]), ["---"] * len(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    title = cell(f"attnswitch {about['attnswitch']} on {about['device']}: {facts}")
    if about["partial"]:
        title += "\n\n**Partial results:** the run did not finish."
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in table), ""])


def exports(sections: Sequence[Section], device: torch.device, partial: bool = False) -> dict[str, str]:
    """By file suffix. The JSON has the keys of `attnswitch bench --json`, without its targets."""
    rows, described = _rows(sections, partial), describe(device)
    if not rows:
        return {}
    about: dict[str, Any] = {
        "attnswitch": __version__,
        "device": described.name,
        "environment": cache.environment(described),
    }
    about["partial"] = partial
    return {"json": json.dumps({**about, "results": rows}, indent=1), "csv": _csv(rows), "md": _markdown(about, rows)}
