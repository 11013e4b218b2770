"""Keeps release 0.1.0's path to `provide_flash_attn`."""

from ..stand_ins.provider import provide_flash_attn

__all__ = ["provide_flash_attn"]
