"""install.py as a user runs it, with a real pip or uv against wheels served on loopback."""

import importlib.metadata
import io
import platform
import shutil
import sys
import tarfile

import pytest
from installer_scratch import TORCH, Index, Scratch, torch_wheel, wheel, with_either, with_pip

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the scratch machine is Linux on x86-64"
)

OLD = wheel("flash_attn", "2.7.0", "from . import old", files={"flash_attn/old.py": "", "hopper/a.py": ""})
GOOD = wheel("flash_attn", "2.8.3", "import einops", ["torch", "einops"], {"flash_attn/new/b.py": ""})
UNLINKED = "raise ImportError('undefined symbol: _ZN3c105ErrorC2E')"


@pytest.fixture
def tool():
    return "uv"


@pytest.fixture
def empty(tmp_path, tool):
    with Index() as index:
        index.publish(wheel("einops", "0.8.1"))
        yield Scratch(tmp_path, index, tool)
        index.shutdown()


@pytest.fixture
def scratch(empty):
    empty.has(torch_wheel(), wheel("triton", "3.4.0"))
    return empty


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the authors built no wheel for this Python")
@with_pip
def test_installs_the_matching_wheel_once_and_uninstalls_it(scratch):
    cp = "cp{}{}".format(*sys.version_info)
    name = f"flash_attn-2.8.3+cu12torch2.8cxx11abiTRUE-{cp}-{cp}-linux_x86_64.whl"
    scratch.index.files[name] = GOOD
    before = scratch.contents()

    assert name in scratch.install("--dry-run")[1]
    assert scratch.contents() == before and not scratch.index.asked
    assert not (scratch.prefix / ".attnswitch-install").exists()

    code, said = scratch.install()
    assert code == 0 and "installed   flash-attn 2.8.3: on the A100, matches the reference at 1.50x" in said
    assert f"/github/Dao-AILab/flash-attention/releases/download/v2.8.3/{name}" in scratch.index.asked
    after = scratch.contents()
    assert before.items() <= after.items() and (scratch.site / "einops").is_dir()

    scratch.index.asked.clear()
    (scratch.clone / "patcher/checks/self_test.py").unlink()
    code, said = scratch.install()
    assert code == 0 and "kept        flash-attn 2.8.3: on the A100, matches" in said
    assert scratch.contents() == after and not scratch.index.asked

    assert scratch.install("--uninstall", "--dry-run")[0] == 0 and scratch.contents() == after
    assert scratch.install("--uninstall")[0] == 0 and scratch.contents() == before


@pytest.mark.parametrize(
    "tool, bad, words",
    [
        pytest.param("uv", wheel("flash_attn", "2.8.3", UNLINKED, ["einops"]), "undefined symbol", id="import"),
        pytest.param("uv", wheel("flash_attn", "2.8.3", "import os; os.kill(os.getpid(), 9)"), "signal 9", id="crash"),
        pytest.param("uv", wheel("flash_attn", "2.8.3", "status = 'refused'"), "rolled back", id="not for the card"),
        pytest.param("pip", wheel("flash_attn", "2.8.3", "", ["torch==2.9.0"]), "torch==2.9.0", id="another torch"),
        pytest.param("pip", wheel("flash_attn", "2.8.3", "", ["greedy"]), "installed torch 2.8.0", id="indirectly"),
        pytest.param("pip", GOOD[:300], "invalid", id="half a download"),
        pytest.param("pip", None, "404", id="no such file"),
    ],
)
def test_a_bad_wheel_leaves_everything_as_it_was(bad, words, scratch):
    scratch.has(OLD)
    scratch.index.publish(torch_wheel("2.9.0"))
    scratch.index.publish(wheel("greedy", "1.0", "", ["torch==2.9.0"]))
    scratch.index.files["flash_attn-2.8.3-py3-none-any.whl"] = bad
    before = scratch.contents()
    code, said = scratch.install("--wheel", f"{scratch.index.url}/flash_attn-2.8.3-py3-none-any.whl")
    assert code == 1 and words in said
    assert scratch.contents() == before
    assert not list(scratch.prefix.glob(".attnswitch-install/shelf-*"))


