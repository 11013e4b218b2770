"""Sparse attention under an error budget. docs/sparse.md explains the method."""
