"""Why a call took a route or did not, as a code and its facts, and how each front end names its settings."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple


class Wording(NamedTuple):
    """How a front end's user asks for each thing."""

    names: Mapping[str, str]  # of the settings that this user can change
    sparse: str
    fast: str
    auto: str
    no_plan: str
    measure: str
    tell_step: str = ""
    decode: str = "have the job decode them"
    save_plan: str = "the --save-plan option, or with `handle.save_plan(FILE)`"


PYTHON = Wording(
    names={
        **{name: name for name in ("error_budget", "exact_layers", "exact_tokens", "min_psnr", "fast_steps")},
        "exact_steps": "exact_steps (or the start of fast_steps)",
        "exact_last_steps": "exact_last_steps (or widen fast_steps)",
    },
    sparse='pass precision="sparse"',
    fast='pass precision="fast"',
    auto="choose backend='auto'",
    no_plan="leave the plan out",
    measure="To measure it, use attnswitch.compare",
    tell_step="Call handle.set_step(step, steps) at the start of each step.",
)
_FLAGS = "error_budget exact_steps exact_last_steps exact_layers exact_tokens min_psnr image config transformer lora"
COMMAND_LINE = Wording(
    names={name: f"`--{name.replace('_', '-')}`" for name in _FLAGS.split()},
    sparse="add `--precision sparse`",
    fast="add `--precision fast`",
    auto="leave `--backend` out",
    no_plan="leave `--plan` out",
    measure="To compare, run it with `--backend stock`",
    tell_step="Name the timestep `t` or `timestep` in the model's forward, and keep a list of them all in a variable.",
)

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
    "chosen_missing": "{route} was chosen, and is not available",
    "own_sparse": "the model's own sparse attention is kept",
    "ring": "ring attention needs the kernel's own log-sum-exp",
    "kept_kernel": "beside ring attention or layer skipping, only your own kernel gives the same picture",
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
    "trained_sparse": "the model was trained for a sparse pattern of its own ({evidence}), which ours would spoil",
    "too_short": "it gains nothing under {tokens:,} queries and keys",
    "too_long": "one head of {tokens:,} tokens would take more memory than it may",
    "needs_exact": "the call needs gradients or full precision",
    "positional": "the call has a bias, a causal mask, a window, a softcap or dropout",
    "no_long_block": "its mask leaves no block long enough to be sparse",
    "no_sparse_route": "no sparse route takes this call",
    "sparse_slower": "no sparse route is clearly faster than dense here",
    "no_structure": "it has too little structure to be sparse within the budget",
    # Notes that logic reads, or that name a setting.
    "not_finite": "{route} gave NaN or infinity for finite input{where}. That call was redone exactly.",
    "out_of_range": "{route} gave numbers that no attention can give{where}. That call was redone exactly.",
    "over_budget": "{route} had an error of {error:.2%}, over the budget of {budget:.2%}{where}. "
    "That call was redone exactly.",
    "unknown_step": "The denoising step is unknown for calls in {components}, which got no timestep. So the first "
    "steps got no extra care there, and each call looked for its density anew. {how.tell_step}",
    "unused_backend": "{name} is approximate, so it did not run. To allow it, {how.fast}.",
    "plan_lacks": "The plan lacks some calls, as it does at another size. They were tuned for precision {setting}. "
    "Save the plan again to pin them too.",
    "plan_differs": "The plan was saved with {then}, and this run asks for {now}. What you ask for wins, so the "
    "result may differ from the saved run's. Ask for the plan's values to repeat that run.",
    # Errors that name a setting.
    "steps_asked_for": "Some steps were asked to stay dense, but the step is unknown, as {component} got no timestep. "
    "{how.tell_step} Or ask for no particular steps.",
    "last_steps_asked_for": "The last steps were asked to stay dense, but the number of steps is unknown, as no list "
    "of timesteps was found. {how.tell_step} Or count the steps from the start.",
    "bad_plan": "{fault}. Save a new one with {how.save_plan}.",
    "strict": "No requested backend can run this call ({call_key}). {reasons}. To run it anyway, {how.auto}, or turn "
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
