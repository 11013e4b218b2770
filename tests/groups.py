"""The groups of long tests. A plain run takes a sample of each, and CI all of those whose code has changed."""

import subprocess
from fnmatch import fnmatchcase
from typing import NamedTuple

import pytest


class Group(NamedTuple):
    tests: tuple[str, ...]  # patterns of node ids, less "tests/"
    sample: tuple[str, ...]  # patterns of the names of those that a plain run keeps
    covers: tuple[str, ...]  # how the paths of the files that it tests begin


GROUPS = {
    "kernels": Group(
        tests=(
            *(f"triton_kernel/test_triton_{name}.py*" for name in ("compiled", "emulated", "interpreted")),
            "triton_kernel/test_flex_backend.py*",
        ),
        sample=(
            "test_compiled_kernel_agrees_with_its_reference[[]end_to_end-128*",
            "test_configuration_fits_its_card_and_takes_the_fast_paths[[]89-128-*",
            "test_kernel_agrees_with_fp64[[]random_*-[01]]",
            "test_layouts_agree_with_fp64_and_later_ones_cause_no_compile",
        ),
        covers=("patcher/backends/", "patcher/sparse/", "tests/triton_kernel/", "tests/ptx_emulator/"),
    ),
    "comfy": Group(
        tests=("comfy/*",),
        sample=(
            "test_each_node_loads_with_tooltips_defaults_and_a_help_page*",
            "test_the_help_explains_every_backend",
            "test_the_report_and_the_console_open_with_a_verdict",
            "test_the_sparse_node_is_sparse_in_its_steps_alone_and_keeps_to_its_budget",
            "test_a_wan_video_wrapper_model_is_routed_with_steps_and_its_loader_stays_stock",
            "test_a_call_that_stays_on_stock_gives_stocks_bits",
            "test_it_measures_the_settings_of_the_nodes_before_it",
        ),
        covers=("nodes/", "measure/", "patcher/routing/", "web/comfyui/", "example_workflows/", "tests/comfy/"),
    ),
    "browser": Group(
        tests=("app/test_app_in_browser.py*",),
        sample=("test_a_generation_compares_pictures_and_keeps_the_first_steps_exact",),
        covers=("web/", "measure/", "examples/", "tests/app/"),
    ),
    "installs": Group(
        tests=(
            *(f"backends/test_{name}.py*" for name in ("adapters", "routed_backends", "sage_interpreted", "sol")),
            *(f"installer/test_installer_{name}.py*" for name in ("runs", "start")),
        ),
        sample=("test_installs_the_matching_wheel_once_and_uninstalls_it", "test_dropout_reaches_both_passes*"),
        covers=(
            *("installer/", "install.py", "start.py", "tests/installer/"),
            *("patcher/backends/", "patcher/execution/", "patcher/checks/", "tests/backends/", "tests/fake_devices.py"),
        ),
    ),
}
COVERED_BY_ALL = ("pyproject.toml", "tests/groups.py", "tests/conftest.py")


def group_of(node_id):
    path = node_id.removeprefix("tests/")
    return next((name for name, group in GROUPS.items() if any(fnmatchcase(path, own) for own in group.tests)), None)


def covering(paths):
    """The groups that test any of these files."""
    return {name for name, group in GROUPS.items() if any(p.startswith(group.covers + COVERED_BY_ALL) for p in paths)}


def _whole_groups(config):
    if config.option.all or config.option.markexpr or config.args_source == pytest.Config.ArgsSource.ARGS:
        return set(GROUPS)
    if not config.option.changed_since:
        return set()
    command = ["git", "diff", "--name-only", config.option.changed_since, "--"]
    return covering(subprocess.check_output(command, cwd=config.rootpath, text=True).splitlines())


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the long groups whole, and the exhaustive tests")
    parser.addoption("--changed-since", metavar="COMMIT", help="add each long group whose code has changed since then")


def pytest_itemcollected(item):
    if name := group_of(item.nodeid):
        item.add_marker(name)


def pytest_collection_modifyitems(config, items):
    whole, takes_exhaustive = _whole_groups(config), config.option.all or "exhaustive" in config.option.markexpr

    def is_kept(item):
        if item.get_closest_marker("exhaustive"):
            return takes_exhaustive
        name = group_of(item.nodeid)
        return name is None or name in whole or any(fnmatchcase(item.name, own) for own in GROUPS[name].sample)

    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)
