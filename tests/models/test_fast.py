import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import attnswitch
import pytest
import torch
from attnswitch.patcher.call import Call, Options
from attnswitch.patcher.checks import sampled
from attnswitch.patcher.execution.stock import run_sdpa
from diffusers import DiffusionPipeline
from exact import assert_exact, exact, tensors
from fakes import REAL, Attend, backend_as, keep, racing, rows
from families import distance, psnr, sd_pipeline
from hub import ddpm_folder

INPUTS = tensors(2, 2, 32, 32, 8)


def approximate(kernel=lambda *arguments: REAL(*arguments) * 1.01):
    """Off by 1%, as int8 kernels are, and like them without a mask."""
    return backend_as("sage", kernel, exact=False, features=frozenset())


def test_approximate_kernels_need_to_be_allowed():
    with approximate():
        assert_exact(attnswitch.attention(*INPUTS, backend=["sage", "downcast"]), exact(*INPUTS))
    assert rows(attnswitch.report()) == [("stock", "none", 1)]
    assert 'To allow it, pass precision="fast"' in str(attnswitch.report())


def test_lowering_lets_a_masked_call_use_a_kernel_without_masks():
    with approximate():
        out = attnswitch.attention(*INPUTS, keep(32, 20, 9), backend="sage", precision="fast", strict=True)
    assert_exact(out, exact(*INPUTS, keep(32, 20, 9)) * 1.01)


def test_calls_that_train_stay_exact():
    q, k, v = INPUTS
    out = attnswitch.attention(q.clone().requires_grad_(), k, v, backend="downcast", precision="fast")
    assert_exact(out, exact(*INPUTS))


@pytest.mark.parametrize("faster", [True, False])
def test_auto_takes_an_approximate_route_only_for_a_gain(faster):
    with racing(lambda name, _: (0.8 if faster else 0.95) if "float" in name else 1.0):
        attnswitch.attention(*tensors(2, 4, 256, 512, 32), precision="fast")
    assert rows(attnswitch.report()) == [("downcast" if faster else "stock", "none", 1)]


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calm, self.sensitive = Attend(), Attend()

    def forward(self, q, k, v, boost):
        return self.calm(q, k, v), self.sensitive(q, k + boost, v + 1e5 * (boost > 50))


@pytest.mark.parametrize("boost,words", [(20, "over the budget of 1.00%"), (60, "NaN or infinity")])
def test_one_sensitive_layer_stays_exact_while_the_rest_go_fast(boost, words):
    def rounded(q, k, v, *rest):
        return REAL(q.bfloat16().float(), k.bfloat16().float(), v.half().float(), *rest)

    model = TwoLayers()
    expected = model(*INPUTS, boost)[1]
    handle = attnswitch.patch(model, "sage", "fast", error_budget=0.01)
    with approximate(rounded):
        for _ in range(3):
            assert torch.equal(model(*INPUTS, boost)[1], expected)
    assert rows(handle.report()) == [("sage", "none", 3), ("stock", "none", 3)]
    (note,) = handle.report().notes
    assert words in note
    assert "in sensitive" in note


def test_a_layer_that_drifts_is_caught_in_that_step_and_tried_again_in_the_next_run():
    model, handle = (model := Attend()), attnswitch.patch(model, "sage", "fast")
    for _ in range(2):
        drift = iter([1.0, 1.12])
        with approximate(lambda *arguments, drift=drift: REAL(*arguments) * next(drift)):
            attnswitch.retune()
            for step in range(8):
                handle.set_step(step, 8)
                assert_exact(model(*INPUTS), exact(*INPUTS))
    assert rows(handle.report()) == [("sage", "none", 2), ("stock", "none", 14)]
    assert "12.00%, over the budget of 5.00% at step 2 in Attend" in handle.report().notes[0]


def test_nan_that_came_in_demotes_nothing():
    q, k, v = INPUTS
    with approximate():
        assert attnswitch.attention(q, k, v * torch.nan, backend="sage", precision="fast").isnan().all()
    assert rows(attnswitch.report()) == [("sage", "none", 1)]


def test_a_pipeline_tells_its_steps():
    pipe = sd_pipeline()
    pipe.set_progress_bar_config(disable=True)
    handle = attnswitch.patch(pipe, "downcast", "fast", fast_steps=(2, 5))
    for _ in range(2):
        pipe("a cat", num_inference_steps=6, output_type="latent")
    counts = {"downcast": 0, "stock": 0}
    for row in handle.report().calls:
        counts[row.backend] += row.count
    assert counts == {"downcast": 2 * 3 * 8, "stock": 2 * 3 * 8}
    handle.remove()
    assert "progress_bar" not in vars(pipe)


def test_a_kernel_that_turns_bad_halfway_leaves_a_trained_models_image_right():
    pipe = DiffusionPipeline.from_pretrained(ddpm_folder())
    pipe.set_progress_bar_config(disable=True)

    def generate():
        generator = torch.Generator().manual_seed(0)
        return torch.from_numpy(pipe(num_inference_steps=5, generator=generator, output_type="np").images)

    stock, calls = generate(), iter(range(999))

    def turning_bad(*arguments):
        return REAL(*arguments) * (torch.nan if next(calls) >= 6 * 3 else 1.001)

    with approximate(turning_bad), attnswitch.patch(pipe, "sage", "fast", fast_steps=(0, None)) as handle:
        assert psnr(generate(), stock) > 55
    assert sum(row.count for row in handle.report().calls if row.backend == "sage") == 6 * 3
    assert len(handle.report().notes) == 6
    assert all("at step 4" in note for note in handle.report().notes)


