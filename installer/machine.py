"""A description of a machine. Every choice is a function of this, so one machine can plan for another."""

import csv
import dataclasses
import json
import platform
import re
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import child, commands, distributions, table

MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: str = "nvidia"  # or "amd"
    sm: int = 0  # NVIDIA's compute capability times ten; 0 where unknown
    memory_mib: int = 0
    arch: str = ""  # AMD's, such as "gfx1201"; empty where unknown

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.sm})" if self.sm else self.name


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None = None
    rocm: str | None = None
    cxx11_abi: bool = True
    architectures: tuple[str, ...] = ()  # "sm_86", "compute_120", "gfx1100"
    sees_gpu: bool = False  # if so, Machine.gpus are in torch's order: the nth is cuda:n
    error: str | None = None  # why it does not import
    triton: str | None = None  # the requirement that its metadata gives, such as "triton~=3.9.0"

    @property
    def index(self) -> str:
        """This build's name on PyTorch's package index."""
        if self.rocm:
            return "rocm{}.{}".format(*numbers(self.rocm + ".0.0"))
        return "cu{}{}".format(*numbers(self.cuda + ".0.0")) if self.cuda else "cpu"

    @property
    def release(self) -> str:
        return self.version.partition("+")[0]

    @property
    def series(self) -> str:
        return ".".join(self.release.split(".")[:2])

    def __str__(self) -> str:
        if "+rocm" in self.version:  # AMD's releases have other numbers than the HIP in them
            return f"torch {self.version}"
        return f"torch {self.release}" + ("" if self.error else f"+{self.index}")


@dataclass(frozen=True)
class Machine:
    system: str  # as platform.system() spells it
    architecture: str  # "x86_64" or "aarch64", on every system
    python: str  # "3.12", or "3.13t" for a free-threaded build
    glibc: str | None = None
    environment: str = "venv"  # or "uv", "conda", "portable", "system"
    has_pip: bool = True
    python_headers: bool = True
    driver: str | None = None  # NVIDIA's
    gpus: tuple[Gpu, ...] = ()
    torch: Torch | None = None
    packages: dict[str, str] = field(default_factory=dict)  # versions of those in table.WATCHED
    python_libs: bool = True  # the libs folder, which only Windows needs

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def from_dict(cls, data: Any) -> "Machine":
        machine = _build(cls, data)
        return dataclasses.replace(
            machine,
            gpus=tuple(_build(Gpu, gpu) for gpu in machine.gpus),
            torch=None if machine.torch is None else _build(Torch, machine.torch),
        )


def numbers(version: str | None) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d{1,9}", (version or "").partition("+")[0]))


def detect() -> Machine:
    driver, gpus = _ask_nvidia()
    torch, torch_gpus = _ask_torch()
    gpus = torch_gpus or gpus or (_ask_windows() if platform.system() == "Windows" else _ask_rocm())
    return dataclasses.replace(this_python(), driver=driver, gpus=gpus, torch=torch, packages=watched_packages())


