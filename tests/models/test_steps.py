"""The step, the number of steps and the guidance branch follow a model, whatever drives it."""

import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import attnswitch
import diffusers
import numpy
import pytest
import torch
from exact import assert_exact, exact, scene, tensors
from fakes import Attend
from families import build, sd_pipeline

INPUTS = tensors(1, 2, 8, 8, 8)


def watch(target, **options):
    handle, seen = attnswitch.patch(target, "downcast", "fast", **options), []
    handle.router.observer = lambda call, context, run: seen.append(context) or run()
    return handle, seen


def places(contexts):
    return list(dict.fromkeys((context.step, context.steps, context.branch) for context in contexts))


class Denoiser(Attend):
    def forward(self, x, timestep):
        return super().forward(*x)


def twice(model, t):
    model(INPUTS, t), model(INPUTS, timestep=t)


def through(timesteps):
    def sample(model):
        for now in timesteps:
            twice(model, now)

    return sample


def through_a_tail(model):
    every = torch.linspace(999, 1, 13)
    timesteps = every[10:]
    for now in timesteps.tolist():
        twice(model, torch.full((2, 5), now, dtype=torch.bfloat16))


def through_an_attribute(model):
    self = types.SimpleNamespace(denoising_step_list=[900, 500, 100], scheduler=diffusers.DDIMScheduler())
    for now in self.denoising_step_list:
        twice(model, self.scheduler.timesteps[999 - now])


def by_indexing_sigmas(model):
    sigmas = torch.linspace(1, 0, 4)
    for index in range(len(sigmas) - 1):
        twice(model, 1000 * sigmas[index])


def beside_other_counts(model, preview_steps=2, steps=4):
    timesteps, keyframes = [900, 500, 100], [900, 100]
    for t in timesteps[: steps + preview_steps]:
        twice(model, t + 0 * len(keyframes))


def down_to_a_whole_zero(model):
    timesteps = torch.tensor([1000.0, 700, 300, 0])
    for now in timesteps[:-1]:
        twice(model, now)


def through_an_unnamed_tail(model):
    timesteps = torch.linspace(1000, 100, 10)
    for now in timesteps[7:]:
        twice(model, now)


def upwards_beside_a_picture(model):
    """As MiniMax H3 does: its time rises, and a reference's rows stay nearly clean."""
    timesteps = torch.tensor([0.0, 0.2, 0.7])
    for now in timesteps:
        twice(model, torch.tensor([now, 0.999]))


LOOPS = [
    *(
        through(each)
        for each in (torch.tensor([9, 5, 0]), numpy.array([9.0, 5, 1]), range(900, 0, -300), [1, 0.6, 0.2])
    ),
    *(down_to_a_whole_zero, through_an_unnamed_tail),
    *(through_a_tail, through_an_attribute, by_indexing_sigmas, beside_other_counts, upwards_beside_a_picture),
]


@pytest.mark.parametrize("sample", LOOPS)
def test_a_scripts_own_loop_gives_step_steps_and_branch(sample):
    model = Denoiser()
    handle, seen = watch(model, fast_steps=(1, None))
    with torch.inference_mode():
        for _prompt in range(2):
            sample(model)
    expected = [(step, 3, branch) for step in range(3) for branch in range(2)]
    assert [(c.step, c.steps, c.branch) for c in seen] == expected * 2
    assert [c.run is seen[0].run for c in seen] == [True] * 6 + [False] * 6
    assert not handle.report().notes


@pytest.mark.parametrize("timesteps", ["91 91 57 13 91 57", "0 0 0.37 0.71 0 0.37"])
def test_with_no_schedule_the_timesteps_alone_give_the_step_and_the_generation(timesteps):
    handle, seen = watch(model := Denoiser(), fast_steps=(1, None))
    for now in timesteps.split():
        model(INPUTS, float(now))
    assert [(c.step, c.steps, c.run is seen[0].run) for c in seen][1:5] == [
        (0, None, True),
        (1, None, True),
        (2, None, True),
        (0, None, False),
    ]
    watch(model, fast_steps=(0, -1))
    with pytest.raises(attnswitch.InputError, match="number of steps is unknown"):
        model(INPUTS, 91.0)


@pytest.mark.parametrize(
    ("other", "timesteps"),
    [
        ([256, 512, 800, 1024], "800 600 400 200 100 50 20"),
        ([256, 400, 800], "900 600 400 200 100 50 20"),
        ([0.0, 1.5, 7.5], "0 0.1 0.3 0.5 0.7 0.8 0.9"),
    ],
)
def test_a_list_that_holds_a_timestep_by_chance_is_given_up(other, timesteps):
    _, seen = watch(model := Denoiser())
    for now in timesteps.split():
        model(INPUTS, float(now))
    assert [(c.step, c.steps) for c in seen[5:]] == [(5, None), (6, None)]
    assert seen[0].step == 0 and all(c.run is seen[0].run and c.step <= step for step, c in enumerate(seen))


