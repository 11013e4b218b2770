"""What sparse attention has to know of a model: where its text and audio lie, and how it was trained."""

import functools
import inspect
import itertools
import re
import threading
import weakref
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from torch import Tensor, nn

from ..context import Context, KeyRanges
from ..reasons import Reason
from . import stack

_SPARSE_LAYERS = re.compile(r"(?<![a-z])(to_gate_compress|proj_l)\b")  # of VSA and of SLA
_SPARSE_NAMES = re.compile(r"(?<![a-z0-9])((vsa2?|sla)(?![a-z0-9])|fast[_-]?h3)", re.IGNORECASE)
_MARK = "attnswitch_trained_sparse"
_H3_VIDEO_TAG = 0
_QWEN_TOKENS_FOR_A_SLOT = 4


def sparse_training(layers: Iterable[str] = (), files: Iterable[str] = ()) -> Reason | None:
    """Why a model with these layers, from these files, counts as trained for sparse attention, if it does."""
    if found := next(filter(None, map(_SPARSE_LAYERS.search, layers)), None):
        return Reason("trained_sparse", evidence=f"it has {found[0]} layers")
    for file in files:
        if _SPARSE_NAMES.search(name := "/".join(PurePath(file).parts[-2:])):
            return Reason("trained_sparse", evidence=f"going by the name {name}")
    return None


def note_file(model: nn.Module, layers: Iterable[str], file: str) -> None:
    """For a loader, since diffusers drops the layers that it does not know."""
    if reason := sparse_training(layers, [file]):
        vars(model)[_MARK] = reason


def ranges_of(flags: Iterable[bool]) -> KeyRanges:
    ranges, start = [], 0
    for flag, run in itertools.groupby(flags):
        stop = start + sum(1 for _ in run)
        ranges += [(start, stop)] if flag else []
        start = stop
    return tuple(ranges)


def not_video(tags: Tensor) -> KeyRanges:
    """From MiniMax H3's tags. It takes a GPU sync."""
    return ranges_of(tag != _H3_VIDEO_TAG for tag in tags.flatten().tolist())


def _qwen_text(is_picture: Tensor) -> KeyRanges:
    """Qwen-Image 2.1 has its pictures in slots among the text."""
    slots = is_picture[0].tolist()
    return ranges_of(not slot for slot in slots for _ in range(_QWEN_TOKENS_FOR_A_SLOT if slot else 1))


@functools.lru_cache(maxsize=256)
def _parameters(forward: Any) -> Sequence[str]:
    return list(inspect.signature(forward).parameters)[1:]


class _Latest(threading.local):
    """Reading a tensor takes a GPU sync, so it is read once for all the layers."""

    tensor: Any = staticmethod(lambda: None)
    ranges: KeyRanges = ()


_latest = _Latest()
_trained: "weakref.WeakKeyDictionary[nn.Module, tuple[object, Reason | None]]" = weakref.WeakKeyDictionary()


def _text_and_audio(model: nn.Module, given: dict[str, Any]) -> KeyRanges:
    name = type(model).__name__
    if name == "QwenImageTransformer2DModel" and isinstance(text := given.get("encoder_hidden_states"), Tensor):
        return ((0, text.shape[1]),)
    argument, read = ("img_mask", _qwen_text) if name.startswith("QwenImage21") else ("token_tags", not_video)
    if not isinstance(tensor := given.get(argument), Tensor):
        return ()
    if _latest.tensor() is not tensor:
        _latest.tensor, _latest.ranges = weakref.ref(tensor), read(tensor)
    return _latest.ranges


def _why_dense(model: nn.Module) -> Reason | None:
    adapters = tuple(vars(model).get("peft_config", ()))  # LoRAs may come after the patch
    if (known := _trained.get(model)) is None or known[0] != adapters:
        source = str(getattr(getattr(model, "config", None), "_name_or_path", ""))
        known = _trained[model] = adapters, sparse_training(dict(model.named_modules()), [source, *adapters])
    return vars(model).get(_MARK) or known[1]


def described(context: Context) -> Context:
    """With what the running modules and their arguments tell."""
    for depth, frame in enumerate(reversed(stack.module_calls())):
        call = stack.variables(frame)
        model = call["self"]._modules.get("_orig_mod", call["self"])
        if depth == 0 and (reason := _why_dense(model)):
            return context._replace(why_dense=reason)
        given = dict(zip(_parameters(type(model).forward), call["args"], strict=False)) | call["kwargs"]
        if ranges := _text_and_audio(model, given):
            return context._replace(dense_keys=ranges)
    return context
