"""The names that anyattn needs from PyTorch, and that PyTorch does not promise to keep.

Each is looked up once, so using it costs nothing more. If a release lacks one, a warning says what
is lost, and a stand-in that errs on the safe side takes its place.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import pkgutil
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from anyattn._core.errors import UnsupportedError

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


@cache
def find(path: str, loss: str) -> Any:
    """What `module:name` stands for under `torch`, or None."""
    try:
        return pkgutil.resolve_name(f"torch{path}")
    except (ImportError, AttributeError):
        name = f"torch{path}".replace(":", ".")
        warnings.warn(f"PyTorch {torch.__version__} has no {name}, so {loss}", stacklevel=2)
        return None


_SLOWER = "anyattn's calls on tensors take longer"
_NO_TRACING = "anyattn cannot be compiled or exported"

jit_is_tracing: Any = find(":_C._is_tracing", _SLOWER) or torch.jit.is_tracing  # type: ignore[attr-defined]
dispatch_modes: Any = find(":_C._len_torch_dispatch_stack", _SLOWER) or (lambda: 1)
_autocasts: Any = find(":_C._is_any_autocast_enabled", _SLOWER) or (lambda: True)
profiles: Any = find(":_C._autograd._profiler_enabled", "torch.profiler does not show anyattn") or (
    lambda: False
)
transforms: Any = find(
    ":_C._are_functorch_transforms_active", "anyattn cannot run under torch.func"
) or (lambda: False)
is_mapped: Any = find(":_C._functorch.is_batchedtensor", "forward mode may fail around vmap") or (
    lambda tensor: False
)
_NO_BATCHED_GRADIENTS = "anyattn cannot take is_grads_batched=True"
is_batched_gradient: Any = find(
    ":_C._functorch.is_legacy_batchedtensor", _NO_BATCHED_GRADIENTS
) or (lambda value: False)
"""`is_grads_batched=True` has an older `vmap` of its own, which has no rules for functions."""
set_grad_enabled: Any = find(":_C._set_grad_enabled", _SLOWER) or torch.set_grad_enabled
_follows_tangents: Any = find(
    ":_C._is_fwd_grad_enabled", "an exported call loses its tangents in forward mode"
) or (lambda: False)
_forward_ad: Any = torch.autograd.forward_ad
if find(".autograd.forward_ad:_current_level", _SLOWER) is None:
    _forward_ad, _follows_tangents = SimpleNamespace(_current_level=0), lambda: False
without_subclass_functions: Any = (
    find(":_C.DisableTorchFunctionSubclass", "anyattn may refuse tensor subclasses") or nullcontext
)
_FRONT = find(":_C.DispatchKey.FuncTorchDynamicLayerFrontMode", "torch.func may pass anyattn by")
BEFORE_TRANSFORMS = [] if _FRONT is None else [_FRONT.name]
"""The dispatch keys at which `torch.func` has not yet taken a call apart."""
_FAKE_PATHS = ("fake_tensor:FakeTensor", "functional_tensor:FunctionalTensor")
FAKE_TYPES: tuple[type, ...] = tuple(
    filter(None, (find(f"._subclasses.{path}", _NO_TRACING) for path in _FAKE_PATHS))
)
"""They stand for ordinary tensors while PyTorch traces."""
_mode_for = find(":_C._get_dispatch_mode", _NO_TRACING)
_PROXY = find(":_C._TorchDispatchModeKey.PROXY", _NO_TRACING)
_FAKE = find(":_C._TorchDispatchModeKey.FAKE", _NO_TRACING)


def is_watching() -> bool:
    """Whether PyTorch is casting, tracing, timing or transforming this thread's operations."""
    if _autocasts() or dispatch_modes() or jit_is_tracing() or transforms() or profiles():
        return True
    is_forward: bool = _forward_ad._current_level >= 0
    return is_forward


def is_recording() -> bool:
    """The same, but for casting and timing."""
    return bool(
        dispatch_modes() or jit_is_tracing() or transforms() or _forward_ad._current_level >= 0
    )


def in_forward_mode() -> bool:
    return bool(_forward_ad._current_level >= 0)


def awaits_tangents() -> bool:
    """Not inside an `autograd.Function`, which has a rule of its own for them."""
    return in_forward_mode() and bool(_follows_tangents())


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward mode is on."""
    return bool(transforms() or _forward_ad._current_level >= 0)


def functionalizes() -> bool:
    stack = find(":_C._functorch.get_interpreter_stack", "anyattn cannot name functionalize")
    return any(it.key().name == "Functionalize" for it in (stack and stack()) or ())


def under_vmap(run: Callable[..., Any], *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Hands the examples of batched gradients over to `torch.vmap`."""
    remove, add = (find(f":_{it}_batch_dim", _NO_BATCHED_GRADIENTS) for it in ("remove", "add"))

    def has(level: int, x: torch.Tensor) -> bool:
        """A level that a tensor lacks is made as long as is asked."""
        return len(remove(x, level, 0, 0)) == len(remove(x, level, 1, 0))

    batched = next(filter(is_batched_gradient, values))
    level = next(level for level in itertools.count(1) if has(level, batched))
    axes = tuple(0 if has(level, x) else None for x in values)
    stacks = (remove(x, level, 0, 0) if has(level, x) else x for x in values)
    return tuple(add(result, 0, level) for result in torch.vmap(run, axes)(*stacks))


def fx_is_tracing() -> bool:
    return _has_mode(_PROXY)


def in_fake_mode() -> bool:
    return _has_mode(_FAKE)


def _has_mode(key: Any) -> bool:
    return _mode_for is not None and key is not None and _mode_for(key) is not None


