"""What doctor and This machine conclude, for described machines."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
from attnswitch.measure.doctor import Finding, summary
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.backends.base import CallSpec
from attnswitch.patcher.device import EXAMPLES, Device, aotriton_advice
from installer_machines import described

VARIABLE = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
KITCHEN = (("comfy-kitchen", "0.2.44"),)


def said(card, machine, **statuses):
    device = dataclasses.replace(EXAMPLES[card], libraries=tuple(machine.packages.items()))
    return " ".join(summary(device, machine, [Finding(name, "", statuses.get(name, "working")) for name in BACKENDS]))


def test_the_summary_says_what_to_install_or_that_there_is_nothing():
    bare = said("RTX 4090 (Ada), Windows", described("RTX 4090", "2.20.0+cu130", "Windows"))
    assert "Worth installing: triton-windows" in bare and "--fast --trust woct0rdho`" in bare
    assert "There is nothing to install" in said("GTX 1080 (Pascal)", described("GTX 1070 Ti", "2.14.1+cu126"))
    assert "to install" not in said("CPU", described("RTX 4090", "2.14.1+cpu"))


def test_a_broken_kernel_gets_no_credit_for_sparse_attention():
    machine = described("RTX 4090", "2.14.1+cu130", packages={"triton": "3.8.0", "comfy-kitchen": "0.2.44"})
    assert "made for it: sol, triton" in said("RTX 4090 (Ada)", machine)
    text = said("RTX 4090 (Ada)", machine, sol="broken")
    assert "Broken: sol." in text and "made for it: triton" in text
    assert "does not work" in said("RTX 4090 (Ada)", machine, **dict.fromkeys(BACKENDS, "refused"))


@pytest.mark.parametrize(
    "build, driver, words",
    [("cu128", "580.65", "--fast --replace-torch`"), ("cu128", "572.16", "driver to 580"), ("cu130", "580.65", None)],
)
def test_a_torch_below_cu130_is_named_as_what_turns_comfy_kitchen_off(build, driver, words):
    machine = described("RTX 4090", f"2.11.0+{build}", driver=driver, packages={"comfy-kitchen": "0.2.44"})
    text = said("RTX 4090 (Ada)", machine)
    assert ("below cu130" in text and words in text) if words else "cu130" not in text


@pytest.mark.parametrize("disabled", [False, True])
def test_the_sparse_kernel_alone_refuses_once_comfyui_has_turned_it_off(disabled, monkeypatch):
    library = SimpleNamespace(list_backends=lambda: {"cuda": {"available": True, "disabled": disabled}})
    monkeypatch.setitem(sys.modules, "comfy_kitchen", library)
    card = dataclasses.replace(EXAMPLES["RTX 4090 (Ada)"], libraries=KITCHEN)
    assert [why.code for why in BACKENDS["sol"].refusals(card, CallSpec())] == ["kitchen_off"] * disabled
    assert not BACKENDS["kitchen"].refusals(card, CallSpec())


@pytest.mark.parametrize("arch, runs", [("gfx1100", 1), ("gfx1151", 1), ("gfx1201", 1), ("gfx1030", 0), ("gfx942", 0)])
def test_comfy_kitchen_refuses_amd_cards_without_its_matrix_cores(arch, runs):
    card = Device("rocm", "Radeon", arch=arch, libraries=KITCHEN)
    assert {not BACKENDS[name].refusals(card, CallSpec()) for name in ("kitchen", "sol")} == {runs}


@pytest.mark.parametrize(
    "arch, version, needs",
    [("gfx1101", (2, 20), 1), ("gfx1200", (2, 13), 1), ("gfx1151", (2, 12), 1), ("gfx1100", (2, 9), 1)]
    + [("gfx1201", (2, 13), 0), ("gfx1151", (2, 13), 0), ("gfx1100", (2, 13), 0), ("gfx1030", (2, 13), 0)],
)
def test_aotritons_variable_is_named_only_where_it_is_needed_and_unset(arch, version, needs, monkeypatch):
    card = Device("rocm", "Radeon", torch=version, arch=arch)
    monkeypatch.delenv(VARIABLE, raising=False)
    assert (f"{VARIABLE}=1" in " ".join(summary(card, described("gfx1100", "2.13.0+rocm7.2"), []))) == needs
    monkeypatch.setenv(VARIABLE, "1")
    assert not aotriton_advice(card)
