"""The library. docs/architecture.md follows one call through it."""

from . import old_paths

old_paths.register()
