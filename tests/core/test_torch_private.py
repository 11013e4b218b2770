import ast
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher import torch_private
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.device import EXAMPLES

ROOT = Path(attnswitch.__file__).parent
# The installer's question runs in another environment, where attnswitch cannot be imported.
EXEMPT = {"patcher/torch_private.py", "installer/ask_torch.py"}


def private_names(source):
    """Each dotted name that starts at an import of torch and has a private part. Backends may name aten's kernels."""
    tree, imported = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    names = set(imported.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.add(f"{imported.get(first, first)}.{rest}")
    return {
        name
        for name in names
        if name.startswith("torch.")
        and "(" not in name
        and not name.startswith("torch.ops.aten.")
        and any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
    }


def test_this_torch_has_every_private_api_that_is_used():
    assert torch_private.MISSING == []


def test_an_api_that_has_gone_is_named():
    with mock.patch.object(torch_private, "MISSING", []) as missing:
        gone = torch_private._find("torch:_C._no_such_function")
    assert missing == ["torch:_C._no_such_function"]
    with pytest.raises(RuntimeError, match="has no torch:_C._no_such_function"):
        gone()


@pytest.mark.parametrize(
    "backend, strategy, name",
    [
        ("cpu", "dense", "_scaled_dot_product_flash_attention_for_cpu"),
        ("cudnn", "dense", "_scaled_dot_product_cudnn_attention"),
        ("efficient", "dense", "_scaled_dot_product_efficient_attention"),
        ("efficient", "varlen", "_efficient_attention_forward"),
        ("flash", "varlen", "_flash_attention_forward"),
    ],
)
def test_a_backend_refuses_once_its_operator_has_changed(backend, strategy, name):
    real = str(getattr(torch.ops.aten, name).default._schema)
    device = EXAMPLES["CPU" if backend == "cpu" else "RTX 4090 (Ada)"]

    def refusals(schema):
        operator = SimpleNamespace(default=SimpleNamespace(_schema=torch._C.parse_schema(schema))) if schema else None
        torch_private.operator_changes.cache_clear()
        try:
            with mock.patch.object(torch.ops.aten, name, operator):
                return BACKENDS[backend].refusals(device, CallSpec(strategy=strategy))
        finally:
            torch_private.operator_changes.cache_clear()

    assert refusals(real) == refusals(real.replace(") ->", ", int? novelty=None) ->")) == []
    for changed in (
        real.replace(" scale=", " softmax_scale="),
        real.replace("Tensor key, Tensor value", "Tensor value, Tensor key"),
        real.replace(") ->", ", int novelty) ->"),
        real.partition("->")[0] + "-> Tensor",
        None,
    ):
        (reason,) = refusals(changed)
        assert f"{name}; update attnswitch" in reason


@pytest.mark.parametrize(
    "source",
    ["import torch\ntorch._C.x()", "from torch.utils._pytree import x", "from torch import Tensor as T\nT._base"],
)
def test_the_search_finds_a_private_api(source):
    assert private_names(source)


def test_no_other_source_file_uses_a_private_api():
    packages = [marker.parent for marker in ROOT.glob("*/__init__.py") if marker.parent.name != "tests"]
    files = [*ROOT.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]
    found = {file.relative_to(ROOT).as_posix(): private_names(file.read_text(encoding="utf-8")) for file in files}
    assert found["patcher/torch_private.py"]
    assert {name: names for name, names in found.items() if names and name not in EXEMPT} == {}
