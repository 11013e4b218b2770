"""Why something ran or did not, as a code and its facts. Logic reads the code, and only this file words it."""

from functools import partial
from typing import Any, NamedTuple


class Wording(NamedTuple):
    """How a front end's user asks for each thing. The defaults are Python's."""

    sparse: str = 'pass precision="sparse"'
    fast: str = 'pass precision="fast"'
    budget: str = "raise error_budget"
    measure: str = "To measure it, use attnswitch.compare"
    auto: str = "choose backend='auto'"
    no_plan: str = "leave the plan out"
    steps: str = "widen fast_steps"
    layers: str = "name fewer exact_layers"
    tell_step: str = "Call handle.set_step(step, steps) at the start of each step."
    psnr: str = "lower min_psnr"
    save_plan: str = "the --save-plan option, or with `handle.save_plan(FILE)`"


PYTHON = Wording()
COMMAND_LINE = Wording(
    "add `--precision sparse`",
    "add `--precision fast`",
    "raise `--error-budget`",
    "To compare, run it with `--backend stock`",
    "leave `--backend` out",
    "leave `--plan` out",
    "lower `--exact-steps` and `--exact-last-steps`",
    "name fewer `--exact-layers`",
    "Name the timestep `t` or `timestep` in the model's forward, and keep a list of them all in a variable.",
    "lower `--min-psnr`",
)
APP = Wording(
    "set Precision to Sparse",
    "set Precision to Fast",
    "raise the error budget",
    "The table has the speed-up of the whole run",
    "compare stock with auto",
    steps="ask for fewer dense first steps",
    tell_step="",
    psnr="lower the lowest PSNR",
)

