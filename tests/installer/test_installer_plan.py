import itertools
import json

import pytest
from attnswitch.installer import builds, commands, table
from attnswitch.installer.machine import Machine, Torch
from attnswitch.installer.plan import Request, steps
from attnswitch.installer.remedies import remedy, torch_advice
from hypothesis import given, settings
from hypothesis import strategies as st
from installer_machines import CARDS, described

DAO = "https://github.com/Dao-AILab/flash-attention/releases/download/"
MJUN = "https://github.com/mjun0812/flash-attention-prebuild-wheels/releases/download/"
SAGE = "https://github.com/woct0rdho/SageAttention/releases/download/v2.2.0-windows.post6/"
EVERYTHING = Request(fast=True, trust=("mjun0812", "woct0rdho"))
KITCHEN = "comfy-kitchen==0.2.44"


def installs(machine, request):
    return [
        " ".join([*step.requirements, *filter(None, [step.index])])
        for step in steps(machine, request)
        if step.action == "install"
    ]


def official(version, cuda, torch, abi="TRUE", cp="cp312"):
    return f"{DAO}v{version}/flash_attn-{version}+cu{cuda}torch{torch}cxx11abi{abi}-{cp}-{cp}-linux_x86_64.whl"


# A machine, what a bare `install.py` installs on it, and a reason that it must give.
MACHINES = {
    "1070 Ti": (described("GTX 1070 Ti", "2.14.1+cu126"), [], "not the GTX 1070 Ti (sm_61)"),
    "1070 Ti, Windows": (described("GTX 1070 Ti", "2.6.0+cu126", "Windows"), [], "would gain nothing"),
    "1070 Ti, CUDA 13 torch": (described("GTX 1070 Ti", "2.14.1+cu130"), [], "--replace-torch"),
    "1070 Ti, no torch": (described("GTX 1070 Ti", None), ["torch==2.14.1 cu126"], "sm_80"),
    "970, old driver": (described("GTX 970", None, driver="470.256"), ["torch==2.7.1 cu118"], "sm_80"),
    "780": (described("GTX 780", None, driver="470.256"), [], "no known build has code for the GTX 780"),
    "V100": (described("V100", "2.8.0+cu126"), [], "0.0.32.post2 dropped the V100"),
    "T4": (described("T4", "2.9.0+cu126"), [], "would gain nothing"),
    "2080, Windows": (described("RTX 2080", "2.10.0+cu130", "Windows"), [], "add --fast"),
    "A100": (described("A100", "2.8.0+cu128"), [official("2.8.3", 12, "2.8")], "does not import beside"),
    "A100, old ABI": (
        described("A100", "2.6.0+cu124", python="3.10", abi=False),
        [official("2.7.4.post1", 12, "2.6", "FALSE", "cp310")],
        "",
    ),
    "A100, old glibc": (described("A100", "2.8.0+cu128", glibc="2.31"), [], "glibc 2.31"),
    "A100, no Triton": (described("A100", "2.14.1+cu130", packages={}), ["triton==3.8.*"], "--trust mjun0812"),
    "3090, torch 2.9": (
        described("RTX 3090", "2.9.1+cu128"),
        [official("2.8.3", 12, "2.9")],
        "comes from Hopper",
    ),
    "3090, torch 2.14": (described("RTX 3090", "2.14.1+cu130"), [], "comes from Hopper"),
    "3090, Python 3.11": (described("RTX 3090", "2.9.1+cu128", python="3.11"), [], "--trust mjun0812"),
    "3090, Windows": (described("RTX 3090", "2.7.1+cu128", "Windows"), ["xformers==0.0.31.post1 cu128"], ""),
    "3090, CPU torch": (described("RTX 3090", "2.13.0+cpu", "Windows"), [], "is a CPU-only build"),
    "3090, driver too old": (described("RTX 3090", "2.13.0+cu130", driver="550.54"), [], "needs driver 580"),
    "3090, no torch": (described("RTX 3090", None, driver="550.54"), ["torch==2.14.1 cu126"], ""),
    "4090, CUDA 13": (described("RTX 4090", "2.10.0+cu130"), [official("2.8.3", 13, "2.10")], ""),
    "4090, portable": (
        described("RTX 4090", "2.13.0+cu130", "Windows", "3.13", environment="portable", python_headers=False),
        [],
        "include and libs",
    ),
    "4090, future torch": (described("RTX 4090", "2.16.0+cu134"), [], "no known build for torch 2.16.0"),
    "H100, future torch": (described("H100", "2.20.0+cu134"), ["flash-attn-3==3.0.0 cu130"], "would gain nothing"),
    "4090, nightly": (described("RTX 4090", "2.10.0.dev20251101+cu128"), [], "no known build"),
    "4090, free-threaded": (described("RTX 4090", "2.8.0+cu128", python="3.13t"), [], "free-threaded"),
    "4090, broken torch": (described("RTX 4090", Torch("2.9.1", error="boom")), [], "does not import (boom)"),
    "4090, torch 2.4": (described("RTX 4090", "2.4.1+cu124"), [], "older than the 2.5"),
    "H100": (
        described("H100", "2.9.1+cu126"),
        [official("2.8.3", 12, "2.9"), "flash-attn-3==3.0.0 cu126"],
        "would overwrite files of flash-attn 2.8.3",
    ),
    "H100, torch 2.13": (described("H100", "2.13.0+cu130"), ["flash-attn-3==3.0.0 cu130"], "mjun0812"),
    "H100, cu128": (described("H100", "2.11.0+cu128"), ["flash-attn-3==3.0.0 cu128"], ""),
    "H100, xformers first": (
        described("H100", "2.9.1+cu130", packages={"triton": "3.5.1", "xformers": "0.0.33.post2"}),
        [],
        "holds its own flash-attn 3",
    ),
    "3090, Windows, cu118": (described("RTX 3090", "2.7.1+cu118", "Windows"), [], "no Windows build for cu118"),
    "3090, Windows, cu121": (described("RTX 3090", "2.5.1+cu121", "Windows"), [], "no Windows build for cu121"),
    "3090, Python 3.13": (described("RTX 3090", "2.6.0+cu126", "Windows", "3.13"), [], "stops at Python 3.12"),
    "3090, Python 3.14, old driver": (
        described("RTX 3090", None, python="3.14", driver="470.256"),
        [],
        "driver to 525",
    ),
    "3090, future Python": (described("RTX 3090", None, python="3.19"), ["torch>=2.14.1 cu132"], ""),
    "1070 Ti, future Python": (described("GTX 1070 Ti", None, python="3.19"), [], "for Python 3.19"),
    "4090, no libs": (described("RTX 4090", "2.13.0+cu130", "Windows", python_libs=False), [], "lacks the libs folder"),
    "GH200": (described("H100", "2.8.0+cu129", architecture="aarch64"), [], "Linux on aarch64"),
    "B200": (described("B200", "2.10.0+cu128"), [official("2.8.1", 12, "2.10")], "to sm_90, not the B200"),
    "5090": (described("RTX 5090", "2.8.0+cu128"), [official("2.8.3", 12, "2.8")], "ends the process"),
    "5090, CUDA 12.6 torch": (described("RTX 5090", "2.9.1+cu126", "Windows"), [], "--replace-torch"),
    "5090, no torch": (described("RTX 5090", None, "Windows", driver="572.16"), ["torch==2.11.0 cu128"], ""),
    "1070 Ti and 4090": (
        described("GTX 1070 Ti, RTX 4090", "2.8.0+cu126"),
        [official("2.8.3", 12, "2.8")],
        "",
    ),
    "1070 Ti and 4090, no torch": (described("GTX 1070 Ti, RTX 4090", None), ["torch==2.14.1 cu126"], ""),
    "1070 Ti and 5090": (described("GTX 1070 Ti, RTX 5090", "2.14.1+cu130"), [], "no build serves all"),
    "Radeon": (described("gfx1100", "2.11.0+rocm7.1"), [], "is quantised; add --fast"),
    "Radeon, ROCm 6": (described("gfx1100", "2.9.1+rocm6.4", packages={"pytorch-triton-rocm": "3.5.1"}), [], "ROCm 7"),
    "Radeon, RDNA2": (described("gfx1030", "2.13.0+rocm7.2"), [], "it needs RDNA3 or RDNA4, not the gfx1030"),
    "Radeon, Windows": (described("gfx1201", None, "Windows"), ["torch[device-gfx1201]==2.14.0+rocm10.1.0 AMD"], ""),
    "Radeon, Windows, Python 3.10": (described("gfx1201", None, "Windows", "3.10"), [], "needs Python 3.11 to 3.14"),
    "Radeon, no torch": (described("gfx1100", None), ["torch==2.13.0 rocm7.2"], ""),
    "Radeon, CUDA torch": (described("gfx1100", "2.12.1+cpu"), [], "--replace-torch"),
    "Mac": (described("", "2.14.1", "Darwin", architecture="aarch64"), [], "needs an NVIDIA or AMD GPU"),
    "Mac, no torch": (described("", None, "Darwin", architecture="aarch64"), ["torch==2.14.1"], ""),
    "server, no torch": (described("", None), ["torch==2.14.1 cpu"], ""),
    "image build, no GPU": (described("", "2.8.0+cu128"), [], "name flash2 to install"),
}


