import json
import subprocess
import sys
import types
import urllib.parse

import pytest
from attnswitch import nodes
from attnswitch.patcher.execution.available_routes import NAMES
from comfy_server import PACK, PROJECT

IDS = ["AttnSwitchModel", "AttnSwitchSparse", "AttnSwitchVAE", "AttnSwitchReport", "AttnSwitchBenchmark"]


@pytest.mark.parametrize("name", [*IDS, "AttnSwitchWanVideoWrapper"])
def test_each_node_loads_with_tooltips_defaults_and_a_help_page(comfy, name):
    info = comfy.get(f"/object_info/{name}")[name]
    assert info["category"] == "attnswitch" and info["description"]
    assert len(info["output_tooltips"]) == len(info["output"])
    page = comfy.get(f"/extensions/{PACK}/docs/{name}.md").decode()
    for key, (kind, options) in info["input"]["required"].items():
        assert options["tooltip"]
        assert "default" in options or kind.endswith(("MODEL", "VAE", "LATENT", "CONDITIONING"))
        assert key != "backend" or kind == ["auto", *NAMES]
    for key, (_, options) in info["input"].get("optional", {}).items():
        assert options["tooltip"] and (key == "vae" or options["advanced"]) and f"`{key}`" in page


def test_the_help_explains_every_backend(comfy):
    page = comfy.get(f"/extensions/{PACK}/docs/AttnSwitchModel.md").decode()
    assert [name for name in NAMES if f"`{name}`" not in page] == []


def test_the_examples_are_in_the_template_browser_and_use_only_stock_nodes_and_ours(comfy):
    names, known = comfy.get("/workflow_templates")[PACK], comfy.get("/object_info")
    assert len(names) == 6
    used = set()
    for name in names:
        stem = urllib.parse.quote(f"/api/workflow_templates/{PACK}/{name}")
        assert comfy.get(f"{stem}.jpg").startswith(b"\xff\xd8")
        used |= {node["type"] for node in comfy.get(f"{stem}.json")["nodes"]}
    assert {kind for kind in used if known[kind]["python_module"].startswith("custom_nodes")} == set(IDS)


def test_loading_the_pack_imports_neither_torch_nor_comfyui():
    code = "import attnswitch, json, sys; attnswitch.NODE_CLASS_MAPPINGS; print(json.dumps([*sys.modules]))"
    loaded = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert "attnswitch.nodes" in loaded
    assert not {"torch", "comfy", "numpy", "attnswitch.patcher.routing"} & set(loaded)


def test_a_comfyui_without_the_hook_is_told_to_update(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy.ldm.modules", types.SimpleNamespace(attention=object()))
    with pytest.raises(RuntimeError, match="too old for attnswitch.*Update ComfyUI to 0.3.60"):
        nodes.AttnSwitchModel().patch(model=None, backend="auto", precision="exact")
    assert f'">={nodes.definitions.OLDEST_COMFYUI}"' in (PROJECT / "pyproject.toml").read_text()


def test_the_requirements_cannot_move_torch():
    lines = (PROJECT / "requirements.txt").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == ["filelock", "packaging"]  # they need nothing