@pytest.mark.parametrize("source", [UNLINKED, "status = 'refused'"])
def test_a_broken_package_is_replaced_and_uninstall_brings_it_back(source, scratch):
    scratch.has(wheel("xformers", "0.0.30", source, ["torch==2.7.0"]))
    scratch.index.publish(wheel("xformers", "0.0.32.post2", "", ["einops"]))
    scratch.index.publish(wheel("xformers", "0.0.36"))
    code, said = scratch.install("xformers")
    assert code == 0 and "xformers 0.0.32.post2, in place of xformers 0.0.30" in said
    assert "/whl/cu128/xformers/" in scratch.index.asked

    scratch.has(wheel("mine", "1.0", "", ["einops"]))
    assert "einops 0.8.1 is needed" in scratch.install("--uninstall")[1]
    assert (scratch.site / "xformers/__init__.py").read_text() == source
    assert [info.name for info in scratch.site.glob("xformers-*")] == ["xformers-0.0.30.dist-info"]
    assert (scratch.site / "einops").is_dir()


def test_a_wheel_that_breaks_a_working_package_is_rolled_back(scratch):
    picky = "import importlib.util\nif importlib.util.find_spec('flash_attn'): raise ImportError('not that one')"
    scratch.has(wheel("xformers", "0.0.35", picky))
    before = scratch.contents()
    code, said = scratch.install("--wheel", scratch.index.publish(wheel("flash_attn", "2.8.3")))
    assert code == 1 and "it breaks xformers 0.0.35: on the A100, not that one" in said
    assert scratch.contents() == before


REGISTERS = "import sys\nif hasattr(sys, 'operators'): raise ImportError('registered twice')\nsys.operators = 1"


def test_a_wheel_that_works_only_in_a_process_of_its_own_is_rolled_back(scratch):
    scratch.has(wheel("xformers", "0.0.35", REGISTERS))
    before = scratch.contents()
    code, said = scratch.install("--wheel", scratch.index.publish(wheel("flash_attn_3", "3.0.0", REGISTERS)))
    assert code == 1 and "it breaks xformers 0.0.35: on the A100, registered twice" in said
    assert scratch.contents() == before


def test_installed_packages_that_clash_and_a_triton_for_another_torch_are_named(empty):
    empty.has(torch_wheel(), wheel("triton", "3.5.0"))
    empty.has(wheel("xformers", "0.0.35", REGISTERS), wheel("flash_attn", "2.8.3", REGISTERS))
    before = empty.contents()
    code, said = empty.install()
    assert code == 1 and "xformers 0.0.35 works alone, but not after triton 3.5.0, flash-attn 2.8.3" in said
    assert "triton 3.5.0 does not match torch 2.8.0+cu128" in said and empty.contents() == before

    empty.index.publish(wheel("triton", "3.4.0"))
    assert "installed   triton 3.4.*, in place of triton 3.5.0" in empty.install("triton")[1]


@with_either
def test_a_package_that_a_new_torch_needs_newer_is_moved_and_comes_back_if_that_torch_fails(empty):
    empty.has_card()
    empty.has(wheel("setuptools", "65.5.0"), wheel("einops", "0.7.0"))
    needs = ["setuptools>=77", "einops", "triton"]
    for data in (
        wheel("setuptools", "80.0"),
        wheel("triton", "3.8.0"),
        wheel("torch", "2.14.1+cu126", UNLINKED, needs),
    ):
        empty.index.publish(data)
    before = empty.contents()
    assert "rolled back" in empty.install()[1] and empty.contents() == before

    empty.index.publish(torch_wheel("2.14.1+cu126", "12.6", requires=needs))
    code, said = empty.install()
    assert code == 0 and "Now setuptools is 80.0" in said, said
    assert (empty.site / "einops-0.7.0.dist-info").is_dir()


def test_what_is_replaced_through_a_link_comes_back_without_that_link(scratch):
    scratch.has(OLD)
    before, real = scratch.contents(), scratch.python
    link = scratch.bin / "linked"
    link.symlink_to(scratch.prefix)
    scratch.python = link / "bin/python"
    assert scratch.install("--wheel", scratch.index.publish(wheel("flash_attn", "2.8.3")))[0] == 0
    scratch.python = real
    assert scratch.install("--uninstall")[0] == 0 and scratch.contents() == before


def test_uninstall_leaves_a_package_that_the_user_changed_since(scratch):
    scratch.install("--wheel", scratch.index.publish(wheel("flash_attn", "2.8.3")))
    shutil.rmtree(scratch.site / "flash_attn-2.8.3.dist-info")
    scratch.has(OLD)
    before = scratch.contents()
    assert "changed since" in scratch.install("--uninstall")[1]
    assert scratch.contents() == before