@pytest.mark.parametrize("shift", [3, 5, 8, 12])
def test_timesteps_that_were_rounded_twice_stay_in_one_generation(shift):
    _, seen = watch(model := Denoiser())
    timesteps = torch.linspace(1, 0.02, 50)
    timesteps = 1000 * shift * timesteps / (1 + (shift - 1) * timesteps)
    for now in timesteps:
        model(INPUTS, now.bfloat16() / 1000)
    assert all(abs(c.step - step) <= 2 and c.steps == 50 and c.run is seen[0].run for step, c in enumerate(seen))


def test_an_embedding_is_not_taken_for_the_timestep():
    watch(model := Denoiser(), exact_steps=1)
    with pytest.raises(attnswitch.InputError, match="step is unknown"):
        model(INPUTS, torch.arange(16).sin())


def test_a_blocks_count_of_frames_is_not_taken_for_the_timestep():
    class Block(Attend):
        def forward(self, x, t, h, w):
            return super().forward(*x)

    class Model(torch.nn.Sequential):
        def forward(self, x, timestep):
            return self[0](x, 5, 2, 2)

    _, seen = watch(model := Model(Block()))
    through([9, 5, 1])(model)
    assert [context.step for context in seen] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("precision", ["exact", "sparse"])
def test_the_variables_of_a_loop_over_prompts_do_no_harm(precision):
    attnswitch.patch(model := Attend(), "cpu", precision)
    steps = 4
    for t in numpy.array(["a cat", "a dog"]):
        assert_exact(model(*INPUTS), exact(*INPUTS)), (t, steps)


def test_two_experts_that_are_patched_one_by_one_share_one_run():
    experts, timesteps = (Denoiser(), Denoiser()), torch.tensor([1000, 937, 833, 625])
    (_, high), (_, low) = map(watch, experts)
    for _prompt in range(2):
        for t in timesteps:
            experts[int(t < 875)](INPUTS, t)
    assert [[(c.step, c.steps) for c in seen] for seen in (high, low)] == [[(0, 4), (1, 4)] * 2, [(2, 4), (3, 4)] * 2]


def test_step_0_begins_a_new_run_even_after_a_run_of_one_step():
    handle, seen = watch(model := Attend())
    for _ in range(2):
        handle.set_step(0, 1)
        model(*INPUTS)
    assert seen[0].run is not seen[1].run and places(seen) == [(0, 1, 0)]


def test_with_no_step_nothing_is_carried_from_call_to_call():
    handle, (first, noise) = (
        attnswitch.patch(model := Attend(), "cpu", "sparse"),
        (scene(1, 1, 2048, 16), tensors(1, 1, 2048, 2048, 16)),
    )
    before, _, after = model(*first), model(*noise), model(*first)
    assert torch.equal(before, after) and handle.report().calls[0].sparse


def test_a_loop_over_something_else_is_not_taken_for_steps_and_the_report_says_so():
    model = Attend()
    watch(model, fast_steps=(2, None))
    with pytest.raises(attnswitch.InputError, match="step is unknown.* Call handle.set_step"):
        model(*INPUTS)
    handle, seen = attnswitch.patch(model, "cpu", "sparse"), []
    handle.router.observer = lambda call, context, run: seen.append(context) or run()
    for _i, _prompt in enumerate("abc"):
        model(*INPUTS)
    assert places(seen) == [(None, None, None)]
    assert "step is unknown" in handle.report().notes[0]
    handle.reset()
    handle.set_step(4, 9)
    model(*INPUTS)
    assert (seen[-1].step, seen[-1].steps, handle.report().notes) == (4, 9, [])


def test_set_step_wins_in_its_own_run_and_not_in_the_next():
    model, timesteps = Denoiser(), [2, 1]
    handle, seen = watch(model)
    for index, t in enumerate(timesteps):
        handle.set_step(10 + index, 20)
        model(INPUTS, t)
    through([7, 3])(model)
    assert places(seen) == [(10, 20, 0), (11, 20, 0), (0, 2, 0), (0, 2, 1), (1, 2, 0), (1, 2, 1)]


def test_reading_a_loop_leaves_its_variables_alone():
    _, seen = watch(model := Denoiser())
    timesteps, variables = [2, 1], sys._getframe().f_locals
    variables["note"] = "a debugger's"
    model(INPUTS, timesteps[0])
    assert {"timesteps", "note"} <= set(variables) and seen[0].steps == 2


