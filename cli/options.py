"""Checks of the options that `run` and `exec` share."""

import argparse
from typing import Any

from ..patcher.errors import InputError
from ..patcher.settings import parse


def exact_parts(options: argparse.Namespace) -> dict[str, Any]:
    """`patch`'s arguments for the steps, layers and tokens that the flags hold back."""
    first, last = options.exact_steps, options.exact_last_steps
    for flag, steps in (("--exact-steps", first), ("--exact-last-steps", last)):
        if steps is not None and steps < 0:
            raise InputError(f"{flag} is {steps}. Give a number of steps from 0 up.")
    names = "exact_steps", "exact_last_steps", "exact_layers", "exact_tokens"
    return {name: getattr(options, name) for name in names}


def unused_option_notes(options: argparse.Namespace) -> list[str]:
    """What to tell the user about options that were given and have no effect."""
    chosen = parse(precision=options.precision, plan=options.plan)
    needs = dict.fromkeys(("error_budget", "exact_steps", "exact_last_steps"), (chosen.fast, "fast or sparse"))
    needs["exact_tokens"] = chosen.sparse, "sparse"
    return [
        f"--{name.replace('_', '-')} does nothing without --precision {precision}."
        for name, (applies, precision) in needs.items()
        if getattr(options, name) and not applies
    ]
