"""Every private torch API that attnswitch uses, apart from the kernels that backends name.

A name that a release of torch drops becomes its fallback, or a function that says what has gone.
"""

import contextlib
import functools
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
MISSING: list[str] = []


def _find(path: str, fallback: Callable[..., Any] | None = None) -> Any:
    def gone(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"torch {torch.__version__} has no {path}. Update attnswitch.")

    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        MISSING.append(path)
        return fallback or gone


# torch's own, even where another package has put its function in place of F.scaled_dot_product_attention.
sdpa = _find("torch:_C._nn.scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention)
is_forward_grad_enabled = _find("torch:_C._is_fwd_grad_enabled", lambda: True)
_find("torch.autograd.forward_ad:_current_level")  # a variable, so it is read at each use
is_any_autocast_enabled = _find("torch:_C._is_any_autocast_enabled", lambda: True)
is_functorch_active = _find("torch:_C._are_functorch_transforms_active", lambda: False)
tracing_state = _find("torch:_C._get_tracing_state", lambda: torch.jit.is_tracing() or None)
_TOP_HOOKS = "torch:_C._autograd._top_saved_tensors_default_hooks"
saved_tensor_hooks = _find(_TOP_HOOKS, lambda _: None)
can_see_checkpoints = _TOP_HOOKS not in MISSING
without_torch_function = _find("torch:_C.DisableTorchFunction")
math_sdpa = _find("torch:_scaled_dot_product_attention_math")
fused_sdp_choice = _find("torch:_fused_sdp_choice")
cpu_flash_attention = _find("torch:_scaled_dot_product_flash_attention_for_cpu")
efficient_attention = _find("torch:_scaled_dot_product_efficient_attention")
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
assert_async = _find("torch:_assert_async", lambda *_: None)
register_script_builtin = _find("torch.jit._builtins:_register_builtin", lambda *_: None)
_storage_use_count = _find("torch:_C._storage_Use_Count", lambda _: -1)
_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", lambda: 0)
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)
DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
DeviceMode = _find("torch.utils._device:DeviceContext", type(None))
function_modes = _find("torch.overrides:_get_current_function_mode_stack", list)
_pop_function_mode, _push_function_mode = _find("torch.overrides:_pop_mode"), _find("torch.overrides:_push_mode")
_is_transformed = _find("torch:_C._functorch.is_functorch_wrapped_tensor", lambda _: False)
_untransformed = _find("torch:_C._functorch.get_unwrapped")
without_transforms = _find("torch:_C._DisableFuncTorch", contextlib.nullcontext)
_dispatch_key = _find("torch:_C.DispatchKey")
_excluded_keys = _find("torch:_C._dispatch_tls_local_exclude_set")
_included_keys = _find("torch:_C._dispatch_tls_local_include_set")
_force_keys = _find("torch:_C._ForceDispatchKeyGuard")
_profiler_config = _find("torch:_C._profiler._ExperimentalConfig")
_enable_profiler = _find("torch:autograd._enable_profiler_legacy")
_disable_profiler = _find("torch:autograd._disable_profiler_legacy")


@functools.cache
def operator_changes(name: str, positional: str, keywords: str) -> tuple[str, ...]:
    """Why aten's operator would misread these arguments, named with spaces between them. Empty if it would not."""
    try:
        schema = getattr(torch.ops.aten, name).default._schema
    except AttributeError:
        return (f"torch {torch.__version__} has no {name}; update attnswitch",)
    names, first, given = [a.name for a in schema.arguments], positional.split(), {*f"{positional} {keywords}".split()}
    required = {a.name for a in schema.arguments if not a.has_default_value()}
    fits = names[: len(first)] == first and required <= given <= {*names} and len(schema.returns) > 1
    return () if fits else (f"torch {torch.__version__} has changed {name}; update attnswitch",)


@contextlib.contextmanager
def beneath_function_modes(mode: Any) -> Iterator[None]:
    """Enters a torch function mode as if it had been entered before all that are active."""
    others = [_pop_function_mode() for _ in function_modes()][::-1]
    try:
        for each in (mode, *others):
            _push_function_mode(each)
        yield
    finally:
        for _ in function_modes():
            _pop_function_mode()
        for each in others:
            _push_function_mode(each)


def outside_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor behind one that torch.func has wrapped. vmap's axes are among its own."""
    while _is_transformed(tensor):
        tensor = _untransformed(tensor)
    return tensor


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors and storage objects refer to this memory. -1 if torch does not tell."""
    return _storage_use_count(storage._cdata)


def in_forward_ad() -> bool:
    """Whether tensors may carry tangents, which is inside torch.autograd.forward_ad.dual_level."""
    return getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0


def unrecorded() -> contextlib.AbstractContextManager[object]:
    """Hides ops from dispatch modes. Selective checkpointing replays what it saw, and tuning runs only once."""
    return without_dispatch_modes() if _dispatch_modes() else contextlib.nullcontext()


def with_autograd() -> contextlib.AbstractContextManager[object]:
    """Switches autograd back on inside a custom op, whose body runs below it."""
    excluded = _excluded_keys()
    for key in (_dispatch_key.AutogradFunctionality, _dispatch_key.AutogradOther, _dispatch_key.ADInplaceOrView):
        excluded = excluded.remove(key)
    return _force_keys(_included_keys(), excluded)


def at_trace_time(function: F) -> F:
    """torch.compiler.assume_constant_result, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@at_trace_time
def traced_module_path() -> str:
    """Where the compiler is, within the module that it is compiling, such as "blocks.0.attn". Empty if unknown."""
    try:
        translator = pkgutil.resolve_name("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx()
        *_, (source, _) = translator.output.current_tx.nn_module_stack.values()
    except (AttributeError, ImportError, ValueError):
        return ""
    return re.sub(r"\._modules\['(\w+)'\]", r".\1", source).rpartition("]")[2].replace("._orig_mod", "").lstrip(".")


def with_recompile_limit(function: F, limit: int) -> F:
    """Lets a compiled function have this many variants."""
    return torch._dynamo.config.patch(recompile_limit=limit)(function)


def compile_seconds() -> float:
    """The time that torch.compile has taken in this process. The compiler is slow to import, so it is not."""
    if "torch._dynamo.utils" not in sys.modules:
        return 0.0
    return _find("torch._dynamo.utils:calculate_time_spent", dict)().get("total_wall_time", 0.0)


@contextlib.contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Collects the bytes allocated and freed on the CPU, in order. The older profiler, as the newer one prints."""
    sizes: list[int] = []
    autograd: Any = torch.autograd
    flags = (False, True, False, False, False)  # only memory is recorded
    _enable_profiler(autograd.ProfilerConfig(autograd.ProfilerState.CPU, *flags, _profiler_config()))
    autograd._enable_record_function(False)  # recording each op would slow a route of many ops, and cost it its race
    try:
        yield sizes
    finally:
        autograd._enable_record_function(True)
        threads = _disable_profiler()
    sizes += [event.cpu_memory_usage() for event in max(threads, key=len) if event.kind() == "memory_alloc"]
