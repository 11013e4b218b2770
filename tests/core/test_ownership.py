"""A q that is handed over may hold the output only if that changes no other tensor."""

import random

import pytest
import torch
from attnswitch.patcher.ownership import may_overwrite_q


def fused(order="token"):
    if order == "token":
        return [part.unflatten(2, (4, 8)).transpose(1, 2) for part in torch.zeros(2, 5, 96).chunk(3, 2)]
    return list(torch.zeros(3, 2, 4, 5, 8))


@pytest.mark.parametrize("make", [lambda: [torch.zeros(2, 4, 5, 8) for _ in "qkv"], fused, lambda: fused("whole")])
@torch.inference_mode()
def test_separate_and_fused_projections_may_be_overwritten_until_something_else_holds_them(make):
    q, k, v = make()
    assert may_overwrite_q(q, k, v)
    kept = q[:1]
    assert not may_overwrite_q(q, k, v)
    del kept
    assert may_overwrite_q(q, k, v)


@torch.inference_mode()
def test_no_tensor_that_shares_an_element_is_ever_overwritten():
    draw, allowed = random.Random(0), 0

    def view(storage):
        strides = [draw.choice([0, 1, 2, 4, 8, 12, 24, 48]) for _ in range(3)]
        return storage.as_strided([draw.randint(1, 3) for _ in strides], strides, draw.randrange(24))

    for _ in range(2000):
        storage = torch.arange(400)
        q, k, v = view(storage), view(storage), torch.zeros(1)
        del storage
        if may_overwrite_q(q, k, v):
            allowed += 1
            assert len(set(q.flatten().tolist()) - set(k.flatten().tolist())) == q.numel()
    assert allowed > 100
