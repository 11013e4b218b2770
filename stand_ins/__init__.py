"""Shims for attention libraries, and what makes them importable. The one for flash_attn is flash_compat/."""