_MAY_DIFFER = "so another run with the same seed may differ in its last bits. Pin a saved plan to prevent that."
_TEXTS = {
    # Why a route was taken.
    "asked": "asked for",
    "fastest": "fastest",
    "pinned": "pinned",
    "untimed": "first in the chain",
    "fallback": "next in the chain",
    "asked_refused": "{names} refused; {then}",
    # Why a call stayed on stock.
    "small": "too small to gain",
    "empty": "the call is empty",
    "dropout": "only stock draws the same dropout",
    "math_chosen": "the caller chose torch's math kernel",
    "same_kernel": "it already runs the {kernel} kernel",
    "no_gain": "nothing else is clearly faster",
    "too_little_hidden": "too little is hidden to gain",
    "not_in_plan": "not in the pinned plan",
    "chosen_missing": "{route} was chosen, and is not available",
    "ring": "ring attention needs the kernel's own log-sum-exp",
    "own_kernel": "only the script's own kernel takes these arguments",
    "cuda_graph": "a CUDA graph is being captured",
    "forward_ad": "only stock has forward-mode derivatives",
    # Why a route was not taken.
    "needs_fast": "it is approximate, so {how.fast} to allow it",
    "needs_sparse": "it is sparse, so {how.sparse} to allow it",
    "needs_float32": "it needs fast precision and a float32 call without gradients",
    "switched_off": "the caller switched off torch's kernels: {kernels}",
    "kitchen_off": "ComfyUI turns comfy-kitchen's sparse kernel off on a torch below cu130, so update torch",
    "self_test": "it failed its self-test: {why}",
    "slower": "it took {times:.2f}x as long as the fastest",
    "no_block": "{route} takes no block of this call",
    "out_of_memory": "{route} ran out of memory",
    "raised": "it raised {error}",
    "wrong": "it failed its check: {verdict}",
    "wrong_gradients": "its gradients failed their check: {verdict}",
    # Why a call was not approximate, or not sparse.
    "exact_step": "outside the fast steps",
    "exact_layer": "in exact_layers",
    "missed": "{route} failed its check in this layer",
    "dense_step": "outside the sparse steps",
    "first_step": "the number of steps is unknown, so only the first is left dense",
    "autoencoder": "a VAE stays dense, as no later step would smooth its error",
    "too_short": "it gains nothing under {tokens:,} queries and keys",
    "too_long": "one head of {tokens:,} tokens would take more memory than it may",
    "needs_exact": "the call needs gradients or full precision",
    "positional": "the call has a bias, a causal mask, a window, a softcap or dropout",
    "no_long_block": "its mask leaves no block long enough to be sparse",
    "no_sparse_route": "no sparse route takes this call",
    "sparse_slower": "no sparse route is clearly faster than dense here",
    "no_structure": "it has too little structure to be sparse within the budget",
    # Notes.
    "not_finite": "{route} gave NaN or infinity for finite input{where}. That call was redone exactly.",
    "over_budget": "{route} had an error of {error:.2%}, over the budget of {budget:.2%}{where}. "
    "That call was redone exactly.",
    "in_pieces": "Memory was short, so some calls ran on {route} a few heads at a time.",
    "aotriton_off": "torch's attention is slow and takes much memory on the {card} unless {variable}=1 is set. "
    "Set it before Python starts, as ComfyUI does for itself.",
    "mask_unread": "Memory ran out while reading a mask, so some calls skipped none of its hidden keys.",
    "unknown_step": "The denoising step is unknown for calls in {components}, which got no timestep. So the first "
    "steps got no extra care there, and each call looked for its density anew. {how.tell_step}",
    "own_steps": "This sampler runs a part of the way from noise to picture, and steps are counted within it.",
    "last_steps_later": "It leaves noise for another sampler, so none of its steps counts among the last.",
    "out_of_range": "{route} gave numbers that no attention can give{where}. That call was redone exactly.",
    "unknown_layers": "exact_layers has {patterns}, and no layer is named so. Some real names: {names}.",
    "unused_backend": "{name} is approximate, so it did not run. To allow it, {how.fast}.",
    "plan_differs": "The plan was saved with {then}, and this run asks for {now}. What you ask for wins, so the "
    "result may differ from the saved run's. Ask for the plan's values to repeat that run.",
    "plan_unused": '{unused} of the plan\'s {choices} choices went unused, such as "{example}". '
    "They are for other models, sizes or settings, or for backends that are not here.",
    "plan_route_missing": "The plan pins {route}, which is not available here: {why}. "
    "Those calls take another route, so the result may differ from the saved run's.",
    "retimed": "Some choices were old or made on a busy machine, and were timed again, " + _MAY_DIFFER,
    "not_cached": "Some choices were not cached, since {why}. They will be timed again, " + _MAY_DIFFER,
    "no_memory_to_time": "memory ran out while timing",
    "too_busy": "the machine was too busy for a clear timing",
    "self_test_unfinished": "a kernel's self-test did not finish",
    # What a run gained.
    "share": "Attention took {share} of the sampling time, which was {time}. {compiling}",
    "total": "Attention took {time} in all.",
    "compiling": "That leaves out {time} of compiling.",
    "all_stock": "No time was saved: every call ran on stock, the attention that you had already. {tuning}",
    "saving_unknown": "The time saved is not known, as stock was not timed on these calls. {how.measure}. {tuning}",
    "saved": "attnswitch saved about {time}, going by its timings of stock. {tuning}",
    "lost": "That is about {time} more than stock would have taken. {tuning}",
    "tuning_cost": "Tuning took {time}.",
    "tuning_included": "That includes {time} of tuning, without which it saves about {later}.",
    "ran_sparse": "Sparse attention ran in {calls:,} of {total:,} calls, and computed {density:.0%} of their scores. "
    "{error}",
    "ran_approximate": "{calls:,} of {total:,} calls used {methods}. {error}",
    "largest_error": "The largest error in a layer was {error:.1%}, of the {percent:g}% allowed.",
    # What to do next. tests/core/test_verdict.py follows each piece of advice.
    "none_sparse": "No call ran sparse. In the calls of {tokens:,} tokens, {why}. {remedy}",
    "none_long": "No call ran sparse: that takes {tokens:,} tokens or more, and the longest had {longest:,}. "
    "A larger picture or a longer clip has more.",
    "stock_named": "the backend is stock",
    "kept_dense": "every step was kept dense",
    "kept_exact": "every layer was kept exact",
    "size_not_in_plan": "sparse attention was not timed, as the pinned plan lacks them",
    "over_any_budget": "no error budget would skip enough to gain",
    "over_this_budget": "the error budget lets too little be skipped to gain",
    "tokens_or_budget": "the exact tokens and the error budget let too little be skipped to gain",
    "allow_tokens": "To allow it, keep fewer tokens exact, or {how.budget}.",
    "allow_auto": "To allow it, {how.auto}.",
    "allow_unplanned": "To allow it, {how.no_plan}.",
    "allow_steps": "To allow it, {how.steps}.",
    "allow_layers": "To allow it, {how.layers}.",
    "allow_error": "To allow more error, {how.budget}.",
    "next_auto": "Next: the backend is set to {name}, so nothing else was timed. To take the fastest, {how.auto}.",
    "next_unplanned": "Next: the plan lacks these calls, so they stayed on stock. To have them timed, {how.no_plan}.",
    "next_sparse": "Next: try sparse attention, which suits calls this long and changes details: {how.sparse}. {plan}",
    "next_fast": "Next: try the quantised kernel that is installed, which changes details: {how.fast}. {plan}",
    "plan_lacks_it": "The plan has no timing of it, so also {how.no_plan}.",
    "next_package": "Next: {sentence}",
    "next_budget": "Next: the error budget held some calls back. For more speed and more change, {how.budget}.",
    "little_left": "Attention now takes so little of this run that there is not much more to gain.",
    "little_attention": "Attention is too small a part of this run for a faster kernel to show. "
    "It grows with size and length.",
    "nothing_more": "attnswitch knows of nothing else that would speed up these calls on this machine.",
    # What a comparison found.
    "gained": "{label} ran at {speedup:.2f}x stock's speed, and saved {saved} of {stock}. {source} {picture}",
    "no_clear_gain": "No setting was clearly faster than stock.",
    "winner_no_gain": "The plan is {label}, which was not clearly faster than stock. {picture}",
    "gain_from": "The gain is from {methods}.",
    "gain_not_sparse": "The gain is from {methods}, not from sparse attention.",
    "gain_beside_fast": "The gain is from {methods}. Without sparse attention, it was {speedup:.2f}x.",
    "exact_kernel": "a faster exact kernel",
    "same_picture": "Its result is identical to stock's.",
    "picture": "Its PSNR is {psnr:.1f} dB.",
    "held": "It is the fastest setting that held {target:g} dB, and it had {psnr:.1f} dB on seed {seed}, which was "
    "not used to choose it.",
    "none_held": "No approximate setting held {target:g} dB, so the plan is exact. {remedy}",
    "allow_change": "The closest was {label}, with {psnr:.1f} dB. To allow more change, {how.psnr}.",
    "failed_check": "{label} held {target:g} dB, then had {psnr:.1f} dB on seed {seed}, so it was not chosen.",
    "not_repeatable": "Two runs of one seed on stock attention differ, with a PSNR of {psnr:.1f} dB, so not all of a "
    "difference is from the settings. Check that the job uses the seed that it is given.",
    "unreached": "no attention call was reached",
    "noise_on_stock": "every call stayed on stock, so this is timing noise",
    "noise": "this is within the timing noise",
    "beyond_attention": "attention is only {share:.0%} of the run, so some of this is timing noise",
    "slower_than_stock": "slower than stock",
    "gave_nan": "it gave NaN instead of a picture, where stock did not",
    "no_memory": "it ran out of memory",
    # ComfyUI.
    "own_sparse": "the model's own sparse attention is kept",
    "own_stock": "In rows marked ({kernel}), stock is the choice of the model, a LoRA or another node.",
    "kept_by_node": "this node computes attention itself, so {calls:,} of the calls stayed with it",
    "node_gave_nan": "{nodes} gave NaN at step {step}, which would have ruined the picture. That step was redone, "
    "and the rest of the run went on, without it. To save that time, bypass that node.",
    "nan_beyond_reach": 'The model gave NaN at step {step}, so the picture is ruined. If a node is named under "Not '
    'reached", bypass it and run again.',
    "other_sparse": "The checkpoint or another node already makes attention sparse, and that is kept.",
    "partly_reached": "These figures leave out the attention that was not reached.",
    "unused_layers": "exact_layers has {patterns}, which made no attention call. Some layers that did: {names}.",
    "under_compile": "Under torch.compile, attention that another node computes in its own code is not counted.",
    "wrapper_mode": "To route all calls, set attention_mode to sageattn or sdpa on WanVideo Model Loader.",
    # Errors.
    "steps_asked_for": "Some steps were asked to stay dense, but the step is unknown, as {component} got no timestep. "
    "{how.tell_step} Or ask for no particular steps.",
    "last_steps_asked_for": "The last steps were asked to stay dense, but the number of steps is unknown, as no list "
    "of timesteps was found. {how.tell_step} Or count the steps from the start.",
    "bad_plan": "{fault}. Save a new one with {how.save_plan}.",
    "strict": "No requested backend can run this call ({kind}). {reasons}. To run it anyway, {how.auto}, or turn "
    "strict off.",
}


class Reason(str):
    """It is its own text too, in Python's wording unless another is given, so a report stays plain JSON."""

    code: str
    facts: dict[str, Any]

    def __new__(cls, code: str, how: Wording = PYTHON, /, **facts: Any) -> "Reason":
        worded_facts = {name: worded(fact, how) for name, fact in facts.items()}
        self = super().__new__(cls, _TEXTS[code].format(how=how, **worded_facts).strip())
        self.code, self.facts = code, facts
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Reason, self.code, **self.facts), ()

    def __deepcopy__(self, memo: object) -> "Reason":
        return self


def worded(text: Any, how: Wording) -> Any:
    """A reason in a front end's words. Any other value stays as it is."""
    return Reason(text.code, how, **text.facts) if isinstance(text, Reason) else text


def code_of(text: str) -> str:
    """Empty for plain text, which no logic may read."""
    return getattr(text, "code", "")
