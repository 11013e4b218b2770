"""Checks of the options that `run` and `exec` share."""

import argparse

from ..patcher.settings import parse


def unused_option_notes(options: argparse.Namespace) -> list[str]:
    """What to tell the user about options that were given and have no effect."""
    if (options.error_budget or options.exact_steps) and not parse(precision=options.precision, plan=options.plan).fast:
        return ["--error-budget and --exact-steps do nothing without --precision fast or sparse."]
    return []
