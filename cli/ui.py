"""`attnswitch ui`."""

import argparse
import os
import time
import webbrowser
from pathlib import Path

from ..patcher.device import choose_device
from ..web.server import serve


def main(options: argparse.Namespace) -> int:
    models = Path(os.path.expanduser(options.models)) if options.models else None
    password = os.environ.get("ATTNSWITCH_PASSWORD")  # an argument would show in the list of processes
    with serve(choose_device(options.device), options.port, models, options.listen, password=password) as url:
        print(f"attnswitch is at {url} (Ctrl+C stops it)", flush=True)
        if options.open:
            webbrowser.open(url)
        while True:
            time.sleep(1)
