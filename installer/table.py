"""Which builds exist, as data. Each table names its source; what a source left unconfirmed is left out.

The URLs were put together from those sources, not opened, so a missing file is an ordinary outcome.
"""

from typing import NamedTuple

PYTORCH = "https://download.pytorch.org/whl"
GITHUB = "https://github.com"
AMD = "https://stable.repo.amd.com/rocm/whl-next"


class Package(NamedTuple):
    title: str
    distributions: tuple[str, ...]
    cards: tuple[range, ...]  # compute capabilities, times ten
    cards_in_words: str
    radeons: tuple[str, ...] = ()  # how the AMD architectures begin that it has a build for


TRITONS = ("triton", "triton-windows", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")
_AMPERE_ON = (range(80, 130),), "sm_80 (Ampere) to sm_121"
_SAGE_CARDS = range(80, 101), range(120, 122)
_RDNA3_ON = ("gfx110", "gfx115", "gfx120")  # those with matrix cores

# In the order of installation: Sage needs Triton, and xformers checks flash-attn's version on import.
# Source: each library's capability checks; comfy-kitchen's hip/architectures.json.
PACKAGES = {
    "triton": Package("Triton", TRITONS, *_AMPERE_ON),  # attnswitch's own kernels are for NVIDIA's cards
    "flash2": Package("flash-attn 2", ("flash-attn",), *_AMPERE_ON),
    "flash3": Package("flash-attn 3", ("flash-attn-3",), (range(80, 91),), "sm_80 (Ampere) to sm_90"),
    "flash4": Package("flash-attn 4", ("flash-attn-4",), *_AMPERE_ON),
    "xformers": Package("xformers", ("xformers",), (range(50, 130),), "sm_50 (Maxwell) to sm_121", ("gfx",)),
    "sage": Package("SageAttention", ("sageattention",), _SAGE_CARDS, "sm_80 to sm_100, sm_120 or sm_121"),
    "kitchen": Package("comfy-kitchen", ("comfy-kitchen",), (range(75, 130),), "sm_75 (Turing) to sm_121", _RDNA3_ON),
}
FAST = ("sage", "kitchen")  # quantised, so for precision="fast" only
OVERLAPPING = {"flash2": "flash4", "flash4": "flash2"}  # both wheels hold flash_attn/cute
LEANS_ON = {"xformers": ("flash-attn", "mslk"), "sage": TRITONS}  # at import
TORCH_COMPANIONS = ("torchvision", "torchaudio")  # built against one torch, so replaced with it
# From this release on, torchaudio serves later torches too. 2.11.0 declares no torch at all, so pip would put it
# beside an older one. Source: the wheels' metadata.
TORCHAUDIO_STABLE = (2, 11)
WATCHED = (*(name for row in PACKAGES.values() for name in row.distributions), "mslk", *TORCH_COMPANIONS)
PUBLISHERS = ("mjun0812", "woct0rdho")  # of builds that do not come from the kernel's authors


class Series(NamedTuple):
    newest: str
    indexes: tuple[str, ...]
    triton: str
    newest_python: str = "3.14"


# The releases that a new torch is chosen from. A later one that is in place needs no row: it names its own Triton.
# Source: the build matrix in pytorch/test-infra; for Triton, the triton-windows README and torch's metadata.
TORCH = {
    "2.5": Series("2.5.1", ("cu118", "cu121", "cu124"), "3.1", "3.13"),
    "2.6": Series("2.6.0", ("cu118", "cu124", "cu126"), "3.2", "3.13"),
    "2.7": Series("2.7.1", ("cu118", "cu126", "cu128"), "3.3", "3.13"),
    "2.8": Series("2.8.0", ("cu126", "cu128", "cu129", "rocm6.3", "rocm6.4"), "3.4", "3.13"),
    "2.9": Series("2.9.1", ("cu126", "cu128", "cu130", "rocm6.3", "rocm6.4"), "3.5"),
    "2.10": Series("2.10.0", ("cu126", "cu128", "cu130", "rocm7.0", "rocm7.1"), "3.6"),
    "2.11": Series("2.11.0", ("cu126", "cu128", "cu130", "rocm7.1", "rocm7.2"), "3.6"),
    "2.12": Series("2.12.1", ("cu126", "cu130", "cu132", "rocm7.1", "rocm7.2"), "3.7"),
    "2.13": Series("2.13.0", ("cu126", "cu130", "cu132", "rocm7.1", "rocm7.2"), "3.7"),
    "2.14": Series("2.14.1", ("cu126", "cu130", "cu132"), "3.8", "3.15"),
}
LATER_CUDA_INDEX = "cu132"  # for a torch or a Python past the table; 2.16 is still built for it
# triton-windows trails Triton by weeks. This one exists, so a torch that asks for a later one can fall back on it.
KNOWN_TRITON = "3.8"

# The x86-64 indexes that a new torch is taken from, best first, and the cards that every torch on each has
# code for. Source: torch/cuda/__init__.py of 2.12 to 2.14; pytorch #175253.
CUDA_INDEXES = {
    "cu130": range(75, 130),
    "cu128": range(75, 130),
    "cu126": range(50, 100),
    "cu118": range(50, 91),
}
ROCM_INDEX = "rocm7.2"

# On Windows, a torch for Radeons comes from AMD's index. Source: "Install PyTorch" at rocm.docs.amd.com.
AMD_INDEX, AMD_ROCM, AMD_PYTHONS = "AMD", "10.1.0", ("3.11", "3.12", "3.13", "3.14")
AMD_TORCH = {"torch": "2.14.0", "torchvision": "0.29.0a0", "torchaudio": "2.11.0.3"}
# The architecture by the name that Windows gives a card. Source: RELEASES.md in ROCm/TheRock.
RADEONS = {
    "gfx1201": "RX 9070|R9700|R9600D",
    "gfx1200": "RX 9060",
    "gfx1153": "820M",
    "gfx1152": "8[46]0M",
    "gfx1151": "80[456]0S",
    "gfx1150": "8[89]0M",
    "gfx1103": "7[468]0M",
    "gfx1102": "RX 7600",
    "gfx1101": "RX 7[78]00|W7700|V710",
    "gfx1100": "RX 7900|W7[89]00",
    "gfx1032": "RX 6600|W6600",
    "gfx1031": "RX 67[05]0",
    "gfx1030": "RX 6[89]00|W6800|V620",
}
OTHER_RADEONS = r"RX ([5-9]\d{3}|\d{5})|PRO [WR]\d{4}"  # these get the code for every architecture
LEAST_PIP = "23.2.1"  # Python 3.10's own 23.0.1 cannot install torch from PyTorch's index

# By CUDA major version: Linux, Windows. Source: uv's backend.rs.
LEAST_DRIVER = {11: ("450.80.02", "452.39"), 12: ("525.60.13", "528.33"), 13: ("580", "580")}


class Flash2(NamedTuple):
    version: str
    cuda: int
    torch: tuple[str, ...]
    pythons: tuple[str, ...]
    abis: tuple[bool, ...] = (True,)
    glibc: str = "2.32"
    newest_card: int = 129


_TO_313 = ("3.10", "3.11", "3.12", "3.13")
_TO_314 = (*_TO_313, "3.14")

# The authors' wheels, Linux x86-64 only, best first. Source: the release workflow; for torch 2.9 and 2.10,
# public install logs. 2.8's old-ABI wheels fail on torch 2.6 (flash-attention #1717); glibc: #1762.
FLASH2 = (
    Flash2("2.8.3", 12, ("2.5", "2.6", "2.7", "2.8"), _TO_313),
    Flash2("2.7.4.post1", 12, ("2.5", "2.6"), _TO_313, (True, False), glibc="2.17", newest_card=90),
    Flash2("2.8.3", 12, ("2.9",), ("3.12",)),
    Flash2("2.8.1", 12, ("2.10",), ("3.12", "3.13")),
    Flash2("2.8.3", 13, ("2.10",), ("3.12",)),
)
FLASH2_URL = (
    GITHUB + "/Dao-AILab/flash-attention/releases/download/v{version}/"
    "flash_attn-{version}+cu{cuda}torch{torch}cxx11abi{abi}-{cp}-{cp}-linux_x86_64.whl"
)


class Prebuilt(NamedTuple):
    system: str
    torch: tuple[str, ...]
    indexes: tuple[str, ...]
    pythons: tuple[str, ...]
    tag: str


_CU_OLD, _CU_NEW = ("cu126", "cu128", "cu130"), ("cu126", "cu130", "cu132")

# mjun0812's flash-attn 2 for x86-64. A tag cannot be derived from the versions. Source: its doc/packages.md.
# For torch 2.14, the matrix is from its issue 153, and the tags from URLs in public install scripts.
FLASH2_PREBUILT = (
    Prebuilt("Linux", ("2.9", "2.10"), _CU_OLD, _TO_314, "v0.9.0"),
    Prebuilt("Linux", ("2.11",), _CU_OLD, _TO_314, "v0.9.4"),
    Prebuilt("Linux", ("2.12",), _CU_NEW, _TO_314, "v0.9.17"),
    Prebuilt("Linux", ("2.13",), _CU_NEW, _TO_314, "v0.9.47"),
    Prebuilt("Linux", ("2.14",), _CU_NEW, _TO_314, "v0.10.0"),
    Prebuilt("Windows", ("2.9", "2.10"), _CU_OLD, ("3.12", "3.14"), "v0.9.28"),
    Prebuilt("Windows", ("2.9", "2.10"), ("cu128", "cu130"), ("3.10", "3.11", "3.13"), "v0.7.13"),
    Prebuilt("Windows", ("2.9",), ("cu126",), ("3.10", "3.11", "3.13"), "v0.4.19"),
    Prebuilt("Windows", ("2.10",), ("cu126",), ("3.10", "3.11", "3.13"), "v0.7.12"),
    Prebuilt("Windows", ("2.11",), _CU_OLD, _TO_314, "v0.9.6"),
    Prebuilt("Windows", ("2.12",), _CU_NEW, ("3.10", "3.11", "3.12", "3.14"), "v0.9.26"),
    Prebuilt("Windows", ("2.12",), ("cu130", "cu132"), ("3.13",), "v0.9.25"),
    Prebuilt("Windows", ("2.13",), _CU_NEW, _TO_314, "v0.9.52"),
    Prebuilt("Windows", ("2.14",), _CU_NEW, _TO_314, "v0.10.2"),
)
FLASH2_PREBUILT_VERSION = "2.8.3"
FLASH2_PREBUILT_URL = (
    GITHUB + "/mjun0812/flash-attention-prebuild-wheels/releases/download/{tag}/"
    "flash_attn-{version}+{index}torch{torch}-{cp}-{cp}-{platform}.whl"
)

# On PyTorch's indexes, for Linux; stable ABI from torch 2.9. Source: pytorch/test-infra; hopper/setup.py;
# for cu128, URLs in public install scripts.
FLASH3_VERSION, FLASH3_INDEXES, FLASH3_LEAST_TORCH = "3.0.0", _CU_OLD, (2, 9)

# Pure Python, on the default index. Source: the wheel's metadata.
FLASH4_VERSION = "4.0.0b43"
FLASH4_EXTRAS = {12: (), 13: ("nvidia-cutlass-dsl[cu13]",)}  # by CUDA major version


class Xformers(NamedTuple):
    version: str
    indexes: tuple[str, ...]
    oldest_card: int = 75
    bundled_flash: int = 0  # the flash-attn generation inside; without one it only calls torch's kernels
    ends_blackwell: bool = False  # its flash 3 answers "no kernel image" with exit(1): xformers #1329
    newest_python: str | None = None  # from 0.0.31 on, one wheel serves every Python


# Up to torch 2.9.1 each is built for one release. 0.0.36 is left out: its attention moved to mslk, which the default
# index holds only as an empty placeholder. Source: the changelog, wheels.yml and the Windows wheels' contents.
XFORMERS_STABLE, XFORMERS_STABLE_LEAST_TORCH = Xformers("0.0.35", (*_CU_OLD, "rocm7.1")), (2, 10)
XFORMERS = {
    "2.5.1": Xformers("0.0.29.post1", ("cu118", "cu121", "cu124"), 50, 2, newest_python="3.12"),
    "2.6.0": Xformers("0.0.29.post3", ("cu118", "cu124", "cu126"), 50, 2, newest_python="3.12"),
    "2.7.0": Xformers("0.0.30", ("cu118", "cu126", "cu128"), 50, 2, True, "3.12"),
    "2.7.1": Xformers("0.0.31.post1", ("cu118", "cu126", "cu128"), 75, 3, True),
    "2.8.0": Xformers("0.0.32.post2", ("cu126", "cu128", "cu129"), 75, 3, True),
    "2.9.0": Xformers("0.0.33.post1", _CU_OLD, 75, 3),
    "2.9.1": Xformers("0.0.33.post2", _CU_OLD, 75, 3),
}
XFORMERS_LINUX_ONLY = ("cu118", "cu121")
# From the first of these and before the second, xformers holds a copy of flash-attn 3 that registers the same
# operators, so whichever is imported second fails. Source: ops/fmha/flash3.py; the changelog.
XFORMERS_WITH_FLASH3 = (0, 0, 31), (0, 0, 35)

# xformers raises on import beside a flash-attn outside its range, and diffusers then fails with it.
# Source: ops/fmha/flash.py in the Linux wheels. 0.0.29 passes over such a flash-attn.
XFORMERS_OLDEST_FLASH = "2.7.1"
XFORMERS_NEWEST_FLASH: dict[tuple[int, ...], str] = {
    (0, 0, 30): "2.7.4",
    (0, 0, 31): "2.8.0",
    (0, 0, 32): "2.8.2",
    **dict.fromkeys(((0, 0, 33), (0, 0, 34), (0, 0, 35)), "2.8.4"),
}

# From torch 2.10 it has the stable ABI; only CUDA's major version must match. post6 has the fix for NaN.
# Source: the woct0rdho/SageAttention README.
SAGE_VERSION, SAGE_INDEXES, SAGE_LEAST_TORCH = "2.2.0", {12: "cu128", 13: "cu130"}, (2, 9, 1)
SAGE_URL = (
    GITHUB + "/woct0rdho/SageAttention/releases/download/v2.2.0-windows.post6/"
    "sageattention-2.2.0+{index}torch{torch}.post6-cp310-abi3-win_amd64.whl"
)

# Below this glibc, pip would take the pure-Python wheel, which has no kernel. Source: the wheels' metadata.
KITCHEN_VERSION, KITCHEN_LEAST_DRIVER, KITCHEN_LEAST_GLIBC = "0.2.44", (580,), (2, 27)
KITCHEN_LEAST_ROCM = (7,)  # both wheels link to HIP 7
KITCHEN_COMFYUI_INDEX = "cu130"  # below it, ComfyUI turns the library's CUDA backend off. Source: comfy/quant_ops.py.


def index_options(index: str | None, pytorch: str | None = PYTORCH) -> list[str]:
    """pip's options for one of PyTorch's indexes, or AMD's. With `pytorch` None, pip uses its own."""
    if index == AMD_INDEX:  # its `rocm` comes only as source, which compiles nothing
        return ["--no-binary", "rocm", *(["--index-url", AMD] if pytorch else [])]
    return ["--index-url", f"{pytorch.rstrip('/')}/{index}"] if index and pytorch else []
