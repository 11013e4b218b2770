"""`python -m attnswitch`, or `python path/to/clone` where it is not installed, as in ComfyUI."""

import importlib.util
import sys
from pathlib import Path

# A process that a script under `attnswitch exec` spawns runs this file as "load", only to have the package.
if __name__ in ("__main__", "load") and not __package__ and "attnswitch" not in sys.modules:
    spec = importlib.util.spec_from_file_location("attnswitch", Path(__file__).resolve().with_name("__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["attnswitch"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["attnswitch"])
if __name__ == "__main__":
    sys.exit(importlib.import_module(f"{__package__ or 'attnswitch'}.cli.main").main())
