"""Counts the operations that would make the host wait for a GPU: those that hand a tensor's values to Python."""

import contextlib
import gc
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher.execution import call_keys
from exact import assert_exact, exact, tensors
from fakes import Attend, keep, racing, rows
from families import build, output

INPUTS = tensors(2, 4, 512, 1024, 32)
LONG, SHORT = keep(1024, 1020, 1000), keep(1024, 9, 4)
REGIONS = torch.arange(512)[:, None] % 2 == torch.arange(1024) % 2
LAYERS = 3
READS = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal", "numpy")


@contextlib.contextmanager
def waits():
    seen = []

    def counting(owner, name):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (seen.append(name), real(*a, **k))[1])

    with contextlib.ExitStack() as stack:
        for name in READS:
            for owner in filter(lambda owner: hasattr(owner, name), (torch.Tensor, torch)):
                stack.enter_context(counting(owner, name))
        yield seen


@pytest.fixture
def patch():
    """A patch under which the route's time follows the live scores, so stock wins where little is hidden."""

    def seconds(name, probe):
        return 100.0 if name == "stock" else 120 * (1 if probe.mask is None else float(probe.mask.float().mean()))

    model = Attend()
    gc.collect()  # a router that is freed empties the cache of masks
    with racing(seconds):
        yield model, attnswitch.patch(model)


def sample(model, handle, *masks, total=3):
    """Each step's waits, and the last outputs."""
    counts = []
    for step in range(total):
        handle.set_step(step, total)
        with waits() as seen:
            outputs = [model(*INPUTS, mask[:]) for mask in masks for _ in range(LAYERS)]
        counts.append(len(seen))
    return counts, outputs[::LAYERS]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_where_stock_has_won_each_masked_call_waits_once(patch, mode):
    with mode():
        mask = LONG.clone()
        sample(*patch, mask)
        counts, (out,) = sample(*patch, mask)
    assert counts == [LAYERS] * 3
    assert torch.equal(out, Attend()(*INPUTS, LONG))
    assert rows(patch[1].report()) == [("stock", "padding", 6 * LAYERS)]


def test_a_routed_mask_is_read_once_a_call(patch):
    sample(*patch, SHORT, REGIONS)
    assert sample(*patch, SHORT, REGIONS)[0] == [2 * LAYERS] * 3
    assert {row.backend for row in patch[1].report().calls} == {"cpu"}


def test_a_later_short_prompt_still_gains_and_gives_the_bits_of_a_fresh_patch(patch):
    model, handle = patch
    sample(model, handle, LONG)
    handle.reset()
    _, (after_long,) = sample(model, handle, SHORT)
    assert rows(handle.report()) == [("cpu", "padding", 3 * LAYERS)]
    assert torch.equal(after_long, sample(model, attnswitch.patch(model), SHORT)[1][0])


@pytest.mark.parametrize("masks", [(LONG, SHORT), (SHORT, LONG)])
def test_a_short_negative_prompt_gains_beside_a_long_prompt(patch, masks):
    sample(*patch, *masks)
    assert sorted(rows(patch[1].report())) == [("cpu", "padding", 3 * LAYERS), ("stock", "padding", 3 * LAYERS)]


def test_a_mask_that_changes_within_a_step_or_a_run_is_obeyed(patch):
    model, handle = patch
    for first in (LONG, SHORT):
        mask = first.clone()
        for step in range(2):
            handle.set_step(step, 2)
            for _ in range(2):
                assert_exact(model(*INPUTS, mask), exact(*INPUTS, mask))
                mask[..., step] ^= True


def test_outside_a_sampling_loop_each_masked_call_waits_once_and_no_other_does(patch):
    model, _ = patch
    for mask, expected in [(LONG, 1), (SHORT, 1), (REGIONS, 1), (None, 0)]:
        model(*INPUTS, mask)
        with waits() as seen:
            model(*INPUTS, mask)
        assert len(seen) == expected


def test_an_exact_patch_never_reads_a_timestep():
    model, inputs = build("flux")

    def generate(timesteps):
        with waits() as seen:
            for t in timesteps:
                output(model, {**inputs, "timestep": torch.tensor([t, t])})
        return len(seen)

    stock = generate([3, 2, 1])
    with mock.patch.object(call_keys, "is_small", return_value=False), racing({"stock": 0.1}, others=10.0):
        attnswitch.patch(model)
        generate([3, 2, 1])
        assert generate([3, 2, 1]) == stock