def test_reading_a_loop_keeps_nothing_alive():
    watch(model := Denoiser())

    def sample(timesteps):
        big = torch.ones(1)
        alive = weakref.ref(big)
        for t in timesteps:
            model(INPUTS, t)
        del big
        return alive()

    assert sample([2, 1]) is None


def test_two_generations_at_once_keep_their_own_steps():
    model, barrier = Denoiser(), Barrier(2, timeout=60)
    _, seen = watch(model)

    def sample(timesteps):
        for t in timesteps:
            model(INPUTS, t)
            if t in timesteps[:2]:
                barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(sample, [[0, 1], [0, 1, 2, 3]]))
    assert sorted((c.steps, c.step) for c in seen) == [(2, 0), (2, 1), (4, 0), (4, 1), (4, 2), (4, 3)]


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.mark.parametrize("scheduler", ["EulerDiscrete", "HeunDiscrete", "PNDM", "DDIM"])
def test_a_pipelines_steps_are_those_of_its_progress_bar(scheduler):
    pipe, ends = quiet(sd_pipeline()), []
    extra = {"skip_prk_steps": True} if scheduler == "PNDM" else {}
    pipe.scheduler = getattr(diffusers, f"{scheduler}Scheduler")(steps_offset=1, **extra)
    _, seen = watch(pipe)
    bar = pipe.progress_bar.inner(total=3)
    bar.update = lambda n: ends.append(len(seen))
    pipe.progress_bar.inner = lambda total: bar
    pipe("a cat", num_inference_steps=3, output_type="pt")
    assert ((vae := seen.pop()).component, vae.step) == ("vae", None)
    assert [c.step for c in seen] == [sum(end <= call for end in ends) for call in range(len(seen))]
    assert {c.steps for c in seen} == {3}


def test_a_reset_in_mid_run_keeps_the_steps():
    handle, seen = watch(pipe := quiet(sd_pipeline()))
    pipe("a cat", num_inference_steps=3, output_type="latent", callback_on_step_end=lambda *a: handle.reset() or a[3])
    assert list(dict.fromkeys(context.step for context in seen)) == [0, 1, 2]


def test_the_step_follows_the_model_into_another_pipeline():
    pipe = quiet(sd_pipeline())
    handle = attnswitch.patch(pipe, "downcast", "fast", fast_steps=(2, None))
    pipe("a cat", num_inference_steps=3, output_type="latent")
    handle.reset()
    other = quiet(diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe))
    other("a cat", torch.zeros(1, 4, 8, 8), strength=0.5, num_inference_steps=10, output_type="latent")
    counts = {name: sum(r.count for r in handle.report().calls if r.backend == name) for name in ("stock", "downcast")}
    assert counts == {"stock": 2 * 8, "downcast": 3 * 8}


def test_a_modular_pipeline_gives_its_steps_and_branches():
    from diffusers.modular_pipelines.stable_diffusion_xl.denoise import StableDiffusionXLDenoiseStep

    unet, scheduler = build("sdxl")[0], diffusers.EulerDiscreteScheduler()
    pipe = StableDiffusionXLDenoiseStep().init_pipeline()
    pipe.update_components(unet=unet, scheduler=scheduler)
    scheduler.set_timesteps(3)
    _, seen = watch(quiet(pipe))
    sizes = {"prompt_embeds": (1, 12, 24), "pooled_prompt_embeds": (1, 8), "add_time_ids": (1, 6)}
    fields = {sign + name: torch.ones(size) for name, size in sizes.items() for sign in ("", "negative_")}
    state = diffusers.modular_pipelines.PipelineState()
    for name, value in fields.items():
        state.set(name, value, "denoiser_input_fields")
    pipe(state, latents=torch.ones(1, 4, 8, 8), timesteps=scheduler.timesteps, num_inference_steps=3)
    assert places(seen) == [(step, 3, branch) for step in range(3) for branch in range(2)]


def test_models_that_join_after_the_patch_are_named():
    pipe, control = sd_pipeline(), sd_pipeline(controlnet=True).controlnet
    handle = attnswitch.patch(pipe)

    def joined():
        return {name for name, why in handle.report().not_reached.items() if "after the patch" in why}

    assert joined() == set()
    other = diffusers.StableDiffusionControlNetPipeline.from_pipe(pipe, controlnet=control)
    pipe.unet = build("sd15")[0]
    assert joined() == {"unet"}
    attnswitch.patch(other)
    assert "A later patch has replaced this one on vae, unet." in handle.report().notes[0]
