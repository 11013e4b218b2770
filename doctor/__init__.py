"""Finds out which backends work on this machine."""
