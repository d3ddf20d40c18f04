"""PyTorch tensors, read by address. Imported only once a tensor has been seen."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from anyattn._backends.cpu.entry import read_tensors_through
from anyattn._call.adapters import Namespace, not_floating
from anyattn._core import dtypes
from anyattn._core.arrays import Array, Form, new_array
from anyattn._core.dtypes import DType
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.dlpack_arrays import tensor_describer
from anyattn._frameworks.jax import tracing as jax_tracing
from anyattn._frameworks.torch import subclasses as torch_subclasses
from anyattn._frameworks.torch.private import (
    dispatch_modes,
    fx_is_tracing,
    in_forward_mode,
    is_mapped,
    is_transforming,
    jit_is_tracing,
    profiles,
    storage_readers,
)
from anyattn._frameworks.torch.subclasses import ORDINARY, is_fake, shapes_results
from anyattn._problem.options import Arguments

FLOATING_DTYPES = tuple(getattr(torch, dtype.name) for dtype in dtypes.FLOATING)

# Older releases have no exchange API, and their tensors are borrowed in Python.
if (describe := tensor_describer(torch.Tensor)) and (readers := storage_readers()):
    types = {"tensor": id(torch.Tensor), "parameter": id(torch.nn.Parameter)}
    read_tensors_through(describe_tensor=describe, **types, **readers)


@lru_cache(maxsize=1024)
def _form(
    dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], device: torch.device | str
) -> tuple[Form, int]:
    """With the bytes that it spans."""
    element = dtypes.by_name(str(dtype).removeprefix("torch."))
    steps = tuple(step * element.size for step in strides)
    form = Form(element, tuple(shape), steps, str(device))
    return form, 0 if 0 in shape else form.span()


@lru_cache(maxsize=256)
def _new_form(
    dtype: DType, shape: tuple[int, ...], device: str
) -> tuple[Form, torch.dtype, torch.device]:
    return Form.contiguous(dtype, shape, device), own_dtype(dtype), torch.device(device)


def borrow(name: str, array: torch.Tensor) -> Array:
    if jit_is_tracing() or (dispatch_modes() and fx_is_tracing()):
        # The trace would hold the result's allocation and not the kernel that fills it.
        raise UnsupportedError(
            f"{name} is being traced, and this call cannot be recorded; torch.export and "
            "make_fx record attention on tensors"
        )
    if type(array) not in ORDINARY:
        if array.is_nested:
            raise _no_memory(name, array)
        array = torch_subclasses.readable(name, array)
    if array.is_neg():
        array = array.resolve_neg()
    try:
        on_host = array.is_cpu
        device = "cpu" if on_host else array.device
        form, span = _form(array.dtype, array.shape, array.stride(), device)
        address = array.data_ptr()
    except (RuntimeError, TypeError):
        raise _no_memory(name, array) from None
    if span and (on_host or array.is_cuda):
        start = array.storage_offset() * form.dtype.size
        # A view of freed or absent storage has its bare offset for an address.
        if address == start:
            raise _no_memory(name, array)
        if start + span > (size := array.untyped_storage().nbytes()):
            raise InputError(
                f"{name} reaches to byte {start + span} of its storage, which has been shrunk to "
                f"{size} bytes"
            )
    return new_array((form, address, array))


def described(name: str, array: torch.Tensor) -> Array:
    """With no address, as for a tensor that is fake or that autograd has to follow."""
    dtype = dtypes.by_name(str(array.dtype).removeprefix("torch."))
    return Array(Form(dtype, tuple(array.shape), (0,) * array.dim(), str(array.device)), 0, array)


def needs_operator(arguments: Arguments, values: list[Any]) -> bool:
    """Whether any of these values is fake or needs a gradient, or the result is a subclass."""
    for value in values:
        if isinstance(value, torch.Tensor) and (
            (value.requires_grad and torch.is_grad_enabled()) or is_fake(value) or value.is_meta
        ):
            return isinstance(arguments.q, torch.Tensor)
    q, k, v = arguments[:3]
    if type(q) is type(k) is type(v) is torch.Tensor or arguments.out is not None:
        return False
    return isinstance(q, torch.Tensor) and any(map(shapes_results, (q, k, v)))


def may_skip_operator(values: Iterable[Any]) -> bool:
    """Whether nothing waits to see the operator: no mode, profiler, subclass or meta tensor."""
    for value in values:
        if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
            if value.is_meta:
                return False
        elif value is not None and isinstance(value, torch.Tensor):
            return False
    return not (dispatch_modes() or profiles())


def _no_memory(name: str, tensor: torch.Tensor) -> Exception:
    if tensor.layout != torch.strided or tensor.is_nested:
        return InputError(f"{name} must be a dense tensor, got a sparse or nested one")
    return UnsupportedError(
        f"{name} is a tensor with no memory of its own, as under torch.vmap, torch.func or "
        "tracing, and here anyattn must read its values"
    )


def borrow_for_writing(name: str, array: torch.Tensor) -> Array:
    torch_subclasses.check_writable(name, array)
    if array.is_neg():
        raise InputError(f"{name} is a lazily negated view; pass an ordinary tensor")
    borrowed = borrow(name, array)
    mark_written(array)
    return borrowed


mark_written = torch.autograd.graph.increment_version
"""Lets autograd notice if it had saved a tensor's old contents."""