@pytest.mark.parametrize("name", MACHINES)
def test_plan_for_a_described_machine(name):
    machine, expected, reason = MACHINES[name]
    assert installs(machine, Request()) == expected
    assert reason in "\n".join(step.reason for step in steps(machine, Request()))
    assert Machine.from_dict(json.loads(json.dumps(machine.to_dict()))) == machine


@pytest.mark.parametrize("system", ["Linux", "Windows"])
@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_each_torch_that_is_picked_can_have_the_kernels_that_are_recommended(system, python):
    for card, driver in itertools.product(("A100", "RTX 4090", "H100", "RTX 5090"), ("550.54", "572.16", "610.47")):
        plan = steps(described(card, None, system, python, driver), EVERYTHING)
        wanted = {"torch", "triton", "flash2"} | ({"kitchen"} if driver > "580" else set())
        wanted |= {"sage"} if system == "Windows" else {"flash3"} if card == "H100" else set()
        assert {step.name for step in plan if step.action in ("install", "check")} == wanted, (card, driver)


SAGE_13 = SAGE + "sageattention-2.2.0+cu130torch2.10.0andhigher.post6-cp310-abi3-win_amd64.whl"


@pytest.mark.parametrize(
    "card, torch, system, named, expected",
    [
        ("RTX 4090", "2.15.0+cu130", "Windows", "triton~=3.9.0", ["triton-windows>=3.8,<3.10", SAGE_13, KITCHEN]),
        ("RTX 4090", "2.20.0+cu134", "Windows", None, ["triton-windows>=3.8", SAGE_13, KITCHEN]),
        ("RTX 4090", "2.17.0.dev20270101+cu132", "Windows", None, ["triton-windows>=3.8", SAGE_13, KITCHEN]),
        ("RTX 4090", "2.20.0+cu134", "Linux", "triton~=4.1.0", ["triton==4.1.*", KITCHEN]),
        ("RTX 4090", "2.20.0+cu134", "Linux", "triton==4.1.2", ["triton==4.1.2", KITCHEN]),
        ("RTX 4090", "2.21.0.dev1+cu134", "Linux", "triton==4.2.0+git12ab", [KITCHEN]),
        ("gfx1100", "2.20.0+rocm8.0", "Linux", "triton-rocm==4.1.0", [KITCHEN]),
        ("gfx1201", "2.14.0+rocm10.1.0", "Windows", None, [KITCHEN]),
    ],
)
def test_only_wheels_that_are_built_for_one_torch_need_to_know_it(card, torch, system, named, expected):
    assert installs(described(card, torch, system, triton=named, packages={}), EVERYTHING) == expected


