"""Tests every backend on this card, measures the headline figures, then runs the GPU tests and the other benchmarks.

The most telling stages come first, and the results are written after each. Run it again to go on where it stopped.
It needs only torch and pytest. Other arguments go to `attnswitch bench`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
HEADLINES = ("sparse-480p", "flux-regional", "wan-fast", "pixart", "hunyuan-video", "sdxl", "sparse-720p")
# Quick ones first. The last has the calls that fill a card.
TEST_FILES = ("test_gpu_routing.py", "test_gpu_triton.py", "test_gpu_backends.py")
NO_GPU = "torch sees no GPU here, so these are the CPU's results. Run install.py, then this again with --fresh."


def run_command(*arguments):
    """Runs `attnswitch ... --json`. Each gets its own process, so that a lost CUDA context spoils no other."""
    child = subprocess.run(
        [sys.executable, ROOT, *arguments, "--json"], capture_output=True, encoding="utf-8", errors="replace"
    )
    try:
        return {"exit_code": child.returncode, "output": json.loads(child.stdout)}
    except ValueError:
        return {"exit_code": child.returncode or 1, "error": child.stderr.strip()[-2000:]}


def run_tests(path):
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        status = subprocess.call([sys.executable, "-m", "pytest", "-q", path, f"--junitxml={results}"], cwd=ROOT)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    failed = {
        case.get("name"): fault.get("message") for case in cases for fault in case if fault.tag in ("failure", "error")
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    if status == 5 and skipped:  # pytest's "no tests", for a file that skips as a whole
        status = 0
    return {"exit_code": status, "passed": len(cases) - len(failed) - skipped, "skipped": skipped, "failed": failed}


def stages(bench_arguments):
    """Yields each stage's name and work, in the order of their value."""
    bench = partial(run_command, "bench", "--seconds", "0.2", *bench_arguments)
    yield "doctor", partial(run_command, "doctor")
    for name in HEADLINES:  # only what a user gets; the other backends' rows follow after the tests
        yield f"auto {name}", partial(bench, "--backend=auto", name)
    found = sorted(path.name for path in Path(__file__).parent.glob("test_*.py"))
    for name in dict.fromkeys([*TEST_FILES[:-1], *(name for name in found if name not in TEST_FILES), TEST_FILES[-1]]):
        yield name, partial(run_tests, f"tests/gpu/{name}")
    listed = run_command("bench", "--list").get("output", {})
    for name in dict.fromkeys([*HEADLINES, *listed]):
        yield f"bench {name}", partial(bench, name)


def describe_stage(name, result):
    """One line on what a stage found."""
    if "passed" in result:
        if result["exit_code"] and not result["failed"]:
            return f"failed: pytest crashed or is not installed (exit code {result['exit_code']})"
        counts = f"{result['passed']} passed, {len(result['failed'])} failed, {result['skipped']} skipped"
        return ": ".join([counts, *list(result["failed"])[:1]])
    if "output" not in result:
        return "failed: " + (result["error"].rpartition("\n")[2] or f"exit code {result['exit_code']}")
    output = result["output"]
    if name == "doctor":
        by_status = {s: [b["backend"] for b in output["backends"] if b["status"] == s] for s in ("broken", "working")}
        return "; ".join(f"{status}: {', '.join(names)}" for status, names in by_status.items() if names)
    rows = output.get("results", [])
    words = [f"{row['backend']} failed" for row in rows if row["status"] == "failed"]
    words += [f"missed {t['ratio']} ({t['measured']:.2f})" for t in output.get("targets", []) if not t["met"]]
    words += [f"{g['axis']} {g['passes']} {g['measure']} grows" for g in output.get("growth", []) if g["flagged"]]
    if name.startswith("auto "):
        for row in rows:
            if (
                row["backend"] in ("auto", "sparse", "Sage", "Sol at 15%") and row["speedup"]
            ):  # not the parts and floors beside them
                error = "" if row["error"] is None else f"error {row['error']:.0e}"
                figures = (f"{row['backend']} {row['speedup']:.2f}x stock", f"{row['ms']:.1f} ms", error, row["detail"])
                words.append(", ".join(filter(None, figures)))
    return "; ".join(words)


def lacks_gpu(results):
    return results.get("doctor", {}).get("output", {}).get("device", {}).get("kind") == "cpu"


def summary(results):
    """A Markdown table for a bug report. Benchmarks with nothing amiss share one row."""
    outputs = [result["output"] for result in results.values() if "environment" in result.get("output", {})]
    facts = [f"{key} {value}" for key, value in outputs[-1]["environment"].items()] if outputs else []
    facts = [fact for fact in facts if not fact.startswith("backends ")]  # those that exist, not those that work
    rows = [("machine", ", ".join([outputs[-1]["device"], *facts]))] if outputs else []
    lines = {name: describe_stage(name, result) for name, result in results.items()}
    rows += [(name, line) for name, line in lines.items() if line]
    if quiet := sum(not line for line in lines.values()):
        rows.append((f"{quiet} more", "nothing failed, no target missed"))
    home = str(Path.home())
    cells = [(name, text.replace(home, "~").replace("|", "/")[:300]) for name, text in rows]
    return "\n".join(f"| {name} | {text} |" for name, text in [("stage", "result"), ("---", "---"), *cells])


def load(path, arguments):
    """The stages that an earlier run with these arguments finished."""
    if not path.exists():
        return {}
    try:
        earlier = json.loads(path.read_bytes())
        if earlier["arguments"] == arguments:
            return dict(earlier["stages"])
    except (ValueError, KeyError, TypeError):
        pass
    sys.exit(f"error: {path} holds something other than a run with these arguments. Pass --fresh or another --output.")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"), help="default: gpu-results.json")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no stage after this long")
    parser.add_argument("--fresh", action="store_true", help="replace the results in the output file")
    parser.add_argument("--retry", action="store_true", help="run the stages that failed again")
    options, bench_arguments = parser.parse_known_args(arguments)
    results = {} if options.fresh else load(options.output, bench_arguments)
    deadline, finished = time.monotonic() + 60 * options.minutes, False
    try:
        for name, stage in stages(bench_arguments):
            if name in results and not (options.retry and results[name]["exit_code"]):
                continue
            if (start := time.monotonic()) > deadline:
                break
            print(f"{name} ...", file=sys.stderr, flush=True)
            results[name] = {**stage(), "seconds": round(time.monotonic() - start, 1)}
            draft = options.output.with_name(options.output.name + ".tmp")
            draft.write_text(json.dumps({"arguments": bench_arguments, "stages": results}, indent=1))
            draft.replace(options.output)
            print(" ", describe_stage(name, results[name]) or "nothing amiss", file=sys.stderr, flush=True)
            if name == "doctor" and lacks_gpu(results):
                print(" ", NO_GPU, file=sys.stderr, flush=True)
        else:
            finished = True
    except KeyboardInterrupt:
        pass
    except OSError as error:
        print(summary(results))
        sys.exit(f"error: {error}. Free some disk space, or pass another --output.")
    print(summary(results), *[NO_GPU] * lacks_gpu(results), sep="\n\n")
    print(f"\nThe details are in {options.output}." + ("" if finished else " Run the same command again to go on."))
    return int(any(result["exit_code"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