def this_python() -> Machine:
    """This machine without its cards, torch and packages, which takes no child process."""
    architecture = platform.machine().lower()
    libc, libc_version = platform.libc_ver()
    return Machine(
        system=platform.system(),
        architecture={"amd64": "x86_64", "arm64": "aarch64"}.get(architecture, architecture),
        python="{}.{}".format(*sys.version_info) + ("t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""),
        glibc=libc_version if libc == "glibc" else None,
        environment=_environment(),
        has_pip=commands.has_pip(),
        python_headers=Path(sysconfig.get_path("include"), "Python.h").exists(),
        python_libs=platform.system() != "Windows" or any(Path(sys.base_prefix, "libs").glob("python3*.lib")),
    )


def watched_packages() -> dict[str, str]:
    present = distributions.installed()
    return {name: present[name].version for name in table.WATCHED if name in present}


def load(path: Path) -> Machine:
    """Read what `attnswitch doctor --json` printed. Raises ValueError, with the remedy."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        report = json.loads(raw)
        if not isinstance(report, dict) or "machine" not in report:
            raise ValueError('it has no "machine" key')
        return Machine.from_dict(report["machine"])
    except (OSError, ValueError, RecursionError) as error:
        remedy = "Write the file on that machine, with attnswitch's `doctor --json`"
        raise ValueError(f"Cannot read a machine from {path}: {error}. {remedy}.") from error


def anonymous(text: str) -> str:
    """Text that is fit for a bug report: it names neither the user's folders nor the user."""
    with suppress(RuntimeError):  # a container's user may have no home
        home = Path.home()
        for folder, shown in ((sys.prefix, "<python>"), (str(home), "~")):
            if len(folder) > 3:
                any_slashes = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", folder)))
                text = re.sub(rf"{any_slashes}\b", shown, text, flags=re.I)
        if home.name:
            text = re.sub(rf"(?<![a-z0-9]){re.escape(home.name)}(?![a-z0-9])", "USER", text, flags=re.I)
    return text


def _build(kind: Any, data: Any) -> Any:
    """A dataclass from a JSON object. Unknown keys, as a later version may write, are ignored."""
    if not isinstance(data, dict):
        raise ValueError(f"the {kind.__name__.lower()} is not a JSON object")
    values = {}
    for spec in dataclasses.fields(kind):
        if spec.name not in data:
            if spec.default is spec.default_factory:
                raise ValueError(f'"{spec.name}" is missing')
            continue
        value = data[spec.name]
        if spec.name == "packages":
            fits = isinstance(value, dict) and all(isinstance(item, str) and item for item in value.values())
        elif spec.name == "architectures":
            fits = isinstance(value, list) and all(isinstance(item, str) for item in value)
        elif spec.name == "gpus":
            fits = isinstance(value, list)
        else:
            fits = spec.name == "torch" or isinstance(value, spec.type)  # type: ignore[arg-type]
        if not fits:
            raise ValueError(f'"{spec.name}" cannot be {json.dumps(value)[:40]}')
        values[spec.name] = tuple(value) if isinstance(value, list) else value
    return kind(**values)


def _environment() -> str:
    prefix = Path(sys.prefix)
    if any(prefix.glob("python*._pth")):
        return "portable"
    if (prefix / "conda-meta").is_dir():
        return "conda"
    if sys.prefix == sys.base_prefix:
        return "system"
    config = prefix / "pyvenv.cfg"
    return "uv" if config.exists() and b"\nuv = " in config.read_bytes() else "venv"


def _ask_torch() -> tuple[Torch | None, tuple[Gpu, ...]]:
    listed = distributions.installed().get("torch")
    if listed is None:
        return None, ()
    done = child.run([*child.PYTHON, str(Path(__file__).with_name("ask_torch.py"))], timeout=300)
    said = child.answer(done)
    if said is None:
        return Torch(listed.version, error=anonymous(child.crash(done))), ()
    named = (line for line in listed.requirements() if distributions.name_of(line) in table.TRITONS)
    triton = re.sub(r"[ ()]|;.*", "", next(named, "")) or None
    return _build(Torch, {**said["torch"], "triton": triton}), tuple(Gpu(**gpu) for gpu in said["gpus"])


def _ask_nvidia() -> tuple[str | None, tuple[Gpu, ...]]:
    # Driver 470 and older reject the whole query if it names compute_cap.
    for columns in ("name,driver_version,memory.total,compute_cap", "name,driver_version,memory.total"):
        done = child.run(["nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader,nounits"], 30)
        rows = [row for row in csv.reader(done.stdout.splitlines(), skipinitialspace=True) if len(row) >= 3]
        if done.returncode == 0 and rows:
            gpus = (Gpu(row[0], sm=_digits("".join(row[3:4])), memory_mib=_digits(row[2])) for row in rows)
            return rows[0][1] if numbers(rows[0][1]) else None, tuple(gpus)
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip(), ()
    return None, ()


def _digits(cell: str) -> int:
    """86 from "8.6", and 0 from "[N/A]"."""
    return int(re.sub(r"\D", "", cell) or 0)


def _ask_rocm() -> tuple[Gpu, ...]:
    targets = re.findall(r"^gfx\w+", child.run(["rocm_agent_enumerator"], 30).stdout, re.M)
    return tuple(Gpu(target, "amd", arch=target) for target in targets if target != "gfx000")  # gfx000 is the CPU


def _ask_windows() -> tuple[Gpu, ...]:
    """The Radeons among the display adapters, less the small graphics parts that most Ryzen processors have."""
    query = "(Get-CimInstance Win32_VideoController).Name"
    gpus = []
    for name in child.run(["powershell", "-NoProfile", "-Command", query], 30).stdout.splitlines():
        arch = next((arch for arch, models in table.RADEONS.items() if re.search(rf"\b({models})\b", name)), "")
        if "Radeon" in name and (arch or re.search(r"\b(RX|PRO)\b", name, re.I)):
            gpus.append(Gpu(name.strip(), "amd", arch=arch))
    return tuple(gpus)
