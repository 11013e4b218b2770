"""Turns each caller's convention into a Call and its Context."""

from .. import old_paths

old_paths.register(__name__)
