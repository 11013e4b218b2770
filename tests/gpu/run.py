"""Runs every GPU test and the benchmark, and writes both results as JSON. It needs only torch and pytest.

python tests/gpu/run.py [--output FILE] [arguments for `attnswitch bench`]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]


def run_tests():
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        status = subprocess.call([sys.executable, "-m", "pytest", "-q", "tests/gpu", f"--junitxml={results}"], cwd=ROOT)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    failed = {
        case.get("name"): fault.get("message") for case in cases for fault in case if fault.tag in ("failure", "error")
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {"exit_code": status, "passed": len(cases) - len(failed) - skipped, "skipped": skipped, "failed": failed}


def run_command(*arguments):
    """Each in its own process, so that a lost CUDA context spoils no other."""
    child = subprocess.run([sys.executable, ROOT, *arguments, "--json"], stdout=subprocess.PIPE, text=True)
    return json.loads(child.stdout) if child.returncode == 0 else {"exit_code": child.returncode}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    options, bench_arguments = parser.parse_known_args()
    start, results = time.monotonic(), {}
    stages = {
        "doctor": lambda: run_command("doctor"),
        "tests": run_tests,
        "bench": lambda: run_command("bench", "--seconds", "0.2", *bench_arguments),
    }
    for name, stage in stages.items():
        results[name] = stage()
        results["seconds"] = round(time.monotonic() - start)
        options.output.write_text(json.dumps(results, indent=1))  # after each stage, in case time runs out
    print(f"Wrote {options.output} after {results['seconds']} s.")
    return int(any(results[name].get("exit_code") for name in stages))


if __name__ == "__main__":
    sys.exit(main())
