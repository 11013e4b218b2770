"""Install the attention kernels that match this Python's torch and GPU. See docs/install.md, or --help."""

import importlib
import os
import sys
import types


def main() -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("attnswitch needs Python 3.10 or newer. Run install.py with the Python that runs your models.")
    package = __package__ or "attnswitch"
    if not __package__:  # run as a script, from a folder that can have any name and is not on the path
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [os.path.dirname(os.path.realpath(__file__))]
    return importlib.import_module(".installer.main", package).main()


if __name__ == "__main__":
    sys.exit(main())
