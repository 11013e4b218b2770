"""Runs a lowered call on a kernel."""