@pytest.mark.parametrize("tool, pip_was_cut_short", [("uv", False), ("pip", True)])
def test_a_killed_run_is_repaired_by_the_next_one_offline(pip_was_cut_short, scratch):
    scratch.has(OLD)
    before = scratch.contents()
    killer = wheel("flash_attn", "2.8.3", "import os; os.kill(os.getppid(), 9)", ["einops"])
    assert scratch.install("--wheel", scratch.index.publish(killer))[0] == -9
    assert scratch.contents() != before
    if pip_was_cut_short:
        shutil.rmtree(scratch.site / "flash_attn-2.8.3.dist-info")
    scratch.index.files.clear()
    code, said = scratch.install("flash2")
    assert code == 0 and "repaired" in said
    assert scratch.contents() == before


def test_unattended_it_exits_0_offline_and_does_not_fetch_a_rejected_wheel_twice(empty):
    empty.has(torch_wheel("2.14.1+cu130", "13.0"))
    before = empty.contents()
    code, said = empty.install(bare=True)
    assert code == 0 and "failed      triton 3.8.*" in said

    empty.index.publish(wheel("triton", "3.8.0", UNLINKED))
    code, said = empty.install(bare=True)
    assert code == 0 and "rolled back triton 3.8.*" in said

    empty.index.asked.clear()
    assert "failed before" in empty.install(bare=True)[1]
    assert empty.contents() == before and not empty.index.asked


def test_a_torch_that_crashes_is_reported_and_left_alone(empty):
    empty.has(wheel("torch", "2.8.0", "import os; os.kill(os.getpid(), 9)"))
    before = empty.contents()
    code, said = empty.install()
    assert code == 1 and "torch 2.8.0 does not import (the process ended with signal 9)" in said
    assert empty.contents() == before


def test_an_absent_torch_is_installed_for_the_card_and_the_driver(empty):
    empty.has_card()
    empty.index.publish(torch_wheel("2.14.1+cu126", "12.6", requires=["triton"]))
    empty.index.publish(wheel("triton", "3.8.0"))
    code, said = empty.install()
    assert code == 0 and "triton 3.8.0: on the A100, matches" in said
    assert "/whl/cu126/torch/" in empty.index.asked


def test_a_cpu_torch_is_replaced_only_on_request_and_only_by_one_that_works(empty):
    empty.has_card()
    empty.has(torch_wheel("2.14.1+cpu", None))
    empty.index.publish(wheel("triton", "3.8.0"))
    empty.index.publish(wheel("torch", "2.14.1+cu126", UNLINKED, ["triton"]))
    before = empty.contents()
    assert "--replace-torch" in empty.install()[1] and not empty.index.asked

    code, said = empty.install("--replace-torch")
    assert code == 1 and "rolled back" in said and empty.contents() == before

    empty.index.publish(torch_wheel("2.14.1+cu126", "12.6", requires=["triton"]))
    assert empty.install("--replace-torch")[0] == 0
    assert [info.name for info in empty.site.glob("torch-*")] == ["torch-2.14.1+cu126.dist-info"]


def test_a_new_torch_needs_companions_that_import_and_names_what_it_strands(empty):
    empty.has_card()
    empty.has(torch_wheel("2.4.1+cpu", None), wheel("torchaudio", "2.4.1"), wheel("mine", "1", "", ["torch<2.5"]))
    empty.index.publish(torch_wheel("2.14.1+cu126", "12.6"))
    empty.index.publish(wheel("torchaudio", "2.11.0", UNLINKED))
    before = empty.contents()
    code, said = empty.install("--replace-torch", "flash3")
    assert code == 1 and "torchaudio does not import" in said and empty.contents() == before

    empty.index.publish(wheel("torchaudio", "2.11.0"))
    assert "Now mine requires torch<2.5" in empty.install("--replace-torch", "flash2")[1]


def test_a_torch_from_the_future_gets_the_triton_that_it_names_unless_that_breaks_its_compiler(empty):
    compiler = "import importlib.util\nif importlib.util.find_spec('triton'): from triton import descriptor"
    requires, files = ['triton~=4.1.0; platform_system == "Linux"'], {"torch/_inductor/compile_fx.py": compiler}
    empty.has(torch_wheel("2.20.0+cu134", "13.4", requires=requires, files=files))
    for data in (wheel("triton", "4.1.0"), wheel("triton", "4.2.0")):
        empty.index.publish(data)
    before = empty.contents()
    assert "torch's compiler does not import beside it" in empty.install("triton")[1] and empty.contents() == before

    empty.index.publish(wheel("triton", "4.1.1", "descriptor = 1"))
    assert empty.install("triton")[0] == 0 and (empty.site / "triton-4.1.1.dist-info").is_dir()
    (empty.site / "triton/__init__.py").write_text(UNLINKED)
    assert "installed   triton 4.1.*, in place of triton 4.1.1" in empty.install("triton")[1]


