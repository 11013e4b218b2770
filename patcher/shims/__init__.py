"""Shims for flash_attn, xformers and sageattention, and what makes them importable."""
