"""flash-attn 2's functions, with the same signatures, on any card and system."""

import sys

from .patcher.shims import flash_attn

for _name in ("bert_padding", "flash_attn_interface"):
    sys.modules[f"{__name__}.{_name}"] = getattr(flash_attn, _name)
sys.modules[__name__] = flash_attn
