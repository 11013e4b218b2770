"""`attnswitch doctor`."""

import argparse
import json

from ..installer.machine import anonymous
from ..measure.doctor import diagnose
from ..patcher.device import choose_device
from ..patcher.report import table


def main(options: argparse.Namespace) -> int:
    found = diagnose(choose_device(options.device))
    if options.json:
        # This goes into bug reports, and a remedy's command holds the user's paths.
        found["advice"] = found["advice"] and anonymous(found["advice"])
        found["summary"] = [anonymous(note) for note in found["summary"]]
        for backend in found["backends"]:
            backend |= {key: anonymous(backend[key]) for key in ("detail", "remedy")}
        print(json.dumps(found, indent=1))
        return 0
    device = found["device"]
    print(f"Device: {device['name']}" + (f" (sm_{device['sm']})" if device["sm"] else ""))
    print(f"attnswitch {found['attnswitch']}, torch {found['torch']}, on {device['system']}")
    if found["advice"]:
        print(f"\n{found['advice']}")
    rows = []
    for backend in found["backends"]:
        speed = f"{backend['speedup']:.2f}x stock's speed without a mask" if backend["speedup"] else ""
        rows.append([backend["backend"], backend["status"], backend["detail"] or speed])
        if backend["remedy"]:
            rows.append(["", "", backend["remedy"]])
    print("\n" + table(("backend", "status", "detail"), rows))
    chains = [[kind, " > ".join(names)] for kind, names in found["chains"].items()]
    print("\n" + table(("kind of call", "timed against stock, and fallen through in this order"), chains))
    print("", *found["summary"], sep="\n")
    return 0
