"""Described machines."""

from attnswitch.installer.machine import Gpu, Machine, Torch

CARDS = {
    "GTX 780": 35,
    "GTX 970": 52,
    "GTX 1070 Ti": 61,
    "V100": 70,
    "T4": 75,
    "RTX 2080": 75,
    "A100": 80,
    "RTX 3090": 86,
    "RTX 4090": 89,
    "H100": 90,
    "B200": 100,
    "RTX 5090": 120,
    "gfx1030": 0,
    "gfx1100": 0,
    "gfx1201": 0,
}
_OLD, _NEW = (50, 60, 70, 75, 80, 86, 90), (75, 80, 86, 90, 100, 120)


def described(cards, torch, system="Linux", python="3.12", driver="580.65", abi=True, triton=None, **rest):
    """described("T4, A100", "2.8.0+cu128")"""
    names = filter(None, cards.split(", "))
    gpus = tuple(Gpu(name, sm=CARDS[name]) if CARDS[name] else Gpu(name, "amd", arch=name) for name in names)
    nvidia = any(gpu.sm for gpu in gpus)
    if isinstance(torch, str):
        index = torch.partition("+")[2]
        cuda = f"{index[2:4]}.{index[4:]}" if index.startswith("cu") else None
        rocm = index[4:] + ".25424" if index.startswith("rocm") else None
        code = tuple(f"sm_{sm}" for sm in (_OLD if index < "cu128" else _NEW)) if cuda else ()
        sees = bool(gpus and (rocm or (cuda and (cuda < "13" or driver >= "580"))))
        torch = Torch(torch, cuda, rocm, abi, code, sees, triton=triton)
        if cuda and system == "Linux":
            rest.setdefault("packages", {"triton": "3.4.0"})
    rest.setdefault("architecture", "x86_64")
    rest.setdefault("glibc", "2.35" if system == "Linux" else None)
    return Machine(system, python=python, driver=driver if nvidia else None, gpus=gpus, torch=torch, **rest)
