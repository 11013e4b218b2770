"""A real environment with a real pip or uv, and a package index on loopback."""

import base64
import hashlib
import http.server
import io
import os
import shutil
import subprocess
import sys
import threading
import venv
import zipfile
from importlib.machinery import PathFinder
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[2]
# pip takes a second to start, so a test gets uv unless it depends on what the tool says or does.
with_pip = pytest.mark.parametrize("tool", ["pip"])
with_either = pytest.mark.parametrize("tool", ["pip", "uv"])

# A fake CUDA build of torch and its card.
TORCH = """
from types import SimpleNamespace as N
__version__ = {version!r}
version = N(cuda={cuda!r}, hip=None)
card = N(name="A100", major=8, minor=0, total_memory=40 << 30)
cuda = N(is_available=lambda: bool(version.cuda), device_count=lambda: 1,
         get_device_properties=lambda _: card)
_C = N(_GLIBCXX_USE_CXX11_ABI=True, _cuda_getArchFlags=lambda: "sm_80 sm_90")
"""

# A fake of the kernel's run on that card.
SELF_TEST = """
import importlib, json, sys
def main():
    assert sys.argv[2] == "cuda:0"
    print("started")
    for name in sys.argv[1].split(","):
        try:
            library = importlib.import_module({"flash2": "flash_attn", "flash3": "flash_attn_3"}.get(name, name))
            status, detail = getattr(library, "status", "working"), "it said so"
        except ImportError as error:
            status, detail = "broken", str(error)
        print(json.dumps({"backend": name, "status": status, "detail": detail, "speedup": 1.5}))
"""


def wheel(name, version, code="", requires=(), files=()):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    contents = {
        f"{name}/__init__.py": code,
        **dict(files),
        f"{info}/METADATA": "\nRequires-Dist: ".join([*metadata, *requires]) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = ""
    for path, text in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()
        record += f"{path},sha256={digest},{len(text.encode())}\n"
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as out:
        for path, text in {**contents, f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}.items():
            out.writestr(path, text)
    return archive.getvalue()


def torch_wheel(version="2.8.0+cu128", cuda="12.8", **rest):
    return wheel("torch", version, TORCH.format(version=version, cuda=cuda), **rest)


class Index(http.server.ThreadingHTTPServer):
    """Serves each file under any folder, so it is PyPI, PyTorch's index, GitHub and a proxy at once."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.asked = {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, data):
        info = next(name for name in zipfile.ZipFile(io.BytesIO(data)).namelist() if "dist-info" in name)
        filename = info.partition(".dist-info")[0] + "-py3-none-any.whl"
        self.files[filename] = data
        return f"{self.url}/{filename}"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(unquote(self.path))
        last = unquote(self.path).rstrip("/").rpartition("/")[2]
        names = [name for name in self.server.files if name.startswith(last.replace("-", "_") + "-")]
        page = "".join(f'<a href="/{name}">{name}</a>' for name in names).encode()
        body = self.server.files.get(last) or page
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "text/html" if page else "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Scratch:
    def __init__(self, folder, index, tool):
        self.index, self.prefix, self.clone = index, folder / "my énv", folder / "attn-switch clôné"
        venv.create(self.prefix, symlinks=True)
        self.python, self.bin = self.prefix / "bin/python", folder / "bin"
        (self.site,) = self.prefix.glob("lib/*/site-packages")
        for made in (self.bin, folder / "tools", self.clone):
            made.mkdir(parents=True)
        (folder / "tools/pip").symlink_to(Path(PathFinder.find_spec("pip").origin).parent)
        self.has_tool(tool)
        for package in ("installer", "patcher"):
            shutil.copytree(ROOT / package, self.clone / package)
        for file in ("__init__.py", "install.py"):
            shutil.copy(ROOT / file, self.clone / file)
        (self.clone / "patcher/checks/self_test.py").write_text(SELF_TEST)
        (folder / "tmp dir").mkdir()
        self.env = {
            "HOME": str(folder),
            "TMPDIR": str(folder / "tmp dir"),
            "PATH": str(self.bin),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{index.url}/simple",
            "PIP_RETRIES": "0",
            "UV_DEFAULT_INDEX": f"{index.url}/simple",
            "UV_NO_CONFIG": "1",
            "UV_NO_CACHE": "1",
            "UV_HTTP_RETRIES": "0",
            "HTTPS_PROXY": index.url,  # which serves no HTTPS, so nothing can leave this machine
        }
        self.mirrors = ["--pytorch-mirror", f"{index.url}/whl", "--github-mirror", f"{index.url}/github"]

    def has(self, *wheels):
        for data in wheels:
            zipfile.ZipFile(io.BytesIO(data)).extractall(self.site)

    def has_card(self, line="A100, 570.86, 40960, 8.0"):
        (self.bin / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
        (self.bin / "nvidia-smi").chmod(0o755)

    def has_tool(self, tool):
        if tool == "pip":
            (self.site / "tools.pth").write_text(str(self.prefix.parent / "tools"))
        else:
            (self.bin / "uv").symlink_to(shutil.which("uv") or pytest.importorskip("uv").find_uv_bin())

    def has_real_torch(self):
        (self.site / "real.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
        self.clone = ROOT
        self.env["CUDA_VISIBLE_DEVICES"] = ""

    def install(self, *arguments, bare=False):
        # -I keeps the script's folder off the path, as ComfyUI's portable Python does.
        command = [self.python, "-I", self.clone / "install.py", *arguments, *([] if bare else self.mirrors)]
        done = subprocess.run(command, env=self.env, cwd=self.bin, capture_output=True, encoding="utf-8")
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, done.stdout + done.stderr

    def contents(self):
        return {
            str(path.relative_to(self.prefix)): path.is_dir() or path.read_bytes()
            for folder in (self.site, self.prefix / "bin")
            for path in folder.rglob("*")
            if "__pycache__" not in path.parts and not path.is_symlink()
        }