@pytest.mark.parametrize(
    "system, present, fits",
    [
        ("Linux", "4.1.3", 1),
        ("Linux", "4.0.0", 0),
        ("Windows", "4.0.0", 1),
        ("Windows", "4.2.0", 0),
        ("Windows", "3.7", 0),
    ],
)
def test_an_installed_triton_is_judged_by_torchs_metadata(system, present, fits):
    machine = described("RTX 4090", "2.20.0+cu134", system, triton="triton~=4.1.0", packages={"triton": present})
    assert (builds.triton_mismatch(machine) is None) == fits


@pytest.mark.parametrize(
    "card, expected", [("RTX 4090", "torch>=2.14.1,<=2.20.1 cu132"), ("GTX 1070 Ti", "torch==2.14.1 cu126")]
)
def test_a_cpu_torch_from_the_future_keeps_its_version_where_the_card_allows(card, expected):
    assert installs(described(card, "2.20.1+cpu", "Windows"), Request(replace_torch=True)) == [expected]


def test_a_working_torch_moves_to_cu130_only_for_comfy_kitchen_and_on_both_flags():
    machine = described("RTX 4090", "2.11.0+cu128", packages={"triton": "3.6.0", "comfy-kitchen": "0.2.44"})
    assert installs(machine, Request(fast=True)) == installs(machine, Request(replace_torch=True)) == []
    assert installs(machine, Request(fast=True, replace_torch=True)) == ["torch==2.11.0 cu130"]


@pytest.mark.parametrize("torch", ["2.10.0+cu128", "2.20.0+cu134"])
@pytest.mark.parametrize("backend", table.PACKAGES)
def test_a_broken_package_always_gets_a_command(backend, torch):
    name = table.PACKAGES[backend].distributions[0]
    advice = remedy(backend, described("RTX 4090", torch, packages={name: "0.2.41"}), "something new")
    assert "run `" in advice and (backend != "kitchen" or "--no-deps comfy-kitchen==0.2.41`" in advice)


