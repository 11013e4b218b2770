"""Which steps and layers may be approximate, and which may be sparse."""

import fnmatch
import functools
import re
from collections.abc import Collection

from ..context import Context, TokenRanges, is_autoencoder
from ..errors import InputError
from ..reasons import Reason
from ..settings import EARLY_SHARE, Settings

EXACT_LAYER, _EXACT_STEP = Reason("exact_layer"), Reason("exact_step")
_AUTOENCODER, _DENSE_STEP, _FIRST_STEP = Reason("autoencoder"), Reason("dense_step"), Reason("first_step")


@functools.lru_cache(maxsize=4096)
def _matches(layer: str, patterns: tuple[str, ...]) -> bool:
    """A pattern names a layer or a module around it, with or without the model's own name in front."""
    path = layer.partition(".")[2] if "." in layer else layer
    names = (layer, path, re.sub(r"#\d+$", "", layer), re.sub(r"#\d+$", "", path))
    return any(fnmatch.fnmatchcase(f"{name}.", end) for name in names for p in patterns for end in (f"{p}.", f"{p}.*"))


def unknown_layers(settings: Settings, layers: Collection[str]) -> str:
    """Names the patterns of `exact_layers` that match none of these layers."""
    unknown = [p for p in settings.exact_layers if not any(_matches(layer, (p,)) for layer in layers)]
    some = [*layers][:: max(1, len(layers) // 4)][:5]
    if not unknown:
        return ""
    patterns = ", ".join(map(repr, unknown))
    return f"exact_layers has {patterns}, and no layer is named so. Some real names: {', '.join(some)}."


def why_exact(settings: Settings, context: Context) -> Reason | None:
    """Why none of our approximate routes may run here, if none may."""
    if settings.exact_layers and _matches(context.layer, settings.exact_layers):
        return EXACT_LAYER
    first, stop = settings.fast_steps if settings.fast else (0, None)
    if context.step is None:  # a VAE encodes before the first step, and decodes after the last
        is_before = "encoder" in context.layer or not is_autoencoder(context.component)
        is_after = "encoder" not in context.layer or not is_autoencoder(context.component)
        return _EXACT_STEP if (is_before and first > 0) or (is_after and stop is not None) else None
    if stop is not None and stop < 0:
        if not context.steps and not context.run.is_continued:
            raise InputError(Reason("last_steps_asked_for"))
        stop = None if context.run.is_continued else (context.steps or 0) + stop
    return _EXACT_STEP if context.step < first or (stop is not None and context.step >= stop) else None


def why_dense(settings: Settings, context: Context) -> str | None:
    """Why no sparse route may run here, if none may."""
    if is_autoencoder(context.component):
        return _AUTOENCODER
    if reason := context.why_dense or why_exact(settings, context):
        return reason
    if context.run.in_sparse_share is not None:
        return None if context.run.in_sparse_share else _DENSE_STEP
    start, end = settings.sparse_share
    if context.step is not None and context.steps:
        return None if start - 1e-9 <= context.step / context.steps < end - 1e-9 else _DENSE_STEP
    return _FIRST_STEP if context.step == 0 and not start <= 0 < end else None


def dense_tokens(settings: Settings, context: Context, keys: int) -> TokenRanges:
    """The tokens that stay dense: the model's text and audio, and the user's ranges.

    The model's ranges are counted from the end, because a call with more keys than queries has the extra ones in front.
    """
    own = ((start - keys, stop - keys if stop < keys else None) for start, stop in context.dense_keys if start < keys)
    return (*own, *settings.exact_tokens)


def is_early(context: Context) -> bool:
    """Whether the step lies in the first fifth of the run. Where the number of steps is unknown, the first does."""
    if context.run.is_early is not None:
        return context.run.is_early
    return context.step is not None and context.step < (EARLY_SHARE * context.steps - 1e-9 if context.steps else 1)
