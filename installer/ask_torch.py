"""Prints what torch says of itself. Run as a script in a child process, since importing torch can crash."""

import importlib
import json
from typing import Any


def describe() -> dict[str, Any]:
    torch = importlib.import_module("torch")
    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        gpus.append(
            {
                "name": card.name,
                "vendor": "amd" if torch.version.hip else "nvidia",
                "sm": 0 if torch.version.hip else card.major * 10 + card.minor,
                "memory_mib": card.total_memory >> 20,
                "arch": card.gcnArchName.partition(":")[0] if torch.version.hip else "",
            }
        )
    # torch.cuda.get_arch_list() is empty without a usable GPU, which is when the list matters most.
    architectures = torch._C._cuda_getArchFlags() if torch.version.cuda or torch.version.hip else None
    return {
        "torch": {
            "version": str(torch.__version__),
            "cuda": torch.version.cuda,
            "rocm": torch.version.hip,
            "cxx11_abi": bool(torch._C._GLIBCXX_USE_CXX11_ABI),
            "architectures": (architectures or "").split(),
            "sees_gpu": bool(gpus),
        },
        "gpus": gpus,
    }


if __name__ == "__main__":
    print("\n" + json.dumps(describe()))