def storage_readers() -> dict[str, int] | None:
    """Two functions of PyTorch's stable C interface, and where a tensor holds its handle for them.

    Asking a tensor for its storage in Python would add a tenth to a tiny call.
    """
    tensor, extension = torch.empty(0, device="cpu"), find(":_C.__file__", _SLOWER)
    words = (ctypes.c_size_t * 6).from_address(id(tensor))[:]
    try:
        library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else extension)
        return {"handle": 8 * words.index(tensor._cdata)} | {
            name: ctypes.cast(library[f"aoti_torch_get_{name}"], ctypes.c_void_p).value or 0
            for name in ("storage_size", "storage_offset")
        }
    except (AttributeError, OSError, ValueError) as error:
        warnings.warn(f"PyTorch has changed ({error}), so {_SLOWER}", stacklevel=2)
        return None


_assert_async = find(":_assert_async", "anyattn's checks break a graph, and wait for a GPU")


def assert_async(holds: torch.Tensor, message: str) -> None:
    """Reads no value. A graph raises `RuntimeError` as it runs, and a GPU fails an assertion."""
    if _assert_async:
        _assert_async(holds.all(), message)
    elif not holds.all():
        raise RuntimeError(message)


def flop_registries() -> list[dict[Any, Any]]:
    """Of the open `FlopCounterMode`s, each of which copied PyTorch's when it was made."""
    loss = "FlopCounterMode may not count anyattn"
    stack = find(".utils._python_dispatch:_get_current_dispatch_mode_stack", loss)
    kind = find(".utils.flop_counter:_FlopCounterMode", loss)
    modes = stack() if stack and kind else ()
    return [mode.counter.flop_registry for mode in modes if isinstance(mode, kind)]


# For the masks and KV caches of the transformers integration.


_NO_LAZY_TENSORS = "transformers models that read their own masks or quantised caches may fail"
no_torch_function: Any = (
    find(":_C._disabled_torch_function_impl", _NO_LAZY_TENSORS)
    or vars(torch.Tensor)["__torch_function__"]
)
tree_map_only: Any = find(".utils._pytree:tree_map_only", _NO_LAZY_TENSORS)
_make_wrapper = find(":Tensor._make_wrapper_subclass", _NO_LAZY_TENSORS)


def tensor_without_memory(
    kind: type[_Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> _Tensor:
    """For a subclass whose `__torch_dispatch__` supplies its values."""
    if _make_wrapper is None:
        raise UnsupportedError(f"PyTorch {torch.__version__} cannot make a {kind.__name__}")
    tensor: _Tensor = _make_wrapper(kind, shape, dtype=dtype, device=device)
    return tensor


def is_mutating(operator: Any) -> bool:
    schema = getattr(operator, "_schema", None)
    return bool(schema.is_mutable if schema else operator.name().split(".")[0].endswith("_"))


def version_of(tensor: torch.Tensor) -> int | None:
    """The count of its edits in place, if one is kept."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def has_pre_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in getattr(module, "_forward_pre_hooks", {}).values()


def storage_users(tensor: torch.Tensor) -> float:
    """The tensors that share this one's memory, itself included."""
    count, storage = find(":_C._storage_Use_Count", _SLOWER), tensor.untyped_storage()
    return count(storage._cdata) - 1 if count and hasattr(storage, "_cdata") else math.inf


# For `install` and `use_anyattn`.

_STALE_GRAPHS = "torch.compile may not follow install() and use_anyattn()"


def forget_dispatch(operator: Any) -> None:
    """Tracers remember which kernel serves each of an operator's keys."""
    if cached := find(f":ops.aten.{operator.__name__}._dispatch_cache", _STALE_GRAPHS):
        cached.clear()


def guard_graph(module: str, *attributes: str) -> bool:
    """If dynamo is making a graph, it will hold only while this constant stays the same."""
    state = find("._dynamo.symbolic_convert:tls", _STALE_GRAPHS)
    guards = find("._dynamo:guards", _STALE_GRAPHS)
    attribute_of = find("._dynamo.source:AttrSource", _STALE_GRAPHS)
    translator = getattr(state, "current_tx", None)
    if not (translator and guards and attribute_of):
        return False
    try:
        source = translator.import_source(module)
        for attribute in attributes:
            source = attribute_of(source, attribute)
        guards.install_guard(source.make_guard(guards.GuardBuilder.EQUALS_MATCH))
    except AttributeError as error:
        warnings.warn(f"{error}, so {_STALE_GRAPHS}", stacklevel=1)
    return True


def wrap_jagged_attention(wrap: Callable[[Any], Any]) -> None:
    """Jagged tensors choose their kernel in Python, and never reach the dispatcher's operator."""
    module, name = ".nested._internal.ops", "jagged_scaled_dot_product_attention"
    if original := find(f"{module}:{name}", "jagged tensors stay with PyTorch's attention"):
        setattr(pkgutil.resolve_name(f"torch{module}"), name, wrap(original))


def autograd_position() -> tuple[bool, int, Any, int] | None:
    """Whether a `Function.forward` is running, the next node's number, the running node and its."""
    loss = "a checkpoint with dropout must run both times under the same switch"
    paths = ("_is_fwd_grad_enabled", "_autograd._get_sequence_nr", "_current_autograd_node")
    found = [find(f":_C.{path}", loss) for path in paths]
    if not (all(found) and find(":_C._FunctionBase._sequence_nr", loss)):
        return None
    has_tangents, following, node = (each() for each in found)
    return not has_tangents, following, node, node._sequence_nr() if node else -1