def source_of_rocm():
    """AMD publishes `rocm` only as source."""
    name, archive = "rocm-10.1.0-py3-none-any.whl", io.BytesIO()
    backend = f"import shutil\nbuild_wheel = lambda to, *_, **__: shutil.copy({name!r}, to) and {name!r}"
    files = {
        "pyproject.toml": b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": backend.encode(),
        name: wheel("rocm", "10.1.0"),
    }
    with tarfile.open(fileobj=archive, mode="w:gz") as out:
        for path, data in files.items():
            entry = tarfile.TarInfo(f"rocm-10.1.0/{path}")
            entry.size = len(data)
            out.addfile(entry, io.BytesIO(data))
    return archive.getvalue()


@with_either
def test_a_radeon_on_windows_gets_amds_torch_with_the_code_for_that_card(empty):
    with (empty.clone / "installer/table.py").open("a") as table:
        table.write(f"AMD = '{empty.index.url}/amd'\nimport platform\nplatform.system = lambda: 'Windows'\n")
    (empty.bin / "powershell").write_text("#!/bin/sh\necho 'AMD Radeon RX 9070 XT'\n")
    (empty.bin / "powershell").chmod(0o755)
    version, extra = (
        "2.14.0+rocm10.1.0",
        'amd-torch-device-gfx1201; extra == "device-gfx1201"\nProvides-Extra: device-gfx1201',
    )
    empty.index.files["rocm-10.1.0.tar.gz"] = source_of_rocm()
    empty.index.publish(wheel("amd_torch_device_gfx1201", version))
    empty.index.publish(wheel("torch", version, UNLINKED, ["rocm", extra]))
    before = empty.contents()
    assert "rolled back" in empty.install()[1] and empty.contents() == before

    on_rocm = "version = N(cuda=None, hip='7.16.1')\ncuda.is_available = lambda: True\ncard.gcnArchName = 'gfx1201'"
    empty.index.publish(wheel("torch", version, TORCH.format(version=version, cuda=None) + on_rocm, ["rocm", extra]))
    code, said = empty.install()
    assert code == 0 and "comfy-kitchen 0.2.44 matches" in said, said
    assert (empty.site / "amd_torch_device_gfx1201").is_dir() and "/amd/rocm/" in empty.index.asked


@with_pip
def test_downloads_go_through_the_users_proxy(scratch):
    url = scratch.index.publish(GOOD)
    scratch.env["HTTP_PROXY"] = scratch.index.url
    assert scratch.install("--wheel", url)[0] == 0
    assert url in scratch.index.asked  # only a proxy is asked for a whole URL


def test_a_second_run_at_the_same_time_is_turned_away(scratch):
    import fcntl

    (scratch.prefix / ".attnswitch-install").mkdir()
    with open(scratch.prefix / ".attnswitch-install/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        code, said = scratch.install()
    assert code == 1 and "another install.py" in said


def test_an_environment_without_pip_uses_uv(scratch):
    (scratch.bin / "uv").unlink()
    url, before = scratch.index.publish(GOOD), scratch.contents()
    assert "neither pip nor uv" in scratch.install("--wheel", url)[1]

    scratch.has_tool("uv")
    code, said = scratch.install("--wheel", url)
    assert code == 0 and (scratch.site / "einops").is_dir(), said
    code, said = scratch.install("--wheel", scratch.index.publish(wheel("xformers", "0.0.34", "", ["torch==2.9.0"])))
    assert code == 1 and "torch==2.9.0" in said
    assert scratch.install("--uninstall")[0] == 0 and scratch.contents() == before


def test_with_the_real_torch_and_the_real_self_test(empty):
    empty.has_real_torch()
    interface = {"flash_attn/flash_attn_interface.py": "flash_attn_func = flash_attn_varlen_func = print"}
    sound = wheel("flash_attn", "2.8.3", "from .flash_attn_interface import *", ["torch"], interface)
    code, said = empty.install("--wheel", empty.index.publish(sound))
    assert code == 0 and "it imports, but there is no GPU" in said, said
    assert f"torch {importlib.metadata.version('torch').partition('+')[0]}+" in said
