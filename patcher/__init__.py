"""The library. docs/architecture.md follows one call through it."""

from . import old_paths

__version__ = "0.1.0"  # here, since a self-test's child process imports this package alone

old_paths.register(__name__)