def test_an_installed_triton_on_a_python_without_libs_is_pointed_out():
    machine = described("RTX 4090", "2.13.0+cu130", "Windows", python_libs=False, packages={"triton-windows": "3.7.1"})
    assert "lacks the libs folder" in steps(machine, Request())[1].advice


def test_flags_bring_third_party_and_fast_builds():
    machine = described("RTX 5090", "2.13.0+cu130", "Windows", "3.13")
    assert installs(machine, Request(fast=True)) == [KITCHEN]
    assert installs(machine, EVERYTHING) == [
        "triton-windows==3.7.*",
        MJUN + "v0.9.52/flash_attn-2.8.3+cu130torch2.13-cp313-cp313-win_amd64.whl",
        SAGE + "sageattention-2.2.0+cu130torch2.10.0andhigher.post6-cp310-abi3-win_amd64.whl",
        KITCHEN,
    ]


def test_sage_by_name_brings_triton_and_replaces_the_faulty_release():
    machine = described("RTX 4090", "2.10.0+cu126", "Windows", packages={"sageattention": "1.0.6"})
    triton, sage = installs(machine, Request(("sage",), trust=("woct0rdho",)))
    assert triton == "triton-windows==3.6.*"
    assert "2.2.0+cu128" in sage


@pytest.mark.parametrize("index", ["cu128", "cu130"])
def test_torch_2_9_1_on_windows_gets_the_sage_that_was_built_for_it(index):
    request = Request(("sage",), trust=("woct0rdho",))
    *_, sage = installs(described("RTX 4090", f"2.9.1+{index}", "Windows"), request)
    assert sage == f"{SAGE}sageattention-2.2.0+{index}torch2.9.1.post6-cp310-abi3-win_amd64.whl"
    assert "2.9.1 or newer" in steps(described("RTX 4090", f"2.9.0+{index}", "Windows"), request)[-1].reason


def test_the_faulty_sage_is_never_offered_and_is_pointed_out():
    machine = described("RTX 4090", "2.13.0+cu130", packages={"sageattention": "1.0.6"})
    step = steps(machine, Request(("sage",)))[-1]
    assert (step.action, step.build) == ("advise", None)
    assert "wrong at most key lengths" in step.reason


@pytest.mark.parametrize("mslk, expected", [("0.0.0", ["xformers==0.0.35 cu130"]), ("1.3.0", [])])
def test_an_xformers_without_attention_is_replaced(mslk, expected):
    packages = {"triton": "3.7.1", "xformers": "0.0.36", "mslk": mslk}
    assert installs(described("RTX 4090", "2.13.0+cu130", packages=packages), Request()) == expected


def test_comfyuis_kitchen_is_never_replaced():
    machine = described("RTX 4090", "2.13.0+cu130", packages={"comfy-kitchen": "0.2.7"})
    wheel = dict([builds.from_wheel("http://127.0.0.1/comfy_kitchen-0.2.44-py3-none-any.whl")])
    for request in (EVERYTHING, Request(("kitchen",)), Request(wheels=wheel)):
        assert steps(machine, request)[-1].build is None


def test_flash_2_and_4_are_never_installed_over_each_other():
    machine = described("B200", "2.10.0+cu130")
    assert installs(machine, Request(("flash2", "flash4"))) == [official("2.8.3", 13, "2.10")]
    assert installs(machine, Request(("flash4",))) == ["flash-attn-4==4.0.0b43"]


def test_replacing_torch_keeps_its_version_and_takes_its_companions_along():
    machine = described("RTX 3090", "2.11.0+cpu", "Windows", driver="566.36", packages={"torchvision": "0.26"})
    assert installs(machine, Request(replace_torch=True)) == ["torch==2.11.0 torchvision cu128"]


@pytest.mark.parametrize("torch, audio", [("2.8.0", "torchaudio==2.8.0"), ("2.13.0", "torchaudio")])
def test_an_older_torch_gets_the_torchaudio_that_was_built_for_it(torch, audio):
    machine = described("GTX 1070 Ti", f"{torch}+cpu", packages={"torchaudio": "2.8.0+cpu"})
    assert installs(machine, Request(replace_torch=True)) == [f"torch=={torch} {audio} cu126"]