def needs_gradient(array: torch.Tensor) -> bool:
    return (array.requires_grad and torch.is_grad_enabled()) or tangent_of(array) is not None


def records_gradients(values: Iterable[Any]) -> bool:
    """Whether autograd would record an operation on these, for a backward pass."""
    for value in values:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            return torch.is_grad_enabled()
    return False


def is_frozen(tensor: torch.Tensor) -> bool:
    """A tensor that was made under inference mode can change only there."""
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def tangent_of(array: torch.Tensor) -> torch.Tensor | None:
    """Under `vmap` only the levels outside it can tell."""
    unpack: Any = forward_ad.unpack_dual
    return unpack(array).tangent if in_forward_mode() and not is_mapped(array) else None


def allocate(dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Array:
    form, torch_dtype, torch_device = _new_form(dtype, shape, device)
    tensor = torch.empty(*shape, dtype=torch_dtype, device=torch_device)
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise _no_memory("the result", tensor)
    return new_array((form, address, tensor))


def allocator_like(array: torch.Tensor) -> Callable[[Any], Any]:
    if array.is_contiguous():
        return torch.empty_like
    return partial(torch.empty_like, memory_format=torch.contiguous_format)


def maker(dtype: DType, *, zeroed: bool = False) -> Callable[[tuple[int, ...]], Any]:
    make, own, host = torch.zeros if zeroed else torch.empty, own_dtype(dtype), torch.device("cpu")
    # PyTorch parses separate lengths faster than a tuple of them.
    return lambda shape: make(*shape, dtype=own, device=host)


def zeros(dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Array:
    return borrow("zeros", torch.zeros(shape, dtype=own_dtype(dtype), device=device))


def own_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def draw_seed() -> int:
    jax_tracing.check_may_draw()
    return int(seed_tensor())


def seed_tensor() -> torch.Tensor:
    """Drawn by an operator of PyTorch's, which compilers and checkpointing know how to replay."""
    return torch.randint(2**63 - 1, (), device="cpu")


def finish(result: Array, like: Any) -> Any:
    return result.owner


def needs_namespace(values: list[Any]) -> bool:
    """Whether these are all tensors, and NumPy cannot work on their memory."""
    if not all(isinstance(value, torch.Tensor) for value in values):
        return False
    return (
        torch.compiler.is_compiling()
        or is_transforming()
        or records_gradients(values)
        or not all(value.is_cpu for value in values)
    )


def check_tensor(name: str, value: Any, axes: tuple[str, ...] | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a PyTorch tensor, got {type(value).__name__}")
    if axes is not None and value.dim() != len(axes):
        raise InputError(f"{name} must be ({', '.join(axes)}), got shape {tuple(value.shape)}")


def _floats(name: str, tensor: torch.Tensor) -> Any:
    if tensor.dtype not in FLOATING_DTYPES:
        raise not_floating(name, tensor.dtype)
    return torch_subclasses.with_values(name, tensor)


NAMESPACE = Namespace(torch, lambda x, dtype: x.to(dtype), lambda x: x.detach(), _floats)
