"""What lowering costs: memory, reads of the mask, and times that the host waits for the device."""

import gc

import pytest
import torch
from attnswitch.measure.benchmarks.workloads import regions
from attnswitch.measure.meters import with_peak_memory
from attnswitch.patcher.call import Options, from_sdpa
from attnswitch.patcher.masks import recent, rows
from attnswitch.patcher.masks.layout import positions
from attnswitch.patcher.masks.lowering import lower
from fakes import keep
from torch.overrides import TorchFunctionMode
from triton_kernel.block_cases import block_mask

CPU = torch.device("cpu")
READS = {"tolist", "item", "equal", "nonzero", "unique", "cpu", "numpy", "__bool__", "__int__", "__float__"}


@pytest.fixture(autouse=True)
def nothing_remembered():
    gc.collect()  # a router that is freed empties the cache
    recent.forget()


class Watch(TorchFunctionMode):
    """Counts what would make the host wait on a GPU, and the bytes of all new tensors."""

    def __init__(self):
        super().__init__()
        self.waits = self.bytes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        index = args[1] if name == "__getitem__" else ()
        index = index if isinstance(index, tuple) else (index,)
        uploads = name == "tensor" or any(isinstance(part, list) for part in index)
        selects = any(getattr(part, "dtype", None) == torch.bool for part in index)
        self.waits += name in READS or uploads or selects
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not any(
            torch.is_tensor(arg) and arg.untyped_storage() is result.untyped_storage() for arg in args
        ):
            self.bytes += result.nbytes
        return result


def call_of(mask):
    batch = max(2, len(mask)) if mask.ndim == 4 else 2
    q, k = (torch.empty(1).expand(batch, 2, n, 8) for n in (max(mask.shape[-2], 8), mask.shape[-1]))
    return from_sdpa(q, k, k, mask, Options(1.0), False)[0]


def watched(mask):
    call = call_of(mask)
    with Watch() as watch:
        return lower(call), watch


def hiding(mask):
    return torch.zeros(()).expand(mask.shape).masked_fill(~mask, torch.finfo().min)


def packed(items, tokens, samples):
    cuts = torch.rand(items, tokens, generator=torch.Generator().manual_seed(0)).argsort(1) < samples - 1
    sample = cuts.cumsum(1)
    return (sample[:, :, None] == sample[:, None])[:, None]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


MASKS = {
    "padding": (lambda: keep(300, 200, 77), "padding"),
    "small regional": (lambda: regions(2, 14)((2, 2, 64, 64, 8), CPU), "groups"),
    "regional": (lambda: regions(3, 77)((2, 2, 1101, 1101, 8), CPU), "groups"),
    "additive packed": (lambda: hiding(packed(3, 513, 9)), "segments"),
    "block-sparse": (lambda: block_mask(0, (1, 2, 1000, 1024), (32, 32), 0.3), "groups"),
    "soft": (lambda: noise(1, 2, 600, 600), "bias"),
    "short and soft": (lambda: noise(1, 2, 100, 3000), "bias"),
    "token-causal": (lambda: torch.ones(1, 1, 1100, 1100, dtype=torch.bool).tril(), "bias"),
    "small blocks": (lambda: block_mask(0, (1, 2, 1000, 1000), (8, 8), 0.3), "bias"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_was_seen_before_costs_one_wait(name, mode):
    make, form = MASKS[name]
    with mode():
        masks = [make(), make().flip(-1)]
        layouts = [watched(mask)[0] for mask in masks]
        for mask, layout in zip(masks, layouts, strict=True):
            again, watch = watched(mask.clone())
            assert again is layout and layout.form == form
            assert watch.waits == 1


@pytest.mark.parametrize("place", [(0, 0, 0, 0), (1, 0, 300, 512), (2, 0, 512, 7), "rows"])
def test_a_large_mask_with_any_change_does_not_get_the_old_layout(place):
    mask = hiding(packed(3, 513, 9))
    first = lower(call_of(mask))
    if place == "rows":  # no row differs from its neighbour where it did not before
        mask[..., 0] = 0
    else:
        mask[place] = torch.finfo().min if mask[place] == 0 else 0
    layout, seen = lower(call_of(mask)), torch.zeros_like(mask, dtype=torch.bool)
    for block in layout.blocks:
        seen[block.items, :, positions(block.queries, CPU)[:, None], positions(block.keys, CPU)] = True
    assert layout is not first and torch.equal(seen, mask == 0)


def test_rows_whose_hashes_collide_are_told_apart(monkeypatch):
    monkeypatch.setattr(rows, "fingerprints", lambda bits: torch.zeros(len(bits), dtype=torch.int64))
    mask = packed(2, 64, 4)
    assert lower(call_of(mask)).live == mask.double().mean()


def test_a_large_packed_batch_is_lowered_once_and_in_little_memory():
    call = call_of(hiding(packed(16, 2049, 60)))
    (first, first_mb), (second, second_mb) = (with_peak_memory(lambda: lower(call), CPU) for _ in range(2))
    assert first.form == "segments" and second is first
    assert first_mb < 32 and second_mb < 8


@pytest.mark.parametrize(("block", "form"), [(4, "bias"), (64, "groups")])
def test_a_huge_mask_keeps_to_the_workspace(block, form):
    call = call_of(block_mask(0, (1, 1, 16384, 16384), (block, 64), 0.5))
    layout, peak_mb = with_peak_memory(lambda: lower(call), CPU)
    assert layout.form == form and peak_mb - sum(entry.kept.nbytes for entry in recent._masks) / 2**20 < 32
