"""`python -m attnswitch`, or `python path/to/clone` where it is not installed, as in ComfyUI."""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    package = __package__ or "attnswitch"
    if not __package__:
        root = Path(__file__).resolve().parent
        spec = importlib.util.spec_from_file_location(package, root / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[package] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])
    sys.exit(importlib.import_module(f"{package}.cli.main").main())