@pytest.mark.parametrize(
    "torch, xformers, clash",
    [("2.7.0", "0.0.30", True), ("2.7.1", "0.0.31.post1", True), ("2.8.0", "0.0.32.post2", True)]
    + [("2.6.0", "0.0.29.post3", False), ("2.9.1", "0.0.33.post2", False)],
)
def test_xformers_and_a_flash_attn_that_it_rejects_are_never_put_together(torch, xformers, clash):
    for backend, present in (("flash2", {"xformers": xformers}), ("xformers", {"flash-attn": "2.8.3"})):
        step = steps(described("RTX 4090", f"{torch}+cu126", packages=present), Request((backend,)))[-1]
        assert step.action == ("skip" if clash else "install")
        assert clash == (f"xformers {xformers} does not import beside flash-attn 2.8.3" in step.reason)


def test_commands_for_the_portable_comfyui_work_from_its_top_folder():
    command = r"`python_embeded\python.exe -s ComfyUI\custom_nodes\attnswitch\install.py "
    sound, cpu = (described("RTX 4090", f"2.10.0+{x}", "Windows", environment="portable") for x in ("cu128", "cpu"))
    there = commands.elsewhere("Windows", "portable", True)
    assert command + "flash2" in remedy("flash2", sound, commands=there)
    assert command + "--replace-torch" in torch_advice(cpu, there)


def test_a_card_runs_code_for_an_earlier_minor_capability():
    assert torch_advice(described("RTX 4090, GTX 1070 Ti", "2.14.1+cu126")) is None


@pytest.mark.parametrize(
    "backend, error, words",
    [
        ("flash2", None, "install.py flash2` to get flash-attn 2.8.1"),
        ("flash2", "flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorC2E", "another torch version"),
        ("flash2", "CUDA error: no kernel image is available", "no code for this GPU"),
        ("flash2", "libc.so.6: version `GLIBC_2.32' not found", "newer Linux"),
        ("xformers", "DLL load failed while importing _C", "another torch or CUDA"),
        ("xformers", "'xformers.ops' has no attribute 'memory_efficient_attention'", "mslk"),
        ("triton", "DLL load failed while importing libtriton", "Visual C++"),
        ("triton", "main.c:5: fatal error: Python.h: No such file", "python3-dev"),
        ("sage", None, "no Linux wheel"),
        ("kitchen", "something new", "does not work"),
    ],
)
def test_remedy_names_the_cause_or_the_command(backend, error, words):
    assert words in remedy(backend, described("RTX 4090", "2.10.0+cu128"), error)


_RELEASES = [*(series.newest for series in table.TORCH.values()), "2.7.0", "2.9.0", "2.15.0", "3.0.0"]
machines = st.builds(
    described,
    cards=st.lists(st.sampled_from(list(CARDS)), max_size=2).map(", ".join),
    torch=st.none()
    | st.builds(
        "{}+{}".format,
        st.sampled_from(_RELEASES),
        st.sampled_from(["cpu", "cu118", "cu126", "cu128", "cu130", "cu132", "rocm7.1"]),
    ),
    system=st.sampled_from(["Linux", "Windows"]),
    python=st.sampled_from(["3.10", "3.11", "3.12", "3.13", "3.14"]),
    driver=st.sampled_from(["470.256", "550.54", "580.65", "610.47"]),
    abi=st.booleans(),
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(machines, st.sampled_from([Request(), EVERYTHING, Request(tuple(table.PACKAGES))]))
def test_no_plan_breaks_a_promise(machine, request):
    plan = steps(machine, request)
    chosen = {step.name: step for step in plan if step.action == "install"}
    sms = [gpu.sm for gpu in machine.gpus if gpu.sm]
    assert all(step.reason and "\n" not in step.reason for step in plan)
    assert all(step.build.publisher in (None, *request.trust) for step in plan if step.build)
    assert all(remedy(name, machine).endswith(".") for name in table.PACKAGES)
    if request == Request():
        assert not chosen.keys() & {"sage", "kitchen", "flash4"}
    if "flash3" in chosen and sms:
        assert any(80 <= sm <= 90 for sm in sms)
    if machine.torch:
        assert "torch" not in chosen
        assert "flash2" not in chosen or machine.torch.series not in ("2.15", "3.0")
        if machine.torch.rocm:
            assert chosen.keys() <= {"kitchen", "xformers"}
        if "flash2" in chosen:
            url = chosen["flash2"].requirements[0]
            assert f"torch{machine.torch.series}" in url and f"+{machine.torch.index[:4]}" in url
            assert f"cp{machine.python.replace('.', '')}" in url
            assert ("win_amd64" in url) == (machine.system == "Windows")
    elif "torch" in chosen and sms:
        index = chosen["torch"].index
        assert index >= "cu128" if max(sms) >= 100 else index <= "cu126" or not {52, 61, 70} & {*sms} or 35 in sms
        assert index < "cu130" or machine.driver >= "580"
