"""Chooses a route for each kind of call, runs it and remembers the choice."""

from .. import old_paths

old_paths.register(__name__)
