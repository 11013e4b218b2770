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
    "",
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
    "cuda_graph": "a CUDA graph is being captured",
    "forward_ad": "only stock has forward-mode derivatives",
    # Why a route was not taken.
    "needs_fast": "it is approximate, so {how.fast} to allow it",
    "needs_sparse": "it is sparse, so {how.sparse} to allow it",
    "needs_float32": "it needs fast precision and a float32 call without gradients",
    "switched_off": "the caller switched off torch's kernels: {kernels}",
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
    "mask_unread": "Memory ran out while reading a mask, so some calls skipped none of its hidden keys.",
    "unknown_step": "The denoising step is unknown for calls in {components}, which got no timestep. "
    "The choice of steps could not be followed there. {how.tell_step}",
    "unknown_last_step": "The number of steps is unknown, so the last ones could not be told apart. {how.tell_step}",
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
    # Errors.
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
