"""Times KSampler in a real ComfyUI on the CPU: AttnSwitch Model beside ComfyUI's three attention functions.

The four take turns in one server. A ratio is the median, over the rounds, of the best rival's time over ours.
"""

import argparse
import re
import statistics

import comfy_server
from comfy_graphs import difference, run, switch, workflow

RIVALS = ("pytorch", "split", "sub_quad")
CASES = {
    "SD1.5, 256 px, unmasked": (0.97, "sd15", {"size": 256, "tokens": 77}),
    "Flux, 768 px, unmasked": (0.97, "flux", {"size": 768, "tokens": 256, "cfg": 1.0}),
    "Wan, 384 px, 9 frames, unmasked": (0.97, "wan", {"size": 384, "tokens": 64}),
    "Qwen-Image, 512 px, 64 of 1280 text tokens": (1.3, "qwen_image", {"size": 512, "tokens": 1280, "live": 64}),
    "Flux, 1024 px, three regional prompts": (
        1.3,
        "flux",
        {"size": 1024, "tokens": 384, "cfg": 1.0, "condition": "regions"},
    ),
}


def race(comfy, family, options, rounds, steps):
    patches = {"attnswitch": switch(), **{name: ("TinyOverride", {"kind": name}) for name in RIVALS}}
    seconds, latest = {name: [] for name in patches}, {}
    for turn in range(rounds + 1):
        for name in list(patches)[:: -1 if turn % 2 else 1]:
            latest[name] = run(comfy, workflow(family, patches[name], ("TinyTimer", {}), steps=steps, **options))
            seconds[name].append(latest[name].state["seconds"] / steps)
    return {name: times[1:] for name, times in seconds.items()}, latest  # the first round tunes and warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--stock", choices=RIVALS, default="pytorch", help="the attention that the server starts with")
    parser.add_argument("--only", default="", help="run the cases whose title holds this text")
    arguments = parser.parse_args()
    flag = f"--use-{arguments.stock.removeprefix('sub_')}-cross-attention"
    missed = False
    with comfy_server.start([flag]) as comfy:
        print("Models of one or two blocks with random weights, float32. Milliseconds a step.")
        for title, (target, family, options) in CASES.items():
            if arguments.only not in title:
                continue
            seconds, latest = race(comfy, family, options, arguments.rounds, arguments.steps)
            medians = {name: statistics.median(times) for name, times in seconds.items()}
            best = min(RIVALS, key=medians.get)
            ratio = statistics.median(a / b for a, b in zip(seconds[best], seconds["attnswitch"], strict=True))
            missed |= ratio < target
            ours = latest["attnswitch"]
            print(f"\n{title}: {ratio:.2f}x {best}, target {target}x, {'MISSED' if ratio < target else 'met'}")
            print("  " + ", ".join(f"{name} {1e3 * value:.1f}" for name, value in medians.items()))
            facts = [ours.text.splitlines()[0], *re.findall(r"\d+% live", ours.text)]
            print(f"  {'; '.join(facts)}; {difference(ours.values, latest['pytorch'].values):.0e} from pytorch")
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
