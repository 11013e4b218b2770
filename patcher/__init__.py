"""The library. docs/architecture.md follows one call through it."""

from . import pickles

__version__ = "0.1.0"  # here, since a self-test's child process imports this package alone

pickles.register_moved_modules()
