"""Checks results: against float64, in a child process, and against the error budget."""