@pytest.mark.parametrize(
    "options", [{"error_budget": 0}, {"error_budget": "5%"}, {"fast_steps": (4, 2)}, {"fast_steps": 3}]
)
def test_bad_fast_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        attnswitch.patch(Attend(), precision="fast", **options)


def test_every_head_and_every_unnamed_layer_is_checked():
    q, k, v = tensors(1, 8, 32, 32, 8, key_heads=4)
    offset = torch.zeros(1, 4, 1, 8)
    offset[:, 1] = 30000  # softmax cancels it, and half precision does not
    for step in range(2):
        for keys in (k, k + offset, k, k):
            out = attnswitch.attention(q, keys, v, keep(32, 20), enable_gqa=True, backend="downcast", precision="fast")
            assert (out - exact(q, keys, v, keep(32, 20))).abs().max() < 0.05, step
    assert rows(attnswitch.report()) == [("downcast", "padding", 6), ("stock", "padding", 2)]


def spoiling(spoil):
    def kernel(*arguments):
        out = REAL(*arguments).clone()
        spoil(out)
        return out

    return approximate(kernel)


def test_one_bad_head_among_many_fails_the_budget():
    inputs = tensors(1, 24, 32, 32, 8)
    with spoiling(lambda out: out[:, 7].mul_(1.2)):
        assert_exact(attnswitch.attention(*inputs, backend="sage", precision="fast"), exact(*inputs))
    assert "20.00%" in attnswitch.report().notes[0]


@pytest.mark.parametrize("period", [2, 32, 37, 64])
def test_a_kernel_that_is_right_only_on_a_regular_set_of_rows_is_caught_at_once(period):
    inputs, wrong = tensors(1, 1, 1024, 16, 8), torch.arange(1024) % period > 0
    with spoiling(lambda out: out[0, 0].masked_fill_(wrong[:, None], 0)):
        assert_exact(attnswitch.attention(*inputs, backend="sage", precision="fast"), exact(*inputs))


def test_the_checks_come_to_every_row():
    call = Call(*tensors(1, 1, 256, 4, 8), None, Options(1.0))
    right = run_sdpa(call)
    for row in range(0, 256, 5):
        out = right.index_fill(2, torch.tensor([row]), 9)
        assert any(sampled.measure(call, out, check).error > 0.1 for check in range(24)), row


def test_one_wild_row_is_caught_at_once_wherever_it_lies():
    inputs = tensors(1, 2, 1024, 64, 8)
    for row in (1, 500, 777):
        with spoiling(lambda out, row=row: out[0, 1, row].fill_(9)):
            assert_exact(
                attnswitch.attention(*inputs, backend="sage", precision="fast", error_budget=1), exact(*inputs)
            )


@pytest.mark.parametrize("start", [0, 1111, 2018])
def test_a_short_stretch_with_large_scores_is_measured_in_half_precision(start):
    q, k, v = tensors(1, 1, 2048, 2048, 64)
    for x in (q, k):
        x[:, :, start : start + 30, 0] += 40  # among themselves, their scores are near 200
    half = attnswitch.attention(q, k, v, backend="downcast", precision="fast", error_budget=1)
    error = distance(*(x[:, :, start : start + 30] for x in (half, exact(q, k, v))))
    assert attnswitch.report().calls[0].error == pytest.approx(error, rel=0.15)
    assert error > distance(half, exact(q, k, v)), "the stretch errs more than its head"
    redone = attnswitch.attention(q, k, v, backend="downcast", precision="fast", error_budget=error / 1.5)
    assert torch.equal(redone, Attend()(q, k, v))


@pytest.mark.parametrize("factor", [2.0, torch.nan])
def test_nan_in_padded_keys_turns_no_check_off(factor):
    q, k, v = (x.clone() for x in INPUTS)
    k[:, :, 20:] = v[:, :, 20:] = torch.nan
    with spoiling(lambda out: out.mul_(factor)):
        attnswitch.attention(q, k, v, keep(32, 20, 9), backend="sage", precision="fast")
    assert "redone exactly" in attnswitch.report().notes[0]
    assert "sage" not in {row.backend for row in attnswitch.report().calls}


def test_running_out_of_memory_in_the_guard_redoes_the_call_exactly():
    with approximate(), mock.patch.object(sampled, "measure", side_effect=torch.OutOfMemoryError()):
        assert_exact(attnswitch.attention(*INPUTS, backend="sage", precision="fast"), exact(*INPUTS))


def test_two_generations_at_once_each_have_their_own_step():
    model, both_set = Attend(), threading.Barrier(2)
    handle = attnswitch.patch(model, "sage", "fast", fast_steps=(5, None))

    def is_approximate_at(step):
        handle.set_step(step)
        both_set.wait(30)
        return bool((model(*INPUTS) - exact(*INPUTS)).abs().max() > 1e-3)

    with approximate(), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(is_approximate_at, (1, 8))) == [False, True]


def test_sparse_attention_keeps_a_trained_models_picture():
    pipe = DiffusionPipeline.from_pretrained(ddpm_folder())
    pipe.unet.register_to_config(sample_size=96)
    pipe.set_progress_bar_config(disable=True)

    def generate():
        generator = torch.Generator().manual_seed(0)
        return torch.from_numpy(pipe(num_inference_steps=5, generator=generator, output_type="np").images)

    stock = generate()
    with attnswitch.patch(pipe, "cpu", "sparse") as handle:
        picture = generate()
    counts = {row.code: row.count for row in handle.report().calls if row.shape[2] == 48 * 48}
    assert counts["asked"] == 5 * 5
    assert psnr(picture, stock) > 45
    assert float(picture.std() / stock.std()) == pytest.approx(1, abs=0.02)
