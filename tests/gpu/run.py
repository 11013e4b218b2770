"""Runs the GPU tests on this card, then the benchmarks, until a deadline.

The most telling stages come first, and the results are written after each. Run it again to go on where it stopped.
It needs only torch and pytest. Other arguments go to `attnswitch bench`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
HEADLINES = ("sparse-480p", "sparse-720p", "flux-regional", "wan-fast", "pixart", "hunyuan-video", "sdxl")
# The headline first, and last the file whose calls fill a card.
TEST_FILES = ("test_gpu_sparse.py", "test_gpu_routing.py", "test_gpu_triton.py", "test_gpu_backends.py")
NO_GPU = "torch sees no GPU here, so these are the CPU's results. Run install.py, then this again with --fresh."
_SECONDS_TO_STOP = 10


def run_child(command, deadline):
    """Each stage gets its own process, so that a lost CUDA context spoils no other. Also says if it was cut short."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", "errors": "replace"}
    with subprocess.Popen([sys.executable, *command], cwd=ROOT, **pipes) as child:
        try:
            out, errors = child.communicate(timeout=max(0, deadline - time.monotonic()))
            return child.returncode, out, errors, False
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGTERM if os.name == "nt" else signal.SIGINT)  # pytest then writes what it has
        try:
            child.communicate(timeout=_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            child.kill()
    return 0, "", "", True


def run_command(deadline, *arguments):
    """Runs `attnswitch ... --json`."""
    status, out, errors, cut_short = run_child([ROOT, *arguments, "--json"], deadline)
    if cut_short:
        return {"exit_code": 0, "cut_short": True}
    try:
        output = json.loads(out)
    except ValueError:
        return {"exit_code": status or 1, "error": errors.strip()[-2000:]}
    return {"exit_code": status or int(stayed_dense(output)), "output": output}


def stayed_dense(output):
    """Whether a benchmark of sparse attention ran none. Its error would be 0, and it would seem to pass."""
    return any(
        row["backend"] == "sparse" and row.get("density") is None for row in output.get("results", []) if row["detail"]
    )


def run_tests(deadline, path):
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        status, _, _, cut_short = run_child(["-m", "pytest", "-q", path, f"--junitxml={results}"], deadline)
        cases = (
            [case for case in ElementTree.parse(results).iter("testcase") if case.get("name")]
            if results.exists()
            else []
        )
    failed = {
        case.get("name"): fault.get("message") for case in cases for fault in case if fault.tag in ("failure", "error")
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    if status == 5 and skipped:  # pytest's "no tests", for a file that skips as a whole
        status = 0
    counts = {"passed": len(cases) - len(failed) - skipped, "skipped": skipped, "failed": failed}
    return {"exit_code": status or int(bool(failed)), **counts, "cut_short": cut_short}


def stages(deadline, bench_arguments):
    """Yields each stage's name and work, in the order of their value."""
    bench = partial(run_command, deadline, "bench", "--seconds", "0.2", *bench_arguments)

    def tests(names):
        return ((name, partial(run_tests, deadline, f"tests/gpu/{name}")) for name in names)

    yield from tests(TEST_FILES[:2])
    yield "doctor", partial(run_command, deadline, "doctor")
    for name in HEADLINES:  # only what a user gets; the other backends' rows follow after the longer tests
        yield f"auto {name}", partial(bench, "--backend=auto", name)
    yield from tests(TEST_FILES[2:])
    listed = run_command(deadline, "bench", "--list").get("output", {})
    for name in dict.fromkeys([*HEADLINES, *listed]):
        yield f"bench {name}", partial(bench, name)


def describe_stage(name, result):
    """One line on what a stage found."""
    if "passed" in result:
        if result["exit_code"] and not result["failed"]:
            return f"failed: pytest crashed or is not installed (exit code {result['exit_code']})"
        counts = f"{result['passed']} passed, {len(result['failed'])} failed, {result['skipped']} skipped"
        counts += ", then the time ran out" if result.get("cut_short") else ""
        return ": ".join([counts, *list(result["failed"])[:1]])
    if result.get("cut_short"):
        return "the time ran out"
    if "output" not in result:
        return "failed: " + (result["error"].rpartition("\n")[2] or f"exit code {result['exit_code']}")
    output = result["output"]
    if name == "doctor":
        by_status = {s: [b["backend"] for b in output["backends"] if b["status"] == s] for s in ("broken", "working")}
        return "; ".join(f"{status}: {', '.join(names)}" for status, names in by_status.items() if names)
    rows = output.get("results", [])
    words = [f"{row['backend']} failed" for row in rows if row["status"] == "failed"]
    words += ["failed: sparse attention stayed dense"] if stayed_dense(output) else []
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
    parser.add_argument(
        "--minutes", type=float, default=9, help="stop after this long, even within a stage (default: 9)"
    )
    parser.add_argument("--native", action="store_true", help="on an H100, run its own kernel code and not GeForce's")
    parser.add_argument("--fresh", action="store_true", help="replace the results in the output file")
    parser.add_argument("--retry", action="store_true", help="run the stages that failed again")
    options, bench_arguments = parser.parse_known_args(arguments)
    recorded = [*bench_arguments, *(["--native"] if options.native else [])]
    results = {} if options.fresh else load(options.output, recorded)
    deadline, finished = time.monotonic() + 60 * options.minutes, False
    if not options.native:
        os.environ["DISABLE_MMA_V3"] = "1"  # Triton then gives Hopper the instructions that users' cards get
    try:
        for name, stage in stages(deadline, bench_arguments):
            earlier = results.get(name, {"cut_short": True})
            if not (earlier.get("cut_short") or (options.retry and earlier["exit_code"])):
                continue
            if (start := time.monotonic()) > deadline:
                break
            print(f"{name} ...", file=sys.stderr, flush=True)
            results[name] = {**stage(), "seconds": round(time.monotonic() - start, 1)}
            draft = options.output.with_name(options.output.name + ".tmp")
            draft.write_text(json.dumps({"arguments": recorded, "stages": results}, indent=1))
            draft.replace(options.output)
            print(" ", describe_stage(name, results[name]) or "nothing amiss", file=sys.stderr, flush=True)
            if name == "doctor" and lacks_gpu(results):
                print(" ", NO_GPU, file=sys.stderr, flush=True)
        else:
            finished = not any(result.get("cut_short") for result in results.values())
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
