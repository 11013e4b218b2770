"""Turns each caller's convention into a Call and its Context."""
