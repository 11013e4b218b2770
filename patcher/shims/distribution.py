"""Package metadata that says who provides the shim for flash_attn.

transformers 5.5 and 5.8, among others, look up the distribution of any flash_attn that can be imported, and raise
KeyError if there is none. Under this name and version, they conclude that flash-attn is absent.
"""

import importlib.metadata
import sys
from pathlib import Path
from typing import Any

_NAME = "attnswitch-stand-in"
_FILES = {"METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: 0\n", "top_level.txt": "flash_attn\n"}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        return [_Distribution()] if getattr(context, "name", None) in (None, _NAME) else []


def register() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder())
    # transformers lists the distributions once, when it is imported.
    listed = getattr(sys.modules.get("transformers.utils.import_utils"), "PACKAGE_DISTRIBUTION_MAPPING", None)
    if isinstance(listed, dict):
        listed.setdefault("flash_attn", [_NAME])
