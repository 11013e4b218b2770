"""Install the attention kernels that match this Python's torch and GPU. See docs/install.md, or --help."""

import importlib
import os
import sys


def main() -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("attnswitch needs Python 3.10 or newer. Run install.py with the Python that runs your models.")
    if __package__:
        return importlib.import_module(".installer.main", __package__).main()
    # ComfyUI's portable Python does not put a script's folder on the path.
    sys.path.insert(0, os.path.dirname(os.path.realpath(__file__)))
    return importlib.import_module("installer.main").main()


if __name__ == "__main__":
    sys.exit(main())
