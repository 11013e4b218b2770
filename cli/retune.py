"""`attnswitch retune`."""

import argparse

from ..patcher import cache
from ..patcher.routing.router import retune


def main(options: argparse.Namespace) -> int:
    print(f"Forgot {retune()} cached choices in {cache.folder()}. Saved plans are as they were.")
    print("The next run times its calls again. If ComfyUI or the app is open, restart it.")
    return 0
