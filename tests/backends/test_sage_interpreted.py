"""The Sage adapter on the real kernels of version 1, in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

from backends.libraries import folder_of


def test_the_adapter_avoids_the_faults_that_the_bare_kernel_has():
    here = Path(__file__).parent
    paths = os.pathsep.join(map(str, [folder_of("sageattention"), here.parent]))
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    command = [sys.executable, str(here / "sage_interpreted.py")]
    results = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    bare = results.pop("bare, short and ragged")
    assert bare["error"] > 0.05 and not bare["keys_intact"]
    assert all(result["keys_intact"] for result in results.values())
    assert results.pop("short and ragged")["error"] < 0.002
    for name, result in results.items():
        assert 0.002 < result["error"] < 0.03, name  # quantised, and no worse
